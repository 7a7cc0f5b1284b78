"""What a tap needs from a value, whichever library it comes from.

Each library has one module that implements `Framework`, and a row in `_TENSOR_CLASSES`. That
module is imported when the first of its tensors is seen, so no library is imported here.
Lists, tuples and deques may mix libraries, and are taken apart here.
"""

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from . import arrays, edits, numpy_values, stats
from .arrays import Shape
from .dtypes import Array
from .errors import InvalidArgument, Unsupported
from .stats import Stats

_TENSORFLOW_CLASSES = "Tensor", "Variable", "IndexedSlices", "SparseTensor", "RaggedTensor"
# A library, the class of its tensors, and the module that implements `Framework` for them.
_TENSOR_CLASSES = [
    ("torch", "Tensor", "dbgstream.torch._values"),
    ("jax", "Array", "dbgstream.jax._values"),
    *(("tensorflow", name, "dbgstream.tensorflow._values") for name in _TENSORFLOW_CLASSES),
]
_SEQUENCES = list, tuple, deque
_SCALARS = frozenset(numpy_values.SCALARS)
_CHANGED = "the tapped value changed its shape during the pause"


class Framework(Protocol):
    """No method changes the value, or talks to another process of the job."""

    def describe(self, value: Any) -> tuple[str, Shape | None]:
        """Dtype name and shape, as far as known. Never raises, copies or waits for a device."""

    def is_on_device(self, value: Any) -> bool:
        """Whether `summarize` is cheaper than `to_array`, which would take a large transfer."""

    def summarize(self, value: Any) -> Stats:
        """Statistics computed where the value lives, with one small read and bounded memory."""

    def to_array(self, value: Any) -> tuple[str, Array]:
        """Dtype name and a normalized host array, perhaps a view. Raises `Unsupported`."""

    def restore(self, original: Any, edited: Array) -> Any:
        """`edited` as the type of `original`, on its device."""


def describe(value: object) -> tuple[str, Shape | None]:
    """Dtype name and shape, or "" and None. Never raises, copies or waits for a device."""
    try:
        return _framework_of(value).describe(value)
    except Unsupported:
        return "", None


def why_symbolic(value: object) -> str | None:
    """What to do instead, if the value only stands for data in code that is being traced.

    "" if it has data, and None if its library does not tell.
    """
    with suppress(Unsupported):
        if explain := getattr(_framework_of(value), "why_symbolic", None):
            return str(explain(value))
    return None


def is_on_device(value: object) -> bool:
    """Whether reading the value takes a large transfer. Never raises."""
    with suppress(Unsupported, RuntimeError, TypeError, ValueError):
        return _framework_of(value).is_on_device(value)
    return False


def device_stats(value: object) -> Stats | None:
    """Statistics from the value's device, or None if they are better taken from `to_array`."""
    # Also if the device has no memory to spare, or no kernel for the dtype.
    with suppress(Unsupported, RuntimeError, TypeError, ValueError):
        framework = _framework_of(value)
        if framework.is_on_device(value):
            return framework.summarize(value)
    return None


def summarize(value: object) -> Stats:
    """Statistics by the cheaper route. Raises `Unsupported`."""
    return device_stats(value) or stats.summarize(to_array(value)[1])


def to_array(value: object) -> tuple[str, Array]:
    """Dtype name and a normalized host array, perhaps a view. Raises `Unsupported`."""
    if type(value) is np.ndarray:
        return arrays.normalize(value)
    try:
        if isinstance(value, _SEQUENCES):
            return _from_items(_on_host(value))
        return _framework_of(value).to_array(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Unsupported(str(error).partition("\n")[0]) from None


def restore(original: object, edited: Array) -> Any:
    """`edited` as the type of `original`, on its device. Raises if that cannot hold it."""
    if isinstance(original, _SEQUENCES):
        return _restore_items(original, edited)
    return _framework_of(original).restore(original, edited)


def _framework_of(value: object) -> Framework:
    for library, tensor_class, module in _TENSOR_CLASSES:
        if isinstance(value, getattr(sys.modules.get(library), tensor_class, ())):
            framework = _load(module)
            if isinstance(framework, str):
                raise Unsupported(f"this version of {library} cannot be read: {framework}")
            return framework
    return numpy_values


@cache
def _load(module: str) -> Framework | str:
    """The implementation, or why it does not load."""
    try:
        return import_module(module)
    except (AttributeError, ImportError) as error:
        return str(error)


def _on_host(item: Any) -> Any:
    """Left to itself, NumPy would read the tensors in a list with none of their checks."""
    if not isinstance(item, _SEQUENCES):
        framework = _framework_of(item)
        return item if framework is numpy_values else framework.to_array(item)[1]
    if _SCALARS.issuperset(map(type, item)):
        return item
    return [_on_host(part) for part in item]


def _from_items(items: Sequence[object]) -> tuple[str, Array]:
    dtype, array = arrays.normalize(items)
    if dtype != "string" and not _holds_exactly(array, items):
        raise Unsupported(f"its items would share the dtype {dtype}, which rounds some: tap each")
    return dtype, array


def _holds_exactly(array: Array, item: object) -> bool:
    if not isinstance(item, _SEQUENCES):
        given = np.asarray(item)
        if given.dtype == array.dtype:
            return True
        with np.errstate(all="ignore"):
            back = (array if given.dtype.kind == "c" else array.real).astype(given.dtype)
        return bool(((back == given) | (given != given)).all())
    kinds = set(map(type, item))
    if not _SCALARS.issuperset(kinds):
        return all(_holds_exactly(array[at, ...], part) for at, part in enumerate(item))
    if int not in kinds or array.dtype.kind in "iu":
        return True
    return all(x == y for x, y in zip(item, array.tolist(), strict=True) if type(x) is int)


def _restore_items(original: Sequence[object], edited: Array) -> object:
    parts = list(original)
    if edited.shape[:1] != (len(parts),):
        raise InvalidArgument(_CHANGED)
    if edited.dtype != object and _SCALARS.issuperset(map(type, parts)):
        items = list(map(numpy_values.restore_scalar, parts, edited.tolist()))
    else:
        items = [restore(part, _narrowed(part, edited[at, ...])) for at, part in enumerate(parts)]
    if isinstance(original, deque):
        return deque(items, original.maxlen)
    if isinstance(original, tuple):
        with suppress(TypeError):  # a subclass may take other arguments
            return getattr(original, "_make", type(original))(items)
        return tuple(items)
    return items


def _narrowed(item: object, edited: Array) -> Array:
    """The listener has checked the edit only against the dtype that all the items share."""
    dtype, shape = describe(item)
    if shape is None or type(item) in _SCALARS or edited.dtype == object:
        return edited
    if shape != edited.shape:
        raise InvalidArgument(_CHANGED)
    is_real = edited.dtype.kind == "c" and "complex" not in dtype and not edited.imag.any()
    return edits.convert(edited.real if is_real else edited, dtype)
