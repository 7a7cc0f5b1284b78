"""Graphs in files: TensorFlow's GraphDef, read and written, and ONNX, read."""
