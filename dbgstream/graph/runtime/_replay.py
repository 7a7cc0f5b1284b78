"""Runs a plan again in the calling thread, and notes how non-finite values flow through it.

Invariants:
- No kernel with effects is called: its results come from the tape.
- A tensor that is only passed on, as by Identity or a loop's nodes, keeps its `Seen`.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core import limits
from ..._core.dtypes import Array
from ..._core.errors import InvalidArgument
from ..._core.refs import label
from ..._diagnose import graph_runs
from ..._diagnose.graph_runs import Badness
from ..._diagnose.record import Op, Origin, Scope, Value
from ..model._nodes import Node, Output, ref_of
from ..model._sharing import GilSharer
from ..model._values import ARRAYS
from ._finite import FINITE, badness
from ._plan import Frame, Plan, Step
from ._steps import DEAD, LIVE, Registers, scalar_form
from ._tape import Tape

# A tensor, and how often it had been computed before.
Site = tuple[Output, int]

# Each element of the result comes from those of the operands at its own place.
ELEMENTWISE = re.compile(
    "Abs|A?(Cos|Sin|Tan|cos|sin|tan)h?|Add(N|V2)?|Atan2|BiasAdd|Cast|Ceil|Clip(ByValue)?|Erfc?"
    "|(Real|Floor|Truncate)?(Div|Mod)|Exp(m1)?|Floor|Gelu|Inv|Log(1p)?|M(ax|in)imum|Mul|Neg|Pow"
    "|Reciprocal|(Leaky)?Relu6?|Rsqrt|SelectV2|Sigmoid|Softplus|Sqrt|Square(dDifference)?|Sub|Where"
)
_MOVES = re.compile("Cast|Expand(Dims)?|Identity|Reshape|Slice|Squeeze|Trilu|Unsqueeze")
_KEPT_BYTES = 128 * limits.MIB
# Past this many, as in a long loop, only those are noted where something new went bad.
_MOST_VALUES = 5_000
_MOST_ROWS = 4096


@dataclass(eq=False, kw_only=True)
class Seen(Value):
    site: Site
    # Whether it has a bad element that no operand explains, unless a mask.
    is_origin: bool = True
    # Whether its bad elements all come from masks.
    is_meant: bool = False
    # It and its node's operands, where a report may need them and there was room.
    tensor: Any = None
    operands: Sequence[Any] = ()
    # For a feed or a constant: the first bad result that was made from it.
    first_use: "Seen | None" = None


@dataclass(frozen=True)
class Batch:
    size: int
    tensors: Collection[Output]  # those that depend on a feed with these rows


def name_of(output: Output) -> str:
    return label(ref_of(output))


class Replay:
    """What goes bad at the `healed` sites becomes 1. Tensors at `focus` are kept in any case.

    `check_time` raises to end it.
    """

    def __init__(
        self,
        plan: Plan,
        tape: Tape,
        batch: Batch,
        check_time: Callable[[], None],
        healed: Collection[Site] = (),
        focus: Site | None = None,
    ) -> None:
        self._plan, self._edits, self._batch = plan, tape.edits, batch
        self._check_time, self._healed, self._focus = check_time, healed, focus
        self._registers: Registers = [DEAD] * plan.size
        self._outputs = {place.register: output for output, place in plan.tensors.items()}
        self._effects = {x.step: iter(tape.results.get(x.node, ())) for x in plan.effects}
        self._seen: dict[int, Seen | None] = {}  # by register
        self._times: Counter[Output] = Counter()
        self._position = self._count = self._kept_bytes = 0
        self._sharer = GilSharer()

    def run(self, feeds: Mapping[Output, object]) -> list[tuple[object, Seen | None]]:
        """Each fetch, with its account if it is bad."""
        for output, value in feeds.items():
            self._registers[self._plan.tensors[output].register] = value
        self._walk(self._plan.root, None)
        return [(self._registers[at], self._seen.get(at)) for at in self._plan.fetched]

    def _walk(self, frame: Frame, iteration: int | None) -> None:
        regs = self._registers
        for step in frame.steps:
            self._check_time()
            self._sharer.share()
            if step.loop:
                self._iterate(step.loop)
            else:
                if step in self._effects:
                    self._play(step)
                elif step.run(regs):
                    step.run(regs, True)
                self._position += 1
                for register in step.writes:
                    if regs[register] is not DEAD:
                        self._seen[register] = self._look(step, register, iteration)
            for register in step.frees:
                regs[register] = DEAD

    def _play(self, step: Step) -> None:
        regs, (*targets, token) = self._registers, step.writes
        if any(regs[source] is DEAD for source in step.reads):
            return
        results = next(self._effects[step], ())
        if len(results) != len(targets):
            raise InvalidArgument("the replay took another path than the run")
        for target, result in zip(targets, results, strict=True):
            regs[target] = result
        regs[token] = LIVE

    def _iterate(self, loop: Frame) -> None:
        iteration = 0
        while not iteration or any(self._registers[at] is not DEAD for at in loop.carried):
            self._walk(loop, iteration)
            iteration += 1

    def _look(self, step: Step, register: int, iteration: int | None) -> Seen | None:
        regs, output = self._registers, self._outputs.get(register)
        edit = self._edits.get((output, iteration)) if output is not None else None
        if edit is None:
            for source in step.reads:
                if regs[source] is regs[register]:
                    return self._seen.get(source)
        else:
            regs[register] = scalar_form(edit)
        if output is None:
            return None
        site = output, self._times[output]
        self._times[output] += 1
        value = regs[register]
        node = output.node
        is_given = output in self._plan.task.feeds or not (node.inputs or step in self._effects)
        reads = () if is_given or edit is not None else step.reads[: len(node.inputs)]
        if site in self._healed and isinstance(value, ARRAYS):
            value = regs[register] = self._heal(node, value, reads)
        bad = badness(value)
        if bad == FINITE:
            return None
        seen = Seen(*bad, name=name_of(output), site=site, rows=self._rows(output, value))
        scope = Scope(node.name, node.op, iteration)
        if edit is not None:
            seen.op, seen.tensor = Op("an edit", scope, position=self._position), value
            return seen
        if is_given:
            self._describe_given(seen, value, bad)
            return seen
        return self._describe_computed(seen, value, bad, scope, reads)

    def _heal(self, node: Node, value: Any, reads: Sequence[int]) -> object:
        """A bad element that an elementwise node has only passed on stays."""
        spoiled = ~np.isfinite(value)
        if is_elementwise(node, value, [self._registers[source] for source in reads]):
            for source in reads:
                earlier = self._seen.get(source)
                if earlier and not earlier.is_meant:
                    spoiled = spoiled & np.isfinite(self._registers[source])
                elif earlier:
                    spoiled = spoiled & (value != self._registers[source])
        return scalar_form(np.where(spoiled, np.ones_like(value), value))

    def _rows(self, output: Output, value: object) -> tuple[int, ...]:
        size = self._batch.size
        if not isinstance(value, np.ndarray) or value.shape[:1] != (size,):
            return ()
        if output not in self._batch.tensors:
            return ()
        rows = np.flatnonzero(~np.isfinite(value).reshape(size, -1).all(axis=1))
        return tuple(rows.tolist()) if len(rows) <= _MOST_ROWS else ()

    def _describe_given(self, seen: Seen, value: object, bad: Badness) -> None:
        is_fed = seen.site[0] in self._plan.task.feeds
        seen.origin, seen.tensor = Origin.DATA if is_fed else Origin.PARAMETER, value
        if isinstance(value, ARRAYS) and bad == Badness(neg_inf=True):
            is_mask = graph_runs.is_given_mask(np.asarray(value), is_constant=not is_fed)
            seen.is_mask, seen.is_meant, seen.is_origin = is_mask, is_mask, not is_mask

    def _describe_computed(
        self, seen: Seen, value: object, bad: Badness, scope: Scope, reads: Sequence[int]
    ) -> Seen:
        node, operands = seen.site[0].node, [self._registers[source] for source in reads]
        given = [(x, self._seen.get(source)) for x, source in zip(operands, reads, strict=True)]
        bad_operands = [(operand, earlier) for operand, earlier in given if earlier]
        has_own = False
        if bad_operands and is_elementwise(node, value, operands):
            bad_operands, has_own = _reaching(np.asarray(value), bad_operands)
        inputs = [earlier for _, earlier in bad_operands]
        if has_own and all(earlier.is_meant for earlier in inputs):
            inputs = []  # a mask is not to blame for an overflow beside it
        had = [any(getattr(earlier, kind) for earlier in inputs) for kind in Badness._fields]
        is_new = has_own or any(now > before for now, before in zip(bad, had, strict=True))
        self._count += 1
        if self._count > _MOST_VALUES and not is_new and len(inputs) == 1:
            return inputs[0]
        seen.op = Op(node.op, scope, inputs=list(inputs), position=self._position)
        only_masks = all(earlier.is_meant for earlier in inputs)
        if bad == Badness(neg_inf=True) and isinstance(value, ARRAYS):
            seen.is_mask = not inputs and _makes_mask(node, value, operands)
            seen.is_meant = only_masks if inputs else seen.is_mask
        seen.is_origin = (has_own or only_masks) and not seen.is_meant
        unused = [x for x in inputs if x.op is None and x.first_use is None]
        for earlier in unused:
            earlier.first_use = seen
            if earlier.origin is Origin.PARAMETER:  # as a table has, of which some rows read one
                earlier.rows = seen.rows
        if is_new or unused or seen.site == self._focus:
            self._keep(seen, value, operands)
        return seen

    def _keep(self, seen: Seen, value: object, operands: Sequence[object]) -> None:
        self._kept_bytes += sum(getattr(x, "nbytes", 0) + 256 for x in (value, *operands))
        if self._kept_bytes <= _KEPT_BYTES or seen.site == self._focus:
            seen.tensor, seen.operands = value, operands


def is_elementwise(node: Node, result: object, operands: Sequence[Any]) -> bool:
    if not ELEMENTWISE.fullmatch(node.op) or not isinstance(result, ARRAYS):
        return False
    try:  # a bias along another axis than the last does not line up
        shapes = [np.shape(operand) for operand in operands]
        lines_up = np.broadcast_shapes(*shapes) == result.shape
    except ValueError:
        return False
    return lines_up and node.attrs.get("data_format", "NHWC") == "NHWC"


def _reaching(
    result: Array, operands: list[tuple[Any, Seen]]
) -> tuple[list[tuple[Any, Seen]], bool]:
    """Those that are bad where the result is, and whether it is bad anywhere else."""
    bad = ~np.isfinite(result)
    own, reaching = bad, []
    for operand, seen in operands:
        finite = np.isfinite(operand)
        own = own & finite
        if (bad & ~finite).any():
            reaching.append((operand, seen))
    return reaching, bool(own.any())


def _makes_mask(node: Node, result: object, operands: Sequence[object]) -> bool:
    if node.op == "ConstantOfShape":
        return True
    source = node.inputs[0] if node.inputs else None
    while source is not None and _MOVES.fullmatch(source.node.op) and "float" in source.dtype:
        source = source.node.inputs[0]
    # The log of a plain feed is no mask: zeros in the data are the commonest fault of all.
    of_flags = source is not None and (
        (bool(source.dtype) and "float" not in source.dtype) or "value" in source.node.attrs
    )
    arrays = [np.asarray(x) for x in operands if isinstance(x, ARRAYS)]
    return graph_runs.is_made_mask(node.op, np.asarray(result), arrays, of_flags=of_flags)
