"""Large tensors from the async face. benchmarks/serving.py measures how long the loop waits."""

import asyncio
import threading

import numpy as np
import pytest

from dbgstream import Publisher
from dbgstream._publish.sample import Sample
from tests.support import eventually, names_so_far, soon

BASE = np.random.default_rng(0).random((3, 1100, 700), "f")


class Foreign:
    """Lends its memory, as another library's tensor does."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array[...]


@pytest.mark.parametrize("shared_memory", [True, False])
async def test_every_layout_arrives_as_it_was_when_tapped(listener, events, shared_memory):
    await listener.watch("x", mode="values", when="max > 0.5")
    async with Publisher(listener.url, shared_memory=shared_memory) as pub:
        await pub.ready()
        for value in (BASE.copy(), BASE.copy().T, BASE.astype(">f8"), list(BASE.copy())):
            expected = np.array(value)
            with pub.request("big"):
                assert await pub.tap("x", value) is value
            value[0][...] = -1
            event = await soon(anext(events))
            assert np.array_equal(event.value, expected) and event.request == "big"
            assert not event.value.flags.writeable
        await pub.tap("x", BASE / 4)
        assert await names_so_far(pub, events) == []


@pytest.mark.parametrize("array", [BASE, BASE.T, BASE.ravel(), BASE.reshape(2, -1)[:, ::2]])
async def test_another_librarys_memory_is_copied_between_turns(array):
    sample, turns = Sample(Foreign(array), strict=True), 0
    loading = asyncio.create_task(sample.load(copiers=None))
    while not loading.done():
        await asyncio.sleep(0)
        turns += 1
    assert turns > array.nbytes >> 20
    assert np.array_equal(sample.array(), array) and not np.shares_memory(sample.array(), array)


async def test_memory_that_moves_meanwhile_is_read_from_its_new_place():
    value = Foreign(BASE)
    sample = Sample(value, strict=True)
    loading = asyncio.create_task(sample.load(copiers=None))
    await asyncio.sleep(0)
    value.array = BASE[1] + 1
    await loading
    assert np.array_equal(sample.array(), value.array)


async def test_a_tap_that_is_cancelled_during_its_copy_sends_nothing(pub, events, monkeypatch):
    began, go_on, snapshot = threading.Event(), threading.Event(), Sample.snapshot

    def slow_snapshot(*arguments):
        began.set()
        go_on.wait(20)
        return snapshot(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Sample, "snapshot", slow_snapshot)
        publishing = asyncio.create_task(pub.publish("x", BASE))
        await eventually(began.is_set)
        publishing.cancel()
        await asyncio.wait([publishing])
    go_on.set()
    await eventually(lambda: not pub.counters().queued_bytes)
    assert await names_so_far(pub, events) == []


async def test_taps_that_the_close_overtakes_return_and_are_counted(listener):
    await listener.watch("x", mode="values")
    async with Publisher(listener.url) as pub:
        await pub.ready()
        pub._next_turn = np.inf  # so that each tap gets as far as its copy in one turn
        taps = [asyncio.create_task(pub.tap("x", BASE)) for _ in range(6)]
        await asyncio.sleep(0)
    assert all(value is BASE for value in await soon(asyncio.gather(*taps)))
    counters = pub.counters()
    assert (counters.sent + counters.dropped, counters.queued_bytes) == (6, 0)
