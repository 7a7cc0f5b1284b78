"""What a replay cannot compute again: the results of kernels with effects, and edits."""

import asyncio
import copy
import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..._core import limits
from ..._core.dtypes import Array
from ..model._nodes import Node, Output, frame_after
from ._steps import unwrapped

_MOST_BYTES = 256 * limits.MIB
_ENTRY_BYTES = 512  # so that a long loop of scalars is bounded too
_INLINE_BYTES = limits.MIB


class Tape:
    """That of one run. Once there is an `obstacle` to a replay, it keeps nothing."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.size = 0
        self.obstacle = ""
        self.edits: dict[tuple[Output, int | None], Array] = {}  # by tensor and iteration
        self.results: dict[Node, list[Sequence[object]]] = defaultdict(list)

    async def keep(self, node: Node, results: Sequence[object]) -> None:
        """Copies them, since a kernel with state may change later what it has returned."""
        size = sum(getattr(result, "nbytes", 0) for result in results)
        if not self._has_room(size):
            return
        if size > _INLINE_BYTES:
            copies = await asyncio.to_thread(list, map(copied, results))
        else:
            copies = list(map(copied, results))
        self.results[node].append(copies)

    def keep_edit(self, output: Output, iteration: int | None, edit: Array) -> None:
        loop = frame_after(output.node)
        if loop and loop.parent:  # its iteration does not say which of the outer loop it was
            self.give_up(f"{output.name} was edited inside a nested loop")
        elif self._has_room(edit.nbytes):
            self.edits[output, iteration] = edit

    def _has_room(self, size: int) -> bool:
        self.size += size + _ENTRY_BYTES
        if self.size > _MOST_BYTES:
            self.give_up(f"its kernels with effects returned over {_MOST_BYTES >> 20} MiB")
        return not self.obstacle

    def give_up(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        self.edits.clear()
        self.results.clear()


def copied(value: object) -> object:
    """Of an array, or of the arrays in a sequence."""
    if isinstance(value, np.ndarray):
        return value.copy()
    inner = unwrapped(value)
    if inner is not value and type(inner) is list:
        value = copy.copy(value)
        value.value = list(map(copied, inner))  # type: ignore[attr-defined]
    return value
