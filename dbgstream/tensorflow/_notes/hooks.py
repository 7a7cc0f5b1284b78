"""Where we enter TensorFlow and Keras. While a function is traced, the hooks only take notes.

What happens eagerly goes to `observer`, which `dbgstream run` sets.
"""

import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType, ModuleType
from typing import Any, Protocol, Self

import tensorflow as tf
import wrapt

from ..._adapt import is_taken_over, never_raises
from .. import _compat
from .._compat import Function, Graph, Tensor
from . import traced
from .layers import Site, registry

_DRAWS = re.compile("Random|Rng|Uniform|Normal|Multinomial|Sampler")
# The original, and then its arguments.
Around = Callable[..., Any]


class Observer(Protocol):
    """Each `around` method calls the original once, and returns what the job is to get."""

    def around_function(self, call: Any, function: Function, args: Sequence[Tensor]) -> Any: ...
    def around_enter(self, enter: Any, tape: Any) -> Any: ...
    def tape_left(self, tape: Any) -> None: ...
    def around_gradient(self, compute: Callable[[], Any], request: "Request") -> Any: ...
    def around_op_gradient(self, compute: Any, args: tuple[Any, ...]) -> Any: ...
    def around_update(
        self, apply: Callable[[], Any], optimizer: Any, gradients: Any, variables: Any
    ) -> Any: ...
    def allows_write(self, variable: Any) -> bool: ...
    def layer_returned(self, site: Site, output: Any) -> Any: ...
    def loss_scaled(self, loss: Tensor, scaled: Tensor) -> None: ...
    def optimizer_made(self, optimizer: Any) -> None: ...


class _Thread(threading.local):
    site: Site | None = None  # the layer that is running
    # A tape in a backward pass, as that of `tf.recompute_grad`, is only a part of it.
    is_in_backward = False
    has_drawn = False  # whether a gradient function of the job's has used up random numbers


class _State:
    observer: Observer | None = None
    # Whether Keras is only working out shapes.
    is_symbolic: Callable[[], bool] = bool


thread, state = _Thread(), _State()


def _observer() -> Observer | None:
    return state.observer if tf.executing_eagerly() and not is_taken_over() else None


class Request:
    """The arguments of `GradientTape.gradient`."""

    def __init__(
        self,
        tape: Any,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = None,
    ) -> None:
        self.tape, self.target, self.sources, self.seeds = tape, target, sources, output_gradients

    @property
    def losses(self) -> list[Tensor]:
        """A target that is given gradients of its own is no loss."""
        targets = tf.nest.flatten(self.target) if self.seeds is None else []
        return [each for each in targets if isinstance(each, tf.Tensor) and each.dtype.is_floating]

    def trained(self, gradients: Any) -> list[tuple[Any, Any]]:
        """The variables among the sources, with their gradients."""
        pairs = zip(tf.nest.flatten(self.sources), tf.nest.flatten(gradients), strict=True)
        return [pair for pair in pairs if _compat.plain_variables(pair[0])]


@functools.cache
def install() -> None:
    _wrap(*_compat.FUNCTION_CALL, _call_function)
    _wrap(*_compat.GRADIENT_RECORDING, _record_gradient)
    _wrap(*_compat.OWN_GRADIENT_RECORDING, _record_own_gradient)
    _wrap(*_compat.SYMBOLIC_GRADIENT, _symbolic_gradient)
    _compat.wrap_gradient_function(lambda original: functools.partial(_op_gradient, original))
    _wrap(tf.GradientTape, "__enter__", _enter_tape)
    _wrap(tf.GradientTape, "__exit__", _exit_tape)
    _wrap(tf.GradientTape, "gradient", _gradient)
    _wrap(*_compat.GRAPH_GRADIENTS, _graph_gradients)
    for owner, name in _compat.VARIABLE_WRITES:
        _wrap(owner, name, _write)
    tf.Module.__init_subclass__ = classmethod(_module_defined)
    # Keras may be the one that is importing TensorFlow.
    wrapt.register_post_import_hook(_hook_layers, "keras.src.layers.layer")
    wrapt.register_post_import_hook(_hook_optimizers, "keras.src.optimizers.loss_scale_optimizer")


def _wrap(owner: Any, name: str, around: Around) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, hook)


# Functions, tapes and variables


def _call_function(original: Any, function: Function, *args: Tensor) -> Any:
    if observer := _observer():
        return observer.around_function(original, function, args)
    return original(function, *args)


def _record_gradient(original: Any, kind: str, inputs: Any, attributes: Any, outputs: Any) -> None:
    graph = _compat.function_graph()
    if graph is not None and outputs and tf.is_symbolic_tensor(outputs[0]):
        traced.notes_of(graph).recorded[id(attributes)] = attributes, outputs[0].op
    original(kind, inputs, attributes, outputs)


def _record_own_gradient(original: Any, *args: Any, **kwargs: Any) -> None:
    """What the backward function computes belongs to the layer that is running now."""
    site = thread.site
    is_eager = tf.executing_eagerly()
    if len(args) < 4 or not (site or is_eager):
        original(*args, **kwargs)
        return

    def backward(*gradients: Any) -> Any:
        with _InLayer(site) if site else nullcontext(), _noting_draws():
            return args[3](*gradients)

    original(*args[:3], backward, *args[4:], **kwargs)


@contextmanager
def _noting_draws() -> Iterator[None]:
    def see(kind: str | bytes, *_: Any, **__: Any) -> None:
        kind = kind if isinstance(kind, str) else kind.decode()
        thread.has_drawn |= bool(_DRAWS.search(kind)) and _compat.is_stateful(kind)

    _compat.add_op_callback(see)
    try:
        yield
    finally:
        _compat.remove_op_callback(see)


def _op_gradient(original: Any, *args: Any) -> Any:
    graph = _compat.function_graph()
    if graph is None:
        observer = _observer()
        return observer.around_op_gradient(original, args) if observer else original(*args)
    _, op = traced.notes_of(graph).recorded.get(id(args[1]), (None, None))
    if op is not None:
        never_raises(traced.note_output_gradients)(op, args[5])
    with traced.in_pass(graph, "backward", op):
        return original(*args)


def _symbolic_gradient(original: Any, scope: str, op: Any, *args: Any) -> Any:
    """For the ops inside a loop, a branch or a function."""
    graph = _compat.function_graph()
    with nullcontext() if graph is None else traced.in_pass(graph, "backward", op):
        return original(scope, op, *args)


def _enter_tape(original: Any, tape: Any) -> Any:
    observer = None if thread.is_in_backward else _observer()
    return observer.around_enter(original, tape) if observer else original(tape)


def _exit_tape(original: Any, tape: Any, *args: Any) -> Any:
    if not thread.is_in_backward and (observer := _observer()):
        observer.tape_left(tape)
    return original(tape, *args)


def _backward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    thread.is_in_backward = True
    try:
        return original(*args, **kwargs)
    finally:
        thread.is_in_backward = False


def _gradient(original: Any, *args: Any, **kwargs: Any) -> Any:
    if thread.is_in_backward:
        return original(*args, **kwargs)
    compute = functools.partial(_backward, original, *args, **kwargs)
    try:
        request = Request(*args, **kwargs)
    except TypeError:
        return compute()  # with TensorFlow's own error
    graph = _compat.function_graph()
    if graph is None:
        observer = _observer()
        return observer.around_gradient(compute, request) if observer else compute()
    with traced.in_pass(graph, "backward"):
        gradients = compute()
    _note_gradients(graph, request, gradients)
    return gradients


def _graph_gradients(original: Any, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
    if thread.is_in_backward:
        return original(ys, xs, *args, **kwargs)
    gradients = _backward(original, ys, xs, *args, **kwargs)
    if (graph := _compat.function_graph()) is not None:
        _note_gradients(graph, Request(None, ys, xs, *args[:1]), gradients)
    return gradients


@never_raises
def _note_gradients(graph: Graph, request: Request, gradients: Any) -> None:
    if trained := request.trained(gradients):
        traced.note_training(graph, request.losses, trained)


def _write(original: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
    observer = _observer()
    if observer and not observer.allows_write(variable):
        return variable
    return original(variable, *args, **kwargs)


# Layers


class _InLayer:
    def __init__(self, site: Site | None) -> None:
        self._outer, self._site = thread.site, site
        self._graph = _compat.function_graph()
        self._since = 0 if self._graph is None else self._graph.version

    def __enter__(self) -> Self:
        thread.site = self._site or self._outer
        return self

    def __exit__(self, *error: object) -> None:
        thread.site = self._outer
        if self._graph is not None and self._site is not None:
            traced.mark(traced.notes_of(self._graph).sites, self._graph, self._since, self._site)

    def returned(self, output: Any) -> Any:
        if self._site is None:
            return output
        self._note(self._site, output)
        observer = _observer()
        return observer.layer_returned(self._site, output) if observer else output

    @never_raises
    def _note(self, site: Site, output: Any) -> None:
        if not site.has_weights:
            registry.find_weights(site)
        if self._graph is not None:
            traced.note_outputs(site, output)


@never_raises
def _site_of(layer: Any, args: tuple[Any, ...]) -> Site | None:
    """None while a model is put together, when a layer's place in it is not yet known."""
    site = registry.sites.get(id(layer))
    if site is thread.site and site is not None:  # a subclass has called `super().__call__`
        return None
    if state.is_symbolic():
        return None
    if site is None and any(type(each).__name__ == "KerasTensor" for each in tf.nest.flatten(args)):
        return None
    return site or registry.site_of(layer, thread.site)


def _hooked(original: Any) -> Any:
    """The hook takes the original's module, so that AutoGraph converts both or neither."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _InLayer(_site_of(self, args)) as call:
            return call.returned(original(self, *args, **kwargs))

    hook: Any = functools.update_wrapper(__call__, original)
    hook.__signature__ = inspect.signature(original)  # a SavedModel keeps the arguments' names
    return hook


@never_raises
def _hook_call(layer_class: Any) -> None:
    call = vars(layer_class).get("__call__")
    if isinstance(call, FunctionType):
        layer_class.__call__ = _hooked(call)
    elif isinstance(getattr(call, "python_function", None), FunctionType):
        _compat.wrap_body(call, _hooked)  # a `tf.function` must stay one, to be saved


def _module_defined(module_class: Any, /, **kwargs: Any) -> None:
    super(tf.Module, module_class).__init_subclass__(**kwargs)
    _hook_call(module_class)


@never_raises
def _hook_layers(module: ModuleType) -> None:
    if module.backend.backend() == "tensorflow":
        state.is_symbolic = module.in_symbolic_scope
        _hook_call(module.Layer)


# Optimizers


@never_raises
def _hook_optimizers(module: ModuleType) -> None:
    if module.backend.backend() == "tensorflow":
        base, scaler = module.optimizer.base_optimizer.BaseOptimizer, module.LossScaleOptimizer
        _wrap(base, "__init__", _make_optimizer)
        for owner in (base, scaler):
            _wrap(owner, "apply", _apply)
            _wrap(owner, "scale_loss", _scale_loss)


def _make_optimizer(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if state.observer is not None:
        state.observer.optimizer_made(optimizer)


def _apply(original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    apply = functools.partial(original, optimizer, grads, trainable_variables)
    if observer := _observer():
        return observer.around_update(apply, optimizer, grads, trainable_variables)
    with _noted_update(optimizer) or nullcontext():
        return apply()


@never_raises
def _noted_update(optimizer: Any) -> AbstractContextManager[None] | None:
    graph = _compat.function_graph()
    if graph is None:
        return None
    traced.note_optimizer(graph, optimizer)
    # Other replicas are traced while this one waits in its update.
    return None if tf.distribute.has_strategy() else traced.in_pass(graph, "update")


def _scale_loss(original: Any, optimizer: Any, loss: Any) -> Any:
    scaled = original(optimizer, loss)
    if tf.is_symbolic_tensor(scaled) and tf.is_symbolic_tensor(loss):
        traced.notes_of(scaled.graph).unscaled[scaled.name] = loss
    elif (observer := _observer()) and _compat.is_eager(scaled) and _compat.is_eager(loss):
        observer.loss_scaled(loss, scaled)
    return scaled
