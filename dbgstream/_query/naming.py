"""Which tensor a typed name means, and which job's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from .._core.errors import NotFound
from .._core.events import EVIDENCE, IDENTITY, Name, TensorEvent
from .._core.refs import Role, TensorRef, readings
from .._core.selection import Selection
from .._core.source import Source


def pattern_for(text: str) -> str:
    """A pattern that matches every name which `text` could mean."""
    return text.partition(":")[0] + "*"


def tensor_meant(text: str, offered: Sequence[Name]) -> TensorRef | None:
    """Reads `name[:slot[:op]]`. What is left out is the usual, or else the first on offer."""
    tensors = {TensorRef.of(name) for name in offered}
    # Evidence goes by the name of the tensor that it copies, and may be all there is of it.
    evidence = {tensor for tensor in tensors if tensor.role() is Role.EVIDENCE}
    tensors |= {tensor._replace(op=IDENTITY) for tensor in evidence}
    for reading in readings(text):
        if reading in tensors:
            return reading
    for tensor in sorted(tensors - evidence, key=usual_first):
        if text in (tensor.name, f"{tensor.name}:{tensor.slot}"):
            return tensor
    return None


def usual_first(tensor: TensorRef) -> tuple[bool, int, str]:
    """Sorts the tensors of one name: values before other debug ops, then by slot."""
    op = IDENTITY if tensor.role() is Role.EVIDENCE else tensor.op
    return op != IDENTITY, tensor.slot, op


def has_evidence(selection: Selection) -> bool:
    """Whether a trap's evidence belongs to the selection. It goes with the tensor's values."""
    return selection.op in (None, IDENTITY, EVIDENCE)


def events_of(source: Source, selection: Selection) -> Iterator[TensorEvent]:
    """The selected events and their evidence, without values."""
    selection = replace(selection, values=False)
    if selection.op != IDENTITY:
        return source.select(selection)
    offered = source.names(
        selection.name or selection.pattern, run=selection.run, rank=selection.rank
    )
    any_op = replace(selection, op=None)
    if all(name.op in (IDENTITY, EVIDENCE) for name in offered):
        return source.select(any_op)
    events = source.select(replace(any_op, limit=None))
    return islice((event for event in events if event.op in (IDENTITY, EVIDENCE)), selection.limit)


def first_of(source: Source, selection: Selection) -> TensorEvent | None:
    return next(events_of(source, replace(selection, limit=1)), None)


def jobs_offering(source: Source, selection: Selection) -> list[Selection]:
    """The selection, narrowed to each job that offers its name: newest run, lowest rank first."""
    assert selection.name is not None
    offered = source.names(selection.name or "*", run=selection.run, rank=selection.rank)
    age = {info.run: place for place, info in enumerate(source.runs())}
    names = [name for name in offered if name.name == selection.name]
    names.sort(key=lambda name: (-age.get(name.run, -1), name.run, name.rank))
    return list(dict.fromkeys(replace(selection, run=n.run, rank=n.rank) for n in names))


def one_job(source: Source, selection: Selection) -> Selection:
    """Narrows to the first job that has a selected event. If none has, nothing changes."""
    if selection.run is None or selection.rank is None:
        for job in jobs_offering(source, selection):
            if first_of(source, job):
                return job
    return selection


def nothing_recorded(selection: Selection) -> NotFound:
    steps = selection.steps
    where = f" at step {steps.start}" if steps.start + 1 == steps.stop else ""
    return NotFound(f"nothing is recorded of {selection.name!r}{where}")
