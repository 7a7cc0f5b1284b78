"""An edited value, as the kind of thing that the job tapped."""

import sys
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from .dtypes import Array
from .edits import convert
from .errors import InvalidArgument
from .frameworks import SCALARS, SEQUENCES, describe, is_a, local_shard, to_torch

_CHANGED = "the tapped value changed its shape during the pause"


def restore(original: Any, edited: Array) -> Any:
    """`edited` as the type of `original`, on its device. Raises if that cannot hold it."""
    if isinstance(original, SEQUENCES):
        return _restore_items(original, edited)
    if edited.dtype == object:
        edited = _as_text(original, edited)
    if isinstance(original, np.ndarray):
        return _restore_array(original, edited)
    if isinstance(original, np.generic):
        return edited[()] if edited.dtype == object else edited.astype(original.dtype)[()]
    if isinstance(original, bool | int | float | complex | str | bytes):
        return _restore_scalar(original, edited.tolist())
    if is_a(original, "torch", "Tensor"):
        # Autograd sees only the clone, so the edit's gradient goes to the original unchanged.
        result = original.clone()
        local_shard(result).detach().copy_(to_torch(edited))
        return result
    if is_a(original, "jax", "Array"):
        if original.weak_type:  # or it would start to promote what it is multiplied with
            return original.at[...].set(edited)
        return sys.modules["jax"].device_put(edited.copy(), original.sharding)
    return edited.copy()


def _restore_array(original: Array, edited: Array) -> Array:
    # A kind has no width, so longer text fits.
    values = edited.astype(original.dtype.kind if original.dtype.kind in "SU" else original.dtype)
    if type(original) is np.ndarray or original is np.ma.masked:
        return values
    result = original.astype(values.dtype)  # with whatever its class adds, such as a mask
    np.asarray(result)[...] = values
    return result


def _restore_scalar(original: Any, edited: Any) -> Any:
    """An integer among floats has travelled as a float. It stays one only if it must."""
    if type(original) in (bool, int, float) and type(edited) is not type(original):
        with suppress(OverflowError, ValueError):
            if (narrowed := type(original)(edited.real)) == edited:
                return narrowed
    return edited


def _restore_items(original: Any, edited: Array) -> Any:
    parts = list(original)
    if edited.shape[:1] != (len(parts),):
        raise InvalidArgument(_CHANGED)
    if edited.dtype != object and SCALARS.issuperset(map(type, parts)):
        items = list(map(_restore_scalar, parts, edited.tolist()))
    else:
        items = [restore(part, _narrowed(part, edited[at, ...])) for at, part in enumerate(parts)]
    if isinstance(original, deque):
        return deque(items, original.maxlen)
    if isinstance(original, tuple):
        with suppress(TypeError):  # a subclass may take other arguments
            return getattr(original, "_make", type(original))(items)
        return tuple(items)
    return items


def _narrowed(item: Any, edited: Array) -> Array:
    """The listener has checked the edit only against the dtype that all the items share."""
    dtype, shape = describe(item)
    if shape is None or type(item) in SCALARS or edited.dtype == object:
        return edited
    if shape != edited.shape:
        raise InvalidArgument(_CHANGED)
    is_real = edited.dtype.kind == "c" and "complex" not in dtype and not edited.imag.any()
    return convert(edited.real if is_real else edited, dtype)


def _as_text(original: Any, edited: Array) -> Array:
    """Strings travel as bytes. Those that were `str` become that again."""
    pairs = zip(np.asarray(original, object).ravel(), edited.ravel(), strict=True)
    items = [new.decode(errors="replace") if isinstance(old, str) else new for old, new in pairs]
    return np.array(items, object).reshape(edited.shape)
