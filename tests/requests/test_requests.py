"""Requests from a publisher to a listener: steps, labels, rules and pauses."""

import asyncio
import contextvars
import queue
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import dbgstream
from dbgstream import InvalidArgument, Publisher
from tests.support import eventually, names_so_far, soon, take


async def handle(pub, id, value=0.0, names=("a", "b")):
    with pub.request(id):
        for name in names:
            await asyncio.sleep(0)
            value = await pub.tap(name, np.full(2, value))
            value = value[0]
        return value


async def test_concurrent_requests_each_have_a_step_and_a_label(pub, control):
    async with control.subscribe("*", mode="values") as events:
        await pub.tap("outside", 0)
        await asyncio.gather(*(handle(pub, f"r{n}", n) for n in range(50)))
        pub.step()
        await pub.tap("outside", 0)
        first, *inside, last = await take(events, 102)
    assert all(event.request == f"r{event.value[0]:.0f}" for event in inside)
    assert {(e.request, e.step) for e in inside} == {(f"r{n}", n + 1) for n in range(50)}
    assert [(e.request, e.step) for e in (first, last)] == [(None, 0), (None, 51)]


async def test_a_request_keeps_its_step_nests_and_belongs_to_one_publisher(pub):
    other = Publisher([])
    with pub.request("outer") as outer:
        pub.step()
        pub.step(99)
        async with pub.request() as inner:
            assert (pub.current_request, pub.current_step) == (inner.id, 2)
            assert (other.current_request, other.current_step) == (None, 0)
        with other.request("theirs"):
            assert (pub.current_request, pub.current_step) == ("outer", outer.step)
        with pytest.raises(dbgstream.Closed, match="in use"), outer:
            pass
    assert (pub.current_request, pub.current_step) == (None, 0)
    assert inner.id != pub.request().id


def test_a_request_may_end_in_another_context_than_it_began_in():
    pub, stack, context = Publisher([]), ExitStack(), contextvars.copy_context()
    context.run(stack.enter_context, pub.request("a"))
    stack.close()
    assert pub.current_request is None


async def test_rules_and_subscriptions_select_by_request(pub, control, events):
    async with control.subscribe("a", mode="values", request="checkout-*") as chosen:
        await control.watch("b", request=7)
        await pub.tap("a", 0)
        for id in ("search-1", "checkout-1", 7, 77, "checkout-2"):
            await handle(pub, id)
        assert [e.request for e in await take(chosen, 2)] == ["checkout-1", "checkout-2"]
    seen = [(e.name, e.request, e.value is None) for e in await take(events, 3)]
    assert seen == [("a", "checkout-1", False), ("b", "7", True), ("a", "checkout-2", False)]
    assert await names_so_far(pub, events) == []


async def test_every_samples_whole_requests(pub, listener, events):
    await listener.watch("*", every=5)
    await asyncio.gather(*(handle(pub, n) for n in range(1, 21)))
    seen = sorted((int(event.request), event.name) for event in await take(events, 8))
    assert seen == [(n, name) for n in (5, 10, 15, 20) for name in "ab"]
    assert await names_so_far(pub, events) == []


async def test_answers_of_is_open_can_be_cached_by_the_epoch(pub, listener):
    await listener.watch("a", request="x*")
    await listener.watch("b", every=2)
    answers = {pub.gate_epoch: (pub.is_open("a"), pub.is_open("b"))}
    for id in ["x1", "x2", "y1", "y2"] * 3:
        with pub.request(id) as request:
            answer = pub.is_open("a"), pub.is_open("b")
            assert answer == (id[0] == "x", request.step % 2 == 0)
            assert answers.setdefault(pub.gate_epoch, answer) == answer
    assert len(answers) == 5


async def test_threads_and_pools_work_for_the_request_that_gave_them_the_work(
    listener, events, blocking
):
    await listener.watch("*")
    loop = asyncio.get_running_loop()
    pub = blocking
    with ThreadPoolExecutor(1) as pool:
        for id in ("a", "b"):
            with pub.request(id):
                await asyncio.to_thread(pub.tap, "to_thread", 0)
                await loop.run_in_executor(pool, pub.tap, "pool", 0)
                thread = threading.Thread(target=pub.tap, args=("thread", 0))
                thread.start()
            thread.join()
        await loop.run_in_executor(pool, pub.tap, "pool", 0)
        seen = [(event.name, event.request, event.step) for event in await take(events, 7)]
    ways = "to_thread", "pool", "thread"
    assert seen == [(way, *r) for r in (("a", 1), ("b", 2)) for way in ways] + [("pool", None, 0)]


def test_a_worker_that_one_request_starts_does_not_label_later_work():
    pub, jobs, answers = Publisher([]), queue.Queue(), queue.Queue()

    def work():
        while jobs.get():
            answers.put(pub.current_request)

    worker = threading.Thread(target=work, daemon=True)
    with pub.request("first"):
        worker.start()
        jobs.put(True)
        assert answers.get() == "first"
    jobs.put(True)
    jobs.put(False)
    worker.join()
    assert answers.get() is None


async def test_a_pause_its_edit_and_its_steps_concern_one_request(pub, control):
    async with control.breakpoints("a", request="slow") as pauses:
        slow = asyncio.create_task(handle(pub, "slow"))
        pause = await soon(anext(pauses))
        assert [(p.request, p.step) for p in (await control.status()).pauses] == [("slow", 1)]
        assert await soon(handle(pub, "quick", 3)) == 3
        await pause.resume(np.full(2, 8.0))
        assert await soon(slow) == 8

        go_on = asyncio.Event()

        async def stepped():
            with pub.request("slow"):
                await pub.tap("a", 0)
                reached.set()
                await go_on.wait()
                await pub.tap("next", 0)

        reached, slow = asyncio.Event(), asyncio.create_task(stepped())
        await (await soon(anext(pauses))).step()
        await soon(reached.wait())
        await soon(asyncio.gather(handle(pub, "quick"), pub.tap("outside", 0)))
        go_on.set()
        pause = await soon(anext(pauses))
        assert (pause.event.name, pause.event.request) == ("next", "slow")
    await soon(slow)


async def test_only_so_many_requests_pause_at_once(listener):
    async with Publisher(listener.url, max_paused_requests=3) as pub:
        await pub.ready()
        async with listener.breakpoints("a") as pauses:
            running = [asyncio.create_task(handle(pub, n)) for n in range(10)]
            held = await take(pauses, 3)
            await eventually(lambda: sum(task.done() for task in running) == 7)
            await pub.flush()
            (job,) = (await listener.status()).jobs
            assert "3 are paused" in job.notices[0]
            await held[0].resume()
            await eventually(lambda: sum(task.done() for task in running) == 8)
            running.append(asyncio.create_task(handle(pub, "later")))
            assert (await soon(anext(pauses))).event.request == "later"
        await soon(asyncio.gather(*running))


ODD_IDS = [
    "<b>'; DROP TABLE notes;--",
    '%_\\"',
    "\x1b[2J\0\n",
    "é☃😀",
    " a ",
    uuid.UUID(int=5),
    b"x",
]


async def test_any_id_is_bounded_text_and_finds_its_request(pub, control):
    ids = [*ODD_IDS, "\ud800", "x" * 256, "x" * 257, "x" * 10**6, "é" * 200]
    labels = []
    for number, id in enumerate(ids):
        with pub.request(id) as request:
            await pub.publish("x", number)
            pub.note("mine", {"number": number})
            labels.append(request.id)
    await pub.flush()
    assert labels[:7] == [*map(str, ODD_IDS[:6]), "x"]
    assert len(set(labels)) == len(ids) and max(len(label.encode()) for label in labels) == 256
    for number, id in enumerate(ids):
        (event,) = [event async for event in control.events(request=id)]
        (note,) = await control.notes("mine", request=id)
        assert (event.value, event.request) == (number, labels[number])
        assert (note.data["number"], note.request, note.step) == (number, event.request, event.step)
        assert (await control.find("x", request=id)).event.value == number


@pytest.mark.parametrize("request_", ["", ["a"], "*" * 5000])
async def test_a_bad_request_pattern_is_refused(listener, request_):
    with pytest.raises((InvalidArgument, dbgstream.LimitExceeded), match="request"):
        await listener.watch("*", request=request_)


async def test_a_rule_for_requests_opens_nothing_in_a_job_that_cannot_tell_them(listener, events):
    await listener.watch("a", mode="break", request="x")
    await listener.watch("b")
    async with Publisher(listener.url, protocol="tfdbg") as pub:
        await pub.ready()
        await soon(handle(pub, "y"))
        await pub.flush()
        assert await names_so_far(pub, events) == ["b"]
