import dataclasses
from collections import defaultdict

import numpy as np
import pytest

from dbgstream._core.events import Name, TensorEvent
from dbgstream._core.selection import Selection
from dbgstream._core.stats import summarize
from dbgstream._query import health
from dbgstream._query import history as pooled
from dbgstream._store import Recording
from tests.store.builders import record, tensor

BAD = {("b", 517): np.nan, ("b", 516): np.inf, ("c", 30): -np.inf, ("a", 999): np.nan}


def history(recording, name, buckets=1000, **where):
    got = pooled.history(recording, Selection(name=name, **where), buckets)
    return vars(got) | {"first_bad": got.first_bad}


def health_map(recording, pattern="*", buckets=200, keep=bool, **where):
    return health.health_map(recording, Selection(pattern, **where), buckets, keep)


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    rng = np.random.default_rng(0)
    sent = [
        tensor(name, [BAD.get((name, step), 1e9), *rng.normal(1e9, 1 + step, 1 + rank)], **labels)
        for step in range(10, 1000)
        for name in ("c", "a", "b")
        for rank in (0, 1)
        if (labels := {"step": step, "rank": rank}) and not (name == "a" and 100 <= step < 400)
    ]
    directories = [tmp_path_factory.mktemp("listener") for _ in range(2)]
    declared = [Name(name, run="run") for name in ("a", "unopened")]
    other = [tensor("a", [np.nan], run="other", step=5000)]
    record(directories[0], declared, sent[::2], other, max_bytes=1 << 20)
    record(directories[1], sent[1::2])
    return Recording(*directories), sent


@pytest.mark.parametrize("steps", [None, range(500, 520), range(-5, 10**30, 4)])
@pytest.mark.parametrize("buckets", [1, 7, 1000])
def test_history_is_the_statistics_of_each_buckets_elements(training, steps, buckets):
    recording, sent = training
    got = history(recording, "b", run="run", steps=steps, buckets=buckets)
    chosen = [e for e in sent if e.name == "b" and (steps is None or e.step in steps)]
    assert got["events"].sum() == len(chosen) and len(got["events"]) <= buckets
    assert buckets < 1000 or (got["first_step"] == got["last_step"]).all()
    for row in range(0, len(got["events"]), 1 + buckets // 20):
        inside = [e for e in chosen if got["first_step"][row] <= e.step <= got["last_step"][row]]
        expected = dataclasses.asdict(summarize(np.concatenate([e.value for e in inside])))
        assert {key: got[key][row] for key in expected} == pytest.approx(expected, rel=1e-7)
    assert got["first_bad"][got["nan"] > 0].tolist() == [517] * (steps is None or 517 in steps)


def test_history_of_extreme_and_absent_values(tmp_path):
    events = [tensor("x", [1e308]), tensor("x", [-1e308]), tensor("x", [np.nan], step=1)]
    recording = record(tmp_path, [*events, TensorEvent("x", missing="opaque", step=2)])
    got = history(recording, "x")
    np.testing.assert_array_equal(got["std"], [1e308, np.nan, np.nan])
    np.testing.assert_array_equal(got["absmax"], [1e308, np.nan, np.nan])
    np.testing.assert_array_equal(health_map(recording).absmax, [[1e308, np.nan, np.nan]])
    assert history(recording, "y").keys() == got.keys() and not history(recording, "y")["nan"].size


@pytest.mark.parametrize("buckets", [1, 7, 2000])
def test_the_map_hides_no_nan(training, buckets):
    recording, sent = training
    got = health_map(recording, run="run", buckets=buckets)
    assert got.names == ["c", "a", "b"] and got.events.shape[1] <= buckets
    cells = defaultdict(list)
    for event in sent:
        cells[got.names.index(event.name), (event.step - got.first_step) // got.width].append(event)
    for cell in np.ndindex(got.events.shape):
        values = np.concatenate([[], *(event.value for event in cells[cell])])
        assert got.events[cell] == len(cells[cell])
        assert (got.nan[cell], got.inf[cell]) == (np.isnan(values).sum(), np.isinf(values).sum())
        finite = values[np.isfinite(values)]
        np.testing.assert_equal(got.absmax[cell], finite.max() if finite.size else np.nan)
    bad = got.first_bad[(got.nan + got.inf) > 0].tolist()
    assert bad == ([30, 999, 516, 517] if got.width == 1 else [30, 999, 517])


def test_the_map_of_chosen_rows_and_steps(training):
    recording, _ = training
    got = health_map(recording, run="run", rank=1, steps=range(99, 101), keep="b".__ne__)
    assert (got.first_step, got.width, got.events.tolist()) == (99, 1, [[1, 1], [1, 0]])
    assert health_map(recording, "z*").names == health_map(recording, run="none").names == []
    assert health_map(recording, steps=range(9000, 9999)).events.size == 0


def test_many_rows_get_fewer_columns(training, monkeypatch):
    monkeypatch.setattr(health, "_MOST_CELLS", 40)
    got = health_map(training[0], run="run")
    assert got.nan.shape == (3, 10) and got.nan.sum() == 4
