"""Summary statistics, in blocks that stay in the processor's cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .dtypes import Array

_BLOCK = 1 << 16
# Below this size float64 costs no more than the calls do.
_FLOAT32_FROM = 1 << 13
_ONES = np.ones(_BLOCK, np.float32)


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
    if array.dtype == object or not array.size:
        return Stats(array.size, 0, 0, 0, 0, *[math.nan] * 5)
    total = _Total()
    with np.errstate(all="ignore"):
        for block in _blocks(array):
            total.add(block)
    counts = (array.size, total.nan, total.neg_inf, total.pos_inf, total.zeros)
    if not total.finite:
        return Stats(*counts, *[math.nan] * 5)
    low, high = total.low, total.high
    mean = min(max(total.mean, low), high)
    return Stats(*counts, low, high, mean, total.std, max(abs(low), abs(high)))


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
            yield np.where(np.isnan(piece), np.nan, np.abs(piece.astype(np.complex128)))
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
        self.low, self.high = min(self.low, low), max(self.high, high)
        mean, std = (low, 0.0) if low == high else _moments(block, low, high)
        # Pooled without squaring or subtracting anything that could overflow.
        new = block.size / (self.finite + block.size)
        old = 1 - new
        apart = math.sqrt(old * new) * 2 * (mean / 2 - self.mean / 2)
        self.std = math.hypot(math.sqrt(old) * self.std, math.sqrt(new) * std, apart)
        self.mean = old * self.mean + new * mean
        self.finite += block.size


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
