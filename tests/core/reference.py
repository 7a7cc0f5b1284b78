"""Statistics as NumPy computes them in float64, and values that are hard to get right."""

import math

import ml_dtypes
import numpy as np
import pytest

_NORMAL = np.random.default_rng(0).normal(size=3500)
_LARGEST = np.finfo("d").max
AWKWARD = {
    "far from zero": (1e6 + _NORMAL).astype("f"),
    "far from zero in float64": 1e8 + _NORMAL,
    "huge float32": (1e37 * _NORMAL).astype("f"),
    "huge float64": 1e307 * _NORMAL,
    "the largest of both signs": np.resize([_LARGEST, -_LARGEST, _LARGEST], 3500),
    "tiny float64": 1e-290 * _NORMAL,
    "subnormal float64": 1e-312 * _NORMAL,
    "subnormal float32": (1e-41 * _NORMAL).astype("f"),
    "subnormal bfloat16": (1e-39 * _NORMAL).astype(ml_dtypes.bfloat16),
    "blocks of different scales": _NORMAL * np.logspace(-280, 280, 3500),
    "constant": np.full(3500, 0.1),
    "whole blocks of NaN": np.concatenate([np.full(2500, np.nan), _NORMAL[:998], [np.inf, 0]]),
    "nothing finite": np.resize([np.nan, np.inf, -np.inf], 3500),
    "complex": np.array([3 + 4j, 0, complex(np.nan, np.inf), -np.inf, 3e38 + 3e38j], "F"),
    "scalar": np.array(-2.5, "f"),
    "empty": np.zeros((0, 3), "f"),
}


def check_stats(stats, array, tolerance=1e-5):
    with np.errstate(all="ignore"):
        if array.dtype.kind == "c":
            wide = np.where(np.isnan(array), np.nan, np.abs(array.astype("D")))
        else:
            wide = array.astype("d")
    finite = wide[np.isfinite(wide)]
    assert (stats.count, stats.nan) == (wide.size, np.isnan(wide).sum())
    assert stats.zeros == (wide == 0).sum()
    assert (stats.neg_inf, stats.pos_inf) == ((wide == -np.inf).sum(), (wide == np.inf).sum())
    if not finite.size:
        assert all(map(math.isnan, (stats.min, stats.max, stats.mean, stats.std, stats.absmax)))
        return
    extremes = finite.min(), finite.max(), abs(finite).max()
    if array.dtype.kind == "c":  # libraries round a magnitude differently
        extremes = pytest.approx(extremes, rel=1e-15, abs=0)
    assert (stats.min, stats.max, stats.absmax) == extremes
    scaled, scale = finite / stats.absmax, stats.absmax
    assert stats.std == pytest.approx(scaled.std() * scale, rel=tolerance, abs=0)
    assert stats.mean == pytest.approx(
        scaled.mean() * scale, rel=tolerance / 10, abs=tolerance * stats.std
    )
