"""Under `dbgstream run`: has `jax.jit` return functions that find out whether they are steps."""

import functools
from collections import deque
from typing import Any

import jax

from .._adapt import Driver, driver_for_run, is_taken_over, never_raises
from .._launch.settings import Settings
from . import _compat
from ._steps import marks
from ._steps.jitted import Jitted

_EAGER_GRADIENTS = 3  # fewer are a test, and no training
_OUTSIDE = (
    "A gradient was taken outside a call of a jax.jit or nnx.jit function: eagerly, in pmap or a "
    "bare scan, or compiled ahead of time. Such steps are not checked, and their layers cannot be "
    "watched. Put the step into jax.jit and call that."
)


class _Discovery:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._eager_gradients = 0
        # `jax.jit(step)(...)` in a loop makes a new function each time, and must not compile.
        self._recent: deque[Jitted] = deque(maxlen=2)

    def driver(self) -> Driver:
        return driver_for_run(self._settings, "jax")

    def jit(self, *args: Any, **options: Any) -> Any:
        if not args and "fun" not in options:
            return functools.partial(self.jit, **options)
        jitted = _compat.jit(*args, **options)
        if is_taken_over() or str(getattr(jitted, "__module__", "")).startswith("keras."):
            return jitted
        for each in list(self._recent):
            if _compat.is_same_jit(each.original, jitted):
                return each

        def driver() -> Driver:
            self._recent.append(made)
            return self.driver()

        made = Jitted(jitted, driver)
        return made

    @never_raises
    def see_gradient(self, is_traced: bool) -> None:
        if is_taken_over():
            return
        if marks.thread.on_unmarked_gradient is not None:
            marks.thread.on_unmarked_gradient()
            return
        self._eager_gradients += 1
        if is_traced or self._eager_gradients == _EAGER_GRADIENTS:
            self.driver().notice(_OUTSIDE)
            if not is_traced:
                self.driver().missed("Gradients were taken outside jax.jit, and were not checked.")


def start(settings: Settings) -> None:
    _compat.check_version_for_steps()
    discovery = _Discovery(settings)
    marks.watch_gradients()
    marks.observers.append(discovery.see_gradient)

    @functools.wraps(_compat.jit)
    def jit(*args: Any, **options: Any) -> Any:
        return discovery.jit(*args, **options)

    jax.jit = jit
