"""The part of a job's graph around one name, with each node's statistics at one step.

The graph may have cycles: a loop, or a module that is called twice and so lists the inputs of
both calls. An input that is computed from a node counts only where it came before that node.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .._core.errors import NotFound
from .._core.events import EVIDENCE, Name, TensorEvent
from .._core.refs import parse_input
from .._core.selection import Selection
from .._core.source import Source
from .naming import first_of, one_job
from .occurrences import badness, moment_of, most_telling, newest_step

_LEVELS_BACK = 2
_PER_LEVEL = 40
# The op by which TensorFlow's loops, and ours, hand a value to the next iteration.
_BACK_EDGE = "NextIteration"


@dataclass(frozen=True)
class Neighbour:
    """`level` is 0 for the centre, -1 and -2 for its inputs and theirs, and 1 for consumers.

    `event` has no value. `occurrence` is its place in the step, unless it is the usual choice.
    """

    name: str
    level: int
    kind: str
    inputs: tuple[str, ...]
    event: TensorEvent | None
    occurrence: int | None


@dataclass(frozen=True)
class Neighbourhood:
    """A level keeps its 40 worst nodes, and `left_out` counts the others."""

    step: int | None
    nodes: tuple[Neighbour, ...]
    left_out: int


class _Output(NamedTuple):
    name: str
    slot: int | None  # None for any


class _Pick(NamedTuple):
    name: str
    event: TensorEvent | None = None
    occurrence: int | None = None


class _Graph:
    def __init__(self, names: Iterable[Name]) -> None:
        self.known: dict[str, Name] = {}
        for name in names:
            earlier = self.known.get(name.name)
            if earlier is None or (not earlier.inputs and name.op != EVIDENCE):
                self.known[name.name] = name
        self.inputs: dict[str, list[_Output]] = defaultdict(list)
        self.consumers: dict[str, list[str]] = defaultdict(list)
        for name in self.known.values():
            for text in name.inputs:
                source, is_control = parse_input(text, self.known)
                slot = None if is_control else source.slot
                self.inputs[name.name].append(_Output(source.name, slot))
                self.consumers[source.name].append(name.name)

    def kind(self, name: str) -> str:
        return self.known[name].kind if name in self.known else ""

    def downstream(self, name: str) -> set[str]:
        """What is computed from `name`, within one iteration of a loop."""
        found: set[str] = set()
        waiting = [name]
        while waiting:
            fresh = set(self.consumers[waiting.pop()]) - found
            found |= fresh
            waiting += [other for other in fresh if self.kind(other) != _BACK_EDGE]
        return found


class _Step:
    """Picks the event that stands for a tensor, which in a loop has many."""

    def __init__(self, source: Source | None, job: Selection, graph: _Graph) -> None:
        self._source, self._job, self._graph = source, job, graph

    def _events(self, output: _Output) -> list[TensorEvent]:
        if self._source is None:
            return []
        return newest_step(self._source, replace(self._job, name=output.name, slot=output.slot))

    def pick(self, output: _Output, occurrence: int | None = None) -> _Pick:
        events = self._events(output)
        if not events or (occurrence or 0) >= len(events):
            return _Pick(output.name)
        place = most_telling(events) if occurrence is None else occurrence
        return _Pick(output.name, events[place], occurrence)

    def inputs_of(self, name: str, result: TensorEvent | None) -> list[_Pick]:
        """Each input of a node, as it last was before `result` if that is given."""
        outputs = dict.fromkeys(self._graph.inputs[name])
        if result is None:
            return [self.pick(output) for output in outputs]
        picks = []
        downstream = None
        for output in outputs:
            events = self._events(output)
            before = sum(moment_of(event) < moment_of(result) for event in events)
            if before:
                picks.append(_Pick(output.name, events[before - 1], before - 1))
                continue
            if events and downstream is None:
                downstream = self._graph.downstream(name)
            # Otherwise it was not watched, or one of TensorFlow's threads sent it late.
            if not (events and downstream and output.name in downstream):
                picks.append(self.pick(output))
        return picks


class _Levels:
    """Each name appears once, in the first level that reaches it."""

    def __init__(self) -> None:
        self.nodes: dict[str, tuple[int, _Pick]] = {}
        self.left_out = 0

    def add(self, level: int, picks: Iterable[_Pick]) -> list[_Pick]:
        worst: dict[str, _Pick] = {}
        for pick in picks:
            if pick.name not in self.nodes:
                worst[pick.name] = max(worst.get(pick.name, pick), pick, key=_badness)
        kept = list(worst.values())
        if len(kept) > _PER_LEVEL:
            self.left_out += len(kept) - _PER_LEVEL
            kept = sorted(kept, key=_badness, reverse=True)[:_PER_LEVEL]
        self.nodes.update((pick.name, (level, pick)) for pick in kept)
        return kept


def _badness(pick: _Pick) -> tuple[bool, bool]:
    return badness(pick.event)


def neighbourhood(
    names: Sequence[Name], source: Source | None, centre: Selection, occurrence: int | None
) -> Neighbourhood:
    """The nodes around `centre.name`, in the newest of the selected steps that has it."""
    middle = centre.name
    assert middle is not None
    steps = centre.steps
    step = steps.start if steps.start + 1 == steps.stop else None
    if source:
        centre = one_job(source, centre)
        newest = first_of(source, replace(centre, reverse=True))
        if newest:
            step = newest.step
            names = [name for name in names if (name.run, name.rank) == (newest.run, newest.rank)]
    graph = _Graph(names)
    if middle not in graph.known and not graph.consumers[middle]:
        raise NotFound(f"no job has offered the name {middle!r}")
    job = replace(centre, op=None)
    moment = _Step(source, job if step is None else job.at(step), graph)
    chosen = moment.pick(_Output(middle, centre.slot), occurrence)
    # Around a healthy tensor, each input shows its own worst.
    in_order = occurrence is not None or any(badness(chosen.event))
    levels = _Levels()
    frontier = levels.add(0, [chosen])
    inputs = {}
    for back in range(1, _LEVELS_BACK + 1):
        for node in frontier:
            inputs[node.name] = moment.inputs_of(node.name, node.event if in_order else None)
        frontier = levels.add(-back, [pick for node in frontier for pick in inputs[node.name]])
    consumers = dict.fromkeys(graph.consumers[middle])
    levels.add(1, [moment.pick(_Output(name, None)) for name in consumers])
    nodes = []
    for level, (name, event, place) in levels.nodes.values():
        sources = tuple(source.name for source in inputs.get(name, graph.inputs[name]))
        nodes.append(Neighbour(name, level, graph.kind(name), sources, event, place))
    return Neighbourhood(step, tuple(nodes), levels.left_out)
