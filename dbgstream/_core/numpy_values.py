"""The `Framework` of NumPy, of Python's numbers and text, and of whatever has `__array__`."""

from contextlib import suppress

import numpy as np

from . import arrays, dtypes, stats
from .arrays import Shape
from .dtypes import Array
from .errors import Unsupported
from .stats import Stats

SCALARS = bool, int, float, complex, str, bytes


def describe(value: object) -> tuple[str, Shape | None]:
    if isinstance(value, SCALARS):
        value = np.asarray(value)
    if not isinstance(value, np.ndarray | np.generic):
        return "", None
    try:
        return dtypes.name_of(value.dtype), value.shape
    except Unsupported:
        return str(value.dtype), value.shape


def is_on_device(value: object) -> bool:
    return False


def summarize(value: object) -> Stats:
    return stats.summarize(to_array(value)[1])


def to_array(value: object) -> tuple[str, Array]:
    return arrays.normalize(value)


def restore(original: object, edited: Array) -> object:
    if edited.dtype == object:
        edited = _as_text(original, edited)
    if isinstance(original, np.ndarray):
        return _restore_array(original, edited)
    if isinstance(original, np.generic):
        return edited[()] if edited.dtype == object else edited.astype(original.dtype)[()]
    if isinstance(original, SCALARS):
        return restore_scalar(original, edited.tolist())
    return edited.copy()


def restore_scalar(original: object, edited: complex) -> object:
    """An integer among floats has travelled as a float. It stays one only if it must."""
    if type(original) in (bool, int, float) and type(edited) is not type(original):
        with suppress(OverflowError, ValueError):
            narrowed = type(original)(edited.real)  # type: ignore[call-arg]
            if narrowed == edited:
                return narrowed
    return edited


def _restore_array(original: Array, edited: Array) -> Array:
    # A kind has no width, so longer text fits.
    values = edited.astype(original.dtype.kind if original.dtype.kind in "SU" else original.dtype)
    if type(original) is np.ndarray or original is np.ma.masked:
        return values
    result = original.astype(values.dtype)  # with whatever its class adds, such as a mask
    np.asarray(result)[...] = values
    return result


def _as_text(original: object, edited: Array) -> Array:
    """Strings travel as bytes. Those that were `str` become that again."""
    pairs = zip(np.asarray(original, object).ravel(), edited.ravel(), strict=True)
    items = [new.decode(errors="replace") if isinstance(old, str) else new for old, new in pairs]
    return np.array(items, object).reshape(edited.shape)
