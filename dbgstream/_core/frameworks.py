"""What a tap needs from the values it is given, whichever library they come from."""

from typing import Any

import numpy as np

from . import arrays, dtypes
from .arrays import Shape
from .dtypes import Array
from .errors import Unsupported


def describe(value: Any) -> tuple[str, Shape | None]:
    """Dtype name and shape, or "" and None. Never raises, copies or waits for a device."""
    if isinstance(value, bool | int | float | complex | str | bytes):
        value = np.asarray(value)
    if not isinstance(value, np.ndarray | np.generic):
        return "", None
    try:
        return dtypes.name_of(value.dtype), value.shape
    except Unsupported:
        return str(value.dtype), value.shape


def to_array(value: Any) -> tuple[str, Array]:
    """Dtype name and a normalized host array, perhaps a view. Raises `Unsupported`."""
    return arrays.normalize(value)


def restore(original: Any, edited: Array) -> Any:
    """An edited value as the type of `original`, on its device."""
    if isinstance(original, np.ndarray):
        return edited.astype(object if edited.dtype == object else original.dtype)
    if isinstance(original, np.generic):
        return edited[()]
    if isinstance(original, str):
        return edited.item().decode(errors="replace")
    if isinstance(original, bool | int | float | complex | bytes | list):
        return edited.tolist()
    return edited.copy()
