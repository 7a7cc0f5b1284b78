"""What a trap reports: a fault and what is to blame for it, and the steps that it has checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import msgspec

from . import ipython, markup
from .arrays import Shape
from .errors import ProtocolError
from .events import EVIDENCE, IDENTITY
from .jsonable import jsonable
from .plot import plot
from .refs import gradient_of
from .stats import Stats

Pass = Literal["forward", "backward", "update"]
Action = Literal["continued", "skipped", "stopped"]
# These causes say that a rank had bad values, and nothing of where they began.
SECOND_HAND = ("received", "unseen")

_SHOWN = 4
_TRENDS_SHOWN = 6
_TENSOR_ROWS = ("first bad", "given", "input", "parameter")


class Report:
    """The data of a note. It is read as it was sent, less the fields of later versions."""

    def to_json(self) -> dict[str, Any]:
        return {key.removesuffix("_"): value for key, value in jsonable(self).items()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        fields = {"pass_" if key == "pass" else key: value for key, value in data.items()}
        try:
            return msgspec.convert(fields, cls, strict=False)
        except msgspec.ValidationError as error:
            raise ProtocolError(f"a trap's report cannot be read: {error}") from None


@dataclass(frozen=True)
class Exhibit:
    """A tensor that a finding speaks of. If `saved`, the recording has its value."""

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
        if stats.nonfinite < stats.count and math.isnan(stats.min):  # strings have no range
            return text
        if stats.nonfinite < stats.count:
            parts.append(f"{'the rest ' if parts else ''}{stats.min:.3g} to {stats.max:.3g}")
        return f"{text}: {', '.join(parts) or 'empty'}"


@dataclass(frozen=True)
class Operand:
    """What an op was given. `value` is the element behind the first bad result, if just one is.

    `min` and `max` cover the whole operand, infinities included. A plain number has no dtype.
    """

    dtype: str = ""
    shape: Shape = ()
    value: float | None = None
    min: float | None = None
    max: float | None = None

    def __str__(self) -> str:
        if self.value is not None:
            return f"{self.value:.4g}"
        text = f"{self.dtype}{list(self.shape)}"
        if self.min is None or self.max is None:
            return text
        if self.min == self.max:
            return f"{text} all {self.min:.4g}"
        return f"{text} from {self.min:.4g} to {self.max:.4g}"


@dataclass(frozen=True)
class Culprit:
    """The op where a fault began. For a backward fault, its forward op. `line` 0 is unknown."""

    op: str
    file: str = ""
    line: int = 0
    code: str = ""
    operands: tuple[Operand, ...] = ()
    # The bad element, and whether it is one of the op's gradient and not of its result.
    result: float | None = None
    in_gradient: bool = False
    # The source around the line, and the number of its first line.
    context: tuple[str, ...] = ()
    context_line: int = 0

    @property
    def call(self) -> str:
        """Such as `exp(262.9) = inf`."""
        text = f"{self.op}({', '.join(map(str, self.operands))})"
        if self.result is None:
            return text
        result = "NaN" if math.isnan(self.result) else str(self.result)
        return f"the gradient of {text} is {result}" if self.in_gradient else f"{text} = {result}"


@dataclass(frozen=True)
class Finding(Report):
    """`module` is what to blame, and `name` the first bad tensor. docs/trap.md has the rest."""

    module: str
    pass_: Pass
    name: str
    step: int
    cause: str
    summary: str
    run: str = ""
    rank: int = 0
    iteration: int | None = None
    # How far the step had got. It orders the findings of several ranks.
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
    culprit: Culprit | None = None
    samples: tuple[int, ...] = ()
    # Where the samples are in the dataset, if the loader can tell, and the words for them.
    dataset_indices: tuple[int, ...] = ()
    sample_text: str = ""
    # How many rows the batch has, and along which axis of the data. 0 rows if that is unknown.
    batch_rows: int = 0
    batch_axis: int = 0
    # The modules that the bad value passed through, from the blamed one to the harm.
    path: tuple[str, ...] = ()
    reproduced: bool | None = None
    # None while the job is held, and for a finding that no trap made.
    action: Action | None = None
    action_text: str = ""
    repeats: tuple[int, ...] = ()
    # The failed step, as the framework's adapter needs it to run it again.
    recipe: Mapping[str, Any] = field(default_factory=dict, repr=False)
    request: str | None = None

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        """The report. Its first line stands alone."""
        where = "the update" if self.pass_ == "update" else f"the {self.pass_} pass"
        rank = f", rank {self.rank}" if self.rank or self.other_ranks else ""
        # A trap's iteration is a call of the module, which its details speak of.
        loop = f", iteration {self.iteration}" if self.iteration and self.op != EVIDENCE else ""
        request = f", request {self.request!r}" if self.request else ""
        lines = [f"Step {self.step}{request}{loop}{rank}, in {where}: {self.summary}"]
        lines += [f"  {label:<12}{text}" for label, text in self._rows() if text]
        return [*lines, *(f"  {detail}" for detail in self.details)]

    def _repr_html_(self) -> str:
        culprit, rows = self.culprit, [row for row in self._rows() if row[1]]
        main = [row for row in rows if row[0] not in (*_TENSOR_ROWS, "run-up")]
        source = []
        if culprit and culprit.context:
            main = [row for row in main if row[0] != "code"]
            source = [markup.source(culprit.context, culprit.context_line, culprit.line)]
        if self.run:
            main.append(("recorded as", self.run))
        return markup.card(
            self.lines()[0],
            *source,
            markup.table(main),
            markup.lines(self.details),
            *(
                plot(name, [step for step, _ in points], [size for _, size in points], [self.step])
                for name, points in self.run_up.items()
            ),
            markup.folded("Tensors", markup.table(row for row in rows if row[0] in _TENSOR_ROWS)),
            alarm=True,
        )

    def _rows(self) -> list[tuple[str, str]]:
        culprit = self.culprit
        if culprit and culprit.line:
            rows = [("line", ipython.place(culprit.file, culprit.line)), ("code", culprit.code)]
        else:
            rows = [("defined at", self.source), ("called from", self.called_from)]
        if culprit and culprit.operands:
            rows.append(("operands", culprit.call))
        rows += [("sample", self.sample_text), ("run", self.action_text)]
        rows.append(("first bad", self._first_bad()))
        groups = {"input": self.inputs, "parameter": self.parameters}
        if not self.inputs:  # the loss and the optimizer have the evidence in their place
            groups = {"given": self.evidence, **groups}
        for label, group in groups.items():
            exhibits = [exhibit for exhibit in group if exhibit.name != self.name]
            exhibits.sort(key=lambda exhibit: not (exhibit.stats and exhibit.stats.nonfinite))
            rows += [(label, str(exhibit)) for exhibit in exhibits[:_SHOWN]]
            if len(exhibits) > _SHOWN:
                rows.append((label, f"and {len(exhibits) - _SHOWN} more"))
        for name, points in self.run_up.items():
            if shown := points[-_TRENDS_SHOWN:]:
                sizes = " ".join("huge" if size == math.inf else f"{size:.3g}" for _, size in shown)
                rows.append(("run-up", f"{name}, steps {shown[0][0]} to {shown[-1][0]}: {sizes}"))
        return rows

    def _first_bad(self) -> str:
        """An op's result goes by the name of its module, whose own output may be another."""
        names = {self.module: "result", gradient_of(self.module): "gradient"}
        if (
            self.tensor
            and self.culprit
            and self.name in names
            and self.cause in ("nan", "overflow")
        ):
            return str(replace(self.tensor, name=f"the {names[self.name]} of {self.culprit.op},"))
        return str(self.tensor or self.name)


@dataclass(frozen=True)
class Repeats:
    """The later steps that had the fault which was reported at `step` and `position`."""

    step: int
    position: int
    count: int
    steps: tuple[int, ...]  # the first ones and the latest
    # The one of them that spoiled the weights, if the reported one had not.
    fatal_step: int | None = None


@dataclass(frozen=True)
class BadRequest:
    """A request with no report of its own, although the fetch `name` was not finite."""

    request: str
    step: int
    name: str


@dataclass(frozen=True)
class Coverage(Report):
    """What one publisher's trap has checked so far. Each replaces the one before it."""

    # None until a step has been checked.
    first_step: int | None = None
    last_step: int | None = None
    # The step at which this process began its work, as after a resume. A later `first_step`
    # means that the trap was set late.
    start_step: int = 0
    # Whether any of them had a backward pass. Otherwise only outputs were checked.
    trained: bool = False
    # Whether the trap was lifted or its job ended, so that no later step is missing from this.
    final: bool = False
    # What went unchecked between those steps, each as a sentence.
    gaps: tuple[str, ...] = ()
    # How many ranks the job has, as far as this one knows.
    world_size: int = 1
    # Updates dropped by the policy, and by the job's own loss scaler.
    skipped: int = 0
    scaler_skipped: int = 0
    repeats: tuple[Repeats, ...] = ()
    bad_requests: tuple[BadRequest, ...] = ()  # the latest


@dataclass(frozen=True)
class Skipped(Report):
    """An update that was left out, `by` the job's loss scaler or by the trap's policy."""

    in_a_row: int
    scale: float | None = None
    by: Literal["scaler", "policy"] = "scaler"


def nonfinite_word(stats: Stats | None) -> str:
    return "an infinity" if stats and stats.nonfinite and not stats.nan else "NaN"
