"""The `Framework` of PyTorch.

A subclass may be a wrapper with no data at its own address, and its ops may run collectives.
So no op runs on one. PyTorch's own wrappers are opened, and any other is refused. What is left
is read out of sight of the job's modes, which could replace our ops or count them as the job's.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from .._core import dtypes, stats
from .._core.arrays import Shape
from .._core.dtypes import Array
from .._core.errors import Unsupported
from .._core.events import NOT_DENSE
from .._core.stats import Stats
from . import _compat


def describe(value: Tensor) -> tuple[str, Shape | None]:
    with _compat.without_function_modes():
        tensor = _compat.innermost(value)[0]
        dtype = _dtype_name(tensor)
        if torch.nn.parameter.is_lazy(tensor):
            return dtype, None
        try:
            # Of a nested tensor, only the number of parts is a size.
            shape = (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)
        except Exception:  # a subclass may compute its own
            return dtype, None
    return dtype, shape if all(isinstance(size, int) for size in shape) else None


def is_on_device(value: Tensor) -> bool:
    """Only CUDA and ROCm: other devices may lack float64."""
    with _compat.without_function_modes():
        tensor = _compat.innermost(value)[0]
        return bool(tensor.is_cuda and tensor.numel() * tensor.itemsize > stats.SMALL_READ)


def summarize(value: Tensor) -> Stats:
    tensor = _plain(value)
    with _compat.unobserved():
        wide = torch.complex128 if tensor.is_complex() else torch.float64
        rows = [stats.reduce_on_device(torch, block.to(wide)) for block in _blocks(tensor)]
        return stats.pool_rows(tensor.numel(), torch.stack(rows).tolist() if rows else [])


def to_array(value: Tensor) -> tuple[str, Array]:
    tensor = _plain(value)
    with _compat.unobserved():
        name = _dtype_name(tensor)
        storage = dtypes.named(name).numpy
        assert storage is not None
        tensor = tensor.cpu().resolve_conj().resolve_neg()
        if storage.isbuiltin != 1:  # torch hands NumPy only NumPy's own dtypes
            tensor = tensor.view(torch.uint8 if storage.itemsize == 1 else torch.int16)
        # Not `numpy()`: it forbids resizing the memory for good, and sharded training resizes it.
        return name, np.from_dlpack(tensor).view(storage)


def restore(original: Tensor, edited: Array) -> Tensor:
    # Autograd sees only the copy, so the edit's gradient goes to the original unchanged.
    is_distributed = _compat.local_shard(original) is not original
    copy: Callable[[Tensor], Tensor] = _CopyShard.apply if is_distributed else torch.clone
    with _compat.with_function_modes():  # a subclass stays one
        result = copy(original)
    target = _plain(result)
    with _compat.unobserved():
        target.copy_(to_torch(edited))
    return result


class _CopyShard(torch.autograd.Function):
    """A DTensor's own `clone` may sum partial values over the ranks, and only this one edits."""

    @staticmethod
    def forward(context: object, original: Tensor) -> Tensor:
        local = _plain(original)
        with _compat.unobserved():
            local = local.clone()
        return _compat.with_shard(original, local)

    @staticmethod
    def backward(context: object, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def to_torch(array: Array) -> Tensor:
    """A copy of a numeric array as a tensor on the CPU, bit for bit."""
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(array.flatten().view(np.uint8)).view(dtype).reshape(array.shape)


def _plain(value: Tensor) -> Tensor:
    """This process's elements, as a detached view that is safe to read. Raises `Unsupported`."""
    with _compat.without_function_modes():
        tensor, is_pending = _compat.innermost(value)
        if reason := _why_unsupported(tensor):
            raise Unsupported(reason)
        dtypes.named(_dtype_name(tensor))
    with _compat.unobserved():
        tensor = Tensor.detach(tensor)
        if is_pending:
            _compat.wait_for_collective(tensor)
        return tensor.clone() if _compat.is_zero_tensor(tensor) else tensor


def _why_unsupported(tensor: Tensor) -> str:
    if tensor.is_nested:
        return f"a nested tensor has no single shape, and {NOT_DENSE}"
    if reason := _compat.unreadable(tensor):
        return reason
    if tensor.layout != torch.strided:
        return f"a {str(tensor.layout).removeprefix('torch.')} tensor {NOT_DENSE}"
    if tensor.is_quantized:
        return "a quantized tensor is not its integers alone: tap its dequantize()"
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return "nothing can be read while a CUDA graph is captured"
    return ""


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    """Views that hold each element once. Flattening would copy a tensor that has gaps."""
    if tensor.numel() > stats.DEVICE_BLOCK:
        axis = max(range(tensor.ndim), key=lambda at: (tensor.shape[at] > 1, tensor.stride(at)))
        rows = stats.DEVICE_BLOCK // (tensor.numel() // tensor.size(axis))
        for part in tensor.split(max(rows, 1), axis):
            yield from _blocks(part)
    elif tensor.numel():
        yield tensor


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
