"""The trap, vitals and layers by name for Keras 3, on JAX, TensorFlow and PyTorch."""

from ._debugger import Debugger

__all__ = ["Debugger"]
