"""The tensors inside what a module takes and returns, and their names."""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from . import _compat

DEPTH = 8
_HEAP_TYPE = 1 << 9
_ATOMS = {type(None), bool, int, float, str, torch.dtype, torch.device}
_HAS_NO_PARTS = (nn.Module, Tensor, type, Enum, FunctionType, ModuleType)


def parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and items of a container, or None for anything else."""
    if isinstance(value, (tuple, list)):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if hasattr(type(value), "__dataclass_fields__"):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return None


def is_plain_object(value: Any) -> bool:
    """Whether all that there is to it is its `__dict__`, as with a distribution or a cache."""
    return _is_plain_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_plain_class(kind: type) -> bool:
    if issubclass(kind, _HAS_NO_PARTS) or not kind.__dictoffset__:
        return False
    return all(
        base.__flags__ & _HEAP_TYPE
        and not vars(base).get("__slots__")
        and "__del__" not in vars(base)
        for base in kind.__mro__[:-1]
    )


def leaves(
    value: Any, name: str, depth: int = DEPTH, *, objects: int = 0
) -> Iterator[tuple[str, Tensor]]:
    """`objects` is how many levels of plain objects to look into, besides containers."""
    if isinstance(value, Tensor):
        yield name, value
    elif depth:
        items = parts(value)
        if items is None and objects and is_plain_object(value):
            items, objects = list(vars(value).items()), objects - 1
        for key, item in items or ():
            if type(item) not in _ATOMS:
                yield from leaves(item, f"{name}/{key}", depth - 1, objects=objects)


def arguments_of(name: str, args: Any, kwargs: Any) -> list[tuple[str, Tensor]]:
    """The tensors that a call is given, as `name/0` and `name/KEY`."""
    return [*leaves(args, name), *leaves(kwargs, name)]


def replaced(value: Any, name: str, edits: Mapping[str, Tensor]) -> Any:
    """`value` with the named leaves exchanged. Containers are copied, for others may hold them."""
    if isinstance(value, Tensor):
        return edits.get(name, value)
    if not any(edited.startswith(f"{name}/") for edited in edits):
        return value
    old = dict(parts(value) or ())
    new = {key: replaced(item, f"{name}/{key}", edits) for key, item in old.items()}
    if isinstance(value, tuple):
        build = getattr(value, "_make", type(value))
        return build(list(new.values()))
    result = copy.copy(value)
    for key, item in new.items():
        if item is not old[key]:
            if isinstance(value, list | Mapping):
                result[key] = item
            else:
                object.__setattr__(result, key, item)
    return result


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, whose memory can be read and told from others'."""
    return (
        tensor.layout is torch.strided and not tensor.is_nested and not _compat.unreadable(tensor)
    )


def numbers_of(tensor: Tensor) -> Tensor | None:
    """A detached dense tensor of this process's elements of `tensor`, or None if it has none."""
    tensor = _compat.local_shard(tensor)
    if _compat.unreadable(tensor) or tensor.is_mkldnn:
        return None
    tensor = tensor.detach()
    if tensor.layout is torch.strided and not tensor.is_nested:
        return tensor
    return _compat.sparse_values(tensor) if tensor.is_sparse else tensor.values()
