"""While loops and conds, built as TensorFlow's dataflow: Enter, Merge, Switch and the rest."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._core.errors import InvalidArgument
from ._graph import Graph, building, graph_of
from ._nodes import Node, Output, checked
from ._regions import Region
from ._values import TENSORFLOW_NAMES, as_shape, compatible, either


def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    name: str | None = None,
    shape_invariants: Sequence[Any] | None = None,
) -> list[Output]:
    """Replaces the loop variables with `body(*variables)` while `cond(*variables)` holds.

    Each function is called once, now, and may use tensors from outside. A variable keeps
    its dtype, and its shape unless `shape_invariants` gives a looser one.
    """
    inputs = _as_list(inputs)
    graph = graph_of(inputs)
    with building(graph), graph._all_or_nothing(), _own_scope(graph, name) as scope:
        frame = scope or graph._unique_scope(f"{graph._prefix}while")
        outer, prefix = graph._region, graph._prefix

        def enter(value: Any, is_constant: bool = True) -> Output:
            with graph._setting(_prefix=prefix):
                return graph.add(
                    "Enter", [value], frame_name=frame, is_constant=is_constant
                ).output()

        region = Region(outer, enter)
        entered = [enter(_tensor(graph, x, "a loop variable is"), False) for x in inputs]
        for variable in entered:
            variable.node._region = region
        with graph._inside(region):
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
                graph._close_loop(merge, 1, graph.add("NextIteration", [result]).output())
        _hand_over(exits, outer)
        return list(map(Output, exits))


def cond(
    pred: Output | Node,
    true_fn: Callable[[], Any],
    false_fn: Callable[[], Any],
    *,
    name: str | None = None,
) -> Any:
    """The results of one branch: a tensor, or a list if the functions return lists.

    Each function is called once, now. A run computes only the nodes of the branch taken.
    """
    graph = graph_of([pred])
    with building(graph), graph._all_or_nothing(), _own_scope(graph, name):
        pred = _predicate(graph, pred, "'pred' argument must be")
        if graph._controls:
            pred = graph.add("Identity", [pred]).output()
        single, if_true = _branch(graph, pred, 1, true_fn, [])
        _, if_false = _branch(graph, pred, 0, false_fn, if_true)
        if len(if_true) != len(if_false):
            raise InvalidArgument(
                f"'true_fn' returns {len(if_true)} output(s), but 'false_fn' {len(if_false)}"
            )
        merges = []
        for index, pair in enumerate(zip(if_false, if_true, strict=True)):
            if pair[0].dtype != pair[1].dtype:
                raise InvalidArgument(
                    f"output {index} is {pair[1].dtype} in 'true_fn', "
                    f"but {pair[0].dtype} in 'false_fn'"
                )
            # The one place where two regions meet: built as in the first, but waiting for neither.
            with graph._inside(pair[0].node._region):
                merge = graph.add("Merge", [pair[0], pair[0]])
            merge.inputs = pair
            merge._shapes = (either(pair[0].shape, pair[1].shape), ())
            merges.append(merge)
        _hand_over(merges, graph._region)
        return Output(merges[0]) if single else list(map(Output, merges))


def _branch(
    graph: Graph, pred: Output, slot: int, function: Callable[[], Any], like: Sequence[Output]
) -> tuple[bool, list[Output]]:
    """Whether the function returned a bare value, and its results, all made inside the branch."""
    which, prefix = "true" if slot else "false", graph._prefix

    def switch(value: Output) -> Output:
        with graph._setting(_prefix=prefix):
            return graph.add("Switch", [value, pred]).output(slot)

    region = Region(graph._region, switch)
    with graph._inside(region), graph.scope(which):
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
def _own_scope(graph: Graph, name: str | None) -> Iterator[str]:
    """Enters a scope that no other loop or cond has, and gives its full name."""
    if not name:
        yield ""
        return
    scope = graph._unique_scope(graph._prefix + name.strip("/"))
    graph._scopes[scope] = None
    with graph._setting(_prefix=f"{scope}/"):
        yield scope


def _hand_over(nodes: Sequence[Node], region: Region | None) -> None:
    for node in nodes:
        node._region = region
    if region:
        region.guarded.update(nodes)


def _as_list(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _tensor(graph: Graph, value: Any, source: str, dtype: str | None = None) -> Output:
    if value is None or (isinstance(value, Output) and value.node is None):
        raise InvalidArgument(f"Node is null: {source} None")
    if isinstance(value, Node | Output):
        return graph._own(checked(value))
    return graph.constant(value, None if hasattr(value, "dtype") else dtype)


def _predicate(graph: Graph, returned: Any, demand: str) -> Output:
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


def _loosen(merges: Sequence[Node], invariants: Sequence[Any] | None) -> None:
    if invariants is None:
        return
    if len(invariants) != len(merges):
        raise InvalidArgument(f"{len(invariants)} shape invariants for {len(merges)} variable(s)")
    for index, (merge, shape) in enumerate(zip(merges, map(as_shape, invariants), strict=True)):
        if not compatible(merge._shapes[0], shape):
            raise InvalidArgument(
                f"loop variable {index} has shape {merge._shapes[0]}, not its invariant {shape}"
            )
        merge._shapes = (shape, ())


def _body_results(graph: Graph, returned: Any, merges: Sequence[Node]) -> list[Output]:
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
        if either(result.shape, variable.shape) != variable.shape:
            result = graph.add("EnsureShape", [result], shape=variable.shape).output()
        results.append(result)
    return results
