"""Matches the inputs and attributes of a new node against its op."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..._core.errors import InvalidArgument
from ._nodes import Input, Output
from ._op_def import REQUIRED, Arg, OpDef
from ._values import as_tensor

_TENSOR, _ARRAY, _PLAIN = "tensor", "array", "plain"
_Group = tuple[Arg, Sequence[Input]]


def bind(
    op: OpDef, inputs: Sequence[Input], given: Mapping[str, object]
) -> tuple[dict[str, Any], list[str]]:
    """Every attribute's value, and the dtype of each input, be it an `Output` or a plain value."""
    for name in given:
        if name not in op.attrs:
            known = ", ".join(op.attrs) or "none"
            raise InvalidArgument(f"the op has no attribute {name!r}; it has {known}")
    attrs = {name: op.attrs[name].convert(value) for name, value in given.items()}
    groups = _group(op, inputs, attrs)
    # Tensors decide a type before arrays do, and arrays before Python's own values.
    for kind in (_TENSOR, _ARRAY, _PLAIN):
        for arg, values in groups:
            if arg.type in op.attrs and arg.type not in attrs:
                deciding = [value for value in values if _kind(value) == kind]
                if op.is_type_list(arg):
                    attrs[arg.type] = tuple(map(_dtype, values))
                elif deciding:
                    attrs[arg.type] = _allowed_dtype(arg, deciding[0], op.attrs[arg.type].allowed)
    for name, attr in op.attrs.items():
        if attrs.setdefault(name, attr.default) is REQUIRED:
            raise InvalidArgument(f"attribute {name!r} is missing")
    wanted: list[str] = []
    for arg, values in groups:
        for value, dtype in zip(values, op.arg_dtypes(arg, attrs), strict=True):
            if isinstance(value, Output) and value.dtype != dtype:
                raise InvalidArgument(
                    f"input {arg.name!r} must be {dtype}, but {value.name!r} is {value.dtype}"
                )
            wanted.append(dtype)
    return attrs, wanted


def _kind(value: Input) -> str:
    if isinstance(value, Output):
        return _TENSOR
    return _ARRAY if hasattr(value, "dtype") else _PLAIN


def _dtype(value: Input) -> str:
    return value.dtype if isinstance(value, Output) else as_tensor(value)[0]


def _allowed_dtype(arg: Arg, value: Input, allowed: tuple[str, ...]) -> str:
    dtype = _dtype(value)
    if not allowed or dtype in allowed:
        return dtype
    if _kind(value) == _PLAIN:
        return allowed[0]
    raise InvalidArgument(f"input {arg.name!r} is {dtype}, not one of {', '.join(allowed)}")


def _group(op: OpDef, inputs: Sequence[Input], attrs: dict[str, Any]) -> list[_Group]:
    """The inputs of each argument. Lists of unstated length share what the others leave."""

    def size(arg: Arg) -> int | None:
        if op.is_type_list(arg):
            return len(attrs[arg.type]) if arg.type in attrs else None
        return attrs.get(arg.count) if arg.count else 1

    sizes = [size(arg) for arg in op.inputs]
    stated, open_lists = sum(size or 0 for size in sizes), sizes.count(None)
    share, extra = divmod(len(inputs) - stated, open_lists or 1)
    if share < 0 or extra or (share and not open_lists):
        at_least = "at least " if open_lists else ""
        raise InvalidArgument(f"the op takes {at_least}{stated} input(s), got {len(inputs)}")
    groups, start = [], 0
    for arg, count in zip(op.inputs, sizes, strict=True):
        count = share if count is None else count
        if arg.count:
            attrs[arg.count] = count
        groups.append((arg, inputs[start : start + count]))
        start += count
    return groups
