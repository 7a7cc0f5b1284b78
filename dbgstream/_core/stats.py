"""Summary statistics, taken block by block and then pooled.

On the host, a block stays in the processor's cache and its values choose the cheapest exact
route. On a device, no value may be looked at before the end, so every block takes the same one.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .dtypes import Array
from .pooling import Moments, pool

_BLOCK = 1 << 16
# Below this size float64 costs no more than the calls do.
_FLOAT32_FROM = 1 << 13
_ONES = np.ones(_BLOCK, np.float32)
# Elements. Reducing a block takes room for about four copies of it in float64.
DEVICE_BLOCK = 1 << 21
# Up to this many bytes, one copy to the host is cheaper than the kernels.
SMALL_READ = 1 << 16


@dataclass(frozen=True, slots=True)
class Stats:
    """Counts of all elements, and moments of the finite ones (NaN when there are none).

    Complex tensors are summarized by magnitude, strings by `count` alone.
    """

    count: int
    nan: int
    neg_inf: int
    pos_inf: int
    zeros: int
    min: float
    max: float
    mean: float
    std: float
    absmax: float

    @property
    def nonfinite(self) -> int:
        return self.nan + self.neg_inf + self.pos_inf


def summarize(array: Array) -> Stats:
    """Statistics of a normalized array. Extra memory is one block, whatever its layout."""
    total = _Total()
    if array.dtype != object and array.size:
        with np.errstate(all="ignore"):
            for block in _blocks(array):
                total.add(block)
    return total.stats(array.size)


def reduce_on_device(xp: Any, block: Any) -> Any:
    """A row of numbers for `pool_rows`, computed without a read.

    `xp` is a namespace like NumPy's, and `block` its array of float64 or complex128, not empty.
    """
    if block.dtype == xp.complex128:
        block = xp.where(xp.isnan(block), math.nan, xp.abs(block))
    is_finite = xp.isfinite(block)
    kinds = xp.isnan(block), block == -math.inf, block == math.inf, block == 0, is_finite
    counts = [xp.sum(kind, dtype=xp.float64) for kind in kinds]
    low = xp.min(xp.where(is_finite, block, math.inf))
    high = xp.max(xp.where(is_finite, block, -math.inf))
    # Keeps sums and squares in range. A power of two rounds nothing.
    absmax, one = xp.maximum(-low, high), xp.ones_like(low)
    scale = xp.where(absmax > 1e100, one * 2.0**-600, one)
    scale = xp.where(absmax < 1e-100, one * 2.0**600, scale)
    block = xp.where(is_finite, block * scale, 0.0)
    centre = xp.sum(block) / counts[-1]
    block = xp.where(is_finite, block - centre, 0.0)
    return xp.stack([*counts, low, high, scale, centre, xp.sum(block), xp.sum(block * block)])


def pool_rows(count: int, rows: Iterable[Sequence[float]]) -> Stats:
    """Statistics of a tensor of `count` elements, from `reduce_on_device` of all its blocks."""
    total = _Total()
    for nan, neg_inf, pos_inf, zeros, finite, low, high, scale, centre, offsets, squares in rows:
        total.nan += int(nan)
        total.neg_inf += int(neg_inf)
        total.pos_inf += int(pos_inf)
        total.zeros += int(zeros)
        if finite:
            offset = offsets / finite
            std = math.sqrt(max(squares / finite - offset * offset, 0.0))
            total.pool(int(finite), low, high, (centre + offset) / scale, std / scale)
    return total.stats(count)


def magnitudes(array: Array) -> Array:
    """Of complex numbers, as float64. NaN stays NaN, even beside an infinite part."""
    return np.where(np.isnan(array), np.nan, np.abs(array.astype(np.complex128)))


def _blocks(array: Array) -> Iterator[Array]:
    narrow = array.dtype == np.float32 or array.itemsize <= 2
    wide = np.float32 if narrow and array.size >= _FLOAT32_FROM else np.float64
    pieces: Iterator[Array]
    if array.size <= _BLOCK or array.flags.forc:
        flat = array.ravel("K")
        pieces = (flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK))
    else:
        pieces = np.nditer(array, ["external_loop", "buffered"], buffersize=_BLOCK)  # type: ignore[assignment]
    for piece in pieces:
        if array.dtype.kind == "c":
            yield magnitudes(piece)
        else:
            yield piece.astype(wide, copy=False)


class _Total:
    def __init__(self) -> None:
        self.nan = self.neg_inf = self.pos_inf = self.zeros = self.finite = 0
        self.low, self.high = math.inf, -math.inf
        self.mean = self.std = 0.0

    def add(self, block: Array) -> None:
        low, high = float(np.minimum.reduce(block)), float(np.maximum.reduce(block))
        if not (math.isfinite(low) and math.isfinite(high)):
            self.nan += int(np.count_nonzero(np.isnan(block)))
            self.neg_inf += int(np.count_nonzero(block == -np.inf))
            self.pos_inf += int(np.count_nonzero(block == np.inf))
            block = block[np.isfinite(block)]
            if block.size:
                self.add(block)
            return
        if low <= 0 <= high:
            self.zeros += int(np.count_nonzero(block == 0))
        mean, std = (low, 0.0) if low == high else _moments(block, low, high)
        self.pool(block.size, low, high, mean, std)

    def pool(self, count: int, low: float, high: float, mean: float, std: float) -> None:
        """Adds finite elements."""
        self.low, self.high = min(self.low, low), max(self.high, high)
        if self.finite:
            whole = pool(Moments(self.finite, self.mean, self.std), Moments(count, mean, std))
            mean, std = float(whole.mean), float(whole.std)
        self.finite, self.mean, self.std = self.finite + count, mean, std

    def stats(self, count: int) -> Stats:
        counts = count, self.nan, self.neg_inf, self.pos_inf, self.zeros
        if not self.finite:
            return Stats(*counts, *[math.nan] * 5)
        low, high = self.low, self.high
        if low == high:
            return Stats(*counts, low, high, low, 0.0, abs(low))
        mean = min(max(self.mean, low), high)
        return Stats(*counts, low, high, mean, self.std, max(abs(low), abs(high)))


def _moments(block: Array, low: float, high: float) -> tuple[float, float]:
    absmax = max(-low, high)
    if not 1e-12 < absmax < 1e15:  # squares would leave the range of float32
        exponent = math.frexp(absmax)[1] - 1
        scaled = np.ldexp(block.astype(np.float64), -exponent)
        mean, std = _moments(scaled, math.ldexp(low, -exponent), math.ldexp(high, -exponent))
        return mean * 2.0**exponent, std * 2.0**exponent
    # A narrow range far from zero is sure to need centring, and its middle usually does.
    centre = float(block.dtype.type((low + high) / 2)) if high - low < absmax / 2 else 0.0
    mean, square = _raw_moments(block - centre if centre else block)
    if mean * mean > square / 2:  # the difference below would cancel
        centre = float(block.dtype.type(centre + mean))
        mean, square = _raw_moments(block - centre)
    return centre + mean, math.sqrt(max(square - mean * mean, 0.0))


def _raw_moments(block: Array) -> tuple[float, float]:
    size = block.size
    if block.dtype == np.float32:
        return float(block.dot(_ONES[:size])) / size, float(block.dot(block)) / size
    # Not `dot`: BLAS would start threads for float64.
    return float(np.add.reduce(block)) / size, float(np.einsum("i,i", block, block)) / size
