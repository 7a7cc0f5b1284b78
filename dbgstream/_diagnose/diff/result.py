"""What `diff` returns, as data and as text."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from ..._core import markup
from ..._core.arrays import Shape
from ..._core.plot import plot
from ..._core.wording import counted

LayerVerdict = Literal["identical", "rounding", "noise", "unverified", "drift", "diverged"]
Verdict = Literal["identical", "rounding", "unverified", "drift", "diverged", "incomparable"]
Omission = Literal["values", "names", "events", "steps", "ranks", "lost"]

_OMISSIONS: dict[Omission, str] = {
    "values": "some values are missing",
    "names": "some names have no partner",
    "events": "one side sent some tensors more often",
    "steps": "some steps are on one side only",
    "ranks": "some ranks were not compared",
    "lost": "some tensors were lost",
}

_ROWS = 12
_LISTED = 5


@dataclass(frozen=True, slots=True)
class Side:
    run: str
    rank: int
    request: str | None = None

    def __str__(self) -> str:
        request = f", request {self.request!r}" if self.request else ""
        return f"run {self.run!r}, rank {self.rank}{request}"

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass(frozen=True, slots=True)
class Layer:
    """One tensor on both sides. `step` is A's.

    `error` is |a - b| / max(|a|, |b|) in the Euclidean norm; for integers, booleans and
    strings, the share of elements that differ. With `basis` "stats" it is a lower bound.
    `limit` is the most that rounding explains at this place. `key` is A's `name:slot:op`, and
    `occurrence` counts that tensor's events in the step from 0.
    """

    name: str
    name_b: str
    step: int
    iteration: int | None
    verdict: LayerVerdict
    basis: Literal["values", "stats"]
    error: float
    limit: float
    max_abs: float | None
    dtype_a: str
    dtype_b: str
    shape_a: Shape
    shape_b: Shape
    detail: str
    key: str
    key_b: str
    occurrence: int
    occurrence_b: int

    @property
    def parted(self) -> bool:
        return self.verdict in ("drift", "diverged")

    @property
    def place(self) -> str:
        other = f" ({self.name_b!r} in B)" if self.name_b != self.name else ""
        # As `show --iteration` counts: where the job gave no number, by the place in the step.
        iteration = self.occurrence if self.iteration is None else self.iteration
        loop = f", iteration {iteration}" if iteration else ""
        return f"{self.name!r}{other} at step {self.step}{loop}"

    def to_json(self) -> dict[str, Any]:
        data = asdict(self) | {"shape_a": list(self.shape_a), "shape_b": list(self.shape_b)}
        if self.max_abs == math.inf:
            data["max_abs"] = None
        return data


@dataclass(frozen=True, slots=True)
class Diff:
    """How two runs or ranks compare.

    `first` is where they part, and `first_difference` the first tensor that is not equal.
    `layers` has one entry a name, in A's order of execution: from the step where they part,
    or else the worst of all steps. `only_a` and `only_b` are the names without a partner.
    `unverified` is what stands between the verdict of that name and agreement.
    """

    a: Side
    b: Side
    verdict: Verdict
    first: Layer | None
    first_difference: Layer | None
    layers: tuple[Layer, ...]
    only_a: tuple[str, ...]
    only_b: tuple[str, ...]
    steps: int
    compared: int
    caveats: tuple[str, ...]
    unverified: tuple[Omission, ...] = ()

    @property
    def summary(self) -> str:
        scope = f"{counted(self.compared, 'tensor')} in {counted(self.steps, 'step')}"
        if self.first and self.verdict == "drift":
            return (
                f"They drift apart: the error grows with no jump to blame, and reaches "
                f"{self.first.error:.2g} in {self.first.place}."
            )
        if self.first:
            return f"They part in {self.first.place}: {self.first.detail}."
        if self.verdict == "incomparable":
            return "Nothing could be compared."
        if self.unverified:
            reasons = "; ".join(_OMISSIONS[kind] for kind in self.unverified)
            return f"Agreement is not verified: {reasons}. No fault shows in {scope}."
        if self.first_difference is None:
            return f"They are identical: {scope}."
        rounded = [layer for layer in self.layers if layer.verdict == "rounding"]
        worst = max(rounded, key=lambda layer: layer.error, default=None)
        largest = f" The largest error is {worst.error:.2g}, in {worst.place}." if worst else ""
        return f"They differ by no more than rounding: {scope}.{largest}"

    def omitting(self, *omissions: Omission) -> "Diff":
        """With more that was not compared. A difference stands, and agreement does not."""
        if not omissions or self.first or self.verdict == "incomparable":
            return self
        unverified = tuple(kind for kind in _OMISSIONS if kind in (*self.unverified, *omissions))
        return replace(self, verdict="unverified", unverified=unverified)

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "summary": self.summary,
            "a": self.a.to_json(),
            "b": self.b.to_json(),
            "first": self.first and self.first.to_json(),
            "first_difference": self.first_difference and self.first_difference.to_json(),
            "layers": [layer.to_json() for layer in self.layers],
            "only_a": list(self.only_a),
            "only_b": list(self.only_b),
            "steps": self.steps,
            "compared": self.compared,
            "caveats": list(self.caveats),
            "unverified": list(self.unverified),
        }

    def report(self, full: bool = False) -> str:
        """Plain text, safe for a terminal. Without `full`, only the layers that matter most."""
        lines = [f"A: {self.a}", f"B: {self.b}", self.summary, *self._first_difference()]
        shown = self.layers if full else self._excerpt()
        if shown:
            lines += ["", *_table(shown, self.first)]
        if 0 < len(shown) < len(self.layers):
            lines.append(f"  ({len(shown)} of {len(self.layers)} layers shown)")
        notes = self._notes(full)
        return "\n".join([*lines, "", *notes] if notes else lines)

    def __str__(self) -> str:
        return self.report()

    def _repr_html_(self) -> str:
        shown = self._excerpt()
        body = [markup.lines([f"A: {self.a}. B: {self.b}.", *self._first_difference()])]
        if any(layer.error for layer in self.layers):
            errors = [layer.error for layer in self.layers]
            marks = [self.layers.index(self.first)] if self.first else []
            body.append(plot("relative error", range(len(errors)), errors, marks, unit="layer"))
        if shown:
            rows = [(*_cells(layer), layer.verdict, layer.name) for layer in shown]
            marked = shown.index(self.first) if self.first else None
            body.append(markup.table(rows, ("step", "error", "limit", "verdict", "name"), marked))
        if 0 < len(shown) < len(self.layers):
            body.append(markup.lines([f"{len(shown)} of {len(self.layers)} layers shown"]))
        body.append(markup.lines(self._notes(full=False)))
        return markup.card(self.summary, *body, alarm=self.first is not None)

    def _first_difference(self) -> list[str]:
        if self.first_difference and self.first_difference != self.first:
            return [f"The first difference of any size is in {self.first_difference.place}."]
        return []

    def _notes(self, full: bool) -> list[str]:
        unpaired = [
            f"No partner for {counted(len(names), 'name')} of {side}: {_listing(names, full)}"
            for side, names in (("A", self.only_a), ("B", self.only_b))
            if names
        ]
        return [*unpaired, *self.caveats]

    def _excerpt(self) -> tuple[Layer, ...]:
        """The layers around the parting, or else those with the largest errors."""
        if self.first:
            start = max(self.layers.index(self.first) - _ROWS // 2, 0)
            return self.layers[start : start + _ROWS]
        unequal = [layer for layer in self.layers if layer.verdict != "identical"]
        worst = set(sorted(unequal, key=lambda x: (x.verdict == "noise", -x.error))[:_ROWS])
        return tuple(layer for layer in unequal if layer in worst)


def _cells(layer: Layer) -> tuple[str, str, str]:
    bound = ">=" if layer.basis == "stats" else ""
    error = f"{bound}{layer.error:.1e}" if layer.error else "0"
    return str(layer.step), error, f"{layer.limit:.1e}"


def _table(layers: tuple[Layer, ...], first: Layer | None) -> list[str]:
    lines = [f"  {'step':>6} {'error':>10} {'limit':>8}  {'verdict':<10}  name"]
    for layer in layers:
        step, error, limit = _cells(layer)
        # Names come from the job: repr keeps their control characters out of the terminal.
        name = layer.name if layer.name.isprintable() else repr(layer.name)
        lines.append(
            f"{'>' if layer == first else ' '} {step:>6} {error:>10} {limit:>8}  "
            f"{layer.verdict:<10}  {name}"
        )
    return lines


def _listing(names: tuple[str, ...], full: bool) -> str:
    shown = names if full else names[:_LISTED]
    more = ", ..." if len(shown) < len(names) else ""
    return ", ".join(map(repr, shown)) + more
