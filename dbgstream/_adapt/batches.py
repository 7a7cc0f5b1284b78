"""The rows that stand out in a batch: behind a fault, or behind a leap of the loss."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from .._core import dtypes, frameworks, limits
from .._core.dtypes import Array
from .._core.errors import Unsupported
from .._diagnose.symptoms.monitor import Batch
from .._publish.base import BasePublisher

_MOST_BYTES = 256 * limits.MIB
_MOST_TENSORS = 16
_FACTOR = 10  # between a row that stands out and all the ordinary ones


def size_of(tensor: object) -> int:
    """The bytes that a copy on the host would take, as far as that is known."""
    dtype, shape = frameworks.describe(tensor)
    stored = dtypes.BY_NAME[dtype].numpy if dtype in dtypes.BY_NAME else None
    return 0 if stored is None or shape is None else math.prod(shape) * stored.itemsize


def on_host(tensor: object) -> Array | None:
    """None if it cannot be read."""
    try:
        return frameworks.to_array(tensor)[1]
    except Unsupported:
        return None


def keep_batch(named: Iterable[tuple[str, object]], step: int, publisher: BasePublisher) -> Batch:
    """Copies it to the host, where it waits until the leap is known to be a spike."""
    copies: dict[str, Array] = {}
    room, seen = _MOST_BYTES, set()
    for name, tensor in named:
        if id(tensor) in seen or size_of(tensor) > room:
            continue
        seen.add(id(tensor))
        array = on_host(tensor)
        if array is not None and array.ndim:
            room -= array.nbytes
            copies[name if name and name not in copies else f"batch/{len(copies)}"] = array.copy()
        if len(copies) == _MOST_TENSORS:
            break

    def save() -> Sequence[str]:
        return [name for name, copy in copies.items() if publisher.adapter.save(name, copy, step)]

    size = next((len(each) for each in copies.values()), 0)
    rows: dict[int, str] = {}
    for name, copy in copies.items():
        if len(copy) == size and is_float(copy) and copy.size and copy.itemsize > 1:
            for row in _odd_rows(copy):
                rows.setdefault(row, name)
    return Batch(rows, save)


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name


def _odd_rows(array: Array) -> list[int]:
    """At most a quarter of the rows, set apart from the rest by a gap in their largest values."""
    count = len(array)
    with np.errstate(all="ignore"):
        peaks = np.abs(array.reshape(count, -1)).max(1).astype(np.float64)
    rows: list[int] = np.argsort(peaks, kind="stable").tolist()
    sizes = peaks[rows].tolist()
    for few in range(count // 4, 0, -1):
        if sizes[-few] > _FACTOR * sizes[-few - 1] > 0:
            return rows[-few:]
    # One number alone is near zero often enough, and a blank row is padding.
    for few in range(count // 4 if array[0].size > 3 else 0, 0, -1):
        if 0 < sizes[few - 1] < sizes[few] / _FACTOR**2:
            return rows[:few]
    return []


def outlier_remark(data: Mapping[str, object], rows: tuple[int, ...], axis: int = 0) -> str:
    """What sets the first of these rows apart in one of the inputs, if anything plainly does."""
    remarks: list[tuple[float, str]] = []
    for name, tensor in data.items():
        array = on_host(tensor)
        if array is None or array.dtype == object or not array.size:
            continue
        along = axis if array.ndim > 1 else 0
        sizes = np.abs(array if array.dtype.kind in "cf" else array.astype(np.float32))
        sizes = np.moveaxis(np.where(np.isnan(sizes), np.inf, sizes), along, 0)
        own = sizes[rows[0]]
        largest, limit = float(own.max()), float(np.delete(sizes, rows, 0).max(initial=0))
        if largest > 3 * limit and is_float(array):
            index = [int(each) for each in np.unravel_index(own.argmax(), own.shape)]
            index.insert(along, rows[0])
            number = f"{float(array[tuple(index)]):.4g}".replace("nan", "NaN")
            text = f"{name}{index} = {number}, where the other rows stay within {limit:.3g}"
            remarks.append((largest, text))
        elif not largest and limit and own.size > 1:
            remarks.append((0, f"it is all zero in {name}"))
    return max(remarks)[1] if remarks else ""
