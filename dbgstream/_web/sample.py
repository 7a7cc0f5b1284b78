"""One row of a batch, as people would look at it: a picture if it is one, or else its values."""

import base64
import math
from typing import Any

import numpy as np

from .._core.dtypes import Array
from .._core.errors import OutOfRange
from .._core.stats import summarize
from .grid import edges, exact

_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 8
_LARGEST_SIDE = 256
_MOST_VALUES = 256
_NAN, _INFINITE = (217, 45, 18), (245, 176, 20)  # as everywhere on the page


def sample(batch: Array, row: int, axis: int) -> dict[str, Any]:
    axis = axis if batch.ndim > 1 else 0
    if axis >= batch.ndim or row >= batch.shape[axis]:
        raise OutOfRange(f"the shape {list(batch.shape)} has no row {row} on axis {axis}")
    value = batch[(slice(None),) * axis + (row, ...)]
    found = {"shape": value.shape, "dtype": value.dtype.name, "stats": summarize(value)}
    found |= {"image": None, "values": None}
    pixels = _as_pixels(value)
    return found | (_values(value) if pixels is None else {"image": _image(pixels)})


def _as_pixels(value: Array) -> Array | None:
    """As height, width and channels."""
    if value.dtype.kind in "Oc" or (value.ndim == 2 and value.dtype.kind == "i"):  # such as tokens
        return None
    if value.ndim == 2:
        value = value[..., None]
    elif value.ndim == 3 and value.shape[0] in _CHANNELS:
        value = np.moveaxis(value, 0, -1)
    if value.ndim != 3 or value.shape[2] not in _CHANNELS:
        return None
    return value if min(value.shape[:2]) >= _SMALLEST_SIDE else None


def _image(pixels: Array) -> dict[str, Any]:
    """A pixel that stands for several shows any NaN or infinity among them."""
    shrink = math.ceil(max(pixels.shape[:2]) / _LARGEST_SIDE)
    rows, columns = (edges(size, math.ceil(size / shrink))[:-1] for size in pixels.shape[:2])
    shown = pixels[rows][:, columns, :3].astype(np.float64)
    finite = shown[np.isfinite(shown)]
    # A few wild values would leave all the others black.
    low, high = np.percentile(finite, (1, 99), method="nearest") if finite.size else (0.0, 1.0)
    if low == high:
        low, high = min(finite.min(), 0.0), max(finite.max(), 0.0)
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((shown / 2 - low / 2) / (high / 2 - low / 2)).clip(0, 1)
    rgba = np.full((len(rows), len(columns), 4), 255, np.uint8)
    rgba[..., :3] = np.rint(shares * 255)
    for test, color in ((np.isinf, _INFINITE), (np.isnan, _NAN)):
        is_bad = np.logical_or.reduceat(test(pixels).any(2), rows, 0)
        rgba[np.logical_or.reduceat(is_bad, columns, 1), :3] = color
    data = base64.b64encode(rgba.tobytes()).decode()
    return {"height": len(rows), "width": len(columns), "rgba": data, "low": low, "high": high}


def _values(value: Array) -> dict[str, Any]:
    """A long row is cut to the part around its worst element."""
    flat, start = value.reshape(-1), 0
    if flat.size > _MOST_VALUES and flat.dtype.kind not in "Ob":
        worst = int(np.abs(flat.astype(np.complex128)).argmax())  # the first NaN, if there is one
        start = min(max(worst - _MOST_VALUES // 2, 0), flat.size - _MOST_VALUES)
    return {"start": start, "values": [exact(each) for each in flat[start : start + _MOST_VALUES]]}
