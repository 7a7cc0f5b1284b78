"""What a full recording keeps of a fault, and of the runs before."""

import random

import numpy as np
import pytest

from dbgstream._core.events import EVIDENCE, Note
from dbgstream._core.limits import KIB, MIB
from dbgstream._store import Recorder, Recording, begin_launch
from tests.store.builders import disk_bytes, stats_only, tensor
from tests.store.test_eviction import filled, record_within

CAP = 2 * MIB


def evidence(rank, step, run="run", size=40 * KIB):
    job = {"run": run, "rank": rank, "step": step, "op": EVIDENCE}
    return [tensor(f"input/{n}", filled(size, rank), **job) for n in range(3)]


def finding(rank, step, run="run", kind="trap", cause="made", position=5):
    data = {"cause": cause, "position": position}
    return Note(kind, data, run=run, rank=rank, step=step, publisher=f"{run}{rank}")


def ranks_with_all_evidence(recording, run="run"):
    events = list(recording.events(op=EVIDENCE, run=run))
    unread = recording.events(op=EVIDENCE, run=run, values=False)
    assert [e.missing for e in unread] == [e.missing or "not loaded" for e in events]
    return {e.rank for e in events} - {e.rank for e in events if e.value is None}


def value_bytes(recording, run):
    return sum(event.value.nbytes for event in recording.events(run=run) if not event.missing)


@pytest.mark.parametrize("origin", [0, 21, 47])
@pytest.mark.parametrize(
    ("first", "others"),
    [
        ({"step": 1, "cause": "received", "position": 9}, {"step": 2}),
        ({"step": 2, "position": 9}, {"step": 2, "cause": "received"}),
        ({"step": 2, "position": 9}, {"step": 2, "cause": "unseen"}),
        ({"step": 2, "position": 4}, {"step": 2}),
    ],
    ids=["step", "received", "unseen", "position"],
)
def test_the_origin_outlives_the_other_ranks_whenever_it_arrives(tmp_path, origin, first, others):
    def batches():
        for rank in range(48):
            fields = first if rank == origin else others
            yield from ([event] for event in evidence(rank, fields["step"]))
            yield [finding(rank, **fields)]
        yield from [[tensor("x", filled(100 * KIB, np.nan), step=3)]] * 30

    recording = record_within(tmp_path, CAP, batches())
    kept = ranks_with_all_evidence(recording)
    assert origin in kept and 5 < len(kept) < 16
    assert len(recording.notes("trap")) == 48


@pytest.mark.parametrize("together", [False, True])
def test_the_origin_survives_when_all_evidence_comes_before_any_finding(tmp_path, together):
    steps = [2] * 30 + [1] + [2] * 17
    batches = [evidence(rank, step) for rank, step in enumerate(steps)]
    batches.append([finding(rank, step) for rank, step in enumerate(steps)])
    if together:
        batches = [[item for batch in batches for item in batch]]
    assert 30 in ranks_with_all_evidence(record_within(tmp_path, CAP, batches))


def test_the_origin_is_still_known_to_the_next_writer(tmp_path):
    harmless = [*evidence(1, 0), finding(1, 0), finding(1, 0, kind="contained")]
    record_within(tmp_path, CAP, [harmless, [*evidence(2, 4), finding(2, 4)]])
    later = ([*evidence(rank, 5), finding(rank, 5)] for rank in range(3, 40))
    kept = ranks_with_all_evidence(record_within(tmp_path, CAP, later))
    assert 2 in kept and 1 not in kept


def test_a_job_that_fails_at_every_step_keeps_its_first_failure_in_few_files(tmp_path):
    def batches():
        for start in range(0, 3000, 20):
            steps = range(start, start + 20)
            yield [item for s in steps for item in (*evidence(0, s, size=64), finding(0, s))]
            assert len(list(tmp_path.glob("*.seg"))) < 100

    recording = record_within(tmp_path, 256 * KIB, batches())
    assert [event.missing for event in recording.events(step=0)] == [None] * 3
    assert recording.notes("trap")[0].step == 0
    assert recording.runs()[0].evicted_events > 0


@pytest.mark.parametrize("with_findings", [True, False])
def test_old_evidence_leaves_a_new_run_half_and_keeps_its_origin(tmp_path, with_findings):
    old = [evidence(rank, 1) + [finding(rank, 1)] * with_findings for rank in range(40)]
    new = [[tensor("x", filled(20 * KIB, 1), run="new", step=step)] for step in range(200)]
    recording = record_within(tmp_path, CAP, old + new)
    assert value_bytes(recording, "new") > 0.35 * CAP
    assert value_bytes(recording, "run") > 0.35 * CAP
    assert 0 in ranks_with_all_evidence(recording)


def test_the_origins_of_a_failing_sweep_go_oldest_first(tmp_path):
    runs = [f"try{number}" for number in range(30)]
    batches = [[*evidence(r, 1, run), finding(r, 1, run)] for run in runs for r in range(2)]
    recording = record_within(tmp_path, CAP, batches)
    kept = [run for run in runs if 0 in ranks_with_all_evidence(recording, run)]
    assert kept == runs[-len(kept) :] and len(kept) > 10


def test_notes_of_how_a_run_went_outlive_its_statistics_and_its_end_is_logged(tmp_path, caplog):
    kinds = ["trap", "coverage", "lost"]

    def batches():
        yield [tensor("x", 1, run="old")] + [
            Note(k, {"text": "x" * 4000}, run="old") for k in kinds
        ]
        for step in range(40):
            op = {"op": EVIDENCE} if step % 2 else {}
            yield [stats_only(f"t{n}", np.random.rand(2), step=step, **op) for n in range(300)]

    recording = record_within(tmp_path, 400 * KIB, batches())
    assert recording.runs()[0].events == 0
    assert [note.kind for note in recording.notes(run="old")] == kinds
    assert caplog.text.count("every tensor and statistic of the run 'old'") == 1
    assert caplog.text.count("some tensors of the run 'run'") == 1


def test_only_the_latest_coverage_of_each_publisher_is_kept(tmp_path):
    notes = [Note("coverage", {"n": n}, publisher=f"p{n % 3}", seq=n) for n in range(1, 301)]
    recording = record_within(tmp_path, CAP, [notes[:200], *([note] for note in notes[200:])])
    assert recording.notes() == notes[-3:]


def test_without_values_a_lost_segment_is_not_taken_for_a_kept_one(tmp_path):
    recording = record_within(tmp_path, CAP, [evidence(0, 1)])
    for path in tmp_path.glob("*.seg"):
        path.unlink()
    assert {event.missing[:7] for event in recording.events(values=False)} == {"damaged"}


def sweep(root, count, items, cap):
    """Yields the size of all the launches before each new one."""
    for number in range(count):
        folder = root / f"{random.random()}"
        begin_launch(root, folder, "run", str(number), cap)
        yield sum(disk_bytes(other) for other in root.iterdir() if other != folder)
        with Recorder(folder, cap, durable=False) as recorder:
            recorder.write(items, str(number))


def test_the_ended_launches_of_a_sweep_share_one_cap(tmp_path, caplog):
    values = [tensor("x", filled(256 * KIB, 1), step=step) for step in range(8)]
    sizes = list(sweep(tmp_path, 10, [*evidence(0, 0), finding(0, 0), *values], 8 * MIB))
    assert 7 * MIB < max(sizes) <= 8 * MIB
    recording = Recording(tmp_path)
    runs = recording.runs()
    lost = [info.evicted_values for info in runs]
    assert lost == sorted(lost, reverse=True) and lost[0] == 8 and lost[-3:] == [0] * 3
    assert all(ranks_with_all_evidence(recording, info.run) == {0} for info in runs)
    assert f"the earlier launches in {tmp_path} had grown past 8.0 MiB" in caplog.text


def test_a_sweep_that_is_all_evidence_keeps_every_finding(tmp_path):
    sizes = list(sweep(tmp_path, 8, [*evidence(0, 0, size=MIB), finding(0, 0)], 8 * MIB))
    recording = Recording(tmp_path)
    assert max(sizes) <= 8 * MIB and len(recording.notes("trap")) == 8
    assert ranks_with_all_evidence(recording, "run@6") == {0}
    assert ranks_with_all_evidence(recording, "run@0") == set()


def test_a_sweep_leaves_alone_what_is_running_or_not_its_own(tmp_path):
    values = [tensor("x", filled(MIB, 1), run="kept")] * 3
    record_within(tmp_path / "mine", 1 << 30, [values])
    begin_launch(tmp_path, tmp_path / "running", "kept", "a")
    with Recorder(tmp_path / "running") as running:
        running.write(values, "a")
        list(sweep(tmp_path, 3, [tensor("x", filled(512 * KIB, 1))], MIB))
        lost = [info.evicted_values for info in Recording(tmp_path).runs()]
    assert lost == [0, 0, 1, 0, 0]
