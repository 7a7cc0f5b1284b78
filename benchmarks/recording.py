"""Durable writes beside plain write and fdatasync, and queries of a million events."""

import asyncio
import multiprocessing
import os
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

import dbgstream
from dbgstream._core.events import TensorEvent
from dbgstream._core.limits import MIB
from dbgstream._core.selection import Selection
from dbgstream._query.health import health_map
from dbgstream._query.history import history
from dbgstream._store import Recorder, Recording
from dbgstream._store.files import sync_data

from .harness import figure, interleave, ratio

RANDOM = np.random.default_rng(0)
SEQ = count(1)


def event(name, step, value):
    labels = {"run": "bench", "publisher": "p", "seq": next(SEQ), "wall_time": time.time()}
    return TensorEvent(name, dtype="float32", shape=value.shape, step=step, value=value, **labels)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def plain_rate(root, values, commits):
    """Bytes a second, with one sync for each time through `values`."""
    with tempfile.TemporaryFile(dir=root, buffering=0) as file:
        start = time.perf_counter()
        for _ in range(commits):
            file.writelines(values)
            sync_data(file.fileno())
        return file.tell() / (time.perf_counter() - start)


def compare(title, rates, unit_bytes=1):
    ours, limit = (np.median(rates[side]) * unit_bytes / 1e6 for side in ("recorded", "plain"))
    detail = f"{ours:,.0f} and {limit:,.0f} MB/s"
    ratio(
        f"{title} / write+fdatasync", rates["recorded"], rates["plain"], at_least=0.7, detail=detail
    )


def large_writes(root, size, group):
    """Both sides sync once for each group of tensors."""
    values = [RANDOM.standard_normal(size // 4, np.float32) for _ in range(group)]
    groups = 64 * MIB // (size * group)

    def recorded():
        with tempfile.TemporaryDirectory(dir=root) as directory, Recorder(directory) as recorder:
            start = time.perf_counter()
            for step in range(groups):
                recorder.write([event(f"t{i}", step, value) for i, value in enumerate(values)])
            return 64 * MIB / (time.perf_counter() - start)

    rates = interleave({"plain": partial(plain_rate, root, values, groups), "recorded": recorded})
    compare(f"durable, {size // MIB} MiB x {group} a commit", rates)


def fill(directory, names, steps):
    """Records 256 B tensors, 2,000 to a commit, and returns the rate of each tenth."""
    values = list(RANDOM.standard_normal((4999, 64), np.float32))
    labels = [f"blocks.{number}.attn" for number in range(names)]
    spent = []
    with Recorder(directory) as recorder:
        for start in range(0, names * steps, 2000):
            numbers = range(start, start + 2000)
            batch = [event(labels[n % names], n // names, values[n % 4999]) for n in numbers]
            spent.append(seconds(partial(recorder.write, batch)))
    return names * steps / 10 / np.reshape(spent, (10, -1)).sum(axis=1)


def queries(directory, names, steps):
    name, label = f"blocks.{names // 2}.attn", f"{names:,} names x {steps:,} steps"
    rates = fill(directory, names, steps)
    index_bytes = os.path.getsize(directory / "index.sqlite") / (names * steps)
    detail = f"index {index_bytes:.0f} B an event"
    figure(f"durable, 256 B, {label}", rates, "a second", at_least=50_000, detail=detail)

    def milliseconds(title, query, at_most=None):
        times = [1e3 * seconds(lambda: query(Recording(directory))) for _ in range(5)]
        figure(f"  open, then {title}", times, "ms", at_most=at_most)

    # The target is for finding events: a longer answer takes as long as its reading does.
    most = 1000
    milliseconds("1,000 events by step", lambda r: list(r.events(step=steps // 2, limit=most)), 100)
    milliseconds(
        f"{min(steps, most):,} events by name", lambda r: list(r.events(name=name, limit=most)), 100
    )
    milliseconds("one name's history", lambda r: history(r, Selection(name=name)))
    milliseconds("the health map", lambda r: health_map(r, Selection()))


def serve(directory, connection):
    async def listen():
        async with dbgstream.Listener(port=0, record=directory) as listener:
            connection.send(listener.url)
            await asyncio.to_thread(connection.recv)

    asyncio.run(listen())


def end_to_end(root):
    """From a job's `publish` to the acknowledgement of a listener in another process."""
    small_values, large_values = (
        list(RANDOM.standard_normal((16, size // 4), np.float32)) for size in (256, MIB)
    )
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    listener = context.Process(target=serve, args=(Path(root, "live"), theirs), daemon=True)
    listener.start()
    with dbgstream.connect_sync(ours.recv()) as job:

        def rate(values, tensors):
            names = [f"t{number}" for number in range(100)]
            start = time.perf_counter()
            for number in range(tensors):
                job.publish(names[number % 100], values[number % 16])
            job.flush()
            return tensors / (time.perf_counter() - start)

        def plain():
            return plain_rate(root, large_values * 2, 4) / MIB

        small = interleave({"small": partial(rate, small_values, 30_000)}, rounds=5)["small"]
        figure("durable, 256 B, job to acknowledgement", small, "a second", at_least=50_000)
        large = interleave({"plain": plain, "recorded": partial(rate, large_values, 128)}, rounds=5)
        compare("durable, 1 MiB, job to acknowledgement", large, MIB)
    ours.send("stop")
    listener.join()


def main():
    with tempfile.TemporaryDirectory() as root:
        end_to_end(root)
        for size, group in ((MIB, 8), (MIB, 32), (16 * MIB, 1)):
            large_writes(root, size, group)
        for names, steps in ((10_000, 100), (10, 100_000)):
            with tempfile.TemporaryDirectory(dir=root) as directory:
                queries(Path(directory), names, steps)


if __name__ == "__main__":
    main()
