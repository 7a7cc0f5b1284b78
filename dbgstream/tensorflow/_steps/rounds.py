"""Which passes make one step. Models that train in turn, each with an optimizer, share one.

A model goes by its `owner`: the number of the first variable that its gradient is taken of.
"""

import weakref
from typing import Any

_MOST_MODELS = 16


class Rounds:
    def __init__(self, optimizers: "weakref.WeakSet[Any]") -> None:
        self._optimizers = optimizers
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._trained: list[int] = []  # in this step
        self._positions: dict[int, int] = {}
        self._came_last: set[int] = set()  # in their latest step
        self._models = 0  # at most: one for each optimizer

    def is_open(self, owner: int | None) -> bool:
        """Whether a pass belongs to the present step. Without `owner`, a guess from the last."""
        self._count_optimizers()
        if not 0 < len(self._trained) < self._models:
            return False
        if owner is None:
            return self._trained[-1] not in self._came_last
        return owner not in self._trained

    def add(self, owner: int) -> int:
        """Returns the position of the model's series."""
        if self._models < 2 or len(self._positions) >= _MOST_MODELS:
            self._positions = {each: self._positions.get(each, 0) for each in self._trained}
        if owner not in self._trained:
            self._came_last.difference_update(self._trained[-1:])
            self._trained.append(owner)
        return self._positions.setdefault(owner, len(self._positions))

    def close(self) -> None:
        self._count_optimizers()
        self._came_last &= self._positions.keys()
        self._came_last.update(self._trained[-1:])
        self._trained = []

    def _count_optimizers(self) -> None:
        """A new one may take the place of the others, as in a sweep."""
        optimizers = list(self._optimizers)
        if any(each not in self._known for each in optimizers):
            self._known.update(optimizers)
            self._trained, self._positions = [], {}
        scalers = sum(hasattr(each, "inner_optimizer") for each in optimizers)
        self._models = min(len(optimizers) - scalers, _MOST_MODELS)
