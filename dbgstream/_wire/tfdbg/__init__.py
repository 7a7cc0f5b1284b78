"""TensorFlow's debugger protocol, and its dump directories."""
