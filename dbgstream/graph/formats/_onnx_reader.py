"""Builds a graph from an ONNX model. Tensors keep their ONNX names."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TypeProto
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from ..._core import arrays, dtypes
from ..._core.dtypes import Array
from ..._core.errors import Error, InvalidArgument, ProtocolError, Unsupported
from ..._core.events import check_text
from ..kernels._onnx import KernelFactory
from ..kernels._shapes import constant
from ..model._graph import BaseGraph, builder_of
from ..model._nodes import Node, Output, TensorSpec
from ..model._onnx_bodies import nested_nodes, subgraphs
from ..model._order import topological
from ._onnx_external import load_external_data
from ._onnx_modules import module_results

_KINDS = ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS")
_PLAIN_ATTRIBUTES = [getattr(onnx.AttributeProto, kind) for kind in _KINDS]  # shown as `attrs`


def read_model(graph: BaseGraph, path: Path) -> None:
    model, types = _parse(path)
    _check_ops(model)
    parts, kernels = builder_of(graph).onnx, KernelFactory(model)
    parts.shell, parts.types = kernels.shell, types
    parts.stated = _types_of([*model.graph.value_info, *model.graph.output])
    reader = _Reader(graph, kernels, types)
    stored = [*model.graph.initializer, *model.graph.sparse_initializer]
    # An input with an initializer is a constant that a run may feed, as any other may be.
    constants = {getattr(tensor, "values", tensor).name: tensor for tensor in stored}
    for value in model.graph.input:
        if value.name not in constants:
            reader.add(value.name, "Placeholder", [], [reader.spec(value.name)], {})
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
    parts.outputs = tuple(reader.tensor(x.name, "the model") for x in model.graph.output)
    parts.modules = module_results(nodes, inputs, [x.name for x in model.graph.output])


def _parse(path: Path) -> tuple[ModelProto, dict[str, TypeProto]]:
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
    return model, _types_of(values)


def _types_of(values: Iterable[onnx.ValueInfoProto]) -> dict[str, TypeProto]:
    """Copies, since a part of a message keeps all the weights of the whole alive."""
    return {x.name: TypeProto.FromString(x.type.SerializeToString()) for x in values}


@functools.cache
def _runtime_ops() -> set[tuple[str, str]]:
    return {(schema.domain, schema.name) for schema in get_all_operator_schema()}


def _check_ops(model: ModelProto) -> None:
    known = _runtime_ops() | {(function.domain, function.name) for function in model.functions}
    unknown: dict[str, str] = {}
    for node in nested_nodes([model.graph, *model.functions]):
        domain = "" if node.domain == "ai.onnx" else node.domain
        if (domain, node.op_type) not in known:
            unknown.setdefault(_op(node), _name(node))
    if unknown:
        listed = ", ".join(f"{op} (node {unknown[op]!r})" for op in sorted(unknown))
        raise Unsupported(f"unsupported ops: {listed}")


def _op(node: NodeProto) -> str:
    return str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _name(node: NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def _needs(node: NodeProto) -> Iterator[str]:
    """A node's inputs, then the outer tensors that its subgraphs capture."""
    yield from filter(None, node.input)
    for body in subgraphs(node):
        own = {x.name for x in (*body.input, *body.initializer)}
        own.update(x.values.name for x in body.sparse_initializer)
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in _needs(inner)]
        yield from (name for name in (*used, *(x.name for x in body.output)) if name not in own)


def _array(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
    try:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, indices = _array(tensor.values), _array(tensor.indices)
            arrays.check_size(arrays.check_shape(tuple(tensor.dims)) * values.itemsize)
            array = np.zeros(tensor.dims, values.dtype)
            if indices.ndim > 1:
                indices = np.ravel_multi_index(tuple(indices.T), array.shape)
            array.flat[indices] = values
        else:
            array = arrays.normalize(onnx.numpy_helper.to_array(tensor))[1]
    except Error:
        raise
    except (ValueError, TypeError, KeyError, IndexError) as error:
        name = getattr(tensor, "values", tensor).name
        raise ProtocolError(f"the tensor {name!r} is damaged: {error}") from None
    array.flags.writeable = False
    return array


def _value_of(output: Output) -> Array | None:
    return output.node.attrs.get("value") if output.node.op in ("Const", "Constant") else None


class _Reader:
    def __init__(
        self, graph: BaseGraph, kernels: KernelFactory, types: Mapping[str, TypeProto]
    ) -> None:
        self._graph, self._kernels, self._types = graph, kernels, types
        self._parts = builder_of(graph).onnx

    def tensor(self, name: str, user: str) -> Output:
        if name not in self._parts.tensors:
            raise InvalidArgument(f"{user} needs the tensor {name!r}, which nothing makes")
        return self._parts.tensors[name]

    def spec(self, name: str) -> TensorSpec:
        """The dtype is "" if it is unknown, and `variant` for what is no tensor."""
        kind, spec = self._types.get(name), TensorSpec("", None, name)
        if kind is not None and kind.HasField("tensor_type"):
            tensor = kind.tensor_type
            with contextlib.suppress(KeyError, Unsupported):
                spec.dtype = dtypes.name_of(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
            if tensor.HasField("shape"):
                sizes = (x.dim_value if x.HasField("dim_value") else -1 for x in tensor.shape.dim)
                spec.shape = tuple(size if size >= 0 else None for size in sizes)
        elif kind is not None and kind.WhichOneof("value"):
            spec.dtype = "variant"
        return spec

    def add(
        self,
        name: str,
        op: str,
        inputs: list[str],
        outputs: list[TensorSpec],
        attrs: dict[str, object],
    ) -> Node:
        sources = tuple(self.tensor(source, f"node {name!r}") for source in inputs)
        node = Node(self._graph, name, op, sources, MappingProxyType(attrs), outputs)
        for output in node.outputs:
            check_text("a tensor's name", output.name)
            if self._parts.tensors.setdefault(output.name, output).node is not node:
                raise InvalidArgument(f"two nodes make the tensor {output.name!r}")
        return builder_of(self._graph).insert(node)

    def add_constant(self, name: str, op: str, output: str, value: Array) -> Node:
        spec = TensorSpec(dtypes.name_of(value.dtype), value.shape, output)
        return self.add(name, op, [], [spec], {"value": value})

    def add_node(self, source: NodeProto) -> None:
        name, op, outputs = _name(source), _op(source), [x for x in source.output if x]
        if op == "Constant" and [a.name for a in source.attribute] == ["value"] and outputs:
            value = _array(source.attribute[0].t)
            self._parts.kernels[self.add_constant(name, op, outputs[0], value)] = lambda: value
            return
        stated = [x for x in source.input if x]
        inputs = [*stated, *(x for x in dict.fromkeys(_needs(source)) if x not in stated)]
        plain = (x for x in source.attribute if x.type in _PLAIN_ATTRIBUTES)
        attrs = {x.name: onnx.helper.get_attribute_value(x) for x in plain}
        node = self.add(name, op, inputs, list(map(self.spec, outputs)), attrs)
        types, constants = list(map(self._types.get, inputs)), list(map(constant, node.inputs))
        self._parts.kernels[node] = self._kernels.kernel(source, inputs, types, constants)
        self._parts.sources[node] = source.SerializeToString()
        if self._kernels.is_random(source, list(map(_value_of, node.inputs))):
            self._parts.random.add(node)
