import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dbgstream import InvalidArgument, OutOfRange
from dbgstream.graph import Executor, Graph, Output, ops


def below_ten(i):
    return ops.less(i, 10)


def increment(i):
    return [ops.add(i, 1)]


@pytest.fixture
def graph():
    return Graph()


@pytest.fixture
def i(graph):
    return graph.placeholder("i", "int32", ())


async def test_counting_to_ten(graph, i):
    (out,) = ops.while_loop(below_ten, increment, [i], name="loop")
    executor = Executor(graph)
    assert [await executor.run(out, {i: start}) for start in (1, 11)] == [10, 11]


def test_outputs_are_exits_that_share_one_context(graph, i):
    loops = [
        ops.while_loop(lambda a, _: a < 1, lambda a, b: [b, a], [i, i], name=name)
        for name in ("loop", "loop", None, None)
    ]
    for a, b in loops:
        assert a.node.op == b.node.op == "Exit" and a.node.loop is b.node.loop
    assert [a.node.loop.frame_name for a, _ in loops] == ["loop", "loop_1", "while", "while_1"]
    used = {node.op for node in graph.nodes}
    assert used >= {"Enter", "Merge", "Switch", "LoopCond", "NextIteration", "Exit"}


NO_100 = r"^Node '{}' \(type: '{}', num of outputs: 1\) does not have output 100$"


@pytest.mark.parametrize("scope", ["", "loop/"])
@pytest.mark.parametrize(
    ("cond", "body", "error", "message"),
    [
        (
            lambda i: ops.cast(i, float),
            increment,
            InvalidArgument,
            "^'cond' argument must return a boolean output, got float$",
        ),
        (
            below_ten,
            lambda i: [],
            InvalidArgument,
            r"^'body' argument expected to return 1 output\(s\), got 0$",
        ),
        (lambda i: None, increment, InvalidArgument, "^Node is null: 'cond'"),
        (lambda i: Output(None), increment, InvalidArgument, "^Node is null: 'cond'"),
        (below_ten, lambda i: None, InvalidArgument, "^Node is null: 'body'"),
        (below_ten, lambda i: [None], InvalidArgument, "^Node is null: output 0 of 'body'"),
        (below_ten, lambda i: [Output(None)], InvalidArgument, "^Node is null: output 0 of 'body'"),
        (below_ten, lambda i: [i < 1], InvalidArgument, "is bool .* variable is int32"),
        (below_ten, lambda i: [i + [1, 2]], InvalidArgument, r"shape \(2,\) .* has shape \(\)"),  # noqa: RUF005
        (lambda i: i < [1, 2], increment, InvalidArgument, r"a scalar, got shape \(2,\)"),
        (
            lambda i: Output(below_ten(i).node, 100),
            increment,
            OutOfRange,
            NO_100.format("SCOPEcond/Less", "Less"),
        ),
        (
            below_ten,
            lambda i: [Output((i + 1).node, 100)],
            OutOfRange,
            NO_100.format("SCOPEbody/Add", "Add"),
        ),
        (below_ten, lambda i: 1 / 0, ZeroDivisionError, None),
    ],
)
async def test_a_failed_build_says_why_and_leaves_the_graph_as_it_was(
    graph, i, scope, cond, body, error, message
):
    with pytest.raises(error, match=message and message.replace("SCOPE", scope)):
        ops.while_loop(cond, body, [i], name=scope)
    assert graph.nodes == (i.node,)
    (out,) = ops.while_loop(below_ten, increment, [i], name=scope)
    assert out.name == f"{scope}Exit:0" and graph.node(f"{scope}body/Add")
    assert await Executor(graph).run(out, {i: 1}) == 10


async def test_a_build_that_fails_inside_a_body_can_be_tried_again_there(graph, i):
    step = graph.constant(3)

    def body(i):
        with pytest.raises(InvalidArgument):
            ops.while_loop(lambda j: j < step, lambda j: [], [i])
        return i + step

    assert await Executor(graph).run(ops.while_loop(below_ten, body, [i]), {i: 0}) == [12]


async def test_shapes_that_only_a_run_can_know_are_checked_then(graph, i):
    unknown = graph.placeholder("unknown", "int32")
    (wide,) = ops.while_loop(lambda i: i < unknown, increment, [i])
    (grown,) = ops.while_loop(below_ten, lambda i: i + unknown, [i])
    feeds = {i: 0, unknown: [1, 2]}
    with pytest.raises(InvalidArgument, match=r"must be a scalar, got shape \(2,\)"):
        await Executor(graph).run(wide, feeds)
    with pytest.raises(InvalidArgument, match=r"has shape \(2,\), not \(\)"):
        await Executor(graph).run(grown, feeds)


async def test_shape_invariants_let_a_variable_grow(graph):
    loop = (lambda x: ops.reduce_sum(x) < 4, lambda x: ops.concat([x, x]), [graph.constant([1])])
    (grown,) = ops.while_loop(*loop, shape_invariants=[[None]])
    assert (await Executor(graph).run(grown)).tolist() == [1, 1, 1, 1]


async def test_tensors_inside_cannot_be_used_fed_or_fetched_outside(graph, i):
    ops.while_loop(below_ten, increment, [i], name="loop")
    with pytest.raises(InvalidArgument, match="'loop/body/Add' is inside a loop or a branch"):
        ops.neg(graph.tensor("loop/body/Add"))
    with pytest.raises(InvalidArgument, match="inside loop 'loop', so it can be watched, but not"):
        await Executor(graph).run("loop/body/Add", {i: 0})


async def test_only_the_branch_taken_runs(graph, i):
    ratio, label = ops.cond(
        ops.equal(i, 0), lambda: [i, "zero"], lambda: [12 // i, "other"], name="if"
    )
    executor = Executor(graph)
    assert await executor.run([ratio, label], {i: 0}) == [0, b"zero"]
    assert await executor.run([ratio, label], {i: 4}) == [3, b"other"]
    with pytest.raises(InvalidArgument, match="branch that was not taken"):
        await executor.run("if/false/FloorDiv", {i: 0})


@pytest.mark.parametrize(
    ("pred", "branches", "message"),
    [
        (1.0, (1, 1), "'pred' argument must be a boolean output, got float"),
        ([True], (1, 1), "must be a scalar"),
        (True, ([1, 2], [1]), r"'true_fn' returns 2 output\(s\), but 'false_fn' 1"),
        (True, (1, None), "Node is null: 'false_fn'"),
    ],
)
def test_a_wrong_cond_is_refused(graph, pred, branches, message):
    pred = graph.constant(pred)
    with pytest.raises(InvalidArgument, match=message):
        ops.cond(pred, lambda: branches[0], lambda: branches[1])
    assert graph.nodes == (pred.node,)


async def test_a_control_input_from_outside_reaches_into_a_body(graph, i):
    check = graph.add("Assert", [i >= 0, "negative start"])
    (out,) = ops.while_loop(below_ten, lambda i: ops.add(i, 1, control_inputs=[check]), [i])
    assert await Executor(graph).run(out, {i: 0}) == 10
    with pytest.raises(InvalidArgument, match="negative start"):
        await Executor(graph).run(out, {i: -1})


async def test_memory_does_not_grow_with_iterations(graph, i):
    (out,) = ops.while_loop(below_ten, increment, [i])
    executor, peaks = Executor(graph), []
    for start in (0, -1000, -20_000):
        tracemalloc.start()
        try:
            await executor.run(out, {i: start})
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < peaks[1] + 19_000  # under a byte an iteration


# Random programs of nested loops and conds, run by the executor and by Python itself.
PROGRAMS = st.recursive(
    st.tuples(st.sampled_from(["variable", "number"]), st.integers(0, 7)),
    lambda part: st.tuples(st.sampled_from(["add", "if", "while"]), part, part, part),
    max_leaves=25,
)


def evaluate(program, variables, number, cond, loop):
    def part(index, *bound):
        return evaluate(program[index], [*bound, *variables], number, cond, loop)

    match program[0]:
        case "variable":
            return variables[program[1] % len(variables)]
        case "number":
            return number(program[1])
        case "add":
            return (part(1) + part(2) * 3 - part(3)) % 11
        case "if":
            return cond(part(1) % 2 > 0, lambda: part(2), lambda: part(3))
    start = [number(0), part(2)]
    return loop(lambda i, _: i < part(1) % 4, lambda i, x: [i + 1, part(3, x, i)], start)[1]


def python_loop(cond, body, variables):
    while cond(*variables):
        variables = body(*variables)
    return variables


@settings(max_examples=150)
@given(PROGRAMS)
async def test_nested_loops_and_conds_agree_with_python(program):
    graph = Graph()
    x = graph.placeholder("x", "int32", ())
    output = evaluate(program, [x], graph.constant, ops.cond, ops.while_loop)
    executor = Executor(graph)
    for value in range(4):
        expected = evaluate(program, [value], int, lambda p, a, b: a() if p else b(), python_loop)
        assert await executor.run(output, {x: value}) == expected


@pytest.mark.parametrize(
    "build",
    [
        lambda i: ops.while_loop(lambda i: i != 10, increment, [i]),
        lambda i: ops.while_loop(lambda j: j == i, increment, [i]),
        lambda i: ops.cond(i == i + 1, lambda: 1, lambda: 2),
        lambda i: ops.where(i == i + 1, i, 2),
        lambda i: i * (i == 1),
        lambda i: i * (i == [1, 2]),
        lambda i: ops.logical_and(i < 10, i != i + 3),
        lambda i: ops.while_loop(below_ten, lambda j: j + ops.cast(j == i, "int32"), [i]),
    ],
)
def test_pythons_equality_is_not_taken_for_a_tensor(i, build):
    with pytest.raises(InvalidArgument, match=r"use ops\.equal or ops\.not_equal"):
        build(i)


async def test_an_inner_loop_can_start_from_a_plain_value(graph, i):
    def body(j, total):
        (count,) = ops.while_loop(lambda k: k < j, increment, [0])
        return [j + 1, total + count]

    _, total = ops.while_loop(lambda j, total: j < 5, body, [i, 0])
    assert await Executor(graph).run(total, {i: 1}) == 1 + 2 + 3 + 4
