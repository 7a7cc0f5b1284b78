"""A copy of a function that also returns what the trap needs. The job's own stays as it is.

The copy runs in its place from the first call to the last. Random ops keep their state in the
running function, so a change of function midway would start their numbers again.
"""

import itertools
from enum import Enum, auto
from typing import Any, NamedTuple

import tensorflow as tf

from .. import _compat
from .._compat import Function, Operation, Tensor
from .._notes import graphs
from .._notes.traced import notes_of, values_of

_copies = itertools.count()


class Role(Enum):
    LOSS = auto()
    SCALED_LOSS = auto()
    GRADIENT_SQUARES = auto()  # half the sum of the squares of one graph's gradients
    LEARNING_RATE = auto()
    SAVED = auto()  # a replay could not make it again


class Extra(NamedTuple):
    role: Role
    name: str  # for a saved tensor, as `Interpreter` looks for it
    dtype: int
    owner: int = 0  # for a loss


class Variant:
    """`function` returns the original's results, and then the `extras`."""

    def __init__(self, original: Function, path: str = "", is_xla: bool = False) -> None:
        self.function, self.extras = original, list[Extra]()
        self._definition = definition = _compat.FunctionDef()
        definition.CopyFrom(original.cached_definition)
        self._graph = graph = original.graph
        self._nodes = {node.name: node for node in definition.node_def}
        self._inner: list[Variant] = []  # they must outlive this one
        self.is_xla = is_xla or graphs.asks_for_xla(definition)
        for op in graph.get_operations():
            if op.name not in self._nodes:
                continue
            if op.type in graphs.CALLS:
                self._add_call(op, f"{path}{op.name}>")
            elif _is_worth_saving(op):
                for output in op.outputs:
                    self._add_tensor(Role.SAVED, output, path + output.name)
        self._add_notes()
        if self.extras:
            definition.signature.name += f"_dbgstream{next(_copies)}"
            self.function = _compat.register(definition, original)
        del self._definition, self._nodes, self._graph

    def _add_call(self, op: Operation, path: str) -> None:
        inner = Variant(graphs.functions_in(op)[0], path, self.is_xla)
        if not inner.extras:
            return
        self._inner.append(inner)
        attributes = self._nodes[op.name].attr
        attributes["f"].func.name = inner.function.name.decode()
        attributes.pop("_output_shapes", None)
        for extra in inner.extras:
            self._add(extra, f"{op.name}:output:{len(attributes['Tout'].list.type)}")
            attributes["Tout"].list.type.append(extra.dtype)

    def _add_notes(self) -> None:
        notes = notes_of(self._graph)
        for loss, owner in zip(notes.losses, notes.owners, strict=True):
            extra = Extra(Role.LOSS, "", loss.dtype.as_datatype_enum, owner)
            self._add(extra, self._reference(loss))
        for target in notes.targets if notes.unscaled else ():
            self._add_tensor(Role.SCALED_LOSS, target)
        if notes.learning_rate is not None:
            self._add_tensor(Role.LEARNING_RATE, notes.learning_rate)
        # XLA would fuse a gradient with one more reader differently, and might round differently.
        if self.is_xla:
            return
        values = [values_of(gradient) for _, gradient in notes.gradients]
        parts = [
            self._squares(each) for each in values if each is not None and each.dtype.is_floating
        ]
        if parts:
            total = self._add_node("AddN", parts, "sum", T=tf.float32)
            self._definition.node_def[-1].attr["N"].i = len(parts)
            self._add(Extra(Role.GRADIENT_SQUARES, "", tf.float32.as_datatype_enum), total)

    def _squares(self, tensor: Tensor) -> str:
        source = self._reference(tensor)
        if tensor.dtype != tf.float32:
            source = self._add_node("Cast", [source], "y", SrcT=tensor.dtype, DstT=tf.float32)
            self._definition.node_def[-1].attr["Truncate"].b = False
        return self._add_node("L2Loss", [source], "output", T=tf.float32)

    def _add_node(self, op_type: str, inputs: list[str], output: str, **dtypes: Any) -> str:
        name = f"dbgstream/{op_type}_{len(self._definition.node_def)}"
        node = self._definition.node_def.add(name=name, op=op_type, input=inputs)
        for attribute, dtype in dtypes.items():
            node.attr[attribute].type = dtype.as_datatype_enum
        return f"{name}:{output}:0"

    def _add_tensor(self, role: Role, tensor: Tensor, name: str = "") -> None:
        self._add(Extra(role, name, tensor.dtype.as_datatype_enum), self._reference(tensor))

    def _add(self, extra: Extra, reference: str) -> None:
        name = f"dbgstream_{len(self.extras)}"
        self._definition.signature.output_arg.add(name=name, type=extra.dtype)
        self._definition.ret[name] = reference
        self.extras.append(extra)

    def _reference(self, tensor: Tensor) -> str:
        """A function calls a tensor by its op, its place in the op's signature, and an index."""
        op, index = tensor.op, tensor.value_index
        for symbol, argument in zip(
            self._graph.inputs, self._definition.signature.input_arg, strict=False
        ):
            if symbol is tensor:
                return str(argument.name)
        if op.name not in self._nodes:
            raise LookupError(f"{op.name} is not in the function")
        for output in op.op_def.output_arg:
            count = op.get_attr(output.number_attr) if output.number_attr else 1
            count = len(op.get_attr(output.type_list_attr)) if output.type_list_attr else count
            if index < count:
                return f"{op.name}:{output.name}:{index}"
            index -= count
        raise LookupError(f"{op.type} has no output {tensor.value_index}")


def _is_worth_saving(op: Operation) -> bool:
    """Random numbers, batches, and the results of Python code. Not datasets or other resources."""
    if op.type == "IteratorGetNextAsOptional":
        return True
    if not graphs.is_unrepeatable(op) or any(each.type == "func" for each in op.op_def.attr):
        return False
    return all(each.dtype not in (tf.resource, tf.variant) for each in op.outputs)
