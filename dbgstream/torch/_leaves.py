"""The tensors inside what a module takes and returns, and their names."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ._compat import local_shard

_DEPTH = 8
_functorch = torch._C._functorch
_has_storage = torch._C._has_storage


def parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and items of a container, or None for anything else."""
    if isinstance(value, tuple | list):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if hasattr(type(value), "__dataclass_fields__"):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return None


def leaves(value: Any, name: str, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif depth:
        for key, item in parts(value) or ():
            yield from leaves(item, f"{name}/{key}", depth - 1)


def replaced(value: Any, name: str, edits: Mapping[str, Any]) -> Any:
    """`value` with the named leaves exchanged. Containers are copied, for others may hold them."""
    if isinstance(value, torch.Tensor):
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


def numbers_of(tensor: Any) -> Any:
    """A detached dense tensor of this process's elements of `tensor`, or None if it has none."""
    if type(tensor) is torch.Tensor and _has_storage(tensor):
        if not (tensor.is_meta or tensor.is_nested):  # the usual case, in the fewest calls
            return tensor.detach()
    elif torch.nn.parameter.is_lazy(tensor):
        return None
    tensor = local_shard(tensor)
    if tensor.is_meta or _functorch.is_functorch_wrapped_tensor(tensor):
        return None
    if _functorch.is_legacy_batchedtensor(tensor):
        return None
    tensor = tensor.detach()
    if tensor.layout is torch.strided and not tensor.is_nested:
        return tensor
    if tensor.is_mkldnn:
        return None
    return tensor._values() if tensor.is_sparse else tensor.values()


def version_of(tensor: Any) -> int:
    try:
        version: int = tensor._version
    except RuntimeError:  # inference mode keeps no count
        return 0
    return version
