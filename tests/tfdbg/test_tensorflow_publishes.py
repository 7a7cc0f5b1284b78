"""Real TensorFlow as the client of a Listener."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

import numpy as np
import pytest

from dbgstream import Listener, Note, Rule, Unsupported
from dbgstream._store import Recorder
from tests.tfdbg import samples
from tests.tfdbg.scripted import drain, soon, take

pytestmark = pytest.mark.peer("tensorflow")
CPU = "/job:localhost/replica:0/task:0/device:CPU:"
LOG_3 = pytest.approx(np.log(3))


async def during(listener, *calls):
    """The events of these calls. A run ends only when the listener has taken all of it."""
    async with listener.subscribe() as events:
        await asyncio.gather(*(call() for call in calls))
    return await drain(events)


async def names_in(listener, call):
    return sorted(event.name for event in await during(listener, call))


async def notices(listener):
    return " ".join(text for job in (await listener.status()).jobs for text in job.notices)


async def test_an_ungated_run_arrives_with_its_steps_devices_and_graph(tensorflow, listener):
    await tensorflow.build(listener.url, gated=False)
    await listener.watch("*", when="nan")  # what TensorFlow did not gate, no rule holds back
    events = await during(
        listener, lambda: tensorflow.run(1.0, step=7), lambda: tensorflow.run([2.0, 3.0], step=8)
    )
    sums = [(e.run, e.step, e.device, e.value.tolist()) for e in events if e.name == "dense/sum"]
    assert sums == [("tensorflow", 7, CPU + "1", 3.0), ("tensorflow", 8, CPU + "1", [5.0, 7.0])]
    assert set(Counter(event.name for event in events).values()) == {2}
    (name,) = await listener.names("dense/sum")
    assert (name.kind, name.dtype, name.inputs[1]) == ("AddV2", "float32", "dense/sum/y")
    (job,) = (await listener.status()).jobs
    assert (job.protocol, job.received, job.notices) == ("tfdbg", len(events), ())


@pytest.mark.parametrize("values", [samples.every_kind, samples.chunked])
async def test_values_arrive_bit_for_bit(tensorflow, listener, values):
    sent = values()
    events = await during(listener, lambda: tensorflow.run_values(listener.url, sent))
    got = {event.name: samples.fingerprint(event.value) for event in events}
    assert got == {name: samples.fingerprint(value) for name, value in sent.items()}
    assert all(e.dtype == e.name for e in events if e.name in samples.QUANTIZED)


async def test_each_debug_op_is_a_key_of_its_own(tensorflow, listener):
    ops = ["DebugNanCount(gated_grpc=true)", "DebugNumericSummary(gated_grpc=true)"]
    values = {"x": np.float32([1, np.nan])}
    await listener.watch("x", op="DebugNanCount", mode="values")
    (event,) = await during(listener, lambda: tensorflow.run_values(listener.url, values, ops))
    assert (event.key, event.value.tolist()) == ("x:0:DebugNanCount", [1])


async def test_the_plain_wrapper_sends_everything(tensorflow, listener):
    address = listener.url.removeprefix("grpc://")
    wrapper = "GrpcDebugWrapperSession"
    events = await during(listener, lambda: tensorflow.run_wrapped(wrapper, address, 3.0))
    assert {event.name: event.value for event in events} == {"x": 3.0, "out": 9.0}


async def test_the_tensorboard_wrapper_sends_what_is_watched_and_its_source(tensorflow):
    async with Listener(port=0, history=1 << 26, rules=[Rule("out", "values")]) as listener:
        wrapper = "TensorBoardDebugWrapperSession"
        events = await during(listener, lambda: tensorflow.run_wrapped(wrapper, listener.url, 3.0))
        assert [(event.name, event.value) for event in events] == [("out", 9.0)]
        assert [name.name for name in await listener.names()] == ["x", "out"]
        assert b"run_wrapped" in (await listener.notes("traceback"))[0].blob
        assert any(b"def run_wrapped" in note.blob for note in await listener.notes("sources"))


@pytest.mark.parametrize("op, traced", [("DebugIdentity", False), ("DebugIdentityV3", True)])
async def test_eager_ops_arrive_and_are_never_shown_as_paused(tensorflow, listener, op, traced):
    # TensorFlow keeps an eager stream for ever, and a later test may get this port.
    url = listener.url.replace("127.0.0.1", "localhost")
    await tensorflow.build(listener.url)
    async with listener.subscribe("eager") as events, listener.breakpoints("eager", op=op):
        await tensorflow.run()  # which is told of the breakpoint
        await tensorflow.eager(url, "eager", [[1, 2], [3, 4]], op, traced)
        got = [(event.op, event.value.tolist()) for event in await take(events, 2)]
        assert got == [(op, [1, 2]), (op, [3, 4])]
        assert not (await listener.status()).pauses
    assert "outside a session run" in await notices(listener)


async def test_gates_open_and_shut_between_runs(tensorflow, listener):
    await tensorflow.build(listener.url)
    assert await during(listener, tensorflow.run) == []
    assert {"dense/double", "dense/sum", "out"} <= {name.name for name in await listener.names()}
    dense = await listener.watch("dense/*m", mode="values")
    summary = await listener.watch("out")
    total, out = await during(listener, tensorflow.run)
    assert (total.name, total.value) == ("dense/sum", 3.0)
    assert (out.value, out.missing, out.stats.max) == (None, "stats only", LOG_3)
    await listener.unwatch(dense)
    assert await names_in(listener, tensorflow.run) == ["out"]
    await listener.unwatch(summary)
    assert await during(listener, tensorflow.run, tensorflow.run) == []
    assert "watch key" not in tensorflow.stderr  # its complaint about dropping an absent one


async def test_conditions_and_periods(tensorflow, listener):
    await tensorflow.build(listener.url)
    await listener.watch("out", mode="values", when="nan")
    await listener.watch("dense/sum", mode="values", every=3)
    runs = [lambda n=n: tensorflow.run(-1.0 if n == 4 else 1.0, step=n) for n in range(7)]
    got = [(event.name, event.step) for event in await during(listener, *runs)]
    assert got == [("dense/sum", 0), ("dense/sum", 3), ("out", 4), ("dense/sum", 6)]


async def test_a_breakpoint_holds_the_run_and_can_open_gates_for_the_rest(tensorflow, listener):
    await tensorflow.build(listener.url)
    async with listener.subscribe() as events, listener.breakpoints("dense/double") as pauses:
        running = tensorflow.run()
        pause = await soon(anext(pauses))
        assert (pause.event.value, pause.editable) == (2.0, False)
        with pytest.raises(Unsupported, match="tfdbg"):
            await pause.resume(value=5.0)
        with pytest.raises(Unsupported, match="cannot step"):
            await pause.step()
        assert not (await asyncio.wait([running], timeout=0.3))[0]
        await listener.watch("out")
        await pause.resume()
        assert await running == LOG_3
    assert [event.name for event in await drain(events)] == ["dense/double", "out"]
    assert await names_in(listener, tensorflow.run) == ["out"]


async def test_a_conditional_breakpoint_ends_with_its_owner(tensorflow, listener):
    await tensorflow.build(listener.url)
    async with listener.breakpoints("*", when="nan") as pauses:
        assert await during(listener, tensorflow.run) == []
        running = tensorflow.run(-1.0)
        assert (await soon(anext(pauses))).event.name == "out"
    assert np.isnan(await running)


async def test_a_pause_ends_at_the_break_timeout(tensorflow):
    async with Listener(port=0, rules=[Rule("out", "break")], break_timeout=0.1) as listener:
        await tensorflow.build(listener.url)
        assert await tensorflow.run() == LOG_3


async def test_parallel_ops_pause_once_each(tensorflow, listener):
    await tensorflow.build(listener.url, width=40)
    async with listener.breakpoints("branch/*") as pauses:
        for _ in range(3):
            running, seen = tensorflow.run(), set()
            while len(seen) < 40:
                pause = await soon(anext(pauses))
                assert not running.done()
                seen.add(pause.event.name)
                await pause.resume()
            assert await running == LOG_3


async def test_a_run_that_loses_its_stream_to_another_can_still_pause(tensorflow, listener):
    async with listener.breakpoints("*er") as pauses:
        running = tensorflow.run_around_another(listener.url)
        for expected in (("inner", 2.0), ("outer", -2.0)):
            pause = await soon(anext(pauses))
            assert (pause.event.name, pause.event.value) == expected
            await pause.resume()
        assert await running == -2.0
    assert not await notices(listener)


async def test_two_processes_are_gated_and_paused_apart(two_tensorflows, listener):
    first, second = two_tensorflows
    await asyncio.gather(first.build(listener.url), second.build(listener.url))
    async with listener.breakpoints("dense/double") as pauses:
        runs = {2.0: first.run(1.0, step=10), 4.0: second.run(2.0, step=20)}
        held = {pause.event.value.item(): pause for pause in await take(pauses, 2)}
        assert (held[2.0].event.step, held[4.0].event.step) == (10, 20)
        await held[4.0].resume()
        assert await runs[4.0] == pytest.approx(np.log(5))
        assert not runs[2.0].done() and not held[2.0].ended
        await held[2.0].resume()
        assert await runs[2.0] == LOG_3
    await listener.watch("out")
    for peer in (first, second, first):  # each has to be told for itself
        assert await names_in(listener, peer.run) == ["out"]


async def leave_breakpoints(peer, pattern, record=None, **model):
    """Returns the port of a listener that has gone, and whose breakpoints `peer` still has."""
    rules = [Rule(pattern, "break")]
    async with Listener(port=0, record=record, rules=rules, break_timeout=0) as old:
        await peer.build(old.url, **model)
        await peer.run()
    return old.port


async def test_a_new_listener_frees_a_job_from_the_breakpoints_of_the_last(tensorflow):
    port = await leave_breakpoints(tensorflow, "*", width=100)
    async with Listener(port) as listener:
        assert "out" in await names_in(listener, tensorflow.run)
        assert "exact names" in await notices(listener)
        assert await during(listener, tensorflow.run) == []
        async with listener.breakpoints("o*") as pauses:
            running = tensorflow.run()
            pause = await soon(anext(pauses))
            assert not (await asyncio.wait([running], timeout=0.2))[0]
            await pause.resume()
            assert await running == LOG_3


async def test_a_new_listener_finds_the_graph_in_its_recording(tensorflow, tmp_path):
    port = await leave_breakpoints(tensorflow, "out", record=tmp_path)
    async with Listener(port, record=tmp_path) as listener:
        await listener.watch("dense/*m")
        await listener.watch("dense/d*", mode="values", when="max > 5")
        (total,) = await during(listener, tensorflow.run)
        assert (total.name, total.value, total.stats.max) == ("dense/sum", None, 3.0)
        (name,), (job,) = await listener.names("dense/sum"), (await listener.status()).jobs
        assert (name.kind, name.inputs[1], job.connected) == ("AddV2", "dense/sum/y", True)
        assert await names_in(listener, lambda: tensorflow.run(3.0)) == [
            "dense/double",
            "dense/sum",
        ]


async def test_a_recorded_graph_that_is_unreadable_does_not_fail_the_run(tensorflow, tmp_path):
    port = await leave_breakpoints(tensorflow, "nothing", record=tmp_path)
    with Recorder(tmp_path) as recorder:
        recorder.write([Note("graph", {}, b"\xff", "tensorflow", publisher="other", seq=1)])
    async with Listener(port, record=tmp_path, rules=[Rule("out")]) as listener:
        assert await names_in(listener, tensorflow.run) == ["out"]


@pytest.mark.parametrize("gated", [True, False])
async def test_old_breakpoints_end_though_another_process_sent_the_graph(two_tensorflows, gated):
    old, new = two_tensorflows
    port = await leave_breakpoints(old, "dense/sum", gated=gated)
    async with Listener(port) as listener, listener.breakpoints("out", when="nan"):
        await new.build(listener.url, gated)
        await new.run()
        assert await old.run() == LOG_3
        assert gated == ("dense/sum" not in await names_in(listener, old.run))


async def test_a_run_outlives_a_listener_that_closes_under_it(tensorflow):
    async with AsyncExitStack() as stack:
        listener = await stack.enter_async_context(Listener(port=0, rules=[Rule("*", "break")]))
        await tensorflow.build(listener.url)
        async with listener.breakpoints("*") as pauses:
            running = tensorflow.run()
            await soon(anext(pauses))
    assert await running == LOG_3
    async with Listener(listener.port, rules=[Rule("out", "values")]) as again:
        assert "out" in await names_in(again, tensorflow.run)


async def test_a_path_names_the_run_and_rules_say_that_they_cannot_fire(tensorflow, listener):
    async with listener.breakpoints("*"):
        await tensorflow.build(listener.url + "/exp/1", gated=False)
        assert {event.run for event in await during(listener, tensorflow.run)} == {"/exp/1"}
        await tensorflow.build(listener.url + "/exp/2")
        assert await during(listener, tensorflow.run) == []
    assert "URL with a path" in await notices(listener)


async def test_large_tracebacks_sources_graphs_and_tensors_arrive_whole(tensorflow):
    async with Listener(port=0, history=1 << 28) as listener:
        (event,) = await during(listener, lambda: tensorflow.run_large(listener.url))
        assert np.array_equal(event.value, np.arange(1, 16_000_001))
        size = await tensorflow.send_sources(listener.url, 7_000_000)
        blobs = {note.kind: note.blob for note in await listener.notes() if len(note.blob) > 7e6}
        assert b"x" * 7_000_000 in blobs["traceback"]
        assert np.arange(1_750_000, dtype="f4").tobytes() in blobs["graph"]
        assert len(blobs["sources"]) == size


async def test_what_is_past_a_limit_is_named_and_the_job_goes_on(tensorflow, listener):
    await tensorflow.send_sources(listener.url, 68_000_000)
    assert "sources were not kept" in await notices(listener)
    async with listener.subscribe() as events, listener.breakpoints("deep") as pauses:
        running = tensorflow.run_past_the_limits(listener.url)
        await (await soon(anext(pauses))).resume()
        assert await running == -7
    deep, long, out = await drain(events)
    assert "rank 65 is past the tensor rank limit" in deep.missing
    assert long.name.startswith("nnn") and "past the name limit" in long.missing
    assert out.value == -7
