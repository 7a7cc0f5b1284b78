"""Follows every model that a program fits, evaluates or predicts with under `run` or `attach`."""

import functools
import gc
from typing import Any

import keras
from keras.src.backend.common.keras_tensor import any_symbolic_tensors
from keras.src.models.model import Trainer

from .._adapt import driver_for_run, is_taken_over, never_raises, taken_over
from .._launch.settings import Settings
from ._backends.base import Task
from ._follower import FRAMEWORK, StandIn, follow, session_of, settle_all
from ._hooks import patch
from ._version import is_usable


def start(settings: Settings) -> None:
    if not is_usable():
        return
    for task in Task:
        patch(Trainer, f"make_{task.function}", functools.partial(_around_make, settings, task))
        patch(Trainer, task.name.lower(), functools.partial(_around_loop, task))
        patch(Trainer, f"{task.value}_on_batch", functools.partial(_around_loop, None))
    if keras.backend.backend() == "torch":
        patch(keras.Layer, "__call__", _around_wiring)
    # There are some after `dbgstream attach`. `isinstance` would ask lazy proxies for their class.
    for model in [item for item in gc.get_objects() if issubclass(type(item), keras.Model)]:
        for task in Task:
            if getattr(model, task.function, None) is not None:
                _stand_in(settings, model, task)


@never_raises
def _stand_in(settings: Settings, model: Any, task: Task) -> None:
    session = session_of(driver_for_run(settings, FRAMEWORK))
    if getattr(getattr(model, task.function), "session", None) is not session:
        setattr(model, task.function, follow(session, model, task))


def _around_make(settings: Settings, task: Task, original: Any) -> Any:
    def make(model: Any, *args: Any, **kwargs: Any) -> Any:
        before = getattr(model, task.function)
        with taken_over():
            result = original(model, *args, **kwargs)
        now = getattr(model, task.function)
        if now is not before or isinstance(now, StandIn):  # that of a parent process, perhaps
            _stand_in(settings, model, task)
        return result

    return make


def _around_loop(task: Task | None, original: Any) -> Any:
    def loop(model: Any, *args: Any, **kwargs: Any) -> Any:
        if task and isinstance(function := getattr(model, task.function), StandIn):
            function.begin()
        try:
            with taken_over():
                return original(model, *args, **kwargs)
        finally:
            settle_all()

    return loop


def _around_wiring(original: Any) -> Any:
    """PyTorch's adapter would take each layer of a Functional model for a model of its own."""

    def __call__(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_taken_over() or not any_symbolic_tensors(args, kwargs):
            return original(layer, *args, **kwargs)
        with taken_over():
            return original(layer, *args, **kwargs)

    return __call__
