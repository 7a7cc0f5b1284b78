"""The trap's one reduction per tensor, which stays on the tensor's device until it is read."""

from typing import Any

import torch

from ._leaves import numbers_of

_NORMED = {torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.complex128}
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_norm = torch.linalg.vector_norm


def norm_of(tensor: Any) -> Any:
    """NaN exactly when an element is; infinite if one is, or if the sum of squares overflows."""
    if tensor.dtype in _NORMED:
        return _norm(tensor)
    if tensor.dtype is torch.float16:
        return _norm(tensor, dtype=torch.float32)
    packed = tensor.dtype is torch.float4_e2m1fn_x2  # has neither NaN nor infinity
    return _norm(tensor.float()) if tensor.is_floating_point() and not packed else None


def norms_of(tensors: dict[str, Any]) -> dict[str, Any]:
    """The norms of parameters or their gradients, the ordinary ones in a single call."""
    ordinary, norms = {}, {}
    for name, tensor in tensors.items():
        plain = type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_meta
        if plain and tensor.dtype in _NORMED:
            ordinary[name] = tensor
        elif tensor is not None and (numbers := numbers_of(tensor)) is not None:
            norms[name] = norm_of(numbers)
    if ordinary:
        with torch.no_grad():
            norms.update(zip(ordinary, torch._foreach_norm(list(ordinary.values())), strict=True))
    return {name: norms[name] for name in tensors if norms.get(name) is not None}


def read_norms(norms: list[Any]) -> list[float]:
    """One transfer, and so one wait, for each device."""
    if all(norm.is_cpu for norm in norms):
        return torch.stack(norms).tolist() if norms else []
    values: dict[int, float] = {}
    for device in {norm.device for norm in norms}:
        indices = [index for index, norm in enumerate(norms) if norm.device == device]
        values.update(zip(indices, torch.stack([norms[i] for i in indices]).tolist(), strict=True))
    return [values[index] for index in range(len(norms))]
