"""Waits and assertions, through the fixtures themselves."""

import asyncio
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import dbgstream
from dbgstream.testing import BackgroundListener, Tensors
from tests.store.builders import record, tensor


async def test_what_has_arrived(dbg_publisher, dbg_tensors):
    for step in range(3):
        await dbg_publisher.tap("loss", float(step))
        await dbg_publisher.publish("a*", [step])
        dbg_publisher.step()
    assert (dbg_tensors["loss"], list(dbg_tensors)) == (2, ["loss", "a*"])
    assert "a*" in dbg_tensors and "l*" not in dbg_tensors
    assert [event.value.tolist() for event in dbg_tensors.events(step=1)] == [1, [1]]


async def test_waiting_for_a_task(dbg_publisher, dbg_tensors):
    waiting = asyncio.create_task(dbg_tensors.wait("lo*", step=1))
    await dbg_publisher.tap("loss", 5)
    assert not waiting.done()
    await dbg_publisher.tap("loss", 6, step=1)
    assert (await waiting).value == 6
    assert (await dbg_tensors.wait("loss", timeout=0)).value == 5


def test_an_unchanged_program_finds_the_listener(dbg_tensors):
    program = "import dbgstream; d = dbgstream.connect_sync(); d.ready(); d.tap('x', 7); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as child:
        assert dbg_tensors.wait_sync("x", timeout=60).value == 7
        child.communicate(b"\n")


@pytest.mark.dbgstream(watch=["dense/*", dbgstream.Rule("loss")], timeout=0.05)
async def test_failures_list_what_did_arrive(dbg_publisher, dbg_tensors):
    with pytest.raises(AssertionError, match=r"within 0\.05 s\nnothing has arrived"):
        await dbg_tensors.wait("loss")
    for name in ("shut", "dense/out", "dense/out", "loss"):
        await dbg_publisher.tap(name, np.ones((2, 3), np.float32))
    with pytest.raises(AssertionError) as failure:
        await dbg_tensors.wait("dense/otu")
    assert str(failure.value).splitlines() == [
        "no tensor matching 'dense/otu' arrived within 0.05 s",
        "did you mean 'dense/out'?",
        "these did arrive:",
        "  'dense/out': float32[2, 3], 2 in all, the last at step 0",
        "  'loss': float32[2, 3], 1 in all, the last at step 0",
    ]
    with pytest.raises(AssertionError, match=r"'loss', step=4 arrived within 0\.01 s"):
        dbg_tensors.wait_sync("loss", step=4, timeout=0.01)
    with pytest.raises(AssertionError, match="'shut' is offered, but its gate was closed"):
        dbg_tensors["shut"]
    with pytest.raises(AssertionError, match="without its value: stats only"):
        dbg_tensors["loss"]


def test_a_failure_keeps_the_slots_of_a_name_apart(dbg_sync_publisher, dbg_tensors):
    for slot in (0, 1):
        dbg_sync_publisher.tap("a", [1.0], slot=slot)
    with pytest.raises(AssertionError) as failure:
        dbg_tensors.wait_sync("a:1", timeout=0.01)
    assert str(failure.value).splitlines()[1:] == [
        "patterns leave out the slot: use 'a', slot=1",
        "these did arrive:",
        "  'a': float64[1], 1 in all, the last at step 0",
        "  'a:1': float64[1], 1 in all, the last at step 0",
    ]


@pytest.mark.dbgstream(watch=dbgstream.Rule("*", "stats"))
def test_no_nan_anywhere(dbg_sync_publisher, dbg_tensors):
    dbg_sync_publisher.tap("mask", [0, -np.inf])
    dbg_tensors.assert_no_nan()
    with pytest.raises(AssertionError, match=r"'mask' at step 0: 0 NaN, 0 \+inf, 1 -inf"):
        dbg_tensors.assert_finite()
    for number in range(25):
        dbg_sync_publisher.tap(f"layer{number}", [np.nan, 1], step=3)
    dbg_tensors.assert_no_nan(step=0)
    with pytest.raises(AssertionError) as failure:
        dbg_tensors.assert_no_nan()
    lines = str(failure.value).splitlines()
    assert lines[1].startswith("  'layer0' at step 3: 1 NaN")
    assert lines[-1] == "  and 5 more"


@pytest.mark.parametrize("assertion", ["assert_no_nan", "assert_finite", "assert_snapshot"])
def test_an_assertion_never_passes_for_want_of_tensors(dbg_sync_publisher, dbg_tensors, assertion):
    dbg_sync_publisher.tap("x", 1.0)
    with pytest.raises(AssertionError, match="no tensor matching 'y' has arrived"):
        getattr(dbg_tensors, assertion)("y")
    dbg_sync_publisher.note("gap", {"dropped": 2})
    with pytest.raises(AssertionError, match="2 tensors were dropped"):
        getattr(dbg_tensors, assertion)()


def test_assertions_go_on_after_the_program_closes_its_publisher(dbg_sync_publisher, dbg_tensors):
    dbg_sync_publisher.tap("x", 1.0)
    dbg_sync_publisher.close()
    assert dbg_tensors["x"] == 1


async def test_a_test_edits_a_tensor(dbg_publisher, dbg_tensors):
    async with dbgstream.Client() as client, client.breakpoints("x") as pauses:
        job = asyncio.create_task(dbg_publisher.tap("x", 1.0))
        await (await anext(pauses)).resume(value=2.0)
        assert await job == 2


def test_a_listener_leaves_no_thread_behind():
    before = set(threading.enumerate())
    with BackgroundListener([]) as listener:
        listener.unwatch(listener.watch("x"))
        assert listener.status().rules == ()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_each_slot_and_debug_op_has_its_own_name(dbg_sync_publisher, dbg_tensors):
    assert not dbg_tensors
    dbg_sync_publisher.tap("split", 1)
    dbg_sync_publisher.tap("split", 2, slot=1)
    dbg_sync_publisher.tap("split", 3, op="DebugNanCount")
    dbg_sync_publisher.tap("port:80", 4)
    expected = {"split": 1, "split:1": 2, "split:0:DebugNanCount": 3, "port:80": 4}
    assert {name: dbg_tensors[name] for name in dbg_tensors} == expected
    assert "split:0" in dbg_tensors and "split:2" not in dbg_tensors


def test_what_is_no_tensor_does_not_pass_for_a_healthy_one(dbg_sync_publisher, dbg_tensors):
    dbg_sync_publisher.tap("losses", {"total": np.nan})
    with pytest.raises(AssertionError, match="'losses': unsupported"):
        dbg_tensors.assert_no_nan()


@pytest.mark.parametrize("timeout", ["3", -1, np.nan])
def test_a_wait_needs_a_deadline(dbg_tensors, timeout):
    with pytest.raises(dbgstream.InvalidArgument, match="timeout must be a number of seconds"):
        dbg_tensors.wait_sync("x", timeout=timeout)


def test_undoing_a_monkeypatch_keeps_the_listener(dbg_listener, monkeypatch):
    monkeypatch.undo()
    assert os.environ["DBGSTREAM_URL"] == dbg_listener.url


async def test_a_value_that_could_not_travel_fails_an_assertion(dbg_publisher, dbg_tensors):
    await dbg_publisher.tap("loss", 1.0)
    await dbg_publisher.tap("pair", (np.full(2, np.nan), np.ones(3)))
    for check in (dbg_tensors.assert_no_nan, dbg_tensors.assert_finite):
        for pattern in ("*", "pair"):
            with pytest.raises(AssertionError, match="cannot check 'pair'"):
                check(pattern)
        check("loss")


def test_another_slot_does_not_excuse_what_could_not_travel(dbg_sync_publisher, dbg_tensors):
    dbg_sync_publisher.tap("x", {"a": np.nan})
    dbg_sync_publisher.tap("x", 1.0, slot=1)
    with pytest.raises(AssertionError, match="cannot check 'x'"):
        dbg_tensors.assert_no_nan()


def test_a_nan_that_only_a_trap_saved_fails_and_a_copy_is_listed_once(
    dbg_sync_publisher, dbg_tensors
):
    dbg_sync_publisher.tap("loss", 1.0)
    dbg_sync_publisher.tap("fc", [np.nan], op="DebugEvidence")
    with pytest.raises(AssertionError, match="'fc:0:DebugEvidence' at step 0: 1 NaN"):
        dbg_tensors.assert_no_nan()
    dbg_sync_publisher.tap("fc", [np.nan])
    with pytest.raises(AssertionError, match=r"arrival:\n  'fc' at step 0: [^\n]*$"):
        dbg_tensors.assert_no_nan()


def test_a_counting_op_is_judged_by_what_it_counts(dbg_sync_publisher, dbg_tensors):
    all_infinite = [1, 2, 0, 0, 0, 0, 0, 2, np.inf, -np.inf, np.nan, np.nan, 1, 1, 2]
    dbg_sync_publisher.tap("mask", all_infinite, op="DebugNumericSummary")
    dbg_sync_publisher.tap("fine", [0], op="DebugNanCount")
    dbg_tensors.assert_no_nan()
    with pytest.raises(AssertionError, match=r"0 NaN, 2 \+inf"):
        dbg_tensors.assert_finite("mask")
    with pytest.raises(AssertionError, match="counts no infinities"):
        dbg_tensors.assert_finite("fine")
    dbg_sync_publisher.tap("bad", [3], op="DebugNanCount")
    with pytest.raises(AssertionError, match="3 NaN"):
        dbg_tensors.assert_no_nan()


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (dbgstream.TensorEvent("l", dtype="variant", missing="opaque"), "cannot check 'l': opaque"),
        (dbgstream.Note("lost", run="run"), "'run', rank 0 ended without closing"),
    ],
)
def test_what_was_not_seen_does_not_pass(tmp_path, item, message):
    handle = dbgstream.TensorEvent("h", dtype="resource", missing="opaque")
    Tensors(record(tmp_path, [tensor("x", 1.0), handle]), [], None, 1).assert_finite()
    with pytest.raises(AssertionError, match=message):
        Tensors(record(tmp_path, [item]), [], None, 1).assert_finite()
