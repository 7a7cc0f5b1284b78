"""Looking into one value: slices as people type them, histograms, and non-finite elements."""

import ast
import itertools
from collections.abc import Iterator
from types import EllipsisType
from typing import Any

import numpy as np

from .._core import arrays, edits
from .._core.dtypes import Array
from .._core.errors import InvalidArgument, OutOfRange
from .._core.stats import Stats, magnitudes

Index = tuple[int | slice | EllipsisType, ...]

_WORDS = {"nan": np.nan, "inf": np.inf, "infinity": np.inf, "true": True, "false": False}


def parse_index(text: str) -> Index:
    """NumPy's basic indexing, such as `[0, 2:5, ..., ::-1]`. The brackets are optional."""
    inner = _plain(text)
    if inner.startswith("[") and inner.endswith("]"):
        inner = inner[1:-1].strip()
    try:
        return tuple(map(_parse_axis, inner.removesuffix(",").split(","))) if inner else ()
    except (ValueError, TypeError):
        raise InvalidArgument(
            f"cannot read the slice {text!r}: write it like [0, 2:5] or [..., -1]"
        ) from None


def _plain(text: str) -> str:
    return text.strip().replace("\N{MINUS SIGN}", "-").replace("\N{HORIZONTAL ELLIPSIS}", "...")


def _parse_axis(text: str) -> int | slice | EllipsisType:
    if text.strip() == "...":
        return ...
    if ":" not in text:
        return int(text)
    return slice(*(int(part) if part.strip() else None for part in text.split(":")))


def take(array: Array, index: Index) -> Array:
    """A view of `array[index]`; one element comes as an array of rank 0."""
    try:
        return array[index if ... in index else (*index, ...)]
    except (IndexError, OverflowError, ValueError) as error:
        raise OutOfRange(f"cannot slice a tensor of shape {list(array.shape)}: {error}") from None


def parse_constant(text: str, dtype: str) -> Array:
    """A number or nested list of numbers, as `dtype`. For a string tensor, `text` itself."""
    if dtype == "string":
        return arrays.normalize(text)[1]
    try:
        # Parsed, never evaluated.
        numbers = _literal(ast.parse(_plain(text), mode="eval").body)
        np.shape(numbers)  # refuses a ragged list
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InvalidArgument(
            f"cannot read {text[:80]!r} as a number such as 0.5, -1e4 or nan, or a list like [1, 2]"
        ) from None
    return edits.from_python(numbers, dtype)


def _literal(node: ast.expr) -> complex | list[Any]:
    match node:
        case ast.List(items):
            return [_literal(item) for item in items]
        case ast.Name(word) if word.lower() in _WORDS:
            return _WORDS[word.lower()]
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, ast.Name(word)) if word.lower() in _WORDS:
            return -_WORDS[word.lower()] if isinstance(sign, ast.USub) else _WORDS[word.lower()]
    value = ast.literal_eval(node)
    if not isinstance(value, int | float | complex):
        raise ValueError
    return value


def _blocks(array: Array) -> Iterator[tuple[int, Array]]:
    """The pieces as float64. Complex ones by magnitude."""
    for start, block in arrays.pieces(array):
        with np.errstate(all="ignore"):
            if array.dtype.kind == "c":
                block = magnitudes(block)
            block = block.astype(np.float64)
        yield start, block


def histogram(array: Array, stats: Stats, bins: int) -> tuple[list[float], list[int]]:
    """Edges and counts of the finite elements. Both are empty if there are none."""
    low, high = stats.min, stats.max
    if np.isnan(low):
        return [], []
    # Weighted, because `high - low` can overflow.
    shares = np.linspace(0, 1, bins + 1)
    edges = np.unique(np.clip(low * (1 - shares) + high * shares, low, high))
    if low == high:
        return [low, high], [stats.count - stats.nonfinite]
    counts = sum(np.histogram(b[np.isfinite(b)], edges)[0] for _, b in _blocks(array))
    return edges.tolist(), np.asarray(counts).tolist()


def nonfinite_positions(array: Array, limit: int) -> list[tuple[int, ...]]:
    """Indices of the first `limit` NaNs and infinities, in C order."""
    offsets = (start + i for start, b in _blocks(array) for i in np.flatnonzero(~np.isfinite(b)))
    return [
        tuple(map(int, np.unravel_index(offset, array.shape)))
        for offset in itertools.islice(offsets, limit)
    ]


def nonfinite_box(array: Array) -> list[tuple[int, int]] | None:
    """Start and stop on each axis of the smallest slice that holds every NaN and infinity."""
    low, high = np.array(array.shape, np.int64), np.zeros(array.ndim, np.int64)
    found = False
    for start, block in _blocks(array):
        offsets = start + np.flatnonzero(~np.isfinite(block))
        found |= bool(offsets.size)
        if offsets.size and array.ndim:
            where = np.array(np.unravel_index(offsets, array.shape))
            low, high = np.minimum(low, where.min(1)), np.maximum(high, where.max(1) + 1)
    return list(zip(low.tolist(), high.tolist(), strict=True)) if found else None


def replace_nonfinite(array: Array, constant: Array) -> Array:
    """A copy with `constant`, of the same dtype, in place of every NaN and infinity."""
    edited = array.copy()
    for _, piece in arrays.pieces(edited):
        piece[~np.isfinite(piece)] = constant
    return edited
