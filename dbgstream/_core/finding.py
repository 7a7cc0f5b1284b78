"""A fault and what is to blame for it, as a trap reports it and as `why` returns it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .arrays import Shape
from .errors import ProtocolError
from .events import EVIDENCE, IDENTITY
from .jsonable import jsonable
from .stats import Stats

PASSES = ("forward", "backward", "update")
_SHOWN = 4
_TRENDS_SHOWN = 6


@dataclass(frozen=True)
class Exhibit:
    """A tensor that a finding speaks of. If `saved`, the recording was sent its value."""

    name: str
    dtype: str
    shape: Shape
    stats: Stats | None
    saved: bool = False
    slot: int = 0

    def __str__(self) -> str:
        text = f"{self.name} {self.dtype}{list(self.shape)}"
        stats = self.stats
        if stats is None:
            return f"{text}: not kept"
        counts = ((stats.nan, "NaN"), (stats.pos_inf, "+inf"), (stats.neg_inf, "-inf"))
        parts = [f"{count:,} {what}" for count, what in counts if count]
        if stats.nonfinite < stats.count:
            parts.append(f"{'the rest ' if parts else ''}{stats.min:.3g} to {stats.max:.3g}")
        return f"{text}: {', '.join(parts) or 'empty'}"


@dataclass(frozen=True)
class Finding:
    """`module` is what to blame, and `name` the first bad tensor. docs/pytorch.md has the rest."""

    module: str
    pass_: str
    name: str
    step: int
    cause: str
    summary: str
    run: str = ""
    rank: int = 0
    iteration: int | None = None
    # How many tensors the step had computed before; it orders the findings of several ranks.
    position: int = 0
    kind: str = ""
    source: str = ""
    called_from: str = ""
    op: str = IDENTITY
    details: tuple[str, ...] = ()
    tensor: Exhibit | None = None
    inputs: tuple[Exhibit, ...] = ()
    parameters: tuple[Exhibit, ...] = ()
    evidence: tuple[Exhibit, ...] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)
    run_up: Mapping[str, Sequence[tuple[int, float]]] = field(default_factory=dict)
    other_ranks: tuple[Mapping[str, Any], ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {key.removesuffix("_"): value for key, value in jsonable(self).items()}

    @classmethod
    def _from_json(cls, data: Mapping[str, Any]) -> "Finding":
        """Reads what a job sent. Fields that a later version adds are left out."""
        try:
            values = {}
            for known in dataclasses.fields(cls):
                if (key := known.name.removesuffix("_")) in data:
                    values[known.name] = _READERS.get(key, str)(data[key])
            return cls(**values)
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
            raise ProtocolError(f"a trap's report cannot be read: {error!r}") from None

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> list[str]:
        where = "the update" if self.pass_ == "update" else f"the {self.pass_} pass"
        rank = f", rank {self.rank}" if self.rank or self.other_ranks else ""
        # A trap's iteration is a call of the module, which its details speak of.
        loop = f", iteration {self.iteration}" if self.iteration and self.op != EVIDENCE else ""
        lines = [f"Step {self.step}{loop}{rank}, in {where}: {self.summary}"]
        rows = [("defined at", self.source), ("called from", self.called_from)]
        rows.append(("first bad", str(self.tensor or self.name)))
        groups = {"input": self.inputs, "parameter": self.parameters}
        if not self.inputs:  # the loss and the optimizer have the evidence in their place
            groups = {"given": self.evidence, **groups}
        for label, group in groups.items():
            exhibits = [exhibit for exhibit in group if exhibit.name != self.name]
            worst_first = sorted(exhibits, key=lambda e: not (e.stats and e.stats.nonfinite))
            rows += [(label, str(exhibit)) for exhibit in worst_first[:_SHOWN]]
            if len(exhibits) > _SHOWN:
                rows.append((label, f"and {len(exhibits) - _SHOWN} more"))
        for name, points in self.run_up.items():
            if shown := points[-_TRENDS_SHOWN:]:
                sizes = " ".join("huge" if size == math.inf else f"{size:.3g}" for _, size in shown)
                rows.append(("run-up", f"{name}, steps {shown[0][0]} to {shown[-1][0]}: {sizes}"))
        lines += [f"  {label:<12}{text}" for label, text in rows if text]
        return [*lines, *(f"  {detail}" for detail in self.details)]


def _exhibit(data: Mapping[str, Any]) -> Exhibit:
    stats = None
    if data["stats"] is not None:
        fields = dataclasses.fields(Stats)
        stats = Stats(*(known.type(data["stats"][known.name]) for known in fields))  # type: ignore[operator]
    shape = tuple(map(int, data["shape"]))
    name, dtype = str(data["name"]), str(data["dtype"])
    return Exhibit(name, dtype, shape, stats, bool(data["saved"]), int(data["slot"]))


_READERS: dict[str, Any] = {
    **dict.fromkeys(("step", "rank", "position"), int),
    **dict.fromkeys(("inputs", "parameters", "evidence"), lambda data: tuple(map(_exhibit, data))),
    "pass": lambda data: PASSES[PASSES.index(data)],
    "iteration": lambda data: None if data is None else int(data),
    "details": lambda data: tuple(map(str, data)),
    "tensor": lambda data: None if data is None else _exhibit(data),
    "arguments": dict,
    "run_up": lambda data: {
        name: [(int(step), float(size)) for step, size in points] for name, points in data.items()
    },
    "other_ranks": lambda data: tuple(map(dict, data)),
}


def nonfinite_word(stats: Stats | None) -> str:
    return "an infinity" if stats and stats.nonfinite and not stats.nan else "NaN"
