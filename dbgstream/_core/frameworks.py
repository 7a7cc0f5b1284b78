"""What a tap needs from the values it is given, whichever library they come from.

PyTorch and JAX are never imported here: whoever holds one of their tensors has done that.
"""

import sys
from collections import deque
from typing import Any

import numpy as np

from . import arrays, dtypes
from .arrays import Shape
from .dtypes import Array
from .errors import Unsupported

NOT_DENSE = "is not made dense"
SEQUENCES = list, tuple, deque
SCALARS = {bool, int, float, complex, str, bytes}


def describe(value: Any) -> tuple[str, Shape | None]:
    """Dtype name and shape, or "" and None. Never raises, copies or waits for a device."""
    if isinstance(value, bool | int | float | complex | str | bytes):
        value = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic):
        try:
            return dtypes.name_of(value.dtype), value.shape
        except Unsupported:
            return str(value.dtype), value.shape
    if is_a(value, "torch", "Tensor"):
        value = local_shard(value)
    elif not is_a(value, "jax", "Array"):
        return "", None
    dtype = str(value.dtype).removeprefix("torch.")
    try:
        if getattr(value, "is_nested", False):  # only its number of parts is a size
            return dtype, (value.size(0),)
        plain = all(isinstance(size, int) for size in value.shape)
        return dtype, tuple(value.shape) if plain else None
    except (RuntimeError, ValueError):  # a lazy parameter has no shape yet
        return dtype, None


def to_array(value: Any) -> tuple[str, Array]:
    """Dtype name and a normalized host array, perhaps a view. Raises `Unsupported`."""
    if type(value) is not np.ndarray:
        try:
            if is_a(value, "torch", "Tensor"):
                return _from_torch(local_shard(value))
            if is_a(value, "jax", "Array"):
                value = _from_jax(value)
            elif isinstance(value, SEQUENCES):
                return _from_items(_without_torch(value) if "torch" in sys.modules else value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Unsupported(str(error).partition("\n")[0]) from None
    return arrays.normalize(value)


def is_borrowed(value: Any) -> bool:
    """Whether `to_array` gives a view whose memory the job can free, by resizing `value`."""
    return is_a(value, "torch", "Tensor") and bool(value.is_cpu)


def local_shard(tensor: Any) -> Any:
    """The part of a torch tensor that this process holds. Anything more takes a collective."""
    return getattr(tensor, "_local_tensor", tensor)


def is_freed(tensor: Any) -> bool:
    """Whether a dense torch tensor has less memory than its shape, so that a read could crash."""
    if not (tensor.numel() and (tensor.is_cpu or tensor.is_cuda)):
        return False
    last = tensor.numel() - 1
    if not tensor.is_contiguous():
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.itemsize
    return bool(tensor.untyped_storage().nbytes() < needed)


def to_torch(array: Array) -> Any:
    """A copy of a numeric array as a torch tensor, bit for bit."""
    torch = sys.modules["torch"]
    if not array.size:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    octets = torch.from_numpy(array.flatten().view(np.uint8))
    return octets.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def is_a(value: Any, library: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def _from_items(items: Any) -> tuple[str, Array]:
    dtype, array = arrays.normalize(items)
    if dtype != "string" and not _holds_exactly(array, items):
        raise Unsupported(f"its items would share the dtype {dtype}, which rounds some: tap each")
    return dtype, array


def _holds_exactly(array: Array, item: Any) -> bool:
    if not isinstance(item, SEQUENCES):
        if (given := np.asarray(item)).dtype == array.dtype:
            return True
        with np.errstate(all="ignore"):
            back = (array if given.dtype.kind == "c" else array.real).astype(given.dtype)
        return bool(((back == given) | (given != given)).all())
    if not SCALARS.issuperset(kinds := set(map(type, item))):
        return all(_holds_exactly(array[at, ...], part) for at, part in enumerate(item))
    if int not in kinds or array.dtype.kind in "iu":
        return True
    return all(x == y for x, y in zip(item, array.tolist(), strict=True) if type(x) is int)


def _without_torch(item: Any) -> Any:
    """NumPy would call `numpy()` on the tensors in a list."""
    if is_a(item, "torch", "Tensor"):
        return _from_torch(local_shard(item))[1]
    if isinstance(item, SEQUENCES) and not SCALARS.issuperset(map(type, item)):
        return [_without_torch(part) for part in item]
    return item


def _from_torch(tensor: Any) -> tuple[str, Array]:
    torch = sys.modules["torch"]
    if tensor.is_nested:
        raise Unsupported(f"a nested tensor has no single shape, and {NOT_DENSE}")
    if tensor.layout != torch.strided:
        layout = str(tensor.layout).removeprefix("torch.")
        raise Unsupported(f"a {layout} tensor {NOT_DENSE}")
    if tensor.is_meta:
        raise Unsupported("a meta tensor has no data")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise Unsupported("a tensor inside a torch.func transform has no data of its own")
    if tensor.is_quantized:
        raise Unsupported("a quantized tensor is not its integers alone: tap its dequantize()")
    name = str(tensor.dtype).removeprefix("torch.")
    storage = dtypes.named(name).numpy
    assert storage is not None
    if torch._is_functional_tensor(tensor):
        raise Unsupported("a functionalized tensor has no data of its own")
    if is_freed(tensor):
        raise Unsupported("its memory has been freed, as sharding does between uses")
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if storage.isbuiltin != 1:  # torch hands NumPy only NumPy's own dtypes
        tensor = tensor.view(torch.uint8 if storage.itemsize == 1 else torch.int16)
    # `numpy()` forbids resizing the tensor's memory for good, and sharded training resizes it.
    # Autograd's stand-in for an all-zero gradient has no memory to view.
    is_plain = type(tensor) is torch.Tensor and not tensor._is_zerotensor()
    array = np.from_dlpack(tensor) if is_plain else tensor.clone().numpy()
    return name, array.view(storage)


def _from_jax(array: Any) -> Array:
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise Unsupported("a traced JAX value has no data yet: use dbgstream.jax.tap")
    return np.asarray(array)
