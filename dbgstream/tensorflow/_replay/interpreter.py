"""Runs a traced graph op by op, and leaves no trace of that in the job.

Variables are stood in for by copies. An op with any other state is not run: its outputs are
those that were saved from the real step, or else random numbers of our own, or else `Unknown`.
"""

import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import tensorflow as tf

from ..._core.finding import Pass
from .. import _compat
from .._compat import Graph, Handle, Operation, Tensor
from .._notes import graphs
from .._notes.graphs import Node
from .._notes.layers import Site
from .._notes.traced import Notes, notes_of

_MOST_SECONDS = 300
_RANDOM = re.compile(r"Random\w+|\w*TruncatedNormal|Multinomial")
_STATELESS_RANDOM = re.compile(r"Stateless(Random|Truncated|Multinomial)\w*")
_OUR_SEED = 0x5EED  # with the job's seeds, the job's own generator would move on
_PASSED_ON = "Identity", "IdentityN", "StopGradient"


class Obstacle(Exception):
    """Its text ends the sentence "The step could not be replayed, because"."""


@dataclass(frozen=True)
class Unknown:
    """In the place of a tensor that cannot be had."""

    reason: str


@dataclass
class Frame:
    """One run of a graph. What its notes do not say of an op, it has from the op around it."""

    notes: Notes
    path: str = ""  # the calls that lead here, for the names of saved tensors
    site: Site | None = None
    pass_: Pass = "forward"
    is_xla: bool = False
    values: dict[str, Any] = field(default_factory=dict)

    def forward_of(self, node: Node) -> Operation:
        op = node.op
        while (earlier := notes_of(op.graph).forward.get(_compat.place_of(op))) is not None:
            op = earlier
        return op

    def site_of(self, node: Node) -> Site | None:
        op = self.forward_of(node)
        return notes_of(op.graph).sites.get(_compat.place_of(op)) or self.site

    def pass_of(self, node: Node) -> Pass:
        last = self.notes.last_gradient
        if last is not None and node.number > last:
            return "update"
        return self.notes.passes.get(node.number, self.pass_)


# Is told of each op that has run, with its inputs and outputs. Raising ends the run.
Visit = Callable[[Frame, Node, Sequence[Any], Sequence[Any]], None]


class Interpreter:
    """`before` has values for variables, by the number of the handle. Others are read now."""

    def __init__(
        self, before: Mapping[int, Tensor], saved: Mapping[str, Tensor], visit: Visit
    ) -> None:
        self.drew_random = False
        self.copies: dict[int, Handle] = {}
        self._before, self._saved, self._visit = before, saved, visit
        self._deadline = time.monotonic() + _MOST_SECONDS

    def run(
        self,
        graph: Graph,
        args: Sequence[Any],
        frame: Frame,
        only: Collection[Operation] | None = None,
    ) -> list[Any]:
        """Runs all ops, or `only` these. A value is dropped after the last op that needs it."""
        nodes = [each for each in graphs.nodes_of(graph) if only is None or each.op in only]
        results = [each.name for each in graph.outputs]
        last_use = {name: node for node in nodes for name in self._needs(frame, node)}
        given = {symbol.name: arg for symbol, arg in zip(graph.inputs, args, strict=False)}
        values, kept = frame.values, set(results)
        for node in nodes:
            if time.monotonic() > self._deadline:
                raise Obstacle(f"that took more than {_MOST_SECONDS} s")
            inputs = [values[name] for name in node.inputs]
            if node.outputs and node.outputs[0] in given:
                outputs = [given[node.outputs[0]]]
            else:
                outputs = self._run_node(frame, node, inputs)
            values.update(zip(node.outputs, outputs, strict=False))
            self._visit(frame, node, inputs, outputs)
            for name in self._needs(frame, node):
                if last_use[name] is node and name not in kept:
                    values.pop(name, None)
        return [values.get(name) for name in results]

    def _needs(self, frame: Frame, node: Node) -> tuple[str, ...]:
        """A fault in a gradient is told with the operands of the forward op."""
        forward = frame.notes.forward.get(node.number)
        if forward is None or forward.graph is not node.op.graph:
            return node.inputs
        return (*node.inputs, *(each.name for each in forward.inputs))

    def _run_node(self, frame: Frame, node: Node, inputs: list[Any]) -> list[Any]:
        if node.outputs and frame.path + node.outputs[0] in self._saved:
            return [self._saved[frame.path + name] for name in node.outputs]
        if node.type == "Const":
            if node.constant is None:
                array = tf.make_ndarray(node.op.get_attr("value"))
                node.constant = tf.constant(array, node.op.outputs[0].dtype)
            return [node.constant]
        if node.type in _PASSED_ON or graphs.is_tap(node.op):
            return inputs
        if node.type in graphs.CALLS:
            return self._call(frame, node, graphs.graphs_in(node.op)[0], inputs)
        try:
            if node.type in graphs.BRANCHES:
                return self._branch(frame, node, inputs)
            if node.type in graphs.LOOPS:
                return self._loop(frame, node, inputs)
            return self._run_op(frame, node, [_known(each) for each in inputs])
        except _NotKnown as error:
            return [Unknown(str(error))] * len(node.outputs)

    def _run_op(self, frame: Frame, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        attributes = node.eager_attributes()
        if graphs.VARIABLE_OP.fullmatch(node.type):
            inputs = [self._copy_of(each) if each.dtype == tf.resource else each for each in inputs]
        elif graphs.is_unrepeatable(node.op):
            if not _RANDOM.fullmatch(node.type) or "seed2" not in attributes:
                raise _NotKnown(f"it runs {node.type}, which cannot be repeated")
            self.drew_random = True
            at = attributes.index("seed2") + 1
            attributes = (*attributes[:at], _OUR_SEED, *attributes[at + 1 :])
        try:
            if frame.is_xla and _STATELESS_RANDOM.fullmatch(node.type):
                return list(_with_xla(node.type, attributes)(*inputs))
            return _compat.run_op(node.type, inputs, attributes, len(node.outputs))
        except tf.errors.OpError as error:
            raise _NotKnown(f"{node.type} raised {type(error).__name__} on its own") from None

    def _copy_of(self, handle: Handle) -> Handle:
        number = _compat.number_of(handle)
        if number not in self.copies:
            if _compat.variable_dtype(handle) is None:
                raise _NotKnown("it uses a resource that is not a plain variable")
            value = self._before.get(number)
            self.copies[number] = _compat.new_variable(
                _compat.read(handle) if value is None else value
            )
        return self.copies[number]

    def _call(self, frame: Frame, node: Node, graph: Graph, args: Sequence[Any]) -> list[Any]:
        inner = Frame(
            notes_of(graph),
            f"{frame.path}{node.op.name}>",
            frame.site_of(node),
            frame.pass_of(node),
            frame.is_xla or graphs.asks_for_xla(node.op.node_def),
        )
        return self.run(graph, args, inner)

    def _branch(self, frame: Frame, node: Node, inputs: list[Any]) -> list[Any]:
        branches, choice = graphs.graphs_in(node.op), _known(inputs[0])
        if node.type.endswith("If"):
            index = 0 if _is_true(choice) else 1
        else:
            index = int(choice) if 0 <= int(choice) < len(branches) else -1
        return self._call(frame, node, branches[index], inputs[1:])

    def _loop(self, frame: Frame, node: Node, values: list[Any]) -> list[Any]:
        condition, body = graphs.graphs_in(node.op)
        while _is_true(_known(self._call(frame, node, condition, values)[0])):
            values = self._call(frame, node, body, values)
        return values


class _NotKnown(Exception):
    pass


def _known(value: Any) -> Tensor:
    if isinstance(value, Unknown):
        raise _NotKnown(value.reason)
    return value


def _is_true(tensor: Tensor) -> bool:
    return bool(tensor.shape.num_elements() if tensor.shape.rank else tensor.numpy())


@lru_cache(maxsize=32)
def _with_xla(op_type: str, attributes: tuple[Any, ...]) -> Any:
    """From the same seed, XLA draws other numbers than TensorFlow's own kernels."""
    settings = dict(zip(attributes[::2], attributes[1::2], strict=True))
    op = getattr(tf.raw_ops, op_type)
    definition = _compat.definition_of(op_type)
    inferred = {each.type_attr for each in definition.input_arg}
    options = {name: value for name, value in settings.items() if name not in inferred}

    def draw(*inputs: Tensor) -> Any:
        named = {each.name: value for each, value in zip(definition.input_arg, inputs, strict=True)}
        return tf.nest.flatten(op(**named, **options))

    return _compat.quiet_function(draw, jit_compile=True)
