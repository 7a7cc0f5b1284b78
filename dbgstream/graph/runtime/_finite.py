"""Finds NaN and infinities in what a register holds."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._core.dtypes import Array
from ..._diagnose.graph_runs import Badness
from ..model._values import ARRAYS
from ._steps import unwrapped

FINITE = Badness()


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or (dtype.kind == "V" and "float" in dtype.name)


def floats_in(value: object) -> Iterator[Array]:
    """The tensor, or those of a sequence or map, if they can hold NaN."""
    value = unwrapped(value)
    if isinstance(value, (*ARRAYS, float)):
        array = np.asarray(value)
        if is_inexact(array.dtype):
            yield array
    elif isinstance(value, dict):
        yield from floats_in(np.array(list(value.values())))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from floats_in(item)


def badness(value: object) -> Badness:
    nan = pos_inf = neg_inf = False
    for array in floats_in(value):
        if np.isfinite(array).all():
            continue
        for part in (array.real, array.imag) if array.dtype.kind == "c" else (array,):
            infinite, negative = np.isinf(part), np.signbit(part)
            nan |= bool(np.isnan(part).any())
            pos_inf |= bool((infinite & ~negative).any())
            neg_inf |= bool((infinite & negative).any())
    return Badness(nan, pos_inf, neg_inf)
