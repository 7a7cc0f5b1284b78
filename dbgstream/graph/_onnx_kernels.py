"""Any ONNX node as a kernel: a model of that one node, run by ONNX Runtime."""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime

from .._core import arrays
from .._core.errors import InvalidArgument
from ._kernels.layout import one_or_all
from ._values import ARRAYS

_SHAPES_KEPT = 4
# What a model may spend on packed weights, which save a tenth of a transformer's time.
_PACKED_THREADS, _PACKED_BYTES = 512, 256 << 20
_THREADED_ELEMENTS = 1 << 14
_COMPUTE_BOUND = re.compile("MatMul|Gemm|Conv|Einsum|Attention|LSTM|GRU|RNN|^(If|Loop|Scan)$")
_NUMPY_HAS = {"bool", "string", "float", "double", "float16"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def bodies(model: Any) -> Iterator[Any]:
    """The model's graph and functions, and every graph nested in them."""
    pending = [model.graph, *model.functions]
    while pending:
        yield (body := pending.pop())
        pending += [inner for node in body.node for inner in subgraphs(node)]


def _is_seeded(node: Any, functions: set[tuple[str, str]]) -> bool:
    return (
        (node.domain, node.op_type) in functions
        or any(attribute.name == "seed" for attribute in node.attribute)
        or any(_is_seeded(inner, functions) for body in subgraphs(node) for inner in body.node)
    )


def _seeded_functions(functions: Sequence[Any]) -> set[tuple[str, str]]:
    """Those that hold a seeded node, or call one that does."""
    seeded: set[tuple[str, str]] = set()
    while True:
        users = (f for f in functions if any(_is_seeded(node, seeded) for node in f.node))
        if (found := {(function.domain, function.name) for function in users}) == seeded:
            return seeded
        seeded = found


class Sessions:
    """Makes a model's kernels. Nodes that differ only in names share a session."""

    def __init__(self, model: Any) -> None:
        shell = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        shell.functions.extend(model.functions)
        self._shell = shell.SerializeToString()
        self._shared: dict[object, _Session] = {}
        self._seeded = _seeded_functions(model.functions)
        self._spare_threads, self._spare_bytes = _PACKED_THREADS, _PACKED_BYTES

    def kernel(
        self, source: Any, inputs: Sequence[str], types: Sequence[Any], constants: Sequence[Any]
    ) -> Callable[..., Any]:
        """`types` and `constants` have an entry for each input, or None."""
        node = onnx.NodeProto.FromString(source.SerializeToString())
        names = list(inputs)
        # Subgraphs refer to tensors by name, and a seeded node has a generator of its own.
        if not (any(subgraphs(node)) or _is_seeded(node, self._seeded)):
            names = [f"in{index}" for index in range(len(inputs))]
            fresh = iter(names)
            node.input[:] = [name and next(fresh) for name in node.input]
            node.output[:] = [name and f"out{index}" for index, name in enumerate(node.output)]
            node.name = node.doc_string = ""
            node.ClearField("metadata_props")
        kernel = _Kernel(self._shell, node.SerializeToString(), names, types, self._shared)
        if node.op_type == "Loop":
            carried = node.output[: len(node.input) - 2]  # all inputs but the count and condition
            return functools.partial(kernel.run_loop, sum(map(bool, carried)))
        if node.op_type == "MatMul" and len(constants) == 2 and self._affords(constants[1]):
            return kernel.with_packed(constants[1])
        return kernel

    def _affords(self, weights: Any) -> bool:
        if weights is None or weights.dtype != np.float32 or weights.size < _THREADED_ELEMENTS:
            return False
        self._spare_threads -= os.cpu_count() or 1
        self._spare_bytes -= weights.nbytes
        return self._spare_threads >= 0 and self._spare_bytes >= 0


class _Kernel:
    """Its sessions take tensors of any shape, unless ONNX Runtime turns out to need to know.

    It does to expand some functions and to run some Scans, and says so only by failing.
    """

    def __init__(
        self,
        shell: bytes,
        node: bytes,
        names: Sequence[str],
        types: Sequence[Any],
        shared: "dict[object, _Session]",
    ) -> None:
        self._shell, self._node, self._names, self._types = shell, node, names, types
        self._shared = shared
        self._shaped: dict[object, _Session] = {}
        self._needs_shapes = False
        self._direct: dict[object, _Session] = {}  # proven, and for values that need no converting

    def __call__(self, *values: Any) -> Any:
        large = _is_large(values)
        kinds = (large, *[getattr(value, "dtype", None) for value in values])
        if direct := self._direct.get(kinds):
            arguments = zip(self._names, map(np.asarray, values), strict=True)
            return one_or_all(direct.run(dict(arguments)))
        if not self._needs_shapes:
            feeds = dict(zip(self._names, map(_to_runtime, values), strict=True))
            key = (self._node, large, *map(_type_key, values, self._types))
            with contextlib.suppress(Exception):  # a real fault is raised again below
                if key not in self._shared:
                    self._shared[key] = _Session(self._model(values), large)
                results = self._shared[key].run(feeds)
                if all(isinstance(value, ARRAYS) and _is_native(value) for value in values):
                    self._direct[kinds] = self._shared[key]
                return one_or_all(results)
        result = self._run_shaped(values)
        self._needs_shapes = True
        return result

    def run_loop(self, carried: int, *values: Any) -> Any:
        """A loop that never runs takes the shapes of its stacked outputs from its inputs'."""
        result = self(*values)
        stacked = (result if type(result) is tuple else (result,))[carried:]
        if stacked and not len(stacked[0]):
            with contextlib.suppress(Exception):  # its body need not suit these shapes
                return self._run_shaped(values)
        return result

    def _run_shaped(self, values: Sequence[Any]) -> Any:
        large = _is_large(values)
        feeds = dict(zip(self._names, map(_to_runtime, values), strict=True))
        key = tuple(map(_type_key, values, self._types))
        key += tuple(getattr(value, "shape", None) for value in values)
        sizes = {name: feeds.pop(name) for name in list(feeds) if _spells_a_shape(feeds[name])}
        key += tuple(value.tobytes() for value in sizes.values())
        session = self._shaped.get(key) or _Session(self._model(values, sizes), large)
        results = session.run(feeds)
        self._shaped = dict([*self._shaped.items(), (key, session)][-_SHAPES_KEPT:])
        return one_or_all(results)

    def with_packed(self, weights: Any) -> Callable[..., Any]:
        """For a MatMul: a session of its own lays the weights out once, not in every run."""

        @functools.cache
        def packed() -> _Session:
            model = self._model([weights, weights])
            name = model.graph.input.pop().name
            stored = model.graph.initializer.add(name=name, dims=weights.shape)
            stored.data_type, stored.data_location = stored.FLOAT, stored.EXTERNAL
            stored.external_data.add(key="location", value=name)
            return _Session(model, True, {name: weights})

        def run(x: Any, y: Any) -> Any:
            if y is not weights:  # fed or edited
                return self(x, y)
            return packed().run({self._names[0]: np.asarray(x)})[0]

        return run

    def _model(self, values: Sequence[Any], sizes: dict[str, Any] | None = None) -> Any:
        """With `sizes`, which become constants, it is for inputs of just these shapes."""
        model = onnx.ModelProto.FromString(self._shell)
        node = model.graph.node.add()
        node.ParseFromString(self._node)
        inputs = dict(zip(self._names, zip(values, self._types, strict=True), strict=True))
        for name, (value, declared) in inputs.items():
            if sizes and name in sizes:
                model.graph.initializer.append(onnx.numpy_helper.from_array(sizes[name], name))
            else:
                model.graph.input.add(name=name, type=_type_of(value, declared, sizes is not None))
        for name in filter(None, node.output):
            model.graph.output.add(name=name)
        return model


@functools.cache
def _share_one_arena() -> None:
    """Each node then reuses the memory that the last one freed. Without this, page faults add
    half to a transformer's time. It affects only the sessions that ask for it."""
    kind, memory = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    # Older releases refuse if the host has registered one, which then does as well.
    with contextlib.suppress(RuntimeError):
        onnxruntime.create_and_register_allocator(
            onnxruntime.OrtMemoryInfo("Cpu", kind, 0, memory), onnxruntime.OrtArenaCfg({})
        )


class _Session:
    def __init__(self, model: Any, large: bool, external: dict[str, Any] | None = None) -> None:
        _share_one_arena()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # errors are raised, and need no logging as well
        options.enable_mem_pattern = False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.use_env_allocators", "1")
        # Every session has its own threads. So they are few, and they rest between its runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # In small blocks, so that no share of the work waits for a thread that wakes late.
        options.add_session_config_entry("session.dynamic_block_base", "4")
        if not large:
            options.intra_op_num_threads = 1
        elif not _COMPUTE_BOUND.search(model.graph.node[0].op_type):
            options.intra_op_num_threads = min(4, os.cpu_count() or 1)
        # Held, since the options refer to them without owning them.
        self._external = list(
            map(onnxruntime.OrtValue.ortvalue_from_numpy, (external or {}).values())
        )
        if external:
            options.add_external_initializers(list(external), self._external)
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        self._outputs = [output.name for output in self._session.get_outputs()]
        kinds = [output.type for output in self._session.get_outputs()]
        self._numeric = all(x.startswith("tensor(") and "string" not in x for x in kinds)
        self._raw = any(x.startswith("tensor(") and x[7:-1] not in _NUMPY_HAS for x in kinds)

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        if not self._raw:
            results: list[Any] = self._session.run(self._outputs, feeds)
            return results if self._numeric else list(map(_from_runtime, results))
        wrapped = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(x) if isinstance(x, np.ndarray) else x
            for name, x in feeds.items()
        }
        return list(map(_from_memory, self._session.run_with_ort_values(None, wrapped)))


def _is_large(values: Sequence[Any]) -> bool:
    return bool(sum([getattr(value, "size", 0) for value in values]) > _THREADED_ELEMENTS)


def _spells_a_shape(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.int64 and value.size <= 8


def _is_tensor(value: Any, declared: Any) -> bool:
    """An optional that holds a tensor looks like one, and only its declaration tells."""
    optional = declared is not None and declared.HasField("optional_type")
    return isinstance(value, ARRAYS) and not optional


def _type_key(value: Any, declared: Any) -> object:
    if _is_tensor(value, declared):
        return value.dtype
    return _type_of(value, declared).SerializeToString()


def _type_of(value: Any, declared: Any, shaped: bool = False) -> Any:
    if _is_tensor(value, declared):
        element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        return onnx.helper.make_tensor_type_proto(element, value.shape if shaped else None)
    if declared is not None and declared.WhichOneof("value"):
        return _without_shapes(declared)
    if isinstance(value, list) and value:
        return onnx.helper.make_sequence_type_proto(_type_of(value[0], None))
    raise InvalidArgument(f"the model does not say what type the input {value!r:.40} has")


def _without_shapes(declared: Any) -> Any:
    """Inferred shapes of elements can be too narrow, and ONNX Runtime would enforce them."""
    kind = inner = onnx.TypeProto.FromString(declared.SerializeToString())
    while (which := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, which).elem_type
    if which == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return kind


def _is_native(array: Any) -> bool:
    return bool(array.dtype.isbuiltin == 1 and array.dtype != object)


def _is_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _to_runtime(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_runtime(item) if _is_text(item) else item for item in value]
    if not isinstance(value, ARRAYS):
        return value
    array = np.asarray(value)
    if array.dtype == object:
        texts = [item.decode() if isinstance(item, bytes) else item for item in array.ravel()]
        return np.array(texts, object).reshape(array.shape)
    if _is_native(array):
        return array
    # The dtypes of ml_dtypes go in and out as ONNX stores them: those under 8 bits are packed.
    tensor = onnx.numpy_helper.from_array(array)
    held = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    if held.tensor_size_in_bytes() != len(tensor.raw_data):
        raise InvalidArgument(f"ONNX Runtime lays out {array.dtype} in a way that is not known")
    ctypes.memmove(held.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return held


def _from_runtime(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_from_runtime, value))
    return arrays.normalize(value)[1] if _is_text(value) else value


def _from_memory(held: Any) -> Any:
    data = ctypes.string_at(held.data_ptr(), held.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=held.element_type(), dims=held.shape(), raw_data=data)
    return onnx.numpy_helper.to_array(tensor)
