"""Tensors that prove their own integrity, and the ledgers that every fault is checked with."""

import asyncio
import gc
import os
import threading
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from dbgstream import Rule
from dbgstream._wire import forks

DEADLINE = 60
EVERYTHING = [Rule("*", "values")]
# In elements: inside a batch, in the ring, and cut over several messages.
SMALL, MEDIUM, LARGE = 16, 20_000, 700_000


def numbered(number, size=SMALL):
    """Every element depends on its number and its position. Send it with `iteration=number`."""
    return np.arange(size, dtype=np.uint32) * np.uint32(2654435761) + np.uint32(number)


async def tap_numbers(publisher, numbers, size=SMALL, **options):
    for number in numbers:
        value = numbered(number, size)
        assert await publisher.tap("x", value, iteration=number, **options) is value


def intact_numbers(events):
    """The events' numbers, if none is repeated, out of order, or wrong in any byte."""
    numbers = []
    for event in events:
        assert event.value.dtype == np.uint32
        assert np.array_equal(event.value, numbered(event.iteration, event.value.size)), event
        numbers.append(event.iteration)
    assert all(a < b for a, b in pairwise(numbers)), "repeated or out of order"
    return numbers


async def eventually(question):
    """The first true answer of a plain or async function."""
    deadline = time.monotonic() + DEADLINE
    while True:
        answer = question()
        if answer := (await answer if asyncio.iscoroutine(answer) else answer):
            return answer
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.01)


async def take(events, count):
    async with asyncio.timeout(DEADLINE):
        return [await anext(events) for _ in range(count)]


async def together(*cases):
    """Runs cases that mostly wait side by side."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(case) for case in cases]
    return [task.result() for task in tasks]


def descriptors():
    found = set()
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # the listing's own
            found.add((number, os.fstat(number).st_ino))
    return found


def rings(pid="self"):
    """A process's mappings of shared rings, as lines of its memory map."""
    with suppress(FileNotFoundError), open(f"/proc/{pid}/maps") as lines:
        return [line for line in lines if "dbgstream-ring" in line]
    return []


def ring_files(pid="self"):
    found = []
    for path in Path(f"/proc/{pid}").glob("fd/*"):
        with suppress(FileNotFoundError):
            found += [path] * ("dbgstream-ring" in os.readlink(path))
    return found


def memory(field, pid="self"):
    """In bytes: `RssAnon` is private memory, `VmRSS` all, and `VmHWM` its peak."""
    with open(f"/proc/{pid}/status") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


def _holdings():
    registered = set(forks.not_for_children)
    return asyncio.all_tasks() | set(threading.enumerate()) | descriptors() | registered


@contextmanager
def without_collector():
    """So that it cannot close what was forgotten."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@asynccontextmanager
async def no_leaks():
    with without_collector():
        before, mapped = _holdings(), set(rings())
        yield
        for _ in range(3):  # asyncio closes a transport's socket in a later pass
            await asyncio.sleep(0)
        assert _holdings() - before == set()
        assert set(rings()) <= mapped
