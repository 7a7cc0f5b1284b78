"""What an op takes and gives, declared in the notation of TensorFlow's REGISTER_OP."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._core.errors import Error, InvalidArgument
from ._nodes import Node
from ._values import StaticShape, as_dtype, as_shape, as_tensor, frozen

# One shape for every output, or a list with one each.
ShapeFunction = Callable[[Node], StaticShape | list[StaticShape]]

REQUIRED = object()  # the default of an attribute that has none
_ARG = re.compile(r"\s*(\w+)\s*:\s*(?:(\w+)\s*\*\s*)?(\w+)\s*")
_ATTR = re.compile(r"\s*(\w+)\s*:\s*(list\(\w+\)|\w+|\{[^}]*\})\s*(?:=\s*(.+?))?\s*")
_DTYPE_SETS = {
    "floats": ("float32", "float64", "float16", "bfloat16"),
    "ints": ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    "complexes": ("complex64", "complex128"),
}


def _text(value: object) -> str:
    if not isinstance(value, str | bytes):
        raise TypeError("it is not text")
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _flag(value: object) -> bool:
    if value not in (True, False):
        raise TypeError("it is neither True nor False")
    return bool(value)


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "int": operator.index,
    "float": float,
    "bool": _flag,
    "string": _text,
    "type": as_dtype,
    "shape": as_shape,
    "tensor": lambda value: frozen(as_tensor(value)[1]),
}


@dataclass(frozen=True, slots=True)
class Arg:
    """An input or output. `type` is a dtype or an attribute; `count` an attribute, if repeated."""

    name: str
    type: str
    count: str | None


@dataclass(frozen=True, slots=True)
class Attr:
    name: str
    kind: str
    is_list: bool = False
    allowed: tuple[str, ...] = ()
    default: object = REQUIRED

    def convert(self, value: Any) -> Any:
        """The value in the form that nodes hold, or an error that names the attribute."""
        try:
            if not self.is_list:
                return self._convert_one(value)
            if isinstance(value, str | bytes) or not np.iterable(value):
                raise TypeError("it is not a list")
            return tuple(map(self._convert_one, value))
        except (Error, TypeError, ValueError) as error:
            raise InvalidArgument(
                f"attribute {self.name!r} cannot be {value!r:.80}: {error}"
            ) from None

    def _convert_one(self, value: object) -> object:
        value = _CONVERTERS[self.kind](value)
        if self.allowed and value not in self.allowed:
            raise ValueError(f"it must be one of {', '.join(self.allowed)}")
        return value


@dataclass(frozen=True, slots=True)
class OpDef:
    name: str
    inputs: tuple[Arg, ...]
    outputs: tuple[Arg, ...]
    attrs: Mapping[str, Attr]
    shape: ShapeFunction | None

    def is_type_list(self, arg: Arg) -> bool:
        return arg.type in self.attrs and self.attrs[arg.type].is_list

    def arg_dtypes(self, arg: Arg, attrs: Mapping[str, Any]) -> tuple[str, ...]:
        """The dtype of each tensor that `arg` stands for in a node with these attributes."""
        dtype = attrs[arg.type] if arg.type in self.attrs else arg.type
        if self.is_type_list(arg):
            return tuple(dtype)
        count: int = attrs[arg.count] if arg.count else 1
        if not 0 <= count <= 1 << 20:
            raise InvalidArgument(f"attribute {arg.count!r} is {count}, outside 0 to {1 << 20}")
        return (dtype,) * count


def parse_op(
    name: str,
    inputs: Iterable[str],
    outputs: Iterable[str],
    attrs: Iterable[str],
    shape: ShapeFunction | None,
) -> OpDef:
    try:
        declared = [_parse_attr(text) for text in _specs(attrs)]
        by_name = {attr.name: attr for attr in declared}
        taken = tuple(_parse_arg(text, by_name) for text in _specs(inputs))
        given = tuple(_parse_arg(text, by_name) for text in _specs(outputs))
        for group in (declared, taken, given):
            names = [item.name for item in group]
            if len(set(names)) < len(names):
                raise InvalidArgument(f"a name is repeated in {', '.join(names)}")
    except Error as error:
        raise InvalidArgument(f"op {name!r}: {error}") from None
    return OpDef(name, taken, given, by_name, shape)


def _specs(specs: Iterable[str]) -> Iterable[str]:
    return filter(str.strip, specs.split(";")) if isinstance(specs, str) else specs


def _parse_arg(text: str, attrs: Mapping[str, Attr]) -> Arg:
    match = _ARG.fullmatch(text)
    if not match:
        raise InvalidArgument(f"{text!r} is not of the form 'name: TYPE' or 'name: N * TYPE'")
    name, count, kind = match.groups()
    if count and (count not in attrs or attrs[count].kind != "int"):
        raise InvalidArgument(f"{text!r} needs an attribute '{count}: int'")
    if kind in attrs and attrs[kind].kind == "type":
        return Arg(name, kind, count)
    try:
        return Arg(name, as_dtype(kind), count)
    except Error:
        raise InvalidArgument(f"{kind!r} in {text!r} is no dtype and no type attribute") from None


def _parse_attr(text: str) -> Attr:
    match = _ATTR.fullmatch(text)
    if not match:
        raise InvalidArgument(f"{text!r} is not of the form 'name: KIND' or 'name: KIND = DEFAULT'")
    name, kind, default = match.groups()
    is_list = kind.startswith("list(")
    allowed: tuple[str, ...] = ()
    if kind.startswith("{"):
        choices = [choice.strip() for choice in kind[1:-1].split(",")]
        if choices[0].startswith(("'", '"')):
            kind, allowed = "string", tuple(choice[1:-1] for choice in choices)
        else:
            kind, allowed = "type", tuple(name for c in choices for name in _dtype_set(c))
    elif is_list:
        kind = kind[5:-1]
    if kind not in _CONVERTERS:
        raise InvalidArgument(f"{text!r} has none of the kinds {', '.join(_CONVERTERS)}")
    attr = Attr(name, kind, is_list, allowed)
    return attr if default is None else replace(attr, default=attr.convert(_literal(default)))


def _dtype_set(choice: str) -> tuple[str, ...]:
    return _DTYPE_SETS.get(choice) or (as_dtype(choice),)


def _literal(text: str) -> object:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text  # a bare word, such as a dtype
