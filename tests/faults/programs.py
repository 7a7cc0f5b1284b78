"""What the tests' processes run: `python -m tests.faults.programs FUNCTION JSON_ARGUMENTS`."""

import asyncio
import atexit
import gc
import itertools
import json
import logging
import multiprocessing
import os
import random
import resource
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

import dbgstream
from tests.faults.accounting import (
    EVERYTHING,
    LARGE,
    MEDIUM,
    SMALL,
    descriptors,
    memory,
    numbered,
    rings,
)


def say(message):
    print(json.dumps(message), flush=True)


def wait_for_nudge():
    sys.stdin.readline()


def listen(spare_memory=None, **options):
    """`spare_memory` caps its address space at that much more than it has when it is ready."""

    async def serve():
        async with dbgstream.Listener(rules=EVERYTHING, **options) as listener:
            nudged = asyncio.Event()
            asyncio.get_running_loop().add_reader(sys.stdin, nudged.set)
            if spare_memory:
                resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + spare_memory,) * 2)
            say(listener.url)
            await nudged.wait()

    asyncio.run(serve())


def emit_and_exit(url, connects, count=1, size=SMALL, **options):
    """Never closes. Says how long the exit took, and its counters at the very end."""
    atexit.register(lambda: say({"seconds": time.monotonic() - left, **asdict(dbg.counters())}))
    dbg = dbgstream.connect_sync(url, **options)
    if connects:
        dbg.ready()
    say("started")
    wait_for_nudge()
    for number in range(count):
        dbg.tap("x", numbered(number, size), iteration=number, gated=False)
    say("tapped")
    left = time.monotonic()


def tap_until_stopped(url, size=SMALL, **options):
    """Ctrl-C ends its loop, but not the program."""
    with dbgstream.connect_sync(url, **options) as dbg:
        dbg.ready()
        try:
            say("ready")
            for number in itertools.count():
                dbg.tap("x", numbered(number, size), iteration=number)
        except KeyboardInterrupt:
            dbg.publish("last", number)
    say({"interrupted": number, **asdict(dbg.counters())})


def tap_asynchronously(url):
    async def main():
        async with dbgstream.Publisher(url) as publisher:
            await publisher.ready()
            say("ready")
            for number in itertools.count():
                await publisher.tap("x", numbered(number), iteration=number)

    with suppress(KeyboardInterrupt):
        asyncio.run(main())
    say("interrupted")


def stream_in_rounds(url, count, **options):
    with dbgstream.connect_sync(url, on_full="wait", **options) as dbg:
        dbg.ready()
        for start in itertools.count(0, count):
            wait_for_nudge()
            for number in range(start, start + count):
                dbg.tap("x", numbered(number, SMALL if number % 500 else MEDIUM), iteration=number)
                if number % 100 == 0:
                    dbg.step()
            dbg.flush()
            say(asdict(dbg.counters()))


def abandon_tasks(record):
    """`asyncio.run` then cancels every task at once, the package's own among them."""

    async def stream():
        async with (
            dbgstream.Listener(0, record=record) as listener,
            dbgstream.Publisher(listener.url, close_timeout=0.1) as publisher,
        ):
            for number in itertools.count():
                await publisher.publish("x", numbered(number, MEDIUM), iteration=number)

    def write_slowly(recorder, items):
        writing.set()
        time.sleep(0.2)
        write(recorder, items)

    async def main():
        task = asyncio.create_task(stream())
        await asyncio.to_thread(writing.wait)
        assert not task.done()

    from dbgstream._store import Recorder

    writing, write = threading.Event(), Recorder.write_batches
    Recorder.write_batches = write_slowly
    asyncio.run(main())
    say([thread.name for thread in threading.enumerate()])


def be_interrupted_often(url, times):
    """As a notebook is, at any instruction of a tap."""
    armed = False

    def interrupt(*_):
        nonlocal armed
        if armed:
            armed = False
            raise KeyboardInterrupt

    def tap_until_interrupted():
        nonlocal armed
        armed = True
        while armed:
            number = next(numbers)
            dbg.tap("x", numbered(number, 9000 if number % 2 else 4), iteration=number)

    signal.signal(signal.SIGALRM, interrupt)
    numbers = itertools.count()
    with dbgstream.connect_sync(url, max_bytes=1 << 20) as dbg:
        dbg.ready()
        signal.setitimer(signal.ITIMER_REAL, 3e-4, 3e-4)
        for _ in range(times):
            with suppress(KeyboardInterrupt):
                tap_until_interrupted()
        signal.setitimer(signal.ITIMER_REAL, 0)
        dbg.flush(timeout=20)
        say(asdict(dbg.counters()))


def tap_from_a_signal_handler(url, times):
    inner, outer = [0], 0

    def handle(*_):
        inner[0] += 1
        dbg.tap("inner", value)
        signal.setitimer(signal.ITIMER_REAL, 5e-5 * (inner[0] < times))

    value = numbered(0, 4000)
    signal.signal(signal.SIGALRM, handle)
    with dbgstream.connect_sync(url) as dbg:
        dbg.ready()
        signal.setitimer(signal.ITIMER_REAL, 1e-4)
        while inner[0] < times:
            dbg.tap("outer", value)
            outer += 1
        dbg.flush(timeout=20)
    say({"offered": inner[0] + outer, **asdict(dbg.counters())})


def wait_in_a_signal_handler(url):
    """As a job does that is told to stop. The signal comes at each call within a tap."""
    outcomes = set()

    def handle(*_):
        try:
            dbg.flush()
            outcomes.add("flushed")
        except dbgstream.Error as error:
            outcomes.add(str(error))
            dbg.close()

    def trace(frame, event, _):
        if event == "c_call" and "dbgstream" in frame.f_code.co_filename:
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, handle)
    dbg = dbgstream.connect_sync(url)
    dbg.ready()
    sys.setprofile(trace)
    dbg.tap("x", numbered(0, MEDIUM), iteration=0)
    sys.setprofile(None)
    say(sorted(outcomes))


def _work_like_a_data_loader(dbg, url, rank):
    for number in range(50):
        dbg.tap("worker", numbered(number, LARGE if number == 7 else SMALL), gated=False)
        dbg.note("worker", {})
        dbg.step()
        gc.collect(0)
    assert not dbg.is_open("x")
    for strict in (dbg.flush, dbg.ready, lambda: dbg.publish("worker", 1)):
        with suppress(dbgstream.Closed):
            strict()
            raise AssertionError("a strict call succeeded in the child")
    dbg.close()
    gc.collect()
    with dbgstream.connect_sync(url, run="own", rank=rank) as own:
        own.publish("x", numbered(rank), iteration=rank)


def fork_workers(url, count):
    """Forks while its sender is busy and another thread is tapping."""
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    dbg = dbgstream.connect_sync(url, run="parent", on_full="wait")
    dbg.ready()

    def tap_all():
        for number in range(count):
            dbg.tap("x", numbered(number, 9000), iteration=number)

    context = multiprocessing.get_context("fork")
    tapping = threading.Thread(target=tap_all)
    tapping.start()
    workers = [context.Process(target=_work_like_a_data_loader, args=(dbg, url, n)) for n in (1, 2)]
    if (child := os.fork()) == 0:
        sys.exit()  # runs the parent's exit hooks, which multiprocessing skips
    for worker in workers:
        worker.start()
    for each in (tapping, *workers):
        each.join()
    say([os.waitpid(child, 0)[1], *(worker.exitcode for worker in workers)])


def leave_an_orphan(url=None, **options):
    """As a job, or else as a listener. The child outlives it."""
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)

    async def main():
        async with dbgstream.Publisher(url) if url else dbgstream.Listener(**options) as either:
            if url:
                await either.publish("x", numbered(0, LARGE))
                await either.flush()
            if os.fork() == 0:
                say({"url": either.urls[0], "orphan": os.getpid()})
                signal.pause()
            await asyncio.Event().wait()

    asyncio.run(main())


def _host_state():
    loggers = logging.getLogger(), logging.getLogger("dbgstream"), logging.getLogger("asyncio")
    return {
        "logging": [(each.level, list(each.handlers), each.propagate) for each in loggers],
        "warnings": (list(warnings.filters), warnings.showwarning),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "random": (random.getstate(), repr(np.random.get_state()[1:]), np.geterr()),
        "hooks": (sys.excepthook, threading.excepthook, sys.getswitchinterval(), gc.isenabled()),
        "environment": (dict(os.environ), os.getcwd(), os.umask(0o022)),
        "holdings": (threading.enumerate(), descriptors(), rings()),
    }


def compare_host_state(url):
    """`import dbgstream` is lazy, so the publisher is loaded between the two looks."""
    os.umask(0o022)
    before = _host_state()
    with dbgstream.connect_sync(url) as dbg:
        dbg.ready()
        for number in range(300):  # while the sender encodes its messages
            warnings.filterwarnings("ignore", f"filter {number}")
            before["warnings"][0].insert(0, warnings.filters[0])
            dbg.tap(f"x{number}", np.float32([np.nan, 1e38, np.inf]))
            dbg.tap("large", numbered(number, 9000))
            dbg.flush()
    after = _host_state()
    say([what for what in before if before[what] != after[what]])


def flood(url, size, count, vary=False, **options):
    """Says how its memory grew. With `vary`, no tap can reuse what the one before worked out."""
    with dbgstream.connect_sync(url, close_timeout=0, **options) as dbg:
        value = numbered(0, size)
        dbg.publish("x", numbered(0))
        dbg.flush()
        say("ready")
        wait_for_nudge()
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = memory("VmRSS")
        for number in range(count):
            dbg.tap("x", value[number % 2 if vary else 0 :], iteration=number, gated=False)
        say({"peak": memory("VmHWM") - before, **asdict(dbg.counters())})


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
