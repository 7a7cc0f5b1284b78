"""The batch of a pass whose loss or gradient has leapt, and the rows that stand out in it."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from ..._core import frameworks, limits
from ..._core.errors import Unsupported
from ..._diagnose.symptoms.monitor import Batch
from ..._publish import SyncPublisher
from .._tree import is_dense

_MOST_BYTES = 256 * limits.MIB
_MOST_TENSORS = 16
_FACTOR = 10  # between a row that stands out and all the ordinary ones


def keep_batch(named: Iterable[tuple[str, Tensor]], step: int, publisher: SyncPublisher) -> Batch:
    """Copies it to the host, where it waits until the leap is known to be a spike."""
    copies: dict[str, Tensor] = {}
    room, seen = _MOST_BYTES, set()
    for name, tensor in named:
        is_data = not isinstance(tensor, nn.Parameter) and is_dense(tensor) and tensor.dim() > 0
        if is_data and id(tensor) not in seen and tensor.nbytes <= room:
            seen.add(id(tensor))
            room -= tensor.nbytes
            unique = name if name and name not in copies else f"batch/{len(copies)}"
            copies[unique] = tensor.detach().to("cpu", copy=True)
        if len(copies) == _MOST_TENSORS:
            break

    def save() -> Sequence[str]:
        saved = []
        for name, copy in copies.items():
            try:
                array = frameworks.to_array(copy)[1]
            except Unsupported:
                continue
            if publisher.adapter.save(name, array, step):
                saved.append(name)
        return saved

    size = next((len(each) for each in copies.values()), 0)
    rows: dict[int, str] = {}
    for name, copy in copies.items():
        if len(copy) == size and copy.is_floating_point() and copy.numel() and copy.itemsize > 1:
            for row in _odd_rows(copy):
                rows.setdefault(row, name)
    return Batch(rows, save)


def _odd_rows(tensor: Tensor) -> list[int]:
    """At most a quarter of the rows, set apart from the rest by a gap in their largest values."""
    peaks, order = torch.sort(tensor.reshape(len(tensor), -1).abs().amax(1).double())
    sizes, rows, count = peaks.tolist(), order.tolist(), len(tensor)
    for few in range(count // 4, 0, -1):
        if sizes[-few] > _FACTOR * sizes[-few - 1] > 0:
            return list(rows[-few:])
    # One number alone is near zero often enough, and a blank row is padding.
    for few in range(count // 4 if tensor[0].numel() > 3 else 0, 0, -1):
        if 0 < sizes[few - 1] < sizes[few] / _FACTOR**2:
            return list(rows[:few])
    return []
