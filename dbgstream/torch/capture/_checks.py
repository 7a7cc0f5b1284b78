"""Looks for NaN and infinity in few reductions, which stay on their devices until they are read."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from .._tree import numbers_of

_NORMED = {torch.float32, torch.float64, torch.bfloat16}
_PLAIN = {Tensor, nn.Parameter}
_dtype, _layout, _is_cpu = attrgetter("dtype"), attrgetter("layout"), attrgetter("is_cpu")


class Badness(NamedTuple):
    nan: bool = False
    pos_inf: bool = False
    neg_inf: bool = False

    def __bool__(self) -> bool:
        return self.nan or self.pos_inf or self.neg_inf

    @classmethod
    def of_range(cls, low: float, high: float) -> "Badness":
        """A NaN hides the infinities beside it."""
        return cls(math.isnan(high), high == math.inf, low == -math.inf)


def real_numbers(tensor: Tensor) -> Tensor | None:
    """Its elements in a dtype that reductions take, or None if it cannot hold a NaN."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    numbers = numbers_of(tensor)
    if numbers is None or not numbers.numel() or "float4" in str(numbers.dtype):
        return None
    if numbers.is_complex():
        return torch.view_as_real(numbers.resolve_conj())
    return numbers.float() if numbers.itemsize == 1 else numbers


def badness(tensor: Tensor) -> Badness:
    """Exact, and waits for the device."""
    numbers = real_numbers(tensor)
    if numbers is None:
        return Badness()
    found = Badness.of_range(*torch.stack(torch.aminmax(numbers)).tolist())
    if found.nan:
        return Badness(True, bool(numbers.isposinf().any()), bool(numbers.isneginf().any()))
    return found


def peak(tensor: Tensor) -> Tensor | None:
    """Not finite if the tensor is a bad result. -inf among other values is a mask, and passes."""
    numbers = real_numbers(tensor)
    return None if numbers is None else numbers.amax()


def are_ordinary(tensors: Sequence[Tensor]) -> bool:
    """Whether there are some, and all are plain, dense, and as wide in range as float32."""
    if not tensors or not _PLAIN.issuperset(map(type, tensors)) or tensors[0].is_meta:
        return False
    return _NORMED.issuperset(map(_dtype, tensors)) and {*map(_layout, tensors)} == {torch.strided}


def total_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """One norm for each device. It is finite only if all is, but can also overflow by itself."""
    if not tensors:
        return []
    ordinary: list[Tensor] = []
    halves: list[Tensor] = []
    if are_ordinary(tensors):
        ordinary, tensors = list(tensors), []
    for tensor in tensors:
        is_plain = type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_meta
        if is_plain and tensor.dtype in _NORMED:
            ordinary.append(tensor)
        elif (numbers := real_numbers(tensor)) is not None:
            (halves if numbers.dtype is torch.float16 else ordinary).append(numbers)
    had_grad = torch.is_grad_enabled()
    try:
        _compat.set_grad_enabled(False)
        norms = list(_compat.foreach_norm(ordinary)) if ordinary else []
        if halves:
            norms += _compat.foreach_norm(halves, 2, dtype=torch.float32)
    finally:
        _compat.set_grad_enabled(had_grad)
    if len(norms) > 1 and reads_are_free(norms):  # stacking them takes five times as long
        each = list(map(Tensor.item, norms))
        total = math.nan if math.isnan(sum(each)) else math.hypot(*each)  # which prefers inf
        return [torch.scalar_tensor(total, dtype=torch.float64, device="cpu")]
    if len(norms) <= 1:
        return norms
    return [torch.linalg.vector_norm(torch.stack(each)) for each in _by_device(norms)]


def read(scalars: Sequence[Tensor]) -> list[float]:
    """One transfer, and so one wait, however many devices of a kind there are."""
    if not scalars or reads_are_free(scalars):
        return list(map(float, map(Tensor.item, scalars)))
    device = next((scalar.device for scalar in scalars if not scalar.is_cpu), None)
    if device is not None:
        scalars = [scalar.to(device, non_blocking=True) for scalar in scalars]
    values: list[float] = torch.stack(list(scalars)).tolist()
    return values


def reads_are_free(scalars: Sequence[Tensor]) -> bool:
    """On an accelerator a read makes the host wait, so reads are put off and made together."""
    return all(map(_is_cpu, scalars))


def _by_device(scalars: list[Tensor]) -> list[list[Tensor]]:
    if len(set(map(Tensor.get_device, scalars))) == 1:
        return [scalars]
    groups: dict[int, list[Tensor]] = {}
    for scalar in scalars:
        groups.setdefault(scalar.get_device(), []).append(scalar)
    return list(groups.values())
