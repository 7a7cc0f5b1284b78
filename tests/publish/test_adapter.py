"""What `publisher.adapter` gives to a framework's adapter."""

import asyncio
import time

import numpy as np
import pytest

import dbgstream
from dbgstream import Publisher, connect_sync
from dbgstream._core.events import EVIDENCE
from dbgstream._publish import adapter, sender
from tests.support import DEADLINE, free_port, soon


@pytest.fixture
async def dbg(listener):
    publisher = await asyncio.to_thread(connect_sync, listener.url, max_bytes=1 << 16)
    await asyncio.to_thread(publisher.ready)
    yield publisher
    await asyncio.to_thread(publisher.close)


async def test_evidence_arrives_past_a_breakpoint_and_a_small_queue(listener, events, dbg):
    async with listener.breakpoints("*"):
        for number in range(3):
            array = np.full(1 << 16, number)
            assert await soon(asyncio.to_thread(dbg.adapter.save, "x", array, 7))
            event = await soon(anext(events))
            assert (event.op, event.step, event.value[-1]) == (EVIDENCE, 7, number)
        await soon(asyncio.to_thread(dbg.tap, "x", 1.0, op=EVIDENCE))


def test_with_no_listener_nothing_waits_or_counts_as_saved():
    with connect_sync(
        f"grpc://127.0.0.1:{free_port()}", on_full="wait", max_bytes=1, close_timeout=0
    ) as dbg:
        assert not dbg.adapter.save("x", np.ones(9), 0)
        assert not dbg.adapter.save("y", np.ones(9), 0)
        assert not dbg.adapter.deliver(10 * DEADLINE)


async def test_a_listener_that_stands_still_is_waited_for_once(dbg, monkeypatch):
    monkeypatch.setattr(adapter, "_SAVE_SECONDS", 0.05)
    assert not dbg.adapter.save("x", np.ones(9), 0)  # this blocks the listener's loop
    monkeypatch.setattr(adapter, "_SAVE_SECONDS", 10 * DEADLINE)
    started = time.monotonic()
    assert not dbg.adapter.save("y", np.ones(9), 0)
    assert time.monotonic() - started < 5, "it waited until the connection was given up"
    assert not dbg.adapter.deliver(0.01)
    assert await asyncio.to_thread(dbg.adapter.deliver, DEADLINE)
    assert await asyncio.to_thread(dbg.adapter.save, "z", np.ones(9), 0)


async def test_triggers_tell_rules_apart_and_declare_no_name(listener, dbg):
    rules = [await listener.watch("a*"), await listener.watch("ab", slot=1)]
    assert {t.rule_id for _, t in dbg.adapter.triggers("ab", 1)} == {rule.id for rule in rules}
    assert [t.rule_id for _, t in dbg.adapter.triggers("ab", 0)] == [rules[0].id]
    await asyncio.to_thread(dbg.flush)
    assert await listener.names() == []


async def test_an_edit_that_the_job_could_not_use_is_not_offered(control, dbg):
    dbg.adapter.forbid_edits("x", 0, "DebugIdentity", "it is a summary")
    async with control.breakpoints("x") as pauses:
        tapping = asyncio.create_task(asyncio.to_thread(dbg.tap, "x", 1.0))
        pause = await soon(anext(pauses))
        assert (pause.editable, pause.read_only) == (False, "it is a summary")
        with pytest.raises(dbgstream.Unsupported, match="it is a summary"):
            await pause.resume(2.0)
        assert await pause.resume()
        assert await soon(tapping) == 1


async def test_a_sender_that_fails_says_so_and_spares_the_others(
    listener, events, tmp_path, monkeypatch, caplog
):
    def broken(*_):
        raise AttributeError("unforeseen")

    monkeypatch.setattr(sender, "FileSession", broken)
    async with Publisher([f"file://{tmp_path}", listener.url], close_timeout=0) as pub:
        with pytest.raises(dbgstream.Error, match="unforeseen"):
            await soon(pub.publish("x", 1.0))
        assert (await soon(anext(events))).name == "x"
    assert "nothing more can be sent to file://" in caplog.text
