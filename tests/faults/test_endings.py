"""How a job ends: with a goodbye or without, and what gets out just before."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest

from dbgstream import Listener, Publisher, Recording, Rule, connect_sync
from dbgstream._publish.links import LinkSet
from tests.faults.accounting import eventually
from tests.faults.raw import raw_job
from tests.support import DEADLINE

CRASH = """
import os, signal, sys, ml_dtypes, numpy as np, dbgstream
dbg = dbgstream.connect_sync(sys.argv[1], run="crash", rank=3)
dbg.ready()
for step in range(20):
    dbg.step(step)
    dbg.tap("mask", np.full(2, np.nan))
    x = np.nan if step == 19 else 1.0
    dbg.tap("loss", {value})
os.kill(os.getpid(), signal.SIGKILL)
"""
CHILDREN = """
import multiprocessing, sys, dbgstream

def work(url, method):
    dbg = dbgstream.connect_sync(url, run=method)
    dbg.adapter.on_close(lambda: dbg.tap("x", 2.0, gated=False))
    dbg.tap("x", 1.0, gated=False)

if __name__ == "__main__":
    parent = dbgstream.connect_sync(sys.argv[1], run="parent")
    multiprocessing.set_start_method("spawn")
    for method in ("fork", "forkserver"):
        child = multiprocessing.get_context(method).Process(target=work, args=(sys.argv[1], method))
        child.start()
        child.join()
    raise RuntimeError("an error that ends the job in order")
"""


def lost(directory):
    with Recording(directory) as recording:
        return [(note.run, note.rank, note.step) for note in recording.notes("lost")]


@pytest.mark.parametrize(
    ("value", "mode"),
    [
        ("x", "stats"),
        ("np.full(3, x, 'f')", "values"),
        ("np.full(1 << 15, x, ml_dtypes.bfloat16)", "values"),
    ],
)
async def test_a_crash_right_after_a_nan_keeps_it_and_is_marked(tmp_path, value, mode):
    async with Listener(0, record=tmp_path, rules=[Rule("*", mode)]) as listener:
        command = [sys.executable, "-c", CRASH.format(value=value), listener.url]
        await asyncio.to_thread(subprocess.run, command, timeout=DEADLINE)
    assert [job.lost for job in (await listener.status()).jobs] == [True]
    assert lost(tmp_path) == [("crash", 3, 19)]
    with Recording(tmp_path) as recording:
        assert [event.step for event in recording.events("loss", nonfinite=True)] == [19]


async def test_only_the_first_nan_of_a_series_waits(listener, monkeypatch):
    waits = []

    async def deliver(self, links, seconds):
        waits.append(self.gates.step)

    monkeypatch.setattr(LinkSet, "deliver", deliver)
    monkeypatch.setattr("dbgstream._publish.nan_rush._SERIES_SECONDS", DEADLINE)
    async with Publisher(listener.url) as pub:
        await pub.ready()
        for step in range(50):
            pub.step(step)
            await pub.tap("healthy", np.array([1, np.inf]))
            await pub.tap("empty", np.ones(0))
            await pub.tap("x", np.full(2, np.nan if step == 3 or step >= 10 else 1))
    assert waits == [3, 10]


async def test_children_of_multiprocessing_flush_and_say_goodbye(listener, tmp_path):
    (tmp_path / "job.py").write_text(CHILDREN)
    command = [sys.executable, tmp_path / "job.py", listener.url]
    await asyncio.to_thread(subprocess.run, command, timeout=DEADLINE, capture_output=True)

    async def gone():
        jobs = (await listener.status()).jobs
        return not any(job.connected for job in jobs) and jobs

    jobs = {job.run: (job.received, job.lost) for job in await eventually(gone)}
    assert jobs == {"parent": (0, False), "fork": (2, False), "forkserver": (2, False)}


async def test_jobs_that_close_or_outlast_the_listener_or_know_no_goodbye_are_not_lost(tmp_path):
    async with Listener(0, record=tmp_path) as listener:
        async with raw_job(listener.url):
            pass
        async with Publisher(listener.url, close_timeout=0) as hasty:
            await hasty.ready()
        staying = await asyncio.to_thread(connect_sync, listener.url, close_timeout=0)
        await asyncio.to_thread(staying.publish, "x", 1.0)
        await asyncio.to_thread(staying.flush)
        unheard = await asyncio.to_thread(connect_sync, listener.url, close_timeout=10 * DEADLINE)
        await asyncio.to_thread(unheard.ready)
        await asyncio.to_thread(unheard.flush)
        unheard.close()  # the listener's loop stands still meanwhile
    staying.close()
    assert [job.lost for job in (await listener.status()).jobs] == [False] * 4
    assert lost(tmp_path) == []


async def test_a_job_that_reconnects_is_no_longer_lost(tmp_path):
    async with Listener(0, record=tmp_path) as listener:
        async with raw_job(listener.url, version=2):
            pass
        await eventually(lambda: lost(tmp_path))
        async with raw_job(listener.url, version=2):
            assert not (await listener.status()).jobs[0].lost
            await eventually(lambda: not lost(tmp_path))
    assert len(lost(tmp_path)) == 1
    async with Listener(0, record=tmp_path) as successor, raw_job(successor.url, version=2):
        await eventually(lambda: not lost(tmp_path))
