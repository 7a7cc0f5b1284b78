"""The part of a job's graph around one name, with each node's statistics at one step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._core.errors import NotFound
from .._core.events import Name, TensorEvent
from .._store import Recording

_LEVELS_BACK = 2
_PER_LEVEL = 40


def _producer(reference: str, known: Mapping[str, Name]) -> str:
    """The name in `name`, `name:slot` or `^name`. A name may itself look like the last two."""
    if reference in known:
        return reference
    name, colon, slot = reference.removeprefix("^").rpartition(":")
    return name if colon and slot.isdigit() else reference.removeprefix("^")


def neighbourhood(
    names: Sequence[Name],
    centre: str,
    recording: Recording | None,
    job: Mapping[str, Any],
    step: int | None,
) -> dict[str, Any]:
    """Nodes at level 0 (the centre), -1 and -2 (inputs and theirs) and 1 (consumers)."""
    known: dict[str, Name] = {}
    for name in names:
        if name.name not in known or not known[name.name].inputs:
            known[name.name] = name
    inputs = {key: [_producer(text, known) for text in name.inputs] for key, name in known.items()}
    consumers = [key for key, sources in inputs.items() if centre in sources]
    if centre not in known and not consumers:
        raise NotFound(f"no job has offered the name {centre!r}")

    def event_of(name: str) -> TensorEvent | None:
        if recording is None:
            return None
        arguments = {**job, "name": name, "step": step, "values": False}
        bad = () if step is None else recording.events(nonfinite=True, **arguments)
        worst = max(bad, key=badness, default=None)
        return worst or next(recording.events(reverse=True, limit=1, **arguments), None)

    if step is None and (latest := event_of(centre)):
        step = latest.step
    nodes: dict[str, dict[str, Any]] = {}
    left_out = 0

    def add_level(level: int, candidates: Iterable[str]) -> list[str]:
        nonlocal left_out
        events = {key: event_of(key) for key in dict.fromkeys(candidates) if key not in nodes}
        kept = list(events)
        if len(kept) > _PER_LEVEL:
            left_out += len(kept) - _PER_LEVEL
            kept = sorted(kept, key=lambda key: badness(events[key]), reverse=True)[:_PER_LEVEL]
        for key in kept:
            kind, sources = known[key].kind if key in known else "", inputs.get(key, [])
            node = {"name": key, "level": level, "kind": kind, "inputs": sources}
            nodes[key] = node | {"event": events[key]}
        return kept

    frontier = add_level(0, [centre])
    for back in range(1, _LEVELS_BACK + 1):
        frontier = add_level(-back, (key for node in frontier for key in inputs.get(node, [])))
    add_level(1, consumers)
    return {"step": step, "nodes": list(nodes.values()), "left_out": left_out}


def badness(event: TensorEvent | None) -> tuple[bool, bool]:
    stats = event.stats if event else None
    return (bool(stats.nan), bool(stats.nonfinite)) if stats else (False, False)
