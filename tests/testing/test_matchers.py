import numpy as np
import pytest

from dbgstream import InvalidArgument
from dbgstream.graph import Graph, ops
from dbgstream.testing import (
    AssignedDevice,
    Const,
    ConstantValue,
    CtrlDeps,
    Inputs,
    Name,
    NodeWith,
    Op,
    find_node,
)


@pytest.fixture
def graph():
    graph = Graph()
    a, b = graph.placeholder("a", "float32"), graph.constant([1.0, np.nan], name="b")
    ops.add(a, b, name="sum", control_inputs=[graph.add("NoOp", name="c"), b])
    graph.node("sum").assigned_device = "/device:CPU:0"
    return graph


A, B, C = (NodeWith(Name(name)) for name in "abc")


@pytest.mark.parametrize(
    "matcher",
    [
        NodeWith(),
        NodeWith(Name("sum"), Op("Add"), AssignedDevice("/device:CPU:0")),
        NodeWith(Inputs(NodeWith(Op("Placeholder"), Inputs(), CtrlDeps()), Const([1, np.nan]))),
        NodeWith(Inputs(Name("a"), ConstantValue(np.float32([1, np.nan])))),
        NodeWith(CtrlDeps(B, C)),
        NodeWith(CtrlDeps(C, B)),
        NodeWith(CtrlDeps(NodeWith(), C)),
    ],
    ids=repr,
)
def test_what_matches(graph, matcher):
    assert find_node(graph, "sum") == matcher
    assert matcher == graph.tensor("sum")
    assert matcher in graph.nodes


@pytest.mark.parametrize(
    ("matcher", "reason"),
    [
        (Name("su"), "name is 'sum', expected 'su'"),
        (Op("Sub"), "op is 'Add', expected 'Sub'"),
        (AssignedDevice("/device:GPU:0"), "assigned device is '/device:CPU:0', expected"),
        (Inputs(A), "has 2 input(s) ['a:0', 'b:0'], expected 1"),
        (Inputs(A, B, C), "has 2 input(s)"),
        (Inputs(B, A), "name is 'a', expected 'b'"),
        (CtrlDeps(C), "has 2 control input(s) ['c', 'b'], expected 1"),
        (CtrlDeps(C, C), "is left to match NodeWith(Name('c'))"),
        (ConstantValue(1), "op is 'Add', expected 'Const'"),
        (Inputs(A, Const([2, np.nan])), "the value[0] is 1.0, expected 2.0"),
        (Inputs(A, Const(1.0)), "the value has shape (2,), expected ()"),
        (Inputs(A, Const(np.array([1, np.nan]))), "the value is float32, expected float64"),
        (Inputs(A, Const("text")), "the value is float32, expected string"),
    ],
    ids=repr,
)
def test_what_does_not_match_and_why(graph, matcher, reason):
    assert graph.node("sum") != NodeWith(matcher)
    assert reason in "\n".join(NodeWith(matcher).explain(graph.node("sum")))


def test_inputs_can_be_the_very_nodes_or_outputs(graph):
    first, second = ops.split(graph.tensor("a"), 2)
    node = ops.sub(second, first)
    assert node == NodeWith(Inputs(second, first.node))
    assert node != NodeWith(Inputs(first, second))
    assert graph.node("sum") == NodeWith(CtrlDeps(graph.tensor("b"), graph.node("c")))


def test_scalar_and_text_constants(graph):
    assert graph.constant(0.1) == Const(0.1)
    assert graph.constant(0.1, "float64") == Const(0.1)
    assert graph.constant(1) != Const(1.0)
    assert graph.constant(44, "uint8") != Const(300)
    assert graph.constant("é") == Const("é")
    assert graph.constant("é") != Const("e")


def test_an_absent_node_is_none_and_matches_nothing(graph):
    assert find_node(graph, "absent") is None
    assert find_node(graph, "absent") != NodeWith()


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ((Name("a"), Op("Add"), Name("a")), "Name is repeated"),
        ((Inputs(), Inputs()), "Inputs is repeated"),
        ((Op("Const"), ConstantValue(1)), "ConstantValue cannot go with Op"),
        (("a",), "'a' is not a property"),
    ],
)
def test_a_contradictory_matcher_is_an_error(properties, message):
    with pytest.raises(InvalidArgument, match=message):
        NodeWith(*properties)


def test_pytest_shows_the_part_that_failed(pytester):
    pytester.makepyfile("""
        from dbgstream.graph import Graph
        from dbgstream.testing import Const, Inputs, NodeWith, Op

        def test_it():
            node = -(Graph().constant(1) + 2)
            assert node == NodeWith(Inputs(NodeWith(Op("Add"), Inputs(Const(1), Const(3)))))
    """)
    pytester.runpytest_subprocess("-p", "no:asyncio").stdout.fnmatch_lines(
        [
            "E * node 'Neg' (Neg):",
            "E *   input 0:",
            "E *     node 'Add' (Add):",
            "E *       input 1:",
            "E *         node 'Add/input_1' (Const):",
            "E *           the value is 2, expected 3",
        ],
        consecutive=True,
    )
