"""Vitals in a recording: exact, rolled up, within their budget, and from a real job."""

import logging
import math
from pathlib import Path

import numpy as np
import pytest

from dbgstream import Client, Listener, Note, NotFound, Publisher, Recording, VitalName
from dbgstream._core import limits
from dbgstream._publish.link import Link
from dbgstream._store import Recorder
from dbgstream._wire.native import calls
from tests.store.builders import disk_bytes, record, tensor, vitals


def noisy(size, seed=0):
    values = np.random.default_rng(seed).standard_normal(size)
    at = [size // 7, size // 5, size // 3, size // 3 + 1, size // 2]
    values[at] = 50, -60, np.nan, np.inf, -np.inf
    return values


def in_notes(series, size, **labels):
    for first in range(0, max(map(len, series.values())), size):
        yield [vitals({k: v[first : first + size] for k, v in series.items()}, first, **labels)]


def assert_faithful(found, values):
    """Every value is true, no extreme is missing, and what is missing is counted."""
    np.testing.assert_array_equal(found.values, values[found.steps])
    finite = np.where(np.isfinite(values), values, 0)
    essential = {0, len(values) - 1, finite.argmin(), finite.argmax()}
    assert essential | set(np.flatnonzero(~np.isfinite(values))) <= set(found.steps)
    missing = {step for gap in found.gaps for step in gap}
    assert missing == set(range(len(values))) - set(found.steps)
    assert found.skipped.sum() == len(missing)


@pytest.mark.parametrize("size", [37, 5000])
def test_whole_or_rolled_up(tmp_path, size):
    series = {"loss": noisy(30_000), "a/rms": noisy(30_000, 1), "b/rms": noisy(700, 2)}
    recording = record(tmp_path, *in_notes(series, size))
    assert recording.notes() == []
    for name, values in series.items():
        np.testing.assert_array_equal(recording.vitals(name).values, values)
        for limit in (10, 200, 5000):
            found = recording.vitals(name, limit=limit)
            assert len(found) <= limit + 3
            assert_faithful(found, values)
    assert len(recording.vitals("loss", limit=200)) >= 25
    part = recording.vitals("loss", step=range(20_001, 29_000), limit=20)
    assert part.values.max() == series["loss"][20_001:29_000].max()
    assert (part.steps[0], part.steps[-1], part.skipped[0]) == (20_001, 28_999, 0)
    assert recording.vitals("loss", step=range(3, 20, 7)).steps.tolist() == [3, 10, 17]
    assert len(recording.vitals("b/rms", step=800)) == 0


def test_vitals_and_tensors_leave_each_other_room(tmp_path):
    values, cap = noisy(200_000), 1 << 20
    with Recorder(tmp_path, cap, durable=False) as recorder:
        recorder.write([tensor("early", np.arange(100.0))])
        for batch in in_notes({"loss": values}, 3000):
            recorder.write(batch)
        recording = Recording(tmp_path)
        assert next(recording.events("early")).value is not None
        before = recording.vitals("loss")
        for step in range(30):
            recorder.write([tensor(f"t{n}", np.ones(30) * n, step=step) for n in range(500)])
    assert disk_bytes(tmp_path) <= cap
    assert recording.runs()[0].evicted_values
    np.testing.assert_array_equal(recording.vitals("loss").steps, before.steps)
    assert np.diff(before.steps).max() < 5000
    assert_faithful(before, values)
    assert_faithful(recording.vitals("loss", limit=50), values)


def test_a_cap_too_small_for_the_layers_keeps_the_loss(tmp_path, caplog):
    series = {"loss": noisy(20)} | {f"{n}/rms": noisy(20, n) for n in range(2000)}
    recording = record(tmp_path, [vitals(series)], max_bytes=256 << 10)
    assert disk_bytes(tmp_path) <= 256 << 10
    assert_faithful(recording.vitals("loss"), series["loss"])
    assert "too small for its vitals" in caplog.text


def test_runs_ranks_and_copies(tmp_path):
    record(tmp_path / "a", [vitals({"loss": [1]}, run="old")], [vitals({"loss": [2, 3]}, rank=1)])
    later = vitals({"x": [0], "loss": [3, 4]}, 1, rank=1), vitals({"loss": [9]}, rank=2)
    record(tmp_path / "b", later)
    recording = Recording(tmp_path / "a", tmp_path / "b")
    found = recording.vitals("loss")
    assert (found.run, found.rank, found.values.tolist(), found.gaps) == ("run", 1, [2, 3, 4], [])
    assert recording.vitals("loss", "old").values.tolist() == [1]
    assert recording.vitals("loss", rank=2).values.tolist() == [9]
    assert recording.vital_names("x*") == [VitalName("x", "run", 1)]
    with pytest.raises(NotFound, match="Did you mean 'loss'"):
        recording.vitals("los")
    assert Recording(Path(__file__).with_name("version_1")).vital_names() == []


def test_a_malformed_note_stays_a_note(tmp_path):
    blob = vitals({"a": [1], "b": [2]}).blob
    wrong = [({}, blob), ({"names": ["a"]}, blob), ({"names": ["a", 3]}, blob)]
    wrong += [({"names": ["a", "\ud800"]}, blob), ({"names": ["a", "b"]}, blob[1:])]
    recording = record(tmp_path, [Note("vitals", *each) for each in wrong])
    assert [(note.data, note.blob) for note in recording.notes()] == wrong
    assert recording.vital_names() == []


async def test_a_sample_with_nothing_to_keep_harms_no_sender():
    async with Listener(port=0) as listener, Publisher(listener.url) as job:
        for sample in ({}, {"": 1.0}):
            job.adapter.send_vitals(0, sample)
            await job.flush()
        await job.publish("x", 1.0)


async def test_scalars_reach_a_client(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(limits, "SCALARS", 3)
    async with Listener(port=0, record=tmp_path) as listener:
        async with Publisher(listener.url, run="train") as job:
            for value in (1, np.float32(0.5), np.array([math.inf]), np.array(True)):
                job.scalar("reward", value)
                job.step()
            for bad in (np.ones(2), "3", None, 1j):
                job.scalar("reward", bad)
            job.scalar(3, 1)
            job.adapter.send_vitals(-1, {"loss": 1.0})
            job.adapter.send_vitals(4, {"loss": 2.0})
            for name in ("loss", "third", "fourth"):
                job.scalar(name, 5)
        async with Client(listener.url, token=listener.token) as client:
            reward = await client.vitals("reward")
            assert reward.steps.tolist() == [0, 1, 2, 3]
            assert reward.values.tolist() == [1, 0.5, math.inf, 1]
            names = [each.name for each in await client.vital_names()]
            assert names == ["reward", "loss", "scalar/loss", "third"]
            assert (await client.vitals("loss")).values.tolist() == [2]
            assert len(await client.vitals("loss", step=99)) == 0
            with pytest.raises(NotFound):
                await client.vitals("fourth")
    assert caplog.text.count("dropped the scalar 'reward'") == 4
    assert "scalars past 3 names" in caplog.text


async def test_a_listener_that_is_late_or_restarts_gets_history_from_step_0(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "VITALS_BACKLOG", 1000)
    values = noisy(9000)
    async with Listener(port=0) as placeholder:
        port, url = placeholder.port, placeholder.url
    async with Publisher(url) as job:
        sizes = []
        for end, folder in ((3000, "a"), (3100, "a"), (9000, "b")):
            for step in range(job.current_step, end):
                job.scalar("loss", values[step])
                job.step()
            async with Listener(port=port, record=tmp_path / folder):
                await job.ready()
                await job.flush()
            await job._links.live[0].changed.until(lambda: not job.connected)
            found = Recording(tmp_path / folder).vitals("loss")
            assert_faithful(found, values[:end])
            sizes.append(len(found))
    assert max(sizes) <= 1000
    assert sizes[1] == sizes[0] + 100


async def test_vitals_alone_hold_up_no_exit():
    async with Listener(port=0) as gone:
        url = gone.url
    async with Publisher(url, close_timeout=600, connect_timeout=600) as job:
        job.scalar("loss", 1)
        await job.flush(timeout=30)
        assert job.counters().queued_bytes == 0


async def test_nor_do_those_that_a_listener_left_unanswered(monkeypatch):
    monkeypatch.setattr(Link, "acknowledge", lambda link, seq: None)
    listener = await Listener(port=0).__aenter__()
    async with Publisher(listener.url, close_timeout=600, connect_timeout=600) as job:
        job.scalar("loss", 1)
        link = job._links.live[0]
        link.vitals.send(link.session, 0)
        await listener.__aexit__()
        assert job.counters().queued_bytes
        await job.flush(timeout=30)


async def test_older_listeners_and_dumps_get_none(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(calls, "VERSION", 1)
    caplog.set_level(logging.WARNING)
    async with Listener(port=0, record=tmp_path / "runs") as listener:
        async with Publisher([listener.url, (tmp_path / "dump").as_uri()]) as job:
            job.scalar("loss", 1)
            await job.flush()
            assert [link.outbox.seq for link in job._links.live] == [0, 0]
    assert not caplog.text
