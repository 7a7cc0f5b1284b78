"""Requests to a job's trap, jobs held at a fault, and skips at a pause."""

import asyncio
import os
import threading
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

import numpy as np
import pytest

import dbgstream
from dbgstream import Client, Listener, connect_sync
from dbgstream._core.finding import Exhibit
from dbgstream._core.policies import TrapRequest
from dbgstream._listen import control_service, registry, traps
from dbgstream._listen.native import NativeService
from tests.faults.accounting import eventually
from tests.faults.raw import raw_job
from tests.support import free_port, soon
from tests.trapped import TENSORS, be_held, finding, take_trap_requests


@pytest.fixture(autouse=True)
def no_gathering(monkeypatch):
    monkeypatch.setattr(traps, "_GATHERING_SECONDS", 0)


@pytest.fixture
async def connect(listener):
    async with AsyncExitStack() as stack:

        async def open_job(url=None, run="r", rank=0):
            dbg = await asyncio.to_thread(
                connect_sync, url or listener.url, run=run, rank=rank, close_timeout=1
            )
            stack.push_async_callback(asyncio.to_thread, dbg.close)
            if url is None:
                await asyncio.to_thread(dbg.ready)
            return dbg

        yield open_job


@pytest.fixture
async def hold(connect):
    """Holds a job in a thread, which ends with the test at the latest."""
    over, jobs = threading.Event(), []

    def start(dbg, *arguments, **options):
        work = asyncio.to_thread(be_held, dbg, *arguments, **{"until": over, **options})
        jobs.append(asyncio.create_task(work))
        return jobs[-1]

    yield start
    over.set()
    await asyncio.gather(*jobs)


async def next_fault(control, **filters):
    async with aclosing(control.faults(**filters)) as faults:
        return await soon(anext(faults))


async def test_each_job_answers_a_request_for_itself(listener, control, connect):
    requests = take_trap_requests(await connect(run="willing"))
    take_trap_requests(await connect(run="refusing"), "it cannot be made safe")
    (await connect(run="failing")).adapter.on_trap_request(lambda request: 1 / 0)
    await connect(run="bare")
    async with raw_job(listener.url):  # speaks version 1
        answers = await control.set_trap(on_fault="skip")
    assert {a.run: (a.outcome, a.reason, a.trap) for a in answers} == {
        "willing": ("applied", "", "skip"),
        "refusing": ("refused", "it cannot be made safe", None),
        "failing": ("refused", "it failed: ZeroDivisionError('division by zero')", None),
        "bare": ("no model", "", None),
        "raw": ("too old", "", None),
    }
    job = (await control.status()).jobs[0]
    assert (job.trap, job.skipped) == ("skip", 3)
    (lifted,) = await control.set_trap(False, run="willing")
    assert (lifted.outcome, lifted.trap) == ("applied", None)
    assert requests == [TrapRequest(True, "skip"), TrapRequest(False)]


async def test_a_frozen_job_is_not_said_to_have_applied_a_request(listener, monkeypatch):
    monkeypatch.setattr(traps, "_ANSWER_SECONDS", 0.01)
    async with raw_job(listener.url, version=2):
        assert [answer.outcome for answer in await listener.set_trap()] == ["unanswered"]


@pytest.mark.parametrize(
    "arguments", [{"on_fault": "skp"}, {"on": "skip"}, {"on": False, "on_fault": "skip"}]
)
async def test_a_mistaken_request_is_refused(control, arguments):
    with pytest.raises(dbgstream.InvalidArgument):
        await control.set_trap(**arguments)


async def test_a_listener_from_before_traps_says_so(monkeypatch, connect, hold, caplog):
    handlers = NativeService.handlers
    monkeypatch.setattr(control_service, "trap_handlers", lambda traps: {})
    monkeypatch.setattr(
        NativeService,
        "handlers",
        lambda self: {k: v for k, v in handlers(self).items() if "Fault" not in k},
    )
    async with Listener(0) as old, Client(old.url, token=old.token) as client:
        with pytest.raises(dbgstream.Unsupported, match="too old"):
            await client.set_trap()
        with pytest.raises(dbgstream.Unsupported, match="too old"):
            await next_fault(client)
        hold(await connect(old.url))
        await eventually(lambda: "too old to show a job that is held" in caplog.text)


@asynccontextmanager
async def findable_listener():
    path = registry.new_socket()
    try:
        with registry.announced(registry.Entry(os.getpid(), str(path))):
            async with Listener(None, socket=path) as listener:
                yield listener
    finally:
        registry.remove_socket(path)


async def test_an_old_listener_among_several_matters_only_to_its_own_jobs(monkeypatch, connect):
    async with findable_listener() as new:
        monkeypatch.setattr(control_service, "trap_handlers", lambda traps: {})
        async with findable_listener() as old, Client() as client:
            dbg = await connect(new.url, run="new")
            take_trap_requests(dbg)
            await asyncio.to_thread(dbg.ready)
            assert [answer.outcome for answer in await client.set_trap()] == ["applied"]
            await asyncio.to_thread((await connect(old.url, run="old")).ready)
            assert [answer.outcome for answer in await client.set_trap(run="new")] == ["applied"]
            with pytest.raises(dbgstream.Unsupported, match="too old"):
                await client.set_trap()


async def test_faults_go_on_when_a_held_launch_ends_before_its_turn(connect, hold):
    async with findable_listener() as first, AsyncExitStack() as ending:
        second = await ending.enter_async_context(findable_listener())
        async with findable_listener() as third, Client() as client:
            for run, listener in {"a": first, "b": second, "c": third}.items():
                hold(await connect(listener.url, run=run))
                await next_fault(listener)
            async with aclosing(client.faults()) as faults:
                runs = [(await soon(anext(faults))).status.run]
                await ending.aclose()
                runs.append((await soon(anext(faults))).status.run)
    assert runs == ["a", "c"]


@pytest.mark.parametrize("decision", ["skip", "continue", "stop"])
async def test_look_and_decide(control, connect, hold, decision):
    large, threads = np.arange(1 << 20, dtype=np.float32), set()

    def lookup(name):
        threads.add(threading.current_thread().name)
        return 1 / 0 if name == "broken" else {**TENSORS, "large": large}.get(name)

    job = hold(await connect(rank=2), lookup=lookup, seconds=100)
    fault = await next_fault(control)
    assert fault.finding == finding(run="r", rank=2)
    (status,) = (await control.status()).faults
    assert (status.run, status.step, status.ranks) == ("r", 5, (2,))
    assert 0 < status.seconds_left <= 100
    events = await asyncio.gather(fault.tensor("large"), fault.tensor("w/grad"))
    np.testing.assert_array_equal(events[0].value, large, strict=True)
    np.testing.assert_array_equal(events[1].value, TENSORS["w/grad"], strict=True)
    assert (events[1].name, events[1].run, events[1].rank, events[1].step) == ("w/grad", "r", 2, 5)
    assert len(threads) == 1 and "dbgstream" not in threads
    with pytest.raises(dbgstream.NotFound, match="no tensor 'v'"):
        await fault.tensor("v")
    with pytest.raises(dbgstream.Unsupported, match="ZeroDivisionError"):
        await fault.tensor("broken")
    with pytest.raises(dbgstream.InvalidArgument):
        await fault.decide("pause")
    await fault.decide(decision)
    assert await soon(job) == await fault.wait_ended() == decision
    assert (await control.status()).faults == ()
    with pytest.raises(dbgstream.PauseEnded, match=decision):
        await fault.decide("skip")


async def test_a_choice_that_did_not_win_is_not_confirmed(control, connect, hold):
    hold(await connect(), overrule="stop")
    with pytest.raises(dbgstream.PauseEnded, match="the decision was `stop`"):
        await (await next_fault(control)).decide("continue")


async def test_the_end_of_a_hold_is_told(control, connect, hold):
    dbg, deadline = await connect(), threading.Event()
    hold(dbg, until=deadline)
    fault = await next_fault(control)
    deadline.set()
    assert await soon(fault.wait_ended()) == "skip"
    with dbg.adapter.hold(finding(6), 60, TENSORS.get):
        fault = await next_fault(control)
    assert await soon(fault.wait_ended()) is None


@pytest.mark.parametrize("cause", ["received", "unseen"])
async def test_ranks_at_one_step_are_one_fault(control, connect, hold, monkeypatch, cause):
    monkeypatch.setenv("DBGSTREAM_LAUNCH", "one")
    ranks = [hold(await connect(rank=0), finding(cause=cause), {"w": np.zeros(1)}.get)]
    ranks.append(hold(await connect(rank=1), lookup={"w": np.ones(1)}.get))
    other = hold(await connect(run="other"))

    async def all_held():
        return sum(len(fault.ranks) for fault in (await control.status()).faults) == 3

    await eventually(all_held)
    fault = await next_fault(control, run="r")
    assert (fault.status.ranks, fault.finding.rank) == ((0, 1), 1)
    assert [(await fault.tensor("w", rank=rank)).value for rank in (0, 1, None)] == [0, 1, 1]
    await fault.decide("stop")
    assert await soon(asyncio.gather(*ranks)) == ["stop", "stop"]
    assert not other.done()


async def test_a_hold_outlasts_listeners_and_clients(connect, hold):
    port = free_port()
    dbg = await connect(f"grpc://127.0.0.1:{port}")
    assert not dbg.adapter.save("input", np.full(2, 9.0), 5)
    job = hold(dbg, finding(evidence=(Exhibit("input", "float64", (2,), None),)))
    async with Listener(port, history=1 << 20) as first:
        async with Client(first.url, token=first.token) as client:
            fault = await next_fault(client)
            await asyncio.to_thread(dbg.flush)
            assert (await fault.tensor("input")).value.tolist() == [9, 9]
        assert (await first.status()).faults
    async with Listener(port) as second:
        fault = await next_fault(second)
        assert not job.done()
        await fault.decide("continue")
    assert await soon(job) == "continue"
    assert [fault async for fault in second.faults()] == []


async def test_skip_at_a_pause(control, connect):
    dbg, answers, threads = await connect(), ["the update is done", None], []

    def skip():
        threads.append(threading.current_thread())
        return answers.pop(0)

    def tap():
        dbg.tap("x", 1.0)
        return threading.current_thread()

    async with control.breakpoints("x") as pauses:
        job = asyncio.create_task(asyncio.to_thread(tap))
        pause = await soon(anext(pauses))
        assert not pause.can_skip
        with pytest.raises(dbgstream.Unsupported, match="cannot skip"):
            await pause.skip()
        await pause.resume()
        await soon(job)
        dbg.adapter.on_skip_request(skip)
        job = asyncio.create_task(asyncio.to_thread(tap))
        pause = await soon(anext(pauses))
        with pytest.raises(dbgstream.Unsupported, match="the update is done"):
            await pause.skip()
        assert not (pause.ended or job.done())
        await pause.skip()
        assert pause.ended and threads == [await soon(job)] * 2
