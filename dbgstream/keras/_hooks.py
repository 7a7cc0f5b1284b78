"""The few places inside a step where Keras calls us: layers, optimizers and loss trackers.

They do nothing unless the thread has a probe. In compiled code they run only as it is traced.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.ops.operation import Operation
from keras.src.optimizers.base_optimizer import BaseOptimizer

from ._probe import Probe


class _Place(threading.local):
    probe: Probe | None = None


_place = _Place()


@contextmanager
def probed(probe: Probe | None) -> Iterator[None]:
    outer, _place.probe = _place.probe, probe
    try:
        yield
    finally:
        _place.probe = outer


def patch(owner: type, name: str, around: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(around(original)))


@functools.cache
def install() -> None:
    patch(Operation, "_dispatch_call", _around_layer)
    patch(keras.metrics.Mean, "update_state", _around_mean)
    for optimizer in BaseOptimizer, keras.optimizers.LossScaleOptimizer:
        patch(optimizer, "apply", _around_apply)
        patch(optimizer, "stateless_apply", _around_stateless_apply)


def _around_layer(original: Any) -> Any:
    def _dispatch_call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        probe = _place.probe
        if probe is None or not probe.onlookers or in_symbolic_scope():
            return original(layer, *args, **kwargs)
        return probe.call(layer, lambda: original(layer, *args, **kwargs))

    return _dispatch_call


def _around_mean(original: Any) -> Any:
    def update_state(metric: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        probe = _place.probe
        if probe is not None and type(metric) is keras.metrics.Mean:
            probe.see_mean(metric.name, values)
        return original(metric, values, *args, **kwargs)

    return update_state


def _around_apply(original: Any) -> Any:
    def apply(optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        probe = _place.probe
        if probe is None:
            return original(optimizer, grads, trainable_variables)
        variables = None if trainable_variables is None else list(trainable_variables)
        grads = probe.see_update(optimizer, grads, variables) or grads
        with probed(None):  # a loss scaler calls the optimizer inside it
            return original(optimizer, grads, variables)

    return apply


def _around_stateless_apply(original: Any) -> Any:
    def stateless_apply(
        optimizer: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        probe = _place.probe
        if probe is not None:
            grads = probe.see_update(optimizer, grads, None, optimizer_variables) or grads
        with probed(None):
            return original(optimizer, optimizer_variables, grads, trainable_variables)

    return stateless_apply
