import random
import re
from pathlib import Path

import numpy as np
import pytest

from dbgstream import Error, InvalidArgument, LimitExceeded, NotFound, ProtocolError, Unsupported
from dbgstream._wire.messages import tf
from dbgstream.graph import Executor, Graph, Registry, ops
from dbgstream.graph.formats._graphdef_reader import _FUNCTIONAL
from dbgstream.graph.model._registry import BUILT_IN, layers_of

FLOAT = {"T": tf.AttrValue(type=tf.DataType(1))}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my graph.pb"


@pytest.fixture
def saved(path):
    graph = Graph()
    x = graph.placeholder("x", "float32", [None, 2])
    weights = graph.constant(np.float32([[1, 1], [0, 1]]))
    loop = ops.while_loop(lambda y: ops.reduce_max(y) < 5, lambda y: y @ weights, [x], name="loop")
    ops.identity(loop[0], name="y", device="GPU")
    graph.save(path)
    return graph


def write(path, *nodes, functions=()):
    library = bytes(tf.FunctionDefLibrary(list(functions)))
    path.write_bytes(bytes(tf.GraphDef([tf.NodeDef(*node) for node in nodes], library)))


async def test_a_saved_graph_loads_as_it_was(saved, path):
    def described(graph):
        return {
            n.name: (n.op, [x.name for x in n.inputs], repr(sorted(n.attrs.items())))
            for n in graph.nodes
        }

    loaded = Graph.load(str(path))
    assert described(loaded) == described(saved)
    assert loaded.node("y").device.endswith("/device:GPU:0")
    assert loaded.node("loop/Exit").loop.frame_name == "loop"
    assert [x.name for x in (*loaded.inputs, *loaded.outputs)] == ["x:0", "y:0"]
    assert (await Executor(loaded).run("y", {"x": [[1, 0]]})).tolist() == [[1, 5]]
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_users_ops_and_labels_cross_with_their_registry(path):
    registry = Registry()
    attrs = {"shapes": ((1, None), None), "words": ("é", ""), "scale": 0.5, "types": ("bool",)}
    kinds = ["shapes: list(shape)", "words: list(string)", "scale: float", "types: list(type)"]
    registry.register_op("Mine", attrs=kinds)
    graph = Graph(registry)
    graph.add("Mine", label="exact", **attrs)
    graph.save(path)
    node = Graph.load(path, registry).node("Mine")
    assert (dict(node.attrs), node.label) == (attrs, "exact")


def test_unsupported_ops_are_all_listed_even_those_inside_functions(path):
    function = tf.FunctionDef(tf.OpDef("f"), [tf.NodeDef("inner", "Svd")])
    write(path, ("a", "FFT"), ("b", "VarHandleOp"), ("c", "FFT"), ("d", "f"), functions=[function])
    listed = r"FFT \(node 'a'\), Svd \(node 'inner'\), VarHandleOp \(node 'b'\); freeze"
    with pytest.raises(Unsupported, match=f"my graph.pb: unsupported ops: {listed}"):
        Graph.load(path)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("a", "Neg", ["b"], "", FLOAT), ("b", "Neg", ["a"], "", FLOAT)], "cycle outside a loop"),
        ([("a", "NoOp", ["^a"])], "cycle outside a loop: 'a' -> 'a'"),
        ([("a", "Neg", ["gone"], "", FLOAT)], "input 'gone' of 'a' is missing"),
        ([("a", "NoOp"), ("a", "NoOp")], "two nodes are named 'a'"),
        ([("a", "NoOp"), ("b", "Neg", ["a"], "", FLOAT)], "node 'b' .*does not have output 0"),
        ([("a", "NoOp", [], "", FLOAT)], "unsupported attribute 'T'"),
        ([("a", "Placeholder", [], "", {"dtype": tf.AttrValue(i=1)})], "does not hold the type"),
        ([("a", "While")], "calls a function that is missing"),
    ],
)
def test_a_malformed_graph_is_refused_with_the_cause(path, nodes, message):
    write(path, *nodes)
    with pytest.raises(Error, match=message):
        Graph.load(path)


def test_what_would_expand_without_bound_is_refused_at_once(path):
    def calling(name, callee):
        return tf.FunctionDef(tf.OpDef(name), [tf.NodeDef(x, callee) for x in "ab"])

    write(path, ("a", "f"), functions=[calling("f", "f")])
    with pytest.raises(LimitExceeded, match="nesting limit"):
        Graph.load(path)
    doubling = [calling(f"f{n}", f"f{n - 1}" if n else "NoOp") for n in range(30)]
    write(path, ("a", "f29"), functions=doubling)
    with pytest.raises(LimitExceeded, match="nodes is past the limit"):
        Graph.load(path)
    huge = tf.TensorProto(tf.DataType(1), tf.TensorShapeProto([tf.TensorShapeProtoDim(1 << 40)]))
    write(path, ("a", "Const", [], "", {"value": tf.AttrValue(tensor=huge), "dtype": FLOAT["T"]}))
    with pytest.raises(LimitExceeded, match="tensor size limit"):
        Graph.load(path)


def test_a_truncated_file_is_refused(saved, path):
    whole = path.read_bytes()
    for size in (0, 1, 30, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ProtocolError, match=r"my graph\.pb is not a whole"):
            Graph.load(path)


@pytest.mark.parametrize(
    "content",
    [b"\x89PNG\r\n\x1a\n", b"PK\x03\x04" + bytes(30), b'node {\n name: "x"\n}', b"\n\n\n"],
)
def test_a_foreign_file_is_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(ProtocolError, match="is not a whole ONNX model or GraphDef"):
        Graph.load(path)


def test_damage_anywhere_gives_our_error_or_a_graph(saved, path):
    whole, chance, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[chance.randrange(1, len(whole))] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            Graph.load(path)
        except Error:
            refused += 1
    assert refused > 200


def test_paths_that_hold_no_graph_say_what_to_do(tmp_path):
    with pytest.raises(NotFound, match=r"cannot read .*absent\.pb"):
        Graph.load(tmp_path / "absent.pb")
    with pytest.raises(InvalidArgument, match="directory"):
        Graph.load(tmp_path)
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(Unsupported, match="SavedModel: freeze it"):
        Graph.load(tmp_path)
    with pytest.raises(Unsupported, match="as_text=False"):
        Graph.load("graph.pbtxt")


def test_a_failed_save_keeps_the_earlier_file(saved, path):
    before = path.read_bytes()
    saved.placeholder("odd", "float8_e3m4")
    with pytest.raises(Unsupported, match=r"node 'odd'.*TensorFlow has no dtype float8_e3m4"):
        saved.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_the_manual_lists_every_op_that_loads():
    page = (Path(__file__).parents[2] / "docs/graphs.md").read_text()
    rows = page.partition("| Family | Ops |")[2].splitlines()[2:]
    listed = {op for row in rows for op in re.findall(r"\b[A-Z]\w+", row.split("|")[2])}
    assert listed == {*layers_of(BUILT_IN)[0].ops, *_FUNCTIONAL}
