"""Finds the first tensor, in order of execution, where two runs or two ranks part.

`sides` chooses the runs and ranks. For each pair of them, `pairing` matches names, and `walk`
goes through the steps: `reading` yields two tensors at a time, `distance` measures them, and
`judge` tells rounding from a bug. `result` is what comes out.
"""

from .sides import diff

__all__ = ["diff"]
