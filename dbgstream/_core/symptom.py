"""A symptom, and the account of what was examined. Both travel as notes."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from . import markup
from .errors import InvalidArgument

KINDS = (
    *("no_gradient", "not_optimized", "updates_vanish", "gradients_not_cleared", "eval_mode"),
    *("dead_units", "spike", "diverging", "near_overflow", "ranks_differ"),
)


@dataclass(frozen=True)
class Symptom:
    """Something wrong that makes no NaN.

    `names` are modules or parameters, and empty for the loss. `step` is the first in which it was
    seen. A spike has `samples`, the rows that stand out, and `batch`, the names of its evidence.
    """

    kind: str
    names: tuple[str, ...]
    step: int
    summary: str
    advice: str
    run: str = ""
    rank: int = 0
    samples: tuple[int, ...] = ()
    batch: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        rank = f", rank {self.rank}" if self.rank else ""
        return [f"{self.kind}, step {self.step}{rank}: {self.summary}", f"  {self.advice}"]

    def _repr_html_(self, *plots: str) -> markup.Html:
        return markup.card(self.lines()[0], markup.lines([self.advice]), *plots, alarm=True)

    def to_json(self) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(
            str(data["kind"]),
            tuple(map(str, data["names"])),
            int(data["step"]),
            str(data["summary"]),
            str(data["advice"]),
            samples=tuple(map(int, data.get("samples", ()))),
            batch=tuple(map(str, data.get("batch", ()))),
        )


@dataclass(frozen=True)
class Checkup:
    """How much of one process has been examined so far. `unseen` has sentences."""

    first_step: int
    last_step: int
    steps: int
    samples: int
    symptoms: int
    unseen: tuple[str, ...] = ()
    final: bool = False

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"unseen": list(self.unseen)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        counts = ("first_step", "last_step", "steps", "samples", "symptoms")
        first, last, steps, samples, symptoms = (int(data[key]) for key in counts)
        unseen = tuple(map(str, data["unseen"]))
        return cls(first, last, steps, samples, symptoms, unseen, bool(data["final"]))


@dataclass(frozen=True)
class Checksums:
    """The norms of weights, by name, that should be equal on all the ranks of `group`."""

    group: tuple[int, ...]
    norms: Mapping[str, float] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"group": list(self.group), "norms": dict(self.norms)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        norms = {str(name): float(norm) for name, norm in dict(data["norms"]).items()}
        return cls(tuple(map(int, data["group"])), norms)


def check_kinds(kinds: str | Iterable[str]) -> tuple[str, ...]:
    """Kinds to mute, as people type them: one, several, or several with commas."""
    texts = kinds if isinstance(kinds, Iterable) and not isinstance(kinds, str) else [kinds]
    words = [word for text in texts for word in str(text).replace(",", " ").split()]
    found = tuple(word.lower().replace("-", "_") for word in words)
    for word, kind in zip(words, found, strict=True):
        if kind not in KINDS:
            raise InvalidArgument(f"{word!r} is no kind of symptom; they are {', '.join(KINDS)}")
    return found
