"""Finds where a NaN began from ordinary events, and from the graph where there is one."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from .._core.events import EVIDENCE, NOT_LOADED, RunInfo, TensorEvent
from .._core.finding import Exhibit, Finding, nonfinite_word
from .._core.source import Source
from .._core.stats import Stats

_SUMMARY, _NAN_COUNT = "DebugNumericSummary", "DebugNanCount"
_FED = re.compile(r"(?i)_?(placeholder\w*|arg|input|iteratorgetnext\w*)")
_STORED = re.compile(r"(?i)const(ant)?|initializer|parameter|(read)?var(iable)?\w*")
_SELECTS = re.compile(r"(?i)where|select\w*|fill|constantofshape|trilu")
_BACKWARD = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/|/grad$")
_RESULT = re.compile(r"(?i)^output|loss")
_RUN_UP_STEPS = 20
_STEP_EVENTS = 1_000_000

Key = tuple[str, int]


@dataclass(eq=False)
class _Seen:
    """An event with the statistics of the tensor that it is about."""

    event: TensorEvent
    stats: Stats
    index: int = 0

    @property
    def key(self) -> Key:
        return self.event.name, self.event.slot

    def exhibit(self) -> Exhibit:
        event = self.event
        if event.op in (_SUMMARY, _NAN_COUNT):
            return Exhibit(event.name, event.op, (), self.stats, slot=event.slot)
        saved = event.missing in (None, NOT_LOADED)
        return Exhibit(event.name, event.dtype, event.shape, self.stats, saved, event.slot)


def trace_events(source: Source, run: RunInfo, rank: int) -> Finding | None:
    job = _Job(source, run, rank)
    start = job.first_fault()
    return None if start is None else job.explain(start)


class _Job:
    """One rank of one run. `inputs` is its graph, and is empty if it declared none."""

    def __init__(self, source: Source, run: RunInfo, rank: int) -> None:
        self.source, self.run, self.rank = source, run, rank
        names = [n for n in source.names(run=run.run, rank=rank) if n.op != EVIDENCE]
        self.ops = {name.op for name in names}
        self.kinds = {name.name: name.kind for name in names if name.kind}
        known = {name.name for name in names}
        self.inputs = {
            name.name: [_key(text, known) for text in name.inputs if not text.startswith("^")]
            for name in names
            if name.inputs
        }
        self.consumed = {name for keys in self.inputs.values() for name, _ in keys}
        # The events of the step that is being explained, in order and by tensor.
        self.at_step: list[_Seen] = []
        self.by_key: dict[Key, list[_Seen]] = defaultdict(list)

    def first_fault(self) -> _Seen | None:
        """The first NaN, or an infinity that reached a result before there was one."""
        skipped = {n.step for n in self.source.notes("skipped", run=self.run.run, rank=self.rank)}
        faults: list[_Seen] = []
        for stream in self._streams(None, nonfinite=True):
            overflow = None
            for seen in stream:
                if overflow and seen.event.step > overflow.event.step:
                    break
                constant = self._kind(seen).lower() in ("const", "constant")
                if seen.event.step in skipped or constant:
                    continue
                if seen.stats.nan:
                    overflow = seen
                    break
                if not overflow and self._reaches_result(seen):
                    overflow = seen
            faults += filter(None, [overflow])
        return min(faults, key=lambda s: (s.event.step, not s.stats.nan, s.event.seq), default=None)

    def explain(self, start: _Seen) -> Finding:
        start = self._load_step(start)
        maker = self._upstream(start, "nan") if start.stats.nan else start
        origin = self._upstream(maker, "nonfinite")
        if origin is not maker and maker.stats.nan and self._is_mask(origin, maker):
            origin = maker
        if not self.inputs:
            # Without a graph the trail ends at any healthy event. But no gradient is a mask.
            bad = (seen for seen in self.at_step[: origin.index] if seen.stats.nonfinite)
            origin = next((seen for seen in bad if seen.event.name.endswith("/grad")), origin)
        event = origin.event
        inputs, unwatched = self._inputs_of(origin)
        module, kind = event.name, self._kind(origin)
        backward = bool(_BACKWARD.search(module))
        if module.endswith("/grad") and module not in self.inputs:
            # The gradient of an output is computed by what consumed it, whose own came just before.
            before = [s.event.name for s in inputs if s.event.name.endswith("/grad")]
            module = (module if kind == "Parameter" or not before else before[0])[: -len("/grad")]
            kind = self.kinds.get(module, "")
        cause, summary = _story(module, kind, origin, backward)
        if backward and kind != "Parameter" and event.name == f"{module}/grad":
            summary = (
                f"the code after {module} made {nonfinite_word(origin.stats)} in its gradient."
            )
        details = [f"Just before it came {seen.exhibit()}." for seen in inputs if not self.inputs]
        if maker is not origin:
            became = "became NaN in" if maker.stats.nan else "reached"
            # Only a graph shows that one tensor was computed from the other.
            unsure = "" if self.inputs else "probably "
            details.append(f"The infinity {unsure}{became} {maker.event.name}.")
        if not self.inputs:
            details.append(
                "This is the first of the watched tensors; one before it may be to blame."
            )
        elif unwatched:
            details.append(f"Not watched, so perhaps to blame: {', '.join(unwatched[:5])}.")
        if self.run.dropped or self.run.evicted_events:
            details.append(
                "Some events of this run were lost, and an earlier fault may be in them."
            )
        earlier = range(max(event.step - _RUN_UP_STEPS, 0), event.step)
        run_up = {seen.event.name: self._sizes(seen, earlier) for seen in (origin, *inputs[:2])}
        return Finding(
            module=module,
            pass_="backward" if backward else "forward",
            name=event.name,
            step=event.step,
            cause=cause,
            summary=summary,
            run=event.run,
            rank=event.rank,
            iteration=event.iteration,
            position=origin.index,
            kind=kind,
            op=event.op,
            details=tuple(details),
            tensor=origin.exhibit(),
            inputs=tuple(seen.exhibit() for seen in inputs) if self.inputs else (),
            run_up={f"largest |{name}|": sizes for name, sizes in run_up.items() if sizes},
        )

    def _streams(self, step: int | None, nonfinite: bool = False) -> Iterator[Iterator[_Seen]]:
        """The events that are tensors, then those that are TensorFlow's summaries of tensors."""
        run, rank, limit = self.run.run, self.rank, None if step is None else _STEP_EVENTS
        events = self.source.events(
            run=run, rank=rank, step=step, values=False, nonfinite=nonfinite, limit=limit
        )
        plain = (event for event in events if event.op not in (EVIDENCE, _SUMMARY, _NAN_COUNT))
        yield (_Seen(event, event.stats) for event in plain if event.stats)
        for op in sorted(self.ops & {_SUMMARY, _NAN_COUNT}):
            events = self.source.events(run=run, rank=rank, step=step, op=op, limit=limit)
            yield (_Seen(event, stats) for event in events if (stats := _summarized(event)))

    def _load_step(self, start: _Seen) -> _Seen:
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

    def _inputs_of(self, seen: _Seen) -> tuple[list[_Seen], list[str]]:
        """The nearest watched tensors that `seen` was computed from, and the unwatched between."""
        if not self.inputs:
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

    def _upstream(self, seen: _Seen, fault: str) -> _Seen:
        """Walks back through inputs for as long as one has the count `fault` in its statistics."""
        visited = {seen}
        while True:
            bad = [s for s in self._inputs_of(seen)[0] if getattr(s.stats, fault)]
            # An overflow is followed before something that may be a mask.
            bad.sort(key=lambda s: (not s.stats.pos_inf, s.index))
            earlier = next((s for s in bad if s not in visited), None)
            if earlier is None:
                return seen
            visited.add(seen := earlier)

    def _is_mask(self, origin: _Seen, maker: _Seen) -> bool:
        """Whether the -inf in `origin` is there on purpose, so that `maker` is to blame."""
        if origin.stats.pos_inf:
            return False
        kind = self._kind(origin)
        if any(pattern.fullmatch(kind) for pattern in (_FED, _STORED, _SELECTS)):
            return True
        if "softmax" in f"{self._kind(maker)} {maker.event.name}".lower():
            return True
        in_earlier_steps = self.source.events(
            name=origin.event.name,
            run=self.run.run,
            rank=self.rank,
            step=range(origin.event.step),
            values=False,
            nonfinite=True,
            limit=1,
        )
        return bool(list(in_earlier_steps))

    def _reaches_result(self, seen: _Seen) -> bool:
        name, scalar = seen.event.name, seen.stats.count == 1
        if not (seen.stats.pos_inf or (scalar and seen.stats.neg_inf)):
            return False
        if self.inputs:
            return name not in self.consumed
        return scalar or bool(_RESULT.search(name)) or self._kind(seen) == "Parameter"

    def _kind(self, seen: _Seen) -> str:
        return self.kinds.get(seen.event.name, "")

    def _sizes(self, seen: _Seen, steps: range) -> list[tuple[int, float]]:
        event, sizes = seen.event, dict[int, float]()
        summary = event.op in (_SUMMARY, _NAN_COUNT)
        for other in self.source.events(
            name=event.name,
            slot=event.slot,
            op=event.op,
            run=self.run.run,
            rank=self.rank,
            step=steps,
            values=summary,
        ):
            stats = _summarized(other) if summary else other.stats
            if stats and not math.isnan(stats.absmax):
                sizes[other.step] = max(stats.absmax, sizes.get(other.step, 0.0))
        return sorted(sizes.items())


def _story(module: str, kind: str, origin: _Seen, backward: bool) -> tuple[str, str]:
    word = nonfinite_word(origin.stats)
    who = f"{module} ({kind})" if kind else module
    if _FED.fullmatch(kind):
        return "data", f"the input data {module} held {word}."
    if _STORED.fullmatch(kind) and not backward:
        return "parameter", f"{who} already held {word}."
    if origin.stats.nan:
        return "nan", f"{who} made the first NaN."
    return "overflow", f"{who} overflowed to infinity."


def _key(text: str, known: set[str]) -> Key:
    name, _, slot = text.rpartition(":")
    return (name, int(slot)) if text not in known and re.fullmatch(r"\d{1,9}", slot) else (text, 0)


def _summarized(event: TensorEvent) -> Stats | None:
    """The statistics that one of TensorFlow's two counting ops reports."""
    value = event.value
    if value is None or value.ndim != 1 or value.dtype.kind not in "fi":
        return None
    numbers = value[:12].tolist()
    if event.op == _NAN_COUNT and len(numbers) == 1 and math.isfinite(numbers[0]):
        return Stats(int(numbers[0]), int(numbers[0]), 0, 0, 0, *[math.nan] * 5)
    if len(numbers) < 12 or not all(map(math.isfinite, numbers[:8])):
        return None
    _, count, nan, neg_inf, _, zeros, _, pos_inf = map(int, numbers[:8])
    low, high, mean, variance = numbers[8:] if count > nan + neg_inf + pos_inf else [math.nan] * 4
    moments = (low, high, mean, math.sqrt(abs(variance)), max(abs(low), abs(high)))
    return Stats(count, nan, neg_inf, pos_inf, zeros, *moments)
