"""Taps for JAX that work under `jit`, `grad`, `vmap` and `scan`."""

from ._tap import tap

__all__ = ["tap"]
