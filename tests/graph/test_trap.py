import asyncio
import contextlib
import threading

import numpy as np
import pytest

import dbgstream
from dbgstream import InvalidArgument, Listener, NotFound, Publisher
from dbgstream.graph import Executor, Graph, Registry, load_feeds, ops
from tests.support import eventually, soon

INF = np.float32("inf")


class Job:
    def __init__(self, listener, publisher, graph, **options):
        self.listener, self.publisher = listener, publisher
        self.executor = Executor(graph, publisher, trap=True, **options)
        self.run = self.executor.run

    async def verdict(self, **options):
        await self.executor.wait_for_trap()
        return await asyncio.to_thread(dbgstream.verdict, self.listener.recording, **options)

    async def why(self, **options):
        return (await self.verdict(**options)).finding


@contextlib.asynccontextmanager
async def trapped(graph, **options):
    async with Listener(port=0, history=64 << 20) as listener, Publisher(listener.url) as publisher:
        yield Job(listener, publisher, graph, **options)


async def finding_of(graph, fetches, feeds):
    async with trapped(graph) as job:
        await job.run(fetches, feeds)
        return await job.why()


def rows(*values, width=2):
    """A batch in which each row holds one number."""
    return np.float32(values)[:, None].repeat(width, 1)


def op(name, *inputs, called=None, **attrs):
    graph = next(x for x in inputs if hasattr(x, "node")).node.graph
    return graph.add(name, inputs, name=called, **attrs).output()


def start():
    graph = Graph()
    return graph, graph.placeholder("x", "float32", (None, None))


def root_graph():
    graph, x = start()
    return graph, op("Neg", op("Sqrt", op("Sub", x, 1, called="less"), called="root"), called="y")


async def test_a_nan_is_explained_with_no_gate_open_and_its_feeds_come_back():
    graph, y = root_graph()
    feed = rows(5, 2, 10, 17)
    async with trapped(graph) as job:
        await job.run(y, {"x": feed})
        feed[2, 1] = -3
        with job.publisher.request("checkout-42"):
            result = await job.run(y, {"x": feed})
        sent, feed[:], expected = feed.copy(), 0, result.copy()
        result[:] = 0  # both are the caller's again
        finding = await job.why()
        feeds = load_feeds(job.listener.recording, finding)
        assert not list(job.listener.recording.events(op="DebugIdentity"))
    assert (finding.module, finding.kind, finding.cause) == ("root", "Sqrt", "nan")
    assert (finding.request, finding.step, finding.samples) == ("checkout-42", 1, (2,))
    assert finding.culprit.call == "Sqrt(-4) = NaN"
    assert finding.reproduced
    assert [(x.name, x.saved) for x in finding.inputs] == [("less", True)]
    assert "root (Sqrt) made NaN from inputs that had none" in str(finding)
    np.testing.assert_array_equal(feeds["x"], sent, strict=True)
    again = await Executor(graph).run(finding.recipe["fetches"], feeds)
    np.testing.assert_array_equal(again[0], expected)


async def test_the_report_survives_closing_at_once_and_a_healthy_job_is_all_clear(tmp_path):
    graph, y = root_graph()
    for name, value in (("bad", -1), ("good", 2)):
        async with Listener(port=0, record=tmp_path / name) as listener:
            async with Publisher(listener.url) as publisher:
                executor = Executor(graph, publisher, trap=True)
                for last in (3, 4, value):
                    await executor.run(y, {"x": rows(1, last)})
    with (
        dbgstream.Recording(tmp_path / "bad") as bad,
        dbgstream.Recording(tmp_path / "good") as good,
    ):
        finding = dbgstream.why(bad)
        assert (finding.step, finding.module) == (2, "root")
        assert load_feeds(bad, finding)["x"].tolist() == rows(1, -1).tolist()
        assert str(dbgstream.verdict(good)).startswith("All clear: the trap checked steps 0 to 2")
        with pytest.raises(NotFound, match="lacks the feeds 'x'"):
            load_feeds(good, finding)
        with pytest.raises(InvalidArgument, match="load_feeds takes a recording"):
            load_feeds(good, dbgstream.why(good))


async def test_a_listener_that_comes_after_the_fault_gets_the_report_and_the_feeds(tmp_path):
    graph, y = root_graph()
    async with Publisher(f"unix://{tmp_path}/s") as publisher:
        executor = Executor(graph, publisher, trap=True)
        await executor.run(y, {"x": rows(1, -1)})
        await executor.wait_for_trap()
        async with Listener(None, socket=tmp_path / "s", history=64 << 20) as listener:
            await publisher.ready()
            await publisher.flush()
            finding = dbgstream.why(listener.recording)
            assert load_feeds(listener.recording, finding)["x"].tolist() == rows(1, -1).tolist()


async def test_what_the_trap_cannot_see_is_no_all_clear():
    graph, y = root_graph()
    async with trapped(graph) as job:
        await job.run(op("ArgMax", y, 1), {"x": rows(-1, 2)})
        await Executor(graph, job.publisher).run(y, {"x": rows(-1, 2)})
        text = str(await job.verdict())
    assert "fetched no floating-point tensor" in text
    assert "an executor without a trap" in text
    with pytest.raises(InvalidArgument, match="a trap needs a publisher"):
        Executor(graph, trap=True)


async def test_an_overflow_is_followed_back_from_the_nan_that_it_became():
    graph, x = start()
    big = op("Exp", x, called="big")
    finding = await finding_of(graph, op("RealDiv", big, big + 1, called="y"), {x: rows(1, 100, 2)})
    assert (finding.module, finding.cause, finding.samples) == ("big", "overflow", (1,))
    assert finding.culprit.call == "Exp(100) = inf"
    assert "The infinity became NaN in y (RealDiv)." in finding.details
    assert "x[1, 0] = 100, where the other rows stay within 2" in finding.sample_text


async def test_bad_data_and_a_bad_weight_are_told_apart_each_with_its_row():
    graph, x = start()
    ids = graph.placeholder("ids", "int32", (None,))
    table = graph.constant(rows(0, 1, np.nan, 3), name="table")
    y = x + op("GatherV2", table, ids, 0, called="look")
    finding = await finding_of(graph, y, {x: rows(1, np.nan, 1, 1), ids: [0, 1, 3, 3]})
    assert (finding.cause, finding.name, finding.samples) == ("data", "x", (1,))
    finding = await finding_of(graph, y, {x: rows(1, 1, 1, 1), ids: [0, 1, 3, 2]})
    assert (finding.cause, finding.name, finding.module) == ("parameter", "table", "look")
    assert finding.samples == (3,)
    assert [x.name for x in finding.inputs] == ["ids"]


async def test_the_row_of_a_fed_weight_is_no_row_of_the_batch():
    graph = Graph()
    x, w = (graph.placeholder(name, "float32", (4, 4)) for name in "xw")
    feeds = {x: np.ones((4, 4)), w: rows(1, 1, np.nan, 1, width=4)}
    finding = await finding_of(graph, x @ w, feeds)
    assert (finding.name, finding.samples) == ("w", ())


@pytest.mark.parametrize("second", ["Log", "Sqrt"])
async def test_a_nan_that_is_dropped_later_is_not_blamed(second):
    graph, x = start()
    other = graph.placeholder("other", "float32", (None, None))
    dropped = op("Sqrt", x, called="dropped")
    # Both NaNs share a tensor, and a matrix product lies between that and the choice.
    if second == "Log":
        both = dropped + op("Log", other, called="harmful")
    else:
        both = op("Sqrt", dropped + other, called="harmful")
    y = op("SelectV2", x > 0, both @ graph.constant(np.ones((2, 2), "f")), 0.0)
    finding = await finding_of(graph, y, {x: rows(-1, 4, 4, 4), other: rows(1, 1, -9, 1)})
    assert (finding.module, finding.samples) == ("harmful", (2,))
    assert finding.culprit.call == {"Log": "Log(-9) = NaN", "Sqrt": "Sqrt(-7) = NaN"}[second]


async def test_the_first_harmful_nan_is_found_among_many_that_are_dropped():
    graph, x = start()
    limits = graph.constant(rows(*[100] * 3, 24.5))

    def body(i, total):
        left = op("SelectV2", x > 0, limits - op("Cast", i, DstT="float32"), -1.0)
        return i + 1, total + op("Sqrt", left, called="root") + op("Log", x, called="log")

    _, total = ops.while_loop(lambda i, _: i < 40, body, [graph.constant(0), x], name="loop")
    finding = await finding_of(graph, op("SelectV2", x > 0, total, 0.0), {x: rows(-1, 1, 1, 1)})
    assert (finding.module, finding.iteration, finding.samples) == ("loop/body/root", 25, (3,))
    assert finding.culprit.call == "Sqrt(-0.5) = NaN"


async def test_healing_one_source_does_not_shift_the_blame_to_a_node_that_passed_it_on():
    graph, x = start()
    big = op("Exp", x, called="big")
    y = op("Sqrt", (big - big) - 5 + op("Abs", x) * 0 + op("SelectV2", x > 50, 0.0, 9.0))
    assert (await finding_of(graph, y, {x: rows(1, 100)})).module == "big"


def masked(kind, x, keep):
    graph = x.node.graph
    if kind == "constant":
        return x + graph.constant(np.float32([0, -INF]))
    if kind == "select":
        return op("SelectV2", keep, x, -INF)
    if kind == "log of flags":
        return x + op("Log", op("Cast", keep, DstT="float32"))
    narrow = op("Cast", op("SelectV2", keep, 0.0, -1e9), DstT="float16")
    return x + op("Cast", narrow, DstT="float32")


@pytest.mark.parametrize("kind", ["constant", "select", "log of flags", "too large for float16"])
async def test_a_mask_is_neither_a_fault_nor_blamed_for_one(kind):
    graph, x = start()
    keep = graph.placeholder("keep", "bool", (None, 2))
    scores = masked(kind, op("Exp", x, called="big"), keep)
    weights = op("Softmax", scores, called="weights")
    feeds = {x: rows(1, 2), keep: [[True, False]] * 2}
    async with trapped(graph) as job:
        assert np.isneginf((await job.run([scores, weights], feeds))[0]).any()
        assert await job.why() is None
        with job.publisher.request("later"):
            await job.run(op("Sqrt", weights - 0.5, called="root"), feeds)
        assert (await job.why()).module == "root"
    finding = await finding_of(graph, weights, {**feeds, x: np.float32([[1, 1], [100, 1]])})
    assert (finding.module, finding.cause, finding.samples) == ("big", "overflow", (1,))
    if kind != "constant":
        finding = await finding_of(graph, weights, {**feeds, keep: [[True, False], [False] * 2]})
        assert (finding.module, finding.samples) == ("weights", (1,))
        assert "A row is masked whole" in str(finding)


async def test_minus_infinity_that_is_no_mask_is_a_fault_even_beside_one():
    graph, x = start()
    log_p = op("Log", op("Softmax", x), called="log_p")
    finding = await finding_of(graph, log_p * 2, {x: [[0, 1], [0, 500]]})
    assert (finding.module, finding.culprit.call) == ("log_p", "Log(0) = -inf")
    y = op("Log", x, called="log") + graph.constant(np.float32([0, 0, -INF]))
    assert (await finding_of(graph, y, {x: [[2, 0, 3]]})).module == "log"
    assert await finding_of(graph, y, {x: [[2, 3, 0]]}) is None


async def test_a_fault_in_a_loop_has_its_iteration():
    graph, x = start()

    def body(i, value):
        return i + 1, op("Square", value, called="square")

    _, y = ops.while_loop(lambda i, _: i < 9, body, [graph.constant(0), x], name="loop")
    finding = await finding_of(graph, y, {x: rows(1, 10, 1)})
    assert (finding.module, finding.iteration, finding.samples) == ("loop/body/square", 5, (1,))
    assert finding.culprit.call == "Square(1e+32) = inf"


def with_kernel(function, **options):
    registry = Registry()
    registry.register_op("Mine", inputs=["x: float32"], outputs=["y: float32"])
    registry.register_kernel("Mine", **options)(function)
    graph = Graph(registry)
    return graph, graph.placeholder("x", "float32")


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_kernel_with_effects_is_never_run_again(is_async):
    calls, state = [], np.float32([3])

    def count_down(x):
        calls.append(1)
        state[:] -= 1
        return state

    async def awaited(x):
        return count_down(x)

    graph, x = with_kernel(awaited if is_async else count_down)

    def body(i, total):
        return i + 1, total + op("Sqrt", op("Mine", total), called="root")

    _, y = ops.while_loop(lambda i, _: i < 5, body, [graph.constant(0), x], name="loop")
    finding = await finding_of(graph, y, {x: [0]})
    assert len(calls) == 5
    assert (finding.iteration, finding.culprit.call) == (3, "Sqrt(-1) = NaN")


async def test_effects_too_large_to_keep_leave_a_finding_that_says_so(monkeypatch):
    monkeypatch.setattr("dbgstream.graph.runtime._tape._MOST_BYTES", 1 << 20)
    graph, x = with_kernel(lambda x: np.full(1 << 19, np.nan, "f"))
    finding = await finding_of(graph, op("Neg", op("Mine", x), called="y"), {x: 1})
    assert (finding.module, finding.reproduced, finding.culprit) == ("y", None, None)
    assert "kernels with effects returned over 1 MiB" in str(finding)


async def test_a_replay_that_is_finite_is_said_to_be():
    results = [np.float32(1), np.float32("nan")]
    graph, x = with_kernel(lambda x: results.pop(), pure=True)
    finding = await finding_of(graph, op("Mine", x), {x: 1})
    assert (finding.reproduced, finding.cause) == (False, "unseen")


async def test_the_caller_does_not_wait_for_the_replay_nor_closing_for_ever(tmp_path):
    calls, release = [], threading.Event()

    def slow_the_second_time(x):
        calls.append(1)
        if len(calls) == 2:
            release.wait(60)
        return x * np.nan

    graph, x = with_kernel(slow_the_second_time, pure=True)
    y = op("Mine", x)
    async with Listener(port=0, history=64 << 20) as listener:
        try:
            async with Publisher(listener.url, close_timeout=1) as publisher:
                executor = Executor(graph, publisher, trap=True)
                assert np.isnan(await soon(executor.run(y, {x: 1})))
                await eventually(lambda: len(calls) == 2)
                assert np.isnan(await soon(executor.run(y, {x: 2})))
        finally:
            release.set()
        assert "because the job ended first" in str(dbgstream.why(listener.recording))


async def test_a_flood_is_counted_and_few_of_it_are_replayed():
    calls = []

    def root(x):
        calls.append(1)
        return np.sqrt(x)

    graph, x = with_kernel(root, pure=True, inline=True)
    y = op("Mine", x, called="root")
    async with trapped(graph) as job:
        loop = asyncio.get_running_loop()
        began = loop.time()
        for number in range(500):
            with job.publisher.request(f"r{number}"):
                await job.run(y, {x: [-1 - number]})
        # A burst, and then 2% of the time at no less than 2 ms each.
        assert len(calls) - 500 <= 9 + (loop.time() - began) * 10
        finding = await job.why()
        assert "came again in 499 later steps so far, from 2 to 500" in str(finding)
        assert "had no replay, only a count. The latest requests:" in str(finding)
        assert finding.request == "r0"
        assert "That they repeat a fault is a guess." in str(finding)
        for number in range(250, 500, 50):
            counted = await job.why(request=f"r{number}")
            assert (counted.request, counted.step) == (f"r{number}", number + 1)
            assert counted.reproduced or "so it was only counted" in str(counted)
        assert await job.why(request="r500") is None
        # Other symptoms do not wait for the flood to end.
        with job.publisher.request("other"):
            await job.run(op("Exp", x, called="big"), {x: [100]})
        assert "big at step" in str(await job.why())


@pytest.mark.parametrize("later", [-48, np.nan])
async def test_the_feeds_of_a_request_with_two_bad_runs_are_those_of_its_report(later):
    graph, y = root_graph()
    async with trapped(graph) as job:
        for request in ("first", "second"):
            with job.publisher.request(request):
                for value in (5, -3, later):
                    await job.run(y, {"x": rows(value)})
            finding = await job.why(request=request)
            assert finding.culprit.call == "Sqrt(-4) = NaN"
            assert load_feeds(job.listener.recording, finding)["x"].tolist() == [[-3, -3]]
            assert "A later run in a step that has a report went bad too" in str(finding)


async def test_a_flood_of_masks_makes_no_request_a_bad_one():
    graph, x = start()
    y = op("Add", x, graph.constant([0, -INF], "float32"))

    async def serve(number):
        with job.publisher.request(number):
            await job.run(y, {x: rows(1)})

    async with trapped(graph) as job:
        await asyncio.gather(*map(serve, range(30)))
        verdict = await job.verdict(request="*")
    assert verdict.finding is None and "it was a mask" in str(verdict)


async def test_an_edit_is_part_of_the_replay():
    graph, y = root_graph()
    async with trapped(graph) as job:
        async with job.listener.breakpoints("less") as pauses:
            run = asyncio.create_task(job.run(y, {"x": rows(5, 5)}))
            await (await soon(anext(pauses))).resume(value=rows(4, -7))
            await run
        finding = await job.why()
    assert finding.culprit.call == "Sqrt(-7) = NaN"
    assert "a pause edited less" in str(finding)


async def test_a_nan_that_only_the_replay_makes_is_not_blamed():
    gains = [1]
    graph, x = with_kernel(
        lambda x: x * (gains.pop() if gains else np.float32([[-1], [1]])), pure=True
    )
    y = op("Sqrt", op("Mine", x), called="replayed")
    finding = await finding_of(graph, y + op("Sqrt", x - 2, called="root"), {x: [[3], [1]]})
    assert (finding.module, finding.samples) == ("root", (1,))
    assert "the blame is a guess" in str(finding)


async def test_runs_that_are_taken_for_masked_without_a_replay_are_no_all_clear():
    graph, x = start()
    y = x + graph.constant(np.float32([0, -INF]))
    async with trapped(graph) as job:
        for _ in range(50):
            await job.run(y, {x: rows(1)})
        verdict = await job.verdict()
        assert verdict.finding is None
        assert "with -inf in a fetch had no replay" in str(verdict)
        await job.run(y, {x: [[np.nan, 1]]})
        assert (await job.why()).cause == "data"


async def test_the_trap_of_a_running_job_can_be_lifted_and_set_but_only_reports():
    graph, y = root_graph()
    async with trapped(graph) as job:
        await job.run(y, {"x": rows(1)})
        (answer,) = await job.listener.set_trap(on_fault="skip")
        assert "only reports" in str(answer)
        await job.listener.set_trap(False)
        await job.run(y, {"x": rows(0)})
        assert "The trap was off for some runs" in str(await job.verdict())
        await job.listener.set_trap()
        await job.run(y, {"x": rows(0)})
        assert (await job.why()).step == 2
