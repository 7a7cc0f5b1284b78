"""A rule's `when`: a fixed little grammar, so that a listener never sends code."""

import math
import re
from dataclasses import dataclass

from .errors import InvalidArgument
from .events import check_text
from .stats import Stats

_STATS = ("min", "max", "mean", "std", "absmax", "norm", "zeros")
_COMPARISON = re.compile(r"(\w+)\s*([<>=!]+)\s*(.*)", re.DOTALL)
_FORMS = f"use nan, nonfinite, STAT > N or STAT < N, where STAT is one of {', '.join(_STATS)}"


@dataclass(frozen=True, slots=True)
class Condition:
    stat: str
    sign: str = ""
    bound: float = 0.0

    @classmethod
    def parse(cls, text: str) -> "Condition":
        check_text("a condition", text)
        plain = text.strip().lower().replace("\N{MINUS SIGN}", "-")
        word = re.sub(r"[\s_-]", "", plain)
        if word in ("nan", "nonfinite"):
            return cls(word)
        found = _COMPARISON.fullmatch(plain)
        if not found:
            raise InvalidArgument(f"cannot read the condition {text!r}: {_FORMS}")
        stat, sign, number = found.groups()
        if stat not in _STATS:
            raise InvalidArgument(f"unknown statistic {stat!r} in condition {text!r}: {_FORMS}")
        if sign not in ("<", ">"):
            raise InvalidArgument(f"the condition {text!r} compares with {sign}: use > or <")
        is_percentage = stat == "zeros" and number.endswith("%")
        try:
            bound = float(f"{number[:-1].strip()}e-2" if is_percentage else number)
        except ValueError:
            bound = math.nan
        if math.isnan(bound):
            raise InvalidArgument(
                f"{number!r} in the condition {text!r} is not a number such as 0.5 or 1e4"
            )
        if stat == "zeros" and not 0 <= bound <= 1:
            raise InvalidArgument(
                f"zeros in the condition {text!r} is a share from 0 to 1, such as 0.9 or 90%"
            )
        return cls(stat, sign, bound)

    def __str__(self) -> str:
        if not self.sign:
            return self.stat
        return f"{self.stat} {self.sign} {repr(self.bound).removesuffix('.0')}"

    def holds(self, stats: Stats | None) -> bool:
        if stats is None:
            return False
        if not self.sign:
            return bool(getattr(stats, self.stat))
        values = _with_infinities(self.stat, stats)
        return any(v > self.bound if self.sign == ">" else v < self.bound for v in values)


def _with_infinities(stat: str, stats: Stats) -> list[float]:
    """The statistic as if infinities were numbers. With both signs, the mean is either."""
    if stat == "zeros":
        return [stats.zeros / stats.count] if stats.count else []
    finite: float = _norm(stats) if stat == "norm" else getattr(stats, stat)
    infinite = [-math.inf] * bool(stats.neg_inf) + [math.inf] * bool(stats.pos_inf)
    if not infinite:
        return [finite]
    if stat == "mean":
        return infinite
    if stat in ("std", "absmax", "norm"):
        return [math.inf]
    candidates = infinite if math.isnan(finite) else [*infinite, finite]
    return [min(candidates) if stat == "min" else max(candidates)]


def _norm(stats: Stats) -> float:
    """The Euclidean norm of the finite elements; NaN if there are none."""
    return math.sqrt(stats.count - stats.nonfinite) * math.hypot(stats.mean, stats.std)
