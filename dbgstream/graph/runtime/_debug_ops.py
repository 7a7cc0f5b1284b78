"""TensorFlow's debug ops: what a watch sends in place of, or as, the tensor."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core import dtypes
from ..._core.dtypes import Array
from ..._core.errors import InvalidArgument, Unsupported
from ..._core.events import IDENTITY
from ..._core.stats import summarize
from ..model._values import family

_FLAGS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def _real(value: object) -> Array:
    if not hasattr(value, "dtype") or not is_real(dtypes.name_of(value.dtype)):
        raise Unsupported("it needs real numbers")
    return np.asarray(value)


def is_real(dtype: str) -> bool:
    return family(dtype) in ("float", "int", "bool")


def _nan_count(value: object) -> Array:
    return np.array([np.count_nonzero(np.isnan(_real(value)))], np.int64)


def _numeric_summary(
    value: object,
    lower_bound: float = -np.inf,
    upper_bound: float = np.inf,
    mute_if_healthy: bool = False,
) -> Array | None:
    array = _real(value)
    stats = summarize(array)
    wide = array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)
    # TensorFlow holds the bounds as float32, and compares in float64.
    lowest, highest = np.array([lower_bound, upper_bound], np.float32).astype(np.float64)
    low = wide <= lowest
    high = (wide >= highest) & ~low
    within = ~(low | high)
    signs = (within & (wide < 0), within & (wide == 0), within & (wide > 0))
    counts = [np.count_nonzero(kind) for kind in (low, *signs, high)]
    if mute_if_healthy and not (stats.nan or counts[0] or counts[-1]):
        return None
    extremes = (stats.min, stats.max) if stats.nonfinite < stats.count else (np.inf, -np.inf)
    moments = (stats.mean, stats.std * stats.std)
    layout = (dtypes.named(dtypes.name_of(array.dtype)).code, array.ndim, *array.shape)
    return np.array([1, stats.count, stats.nan, *counts, *extremes, *moments, *layout], np.float64)


def _flag(text: str) -> bool:
    return _FLAGS[text.lower()]


# What each op computes, and the parser of each of its attributes.
_OPS: dict[str, tuple[Callable[..., Array | None] | None, dict[str, Callable[[str], object]]]] = {
    IDENTITY: (None, {}),
    "DebugNanCount": (_nan_count, {}),
    "DebugNumericSummary": (
        _numeric_summary,
        {"lower_bound": float, "upper_bound": float, "mute_if_healthy": _flag},
    ),
}


@dataclass(frozen=True, slots=True)
class DebugOp:
    """`compute` is None where the tensor itself is sent, and gives None to send nothing."""

    name: str
    compute: Callable[..., Array | None] | None
    attrs: Mapping[str, object]
    gated: bool | None  # from `gated_grpc`, which overrides the watch

    def result(self, rank: int | None) -> tuple[str, tuple[int, ...] | None]:
        """The dtype and shape of what `compute` gives."""
        if self.compute is _nan_count:
            return "int64", (1,)
        return "float64", None if rank is None else (14 + rank,)


def parse_debug_op(text: str) -> DebugOp:
    """Reads `Op` or `Op(name=value;name=value)`."""
    match = re.fullmatch(r"\s*(\w+)\s*(?:\((.*)\))?\s*", text) if isinstance(text, str) else None
    if not match or match[1] not in _OPS:
        raise InvalidArgument(f"{text!r} is not a debug op; there are {', '.join(_OPS)}")
    compute, own = _OPS[match[1]]
    parsers = {**own, "gated_grpc": _flag}
    attrs: dict[str, Any] = {}
    for part in filter(str.strip, (match[2] or "").split(";")):
        name, _, value = (side.strip() for side in part.partition("="))
        if name not in parsers or name in attrs:
            problem = "is repeated" if name in attrs else f"is not one of {', '.join(parsers)}"
            raise InvalidArgument(f"in {text!r}, the attribute {name!r} {problem}")
        try:
            attrs[name] = parsers[name](value)
        except (KeyError, ValueError):
            hint = "; separate attributes with ';'" if "," in value else ""
            raise InvalidArgument(f"in {text!r}, {name} cannot be {value!r}{hint}") from None
    gated = attrs.pop("gated_grpc", None)
    return DebugOp(match[1], compute, attrs, gated)
