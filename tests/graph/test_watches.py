import asyncio
import threading
import time
import tracemalloc

import numpy as np
import pytest

from dbgstream import (
    ConnectTimeout,
    Counters,
    InvalidArgument,
    Listener,
    NotFound,
    Publisher,
    Rule,
    Unsupported,
)
from dbgstream.graph import Executor, Graph, Registry, Watch, ops
from dbgstream.graph.runtime._run import SLICE_SECONDS
from tests.graph.watching import session
from tests.support import eventually, free_port, soon

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
both_protocols = pytest.mark.parametrize("protocol", ["native", "tfdbg"])


@pytest.fixture
def graph():
    graph = Graph(Registry())
    x = graph.placeholder("x", "float32", [2])
    with graph.scope("dense"):
        halves = ops.split(ops.neg(x, name="neg"), 2, name="split")
    ops.sub(*halves, name="y")
    return graph


class Impatient(Publisher):
    """Fails where an executor would wait for a listener."""

    async def ready(self):
        raise AssertionError("the executor waited")


def seen(events):
    return [(event.name, event.slot, event.value.tolist()) for event in events]


@both_protocols
async def test_every_tensor_is_a_gated_watch_and_each_run_is_a_step(graph, protocol):
    async with session(protocol=protocol) as live:
        executor = Executor(graph, live.publisher)
        await executor.run("y", {"x": [1, 2]})
        assert await live.received() == []
        rule = await live.listener.watch("dense/split", mode="values")
        await executor.run("y", {"x": [3, 4]})
        events = await live.received()
        assert seen(events) == [("dense/split", 0, [-3]), ("dense/split", 1, [-4])]
        assert {(x.step, x.iteration, x.device) for x in events} == {(1, None, CPU)}
        await live.listener.unwatch(rule)
        await executor.run("y", {"x": [5, 6]})
        assert await live.received() == []


async def test_tensors_are_declared_before_any_is_sent(graph):
    async with session() as live:
        await Executor(graph, live.publisher).run("y", {"x": [1, 2]})
        await live.publisher.flush()
        names = {(x.name, x.slot): x for x in await live.listener.names()}
        (note,) = await live.listener.notes("graph")
    assert [name for name, slot in names if not slot] == [node.name for node in graph.nodes]
    neg, y = names["dense/neg", 0], names["y", 0]
    assert (neg.kind, neg.inputs, neg.dtype, neg.shape) == ("Neg", ("x",), "float32", (2,))
    assert y.inputs == ("dense/split", "dense/split:1") and b"dense/split:1" in note.blob


async def test_the_step_moves_once_a_run_whoever_moves_it(graph):
    async with session() as live:
        publisher = live.publisher

        async def run(**options):
            executor = Executor(graph, publisher, **options)
            await executor.run("y", {"x": [1, 2]}, watches=Watch("y", gated=False))

        await run()
        await run()
        publisher.step()
        await run()
        publisher.step(40)
        await run()
        await run(advance_step=False)
        await asyncio.gather(run(), run())
        assert sorted(event.step for event in await live.received()) == [0, 1, 2, 40, 40, 41, 42]


async def test_a_rule_for_some_steps_follows_the_runs(graph):
    async with session() as live:
        await live.listener.watch("y", every=3)
        executor = Executor(graph, live.publisher)
        for _ in range(8):
            await executor.run("y", {"x": [1, 2]})
        assert [event.step for event in await live.received()] == [0, 3, 6]


async def test_watches_in_loops_fire_once_per_iteration_with_its_number():
    graph = Graph()

    def outer(i):
        inner = ops.while_loop(
            lambda j: j < i, lambda j: ops.add(j, 1, name="inc"), [i * 0], name="in"
        )
        return ops.add(inner[0], 1, name="inc")

    (out,) = ops.while_loop(lambda i: i < 3, outer, [graph.constant(0)], name="loop")
    async with session() as live:
        watches = [
            Watch(name, gated=False) for name in ("*/inc", "loop/body/inc", "*/in/Exit", out)
        ]
        await Executor(graph, live.publisher).run(out, watches=watches)
        events = [
            (x.name.removeprefix("loop/"), x.iteration, x.value) for x in await live.received()
        ]
    assert events == [
        *(("body/in/Exit", 0, 0), ("body/inc", 0, 1)),
        *(("body/in/body/inc", 0, 1), ("body/in/Exit", 1, 1), ("body/inc", 1, 2)),
        *(("body/in/body/inc", 0, 1), ("body/in/body/inc", 1, 2)),
        *(("body/in/Exit", 2, 2), ("body/inc", 2, 3), ("Exit", None, 3)),
    ]


@pytest.mark.parametrize("size", [1, 100_000])
async def test_a_rule_reaches_an_endless_loop_and_an_edit_ends_it(size):
    graph = Graph()
    start = graph.constant(np.ones(size, "float32"))
    (out,) = ops.while_loop(
        lambda x: ops.reduce_max(x) > 0, lambda x: ops.abs(x, name="x"), [start]
    )
    async with session() as live, asyncio.timeout(30):
        run = asyncio.create_task(Executor(graph, live.publisher).run(out))
        async with live.listener.subscribe("body/x", mode="stats", on_full="drop") as events:
            await anext(events)
        async with live.listener.breakpoints("body/x") as pauses:
            pause = await anext(pauses)
            assert pause.event.iteration > 0 and not run.done()
            await pause.resume(value=-pause.event.value)
        assert (await run == -1).all()


async def test_a_gate_that_opens_during_a_long_kernel_gets_its_result(graph):
    loop, entered, release = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    @graph.registry.register_kernel("Neg")
    def slow(x):
        loop.call_soon_threadsafe(entered.set)
        assert release.wait(20)
        return -x

    async with session() as live:
        run = asyncio.create_task(Executor(graph, live.publisher).run("y", {"x": [1, 2]}))
        await entered.wait()
        await live.listener.watch("dense/neg", mode="values")
        release.set()
        await run
        assert seen(await live.received()) == [("dense/neg", 0, [-1, -2])]


async def test_stepping_visits_the_next_tensors_and_edits_last_one_run(graph):
    ops.add(graph.tensor("y"), graph.constant(10.0, name="bias"), name="z")
    async with session() as live, asyncio.timeout(30):
        executor = Executor(graph, live.publisher)
        async with live.listener.breakpoints("y") as pauses:
            run = asyncio.create_task(executor.run("z", {"x": [1, 2]}))
            await (await anext(pauses)).step(value=[5.0])
            pause = await anext(pauses)
            assert pause.event.name == "bias"
            await pause.resume(value=100.0)
            assert await run == [105]
        assert await executor.run("z", {"x": [1, 2]}) == [11]


async def test_cancelling_a_paused_run_ends_the_pause(graph):
    async with session() as live, asyncio.timeout(30), live.listener.breakpoints("y") as pauses:
        run = asyncio.create_task(Executor(graph, live.publisher).run("y", {"x": [1, 2]}))
        pause = await anext(pauses)
        run.cancel()
        await pause.wait_ended()
        assert run.cancelled()


@pytest.mark.parametrize(
    "watches", [None, [], Watch("y"), Watch("y", ops="DebugNanCount(gated_grpc=true)", gated=False)]
)
async def test_gated_watches_wait_for_no_listener(graph, tmp_path, watches):
    async with Impatient(f"unix://{tmp_path}/s") as publisher:
        executor = Executor(graph, publisher)
        for step in range(3):
            assert await soon(executor.run("y", {"x": [1, 2]}, watches=watches)) == 1
            assert publisher.current_step == step
        assert publisher.counters() == Counters(sent=0, dropped=0, queued_bytes=0)


async def test_a_url_with_no_listener_holds_up_no_other(graph, tmp_path):
    async with session(f"unix://{tmp_path}/s", kind=Impatient) as live:
        watches = [Watch("x"), Watch("y", urls=live.listener.url, gated=False)]
        await soon(Executor(graph, live.publisher).run("y", {"x": [1, 2]}, watches=watches))
        assert seen(await live.received()) == [("y", 0, [1])]


async def test_a_late_listener_reaches_a_job_that_awaits_only_short_runs(graph):
    async def job():
        deadline = time.monotonic() + 30
        while not publisher.counters().sent:
            assert time.monotonic() < deadline
            await executor.run("x", {"x": [1, 2]})

    port = free_port()
    async with Publisher(f"grpc://127.0.0.1:{port}") as publisher:
        executor = Executor(graph, publisher)
        await executor.run("x", {"x": [1, 2]})
        running = asyncio.create_task(job())
        async with Listener(port) as listener, listener.subscribe("x", mode="values") as events:
            await running
            assert (await soon(anext(events))).value.tolist() == [1, 2]


async def test_overlapping_runs_keep_the_steps_that_their_callers_set(graph):
    async def run_at(step):
        live.publisher.step(step)
        await executor.run("y", {"x": [0, step]}, watches=Watch("y", gated=False))

    async with session() as live:
        executor = Executor(graph, live.publisher)
        await run_at(0)
        await live.received()
        time.sleep(2 * SLICE_SECONDS)  # so that the next run owes the loop a turn
        await asyncio.gather(*map(run_at, (10, 20, 30)))
        events = await live.received()
    assert {event.step: event.value.item() for event in events} == {10: 10, 20: 20, 30: 30}


async def test_an_ungated_watch_waits_for_a_listener_and_names_the_one_that_never_came(
    graph, tmp_path
):
    async with Publisher(f"unix://{tmp_path}/s", connect_timeout=0.1) as publisher:
        executor = Executor(graph, publisher)
        await executor.run("y", {"x": [1, 2]})
        for _ in range(2):
            with pytest.raises(ConnectTimeout, match=r"within a timeout of 0\.1 s"):
                await executor.run("y", {"x": [1, 2]}, watches=Watch("y", gated=False))


async def test_an_ungated_watch_gives_a_late_listener_the_whole_first_run(graph):
    class Announcing(Publisher):
        async def ready(self):
            waiting.set()
            await super().ready()

    port, waiting = free_port(), asyncio.Event()
    async with Announcing(f"grpc://127.0.0.1:{port}") as publisher:
        watches = [Watch("x"), Watch("y", gated=False)]
        running = asyncio.create_task(
            Executor(graph, publisher).run("y", {"x": [1, 2]}, watches=watches)
        )
        await soon(waiting.wait())
        async with Listener(port, rules=[Rule("x", mode="values")], history=1 << 20) as listener:
            await soon(running)
            await publisher.flush()
            assert [event.name async for event in listener.events()] == ["x", "y"]


async def test_runs_go_on_when_their_listener_has_gone(graph):
    port = free_port()
    async with Impatient(f"grpc://127.0.0.1:{port}", connect_timeout=60) as publisher:
        executor = Executor(graph, publisher)
        async with Listener(port):
            await Publisher.ready(publisher)
            await executor.run("y", {"x": [1, 2]})
        await eventually(lambda: not publisher.connected)
        for _ in range(100):
            assert await soon(executor.run("y", {"x": [1, 2]})) == 1
        async with Listener(port) as listener, listener.subscribe("y", mode="values") as events:
            await Publisher.ready(publisher)
            await executor.run("y", {"x": [1, 5]})
            assert (await soon(anext(events))).value == 4


class Counting(Publisher):
    """Counts the calls that could copy a tensor."""

    offers = 0

    def tap(self, *arguments, **options):
        self.offers += 1
        return super().tap(*arguments, **options)

    def publish(self, *arguments, **options):
        self.offers += 1
        return super().publish(*arguments, **options)


@both_protocols
@pytest.mark.parametrize(
    ("watched", "rule", "copied"),
    [
        ([("here", True)], None, False),
        ([("here", True), ("there", True)], None, False),
        ([("here", True)], {"pattern": "other"}, False),
        ([("here", True)], {"pattern": "x", "slot": 1}, False),
        ([("here", True)], {"pattern": "x", "op": "DebugNanCount"}, False),
        ([("there", True)], {"pattern": "x"}, False),
        ([("nowhere", True)], {"pattern": "x"}, False),
        ([("here", True)], {"pattern": "x"}, True),
        ([("there", True), ("here", True)], {"pattern": "x"}, True),
        ([("here", True), ("there", False)], None, True),
        ([("here", True), ("file", True)], None, True),
    ],
)
async def test_a_tensor_is_copied_only_for_a_watch_that_sends(
    tmp_path, protocol, watched, rule, copied
):
    graph, value = Graph(), np.ones(1 << 19, "float32")
    size = ops.shape(graph.placeholder("x", "float32"))
    async with Listener(port=0) as there:
        urls = {"there": [there.url], "file": [f"file://{tmp_path}"], "nowhere": []}
        options = {"kind": Counting, "protocol": protocol, "shared_memory": False}
        async with session(*urls["there"], *urls["file"], **options) as live:
            urls["here"] = [live.listener.url]
            if rule:
                await live.listener.watch(mode="values", **rule)
            watches = [Watch("x", urls=urls[where], gated=gated) for where, gated in watched]
            tracemalloc.start()
            try:
                await Executor(graph, live.publisher).run(size, {"x": value}, watches=watches)
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
            assert (live.publisher.offers, peak >= value.nbytes) == (int(copied), copied)


async def test_results_do_not_depend_on_which_gates_are_open():
    graph = Graph()
    x = graph.placeholder("x", "float32")
    turned = ops.transpose(ops.reshape(x, ops.concat([ops.shape(x), [1]])))
    kept = ops.where(ops.logical_not(ops.is_nan(turned)), turned, 0.0)
    halved = ops.while_loop(lambda y: ops.reduce_any(y > 0.1), lambda y: y / 2, [kept])[0]
    fetches = [
        ops.reduce_sum(halved, 1),
        ops.cond(ops.reduce_all(kept > 0), lambda: "a", lambda: "b"),
    ]
    feeds = {x: np.random.default_rng(0).normal(size=(90, 70))}
    expected = await Executor(graph).run(fetches, feeds)
    async with session() as live:
        executor, counts = Executor(graph, live.publisher), []
        for pattern in ("nothing", "Shape", "*"):
            await live.listener.watch(pattern, mode="values")
            sums, text = await executor.run(fetches, feeds)
            assert (sums.tobytes(), text) == (expected[0].tobytes(), expected[1])
            counts.append(len(events := await live.received()))
    assert counts[:2] == [0, 1] and counts[2] > len(graph.nodes)
    assert {event.dtype for event in events} == {"float32", "int32", "bool", "string"}


async def test_debug_ops_have_their_own_gates_and_a_summary_can_be_muted(graph):
    chosen = ["DebugNanCount", " DebugNumericSummary( mute_if_healthy=T; gated_grpc=false; )"]
    async with session() as live:
        executor = Executor(graph, live.publisher)
        await executor.run("y", {"x": [1, 2]}, watches=[Watch("dense/split:1", ops=chosen)])
        await live.listener.watch("*", mode="values", op="DebugNanCount")
        await executor.run("y", {"x": [1, np.nan]}, watches=[Watch("dense/split", 1, chosen)])
        count, summary = await live.received()
    assert (count.key, count.value.tolist()) == ("dense/split:1:DebugNanCount", [1])
    layout = [1, 1, 1, 0, 0, 0, 0, 0, np.inf, -np.inf, np.nan, np.nan, 1, 1, 1]
    np.testing.assert_array_equal(summary.value, layout, strict=True)


async def test_a_pause_on_a_summary_takes_no_edit_and_says_why(graph):
    async with session() as live, asyncio.timeout(30), live.listener.breakpoints("x") as pauses:
        watches = [Watch("x", ops="DebugNanCount")]
        run = asyncio.create_task(
            Executor(graph, live.publisher).run("y", {"x": [1, 2]}, watches=watches)
        )
        pause = await anext(pauses)
        assert "it is a summary" in pause.read_only
        with pytest.raises(Unsupported, match="it is a summary"):
            await pause.resume(value=[7])
        await pause.resume()
        assert await run == [1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": "dense/nge"}, NotFound, "did you mean 'dense/neg'"),
        ({"name": "dens/*"}, NotFound, "no tensor is named 'dens/\\*'"),
        ({"name": "y", "slot": 2}, IndexError, "does not have output 2"),
        ({"name": "y", "urls": "file:///elsewhere"}, InvalidArgument, "none of the publisher's"),
        ({"name": "text", "ops": "DebugNanCount"}, InvalidArgument, "needs real numbers"),
        ({"name": "y", "ops": []}, InvalidArgument, "has no debug op"),
        ({"name": "y", "ops": "DebugSum"}, InvalidArgument, "there are DebugIdentity, "),
        ({"name": "y", "ops": "DebugIdentity(lower_bound=1)"}, InvalidArgument, "is not one of"),
        ({"name": "y", "ops": "DebugIdentity(gated_grpc=yes)"}, InvalidArgument, "cannot be 'yes'"),
        (
            {"name": "y", "ops": "DebugIdentity(gated_grpc=1;gated_grpc=1)"},
            InvalidArgument,
            "repeated",
        ),
        (
            {"name": "y", "ops": "DebugNumericSummary(lower_bound=1,upper_bound=2)"},
            InvalidArgument,
            "';'",
        ),
    ],
)
async def test_a_wrong_watch_names_its_cause(graph, arguments, error, message):
    fetches = ["y", graph.constant("a", name="text")]
    async with Publisher([]) as publisher:
        with pytest.raises(error, match=message):
            await Executor(graph, publisher).run(
                fetches, {"x": [1, 2]}, watches=[Watch(**arguments)]
            )
