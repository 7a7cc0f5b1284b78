"""Many nodes of an ONNX model as one model, which ONNX Runtime optimizes as it would the whole.

The shapes that the model states or implies let it fuse more. They are passed on only where the
values that a piece is given bear them out.
"""

import contextlib
import ctypes
from collections.abc import Hashable, Mapping, Sequence

import onnx
from onnx import ModelProto, TypeProto

from ..._core.dtypes import Array
from ..model._builder import OnnxParts
from ..model._nodes import Node, Output
from ..model._sharing import sharing_gil
from ..model._values import compatible
from ._onnx import add_external, is_tensor, type_key, type_of
from ._onnx_session import Provider, Session, StopSignal, Value, fusing_options, to_runtime

# Shape inference reads small constants, and can only if they are in the model itself.
_INLINE_BYTES = 4096
_HEAVY_BYTES = 4 << 20
_FIRST_IR_WITH_CONSTANTS = 4  # before it, every initializer had to be an input too


def kinds_of(parts: OnnxParts, inputs: Mapping[Output, Value]) -> Hashable:
    """All that a piece's session depends on in its inputs."""
    types = [type_key(value, parts.types.get(x.name)) for x, value in inputs.items()]
    ranks = [getattr(value, "ndim", None) for value in inputs.values()]
    return _are_as_declared(parts, inputs), *types, *ranks


def _are_as_declared(parts: OnnxParts, inputs: Mapping[Output, Value]) -> bool:
    if all(output.node.op == "Placeholder" for output in inputs):
        return True  # feeds have been checked
    sizes: dict[str, int] = {}
    for output, value in inputs.items():
        declared = parts.types.get(output.name)
        if declared is None or output.shape is None or not is_tensor(value, declared):
            continue
        if not compatible(value.shape, output.shape):
            return False
        for dim, size in zip(declared.tensor_type.shape.dim, value.shape, strict=True):
            if dim.dim_param and sizes.setdefault(dim.dim_param, size) != size:
                return False
    return True


def session(
    parts: OnnxParts,
    nodes: Sequence[Node],
    constants: Sequence[Output],
    inputs: Mapping[Output, Value],
    outputs: Sequence[Output],
    providers: Sequence[Provider] | None,
) -> Session:
    """For inputs of the same `kinds_of`. The weights stay out of the model: copying them in would
    hold the GIL, and protobuf stops at 2 GiB."""
    model = ModelProto.FromString(parts.shell)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_CONSTANTS)
    graph, as_declared = model.graph, _are_as_declared(parts, inputs)
    for output, value in inputs.items():
        graph.input.add(name=output.name, type=_input_type(parts, output, value, as_declared))
    results = {output: graph.output.add(name=output.name) for output in outputs}
    for node in sharing_gil(nodes):
        graph.node.add().ParseFromString(parts.sources[node])
        for output in node.outputs:
            if as_declared and output.name in parts.stated:
                info = results.get(output) or graph.value_info.add(name=output.name)
                info.type.CopyFrom(parts.stated[output.name])
    external: dict[str, Array] = {}
    for output in sharing_gil(constants):
        value = output.node.attrs["value"]
        if value.nbytes <= _INLINE_BYTES or value.dtype == object:
            graph.initializer.append(onnx.numpy_helper.from_array(value, output.name))
        else:
            add_external(model, output.name, value)
            external[output.name] = value
    try:
        return Session(model, fusing_options(), external, providers)
    finally:
        if sum(value.nbytes for value in external.values()) > _HEAVY_BYTES:
            _return_free_memory()


def _return_free_memory() -> None:
    """Making a session frees copies of its weights. glibc keeps those, and the weights of evicted
    sessions, scattered over its heaps: after 16 cuts that came to 16 times the model."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def _input_type(parts: OnnxParts, output: Output, value: Value, as_declared: bool) -> TypeProto:
    declared = parts.types.get(output.name)
    kind = type_of(value, declared)
    if not is_tensor(value, declared):
        return kind
    if as_declared and declared is not None and output.shape is not None:
        kind.tensor_type.shape.CopyFrom(declared.tensor_type.shape)
        return kind
    return onnx.helper.make_tensor_type_proto(kind.tensor_type.elem_type, [None] * value.ndim)


def run(session: Session, feeds: Mapping[str, Value], signal: StopSignal) -> list[Value]:
    return session.run({name: to_runtime(value) for name, value in feeds.items()}, signal)
