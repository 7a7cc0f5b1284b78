import random
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest

from dbgstream._core.errors import InvalidArgument
from dbgstream._core.events import EVIDENCE, Name, Note
from dbgstream._core.limits import GIB, KIB, MIB
from dbgstream._store import Recorder, Recording, eviction
from tests.store.builders import disk_bytes, record, stats_only, tensor


def filled(size, number):
    return np.full(size // 4, number, np.float32)


def assert_losses_add_up(recording, sent):
    (run,) = recording.runs()
    events = list(recording.events())
    assert (run.events, run.events + run.evicted_events) == (len(events), sent)
    assert run.evicted_values == sum(event.missing == "evicted" for event in events)
    assert {event.missing for event in events} <= {None, "evicted", "stats only"}
    return events


def record_within(directory, cap, batches):
    with Recorder(directory, cap, durable=False) as recorder:
        for batch in batches:
            recorder.write(batch)
            assert disk_bytes(directory) <= cap
    return Recording(directory)


def test_oldest_values_go_first_and_their_statistics_stay(tmp_path):
    batches = ([tensor("x", filled(20 * KIB, step), step=step)] for step in range(200))
    events = assert_losses_add_up(record_within(tmp_path, MIB, batches), 200)
    kept = [event.step for event in events if event.value is not None]
    assert kept == list(range(kept[0], 200)) and 30 < len(kept) < 50
    assert all((event.value == event.step).all() for event in events[kept[0] :])
    assert [event.stats.mean for event in events] == list(range(200))


def test_a_cell_called_5000_times_a_step_under_10_mb(tmp_path):
    values = list(np.random.default_rng(0).standard_normal((5000, 64), np.float32))
    calls = [tensor("cell", value, iteration=call) for call, value in enumerate(values)]

    def batches():
        for step in range(45):
            for event in calls:
                event.step = step
                event.seq, event.wall_time = step * 5000 + event.iteration, random.random()
            yield calls

    recording = record_within(tmp_path, 10_000_000, batches())
    events = assert_losses_add_up(recording, 45 * 5000)
    assert len(list(tmp_path.iterdir())) < 40
    assert 100_000 < len(events) < 45 * 5000
    assert [event.seq for event in events] == list(range(45 * 5000 - len(events), 45 * 5000))
    assert [event.iteration for event in events[-5000:]] == list(range(5000))
    assert np.array_equal([event.value for event in events[-5000:]], values)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.complex64])
@pytest.mark.parametrize("size", [8, 20_000])
def test_nan_and_overflow_outlive_ordinary_values_but_a_mask_does_not(tmp_path, dtype, size):
    bad = {"nan": np.nan, "negative nan": -np.nan, "overflow": np.inf, "mask": -np.inf, "fine": -1}
    first = [tensor(name, np.array([1] * size + [x], dtype)) for name, x in bad.items()]
    ordinary = [[tensor("x", filled(100 * KIB, 1), step=1)]] * 30
    events = assert_losses_add_up(record_within(tmp_path, 2 * MIB, [first, *ordinary]), 35)
    kept = [event.name for event in events[:5] if event.value is not None]
    assert kept == ["nan", "negative nan", "overflow"] + ["mask"] * (dtype is np.complex64)
    assert [event.stats.nonfinite for event in events[:5]] == [1, 1, 1, 1, 0]


def test_the_first_nan_and_the_traps_evidence_outlive_a_diverged_job(tmp_path):
    def batches():
        yield [tensor("origin", [np.nan], step=7), stats_only("seen", [np.nan], step=7)]
        yield [tensor("input", [1.0], op=EVIDENCE, step=7), Note("trap", {}, b"why", run="run")]
        for step in range(8, 60):
            yield [tensor("x", filled(64, np.nan), step=step, wall_time=random.random())] * 2
            yield [tensor(f"t{n}", [np.nan, random.random()], step=step) for n in range(398)]
            yield [Note("run", {"text": "x" * 300}, run="run", step=step)]

    recording = record_within(tmp_path, 512 * KIB, batches())
    events = assert_losses_add_up(recording, 3 + 52 * 400)
    assert [(event.name, event.missing) for event in events[:3]] == [
        ("origin", None),
        ("seen", "stats only"),
        ("input", None),
    ]
    assert events[3].step > 8 and events[-1].step == 59 and events[-1].value is not None
    assert [note.blob for note in recording.notes("trap")] == [b"why"]
    assert 8 < recording.notes("run")[0].step < 59


def test_a_run_after_a_diverged_one_still_keeps_its_newest_values(tmp_path):
    diverged = [[tensor("x", filled(20 * KIB, np.nan), step=step)] for step in range(100)]
    mended = [[tensor("x", filled(20 * KIB, 1), step=step, run="next")] for step in range(100)]
    recording = record_within(tmp_path, MIB, diverged + mended)
    old, new = (
        [event.step for event in recording.events(run=run) if event.value is not None]
        for run in ("run", "next")
    )
    assert old[0] == 0 and len(old) > 30
    assert new == list(range(new[0], 100)) and 4 <= len(new) <= 6


def test_the_first_nan_outlives_a_diverged_job_that_never_steps(tmp_path):
    batches = ([tensor(f"t{n}", filled(20 * KIB, np.nan))] for n in range(200))
    events = assert_losses_add_up(record_within(tmp_path, MIB, batches), 200)
    assert [events[n].missing for n in (0, 100, 199)] == [None, "evicted", None]


def test_the_statistics_of_an_overflow_outlive_ordinary_statistics(tmp_path):
    def batches():
        yield [stats_only("overflow", [np.inf])]
        for step in range(1, 40):
            yield [stats_only(f"t{n}", np.random.rand(2), step=step) for n in range(400)]

    events = assert_losses_add_up(record_within(tmp_path, 256 * KIB, batches()), 1 + 39 * 400)
    assert events[0].name == "overflow" and events[1].step > 1


def test_a_value_larger_than_the_cap_costs_only_itself(tmp_path):
    huge = [tensor("huge", filled(2 * MIB, np.nan)), Note("graph", {}, bytes(2 * MIB), run="run")]
    recording = record_within(tmp_path, MIB, [[tensor("a", 1)], [*huge, tensor("b", 2)]])
    events = assert_losses_add_up(recording, 3)
    assert [event.missing for event in events] == [None, "evicted", None]
    assert events[1].stats.nan == MIB // 2
    assert [(note.data, note.blob) for note in recording.notes()] == [({"missing": "evicted"}, b"")]


def test_a_batch_larger_than_the_cap_keeps_its_end(tmp_path):
    batch = [tensor("x", filled(100 * KIB, number)) for number in range(30)]
    events = assert_losses_add_up(record_within(tmp_path, MIB + 64 * KIB, [batch]), 30)
    assert [event.value is not None for event in events] == [False] * 22 + [True] * 8


@pytest.mark.parametrize(
    "items",
    [
        lambda n: [Name(f"{'long' * 20}{n}", run="run"), tensor("x", n)],
        lambda n: [tensor(f"{'new' * 20}{n}", n)],
        lambda n: [tensor("x", n, publisher=f"{n:064}", seq=1)],
        lambda n: [Note("trap", {"text": "x" * 200}, run="run"), tensor("x", n)],
        lambda n: [tensor("x", n, op=EVIDENCE, device=f"{n:0200}")],
    ],
    ids=["declarations", "names", "publishers", "reports", "evidence"],
)
def test_the_cap_covers_every_table(tmp_path, items):
    batches = ([item for n in range(at, at + 50) for item in items(n)] for at in range(0, 4000, 50))
    events = assert_losses_add_up(record_within(tmp_path, 256 * KIB, batches), 4000)
    assert events[-1].value == 3999


@pytest.mark.parametrize("seed", range(3))
def test_any_mixture_stays_within_the_cap_and_is_accounted_for(tmp_path, seed):
    rng = random.Random(seed)

    def event(seq):
        size = rng.choices([0, 16, 3 * KIB, 90 * KIB, 600 * KIB], [20, 400, 40, 2, 0.2])[0]
        value = filled(size, rng.choices([seq, np.nan], [30, 1])[0])
        make = rng.choice([tensor, tensor, stats_only])
        return make(f"t{rng.randrange(30)}", value, seq=seq, step=seq // 50, wall_time=rng.random())

    edges = [0, *sorted(rng.sample(range(12_000), 60)), 12_000]
    batches = (list(map(event, range(a, b))) for a, b in pairwise(edges))
    events = assert_losses_add_up(record_within(tmp_path, 400 * KIB, batches), 12_000)
    assert [event.seq for event in events] == sorted({event.seq for event in events})
    for held in (event for event in events if event.value is not None):
        assert (held.value == held.seq).all() or np.isnan(held.value).all()


def test_a_value_evicted_under_a_reader_is_not_called_damaged(tmp_path):
    with Recorder(tmp_path, MIB, durable=False) as recorder:
        recorder.write([tensor("x", filled(100 * KIB, 1))] * 5)
        events = Recording(tmp_path).events()
        assert next(events).value is not None
        recorder.write([tensor("x", filled(100 * KIB, 2))] * 20)
    assert [event.missing for event in events] == ["evicted"] * 4


def test_a_lower_cap_shrinks_a_recording(tmp_path):
    values = np.random.default_rng(0).random((20_000, 16))
    record(tmp_path, [tensor("x", value) for value in values])
    recording = record_within(tmp_path, 512 * KIB, [[tensor("last", 1)]])
    assert assert_losses_add_up(recording, 20_001)[-1].value == 1


def test_the_default_cap_applies_unless_the_recording_had_a_larger_one(tmp_path, monkeypatch):
    monkeypatch.setattr(eviction, "DEFAULT_BYTES", MIB)
    batch = [tensor("x", filled(100 * KIB, 1))] * 20
    assert record(tmp_path / "default", batch).runs()[0].evicted_values > 0
    record(tmp_path / "large", batch, max_bytes=GIB)
    assert record(tmp_path / "large", batch).runs()[0].evicted_values == 0


@pytest.mark.parametrize("cap", [0, -1, 1000, "10GB", float("nan")])
def test_an_impossible_cap_is_refused_before_anything_is_made(tmp_path, cap):
    with pytest.raises(InvalidArgument, match="256 KiB"):
        Recorder(tmp_path / "new", cap)
    assert not any(tmp_path.iterdir())
