"""The built-in ops. They have TensorFlow's names, attributes and results, and NumPy kernels.

Importing a family registers its ops. `_onnx` needs ONNX Runtime, and loads with the first model.
"""

from . import _arithmetic, _control, _images, _indexing, _layout, _lists, _nn, _reductions  # noqa: F401
