import asyncio
import json
from pathlib import Path
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest

from dbgstream import (
    Client,
    Error,
    InvalidArgument,
    Listener,
    ProtocolError,
    Publisher,
    Unsupported,
)
from dbgstream.graph import Executor, Graph, Watch
from tests.graph.scripts import report_of
from tests.graph.watching import session
from tests.support import soon

pytestmark = pytest.mark.peer("onnx", "onnxruntime")
HEADER = '<ir_version: 10, opset_import: ["": 21, "mine": 1]>'


@pytest.fixture
def write(tmp_path):
    import onnx

    def write(text, name="model.onnx", edit=None, **options):
        model = onnx.parser.parse_model(HEADER + text)
        if edit:
            edit(model.graph)
        onnx.save(model, tmp_path / name, "protobuf", **options)
        return tmp_path / name

    return write


def runtime(model, feeds):
    import onnxruntime

    return onnxruntime.InferenceSession(model).run(None, feeds)


CAPTURING = """
g (float[N] x, bool flip, int64 count) => (float[N] y, float[K, N] rows, float[N] total) {
    two = Constant <value = float {2}> ()
    double = Mul(x, two)
    y, rows = Loop(count, , x) <body = b (int64 i, bool go, float[N] a) => (bool on, float[N] b, float[N] row) {
        on = Identity(go)
        b = If(flip) <
            then_branch = t () => (float[N] less) { less = Sub(a, double) },
            else_branch = e () => (float[N] more) { more = mine.Grow(a, double) }>
        row = Identity(b)
    }>
    total = Scan(x, rows) <num_scan_inputs = 1, body = s (float[N] sum, float[N] item) => (float[N] next) {
        scaled = Mul(item, two)
        next = Add(sum, scaled)
    }>
}
<domain: "mine", opset_import: ["": 21]>
Grow (a, b) => (c) { c = Add(a, b) }
"""  # noqa: E501


async def test_subgraphs_capture_outer_tensors_and_call_functions(write):
    def reverse(graph):
        graph.node.reverse()

    graph = Graph.load(write(CAPTURING, edit=reverse))
    executor = Executor(graph)
    assert [x.name for x in graph.inputs] == ["x", "flip", "count"]
    for flip, count, size in [(True, 3, 2), (False, 2, 5)]:
        feeds = {"x": np.arange(size, dtype="f"), "flip": np.array(flip), "count": np.array(count)}
        results = await executor.run(graph.outputs, feeds)
        for found, expected in zip(results, runtime(write(CAPTURING), feeds), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
    feeds = {"x": [1], "flip": True, "count": 2, "double": [10]}
    assert await executor.run("y", feeds) == [-19]


async def test_sequences_and_optionals_flow_and_are_shown_without_a_value(write):
    path = write("""
        g (seq(float[2]) items, optional(float) limit, float[2] x) => (seq(float[2]) longer, bool has, float[2] y) {
            longer = SequenceInsert(items, x)
            has = OptionalHasElement(limit)
            top = Constant <value_float = 1.5> ()
            y = Clip(x, , top)
        }""")  # noqa: E501
    graph = Graph.load(path)
    async with session() as live:
        executor, watches = Executor(graph, live.publisher), [Watch("longer", gated=False)]
        for items, limit in (([], None), ([np.float32([5, 6])], np.float32(1))):
            feeds = {"items": items, "limit": limit, "x": [1, 2]}
            longer, has, y = await executor.run(graph.outputs, feeds, watches=watches)
            assert (len(longer), has, y.tolist()) == (len(items) + 1, limit is not None, [1, 1.5])
        events = await live.received()
    assert [x.missing.partition(":")[0] for x in events] == ["unsupported"] * 2


@pytest.mark.parametrize(("code", "dtype"), [(16, "bfloat16"), (17, "float8_e4m3fn"), (22, "int4")])
async def test_inner_tensors_keep_dtypes_that_numpy_lacks(write, code, dtype):
    def retype(graph):
        graph.node[0].attribute[0].i = code

    text = (
        "g (float[3] x) => (float[3] y) { small = Cast <to = 1> (x)\n y = Cast <to = 1> (small) }"
    )
    small, y = await Executor(Graph.load(write(text, edit=retype))).run(
        ["small", "y"], {"x": [1, -2, 3]}
    )
    assert small.dtype == getattr(ml_dtypes, dtype)
    assert small.astype("f").tolist() == y.tolist() == [1, -2, 3]


async def test_an_exports_modules_wait_for_a_late_listener_and_in_no_queue(write, tmp_path):
    def add_scopes(graph):
        graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'fc', 'y']")

    graph = Graph.load(write("g (float x) => (float y) { y = Neg(x) }", edit=add_scopes))
    async with Publisher(f"unix://{tmp_path}/s") as publisher:
        assert await soon(Executor(graph, publisher).run("y", {"x": 1})) == -1
        assert publisher.counters().queued_bytes == 0  # or closing would wait for a listener
        async with Listener(None, socket=tmp_path / "s", history=64 << 20) as listener:
            await publisher.ready()
            await publisher.flush()
            (note,) = await listener.notes("modules")
    assert note.data == {"": [["y"]], "fc": [["y"]]}


async def test_text_is_bytes_between_nodes(write):
    path = write(
        "g (string[1] x) => (string[1] y) { z = StringConcat(x, x)\n y = StringConcat(z, x) }"
    )
    assert (await Executor(Graph.load(path)).run("y", {"x": ["é"]})).tolist() == ["ééé".encode()]


WEIGHTED = "g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }"


def add_weights(graph):
    import onnx

    graph.initializer.append(onnx.numpy_helper.from_array(np.float32([3, 4]), "w"))


async def test_external_data_is_read_and_its_absence_is_named(write):
    outside = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    path = write(WEIGHTED, "model.pb", add_weights, **outside)
    executor = Executor(Graph.load(path))
    assert (await executor.run("y", {"x": [1, 2]})).tolist() == [3, 8]
    assert (await executor.run("y", {"x": [1, 2], "w": [0, 1]})).tolist() == [0, 2]
    path.with_name("weights.bin").unlink()
    with pytest.raises(InvalidArgument, match=r"external data.*weights\.bin"):
        Graph.load(path)


async def test_external_data_may_be_linked_as_in_a_cache_but_not_from_anywhere(write, tmp_path):
    for name in ("blobs", "snapshot", "elsewhere"):
        (tmp_path / name).mkdir()
    outside = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    blob = write(WEIGHTED, "blobs/model", add_weights, **outside)
    model, weights = tmp_path / "snapshot/model.onnx", tmp_path / "snapshot/weights.bin"
    model.symlink_to(blob)
    weights.symlink_to(blob.with_name("weights.bin"))
    assert (await Executor(Graph.load(model)).run("y", {"x": [1, 2]})).tolist() == [3, 8]
    weights.write_bytes(b"short")
    with pytest.raises(InvalidArgument, match="has 5 bytes"):
        Graph.load(model)
    weights.unlink()
    weights.symlink_to(blob.with_name("weights.bin").rename(tmp_path / "elsewhere/weights.bin"))
    with pytest.raises(InvalidArgument, match="not a file in the model's directory"):
        Graph.load(model)
    weights.unlink()
    weights.symlink_to(weights)
    with pytest.raises(InvalidArgument, match="external data cannot be read"):
        Graph.load(model)


NEVER_RUNS = """
g (float[3] x, int64 count) => (float[K, 3] rows) {
    y, rows = Loop(count, , x) <body = b (int64 i, bool go, float[] a) => (bool on, float[] b, float[] row) {
        on = Identity(go)
        b = Add(a, x)
        row = Neg(x)
    }>
}"""  # noqa: E501


async def test_a_loop_that_never_runs_has_the_runtimes_shapes(write):
    def forget_shapes(graph):
        body = graph.node[0].attribute[0].g
        for value in (*body.input[2:], *body.output[1:]):
            value.type.tensor_type.ClearField("shape")

    path = write(NEVER_RUNS, edit=forget_shapes)
    executor = Executor(Graph.load(path))
    for count in (2, 0, 1):
        feeds = {"x": np.ones(3, "f"), "count": np.array(count)}
        rows = await executor.run("rows", feeds)
        assert rows.shape == runtime(path, feeds)[0].shape == (count, 3)


async def test_an_empty_result_does_not_check_the_branch_that_was_not_taken(write):
    path = write("""g (float[N, K] x, bool flat) => (float[N, K] y) {
        y = If(flat) <
            then_branch = t () => (a) { axes = Constant <value = int64[1] {1}> () a = Squeeze(x, axes) },
            else_branch = e () => (b) { b = Identity(x) }>
    }""")  # noqa: E501
    feeds = {"x": np.ones((0, 4), "f"), "flat": np.array(False)}
    assert (await Executor(Graph.load(path)).run("y", feeds)).shape == (0, 4)


async def test_a_seeded_loop_that_carries_an_empty_tensor_does_not_repeat_itself(write):
    path = write("""g (float[N] x, int64 count) => (float[N] y, float[K, 2] rows) {
        y, rows = Loop(count, , x) <body = b (int64 i, bool go, float[N] a) => (on, o, row) {
            on = Identity(go)
            o = Identity(a)
            row = RandomUniform <seed = 1.0, shape = [2]> ()
        }>
    }""")
    executor, feeds = Executor(Graph.load(path)), {"x": np.ones(0, "f"), "count": np.array(1)}
    ours = [await executor.run("rows", feeds | {"count": np.array(count)}) for count in (1, 2)]
    expected = runtime(path, feeds | {"count": np.array(3)})[1]
    np.testing.assert_array_equal(np.concatenate(ours), expected)


async def test_strings_in_a_sequence_are_bytes(write):
    text = """g (seq(string[N]) s, string[N] t) => (seq(string[N]) both) {
        both = SequenceInsert(s, t)
    }"""
    feeds = {"s": [np.array(["é".encode()], object)], "t": ["b"]}
    both = await Executor(Graph.load(write(text))).run("both", feeds)
    assert [item.tolist() for item in both] == [["é".encode()], [b"b"]]


async def test_calls_of_a_function_share_a_session(write, monkeypatch):
    import onnxruntime

    path = write("""g (float[3] x) => (float[3] b) {
        a = mine.twice(x)
        b = mine.twice(a)
    }
    <domain: "mine", opset_import: ["": 21]>
    twice (x) => (y) { y = Add(x, x) }""")
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", spy := Mock(wraps=onnxruntime.InferenceSession)
    )
    assert (await Executor(Graph.load(path)).run("b", {"x": [1, 2, 3]})).tolist() == [4, 8, 12]
    assert spy.call_count == 1


async def test_each_call_of_a_seeded_function_has_its_own_generator(write):
    path = write("""g (float[3] x) => (float[3] a, float[3] b) {
        a = mine.wrapped(x)
        b = mine.wrapped(x)
    }
    <domain: "mine", opset_import: ["": 21]>
    noise (x) => (y) { y = RandomUniformLike <seed = 1.0> (x) }
    <domain: "mine", opset_import: ["": 21, "mine": 1]>
    wrapped (x) => (y) { y = mine.noise(x) }""")
    feeds = {"x": np.ones(3, "f")}
    ours = await Executor(Graph.load(path)).run(["a", "b"], feeds)
    np.testing.assert_array_equal(ours, runtime(path, feeds))


async def test_large_weights_can_be_fed_although_their_node_has_packed_them(write):
    import onnx

    weights, x = np.arange(200 * 200, dtype="f").reshape(200, 200) % 7, np.ones((3, 200), "f")

    def add_matrix(graph):
        graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))

    path = write("g (float[3, 200] x) => (float[3, 200] y) { y = MatMul(x, w) }", edit=add_matrix)
    executor = Executor(Graph.load(path))
    for feeds, sign in (({"x": x}, 1), ({"x": x, "w": -weights}, -1), ({"x": x}, 1)):
        np.testing.assert_array_equal(await executor.run("y", feeds), sign * x @ weights)


async def test_sparse_initializers_are_dense_constants(write):
    import onnx

    def add_sparse(graph):
        values, at = (
            onnx.numpy_helper.from_array(x, "w") for x in (np.float32([4]), np.int64([1]))
        )
        graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, at, [2]))

    graph = Graph.load(write(WEIGHTED, edit=add_sparse))
    assert (await Executor(graph).run("y", {"x": [1, 2]})).tolist() == [0, 8]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = mine.Odd(x)\n y = Strange(a)", r"unsupported ops: Strange \(node 'y'\), mine\.Odd"),
        ("a = Neg(y)\n y = Neg(a)", "cycle outside a loop"),
        ("y = Neg(gone)", "needs the tensor 'gone'"),
        ("a = Neg(x)", "the model needs the tensor 'y'"),
        ("y = Neg(x)\n y = Abs(x)", "two nodes make the tensor 'y'"),
    ],
)
def test_a_malformed_model_is_refused_with_the_cause(write, body, message):
    with pytest.raises(Error, match=rf"model\.onnx: .*{message}"):
        Graph.load(write(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_truncated_and_foreign_files_are_refused(write):
    path = write(WEIGHTED, edit=add_weights)
    whole = path.read_bytes()
    for content in (b"", whole[:2], whole[:40], whole[:-1], b"version https://git-lfs\n"):
        path.write_bytes(content)
        with pytest.raises(ProtocolError, match="truncated, or of another format"):
            Graph.load(path)


async def test_a_failing_node_is_named_and_a_model_is_not_a_graphdef(write, tmp_path):
    graph = Graph.load(write("g (float[N] x, float[M] w) => (float[N] y) { [sum] y = Add(x, w) }"))
    executor = Executor(graph)
    with pytest.raises(
        InvalidArgument, match=r"node 'sum' \(Add\) failed: .*(broadcast|dimensions)"
    ):
        await executor.run("y", {"x": [1, 2], "w": [1, 2, 3]})
    assert await executor.run("y", {"x": [1], "w": [2]}) == [3]
    with pytest.raises(Unsupported, match="ONNX model cannot be written"):
        graph.save(tmp_path / "graph.pb")


def test_onnx_node_cases_pass_where_onnx_runtime_does():
    report = report_of("onnx_cases")
    assert report["runtime passes"] > 1000
    assert len(report["failures"]) <= report["runtime passes"] / 100, json.dumps(report, indent=1)
    listed = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
    assert [name for name in report["failures"] if f"`{name}`" not in listed] == []


@pytest.mark.peer("huggingface_hub")
async def test_minilm_matches_onnx_runtime_and_any_inner_tensor_can_be_edited():
    import onnx
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 24))
    mask = np.int64(np.arange(24) < [[24], [15]])
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    graph = Graph.load(path)
    assert sum(node.op not in ("Const", "Placeholder") for node in graph.nodes) == 637
    inner = [node for node in graph.nodes if node.op == "Softmax"][3].output().name
    async with (
        asyncio.timeout(200),
        session(max_bytes=256 << 20) as live,
        Client(live.listener.url, token=live.listener.token) as client,
    ):
        executor = Executor(graph, live.publisher)
        closed = await executor.run("last_hidden_state", feeds)
        np.testing.assert_allclose(closed, runtime(path, feeds)[0], rtol=0, atol=1e-4)
        assert await live.received() == []

        tensors = [x.name for node in graph.nodes for x in node.outputs]
        for pattern, mode, expected in ((inner, "values", [inner]), ("*", "stats", tensors)):
            rule = await client.watch(pattern, mode=mode)
            assert (await executor.run("last_hidden_state", feeds)).tobytes() == closed.tobytes()
            assert [event.name for event in await live.received()] == expected
            await client.unwatch(rule)

        async with client.breakpoints(inner) as pauses:
            run = asyncio.create_task(executor.run("last_hidden_state", feeds))
            pause = await anext(pauses)
            uniform = np.full_like(pause.event.value, 1 / 24)
            await pause.resume(value=uniform)
            edited = await run

    # The independent answer: the model itself, with that tensor made an input.
    model = onnx.load(path)
    model.graph.node.remove(next(node for node in model.graph.node if inner in node.output))
    model.graph.input.append(onnx.helper.make_tensor_value_info(inner, 1, uniform.shape))
    (expected,) = runtime(model.SerializeToString(), {**feeds, inner: uniform})
    np.testing.assert_allclose(edited, expected, rtol=0, atol=1e-4)
    assert abs(edited - closed).max() > 0.1
