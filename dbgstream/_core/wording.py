"""Phrases that reports, commands and assertions share."""

from typing import Protocol

from .events import IDENTITY


class Keyed(Protocol):
    """An event, a name, a pause: whatever is about one tensor."""

    @property
    def name(self) -> str: ...
    @property
    def slot(self) -> int: ...
    @property
    def op(self) -> str: ...


def label(tensor: Keyed) -> str:
    """The name, with as much of `:slot:op` as differs from the usual."""
    if tensor.op != IDENTITY:
        return f"{tensor.name}:{tensor.slot}:{tensor.op}"
    return f"{tensor.name}:{tensor.slot}" if tensor.slot else tensor.name


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
