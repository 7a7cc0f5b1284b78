"""Turns a run with a bad fetch into a case, by replaying it. All of it is for a thread."""

import bisect
import functools
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..._adapt.batches import outlier_remark
from ..._adapt.cases import Case, exhibit
from ..._core import limits
from ..._core.dtypes import Array
from ..._core.errors import Error
from ..._core.events import EVIDENCE
from ..._core.finding import Exhibit, Operand
from ..._core.stats import Stats
from ..._diagnose import graph_runs
from ..._diagnose.blame import Cause, blame
from ..._diagnose.graph_runs import Badness
from ..._diagnose.record import Scope, StepRecord
from ..._diagnose.wording import describe, rows_text
from ..model._graph import BaseGraph
from ..model._nodes import Output
from ..model._sharing import ONE_THREAD, sharing_gil
from ..model._values import ARRAYS, family
from ._finite import FINITE
from ._plan import Plan
from ._replay import Batch, Replay, Seen, Site, is_elementwise, name_of
from ._tape import Tape, copied

# A replay has one thread, and looks at every tensor.
_PATIENCE, _LEAST_SECONDS = 200, 60
# A larger operand is only described. It follows from the feeds, which it could evict.
_OPERAND_BYTES = 4 * limits.MIB


@dataclass
class BadRun:
    """`bad` and `shapes` have an entry for each fetch."""

    plan: Plan  # node by node
    is_fused: bool
    step: int
    tape: Tape
    bad: Sequence[Badness]
    shapes: Sequence[tuple[int, ...]]
    feeds: Mapping[Output, object] = field(default_factory=dict)
    ended: float = field(default_factory=time.monotonic)
    # Where each bad fetch is not finite, by its position.
    spoiled: dict[int, Array] = field(default_factory=dict)

    @property
    def worst(self) -> int:
        """The position of the fetch with the worst values."""
        return self.bad.index(max(self.bad))

    def copy_from(self, feeds: Mapping[Output, object], results: Sequence[object]) -> None:
        """Takes what it needs of the caller's arrays, which may change once the run returns."""
        for index, result in enumerate(results):
            if isinstance(result, np.ndarray) and self.bad[index] != FINITE:
                self.spoiled[index] = ~np.isfinite(result)
        self.feeds = {output: copied(value) for output, value in feeds.items()}


class _Stopped(Exception):
    pass


class _Verdict(NamedTuple):
    """The origin that has spoiled a fetch, if that took finding out, and the rows it spoiled."""

    origin: Site | None
    rows: tuple[int, ...]


def explain(run: BadRun, abandoned: threading.Event) -> Case | None:
    """None if the fetches hold nothing worse than masks."""
    if run.tape.obstacle:
        return unexplained(run, run.tape.obstacle)
    ONE_THREAD.set(True)
    try:
        with np.errstate(all="ignore"):
            return _Inquiry(run, abandoned).case()
    except _Stopped:
        return unexplained(run, graph_runs.TOO_SLOW)
    except Error as error:
        return unexplained(run, graph_runs.failure_text(error))


def unexplained(run: BadRun, obstacle: str, summarizes: bool = True) -> Case:
    """Unless it `summarizes`, it looks at no tensor, and the event loop may call it."""
    index = run.worst
    fetch = run.plan.task.fetches[index]
    shown = Exhibit(name_of(fetch), fetch.dtype, run.shapes[index], None)
    scope = Scope(fetch.node.name, fetch.node.op)
    finding = graph_runs.unexplained(run.step, scope, shown, run.bad[index], obstacle, run.is_fused)
    case = Case(finding)
    _add_feeds(case, run, summarizes)
    return case


def _add_feeds(case: Case, run: BadRun, summarizes: bool = True) -> None:
    evidence = []
    for output, value in run.feeds.items():
        if isinstance(value, ARRAYS):
            name, array = name_of(output), np.asarray(value)
            case.tensors[name] = array
            plain = Exhibit(name, output.dtype, array.shape, None)
            evidence.append(exhibit(name, array) if summarizes else plain)
    recipe = {
        "feeds": sorted(map(name_of, run.plan.task.feeds)),
        "fetches": list(map(name_of, run.plan.task.fetches)),
    }
    case.change(op=EVIDENCE, evidence=tuple(evidence), recipe=recipe, action="continued")


class _Inquiry:
    def __init__(self, run: BadRun, abandoned: threading.Event) -> None:
        self._run, self._abandoned = run, abandoned
        seconds = run.ended - run.tape.began
        self._deadline = time.monotonic() + max(_LEAST_SECONDS, _PATIENCE * seconds)
        self._batch_feeds, self._is_batch_sure = _batch_feeds(run)
        size = len(next(iter(self._batch_feeds.values()), ()))
        self._batch = Batch(size, _downstream(run.plan.graph, list(self._batch_feeds)))

    def case(self) -> Case | None:
        fetched = self._replay()
        for index in sorted(range(len(fetched)), key=self._run.bad.__getitem__, reverse=True):
            bad, (result, harm) = self._run.bad[index], fetched[index]
            if bad == FINITE:
                break
            if harm is None or (harm.nan, harm.nan or harm.pos_inf) < (bad.nan, bad.pos_inf):
                return unexplained(self._run, "")
            again = ~np.isfinite(result) if isinstance(result, ARRAYS) else np.True_
            spoiled = self._run.spoiled.get(index, again)
            if spoiled.shape != again.shape or not (spoiled & again).any():
                return unexplained(self._run, "")
            verdict = self._judge(result, harm, index, spoiled)
            if verdict is not None:
                case = self._case_of(harm, verdict, index)
                if not np.array_equal(spoiled, again):
                    case.add_details(graph_runs.REPLAY_DIFFERS)
                return case
        return None

    def _replay(
        self, healed: Collection[Site] = (), focus: Site | None = None
    ) -> list[tuple[Any, Seen | None]]:
        run = self._run
        replay = Replay(run.plan, run.tape, self._batch, self._check_time, healed, focus)
        return replay.run(run.feeds)

    def _check_time(self) -> None:
        if self._abandoned.is_set() or time.monotonic() > self._deadline:
            raise _Stopped

    def _judge(self, result: Any, harm: Seen, index: int, spoiled: Any) -> _Verdict | None:
        """None if the fetch is only masked.

        One tensor may carry a NaN that is dropped later beside one that is not. So where several
        origins meet, the later ones are healed, to find the first that does harm.
        """
        if _is_masked(result, harm):
            return None
        values = sorted(_ancestors(harm), key=lambda x: x.op.position if x.op else -1)
        origins = [value.site for value in values if value.is_origin]
        may_be_hidden = not (harm.nan or harm.pos_inf) and any(x.is_meant for x in values)
        if not isinstance(result, ARRAYS) or (len(origins) < 2 and not may_be_hidden):
            return _Verdict(None, harm.rows)
        worst = spoiled & (np.isnan(result) if harm.nan else np.isinf(result))

        @functools.lru_cache(2)
        def with_first(count: int) -> tuple[Any, Seen | None]:
            if count == len(origins):
                return result, harm
            return self._replay(set(origins[count:]))[index]

        def does_harm(count: int) -> bool:
            return bool((worst & ~np.isfinite(with_first(count)[0])).any())

        try:
            healed, left = with_first(0)
            # What is bad even so is a mask's doing, or that of the healing itself.
            worst = worst & np.isfinite(healed)
            if not worst.any():
                is_masked = left and _is_masked(healed, left) and not (harm.nan or harm.pos_inf)
                return None if is_masked else _Verdict(None, harm.rows)
            count = 1
            if not does_harm(count):
                count = bisect.bisect_left(range(len(origins)), True, 2, key=does_harm)
            left = with_first(count)[1]
        except (Error, TypeError, ValueError, _Stopped):  # other values may take another path
            return _Verdict(None, harm.rows)
        return _Verdict(origins[count - 1], left.rows if left else harm.rows)

    def _blame(self, harm: Seen, verdict: _Verdict) -> tuple[StepRecord, Cause]:
        values = _ancestors(harm)
        rows = set(verdict.rows)
        if not self._is_batch_sure and len(rows) * 2 > self._batch.size:
            rows = {-1}  # they may be the rows of a fed weight
        for value in values if rows else ():
            value.rows = tuple(row for row in value.rows if row in rows)
        origin = next((value for value in values if value.site == verdict.origin), None)
        if origin is not None:
            graph_runs.drop_other_origins(values, origin, [x for x in values if x.is_meant])
        record = StepRecord(self._run.step, "forward", harm, self._batch.size, first_step=-1)
        cause = blame(record)
        if origin is not None and cause.value is not origin:
            cause = blame(replace(record, harm=origin))
        return record, cause

    def _case_of(self, harm: Seen, verdict: _Verdict, index: int) -> Case:
        record, cause = self._blame(harm, verdict)
        blamed = _value_of(cause)
        shown = blamed.first_use or blamed
        if shown.tensor is None:
            record, cause = self._blame(self._replay(focus=shown.site)[index][1] or harm, verdict)
            blamed = _value_of(cause)
            shown = blamed.first_use or blamed
        if isinstance(blamed.tensor, ARRAYS):
            blamed.exhibit = exhibit(blamed.name, blamed.tensor)
            if blamed.op:
                index_at = _first_bad(np.asarray(blamed.tensor), blamed, cause.samples)
                blamed.first = _number(np.asarray(blamed.tensor)[index_at])
                blamed.op.operands = _operands(blamed, index_at)
        case = Case(describe(record, cause))
        _add_feeds(case, self._run)
        self._add_operands(case, shown)
        if cause.samples:
            data = {name_of(output): array for output, array in self._batch_feeds.items()}
            remark = outlier_remark(data, cause.samples)
            case.change(sample_text=rows_text(cause.samples, (), remark))
        case.change(reproduced=True)
        return case

    def _add_operands(self, case: Case, seen: Seen) -> None:
        inputs: list[Exhibit] = []
        parameters: list[Exhibit] = []
        for source, operand in zip(seen.site[0].node.inputs, seen.operands, strict=False):
            if isinstance(operand, ARRAYS):
                is_constant = "value" in source.node.attrs and not source.node.inputs
                show = case.keep if operand.nbytes <= _OPERAND_BYTES else exhibit
                shown = show(name_of(source), np.asarray(operand))
                (parameters if is_constant else inputs).append(shown)
        case.change(inputs=tuple(inputs), parameters=tuple(parameters))


def _ancestors(harm: Seen) -> list[Seen]:
    return [value for value in graph_runs.ancestors(harm) if isinstance(value, Seen)]


def _value_of(cause: Cause) -> Seen:
    assert isinstance(cause.value, Seen)
    return cause.value


def _is_masked(result: object, harm: Seen) -> bool:
    return harm.is_meant and graph_runs.may_be_masked(np.asarray(result))


def _batch_feeds(run: BadRun) -> tuple[dict[Output, Array], bool]:
    """The feeds whose first axis is the batch, and whether that is more than a guess."""
    order = {node: position for position, node in enumerate(run.plan.graph.nodes)}
    feeds = {
        output: value
        for output, value in sorted(run.feeds.items(), key=lambda item: order[item[0].node])
        if isinstance(value, np.ndarray) and value.ndim and value.size
    }
    dynamic = {x: value for x, value in feeds.items() if x.shape and x.shape[0] is None}
    sizes = [len(value) for value in (dynamic or feeds).values()]
    fetched = [shape[0] for shape in run.shapes if shape and shape[0] in sizes]
    size = next(iter(fetched or sizes), 0)
    chosen = {x: value for x, value in (dynamic or feeds).items() if len(value) == size}
    return chosen, bool(dynamic) or len(chosen) == 1


def _downstream(graph: BaseGraph, feeds: list[Output]) -> set[Output]:
    users = defaultdict(list)
    for node in sharing_gil(graph.nodes):
        for source in node.inputs:
            users[source].append(node)
    found, queue = set(feeds), list(feeds)
    for output in sharing_gil(queue):
        new = {x for node in users[output] for x in node.outputs} - found
        found |= new
        queue += new
    return found


def _first_bad(array: Array, seen: Seen, samples: tuple[int, ...]) -> tuple[int, ...]:
    """The index of an element that the node has spoiled itself, in the first row at fault."""
    bad = np.asarray(np.isnan(array) if seen.nan else np.isinf(array))
    preferred = []
    if samples and samples[0] in seen.rows:
        preferred.append((np.arange(len(bad)) == samples[0]).reshape(-1, *[1] * (bad.ndim - 1)))
    if is_elementwise(seen.site[0].node, array, seen.operands):
        preferred += [np.isfinite(operand) for operand in seen.operands]
    for where in preferred:
        if (bad & where).any():
            bad = bad & where
    return tuple(map(int, np.unravel_index(bad.argmax(), bad.shape)))


def _operands(seen: Seen, index: tuple[int, ...]) -> tuple[Operand, ...]:
    node, result = seen.site[0].node, np.asarray(seen.tensor)
    elementwise = is_elementwise(node, result, seen.operands)
    operands = []
    for operand in seen.operands:
        if not isinstance(operand, ARRAYS):
            continue
        shown = exhibit("", operand)
        value = _number(np.broadcast_to(operand, result.shape)[index]) if elementwise else None
        operands.append(Operand(shown.dtype, shown.shape, value, *_extremes(shown.stats)))
    return tuple(operands)


def _extremes(stats: Stats | None) -> tuple[float | None, float | None]:
    if stats is None or stats.nan == stats.count:
        return None, None
    ends = [stats.min, stats.max] if stats.nonfinite < stats.count else []
    ends += [-np.inf] * bool(stats.neg_inf) + [np.inf] * bool(stats.pos_inf)
    return min(ends), max(ends)


def _number(element: np.generic) -> float | None:
    return float(element) if family(element.dtype.name) in ("float", "int", "bool") else None
