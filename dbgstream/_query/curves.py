"""Vitals, thinned to be drawn: those of the whole model, or those of one layer."""

from dataclasses import replace

import numpy as np

from .._core import vitals
from .._core.selection import Selection
from .._core.vitals import Vitals
from .._store import Recording, series_reader
from .._store.recording import parts_of, read_part
from .history import history

_MOST_CURVES = 32
_FIRST = (vitals.LOSS, vitals.GRADIENT_NORM, vitals.LEARNING_RATE)


def series_names(recording: Recording, selection: Selection) -> list[str]:
    """In the order in which the selected jobs first sent them."""
    parts = parts_of(recording, selection)
    found = (read_part(recording, part, series_reader.names, selection) for part in parts)
    return list(dict.fromkeys(name for names in found for name in names))


def curves(
    recording: Recording, selection: Selection, layer: str | None = None
) -> tuple[list[Vitals], int]:
    """The series, the loss first, and how many more there are. `selection.limit` thins each."""
    known = series_names(recording, selection)
    if layer is None:
        names = [name for name in known if vitals.split_series(name)[0] is None]
        names = sorted((name for name in names if name != vitals.SKIPPED_SPIKE), key=_place)
    else:
        names = [vitals.layer_series(layer, measure) for measure in vitals.MEASURES]
        names = [name for name in names if name in known]
    found = [
        series
        for name in names[:_MOST_CURVES]
        for series in recording.select_vitals(replace(selection, name=name))
    ]
    if layer is None and vitals.LOSS not in names:
        found[:0] = _watched_loss(recording, selection)
    return found, max(len(names) - _MOST_CURVES, 0)


def _place(name: str) -> int:
    head = name.partition("/")[0]
    return _FIRST.index(head) if head in _FIRST else len(_FIRST) + (head == vitals.STEP_SECONDS)


def _watched_loss(recording: Recording, selection: Selection) -> list[Vitals]:
    """A job without vitals may have a tensor called `loss`: its lowest and highest values."""
    wanted = replace(selection, name=vitals.LOSS, limit=None)
    pooled = history(recording, wanted, max((selection.limit or 1000) // 2, 1))
    if not pooled.events.size or (pooled.count != pooled.events).any():
        return []
    bad = np.where(pooled.nan, np.nan, np.where(pooled.pos_inf, np.inf, -np.inf))
    is_finite = pooled.nonfinite < pooled.count
    steps = np.stack([pooled.first_step, pooled.last_step, pooled.first_bad], 1)
    values = np.stack([pooled.min, pooled.max, bad], 1)
    kept = np.stack([is_finite, is_finite & (pooled.events > 1), pooled.nonfinite > 0], 1)
    order = np.argsort(steps[kept], kind="stable")
    skipped = np.repeat(pooled.events - 1, 3).reshape(kept.shape)
    steps, values, skipped = (column[kept][order] for column in (steps, values, skipped))
    run, rank, no_times = wanted.run or "", wanted.rank or 0, np.zeros(len(order))
    return [Vitals(vitals.LOSS, run, rank, steps, values, no_times, skipped)]
