"""The part of a job's graph around one name, with each node's statistics at one step."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from .._analysis.occurrences import badness, first_worst, moment_of
from .._core.errors import NotFound
from .._core.events import Name, TensorEvent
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


class _Step:
    """Picks the event that stands for a tensor, which in a loop has many."""

    def __init__(self, recording: Recording | None, job: Mapping[str, Any], step: int | None):
        self._recording, self._job, self.number = recording, job, step

    def event_of(self, tensor: _Tensor, before: TensorEvent | None = None) -> TensorEvent | None:
        """Its worst; but what came after `before` cannot have spoiled that."""
        recording = self._recording
        if recording is None:
            return None
        filters = {**self._job, "name": tensor[0], "slot": tensor[1], "step": self.number}
        worst = None if self.number is None else first_worst(recording, filters)
        if before and not (worst and moment_of(worst) < moment_of(before)):
            events = recording.events(**filters, values=False)
            latest = None
            for event in takewhile(lambda event: moment_of(event) < moment_of(before), events):
                latest = max(event, latest, key=badness)
            if latest:
                return latest
        return worst or next(recording.events(**filters, values=False, reverse=True, limit=1), None)


def neighbourhood(
    names: Sequence[Name],
    centre: _Tensor,
    recording: Recording | None,
    job: Mapping[str, Any],
    step: int | None,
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
    if step is None and (latest := moment.event_of(centre)):
        moment.number = latest.step
    nodes: dict[str, dict[str, Any]] = {}
    left_out = 0

    def add_level(level: int, tensors: Iterable[_Tensor], before: Any = None) -> list[str]:
        nonlocal left_out
        found = defaultdict(list)
        for tensor in dict.fromkeys(tensors):
            if tensor[0] not in nodes:
                found[tensor[0]].append(moment.event_of(tensor, before))
        events = {key: max(slots, key=badness) for key, slots in found.items()}
        kept = list(events)
        if len(kept) > _PER_LEVEL:
            left_out += len(kept) - _PER_LEVEL
            kept = sorted(kept, key=lambda key: badness(events[key]), reverse=True)[:_PER_LEVEL]
        for key in kept:
            kind = known[key].kind if key in known else ""
            sources = [source for source, _ in inputs.get(key, [])]
            node = {"name": key, "level": level, "kind": kind, "inputs": sources}
            nodes[key] = node | {"event": events[key]}
        return kept

    frontier = add_level(0, [centre])
    shown = nodes[centre[0]]["event"]
    fault = shown if any(badness(shown)) else None
    for back in range(1, _LEVELS_BACK + 1):
        sources = (tensor for node in frontier for tensor in inputs.get(node, []))
        frontier = add_level(-back, sources, fault)
    add_level(1, [(key, None) for key in consumers])
    return {"step": moment.number, "nodes": list(nodes.values()), "left_out": left_out}
