"""Every private name of TensorFlow that this package uses."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.eager import backprop, context, execute, imperative_grad, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import auto_control_deps_utils, op_callbacks, op_def_registry
from tensorflow.python.framework.func_graph import FuncGraph
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops import control_flow_util, gradients_util, resource_variable_ops
from tensorflow.python.saved_model import save_context
from tensorflow.python.util import nest

Tensor: TypeAlias = Any
Handle: TypeAlias = Any  # the eager tensor that stands for a variable
Operation: TypeAlias = Any
Graph: TypeAlias = Any
Function: TypeAlias = Any  # a traced function, as the runtime calls it

# What the hooks replace, as the owner and the attribute.
FUNCTION_CALL = atomic_function.AtomicFunction, "call_flat"
GRADIENT_RECORDING = execute, "record_gradient"
OWN_GRADIENT_RECORDING = record, "record_operation"  # of functions and custom gradients
SYMBOLIC_GRADIENT = gradients_util, "_MaybeCompile"
GRAPH_GRADIENTS = gradients_util, "_GradientsHelper"  # behind `tf.gradients`
VARIABLE_WRITES = [
    (resource_variable_ops.ResourceVariable, name)
    for name in ("assign", "assign_add", "assign_sub", "scatter_add", "scatter_sub")
]
XLA_ATTRIBUTE = "_XlaMustCompile"


class _Thread(threading.local):
    is_replaying = False  # the job's taps and our hooks then stay out


thread = _Thread()

map_with_paths = nest.map_structure_with_tuple_paths
flatten_with_paths = nest.flatten_with_tuple_paths
FunctionDef = function_pb2.FunctionDef
add_op_callback = op_callbacks.add_op_callback
remove_op_callback = op_callbacks.remove_op_callback
record_operation = record.record_operation
stop_recording = record.stop_recording
no_tape_records = pywrap_tfe.TFE_Py_TapeSetIsEmpty
is_saving = save_context.in_save_context


def keep_from_autograph() -> None:
    """AutoGraph would rewrite our code wherever a `tf.function` calls it."""
    rules = autograph_config.CONVERSION_RULES
    autograph_config.CONVERSION_RULES = (autograph_config.DoNotConvert("dbgstream"), *rules)


def wrap_gradient_function(around: Callable[[Any], Any]) -> None:
    """Tapes call the result with an op's type, attributes and so on, the sixth its gradients."""
    pywrap_tfe.TFE_Py_RegisterGradientFunction(around(backprop._gradient_function))


def is_eager(value: object) -> bool:
    return type(value) is EagerTensor


def function_graph() -> Graph | None:
    """The graph of the function that this thread is tracing."""
    if context.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    return graph if isinstance(graph, FuncGraph) else None


def is_tracing_for_xla() -> bool:
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def number_of(tensor: Tensor) -> int:
    """Unique among eager tensors."""
    number: int = tensor._id
    return number


def place_of(op: Operation) -> int:
    """What `graph.version` was once the op had been added."""
    number: int = op._id - 1
    return number


def view(tensor: Tensor) -> Any:
    """A NumPy array that may share the tensor's memory."""
    return tensor._numpy()


@cache
def is_stateful(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    return definition is None or bool(definition.is_stateful)


def run_op(name: str, inputs: Sequence[Tensor], attributes: Any, outputs: int) -> list[Tensor]:
    """Runs an op or a function, unseen by tapes and callbacks."""
    return execute.quick_execute(name, outputs, inputs, attributes, context.context()) or []


def call_function(function: Function, inputs: Sequence[Tensor], outputs: int) -> list[Tensor]:
    return context.context().call_function(function.name, list(inputs), outputs) or []


def call_variant(
    function: Function, variant: Function, inputs: Sequence[Tensor], outputs: int
) -> list[Tensor]:
    """Its errors read like those of `function`, with the lines that made the failing op."""
    with atomic_function.InterpolateRuntimeError(function):
        return call_function(variant, inputs, outputs)


def function_of(concrete: Any) -> Function:
    return concrete._inference_function


def graph_of(function: Function) -> Graph | None:
    return function._cached_graph


def function_named(graph: Graph, name: str) -> Function:
    return graph._get_function(name)


def register(definition: Any, like: Function) -> Function:
    """The runtime keeps the function for as long as the result lives."""
    return atomic_function.from_function_def(definition, like.function_type)


def flat_arguments(concrete: Any, args: Sequence[object]) -> list[Tensor]:
    """One tensor for each input of its graph."""
    kind = concrete.function_type
    return [*kind.unpack_inputs(kind.bind(*args)), *concrete.captured_inputs]


def read_only_inputs(graph: Graph) -> set[int]:
    return set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))


def variable_dtype(handle: Handle) -> Any:
    """None if the tensor is no variable's."""
    data = handle._handle_data if handle.dtype == tf.resource else None
    if data is None or len(data.shape_and_type) != 1:
        return None
    return tf.as_dtype(data.shape_and_type[0].dtype)


def variable_shape(handle: Handle) -> Any:
    return tf.TensorShape(handle._handle_data.shape_and_type[0].shape)


def read(handle: Handle) -> Tensor:
    """Shares the variable's memory until that is next written."""
    dtype = variable_dtype(handle).as_datatype_enum
    return run_op("ReadVariableOp", [handle], ("dtype", dtype), 1)[0]


def write(handle: Handle, value: Tensor) -> None:
    run_op("AssignVariableOp", [handle, value], ("dtype", value.dtype.as_datatype_enum), 0)


def new_variable(value: Tensor) -> Handle:
    """One that no tape, strategy or checkpoint knows of."""
    attributes = ("dtype", value.dtype.as_datatype_enum, "shape", None)
    (handle,) = run_op("VarHandleOp", [], (*attributes, "shared_name", context.anonymous_name()), 1)
    write(handle, value)
    return handle


def plain_variables(variable: Any) -> Sequence[Any]:
    """The `tf.Variable`s inside one of Keras or of a strategy."""
    if not isinstance(variable, tf.Variable):
        variable = getattr(variable, "_value", None)
    if isinstance(variable, tf.distribute.DistributedValues):
        return list(variable.values)
    return [variable] if isinstance(variable, tf.Variable) else []


def enter_persistent(tape: Any, enter: Callable[[Any], Any]) -> Any:
    """The tape acts as before, but what `recording_of` returns can give gradients twice."""
    persistent, tape._persistent = tape._persistent, True
    try:
        return enter(tape)
    finally:
        tape._persistent = persistent


def is_open(tape: Any) -> bool:
    return bool(tape._recording)


def wrap_body(function: Any, wrap: Callable[[Any], Any]) -> None:
    """Of a `tf.function` that has not been traced."""
    function._python_function = wrap(function._python_function)


def is_unset(value: Tensor, handle: Handle) -> bool:
    """A variable that a function has made reads as empty until its initializer has run."""
    return value._shape_tuple() == (0,) and not variable_shape(handle).is_compatible_with([0])


def recording_of(tape: Any) -> Any:
    return tape._tape


def gradients_again(recording: Any, targets: Any, handles: Any, seeds: Any) -> list[Any]:
    """In a replay. A gradient function may open a tape, as that of `tf.recompute_grad` does."""
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        if not no_tape_records():  # the job's own must not see this
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()
        return list(imperative_grad.imperative_grad(recording, targets, handles, seeds, handles))
    finally:
        pywrap_tfe.TFE_Py_TapeSetStopOnThread()


@contextmanager
def replaying() -> Iterator[None]:
    before, thread.is_replaying = thread.is_replaying, True
    try:
        with stop_recording():
            yield
    finally:
        thread.is_replaying = before


def functions_used_by(graph: Graph) -> list[Function]:
    return list(graph._functions.values())


def is_random_state(variable: Any) -> bool:
    """Of one of Keras's or TensorFlow's generators."""
    return "seed_generator_state" in variable.name or "StateVar" in variable.name


def trained_by(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "_trainable_variables", ()))


def build(optimizer: Any, variables: Any) -> None:
    """As its first update would."""
    with sys.modules["keras.src.backend"].name_scope(optimizer.name, caller=optimizer):
        optimizer.build(list(variables))
    optimizer.built = True


def definition_of(op_type: str) -> Any:
    return op_def_registry.get(op_type)


def quiet_function(python_function: Callable[..., Any], **options: bool) -> Any:
    """A `tf.function` that does not warn the user of how often it is traced."""
    function = tf.function(python_function, **options)
    function._omit_frequent_tracing_warning = True
    return function
