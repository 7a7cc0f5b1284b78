"""Keeps a forked child from holding this process's sockets open, which would hide its death."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


not_for_children: set[_HasDescriptor] = set()


@contextmanager
def kept_from_children(holder: _HasDescriptor) -> Iterator[None]:
    not_for_children.add(holder)
    try:
        yield
    finally:
        not_for_children.discard(holder)


def _disown() -> None:
    # Closing would free the numbers, and objects in the child would later close them again.
    if not_for_children:
        nothing = os.open(os.devnull, os.O_RDWR)
        for holder in not_for_children:
            if holder.fileno() >= 0:
                os.dup2(nothing, holder.fileno(), inheritable=False)
        os.close(nothing)
        not_for_children.clear()


os.register_at_fork(after_in_child=_disown)
