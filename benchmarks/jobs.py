"""Jobs for `latency` and `scaling`, each in a process of its own."""

import asyncio
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np

import dbgstream


@contextmanager
def running(*arguments):
    command = [sys.executable, "-m", "benchmarks.jobs", *map(str, arguments)]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def blocking_loop(url, size):
    """Each step: 0.2 ms of work outside the interpreter, `bulk`, and `probe` with its last wait."""
    bulk, waited = np.zeros(int(size), "u1"), 0.0
    with dbgstream.connect_sync(url) as job:
        while True:
            time.sleep(0.0002)
            job.tap("bulk", bulk)
            start = time.perf_counter()
            job.tap("probe", np.float64(waited))
            waited = time.perf_counter() - start


async def async_loop(url, size):
    bulk, waited = np.zeros(int(size), "u1"), 0.0
    async with dbgstream.Publisher(url) as job:
        while True:
            time.sleep(0.0002)
            await job.tap("bulk", bulk)
            start = time.perf_counter()
            await job.tap("probe", np.float64(waited))
            waited = time.perf_counter() - start


async def on_request(url):
    """For each line `PUBLISHERS NAMES TENSORS BYTES`: does that, and prints the seconds."""

    async def send(job, names, count, tensor):
        for number in range(count):
            await job.tap(names[number % len(names)], tensor)
        await job.flush()

    for line in sys.stdin:
        publishers, name_count, count, size = map(int, line.split())
        names, tensor = [f"block{n % 1000}/out{n}" for n in range(name_count)], np.ones(size, "u1")
        jobs = [
            await dbgstream.Publisher(url, on_full="wait").__aenter__() for _ in range(publishers)
        ]
        for job in jobs:
            await job.ready()
        start = time.perf_counter()
        await asyncio.gather(*(send(job, names, count, tensor) for job in jobs))
        seconds = time.perf_counter() - start
        for job in jobs:
            assert job.counters().sent == count
            await job.__aexit__(None, None, None)
        print(seconds, flush=True)


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*sys.argv[2:])
    asyncio.run(result)
