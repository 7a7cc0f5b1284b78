"""The part of a job's graph around one name, with each node's statistics at one step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from .._core.errors import NotFound
from .._core.events import Name, TensorEvent
from .._query.occurrences import badness, first_worst, moment_of
from .._store import Recording

_LEVELS_BACK = 2
_PER_LEVEL = 40

_Tensor = tuple[str, int | None]  # a name and a slot, or None for any


def _tensor(reference: str, known: Mapping[str, Name]) -> _Tensor:
    """What `name`, `name:slot` or `^name` means. A name may itself look like the last two."""
    if reference in known:
        return reference, 0
    name, colon, slot = reference.removeprefix("^").rpartition(":")
    if colon and slot.isdecimal():
        return name, int(slot)
    return reference.removeprefix("^"), None if reference.startswith("^") else 0


class _Shown(NamedTuple):
    """An event, and its place among its tensor's in the step where that is known."""

    event: TensorEvent | None = None
    occurrence: int | None = None

    def badness(self) -> tuple[bool, bool]:
        return badness(self.event)


class _Step:
    """Picks the event that stands for a tensor, which in a loop has many."""

    def __init__(self, recording: Recording | None, job: Mapping[str, Any], step: int | None):
        self._recording, self._job, self.number = recording, job, step

    def _filters(self, tensor: _Tensor) -> dict[str, Any]:
        return {**self._job, "name": tensor[0], "slot": tensor[1], "step": self.number}

    def _events(self, tensor: _Tensor, **options: Any) -> Iterator[TensorEvent]:
        if self._recording is not None:
            yield from self._recording.events(**self._filters(tensor), values=False, **options)

    def worst(self, tensor: _Tensor) -> _Shown:
        """Or the newest, if none is bad."""
        found = None
        if self._recording is not None and self.number is not None:
            found = first_worst(self._recording, self._filters(tensor))
        return _Shown(found or next(self._events(tensor, reverse=True, limit=1), None))

    def at(self, tensor: _Tensor, occurrence: int) -> _Shown:
        return _Shown(next(islice(self._events(tensor), occurrence, None), None), occurrence)

    def feeding(self, tensor: _Tensor, consumer: TensorEvent) -> _Shown:
        """The last before `consumer`. TensorFlow's threads may send an input later than that."""
        last = None
        for place, event in enumerate(self._events(tensor)):
            if moment_of(event) >= moment_of(consumer):
                break
            last = _Shown(event, place)
        return last or self.worst(tensor)


def neighbourhood(
    names: Sequence[Name],
    centre: _Tensor,
    recording: Recording | None,
    job: Mapping[str, Any],
    step: int | None,
    occurrence: int | None,
) -> dict[str, Any]:
    """Nodes at level 0 (the centre), -1 and -2 (inputs and theirs) and 1 (consumers)."""
    known: dict[str, Name] = {}
    for name in names:
        if name.name not in known or not known[name.name].inputs:
            known[name.name] = name
    inputs = {key: [_tensor(text, known) for text in name.inputs] for key, name in known.items()}
    consumers = [key for key, sources in inputs.items() if centre[0] in dict(sources)]
    if centre[0] not in known and not consumers:
        raise NotFound(f"no job has offered the name {centre[0]!r}")
    moment = _Step(recording, job, step)
    if step is None and (latest := moment.worst(centre).event):
        moment.number = latest.step
    nodes: dict[str, dict[str, Any]] = {}
    left_out = 0

    def add_level(
        level: int, tensors: Iterable[_Tensor], pick: Callable[[_Tensor], _Shown]
    ) -> list[str]:
        nonlocal left_out
        found = defaultdict(list)
        for tensor in dict.fromkeys(tensors):
            if tensor[0] not in nodes:
                found[tensor[0]].append(pick(tensor))
        shown = {key: max(slots, key=_Shown.badness) for key, slots in found.items()}
        kept = list(shown)
        if len(kept) > _PER_LEVEL:
            left_out += len(kept) - _PER_LEVEL
            kept = sorted(kept, key=lambda key: shown[key].badness(), reverse=True)[:_PER_LEVEL]
        for key in kept:
            kind = known[key].kind if key in known else ""
            sources = [source for source, _ in inputs.get(key, [])]
            node = {"name": key, "level": level, "kind": kind, "inputs": sources}
            nodes[key] = node | shown[key]._asdict()
        return kept

    chosen = moment.worst(centre) if occurrence is None else moment.at(centre, occurrence)
    frontier = add_level(0, [centre], lambda _: chosen)
    is_newest = occurrence is None and not any(chosen.badness())
    feeding: Callable[[_Tensor], _Shown] = moment.worst
    if chosen.event and not is_newest:
        feeding = partial(moment.feeding, consumer=chosen.event)
    for back in range(1, _LEVELS_BACK + 1):
        sources = (tensor for node in frontier for tensor in inputs.get(node, []))
        frontier = add_level(-back, sources, feeding)
    add_level(1, [(key, None) for key in consumers], moment.worst)
    return {"step": moment.number, "nodes": list(nodes.values()), "left_out": left_out}
