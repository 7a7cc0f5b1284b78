"""Any ONNX node as a kernel: a model of that one node, run by ONNX Runtime.

A session is made for the types of the values that a kernel is given, and not for those that the
model declares, which are only hints. Runs overlap in threads, so a cache here is only added to or
replaced whole: at worst, two threads make the same session.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TypeProto

from ..._core.dtypes import Array
from ..._core.errors import InvalidArgument
from ..model._onnx_bodies import nested_nodes, subgraphs
from ..model._sharing import ONE_THREAD
from ..model._values import ARRAYS
from ._layout import one_or_all
from ._onnx_session import Session, Value, is_native, node_options, to_runtime

_SHAPES_KEPT = 4
# What a model may spend on packed weights, which save a tenth of a transformer's time.
_PACKED_THREADS, _PACKED_BYTES = 512, 256 << 20
_THREADED_ELEMENTS = 1 << 14
_RANDOM = re.compile("^Random|^(Bernoulli|Multinomial|Sampling)$|.Dropout$")


class _Trait:
    """Tells whether a node passes a test, or holds or calls one that does."""

    def __init__(self, test: Callable[[NodeProto], bool], model: ModelProto) -> None:
        self._test = test
        self._functions: set[tuple[str, str]] = set()
        while True:
            found = {(f.domain, f.name) for f in model.functions if any(map(self, f.node))}
            if found == self._functions:
                break
            self._functions = found

    def __call__(self, node: NodeProto) -> bool:
        return any(
            (x.domain, x.op_type) in self._functions or self._test(x)
            for x in (node, *nested_nodes(subgraphs(node)))
        )


def _has_seed(node: NodeProto) -> bool:
    return any(attribute.name == "seed" for attribute in node.attribute)


def _may_draw(node: NodeProto) -> bool:
    if node.op_type == "Dropout":  # only in training mode, which is its third input
        return len(node.input) > 2 and bool(node.input[2])
    return _RANDOM.search(node.op_type) is not None


class KernelFactory:
    """Makes a model's kernels. Nodes that differ only in names share a session."""

    def __init__(self, model: ModelProto) -> None:
        shell = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        shell.functions.extend(model.functions)
        self.shell = shell.SerializeToString()
        self._shared: dict[object, Session] = {}
        self._is_seeded, self._may_draw = _Trait(_has_seed, model), _Trait(_may_draw, model)
        self._spare_threads, self._spare_bytes = _PACKED_THREADS, _PACKED_BYTES

    def kernel(
        self,
        source: NodeProto,
        inputs: Sequence[str],
        types: Sequence[TypeProto | None],
        constants: Sequence[Array | None],
    ) -> Callable[..., object]:
        """`types` and `constants` have an entry for each input, or None."""
        node = NodeProto.FromString(source.SerializeToString())
        names = list(inputs)
        # Subgraphs refer to tensors by name, and a seeded node has a generator of its own.
        if not (any(subgraphs(node)) or self._is_seeded(node)):
            names = [f"in{index}" for index in range(len(inputs))]
            fresh = iter(names)
            node.input[:] = [name and next(fresh) for name in node.input]
            node.output[:] = [name and f"out{index}" for index, name in enumerate(node.output)]
            node.name = node.doc_string = ""
            node.ClearField("metadata_props")
        kernel = _Kernel(self.shell, node.SerializeToString(), names, types, self._shared)
        if node.op_type == "Loop":
            carried = node.output[: len(node.input) - 2]  # all inputs but the count and condition
            return functools.partial(kernel.run_loop, sum(map(bool, carried)))
        weights = constants[1] if node.op_type == "MatMul" and len(constants) == 2 else None
        if weights is not None and self._affords(weights):
            return kernel.with_packed(weights)
        return kernel

    def is_random(self, node: NodeProto, constants: Sequence[Array | None]) -> bool:
        """Whether running it again would give other results, and move its generator on."""
        if node.op_type == "Dropout" and _may_draw(node) and constants[-1] is not None:
            return bool(constants[-1].any())
        return self._may_draw(node)

    def _affords(self, weights: Array) -> bool:
        if weights.dtype != np.float32 or weights.size < _THREADED_ELEMENTS:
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
        types: Sequence[TypeProto | None],
        shared: dict[object, Session],
    ) -> None:
        self._shell, self._node, self._names, self._types = shell, node, names, types
        self._shared = shared
        self._shaped: dict[object, Session] = {}
        self._needs_shapes = False
        self._direct: dict[object, Session] = {}  # proven, and for values that need no converting

    def __call__(self, *values: Value) -> object:
        large = _is_large(values)
        kinds = (large, *[getattr(value, "dtype", None) for value in values])
        direct = self._direct.get(kinds)
        if direct:
            arguments = zip(self._names, map(np.asarray, values), strict=True)
            return one_or_all(direct.run(dict(arguments)))
        if not self._needs_shapes:
            feeds = dict(zip(self._names, map(to_runtime, values), strict=True))
            key = (self._node, large, *map(type_key, values, self._types))
            with contextlib.suppress(Exception):  # a real fault is raised again below
                if key not in self._shared:
                    self._shared[key] = self._session(self._model(values), large)
                results = self._shared[key].run(feeds)
                if all(isinstance(value, ARRAYS) and is_native(value) for value in values):
                    self._direct[kinds] = self._shared[key]
                return one_or_all(results)
        result = self._run_shaped(values)
        self._needs_shapes = True
        return result

    def run_loop(self, carried: int, *values: Value) -> object:
        """A loop that never runs takes the shapes of its stacked outputs from its inputs'."""
        result = self(*values)
        stacked = (result if type(result) is tuple else (result,))[carried:]
        if stacked and not len(stacked[0]):
            with contextlib.suppress(Exception):  # its body need not suit these shapes
                return self._run_shaped(values)
        return result

    def _run_shaped(self, values: Sequence[Value]) -> object:
        large = _is_large(values)
        feeds = dict(zip(self._names, map(to_runtime, values), strict=True))
        key = (large, *map(type_key, values, self._types))
        key += tuple(getattr(value, "shape", None) for value in values)
        sizes = {name: feeds.pop(name) for name in list(feeds) if _spells_a_shape(feeds[name])}
        key += tuple(value.tobytes() for value in sizes.values())
        session = self._shaped.get(key) or self._session(self._model(values, sizes), large)
        results = session.run(feeds)
        self._shaped = dict([*self._shaped.items(), (key, session)][-_SHAPES_KEPT:])
        return one_or_all(results)

    def with_packed(self, weights: Array) -> Callable[..., object]:
        """For a MatMul: a session of its own lays the weights out once, not in every run."""

        @functools.cache
        def packed() -> Session:
            model = self._model([weights, weights])
            name = model.graph.input.pop().name
            add_external(model, name, weights)
            return Session(model, node_options("MatMul", True), {name: weights})

        def run(x: Array, y: Array) -> object:
            if y is not weights or ONE_THREAD.get():  # fed or edited, or not worth a copy
                return self(x, y)
            return packed().run({self._names[0]: np.asarray(x)})[0]

        return run

    def _session(self, model: ModelProto, large: bool) -> Session:
        return Session(model, node_options(model.graph.node[0].op_type, large))

    def _model(self, values: Sequence[Value], sizes: dict[str, Array] | None = None) -> ModelProto:
        """With `sizes`, which become constants, it is for inputs of just these shapes."""
        model = ModelProto.FromString(self._shell)
        node = model.graph.node.add()
        node.ParseFromString(self._node)
        # By name, since a node may read one tensor twice.
        inputs = dict(zip(self._names, zip(values, self._types, strict=True), strict=True))
        for name, (value, declared) in inputs.items():
            if sizes and name in sizes:
                model.graph.initializer.append(onnx.numpy_helper.from_array(sizes[name], name))
            else:
                model.graph.input.add(name=name, type=type_of(value, declared, sizes is not None))
        for name in filter(None, node.output):
            model.graph.output.add(name=name)
        return model


def add_external(model: ModelProto, name: str, value: Array) -> None:
    """Declares an initializer whose data the session is given apart from the model."""
    stored = model.graph.initializer.add(name=name, dims=value.shape)
    stored.data_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    stored.data_location = stored.EXTERNAL
    stored.external_data.add(key="location", value="memory")


def _is_large(values: Sequence[Value]) -> bool:
    size = sum([getattr(value, "size", 0) for value in values])
    return size > _THREADED_ELEMENTS and not ONE_THREAD.get()


def _spells_a_shape(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.int64 and value.size <= 8


def is_tensor(value: Value, declared: TypeProto | None) -> bool:
    """An optional that holds a tensor looks like one, and only its declaration tells."""
    optional = declared is not None and declared.HasField("optional_type")
    return isinstance(value, ARRAYS) and not optional


def type_key(value: Value, declared: TypeProto | None) -> object:
    if is_tensor(value, declared):
        return value.dtype
    return type_of(value, declared).SerializeToString()


def type_of(value: Value, declared: TypeProto | None, shaped: bool = False) -> TypeProto:
    if is_tensor(value, declared):
        element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        return onnx.helper.make_tensor_type_proto(element, value.shape if shaped else None)
    if declared is not None and declared.WhichOneof("value"):
        return _without_shapes(declared)
    if isinstance(value, list) and value:
        return onnx.helper.make_sequence_type_proto(type_of(value[0], None))
    raise InvalidArgument(f"the model does not say what type the input {value!r:.40} has")


def _without_shapes(declared: TypeProto) -> TypeProto:
    """Inferred shapes of elements can be too narrow, and ONNX Runtime would enforce them."""
    kind = inner = TypeProto.FromString(declared.SerializeToString())
    while inner.WhichOneof("value") in ("sequence_type", "optional_type"):
        inner = getattr(inner, inner.WhichOneof("value")).elem_type
    if inner.HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")
    return kind
