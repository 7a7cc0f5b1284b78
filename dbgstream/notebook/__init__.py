"""dbgstream in Jupyter, where the kernel is its own listener. See docs/notebook.md."""

from ._kernel import connect, page, recording

__all__ = ["connect", "page", "recording"]
