import numpy as np
import pytest

from dbgstream import InvalidArgument, NotFound, OutOfRange
from dbgstream.graph import (
    Executor,
    Graph,
    Output,
    Registry,
    Watch,
    depth_first_search,
    ops,
    post_order,
    reverse_post_order,
)
from dbgstream.graph.model._values import compatible


@pytest.fixture
def graph():
    registry = Registry()
    registry.register_op("Source", outputs=["a: float", "b: float"])
    registry.register_op("Pass", inputs=["x: float"], outputs=["y: float"])
    registry.register_op(
        "Join",
        inputs=["parts: N * T", "scale: float64"],
        outputs=["joined: T"],
        attrs=["N: int", "T: {float32, int32}", "mode: {'sum', 'max'} = 'sum'", "axes: list(int)"],
    )
    return Graph(registry)


def names(nodes):
    return [node.name for node in nodes]


def test_a_declared_op_builds_with_names_scopes_devices_and_control_inputs(graph):
    source = graph.add("Source", name="source")
    first = graph.add("NoOp", name="first")
    waiting = graph.control_dependencies([first])
    with graph.scope("outer"), graph.scope("inner"), graph.device("/gpu:1"), waiting:
        node = graph.add("Join", [*source.outputs, 2], axes=[1], control_inputs=[source])
    assert [output.dtype for output in source.outputs] == ["float32", "float32"]
    assert (node.name, node.device) == ("outer/inner/Join", "/gpu:1")
    assert node.control_inputs == (first, source)
    assert dict(node.attrs) == {"N": 2, "T": "float32", "mode": "sum", "axes": (1,)}
    assert [x.dtype for x in node.inputs] == ["float32", "float32", "float64"]
    after = graph.add("Pass", [source.output(1)])
    assert (after.name, after.device, after.control_inputs) == ("Pass", "", ())


def test_names_are_made_unique(graph):
    made = [graph.constant(0, name=name).node for name in ("a", "a_2", "a", "a", "a")]
    assert names(made) == ["a", "a_2", "a_1", "a_3", "a_4"]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("Pass", ["i"], {}, "input 'x' must be float32, but 'i:0' is int32"),
        ("Add", ["x", "i"], {}, "input 'y' must be float32, but 'i:0' is int32"),
        ("Add", ["i", 1.5], {}, "cannot be held as int32"),
        ("Add", ["x", None], {}, "None is not a tensor"),
        ("Add", ["x", [1.0, 2.0]], {}, r"shapes \(3,\) and \(2,\) do not broadcast"),
        ("Tanh", ["i"], {}, "input 'x' is int32, not one of float32"),
        ("Pass", ["x", "x"], {}, r"takes 1 input\(s\), got 2"),
        ("Join", ["x", 1], {}, "attribute 'axes' is missing"),
        ("Join", ["x", 1], {"axes": 1}, "attribute 'axes' cannot be 1"),
        ("Join", ["x", 1], {"axes": [], "mode": "min"}, "must be one of sum, max"),
        ("Pass", ["x"], {"alpha": 1}, "no attribute 'alpha'"),
        ("Pass", ["x"], {"device": "/gpu:x:y"}, "is not a device"),
        ("MatMul", ["x", "x"], {}, "it multiplies matrices"),
        ("Reshape", ["x", [2, 2]], {}, "cannot reshape"),
    ],
)
def test_a_wrong_node_is_refused_by_name_and_leaves_nothing(graph, op, inputs, attrs, message):
    known = {"x": graph.placeholder("x", float, [3]), "i": graph.placeholder("i", np.int32)}
    inputs = [known[x] if isinstance(x, str) else x for x in inputs]
    with pytest.raises(InvalidArgument, match=f"node 'culprit' \\({op}\\): .*{message}"):
        graph.add(op, inputs, name="culprit", **attrs)
    assert names(graph.nodes) == ["x", "i"]


def test_mistyped_names_get_close_matches(graph):
    x = graph.placeholder("dense/input", "float32")
    with pytest.raises(NotFound, match="did you mean 'MatMul'"):
        graph.add("Matmul", [x, x])
    with pytest.raises(NotFound, match="did you mean 'dense/input'"):
        graph.tensor("dense/imput")
    with pytest.raises(OutOfRange, match="does not have output 1"):
        graph.tensor("dense/input:1")
    assert graph.tensor(" dense/input:0\n") == x


def test_tensors_of_another_graph_and_python_conditions_are_refused(graph):
    x = graph.constant(1)
    with pytest.raises(InvalidArgument, match="not in this graph"):
        ops.add(x, Graph().constant(1))
    with pytest.raises(InvalidArgument, match=r"use ops\.cond"):
        bool(x < 2)
    with pytest.raises(InvalidArgument, match="flaot32"):
        graph.placeholder("y", "flaot32")


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"inputs": ["x"]}, "not of the form"),
        ({"inputs": ["x: T"]}, "no dtype and no type attribute"),
        ({"inputs": ["x: N * float"]}, "needs an attribute 'N: int'"),
        ({"attrs": ["k: integer"]}, "none of the kinds"),
        ({"attrs": ["k: int = many"]}, "cannot be 'many'"),
        ({"outputs": ["y: float", "y: float"]}, "repeated"),
    ],
)
def test_a_wrong_declaration_is_refused(declaration, message):
    with pytest.raises(InvalidArgument, match=f"op 'Mine': .*{message}"):
        Registry().register_op("Mine", **declaration)


def test_registries_are_independent(graph):
    assert "Source" in graph.registry and "Source" not in Graph().registry
    with pytest.raises(InvalidArgument, match="already registered"):
        graph.registry.register_op("Add")


async def test_a_constant_is_a_copy_and_so_is_its_fetch(graph):
    value = np.ones(2)
    constant, executor = graph.constant(value), Executor(graph)
    value[0] = 5
    (await executor.run(constant))[1] = 5
    assert (await executor.run(constant)).tolist() == [1, 1]


def test_python_values_get_tensorflows_dtypes(graph):
    values = (1, 2**40, 1.0, True, "text", 1j, np.float64(1), [1, 2.5])
    expected = "int32 int64 float32 bool string complex64 float64 float32"
    assert [graph.constant(value).dtype for value in values] == expected.split()


X = np.arange(1, 7, dtype="float32").reshape(2, 3)
IMAGE = np.arange(16, dtype="float32").reshape(1, 4, 4, 1)


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: (2 - x) * x / 4 + (-x) ** 2 % 5 // 2, (2 - X) * X / 4 + X**2 % 5 // 2),
        (lambda x: X.T @ x, X.T @ X),
        (lambda x: ops.matmul(x, x, transpose_b=True), X @ X.T),
        (lambda x: ops.where(x >= 3, x, 0), np.where(X >= 3, X, 0)),
        (lambda x: ops.reduce_sum(x), X.sum()),
        (lambda x: ops.reduce_max(x, 1, keepdims=True), X.max(1, keepdims=True)),
        (lambda x: ops.transpose(x), X.T),
        (lambda x: ops.squeeze(ops.expand_dims(x, 1), 1), X),
        (lambda x: ops.concat(ops.split(x, 3, 1)[::-1], 1), X[:, ::-1]),
        (lambda x: ops.stack([x, ops.ones_like(x)], 1), np.stack([X, X * 0 + 1], 1)),
        (lambda x: ops.gather(ops.slice(x, [0, 1], [-1, 2]), 1), X[1, 1:]),
        (lambda x: ops.one_hot(ops.argmax(x, 1), 3), np.eye(3, dtype="float32")[[2, 2]]),
        (lambda x: ops.cast(ops.argmin(x), "uint8"), np.zeros(3, "uint8")),
        (lambda x: ops.add_n([ops.clip(x, 2, 4), ops.fill(ops.shape(x), 1.0)]), X.clip(2, 4) + 1),
        (lambda x: ops.broadcast_to(ops.reshape(x, [-1]), [2, 6]), np.tile(X.ravel(), (2, 1))),
    ],
)
async def test_op_functions_agree_with_numpy(graph, build, expected, known):
    x = graph.placeholder("x", "float32", X.shape if known else None)
    output = build(x)
    result = await Executor(graph).run(output, {x: X})
    np.testing.assert_array_equal(result, expected, strict=True)
    assert compatible(output.shape, result.shape)


async def test_image_op_functions(graph):
    image = graph.constant(IMAGE)
    sums = ops.conv2d(image, np.ones((2, 2, 1, 1)), 2)
    results = await Executor(graph).run(
        [sums, ops.avg_pool(image, 2, 2), ops.max_pool(image, 2, 2)]
    )
    expected = [[10, 18, 42, 50], [2.5, 4.5, 10.5, 12.5], [5, 7, 13, 15]]
    assert [result.ravel().tolist() for result in results] == expected


@pytest.mark.parametrize("op", ["Conv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool"])
async def test_channels_first_gives_what_channels_last_does(graph, op):
    # TensorFlow is the judge of channels last, but on many CPUs has no kernels for these.
    image = np.random.default_rng(0).normal(size=(2, 7, 6, 3))
    results = []
    for data_format, order in (("NHWC", [0, 1, 2, 3]), ("NCHW", [0, 3, 1, 2])):
        inputs, attrs = [image.transpose(order)], {"strides": np.take([1, 2, 3, 1], order)}
        if "Pool" in op:
            attrs["ksize"] = np.take([1, 3, 2, 1], order)
        else:
            inputs.append(np.arange(36.0).reshape(3, 2, 3, 2))
        node = graph.add(op, inputs, padding="SAME", data_format=data_format, **attrs)
        results.append((await Executor(graph).run(node)).transpose(np.argsort(order)))
    np.testing.assert_allclose(*results, 1e-12)


def test_traversals_follow_data_and_control_edges(graph):
    w1, w2, source = (graph.add("Source", name=name) for name in ("w1", "w2", "input"))
    with graph.control_dependencies([w1]):
        t1 = ops.add(w1, source.output(1), name="t1")
    t2 = graph.add("Pass", [t1], name="t2", control_inputs=[w2])
    late = graph.add("NoOp", name="late")
    graph.add_control_edge(late, w1)
    assert names(post_order(graph)) == ["t2", "w2", "t1", "input", "w1", "late"]
    assert names(reverse_post_order(graph)) == ["late", "w1", "input", "t1", "w2", "t2"]
    assert names(post_order(graph, start=["w2"])) == ["t2", "w2"]
    calls = []
    depth_first_search(
        graph,
        lambda node: calls.append(f"+{node.name}"),
        lambda node: calls.append(f"-{node.name}"),
        start=[Output(t2)],
        reverse=True,
    )
    assert " ".join(calls) == "+t2 +t1 +w1 +late -late -w1 +input -input -t1 +w2 -w2 -t2"


def test_traversals_order_every_edge_of_a_loop_but_its_back_edge(graph):
    limit = graph.constant(5)
    ops.while_loop(lambda i, j: j < limit, lambda i, j: [j + limit, i], [graph.constant(0), 1])
    order = reverse_post_order(graph)
    assert sorted(names(order)) == sorted(names(graph.nodes))
    for node in order:
        for source in [*(x.node for x in node.inputs), *node.control_inputs]:
            assert (order.index(source) > order.index(node)) == (source.op == "NextIteration")
    reached = names(post_order(graph, start=["body/Add"]))
    assert {"Merge", "Exit"} <= set(reached) and len(reached) == len(set(reached))


async def test_a_chain_of_100000_nodes_is_walked_and_run(graph):
    end = start = graph.placeholder("x", "int32")
    for _ in range(100_000):
        end = ops.neg(end)
    assert reverse_post_order(graph) == list(graph.nodes)
    assert await Executor(graph).run(end, {start: 3}) == 3


def test_one_node_or_its_name_stands_for_a_list_of_nodes(graph):
    first = graph.constant(1, name="first")
    for given in (first, first.node, "first", ["first"]):
        assert graph.constant(2, control_inputs=given).node.control_inputs == (first.node,)
        with graph.control_dependencies(given):
            assert graph.constant(3).node.control_inputs == (first.node,)
        assert set(post_order(graph, start=given)) == set(graph.nodes)


async def test_the_operator_multiplies_batches_of_matrices(graph):
    a, b = np.arange(24, dtype=np.float32).reshape(2, 3, 2, 2)
    products = await Executor(graph).run([graph.constant(a) @ b[0], a @ graph.constant(b[0])])
    assert np.array_equal(products, [a @ b[0]] * 2)


async def test_arguments_of_the_wrong_kind_are_named(graph):
    x = graph.constant(1)
    for mistake, message in [
        (lambda: graph.constant(1, name=3), "name must be text"),
        (lambda: graph.constant(1, device=0), "0 is not a device"),
        (lambda: graph.scope(None), "scope must be text"),
        (lambda: Watch("x", slot="0"), "slot must be a whole number"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            mistake()
    with pytest.raises(InvalidArgument, match="feeds come second"):
        await Executor(graph).run({x: 2})
