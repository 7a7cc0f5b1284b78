"""Tensors, statistics and rules in a few words."""

import math
from collections.abc import Iterable
from itertools import groupby
from typing import Protocol

from .._core.arrays import Shape
from .._core.dtypes import Array
from .._core.events import STATS_ONLY, TensorEvent
from .._core.refs import label
from .._core.rules import Rule
from .._core.stats import Stats
from .._core.status import FaultStatus, PauseStatus
from .._core.wording import counted
from .terminal import Line, Part

BAD = "bold red"
NAME = "cyan"

_INLINE_ELEMENTS = 6
_TEXT_CHARACTERS = 60


class Job(Protocol):
    @property
    def run(self) -> str: ...
    @property
    def rank(self) -> int: ...


def number(value: float) -> str:
    return f"{value:.4g}"


def tensor_type(dtype: str, shape: Shape | None) -> str:
    return dtype if shape is None else f"{dtype}[{','.join(map(str, shape))}]"


def job(item: Job) -> str:
    return f"run {item.run}, rank {item.rank}"


def moment(item: TensorEvent | PauseStatus) -> str:
    return f"step {item.step}" + (f", request {item.request!r}" if item.request else "")


def held_ranks(fault: FaultStatus) -> str:
    ranks = "ranks" if len(fault.ranks) > 1 else "rank"
    return f"run {fault.run}, {ranks} {spans(fault.ranks)}, at a fault in step {fault.step}"


def time_left(seconds: float) -> str:
    return f"{max(seconds, 0):,.0f} s left to decide"


def spans(numbers: Iterable[int]) -> str:
    """Such as `0-3,7`."""
    runs = groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0])
    members = [[value for _, value in run] for _, run in runs]
    return ",".join(span(run[0], run[-1]) for run in members)


def span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def nonfinite(stats: Stats | None) -> str:
    """Such as `3 NaN, 1 +inf`; empty for a healthy tensor."""
    return bad_counts(stats.nan, stats.neg_inf, stats.pos_inf) if stats else ""


def bad_counts(nan: int, neg_inf: int, pos_inf: int) -> str:
    counts = {"NaN": nan, "-inf": neg_inf, "+inf": pos_inf}
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)


def moments(stats: Stats) -> str:
    """Empty if no element is a finite number."""
    if math.isnan(stats.min):
        return ""
    return "  ".join(f"{s} {number(getattr(stats, s))}" for s in ("min", "max", "mean", "std"))


def limits_of(rule: Rule) -> str:
    """What narrows a rule beside its pattern, such as `when nan, rank 0`."""
    fields = ("when", "every", "slot", "op", "run", "rank", "request")
    return ", ".join(f"{f} {getattr(rule, f)}" for f in fields if getattr(rule, f) is not None)


def rule_line(rule: Rule) -> Line:
    """The pattern, and in brackets what narrows it."""
    only = limits_of(rule)
    return [(rule.pattern, NAME), f" ({only})" if only else ""]


def element(value: object) -> str:
    if isinstance(value, bytes):
        text = value[:_TEXT_CHARACTERS].decode(errors="backslashreplace")
        return f'"{text}"...' if len(value) > _TEXT_CHARACTERS else f'"{text}"'
    return f"{value:.6g}" if isinstance(value, float | complex) else str(value)


def _inline(array: Array) -> str:
    if not array.ndim:
        return element(array.item())
    return f"[{', '.join(_inline(array[i, ...]) for i in range(len(array)))}]"


def _content(event: TensorEvent) -> str:
    value, stats = event.value, event.stats
    if value is not None and 0 < value.size <= _INLINE_ELEMENTS:
        return _inline(value)
    if stats is None:
        return f"({event.missing})"
    if not stats.count:
        return "(empty)"
    if event.dtype == "string":
        return counted(stats.count, "string")
    # The statistics of one real number are that number.
    if stats.count == 1 and not stats.nonfinite and "complex" not in event.dtype:
        return element(stats.min)
    if event.missing in (None, STATS_ONLY):
        return moments(stats)
    return f"{moments(stats)} ({event.missing})"


class EventLines:
    """One line a tensor, in columns that widen as longer names pass, under a line a run."""

    _WIDEST = 40

    def __init__(self) -> None:
        self._run = ""
        self._name_width = 16
        self._type_width = 14

    def __call__(self, event: TensorEvent) -> list[Line]:
        lines: list[Line] = []
        if event.run != self._run:
            self._run = event.run
            lines.append([(f"run {event.run}", "bold")])
        name = label(event)
        kind = tensor_type(event.dtype, event.shape)
        self._name_width = max(self._name_width, min(len(name), self._WIDEST))
        self._type_width = max(self._type_width, min(len(kind), self._WIDEST))
        step = str(event.step) + (f".{event.iteration}" if event.iteration is not None else "")
        rank = f"rank {event.rank} " if event.rank else ""
        request = f"request {event.request!r} " if event.request else ""
        line: list[Part] = [
            (f"step {step:<5} {rank}{request}", "dim"),
            (name, NAME),
            " " * (self._name_width - len(name)) + f"  {kind:<{self._type_width}}  ",
        ]
        bad = nonfinite(event.stats)
        if bad and event.value is not None and not event.shape:
            return [*lines, [*line, (_content(event), BAD)]]
        return [*lines, [*line, (bad, BAD), "  " if bad else "", _content(event)]]
