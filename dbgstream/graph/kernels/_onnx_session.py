"""One ONNX Runtime session, and the conversion of values to and from it."""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnxruntime

from ..._core import arrays
from ..._core.dtypes import Array
from ..._core.errors import InvalidArgument
from ..model._values import ARRAYS, listed

# An array or NumPy scalar; a list for a sequence, a dict for a map, None for an empty optional.
Value = Any
# An execution provider's name, or that with its options.
Provider = str | tuple[str, dict[str, Any]]
# Setting its `terminate` ends the run that it was given to.
StopSignal: TypeAlias = onnxruntime.RunOptions

_COMPUTE_BOUND = re.compile("MatMul|Gemm|Conv|Einsum|Attention|LSTM|GRU|RNN|^(If|Loop|Scan)$")
_NUMPY_HAS = {"bool", "string", "float", "double", "float16"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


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


def _options() -> onnxruntime.SessionOptions:
    _share_one_arena()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised, and need no logging as well
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Every session has its own threads, so they rest between its runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # In small blocks, so that no share of the work waits for a thread that wakes late.
    options.add_session_config_entry("session.dynamic_block_base", "4")
    return options


def node_options(op: str, large: bool) -> onnxruntime.SessionOptions:
    """For a model of one node. Only `large` inputs are worth threads."""
    options = _options()
    options.enable_mem_pattern = False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    if not large:
        options.intra_op_num_threads = 1
    elif not _COMPUTE_BOUND.search(op):
        options.intra_op_num_threads = min(4, os.cpu_count() or 1)
    return options


def fusing_options() -> onnxruntime.SessionOptions:
    return _options()


def checked_providers(providers: Sequence[Provider] | None) -> list[Provider] | None:
    """ONNX Runtime itself only warns of one that it lacks, and then runs on the CPU."""
    if providers is None:
        return None
    chosen = listed(providers)
    if len(chosen) == 2 and isinstance(chosen[1], dict):  # one provider with its options
        chosen = [(chosen[0], chosen[1])]
    available = onnxruntime.get_available_providers()
    for provider in chosen or [None]:
        is_pair = isinstance(provider, tuple) and len(provider) == 2 and type(provider[1]) is dict
        name = provider[0] if is_pair else provider
        if name not in available:
            raise InvalidArgument(
                f"{name!r:.80} is not an execution provider of this ONNX Runtime, which has "
                f"{', '.join(available)}; give names, or tuples of a name and a dict of options"
            )
    return chosen


class Session:
    """`external` holds the initializers that the model leaves out."""

    def __init__(
        self,
        model: onnx.ModelProto,
        options: onnxruntime.SessionOptions,
        external: dict[str, Array] | None = None,
        providers: Sequence[Provider] | None = None,
    ) -> None:
        # Held, since the options refer to them without owning them.
        self._external = [_as_ort_value(to_runtime(array)) for array in (external or {}).values()]
        if external:
            options.add_external_initializers(list(external), self._external)
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(),
            options,
            providers or ["CPUExecutionProvider"],
            enable_fallback=0,  # to the CPU, for good, after one error
        )
        self._outputs = [output.name for output in self._session.get_outputs()]
        kinds = [output.type for output in self._session.get_outputs()]
        self._numeric = all(x.startswith("tensor(") and "string" not in x for x in kinds)
        self._raw = any(x.startswith("tensor(") and x[7:-1] not in _NUMPY_HAS for x in kinds)

    def run(self, feeds: dict[str, Value], signal: StopSignal | None = None) -> list[Value]:
        if not self._raw:
            results: list[Value] = self._session.run(self._outputs, feeds, signal)
            return results if self._numeric else list(map(_from_runtime, results))
        wrapped = {name: _as_ort_value(value) for name, value in feeds.items()}
        return list(map(_from_memory, self._session.run_with_ort_values(None, wrapped, signal)))


def _as_ort_value(value: Value) -> Value:
    if isinstance(value, np.ndarray):
        return onnxruntime.OrtValue.ortvalue_from_numpy(value)
    return value


def is_native(array: Array | np.generic) -> bool:
    """Whether ONNX Runtime takes it as it is."""
    return bool(array.dtype.isbuiltin == 1 and array.dtype != object)


def _is_text(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def to_runtime(value: Value) -> Value:
    if isinstance(value, list):
        return [to_runtime(item) if _is_text(item) else item for item in value]
    if not isinstance(value, ARRAYS):
        return value
    array = np.asarray(value)
    if array.dtype == object:
        texts = [item.decode() if isinstance(item, bytes) else item for item in array.ravel()]
        return np.array(texts, object).reshape(array.shape)
    if is_native(array):
        return array
    # The dtypes of ml_dtypes go in and out as ONNX stores them: those under 8 bits are packed.
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    held = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), element)
    if _is_packed(array.dtype):
        array = np.frombuffer(onnx.numpy_helper.from_array(array).raw_data, np.uint8)
    if held.tensor_size_in_bytes() != array.nbytes:
        raise InvalidArgument(f"ONNX Runtime lays out {value.dtype} in a way that is not known")
    array = np.ascontiguousarray(array)
    ctypes.memmove(held.data_ptr(), array.ctypes.data, array.nbytes)  # which lets go of the GIL
    return held


def _is_packed(dtype: np.dtype[Any]) -> bool:
    return re.match(r"u?int[24]$|float[46]_", dtype.name) is not None


def _from_runtime(value: Value) -> Value:
    if isinstance(value, list):
        return list(map(_from_runtime, value))
    return arrays.normalize(value)[1] if _is_text(value) else value


def _from_memory(held: onnxruntime.OrtValue) -> Value:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(held.element_type())
    if dtype.kind != "O" and not _is_packed(dtype):
        array = np.empty(held.shape(), dtype)
        ctypes.memmove(array.ctypes.data, held.data_ptr(), array.nbytes)
        return array
    data = ctypes.string_at(held.data_ptr(), held.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=held.element_type(), dims=held.shape(), raw_data=data)
    return onnx.numpy_helper.to_array(tensor)
