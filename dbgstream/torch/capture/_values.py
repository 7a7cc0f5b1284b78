"""A tensor in the terms of the record and the finding. All of this waits for the device."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..._core import frameworks
from ..._core.finding import Exhibit, Operand
from ..._diagnose.record import Value
from .._tree import numbers_of
from ._checks import Badness, real_numbers

_MOST_OPERANDS = 4
_RENAMED = {"truediv": "div", "rdiv": "div", "rtruediv": "div", "true_divide": "div"}
_RENAMED |= {"rpow": "pow", "rsub": "sub", "radd": "add", "rmul": "mul", "to_copy": "to"}
_RENAMED |= {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div", "idiv": "div"}
_RENAMED |= {"ipow": "pow", "addmm": "linear", "safe_softmax": "softmax"}

Index = tuple[int, ...]


def op_name(function: Callable[..., Any] | str) -> str:
    """As users say it: `div` for `/`, `div_` and `torch.true_divide`."""
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    name = name.strip("_").removeprefix("special_").removeprefix("linalg_")
    return _RENAMED.get(name, name)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def exhibit(name: str, tensor: Tensor) -> Exhibit:
    numbers = numbers_of(tensor)
    stats = None if numbers is None else frameworks.summarize(numbers)
    return Exhibit(
        name, dtype_name(tensor), tuple((tensor if numbers is None else numbers).shape), stats
    )


def bad_elements(tensor: Tensor, nan: bool) -> Tensor:
    """Where a dense tensor is NaN, or else infinite."""
    wide = tensor.float() if tensor.itemsize == 1 else tensor
    return wide.isnan() if nan else wide.isinf()


def first_index(mask: Tensor) -> Index:
    flat = mask.flatten().to(torch.uint8).argmax()
    return tuple(int(each) for each in torch.unravel_index(flat, mask.shape)) if mask.dim() else ()


def value_of(tensor: Tensor, bad: Badness, name: str = "") -> Value:
    """With all that is told of the tensor where a fault begins."""
    value = Value(*bad, name=name, exhibit=exhibit(name, tensor))
    value.first = math.nan if bad.nan else math.inf if bad.pos_inf else -math.inf
    numbers = real_numbers(tensor)
    if numbers is not None and not (bad.nan or bad.pos_inf):
        zeros = numbers == 0
        value.is_mask = bool(zeros.any() and (zeros | numbers.isneginf()).all())
    return value


def operands_of(args: Iterable[Any], shape: torch.Size, index: Index | None) -> tuple[Operand, ...]:
    """With an `index`, the op works element by element, and its result has this shape."""
    operands = []
    for arg in args:
        if isinstance(arg, Tensor) and (numbers := numbers_of(arg)) is not None:
            operands.append(_operand(numbers, shape, index))
        elif index is not None and type(arg) in (int, float):
            operands.append(Operand(value=float(arg)))
    return tuple(operands[:_MOST_OPERANDS])


def _operand(tensor: Tensor, shape: torch.Size, index: Index | None) -> Operand:
    dtype, size = dtype_name(tensor), tuple(tensor.shape)
    if not tensor.numel():
        return Operand(dtype, size)
    numbers = tensor.abs() if tensor.is_complex() else tensor
    if numbers.itemsize == 1:
        numbers = numbers.float()
    low, high = map(float, torch.aminmax(numbers))
    fits = len(size) <= len(shape) and all(
        own in (1, other) for own, other in zip(size[::-1], shape[::-1], strict=False)
    )
    value = float(numbers.expand(shape)[index]) if index is not None and fits else None
    return Operand(dtype, size, value, low, high)


def has_bad_constant(args: Iterable[Any], result: Badness) -> bool:
    """One that the result can have been made from: a NaN explains no infinity."""
    floats = (arg for arg in args if isinstance(arg, float))
    return any(math.isinf(each) or (result.nan and math.isnan(each)) for each in floats)
