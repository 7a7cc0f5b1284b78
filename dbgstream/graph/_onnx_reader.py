"""Builds a graph from an ONNX model. Tensors keep their ONNX names."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from .._core import arrays, dtypes
from .._core.dtypes import Array
from .._core.errors import Error, InvalidArgument, ProtocolError, Unsupported
from .._core.events import check_text
from ._graph import Graph
from ._kernels.shapes import constant
from ._nodes import Node, Output
from ._onnx_external import load_external_data
from ._onnx_kernels import Sessions, bodies, subgraphs
from ._onnx_modules import module_results
from ._order import topological
from ._values import StaticShape


def read_model(graph: Graph, path: Path) -> None:
    model, types = _parse(path)
    _check_ops(model)
    reader = _Reader(graph, Sessions(model), types)
    stored = [*model.graph.initializer, *model.graph.sparse_initializer]
    # An input with an initializer is a constant that a run may feed, as any other may be.
    constants = {getattr(tensor, "values", tensor).name: tensor for tensor in stored}
    for value in model.graph.input:
        if value.name not in constants:
            reader.add(value.name, "Placeholder", [], [value.name], {})
    for name, tensor in constants.items():
        reader.add_constant(name, "Const", name, _array(tensor))
    nodes = list(model.graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    inputs = [list(dict.fromkeys(_needs(node))) for node in nodes]
    followers: list[list[int]] = [[] for _ in nodes]
    for index, names in enumerate(inputs):
        for name in filter(makers.__contains__, names):
            followers[makers[name]].append(index)
    for index in topological(range(len(nodes)), followers.__getitem__, lambda i: _name(nodes[i])):
        reader.add_node(nodes[index])
    graph._declared_outputs = tuple(reader.tensor(x.name, "the model") for x in model.graph.output)
    graph._modules = module_results(nodes, inputs, [x.name for x in model.graph.output])


def _parse(path: Path) -> tuple[Any, dict[str, Any]]:
    """The model with all its data, and the types of the tensors for which they are known."""
    try:
        model = typed = onnx.load(path, "protobuf", load_external_data=False)
    except Exception as error:
        raise ProtocolError(f"it is truncated, or of another format ({error})") from None
    if not model.HasField("graph") or not model.opset_import:
        raise ProtocolError("it is truncated, or of another format (no graph or no opset)")
    # Types are only hints: each kernel goes by the values that it is given.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        typed = onnx.shape_inference.infer_shapes(model)
    values = (*typed.graph.value_info, *typed.graph.output, *typed.graph.input)
    load_external_data(model, path)
    # Copies, since a part of a message keeps all the weights of the whole alive.
    return model, {x.name: onnx.TypeProto.FromString(x.type.SerializeToString()) for x in values}


@functools.cache
def _runtime_ops() -> set[tuple[str, str]]:
    return {(schema.domain, schema.name) for schema in get_all_operator_schema()}


def _check_ops(model: Any) -> None:
    known = _runtime_ops() | {(function.domain, function.name) for function in model.functions}
    unknown: dict[str, str] = {}
    for body in bodies(model):
        for node in body.node:
            if ("" if node.domain == "ai.onnx" else node.domain, node.op_type) not in known:
                unknown.setdefault(_op(node), _name(node))
    if unknown:
        listed = ", ".join(f"{op} (node {unknown[op]!r})" for op in sorted(unknown))
        raise Unsupported(f"unsupported ops: {listed}")


def _op(node: Any) -> str:
    return str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _name(node: Any) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def _needs(node: Any) -> Iterator[str]:
    """A node's inputs, then the outer tensors that its subgraphs capture."""
    yield from filter(None, node.input)
    for body in subgraphs(node):
        own = {x.name for x in (*body.input, *body.initializer)}
        own.update(x.values.name for x in body.sparse_initializer)
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in _needs(inner)]
        yield from (name for name in (*used, *(x.name for x in body.output)) if name not in own)


def _array(tensor: Any) -> Array:
    try:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, indices = _array(tensor.values), _array(tensor.indices)
            arrays.check_size(arrays.check_shape(tuple(tensor.dims)) * values.itemsize)
            array = np.zeros(tensor.dims, values.dtype)
            array.flat[
                np.ravel_multi_index(indices.T, array.shape) if indices.ndim > 1 else indices
            ] = values
        else:
            array = arrays.normalize(onnx.numpy_helper.to_array(tensor))[1]
    except Error:
        raise
    except (ValueError, TypeError, KeyError, IndexError) as error:
        name = getattr(tensor, "values", tensor).name
        raise ProtocolError(f"the tensor {name!r} is damaged: {error}") from None
    array.flags.writeable = False
    return array


def _described(kind: Any) -> tuple[str, StaticShape]:
    """Dtype and shape. The dtype is "" if unknown, and `variant` for what is no tensor."""
    if kind is None or not kind.WhichOneof("value"):
        return "", None
    if not kind.HasField("tensor_type"):
        return "variant", None
    tensor, dtype = kind.tensor_type, ""
    with contextlib.suppress(KeyError, Unsupported):
        dtype = dtypes.name_of(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None
        for d in tensor.shape.dim
    )
    return dtype, tuple(sizes) if tensor.HasField("shape") else None


class _Reader:
    def __init__(self, graph: Graph, sessions: Sessions, types: Mapping[str, Any]) -> None:
        self._graph, self._sessions, self._types = graph, sessions, types

    def tensor(self, name: str, user: str) -> Output:
        if name not in self._graph._tensors:
            raise InvalidArgument(f"{user} needs the tensor {name!r}, which nothing makes")
        return self._graph._tensors[name]

    def add(
        self,
        name: str,
        op: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attrs: dict[str, Any],
    ) -> Node:
        sources = tuple(self.tensor(source, f"node {name!r}") for source in inputs)
        described = [_described(self._types.get(output)) for output in outputs]
        types = tuple(dtype for dtype, _ in described)
        node = Node(self._graph, name, op, sources, MappingProxyType(attrs), types)
        node._shapes, node._tensor_names = tuple(shape for _, shape in described), tuple(outputs)
        for slot, output in enumerate(outputs):
            check_text("a tensor's name", output)
            if self._graph._tensors.setdefault(output, Output(node, slot)).node is not node:
                raise InvalidArgument(f"two nodes make the tensor {output!r}")
        return self._graph._insert(node)

    def add_constant(self, name: str, op: str, output: str, value: Array) -> Node:
        node = self.add(name, op, [], [output], {"value": value})
        node._dtypes, node._shapes = (dtypes.name_of(value.dtype),), (value.shape,)
        return node

    def add_node(self, source: Any) -> None:
        name, op, outputs = _name(source), _op(source), [x for x in source.output if x]
        if op == "Constant" and [a.name for a in source.attribute] == ["value"] and outputs:
            value = _array(source.attribute[0].t)
            self.add_constant(name, op, outputs[0], value)._kernel = lambda: value
            return
        stated = [x for x in source.input if x]
        inputs = [*stated, *(x for x in dict.fromkeys(_needs(source)) if x not in stated)]
        attrs = {
            a.name: onnx.helper.get_attribute_value(a) for a in source.attribute if a.type in _PLAIN
        }
        node = self.add(name, op, inputs, outputs, attrs)
        types, constants = map(self._types.get, inputs), map(constant, node.inputs)
        node._kernel = self._sessions.kernel(source, inputs, list(types), list(constants))


_PLAIN = tuple(
    getattr(onnx.AttributeProto, kind + plural)
    for kind in ("INT", "FLOAT", "STRING")
    for plural in ("", "S")
)
