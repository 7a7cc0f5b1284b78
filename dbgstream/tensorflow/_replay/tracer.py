"""Replays one call of a traced function: to explain its fault, or to look at its layers."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from ..._adapt import Case, explained, unexplained
from ..._core.finding import Pass
from ..._diagnose.record import LOSS, Origin, Scope, StepRecord, Value
from .. import _compat
from .._compat import Graph, Handle, Operation, Tensor
from .._notes import graphs, hooks
from .._notes.graphs import Node
from .._notes.layers import NameOf, registry, scope_of
from .._notes.lines import line_of
from .._notes.traced import Label, notes_of, values_of
from .._state import handles_of, is_float_variable
from .flow import Flow, Place, count_bad
from .interpreter import Frame, Interpreter, Obstacle, Unknown

_FETCHES = "IteratorGetNext", "IteratorGetNextSync", "OptionalGetValue"


@dataclass
class Call:
    """All that a replay needs. `before` has variables' values, by the number of the handle."""

    graph: Graph
    args: Sequence[Tensor]
    before: Mapping[int, Tensor] = field(default_factory=dict)
    saved: Mapping[str, Tensor] = field(default_factory=dict)
    is_xla: bool = False
    name_of: NameOf | None = None
    data: Mapping[str, Tensor] | None = None

    def batch(self) -> dict[str, Tensor]:
        """Its arguments, and what it took from iterators."""
        if self.data is not None:
            return dict(self.data)
        count = len(self.graph.inputs) - len(self.graph.captures)
        pairs = zip(_argument_names(self.graph, count), self.args, strict=False)
        named = {f"input/{name}": arg for name, arg in pairs}
        fetched = [value for name, value in self.saved.items() if "IteratorGetNext" in name]
        named |= {f"input/{index}": value for index, value in enumerate(fetched)}
        return {k: v for k, v in named.items() if v.dtype not in (tf.resource, tf.variant)}

    def weights(self) -> dict[str, Tensor]:
        """As they were before the call, by name."""
        return weights_by_name(self.args, self.before, self.name_of)

    def frame(self) -> Frame:
        return Frame(notes_of(self.graph), is_xla=self.is_xla)


def _argument_names(graph: Graph, count: int) -> list[str]:
    """TensorFlow numbers the parts of a dict, where the user knows them by their keys."""
    names = [symbol.op.name for symbol in graph.inputs[:count]]
    parts = _compat.flatten_with_paths(graph.structured_input_signature, expand_composites=True)
    keys = [path[-1] for path, part in parts if isinstance(part, tf.TensorSpec)]
    keyed = [k if isinstance(k, str) else name for k, name in zip(keys, names, strict=False)]
    return keyed if len(keys) == len(set(keyed)) == count else names


def weights_by_name(
    handles: Iterable[Handle], before: Mapping[int, Tensor], name_of: NameOf | None = None
) -> dict[str, Tensor]:
    named = {}
    for handle in handles:
        if weight := registry.weight_of(handle):
            value = before.get(_compat.number_of(handle))
            named[weight.name_by(name_of)] = _compat.read(handle) if value is None else value
    return named


class Follower:
    """Tells a `Flow` of the ops that an interpreter runs."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.obstacle = ""
        # The inputs of the ops in functions and branches, whose gradients are in other graphs.
        self._operands: dict[Operation, Sequence[Tensor]] = {}

    def visit(
        self, frame: Frame, node: Node, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        if unknown := next((e for e in (*outputs, *inputs) if isinstance(e, Unknown)), None):
            self.obstacle = self.obstacle or unknown.reason
            return
        if frame.path and frame.pass_of(node) == "forward":
            # After a second run, it is not known which a gradient belongs to.
            self._operands[node.op] = () if node.op in self._operands else inputs
        if node.type in _FETCHES and (node.type != "OptionalGetValue" or not self.flow.data):
            for index, output in enumerate(outputs):
                self.flow.add_data(f"input/{index}", output)
        elif node.type in ("Const", "Placeholder"):
            if outputs[0].shape.rank:  # a plain number is blamed on the op that is given it
                self.flow.add_source("a constant", outputs[0], Origin.DATA)
        elif not graphs.functions_in(node.op):
            self.flow.see(node.type, inputs, outputs, lambda: self._place(frame, node, inputs))

    def _place(self, frame: Frame, node: Node, inputs: Sequence[Tensor]) -> Place:
        op = frame.forward_of(node)
        if op is not node.op and op.graph is node.op.graph:
            operands = [frame.values.get(each.name) for each in op.inputs]
            inputs = operands if all(map(_compat.is_eager, operands)) else ()
        elif op is not node.op:
            inputs = self._operands.get(op, ())
        scope, pass_ = scope_of(frame.site_of(node), self.flow.name_of), frame.pass_of(node)
        if pass_ == "update":
            scope = Scope("the update")
        return Place(op.type, scope, pass_, line_of(op), inputs)


class _Found(Exception):
    def __init__(self, harm: Value, pass_: Pass, name: str) -> None:
        self.harm, self.pass_ = harm, pass_
        harm.name = harm.name or name


class _Search(Follower):
    """Ends the run at the first bad loss, gradient or weight."""

    def __init__(self, call: Call) -> None:
        super().__init__(Flow(call.name_of))
        self.interpreter = Interpreter(
            {**_optimizer_state(call), **call.before}, call.saved, self.visit
        )
        self._call = call
        self._harms: dict[int, dict[str, tuple[Pass, str]]] = {}  # by the id of a graph's notes
        self._trained: set[int] = set()
        for graph in graphs.all_graphs(call.graph):
            notes = notes_of(graph)
            self._trained.update(number for number, _ in notes.gradients)
            harms = self._harms[id(notes)] = {}
            for number, gradient in notes.gradients:
                if gradient is not None and (weight := registry.weights.get(number)):
                    name = Label(weight, "", is_gradient=True).name(call.name_of)
                    harms[values_of(gradient).name] = "backward", name  # type: ignore[union-attr]
            harms.update({loss.name: ("forward", "the loss") for loss in notes.losses})
        used = map(notes_of, graphs.graphs_used_by(call.graph))
        if any(notes.gradients and id(notes) not in self._harms for notes in used):
            self.obstacle = "it loops over a dataset inside the tf.function"

    def run(self) -> None:
        for name, tensor in self._call.batch().items():
            self.flow.add_data(name, tensor)
        results = self.interpreter.run(self._call.graph, self._call.args, self._call.frame())
        if not any(self._harms.values()) and not self.obstacle:
            for result in filter(_compat.is_eager, results):
                if result.dtype.is_floating and (value := self.flow.value_of(result)):
                    raise _Found(value, "forward", "the output")

    def visit(
        self, frame: Frame, node: Node, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        super().visit(frame, node, inputs, outputs)
        harms = self._harms[id(frame.notes)]
        for name, output in zip(node.outputs, outputs, strict=False):
            if name in harms and _compat.is_eager(output) and (value := self.flow.value_of(output)):
                raise _Found(value, *harms[name])

    def check_weights(self) -> None:
        """Statistics such as batch norm's reach no loss. Nor does a fault of the update itself."""
        for handle in self._call.args:
            weight = registry.weight_of(handle)
            copy = self.interpreter.copies.get(_compat.number_of(handle))
            if weight and copy is not None and (value := self.flow.value_of(handle)):
                is_trained = _compat.number_of(handle) in self._trained
                pass_: Pass = "update" if is_trained else "forward"
                raise _Found(value, pass_, weight.name_by(self._call.name_of))


def _optimizer_state(call: Call) -> dict[int, Tensor]:
    """Keeping it would cost two more copies of the weights, and it matters only to the update.

    So that starts from the state after the step, less what the step has spoiled in it.
    """
    notes = map(notes_of, graphs.all_graphs(call.graph))
    optimizers = {optimizer() for each in notes for optimizer in each.optimizers} - {None}
    state = {}
    for handle in handles_of(v for each in optimizers for v in each.variables):  # type: ignore[union-attr]
        if is_float_variable(handle) and count_bad(value := _compat.read(handle)):
            finite = tf.where(tf.math.is_finite(value), value, tf.zeros_like(value))
            state[_compat.number_of(handle)] = finite
    return state


def explain(call: Call, step: int, first_step: int, pass_: Pass = "forward") -> Case:
    """`pass_` is the guess for a fault that the replay does not show."""
    search = _Search(call)
    try:
        with _compat.stop_recording():
            search.run()
            search.check_weights()
    except _Found as found:
        record = StepRecord(step, found.pass_, found.harm, search.flow.batch_rows, first_step)
        return explained(record, data=search.flow.data, weights=call.weights())
    except Obstacle as obstacle:
        search.obstacle = str(obstacle)
    return unexplained(
        step,
        pass_,
        Scope(LOSS),
        data=search.flow.data,
        obstacle=search.obstacle,
        is_compiled=True,
        drew_random=search.interpreter.drew_random,
    )


def labels_of(graph: Graph) -> Iterator[tuple[Label, Tensor]]:
    """The outputs of layers and the gradients that a replay can give."""
    for each in graphs.all_graphs(graph):
        for name, labels in notes_of(each).labels.items():
            yield from ((label, each.get_tensor_by_name(name)) for label in labels)


def recompute(
    call: Call, is_wanted: Callable[[Label], bool], take: Callable[[Label, Tensor], object]
) -> str:
    """Gives `take` the wanted tensors as they are computed. Returns why some could not be."""
    obstacles = []

    def has_wanted(op: Operation) -> bool:
        labels = notes_of(op.graph).labels
        own = (label for each in op.outputs for label in labels.get(each.name, ()))
        inner = (label for graph in graphs.graphs_in(op) for label, _ in labels_of(graph))
        return any(map(is_wanted, own)) or any(map(is_wanted, inner))

    def visit(frame: Frame, node: Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        for name, output in zip(node.outputs, outputs, strict=False):
            for label in filter(is_wanted, frame.notes.labels.get(name, ())):
                if isinstance(output, Unknown):
                    obstacles.append(output.reason)
                elif interpreter.drew_random:
                    raise Obstacle("it draws random numbers that cannot be drawn again")
                else:
                    take(label, output)

    interpreter = Interpreter(call.before, call.saved, visit)
    needed = set(graphs.ancestors(filter(has_wanted, call.graph.get_operations())))
    try:
        with _compat.stop_recording():
            interpreter.run(call.graph, call.args, call.frame(), needed)
    except Obstacle as obstacle:
        return str(obstacle)
    return next(iter(obstacles), "")


class Replayer:
    """For a step that is a Python function, which is traced once more for each signature.

    `before` pairs variables with the values that they had before the step. Others are read now.
    """

    def __init__(self, function: Callable[..., Any], name_of: NameOf | None = None) -> None:
        hooks.install()
        self._function = _compat.quiet_function(function)
        self._name_of = name_of

    def explain(
        self,
        args: Sequence[object],
        *,
        step: int,
        first_step: int,
        before: Iterable[tuple[Any, Any]] = (),
        is_compiled: bool = False,
        pass_: Pass = "forward",
        data: Mapping[str, Tensor] | None = None,
    ) -> Case:
        """`is_compiled` is for XLA, and `pass_` the guess should the replay show no fault.

        `data` names the tensors in `args`, which otherwise go by the function's parameters.
        """
        call = replace(self._call(args, before, is_compiled), data=data)
        return explain(call, step, first_step, pass_)

    def look(
        self,
        args: Sequence[object],
        names: Collection[str],
        *,
        before: Iterable[tuple[Any, Any]] = (),
        is_compiled: bool = False,
    ) -> list[tuple[str, int, Tensor]]:
        """Those of the named outputs and gradients that can be had, each with its call's number."""
        found: list[tuple[str, int, Tensor]] = []
        calls: Counter[str] = Counter()

        def take(label: Label, tensor: Tensor) -> None:
            name = label.name(self._name_of)
            found.append((name, calls[name], tensor))
            calls[name] += 1

        call = self._call(args, before, is_compiled)
        recompute(call, lambda label: label.name(self._name_of) in names, take)
        return found

    def _call(self, args: Sequence[object], before: Iterable[tuple[Any, Any]], xla: bool) -> Call:
        args = tf.nest.map_structure(_as_tensor, tuple(args))
        concrete = self._function.get_concrete_function(*args)
        values = {
            _compat.number_of(plain.handle): tf.convert_to_tensor(value)
            for variable, value in before
            for plain in _compat.plain_variables(variable)
        }
        flat = _compat.flat_arguments(concrete, args)
        return Call(concrete.graph, flat, values, is_xla=xla, name_of=self._name_of)


def _as_tensor(item: object) -> object:
    return tf.convert_to_tensor(item) if isinstance(item, np.ndarray | np.generic) else item
