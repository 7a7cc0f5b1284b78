"""One measure of every layer, over the steps in which the layers were sampled.

Samples are few and far apart, so a column is a sample, or a few, and not a fixed stretch of steps.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .._core import vitals
from .._core.dtypes import Array
from .._core.finding import Finding
from .._core.selection import Selection
from .._diagnose.record import INPUT
from .._store import Recording
from .buckets import NEVER
from .curves import series_names
from .health import HealthMap
from .story import findings

# Thinning leaves two points of each stretch, and a stretch must not be wider than a column.
_POINTS_A_COLUMN = 4
_MOST_COLUMNS = 50


@dataclass(frozen=True)
class LayerMap(HealthMap):
    """Column `j` covers the samples from `first_steps[j]` to `last_steps[j]`.

    `nan` and `inf` count samples, and also faults, at the layer that they are blamed on.
    """

    first_steps: Array
    last_steps: Array
    blamed: tuple[str, ...]  # the earliest fault's first


def measures(recording: Recording, selection: Selection) -> list[str]:
    """Those that were sampled, the most telling first."""
    split = map(vitals.split_series, series_names(recording, selection))
    layers = Counter(measure for layer, measure in split if layer is not None)
    # Compiled code hides the outputs of all but the outermost layer.
    is_hidden = layers[vitals.ABSMAX] < layers[vitals.GRADIENT_NORM]
    first = vitals.GRADIENT_NORM if is_hidden else vitals.ABSMAX
    return [each for each in dict.fromkeys((first, *vitals.MEASURES)) if layers[each]]


def layer_map(
    recording: Recording,
    selection: Selection,
    measure: str,
    columns: int,
    keep: Callable[[str], bool] = lambda name: True,
) -> LayerMap:
    columns = min(columns, _MOST_COLUMNS)
    pattern = vitals.layer_series("*", measure)
    wanted = replace(selection, pattern=pattern, limit=_POINTS_A_COLUMN * columns)
    sampled = [
        (series.name.rpartition("/")[0], series.steps, series.values)
        for series in recording.select_vitals(wanted)
    ]
    blamed = [_as_samples(finding, selection.steps) for finding in _faults(recording, selection)]
    parts = [part for part in (*sampled, *blamed) if len(part[1]) and keep(part[0])]
    names = _in_order(recording, selection, [name for name, _, _ in parts])
    row_of = {name: row for row, name in enumerate(names)}
    rows = np.repeat([row_of[name] for name, _, _ in parts], [len(at) for _, at, _ in parts])
    steps = np.concatenate([np.zeros(0, np.int64), *(at for _, at, _ in parts)])
    values = np.concatenate([np.zeros(0), *(part[2] for part in parts)])

    first_steps, last_steps = _columns(np.unique(steps), columns)
    shape = len(names), len(first_steps)
    size = shape[0] * shape[1]
    cells = rows.astype(np.int64) * shape[1] + np.searchsorted(last_steps, steps)
    is_nan, is_inf = np.isnan(values), np.isinf(values)
    absmax, first_nan, first_inf = np.full(size, np.nan), np.full(size, NEVER), np.full(size, NEVER)
    np.fmax.at(absmax, cells, np.where(is_inf, np.nan, np.abs(values)))
    np.minimum.at(first_nan, cells[is_nan], steps[is_nan])
    np.minimum.at(first_inf, cells[is_inf], steps[is_inf])
    counts = [np.bincount(some, minlength=size) for some in (cells, cells[is_nan], cells[is_inf])]
    first_bad = np.where(counts[1], first_nan, first_inf)
    events, nan, inf, largest, first = (
        each.reshape(shape) for each in (*counts, absmax, first_bad)
    )
    start = int(first_steps[0]) if len(first_steps) else 0
    culprits = tuple(name for name, at, _ in blamed if len(at))
    spans = first_steps, last_steps
    return LayerMap(names, start, 1, events, nan, inf, largest, first, *spans, culprits)


def _faults(recording: Recording, selection: Selection) -> list[Finding]:
    runs = recording.runs()
    chosen = [info for info in runs if selection.run in (None, info.run, info.full_name)]
    found = (finding for info in chosen for finding in findings(recording, info.full_name))
    return [finding for finding in found if selection.rank in (None, finding.rank)]


def _as_samples(finding: Finding, within: range) -> tuple[str, Array, Array]:
    """A fault seldom falls on a sampled step, and the map must not look healthy for that."""
    steps = np.array([at for at in (finding.step, *finding.repeats) if at in within], np.int64)
    stats = finding.tensor.stats if finding.tensor else None
    is_infinite = not stats.nan if stats and stats.nonfinite else finding.cause == "overflow"
    return finding.module, steps, np.full(len(steps), np.inf if is_infinite else np.nan)


def _in_order(recording: Recording, selection: Selection, layers: list[str]) -> list[str]:
    """Outputs are sampled as they are computed, and weights as they were declared."""
    split = map(vitals.split_series, series_names(recording, selection))
    computed = [INPUT, *(layer for layer, measure in split if measure == vitals.ABSMAX)]
    place = {layer: at for at, layer in enumerate(computed)}
    return sorted(dict.fromkeys(layers), key=lambda layer: place.get(layer, len(computed)))


def _columns(steps: Array, most: int) -> tuple[Array, Array]:
    """The first and the last step of each."""
    if len(steps) <= most:
        return steps, steps
    # Equal stretches, less the empty ones: by count, a column could fall between two samples.
    stretch = (steps - steps[0]) // (int(steps[-1] - steps[0]) // most + 1)
    starts = np.flatnonzero(np.diff(stretch, prepend=-1))
    return steps[starts], steps[np.append(starts[1:], len(steps)) - 1]
