"""Events to record, and ways to compare what comes back."""

import numpy as np

from dbgstream._core.arrays import normalize, to_bytes
from dbgstream._core.events import STATS_ONLY, Note, TensorEvent
from dbgstream._core.points import POINT
from dbgstream._core.stats import summarize
from dbgstream._store import Recorder, Recording

LABELS = (
    *("name", "slot", "op", "device", "dtype", "shape", "missing"),
    *("run", "rank", "publisher", "step", "iteration", "seq", "wall_time"),
)


def tensor(name, value, run="run", **fields):
    dtype, array = normalize(value)
    return TensorEvent(name, dtype=dtype, shape=array.shape, value=array, run=run, **fields)


def stats_only(name, value, **fields):
    event = tensor(name, value, **fields, missing=STATS_ONLY, stats=summarize(np.asarray(value)))
    event.value = None
    return event


def vitals(series, first=0, every=1, run="run", rank=0, publisher="p", **flags):
    """A note with the values of each series, from its value number `first` on."""
    parts = []
    for position, values in enumerate(series.values()):
        part = np.zeros(len(values), POINT)
        part["series"], part["value"] = position, values
        part["index"] = first + np.arange(len(values))
        part["step"] = part["wall_time"] = part["index"] * every
        parts.append(part.tobytes())
    return Note("vitals", {"names": list(series), **flags}, b"".join(parts), run, rank, publisher)


def described(event):
    """Everything but the statistics, with the value as bits."""
    bits = None if event.value is None else (event.value.dtype, to_bytes(event.value))
    return *(getattr(event, label) for label in LABELS), bits


def record(directory, *batches, max_bytes=None):
    with Recorder(directory, max_bytes, durable=False) as recorder:
        for batch in batches:
            recorder.write(batch)
    return Recording(directory)


def disk_bytes(directory):
    return sum(path.stat().st_size for path in directory.iterdir())
