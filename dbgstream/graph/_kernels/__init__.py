"""The built-in ops. They have TensorFlow's names, attributes and results, and NumPy kernels."""

from . import arithmetic, control, images, indexing, layout, lists, nn, reductions

__all__ = ["arithmetic", "control", "images", "indexing", "layout", "lists", "nn", "reductions"]
