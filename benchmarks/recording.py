"""Durable writes beside plain write and fdatasync, and queries of a million events."""

import os
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from dbgstream._core.events import TensorEvent
from dbgstream._core.limits import MIB
from dbgstream._store import Recorder, Recording
from dbgstream._store.files import sync_data
from dbgstream._store.summaries import health_map, history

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


def large_writes(root, size, group):
    """Both sides sync once for each group of tensors."""
    values = [RANDOM.standard_normal(size // 4, np.float32) for _ in range(group)]
    groups = 64 * MIB // (size * group)

    def plain():
        with tempfile.TemporaryFile(dir=root, buffering=0) as file:
            start = time.perf_counter()
            for _ in range(groups):
                file.writelines(value.data.cast("B") for value in values)
                sync_data(file.fileno())
            return 64 * MIB / (time.perf_counter() - start)

    def recorded():
        with tempfile.TemporaryDirectory(dir=root) as directory, Recorder(directory) as recorder:
            start = time.perf_counter()
            for step in range(groups):
                recorder.write([event(f"t{i}", step, value) for i, value in enumerate(values)])
            return 64 * MIB / (time.perf_counter() - start)

    rates = interleave({"plain": plain, "recorded": recorded})
    ours, limit = (np.median(rates[side]) / 1e6 for side in ("recorded", "plain"))
    title = f"durable, {size // MIB} MiB x {group} a commit / write+fdatasync"
    detail = f"{ours:,.0f} and {limit:,.0f} MB/s"
    ratio(title, rates["recorded"], rates["plain"], at_least=0.7, detail=detail)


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
    milliseconds("one name's history", lambda r: history(r, name))
    milliseconds("the health map", health_map)


def main():
    with tempfile.TemporaryDirectory() as root:
        for size, group in ((MIB, 8), (MIB, 32), (16 * MIB, 1)):
            large_writes(root, size, group)
        for names, steps in ((10_000, 100), (10, 100_000)):
            with tempfile.TemporaryDirectory(dir=root) as directory:
                queries(Path(directory), names, steps)


if __name__ == "__main__":
    main()
