"""Reads ordinary events, and the graph where there is one, into the record of a step."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .._core.contents import COUNTING_OPS, reported_stats
from .._core.events import EVIDENCE, NOT_LOADED, TensorEvent
from .._core.finding import Exhibit, Pass
from .._core.notes import NoteKind
from .._core.refs import PARAMETER_KIND, Role, TensorRef, is_gradient, parse_input, primal_of
from .._core.selection import Selection
from .._core.source import Source
from .._core.stats import Stats
from .record import Op, Origin, Scope, StepRecord, Value

_FED = re.compile(r"(?i)_?(placeholder\w*|arg|input|iteratorgetnext\w*)")
_STORED = re.compile(r"(?i)const(ant)?|initializer|parameter|(read)?var(iable)?\w*")
_SELECTS = re.compile(r"(?i)where|select\w*|fill|constantofshape|trilu")
_BACKWARD = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_RESULT = re.compile(r"(?i)^output|loss")
_STEP_EVENTS = 1_000_000

Key = tuple[str, int]


@dataclass(eq=False)
class Seen:
    """An event with the statistics of the tensor that it is about."""

    event: TensorEvent
    stats: Stats
    index: int = 0

    @property
    def key(self) -> Key:
        return self.event.name, self.event.slot

    def exhibit(self) -> Exhibit:
        event = self.event
        if event.op in COUNTING_OPS:
            return Exhibit(event.name, event.op, (), self.stats, slot=event.slot)
        saved = event.missing in (None, NOT_LOADED)
        return Exhibit(event.name, event.dtype, event.shape, self.stats, saved, event.slot)


def pass_of(name: str) -> Pass:
    return "backward" if is_gradient(name) or _BACKWARD.search(name) else "forward"


class EventReader:
    """One rank of one run. `inputs` is its graph, and is empty if it declared none."""

    def __init__(self, source: Source, run: str, rank: int) -> None:
        self.source, self.run, self.rank = source, run, rank
        names = [name for name in source.names(run=run, rank=rank) if name.op != EVIDENCE]
        self.ops = {name.op for name in names}
        self.kinds = {name.name: name.kind for name in names if name.kind}
        known = {name.name for name in names}
        self.inputs: dict[str, list[Key]] = {}
        for name in names:
            if name.inputs:
                edges = [parse_input(text, known) for text in name.inputs]
                self.inputs[name.name] = [(r.name, r.slot) for r, control in edges if not control]
        self.consumed = {name for keys in self.inputs.values() for name, _ in keys}
        # A module reads its weights, whatever edges it declares.
        self._hides_weights = PARAMETER_KIND in self.kinds.values()
        # The first step in which each tensor was not finite.
        self._first_bad: dict[Key, int] = {}
        # The events of the failed step, in order and by tensor, and which of them a value is.
        self.at_step: list[Seen] = []
        self.by_key: dict[Key, list[Seen]] = defaultdict(list)
        self.seen_as: dict[Value, Seen] = {}

    def first_fault(self) -> Seen | None:
        """The first NaN, or an infinity that reached a result before there was one."""
        notes = self.source.notes(NoteKind.SKIPPED, run=self.run, rank=self.rank)
        skipped = {note.step for note in notes}
        faults: list[Seen] = []
        for stream in self._streams(None, nonfinite=True):
            fault = None
            for seen in stream:
                if fault and seen.event.step > fault.event.step:
                    break
                self._first_bad.setdefault(seen.key, seen.event.step)
                constant = self._kind(seen).lower() in ("const", "constant")
                if seen.event.step in skipped or constant:
                    continue
                if seen.stats.nan:
                    fault = seen
                    break
                if not fault and self._reaches_result(seen):
                    fault = seen
            if fault:
                faults.append(fault)
        return min(faults, key=lambda s: (s.event.step, not s.stats.nan, s.event.seq), default=None)

    def record(self, fault: Seen) -> StepRecord:
        """The step of `fault`, with every bad value that can be reached from it."""
        step = fault.event.step
        fault = self._load_step(fault)
        watched_before = None
        if step > 0 and not fault.event.request:
            watched_before = {seen.key for stream in self._streams(step - 1) for seen in stream}
        # Without a graph a trail ends at any healthy event, but a bad gradient spreads past them.
        gradients = (seen for seen in self.at_step if is_gradient(seen.event.name))
        gradient = next((seen for seen in gradients if seen.stats.nonfinite), None)
        values = {fault: self._value(fault, watched_before)}
        pending = [fault]
        while pending:
            seen = pending.pop()
            op = values[seen].op
            if op is None:
                continue
            inputs = [each for each in self.inputs_of(seen)[0] if each.stats.nonfinite]
            if not inputs and self._guesses(seen) and gradient and gradient.index < seen.index:
                inputs = [gradient]
            for each in inputs:
                if each not in values:
                    values[each] = self._value(each, watched_before)
                    pending.append(each)
                op.inputs.append(values[each])
        self.seen_as = {value: seen for seen, value in values.items()}
        pass_ = pass_of(fault.event.name)
        return StepRecord(step, pass_, values[fault], guessed_inputs=self._guesses(fault))

    def _value(self, seen: Seen, watched_before: set[Key] | None) -> Value:
        """`watched_before` has the tensors of the step before, and is None in the first step."""
        event, stats, kind = seen.event, seen.stats, self._kind(seen)
        value = Value(bool(stats.nan), bool(stats.pos_inf), bool(stats.neg_inf))
        value.name, value.exhibit = event.name, seen.exhibit()
        earliest = self.by_key.get(seen.key, [seen])[0]
        if watched_before is not None and earliest.stats.nonfinite:
            value.unseen_before = seen.key not in watched_before
        pass_ = pass_of(event.name)
        if pass_ == "forward" and not (stats.nan or stats.pos_inf):
            given = any(pattern.fullmatch(kind) for pattern in (_FED, _STORED, _SELECTS))
            value.is_mask = given or self._first_bad.get(seen.key, event.step) < event.step
        if pass_ == "forward" and (_FED.fullmatch(kind) or _STORED.fullmatch(kind)):
            value.origin = Origin.DATA if _FED.fullmatch(kind) else Origin.PARAMETER
            value.scope = Scope(event.name, kind, event.iteration)
            return value
        inputs, unwatched = self.inputs_of(seen)
        value.op = Op("", self._maker(seen, inputs), pass_, position=seen.index)
        value.op.inputs_seen = bool(self.inputs and inputs) and not unwatched
        value.op.inputs_seen &= not self._hides_weights
        return value

    def _maker(self, seen: Seen, inputs: list[Seen]) -> Scope:
        name, kind, iteration = seen.event.name, self._kind(seen), seen.event.iteration
        if TensorRef.of(seen.event).role(kind) is not Role.GRADIENT or name in self.inputs:
            return Scope(name, kind, iteration)
        if kind == PARAMETER_KIND:
            return Scope(primal_of(name), kind, iteration)
        # The gradient of an output is computed by what consumed it, whose own came just before.
        before = [each.event.name for each in inputs if is_gradient(each.event.name)]
        module = primal_of(before[0] if before else name)
        return Scope(module, self.kinds.get(module, ""), iteration, is_after=not before)

    def _streams(self, step: int | None, nonfinite: bool = False) -> Iterator[Iterator[Seen]]:
        """The events that are tensors, then those that are TensorFlow's summaries of tensors."""
        run, rank, limit = self.run, self.rank, None if step is None else _STEP_EVENTS
        events = self.source.events(
            run=run, rank=rank, step=step, values=False, nonfinite=nonfinite, limit=limit
        )
        plain = (event for event in events if event.op not in (EVIDENCE, *COUNTING_OPS))
        yield (Seen(event, event.stats) for event in plain if event.stats)
        for op in sorted(self.ops.intersection(COUNTING_OPS)):
            events = self.source.events(run=run, rank=rank, step=step, op=op, limit=limit)
            yield (Seen(event, stats) for event in events if (stats := reported_stats(event)))

    def _load_step(self, start: Seen) -> Seen:
        """Reads the step of `start`, and returns the entry that stands for `start` in it."""
        streams = list(map(list, self._streams(start.event.step)))
        self.at_step = [seen for stream in streams for seen in stream]
        if sum(map(bool, streams)) > 1:
            self.at_step.sort(key=lambda seen: seen.event.wall_time)
        for seen in self.at_step:
            same = self.by_key[seen.key]
            if not same or same[0].event.op == seen.event.op:
                same.append(seen)
        for index, seen in enumerate(self.at_step):
            seen.index = index
        fault = "nan" if start.stats.nan else "nonfinite"
        return next((s for s in self.by_key[start.key] if getattr(s.stats, fault)), start)

    def inputs_of(self, seen: Seen) -> tuple[list[Seen], list[str]]:
        """The nearest watched tensors that `seen` was computed from, and the unwatched between."""
        if self._guesses(seen):
            return self.at_step[max(seen.index - 1, 0) : seen.index], []
        found, unwatched, visited = [], [], set()
        pending = deque(self.inputs.get(seen.event.name, ()))
        while pending:
            key = pending.popleft()
            if key in visited:
                continue
            visited.add(key)
            events = self.by_key.get(key, [])
            earlier = [other for other in events if other.index < seen.index]
            # TensorFlow sends from many threads, so outside loops an input may arrive later.
            if earlier or (len(events) == 1 == len(self.by_key[seen.key])):
                found.append((earlier or events)[-1])
            elif not events:
                unwatched.append(key[0])
                pending.extend(self.inputs.get(key[0], ()))
        return found, unwatched

    def _guesses(self, seen: Seen) -> bool:
        """Whether only the order of arrival is known. A graph of modules has only their outputs."""
        return not self.inputs or (self._hides_weights and seen.event.name not in self.inputs)

    def _reaches_result(self, seen: Seen) -> bool:
        name, scalar = seen.event.name, seen.stats.count == 1
        if not (seen.stats.pos_inf or (scalar and seen.stats.neg_inf)):
            return False
        if self.inputs and not self._hides_weights:
            return name not in self.consumed
        return scalar or bool(_RESULT.search(name)) or self._kind(seen) == PARAMETER_KIND

    def _kind(self, seen: Seen) -> str:
        return self.kinds.get(seen.event.name, "")

    def sizes(self, seen: Seen, steps: range) -> list[tuple[int, float]]:
        event, sizes = seen.event, dict[int, float]()
        summary = event.op in COUNTING_OPS
        for other in self.source.events(
            name=event.name,
            slot=event.slot,
            op=event.op,
            run=self.run,
            rank=self.rank,
            step=steps,
            values=summary,
        ):
            stats = reported_stats(other) if summary else other.stats
            if stats and not math.isnan(stats.absmax):
                sizes[other.step] = max(stats.absmax, sizes.get(other.step, 0.0))
        return sorted(sizes.items())

    def steps_seen(self, event: TensorEvent) -> tuple[int | None, int | None]:
        """The first and the last step before that of `event` in which its tensor was seen."""
        selection = Selection(run=self.run, rank=self.rank, values=False, limit=1)
        selection = selection.only(event).at(range(event.step))
        first = [each.step for each in self.source.select(selection)]
        last = [each.step for each in self.source.select(replace(selection, reverse=True))]
        return min(first, default=None), max(last, default=None)
