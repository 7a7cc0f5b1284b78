import asyncio
import weakref

import numpy as np
import pytest

from dbgstream import InvalidArgument, NotFound
from dbgstream.graph import Executor, Graph, Registry, Watch, ops


@pytest.fixture
def calls():
    return []


@pytest.fixture
def graph(calls):
    registry = Registry()
    registry.register_op("Trace", outputs=["a: float", "b: float"], attrs=["text: string"])

    @registry.register_kernel("Trace")
    def log(*, text):
        calls.append(text)
        return 1, 2.0

    return Graph(registry)


def log(graph, text, **options):
    return graph.add("Trace", name=text, text=text, **options)


async def test_only_what_is_needed_runs_once_and_after_its_control_inputs(graph, calls):
    second, first, target, _ = (
        log(graph, text) for text in ("second", "first", "target", "unused")
    )
    graph.add_control_edge(first, second)
    total = ops.add(*second.outputs)
    assert await Executor(graph).run([total, "second:1", total], targets=target) == [3, 2, 3]
    assert calls == ["first", "second", "target"]


async def test_a_feed_replaces_a_tensor_and_what_only_it_needed(graph, calls):
    source = log(graph, "source")
    x = graph.placeholder("x", "float32")
    total = ops.add(*source.outputs, name="total", control_inputs=[x])
    executor = Executor(graph)
    assert await executor.run(total * 2, {"total": 5}) == 10
    assert await executor.run(total, {"source:0": 5, "source:1": 5, x: 0}) == 10
    assert calls == []
    assert await executor.run([total, "source"], {"source:0": 5, x: 0}) == [7, 5]
    assert calls == ["source"]


async def test_an_edge_added_after_a_run_counts_in_the_next(graph, calls):
    late, node, executor = log(graph, "late"), log(graph, "node"), Executor(graph)
    await executor.run(node)
    graph.add_control_edge(late, node)
    await executor.run(node)
    assert calls == ["node", "late", "node"]


@pytest.mark.parametrize(
    ("fetch", "feeds", "error", "message"),
    [
        ("double", {}, InvalidArgument, "must be fed for placeholder 'count' .int32"),
        ("duble", {"count": [1]}, NotFound, "no tensor is named 'duble'; did you mean 'double'"),
        ("double", {"Count": [1]}, NotFound, "did you mean 'count'"),
        ("double", {"count": [1.5]}, InvalidArgument, "feed 'count:0'.*cannot be held as int32"),
        ("double", {"count": [2**31]}, InvalidArgument, "cannot be held as int32"),
        ("double", {"count": ["1"]}, InvalidArgument, "string values cannot"),
        ("double", {"count": [[1], []]}, InvalidArgument, "is not a tensor"),
        ("double", {"count": 1}, InvalidArgument, r"shape \(\); the tensor has \(None,\)"),
        ("double", {"count": [1], "count:0": [2]}, InvalidArgument, "fed twice"),
        ("double", [1], InvalidArgument, "feeds must map"),
        (None, {}, InvalidArgument, "None is not a tensor"),
    ],
)
async def test_a_wrong_call_names_its_cause(graph, fetch, feeds, error, message):
    ops.mul(graph.placeholder("count", "int32", [None]), 2, name="double")
    with pytest.raises(error, match=message):
        await Executor(graph).run([fetch], feeds)


async def test_feeds_are_taken_as_people_have_them(graph):
    x = graph.placeholder("x", "float32")
    executor, double = Executor(graph), x * 2
    strided = np.array([1, 0, 2], "float32")[::2]
    for value in ([1, 2], (1.0, 2.0), np.array([1, 2], ">f4"), np.array([1.0, 2.0]), strided):
        result = await executor.run(double, {x: value})
        np.testing.assert_array_equal(result, np.float32([2, 4]), strict=True)
    with pytest.raises(InvalidArgument, match="float64 values cannot be held as float32"):
        await executor.run(double, {x: 1e300})


async def test_strings_and_nonfinite_values_are_ordinary_results(graph):
    text = graph.placeholder("text", "string")
    joined, nan = await Executor(graph).run(
        [text + "\0" + "é", ops.log(graph.constant(-1.0))], {text: "a"}
    )
    assert joined.item() == "a\0é".encode() and np.isnan(nan)


async def test_a_cycle_outside_a_loop_is_spelled_out(graph):
    a = graph.constant(1, name="a")
    c = ops.neg(ops.neg(a, name="b"), name="c")
    graph.add_control_edge(c, a)
    with pytest.raises(InvalidArgument, match="cycle outside a loop: 'c' -> 'a' -> 'b' -> 'c'"):
        await Executor(graph).run(ops.neg(c))


async def test_watches_need_a_publisher(graph):
    with pytest.raises(InvalidArgument, match="need a publisher"):
        await Executor(graph).run(graph.constant(1, name="x"), watches=[Watch("x")])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("in_loop", [False, True])
async def test_tensors_are_freed_after_their_last_use(graph, is_async, in_loop):
    made, alive = [], []

    def grow(x):
        alive.append(sum(reference() is not None for reference in made))
        results = x + 1, x + 2
        made.extend(map(weakref.ref, results))
        return results

    async def grow_later(x):
        return grow(x)

    graph.registry.register_op("Grow", inputs=["x: float"], outputs=["y: float", "unused: float"])
    graph.registry.register_kernel("Grow")(grow_later if is_async else grow)

    def chain(x, length):
        return chain(graph.add("Grow", [x]).output(), length - 1) if length else x

    start = graph.constant([0.0, 0.0])
    if in_loop:
        end = ops.while_loop(lambda x: ops.reduce_max(x) < 20, lambda x: chain(x, 2), [start])[0]
    else:
        end = chain(start, 20)
    assert (await Executor(graph).run(end)).tolist() == [20, 20]
    assert alive == [0] + [1] * 19


async def test_runs_of_one_executor_overlap_without_mixing(graph):
    n = graph.placeholder("n", "int32")
    _, total = ops.while_loop(
        lambda i, _: i < n, lambda i, x: [i + 1, x + i], [graph.constant(0), 0]
    )
    executor, sizes = Executor(graph), [3000, 0, 2000, 10]
    results = await asyncio.gather(*(executor.run(total, {n: size}) for size in sizes))
    assert results == [sum(range(size)) for size in sizes]


@pytest.mark.parametrize("size", [1, 100_000])
async def test_an_endless_loop_shares_the_event_loop_and_can_be_cancelled(graph, size):
    (never,) = ops.while_loop(lambda x: True, lambda x: x + 1, [graph.constant(np.zeros(size))])
    executor = Executor(graph)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(executor.run(never), 0.1)
    assert await executor.run(graph.constant(1)) == 1
    await asyncio.get_running_loop().shutdown_default_executor()  # no thread is left looping
