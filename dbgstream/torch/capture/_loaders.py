"""Which items of its dataset a batch holds, as far as a DataLoader can tell."""

import weakref
from collections import deque
from typing import Any

from torch import Tensor
from torch.utils.data import Subset
from torch.utils.weak import WeakIdKeyDictionary

from .. import _compat
from .._tree import leaves

_MOST_PREFETCHED = 4096


class Loaders:
    def __init__(self) -> None:
        # The index lists that each iterator has asked for and not yet returned.
        self._asked: weakref.WeakKeyDictionary[Any, deque[Any]] = weakref.WeakKeyDictionary()
        self.items: Any = WeakIdKeyDictionary()  # of each batch's tensors

    def began(self, iterator: Any) -> None:
        """One with workers asks ahead, so it must be followed from its start."""
        self._asked[iterator] = deque(maxlen=_MOST_PREFETCHED)

    def asked(self, iterator: Any, indices: Any) -> None:
        if iterator not in self._asked and not _compat.has_workers(iterator):
            self.began(iterator)
        if iterator in self._asked:
            self._asked[iterator].append(indices)

    def failed(self, iterator: Any) -> None:
        self._asked.pop(iterator, None)

    def returned(self, iterator: Any, batch: Any) -> None:
        asked, dataset = self._asked.get(iterator), _compat.dataset_of(iterator)
        indices = asked.popleft() if asked else None
        if dataset is None or type(indices) is not list or not indices or indices[0] is None:
            return
        items = Items(dataset, indices, _keeps_order(_compat.collator_of(iterator)))
        for _, tensor in leaves(batch, "", objects=1):
            if type(tensor) is Tensor and tensor.shape[:1] == (len(indices),):
                self.items[tensor] = items


class Items:
    """The dataset's indices for the rows of one batch."""

    def __init__(self, dataset: Any, indices: list[Any], keeps_order: bool) -> None:
        self.keeps_order = keeps_order
        self._subsets = []
        while isinstance(dataset, Subset):
            self._subsets.append(dataset.indices)
            dataset = dataset.dataset
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def at(self, rows: tuple[int, ...]) -> tuple[int, ...]:
        """In the whole dataset, not in a split of it. Empty if its keys are not numbers."""
        found = [self._indices[row] for row in rows]
        for subset in self._subsets:
            found = [subset[index] for index in found]
        return tuple(map(int, found)) if all(hasattr(i, "__index__") for i in found) else ()


def _keeps_order(collate: Any) -> bool:
    """The job's own function may sort the items by length."""
    collate = getattr(collate, "data_collator", collate)  # inside the Trainer's wrapper
    return str(getattr(collate, "__module__", "")).startswith(("torch.", "transformers."))
