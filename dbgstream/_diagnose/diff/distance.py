"""How far apart two tensors are, from their values or else from their statistics."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from ..._core import dtypes
from ..._core.dtypes import Array
from ..._core.events import TensorEvent
from ..._core.stats import Stats

_BLOCK = 1 << 16
# The share of a difference that one cause must explain to be named.
_MOSTLY = 0.6
# In a tensor that a few elements dominate, any error looks like a change of scale.
_SPREAD = 32
# Means and deviations are themselves rounded, even those of integers.
_SUMMARY_ERROR = 1e-5


@dataclass(frozen=True, slots=True)
class Distance:
    error: float
    basis: Literal["values", "stats"] = "values"
    detail: str = ""
    # A difference in kind, such as the shape, which no tolerance covers.
    mismatch: bool = False
    # `error` is the share of elements that differ.
    discrete: bool = False
    # B is A times one factor, which rounding hardly ever does.
    rescaled: bool = False
    # The root mean square of the larger side.
    size: float = 0.0
    max_abs: float | None = None


class _MaskLevels(NamedTuple):
    """See `_mask_level`."""

    a: float = -math.inf
    b: float = -math.inf


def is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def float_info(dtype: str) -> "np.finfo[np.floating]":
    info: np.finfo[np.floating] = ml_dtypes.finfo(dtypes.named(dtype).numpy)
    return info


def root_mean_square(stats: Stats | None) -> float:
    size = math.hypot(stats.mean, stats.std) if stats else 0.0
    return size if math.isfinite(size) else 0.0


def distance(a: TensorEvent, b: TensorEvent) -> Distance | None:
    """None if one of them has neither a value nor statistics."""
    if a.stats is None or b.stats is None:
        return None
    left, right = _exact_value(a), _exact_value(b)
    mismatch = _mismatch(a, b, a.stats, b.stats)
    if mismatch:
        has_values = left is not None and right is not None
        return Distance(1.0, "values" if has_values else "stats", mismatch, mismatch=True)
    masks = _MaskLevels(_mask_level(a.dtype), _mask_level(b.dtype))
    if left is None or right is None:
        return _from_stats(a.stats, b.stats, masks, is_float(a.dtype) or is_float(b.dtype))
    if not (is_float(a.dtype) or is_float(b.dtype)):
        return _discrete(left, right)
    with np.errstate(all="ignore"):
        return _continuous(left, right, masks, _stats_agree(a.stats, b.stats))


def _exact_value(event: TensorEvent) -> Array | None:
    """The statistics of one real number, such as a loss, are that number."""
    stats = event.stats
    if event.value is not None or stats is None or stats.count != math.prod(event.shape):
        return event.value
    if stats.count == 0:
        return np.zeros(event.shape)
    if stats.count > 1 or event.dtype == "string" or "complex" in event.dtype:
        return None
    if not is_float(event.dtype):
        return np.full(event.shape, int(stats.min)) if abs(stats.min) < 2**53 else None
    if stats.neg_inf or stats.pos_inf:
        return np.full(event.shape, math.inf if stats.pos_inf else -math.inf)
    return np.full(event.shape, stats.min)


def error_between(a: TensorEvent, b: TensorEvent) -> float:
    apart = distance(a, b)
    return math.inf if apart is None else apart.error


def _mismatch(a: TensorEvent, b: TensorEvent, left: Stats, right: Stats) -> str:
    if a.shape != b.shape:
        return f"the shape is {list(a.shape)} in A and {list(b.shape)} in B"
    if (a.dtype == "string") != (b.dtype == "string"):
        return f"the dtype is {a.dtype} in A and {b.dtype} in B"
    if left.nan != right.nan:
        return f"A has {left.nan:,} NaN and B has {right.nan:,}"
    if left.pos_inf != right.pos_inf:
        return f"A has {left.pos_inf:,} +inf and B has {right.pos_inf:,}"
    return ""


def _mask_level(dtype: str) -> float:
    """Attention masks use -inf or the dtype's lowest number: at or below this, all are alike."""
    if "float" not in dtype or float_info(dtype).bits < 16:
        return -math.inf
    return float(float_info(dtype).min) * 0.9


def _from_stats(a: Stats, b: Stats, masks: _MaskLevels, floats: bool) -> Distance:
    lowest_a, lowest_b = a.min <= masks.a, b.min <= masks.b
    if (lowest_a and (lowest_b or b.neg_inf)) or (lowest_b and a.neg_inf):
        # A mask of the lowest number swamps every statistic but this one.
        size = max(abs(a.max), abs(b.max))
        error = abs(a.max / size - b.max / size) if size > 0 else 0.0
        return Distance(error, "stats", f"the max is {a.max:.7g} in A and {b.max:.7g} in B")
    if a.neg_inf != b.neg_inf:
        detail = f"A has {a.neg_inf:,} -inf and B has {b.neg_inf:,}"
        return Distance(1.0, "stats", detail, mismatch=True)
    size = max(root_mean_square(a), root_mean_square(b))
    if not size:
        return Distance(0.0, "stats")
    apart = {
        stat: abs(getattr(a, stat) / size - getattr(b, stat) / size)
        for stat in ("mean", "std", "min", "max")
    }
    # Both are lower bounds of the root mean square of a - b.
    for extreme in ("min", "max"):
        apart[extreme] /= math.sqrt(a.count)
    error = max(math.hypot(apart["mean"], apart["std"]), apart["min"], apart["max"])
    if not floats and error < _SUMMARY_ERROR and (a.min, a.max, a.zeros) == (b.min, b.max, b.zeros):
        error = 0.0
    stat = max(apart, key=apart.__getitem__)
    detail = f"the {stat} is {getattr(a, stat):.7g} in A and {getattr(b, stat):.7g} in B"
    return Distance(error, "stats", detail, discrete=not floats, size=size)


def _blocks(a: Array, b: Array) -> Iterator[tuple[int, Array, Array]]:
    a, b = a.reshape(-1), b.reshape(-1)
    for start in range(0, a.size, _BLOCK):
        yield start, a[start : start + _BLOCK], b[start : start + _BLOCK]


def _element(a: Array, b: Array, position: int) -> str:
    index = tuple(map(int, np.unravel_index(position, a.shape)))
    left, right = (
        f"{item:.7g}" if isinstance(item, float | complex) else repr(item)[:40]
        for item in (a.item(index), b.item(index))
    )
    where = f"at {list(index)} " if index else ""
    return f"{where}A has {left} and B has {right}"


def _discrete(a: Array, b: Array) -> Distance:
    unequal, first = 0, 0
    for start, left, right in _blocks(a, b):
        where = np.flatnonzero(left != right)
        if where.size and not unequal:
            first = start + int(where[0])
        unequal += where.size
    if not unequal:
        return Distance(0.0)
    detail = f"{unequal:,} of {a.size:,} elements differ; {_element(a, b, first)}"
    return Distance(unequal / a.size, detail=detail, discrete=True)


class _Sums:
    """Sums over a, b and d = b - a, in units of 2**exponent so that no square overflows.

    The names spell the terms: `ad` is the sum of a * d, and `aaaa` that of a**4.
    """

    def __init__(self) -> None:
        self.exponent = -1100  # below that of any float64
        self.count = self.unequal = self.worst_at = 0
        self.d = self.aa = self.bb = self.dd = self.ad = self.aaaa = self.worst = 0.0

    def add(self, a: Array, b: Array, start: int) -> None:
        largest = float(max(a.max(), -a.min(), b.max(), -b.min()))
        exponent = math.frexp(largest)[1]
        if largest and exponent > self.exponent:
            shrink = math.ldexp(1.0, self.exponent - exponent)
            for name, power in _POWERS.items():
                setattr(self, name, getattr(self, name) * shrink**power)
            self.exponent = exponent
        self.count += a.size
        self.unequal += int(np.count_nonzero(a != b))
        a, b = np.ldexp(a, -self.exponent), np.ldexp(b, -self.exponent)
        d, squares = b - a, a * a
        self.d += float(d.sum())
        self.aa += float(squares.sum())
        self.bb += _dot(b, b)
        self.dd += _dot(d, d)
        self.ad += _dot(a, d)
        self.aaaa += _dot(squares, squares)
        at = int(np.abs(d).argmax())
        if abs(d[at]) > self.worst:
            self.worst, self.worst_at = float(abs(d[at])), start + at

    def unscaled(self, number: float) -> float:
        return float(np.ldexp(number, self.exponent))


# The power of the unit that each field of `_Sums` is in.
_POWERS = {"d": 1, "worst": 1, "aa": 2, "bb": 2, "dd": 2, "ad": 2, "aaaa": 4}


def _dot(a: Array, b: Array) -> float:
    # Not `dot`: BLAS would start threads for float64.
    return float(np.einsum("i,i", a, b))


def _continuous(a: Array, b: Array, masks: _MaskLevels, stats_agree: bool) -> Distance:
    if a.dtype == b.dtype and all(x.tobytes() == y.tobytes() for _, x, y in _blocks(a, b)):
        return Distance(0.0, max_abs=0.0)
    parts, wide = (2, np.complex128) if "c" in (a.dtype.kind, b.dtype.kind) else (1, np.float64)
    sums = _Sums()
    for start, left, right in _blocks(a, b):
        x, y = left.astype(wide).view(np.float64), right.astype(wide).view(np.float64)
        masked = (x <= masks.a) & (y <= masks.b)
        special = ~(np.isfinite(x) & np.isfinite(y) | masked)
        if special.any():
            wrong = special & (x != y) & ~(np.isnan(x) & np.isnan(y))
            if wrong.any():
                where = _element(a, b, start + int(wrong.argmax()) // parts)
                return Distance(1.0, detail=f"non-finite values differ; {where}", mismatch=True)
        x[masked | special] = y[masked | special] = 0
        sums.add(x, y, start * parts)
    if not sums.unequal:
        return Distance(0.0, max_abs=0.0)
    larger = max(sums.aa, sums.bb)
    # A difference too small to square is still a difference.
    error = max(math.sqrt(sums.dd / larger), math.ulp(0.0))
    spread = sums.aa**2 > _SPREAD * sums.aaaa
    rescaled = spread and sums.ad**2 > _MOSTLY * sums.aa * sums.dd
    cause = _rearranged(a, b, error) if stats_agree else ""
    cause = cause or _cause(sums, rescaled, spread)
    detail = "; ".join(filter(None, [cause, _element(a, b, sums.worst_at // parts)]))
    return Distance(
        error,
        detail=detail,
        rescaled=rescaled,
        size=sums.unscaled(math.sqrt(larger / sums.count)),
        max_abs=sums.unscaled(sums.worst),
    )


def _stats_agree(a: Stats, b: Stats) -> bool:
    """Whether the statistics agree as closely as a change of precision leaves them."""
    slack = 0.005 * max(a.absmax, b.absmax)
    return all(abs(getattr(a, s) - getattr(b, s)) <= slack for s in ("min", "max", "mean", "std"))


def _rearranged(a: Array, b: Array, error: float) -> str:
    if error > 0.5 and a.ndim > 1 and a.shape[-1] == a.shape[-2]:
        turned = _continuous(np.swapaxes(a, -1, -2), b, _MaskLevels(), False)
        if turned.error < 0.01:
            return "B is A transposed"
    return "the statistics agree, as if the elements were in another order" if error > 0.5 else ""


def _cause(sums: _Sums, rescaled: bool, spread: bool) -> str:
    if not sums.aa or not sums.bb:
        return f"{'B' if sums.aa else 'A'} is all zeros"
    if sums.unequal * 10 <= sums.count:
        return f"{sums.unequal:,} of {sums.count:,} elements differ"
    if spread and abs(sums.aa + sums.ad) < 0.3 * math.sqrt(sums.aa * sums.bb):
        return "the values are unrelated"
    if rescaled:
        return f"B is about A times {1 + sums.ad / sums.aa:.7g}"
    if spread and sums.d**2 > _MOSTLY * sums.count * sums.dd:
        return f"B is about A plus {sums.unscaled(sums.d / sums.count):.3g}"
    return ""
