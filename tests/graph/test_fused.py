import asyncio
import gc
import threading
import weakref

import numpy as np
import psutil
import pytest

from dbgstream import InvalidArgument
from dbgstream.graph import Executor, Graph, Watch, load_feeds
from tests.graph.test_onnx import CAPTURING, runtime, write  # noqa: F401
from tests.graph.test_trap import trapped
from tests.graph.watching import session
from tests.support import eventually, soon

pytestmark = pytest.mark.peer("onnx", "onnxruntime")

CHAIN = """g (float[N] x) => (float[N] y) <float[1] w = {3}> {
    a = Add(x, w)
    b = Mul(a, w)
    c = Neg(b)
    d = Sub(c, a)
    e = Abs(d)
    y = Add(e, x)
}"""
FEEDS = {"x": np.float32([1, 2])}


class Sessions:
    """The models that ONNX Runtime is given, and those that it runs, each as its nodes' outputs."""

    def __init__(self):
        self.made, self.ran, self.alive = [], [], weakref.WeakSet()
        self.before_making = lambda names: None

    def take_runs(self):
        ran, self.ran = self.ran, []
        return ran


@pytest.fixture
def sessions(monkeypatch):
    import onnx
    import onnxruntime

    seen = Sessions()

    class Spy(onnxruntime.InferenceSession):
        def __init__(self, model, *arguments, **options):
            nodes = onnx.load_from_string(model).graph.node
            self.names = "".join(node.output[0] for node in nodes)
            seen.before_making(self.names)
            super().__init__(model, *arguments, **options)
            seen.made.append(self.names)
            seen.alive.add(self)

        def run(self, *arguments):
            seen.ran.append(self.names)
            return super().run(*arguments)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Spy)
    return seen


@pytest.fixture
def chain(write):  # noqa: F811
    return Graph.load(write(CHAIN))


async def test_the_model_runs_whole_and_is_cut_only_while_a_gate_is_open(chain, sessions):
    async with session() as live:
        executor = Executor(chain, live.publisher, fused=True)
        for name, value, pieces in [
            ("b", [12, 15], ["ab", "cdey"]),
            ("y", [17, 22], ["abcdey"]),
            ("x", [1, 2], ["abcdey"]),
            ("w", [3], ["abcdey"]),
            ("b", [12, 15], ["ab", "cdey"]),
        ]:
            rule = await live.listener.watch(name, mode="values")
            assert (await executor.run("y", FEEDS)).tolist() == [17, 22]
            assert [(x.name, x.value.tolist()) for x in await live.received()] == [(name, value)]
            assert sessions.take_runs() == pieces
            await live.listener.unwatch(rule)
            await eventually(lambda name=name: not live.publisher.is_open(name))
            assert (await executor.run("y", FEEDS)).tolist() == [17, 22]
            assert (sessions.take_runs(), await live.received()) == (["abcdey"], [])
    assert sessions.made.count("ab") == 1


async def test_an_edit_flows_on_and_a_gate_opened_in_the_pause_counts(chain):
    async with session() as live, live.listener.breakpoints("a") as pauses:
        run = asyncio.create_task(Executor(chain, live.publisher, fused=True).run("y", FEEDS))
        pause = await soon(anext(pauses))
        await live.listener.watch("d", mode="values")
        await pause.resume(value=np.float32([10, 0]))
        assert (await soon(run)).tolist() == [41, 2]
        events = await live.received()
    assert [(x.name, x.value.tolist()) for x in events] == [("a", [4, 5]), ("d", [-40, 0])]


@pytest.mark.parametrize("fused", [False, True])
async def test_only_the_chosen_request_is_watched_and_held(chain, fused):
    async def serve(request, value):
        with live.publisher.request(request) as entered:
            return entered.step, (await executor.run("y", {"x": [value]})).item()

    async with session() as live, live.listener.breakpoints("c", request="slow") as pauses:
        executor = Executor(chain, live.publisher, fused=fused)
        held = asyncio.create_task(serve("slow", 1))
        others = asyncio.gather(*(serve(f"r{n}", n) for n in range(20)))
        pause = await soon(anext(pauses))
        assert [y for _, y in await soon(others)] == [5 * n + 12 for n in range(20)]
        assert (await soon(serve("later", 2)))[1] == 22
        await pause.resume(value=np.float32([4]))
        step, y = await soon(held)
        assert y == 1
        assert [(x.name, x.request, x.step) for x in await live.received()] == [("c", "slow", step)]


async def test_other_requests_flow_while_a_cut_is_built(chain, sessions):
    building, release = threading.Event(), threading.Event()

    def hold(names):
        if names == "abc":
            building.set()
            release.wait(60)

    async def serve(request):
        with live.publisher.request(request):
            return (await executor.run("y", FEEDS)).tolist()

    async with session() as live:
        executor = Executor(chain, live.publisher, fused=True)
        await live.listener.watch("b", request="old")
        await live.listener.watch("c", request="new")
        await serve("old")
        sessions.before_making = hold
        # More than the event loop has threads.
        waiting = asyncio.gather(*(serve("new") for _ in range(40)))
        try:
            await eventually(building.is_set)
            assert await soon(serve("plain")) == await soon(serve("old")) == [17, 22]
            assert not waiting.done()
        finally:
            release.set()
        assert await soon(waiting) == [[17, 22]] * 40
    assert sessions.made.count("abc") == 1


async def test_the_sessions_of_old_cuts_are_freed(write, sessions, monkeypatch):  # noqa: F811
    import onnx

    def add_weights(graph):
        for n in range(12):
            graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype="f"), f"w{n}"))

    monkeypatch.setattr("dbgstream.graph.runtime._fusion._SESSION_BYTES", 0)
    body = "\n".join(f"t{n + 1} = MatMul(t{n}, w{n})" for n in range(12))
    path = write(f"g (float[1, 64] t0) => (float[1, 64] t12) {{ {body} }}", edit=add_weights)
    feeds = {"t0": np.arange(64, dtype="f")[None]}
    async with session() as live:
        executor = Executor(Graph.load(path), live.publisher, fused=True)
        await executor.run("t12", feeds)
        for n in range(2, 11):
            result = await executor.run("t12", feeds, watches=Watch(f"t{n}", gated=False))
            np.testing.assert_array_equal(result, feeds["t0"])
        await executor.run("t12", feeds)
    gc.collect()
    assert len(sessions.made) == 19  # the whole one only once
    assert sum(each.names.count("t") for each in sessions.alive) <= 3 * 12


async def test_the_process_gives_back_the_memory_of_old_cuts(write, monkeypatch):  # noqa: F811
    import onnx

    def add_weights(graph):
        for n in range(12):
            graph.initializer.append(onnx.numpy_helper.from_array(np.eye(1024, dtype="f"), f"w{n}"))

    monkeypatch.setattr("dbgstream.graph.runtime._fusion._SESSION_BYTES", 0)
    body = "\n".join(f"t{n + 1} = MatMul(t{n}, w{n})" for n in range(12))
    path = write(f"g (float[1, 1024] t0) => (float[1, 1024] t12) {{ {body} }}", edit=add_weights)
    feeds, sizes = {"t0": np.ones((1, 1024), "f")}, []
    async with session() as live:
        executor = Executor(Graph.load(path), live.publisher, fused=True)
        for n in range(2, 11):
            await executor.run("t12", feeds, watches=Watch(f"t{n}", gated=False))
            sizes.append(psutil.Process().memory_info().rss >> 20)
    assert max(sizes) - sizes[0] < 2 * 48  # the cache holds twice the weights, and had them once


async def test_a_cut_that_cannot_be_built_fails_no_run(chain, sessions, caplog):
    def refuse(names):
        if names == "cdey":
            raise RuntimeError("out of memory")

    sessions.before_making = refuse
    async with session() as live:
        executor = Executor(chain, live.publisher, fused=True)
        for _ in range(2):
            y = await executor.run("y", FEEDS, watches=Watch("b", gated=False))
            assert (y.tolist(), [x.name for x in await live.received()]) == ([17, 22], ["b"])
    assert caplog.text.count("runs node by node, since: out of memory") == 1


async def test_a_cut_at_any_tensor_of_a_model_with_subgraphs_gives_the_same(write):  # noqa: F811
    path = write(CAPTURING)
    feeds = {"x": np.float32([1, 2, 3]), "flip": np.array(False), "count": np.array(2)}
    graph, expected = Graph.load(path), runtime(path, feeds)
    async with session() as live:
        executor = Executor(graph, live.publisher, fused=True)
        for name in [x.name for node in graph.nodes for x in node.outputs] + ["*"]:
            results = await executor.run(graph.outputs, feeds, watches=Watch(name, gated=False))
            for found, wanted in zip(results, expected, strict=True):
                np.testing.assert_array_equal(found, wanted, strict=True)
            assert name == "*" or [x.name for x in await live.received()] == [name]


async def test_inner_tensors_are_fed_and_fetched_and_nodes_added(chain):
    doubled = chain.tensor("y") * 2
    executor = Executor(chain, fused=True)
    results = await executor.run(["c", doubled, "w"], {"x": [1], "b": [-9]})
    assert [x.tolist() for x in results] == [[9], [12], [3]]


async def test_bad_options_and_bad_runs_are_named(chain, write):  # noqa: F811
    with pytest.raises(InvalidArgument, match="is for an ONNX model"):
        Executor(Graph(), fused=True)
    with pytest.raises(InvalidArgument, match="providers need fused=True"):
        Executor(chain, providers=["CPUExecutionProvider"])
    with pytest.raises(InvalidArgument, match=r"'CUDA' is not an execution provider.*CPUExec"):
        Executor(chain, fused=True, providers=["CUDA", "CPUExecutionProvider"])
    cpu = "CPUExecutionProvider"
    for providers in (cpu, [cpu], [(cpu, {})], (cpu, {})):
        y = await Executor(chain, fused=True, providers=providers).run("y", FEEDS)
        assert y.tolist() == [17, 22]
    graph = Graph.load(write("g (float[N] x, float[M] z) => (float[N] y) { y = Add(x, z) }"))
    with pytest.raises(InvalidArgument, match=r"the model failed.*Add"):
        await Executor(graph, fused=True).run("y", {"x": [1, 2], "z": [1, 2, 3]})


@pytest.mark.parametrize("fused", [False, True])
async def test_a_replay_uses_what_a_random_node_drew_and_draws_nothing(write, fused):  # noqa: F811
    path = write("""g (float[N] x) => (float[N] y, float[N] noise) {
        noise = RandomNormalLike <seed = 7.0> (x)
        sum = Add(x, noise)
        y = Sqrt(sum)
    }""")
    feeds = {"x": np.float32([50, 50, -50, 50])}
    plain = Executor(Graph.load(path), fused=fused)
    expected = [await plain.run("noise", feeds) for _ in range(2)]
    async with trapped(Graph.load(path), fused=fused) as job:
        await job.run("y", feeds)
        finding = await job.why()
        assert finding.culprit.operands[0].value == np.float32(-50) + expected[0][2]
        assert (await job.run("noise", feeds)).tolist() == expected[1].tolist()


@pytest.mark.peer("huggingface_hub")
async def test_minilm_is_cut_inside_and_its_nan_is_explained():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (4, 12))
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": 0 * ids}
    (expected,) = runtime(path, feeds)
    graph = Graph.load(path)
    inner = [node for node in graph.nodes if node.op == "Softmax"][3].output()
    async with trapped(graph, fused=True) as job:
        for watches in (None, Watch(inner, gated=False)):
            result = await job.run("last_hidden_state", feeds, watches=watches)
            np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4)
        feeds["attention_mask"][2, 5] = 3  # as when two masks are added
        with job.publisher.request("poison"):
            assert np.isnan(await job.run("last_hidden_state", feeds)).any()
        finding = await job.why()
        saved = load_feeds(job.listener.recording, finding)
    assert (finding.module, finding.cause) == ("/Mul", "overflow")
    assert finding.culprit.call == "Mul(-2, -3.403e+38) = inf"
    assert "became NaN in /encoder/layer.0/attention/self/Softmax" in str(finding)
    assert (finding.request, finding.samples) == ("poison", (2,))
    assert {name: x.tolist() for name, x in saved.items()} == {
        n: x.tolist() for n, x in feeds.items()
    }


async def test_a_nan_in_a_fetched_sequence_is_trapped(write):  # noqa: F811
    path = write("""g (float[N] x) => (seq(float[N]) items) {
        root = Sqrt(x)
        items = SequenceConstruct(x, root)
    }""")
    async with trapped(Graph.load(path), fused=True) as job:
        await job.run("items", {"x": [1, -4]})
        assert (await job.why()).culprit.call == "Sqrt(-4) = NaN"
