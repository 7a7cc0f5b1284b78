"""The built-in ops. They have TensorFlow's names, attributes and results, and NumPy kernels.

Importing a family registers its ops. The `_onnx` modules need ONNX Runtime, and load on demand.
"""

from . import _arithmetic, _control, _images, _indexing, _layout, _lists, _nn, _reductions  # noqa: F401
