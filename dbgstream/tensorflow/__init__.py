"""Taps for TensorFlow 2. `dbgstream run` needs none of them."""

from . import _compat
from ._tap import tap

__all__ = ["tap"]

_compat.keep_from_autograph()
