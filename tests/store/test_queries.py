import fnmatch
import random
import sqlite3
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dbgstream._core.errors import Closed, InvalidArgument, RecordingError
from dbgstream._core.events import Name, Note
from dbgstream._store import Recorder, Recording
from tests.store.builders import described, record, stats_only, tensor

NAMES = ["a", "a/b", "a*", "ab", "b.0", "b.1/grad", "é"]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Two directories, written in batches of every size, and the events in order of time."""
    rng = random.Random(0)
    sent = [
        tensor(
            rng.choice(NAMES),
            [rng.choices([1.0, np.nan, -np.inf], [60, 1, 1])[0]] * rng.randint(1, 3),
            run=rng.choice(["one", "two"]) if number > 500 else "one",
            rank=rng.randrange(3),
            slot=rng.randrange(2),
            op=rng.choice(["DebugIdentity", "DebugNanCount"]),
            step=number // 100 + rng.randint(-2, 2),
            wall_time=float(number),
        )
        for number in range(3000)
    ]
    directories = [tmp_path_factory.mktemp("listener") for _ in range(2)]
    for directory, ranks in zip(directories, [(0, 1), (2,)], strict=True):
        left = (event for event in sent if event.rank in ranks)
        batches = iter(lambda: list(islice(left, rng.choice([1] * 30 + [40, 600]))), [])  # noqa: B023
        record(directory, *batches, max_bytes=1 << 20)
    return Recording(*directories, directories[0]), sent


def maybe(*choices):
    return st.none() | st.sampled_from(choices)


STEPS = st.integers(-4, 34)


@settings(max_examples=200)
@given(
    pattern=st.sampled_from(["*", "*", "a*", "a", "*b*", "b.*/grad", "é*", "z*"]),
    exact=st.fixed_dictionaries(
        {},
        optional={
            "name": maybe("a*", "b.0"),
            "run": maybe("one", "two", "none"),
            "rank": maybe(0, 1, np.int64(2)),
            "slot": maybe(0, 1),
            "op": maybe("DebugNanCount"),
        },
    ),
    step=st.none() | STEPS | st.builds(range, STEPS, STEPS, st.sampled_from([1, 3, -2])),
    nonfinite=st.booleans(),
    reverse=st.booleans(),
    limit=maybe(0, 1, 700),
)
def test_every_query_agrees_with_filtering_a_list(
    mixed, pattern, exact, step, nonfinite, reverse, limit
):
    recording, sent = mixed
    expected = [
        event
        for event in sent
        if fnmatch.fnmatchcase(event.name, pattern)
        and all(wanted in (None, getattr(event, label)) for label, wanted in exact.items())
        and (step is None or event.step in (step if isinstance(step, range) else [step]))
        and not (nonfinite and np.isfinite(event.value).all())
    ][:: -1 if reverse else 1][:limit]
    options = {"step": step, "nonfinite": nonfinite, "reverse": reverse, "limit": limit}
    got = recording.events(pattern, **exact, **options)
    assert list(map(described, got)) == list(map(described, expected))


def test_several_directories_add_up_to_one_run(mixed):
    recording, sent = mixed
    for info, run in zip(recording.runs(), ["one", "two"], strict=True):
        steps = [event.step for event in sent if event.run == run]
        assert (info.run, info.ranks, info.events) == (run, (0, 1, 2), len(steps))
        assert (info.first_step, info.last_step) == (min(steps), max(steps))
    names = [(n.run, n.rank, n.name, n.slot, n.op) for n in recording.names()]
    assert sorted(names) == sorted({(e.run, e.rank, e.name, e.slot, e.op) for e in sent})


def test_notes_of_several_directories_are_interleaved(tmp_path):
    notes = [Note("gap", {"dropped": 1}, rank=n % 2, wall_time=float(n)) for n in range(4)]
    record(tmp_path / "a", notes[::2])
    record(tmp_path / "b", notes[1::2])
    assert Recording(tmp_path / "b", tmp_path / "a").notes() == notes


def test_ranges_wider_than_any_step(mixed):
    recording, sent = mixed
    wide = recording.events(step=range(-(10**30), 10**30, 10))
    assert [event.step for event in wide] == [event.step for event in sent if event.step % 10 == 0]
    assert list(recording.events(step=10**30)) == []


def test_without_values_there_are_statistics_and_the_true_reason(tmp_path):
    recording = record(tmp_path, [tensor("x", [3.0]), stats_only("y", [4.0])])
    got = [(e.value, e.missing, e.stats.max) for e in recording.events(values=False)]
    assert got == [(None, "not loaded", 3), (None, "stats only", 4)]


@pytest.mark.parametrize("reverse", [False, True])
def test_an_iterator_is_unmoved_by_writes_that_merge_its_blocks(tmp_path, reverse):
    with Recorder(tmp_path, durable=False) as recorder:
        for start in range(0, 3400, 200):
            recorder.write([tensor("x", 1, seq=seq) for seq in range(start, start + 200)])
        events = Recording(tmp_path).events(reverse=reverse)
        seen = [next(events).seq]
        recorder.write([tensor("x", 1, seq=-1)] * 3000)
        seen += [event.seq for event in events]
    assert seen == list(range(3400))[:: -1 if reverse else 1]


def test_a_waiting_iterator_does_not_make_the_log_grow(tmp_path):
    with Recorder(tmp_path, 8 << 20, durable=False) as recorder:
        recorder.write([tensor("x", 1)] * 5000)
        events = Recording(tmp_path).events()
        next(events)
        for _ in range(150):
            recorder.write([tensor("x", 1)])
        assert (tmp_path / "index.sqlite-wal").stat().st_size <= 1 << 20
        assert sum(1 for _ in events) == 4999


def test_an_iterator_may_move_between_threads(mixed):
    recording, sent = mixed
    events = recording.events()
    first = next(events)
    with ThreadPoolExecutor(2) as pool:
        rest, runs = pool.submit(list, events), pool.submit(recording.runs)
    assert list(map(described, [first, *rest.result()])) == list(map(described, sent))
    assert runs.result() == recording.runs()


def test_iterating_takes_no_more_memory_for_more_events(tmp_path):
    batch = [tensor(f"t{number % 100}", [float(number)]) for number in range(4000)]
    peaks = []
    for count in (3, 15):
        recording = record(tmp_path / str(count), *[batch] * count)
        tracemalloc.start()
        assert sum(1 for _ in recording.events()) == 4000 * count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_many_small_writes_end_as_few_blocks(tmp_path):
    record(tmp_path, *[[tensor("x", 1)]] * 200)
    with closing(sqlite3.connect(tmp_path / "index.sqlite")) as db:
        blocks, events = db.execute("SELECT count(*), sum(events) FROM blocks").fetchone()
    assert blocks <= 16 and events == 200


@pytest.mark.parametrize(
    "wrong",
    [{"step": "3"}, {"step": 1.5}, {"limit": -1}, {"rank": "0"}, {"name": 1}, {"pattern": ""}],
)
def test_a_wrong_argument_is_named_at_once(mixed, wrong):
    with pytest.raises(InvalidArgument, match=next(iter(wrong))):
        mixed[0].events(**wrong)


def test_a_closed_recording_says_so(tmp_path):
    with record(tmp_path, [Name("x")]) as recording:
        pass
    with pytest.raises(Closed):
        recording.names()


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    record("~/my runs?#100%/", [tensor("x", 1)])
    monkeypatch.chdir(tmp_path)
    recording = Recording("my runs?#100%")
    monkeypatch.chdir("/")
    assert [event.name for event in recording.events()] == ["x"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent", "no such directory"),
        ("parent/inner/index.sqlite", "it is a file"),
        ("dump", "dbgstream import"),
        ("dump/_tfdbg_device_", "no index.sqlite"),
    ],
)
def test_what_is_no_recording_is_explained(tmp_path, path, message):
    record(tmp_path / "parent/inner")
    (tmp_path / "dump/_tfdbg_device_").mkdir(parents=True)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(RecordingError, match=message):
        Recording(tmp_path / path)
    assert set(tmp_path.rglob("*")) == before
