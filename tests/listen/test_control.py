import asyncio
from contextlib import AsyncExitStack

import numpy as np
import pytest

import dbgstream
from dbgstream import Client, Listener, Name, Publisher, connect_sync
from tests.support import eventually, soon


async def test_status_shows_jobs_and_rules(control, listener):
    rule = await control.watch("a*", when=" AbsMax>1e4 ", every=2, slot=0, op="Op", run="r", rank=0)
    assert rule.when == "absmax > 10000"
    async with Publisher(listener.url, run="r") as pub:
        pub.step(5)
        await pub.publish("x", 1)
        pub.note("notice", {"text": "x is compiled away"})
        await pub.flush()
        status = await control.status()
    (job,) = status.jobs
    assert (job.run, job.rank, job.step, job.received, job.connected) == ("r", 0, 5, 1, True)
    assert (job.protocol, job.notices) == ("native", ("x is compiled away",))
    assert (status.rules, status.urls, status.record) == ((rule,), listener.urls, None)

    async def has_left():
        return not (await control.status()).jobs[0].connected

    await eventually(has_left)


async def test_names_include_those_never_opened(control, listener):
    declared = Name("b", 1, dtype="int8", shape=(-1, 3), kind="Add", inputs=("a", "^c"))
    async with Publisher(listener.url, run="r") as pub:
        await pub.tap("a", np.zeros((2, 3), "f"))
        pub.declare([declared, *(Name(f"many/{number}") for number in range(3000))])
        pub.is_open("guarded")
    names = await control.names()
    assert names[0] == Name("a", dtype="float32", shape=(2, 3), run="r")
    assert (names[1].inputs, names[1].shape, names[1].kind) == (("a", "^c"), (-1, 3), "Add")
    assert (len(names), names[-1].name, names[-1].shape) == (3003, "guarded", None)
    assert len(await control.names("many/*9")) == 300
    assert await control.names(run="other") == []


async def test_watch_names_the_jobs_that_have_not_confirmed(listener):
    dbg = await asyncio.to_thread(connect_sync, listener.url, run="frozen", rank=1)
    async with Publisher(listener.url, run="lively"):
        with dbg._gates.lock:  # its sender cannot apply a rule
            rule = await listener.watch("x")
    await asyncio.to_thread(dbg.close)
    assert rule.unconfirmed == ("frozen rank 1",)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"pattern": ""}, "pattern is empty"),
        ({"pattern": None}, "pattern must be text"),
        ({"mode": "all"}, "unknown mode"),
        ({"when": "__import__('os')"}, "cannot read the condition"),
        ({"when": "median > 1"}, "unknown statistic"),
        ({"every": 0}, "every must be"),
    ],
)
async def test_a_bad_rule_is_refused_with_its_cause(control, arguments, cause):
    with pytest.raises(dbgstream.InvalidArgument, match=cause):
        await control.watch(**{"pattern": "x", **arguments})
    assert (await control.status()).rules == ()


async def test_unwatching_twice_says_so(control):
    rule = await control.watch("x")
    await control.unwatch(rule)
    with pytest.raises(dbgstream.NotFound, match=f"no rule {rule.id}"):
        await control.unwatch(rule)


async def test_a_listener_that_keeps_nothing_says_so(control):
    with pytest.raises(dbgstream.Unsupported, match="record= or history="):
        await control.runs()


@pytest.mark.parametrize("keeps", ["record", "history"])
async def test_the_past_reads_alike_here_and_from_a_client(tmp_path, keeps):
    async with AsyncExitStack() as stack:
        options = {"record": tmp_path} if keeps == "record" else {"history": 64 << 20}
        listener = await stack.enter_async_context(Listener(0, **options))
        client = await stack.enter_async_context(Client(listener.url, token=listener.token))
        async with Publisher(listener.url, run="r") as pub:
            await pub.begin_run(fetches=["x"])
            for step in range(10):
                await pub.publish("x", np.full(50_000, np.nan if step == 7 else step))
                pub.note("mine", {"loss": float("inf")}, b"\x00")
                pub.step()
        for control in (listener, client):

            async def steps(control=control, **query):
                return [event.step async for event in control.events(**query)]

            assert await steps() == list(range(10))
            assert await steps(step=range(2, 9, 3), reverse=True, limit=2) == [8, 5]
            assert await steps(nonfinite=True) == await steps(step=7) == [7]
            assert await steps(name="*") == await steps(rank=1) == []
            (event,) = [event async for event in control.events(step=3, values=False)]
            assert (event.value, event.missing, event.stats.mean) == (None, "not loaded", 3)
            (note,) = await control.notes("mine", step=4)
            assert (note.data, note.blob, note.run) == ({"loss": float("inf")}, b"\x00", "r")
            assert (await control.notes("run"))[0].data["output_names"] == ["x"]
            (run,) = await control.runs()
            assert (run.run, run.ranks, run.last_step, run.events) == ("r", (0,), 9, 10)


async def test_many_rules_reach_a_job_that_comes_later():
    rules = [dbgstream.Rule(f"block{number}/*") for number in range(1000)]
    async with Listener(0, rules=rules) as listener, Publisher(listener.url) as pub:
        await pub.ready()
        assert all(pub.is_open(f"block{number}/out") for number in range(1000))
        assert not pub.is_open("block1000/out")


async def test_a_rule_of_the_last_listener_does_not_remove_one_of_the_next():
    async with AsyncExitStack() as stack:
        async with Listener(0, token="the-same-for-both") as old:
            client = await stack.enter_async_context(Client(old.url, token=old.token))
            stale = await client.watch("mine")
        async with Listener(old.port, token=old.token) as new, new.breakpoints("loss") as pauses:
            assert pauses.rule.id == stale.id
            for control in (client, new):
                with pytest.raises(dbgstream.NotFound, match="restarted"):
                    await control.unwatch(stale)
            assert (await new.status()).rules == (pauses.rule,)


async def test_a_cancelled_watch_leaves_no_rule(control, listener, monkeypatch):
    waiting = asyncio.Event()

    async def never_confirmed(rule):
        waiting.set()
        await asyncio.Future()

    async def has_no_rule():
        return not (await listener.status()).rules

    monkeypatch.setattr(listener._hub.rulebook, "confirm", never_confirmed)
    watching = asyncio.create_task(control.watch("*", mode="break"))
    await soon(waiting.wait())
    assert not await has_no_rule()
    watching.cancel()
    await eventually(has_no_rule)
