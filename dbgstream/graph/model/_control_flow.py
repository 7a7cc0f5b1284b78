"""While loops and conds, built as TensorFlow's dataflow.

A loop variable goes Enter, Merge, Switch, and then either to Exit, or through the body and
NextIteration back to its Merge. A cond passes what a branch needs through a Switch, and joins
each pair of results in a Merge. `_builder` adds the Enters and Switches for captured tensors.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..._core.errors import InvalidArgument
from ._builder import Region
from ._graph import BaseGraph, builder_of, default_graph, graph_of
from ._nodes import Input, Node, Output, specs_of
from ._values import TENSORFLOW_NAMES, ShapeLike, as_shape, common_shape, compatible


def while_loop(
    cond: Callable[..., object],
    body: Callable[..., object],
    inputs: Sequence[Input],
    *,
    name: str | None = None,
    shape_invariants: Sequence[ShapeLike] | None = None,
) -> list[Output]:
    """Replaces the loop variables with `body(*variables)` while `cond(*variables)` holds.

    Each function is called once, now, and may use tensors from outside. A variable keeps
    its dtype, and its shape unless `shape_invariants` gives a looser one.
    """
    inputs = _as_list(inputs)
    graph = graph_of(inputs)
    builder = builder_of(graph)
    with _building(graph, name) as scope:
        prefix = builder.context.prefix
        frame = scope or builder.unique_scope(f"{prefix}while")

        def enter(value: Output, constant: bool = True) -> Output:
            with builder.using(prefix=prefix):
                return graph.add("Enter", [value], frame_name=frame, is_constant=constant).output()

        region = Region(builder.context.region, enter)
        entered = [enter(_tensor(graph, x, "a loop variable is"), False) for x in inputs]
        for variable in entered:
            builder.regions[variable.node] = region
        with builder.inside(region):
            merges = [graph.add("Merge", [variable, variable]) for variable in entered]
            _loosen(merges, shape_invariants)
            region.guard_with(merges[0], *merges)
            with graph.scope("cond"):
                going = _predicate(graph, cond(*map(Output, merges)), "'cond' argument must return")
            going = graph.add("LoopCond", [going]).output()
            switches = [graph.add("Switch", [merge, going]) for merge in merges]
            exits = [graph.add("Exit", [switch]) for switch in switches]
            current = [graph.add("Identity", [switch.output(1)]) for switch in switches]
            region.guard_with(current[0], *current)
            with graph.scope("body"):
                results = _body_results(graph, body(*map(Output, current)), merges)
            for merge, result in zip(merges, results, strict=True):
                close_loop(merge, 1, graph.add("NextIteration", [result]).output())
        for node in exits:
            builder.put_in_region(node)
        return list(map(Output, exits))


def cond(
    pred: Output | Node,
    true_fn: Callable[[], object],
    false_fn: Callable[[], object],
    *,
    name: str | None = None,
) -> Any:
    """The results of one branch: a tensor, or a list if the functions return lists.

    Each function is called once, now. A run computes only the nodes of the branch taken.
    """
    graph = graph_of([pred])
    builder = builder_of(graph)
    with _building(graph, name):
        pred = _predicate(graph, pred, "'pred' argument must be")
        if builder.context.controls:
            pred = graph.add("Identity", [pred]).output()
        single, if_true = _branch(graph, pred, 1, true_fn, [])
        _, if_false = _branch(graph, pred, 0, false_fn, if_true)
        if len(if_true) != len(if_false):
            raise InvalidArgument(
                f"'true_fn' returns {len(if_true)} output(s), but 'false_fn' {len(if_false)}"
            )
        merges = []
        for index, (false, true) in enumerate(zip(if_false, if_true, strict=True)):
            if false.dtype != true.dtype:
                raise InvalidArgument(
                    f"output {index} is {true.dtype} in 'true_fn', but {false.dtype} in 'false_fn'"
                )
            # The one place where two regions meet: built as in the first, but waiting for neither.
            with builder.inside(builder.regions[false.node]):
                merge = graph.add("Merge", [false, false])
            merge.inputs = (false, true)
            specs_of(merge)[0].shape = common_shape(false.shape, true.shape)
            builder.put_in_region(merge)
            merges.append(merge)
        return Output(merges[0]) if single else list(map(Output, merges))


def close_loop(merge: Node, position: int, back: Output) -> None:
    """Points one input of a Merge at a NextIteration, which can only be made after it."""
    if back.node.loop is not merge.loop or back.dtype != merge.output().dtype:
        raise InvalidArgument(f"{back.name!r} is not of the loop and dtype of {merge.name!r}")
    merge.inputs = (*merge.inputs[:position], back, *merge.inputs[position + 1 :])


def _branch(
    graph: BaseGraph,
    pred: Output,
    slot: int,
    function: Callable[[], object],
    like: Sequence[Output],
) -> tuple[bool, list[Output]]:
    """Whether the function returned a bare value, and its results, all made inside the branch."""
    builder = builder_of(graph)
    which, prefix = ("false", "true")[slot], builder.context.prefix

    def switch(value: Output) -> Output:
        with builder.using(prefix=prefix):
            return graph.add("Switch", [value, pred]).output(slot)

    region = Region(builder.context.region, switch)
    with builder.inside(region), graph.scope(which):
        region.guard_with(graph.add("Identity", [pred], name="pivot"))
        returned = function()
        results = []
        for index, value in enumerate(_as_list(returned)):
            dtype = like[index].dtype if index < len(like) else None
            result = _tensor(graph, value, f"'{which}_fn' argument returned", dtype)
            if result.node not in region.guarded:
                result = graph.add("Identity", [result]).output()
            results.append(result)
    return not isinstance(returned, list | tuple), results


@contextlib.contextmanager
def _building(graph: BaseGraph, name: str | None) -> Iterator[str]:
    """Around a loop or cond. With a name it gets a scope that no other has, which is yielded."""
    builder = builder_of(graph)
    scope, prefix = "", builder.context.prefix
    token = default_graph.set(graph)
    try:
        with builder.all_or_nothing():
            if name:
                scope = builder.unique_scope(prefix + name.strip("/"))
                builder.scopes[scope] = None
                prefix = f"{scope}/"
            with builder.using(prefix=prefix):
                yield scope
    finally:
        default_graph.reset(token)


def _as_list(values: object) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _tensor(graph: BaseGraph, value: object, source: str, dtype: str | None = None) -> Output:
    if value is None or (isinstance(value, Output) and value.node is None):
        raise InvalidArgument(f"Node is null: {source} None")
    if isinstance(value, Node | Output):
        return graph.tensor(value)
    return graph.constant(value, None if hasattr(value, "dtype") else dtype)


def _predicate(graph: BaseGraph, returned: object, demand: str) -> Output:
    values = _as_list(returned)
    if len(values) != 1:
        raise InvalidArgument(f"{demand} 1 output, got {len(values)}")
    pred = _tensor(graph, values[0], "'cond' argument returned")
    if pred.dtype != "bool":
        found = TENSORFLOW_NAMES.get(pred.dtype, pred.dtype)
        raise InvalidArgument(f"{demand} a boolean output, got {found}")
    if pred.shape:
        raise InvalidArgument(f"{demand} a scalar, got shape {pred.shape}")
    return pred


def _loosen(merges: Sequence[Node], invariants: Sequence[ShapeLike] | None) -> None:
    if invariants is None:
        return
    if len(invariants) != len(merges):
        raise InvalidArgument(f"{len(invariants)} shape invariants for {len(merges)} variable(s)")
    for index, (merge, shape) in enumerate(zip(merges, map(as_shape, invariants), strict=True)):
        spec = specs_of(merge)[0]
        if not compatible(spec.shape, shape):
            raise InvalidArgument(
                f"loop variable {index} has shape {spec.shape}, not its invariant {shape}"
            )
        spec.shape = shape


def _body_results(graph: BaseGraph, returned: object, merges: Sequence[Node]) -> list[Output]:
    if returned is None:
        raise InvalidArgument("Node is null: 'body' argument returned None")
    values = _as_list(returned)
    if len(values) != len(merges):
        raise InvalidArgument(
            f"'body' argument expected to return {len(merges)} output(s), got {len(values)}"
        )
    results = []
    for index, (value, variable) in enumerate(zip(values, map(Output, merges), strict=True)):
        source = f"output {index} of 'body' argument is"
        result = _tensor(graph, value, source, variable.dtype)
        if result.dtype != variable.dtype:
            raise InvalidArgument(
                f"{source} {result.dtype} ({result.name!r}), "
                f"but the loop variable is {variable.dtype}"
            )
        if not compatible(result.shape, variable.shape):
            raise InvalidArgument(
                f"{source} of shape {result.shape} ({result.name!r}), but the loop variable has "
                f"shape {variable.shape}; shape_invariants lets it change"
            )
        if common_shape(result.shape, variable.shape) != variable.shape:
            result = graph.add("EnsureShape", [result], shape=variable.shape).output()
        results.append(result)
    return results
