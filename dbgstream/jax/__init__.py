"""The trap for a jitted step, and taps that work under `jit`, `grad`, `vmap` and `scan`."""

from ._tap import tap
from ._trap import trap

__all__ = ["tap", "trap"]
