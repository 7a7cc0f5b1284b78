"""Changes to PyTorch's and Python's own objects, all of which can be undone."""

import functools
from collections.abc import Callable
from typing import Any

from ._compat import not_compiled

Around = Callable[[Any], Any]


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._wrapped: set[tuple[Any, str]] = set()

    def __bool__(self) -> bool:
        return bool(self._undo)

    def wrap(self, owner: Any, name: str, around: Around) -> None:
        """Puts `around(original)` in the place of an attribute, unless that has been done."""
        if (owner, name) in self._wrapped:
            return
        self._wrapped.add((owner, name))
        original = getattr(owner, name)
        ours = functools.wraps(original)(not_compiled(around(original)))
        setattr(owner, name, ours)

        def undo() -> None:
            if vars(owner).get(name) is ours:  # else another library has wrapped ours, now idle
                setattr(owner, name, original)

        self._undo.append(undo)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._wrapped.clear()
