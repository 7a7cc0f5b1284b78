"""How `diff` refers to the tensors of a side."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._core.events import Name, TensorEvent

# What PyTorch's adapter calls the model's own output.
ROOT = "output"


class Key(NamedTuple):
    name: str
    slot: int
    op: str


def key_of(item: TensorEvent | Name) -> Key:
    return Key(item.name, item.slot, item.op)


class Catalog(NamedTuple):
    """One side: each key's first event, in order of execution, and all that it declared.

    `calls` counts each key's events in its first step. `modules` is the note of an ONNX export.
    """

    seen: Mapping[Key, TensorEvent]
    declared: Sequence[Name]
    calls: Counter[Key]
    modules: Mapping[str, list[list[str]]]


def module_outputs(torch: Catalog) -> dict[str, list[Key]]:
    """By module, the leaves of its output."""
    outputs: dict[str, list[Key]] = {}
    for key in torch.seen:
        if not key.name.startswith("/") and not key.name.endswith("/grad"):
            outputs.setdefault(key.name.partition("/")[0], []).append(key)
    return outputs


# The keys of B whose events, one key after the other, go with those of a key of A. There are
# several, or several keys of A share them, when a module is called more than once.
Partners = dict[Key, tuple[Key, ...]]
