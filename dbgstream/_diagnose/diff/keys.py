"""How `diff` refers to the tensors of a side."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._core.events import Name, TensorEvent
from ..._core.refs import TensorRef, is_gradient

# What PyTorch's adapter calls the model's own output.
ROOT = "output"


class Catalog(NamedTuple):
    """One side: each key's first event, in order of execution, and all that it declared.

    `calls` counts each key's events in its first step. `modules` is the note of an ONNX export.
    """

    seen: Mapping[TensorRef, TensorEvent]
    declared: Sequence[Name]
    calls: Counter[TensorRef]
    modules: Mapping[str, list[list[str]]]


def module_outputs(torch: Catalog) -> dict[str, list[TensorRef]]:
    """By module, the leaves of its output."""
    outputs: dict[str, list[TensorRef]] = {}
    for key in torch.seen:
        if not key.name.startswith("/") and not is_gradient(key.name):
            outputs.setdefault(key.name.partition("/")[0], []).append(key)
    return outputs


# The keys of B whose events, one key after the other, go with those of a key of A. There are
# several, or several keys of A share them, when a module is called more than once.
Partners = dict[TensorRef, tuple[TensorRef, ...]]


class Pairing(NamedTuple):
    partners: Partners
    # The ONNX tensors of A, which take the events of their module in turn.
    in_turn: set[TensorRef]
    # Between a model and its export, if every output of the graph has a partner: those pairs, by
    # A's key. They vouch for the tensors before them, of which each side has many of its own.
    outputs: set[TensorRef]
