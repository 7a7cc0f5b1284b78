"""Tensors, statistics and rules in a few words."""

from .._core.arrays import Shape
from .._core.events import IDENTITY
from .._core.stats import Stats

BAD = "bold red"


def number(value: float) -> str:
    return f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tensor_type(dtype: str, shape: Shape | None) -> str:
    return dtype if shape is None else f"{dtype}[{','.join(map(str, shape))}]"


def label(name: str, slot: int = 0, op: str = IDENTITY) -> str:
    """The name, with as much of `:slot:op` as differs from the usual."""
    if op != IDENTITY:
        return f"{name}:{slot}:{op}"
    return f"{name}:{slot}" if slot else name


def nonfinite(stats: Stats | None) -> str:
    """Such as `3 NaN, 1 +inf`; empty for a healthy tensor."""
    counts = {"NaN": stats.nan, "-inf": stats.neg_inf, "+inf": stats.pos_inf} if stats else {}
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
