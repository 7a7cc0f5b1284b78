"""Stands in for a jitted function, and finds out at its first call whether it is a step."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import jax

from ..._adapt import Driver, is_taken_over, log
from .. import _compat
from . import marks
from .layers import marking
from .plan import Plan
from .step import Step, plan_of
from .verdicts import every


class Jitted:
    """`driver` is asked for one only once there is something to check or to watch."""

    def __init__(self, jitted: Any, driver: Callable[[], Driver]) -> None:
        functools.update_wrapper(self, jitted, updated=())
        self.__wrapped__ = jitted.__wrapped__
        self.original, self.step = jitted, None
        self._driver = driver
        self._is_examined = False
        self._donates = _compat.donates(jitted)

    step: Step | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _compat.is_outside_traces() or is_taken_over() or jax.config.jax_disable_jit:
            return self.original(*args, **kwargs)
        if not self._is_examined:
            self._examine(args, kwargs)
        if self.step is not None:
            return self.step(args, kwargs)
        for verdicts in list(every.values()) if self._donates else ():
            verdicts.release()
        thread = marks.thread
        thread.on_unmarked_gradient = self._examine_again
        try:
            return self.original(*args, **kwargs)
        finally:
            thread.on_unmarked_gradient = None

    def _examine(self, args: Any, kwargs: Any) -> None:
        plans: dict[Any, Plan] = {}
        self._is_examined = True
        try:
            plan = plan_of(self.original, args, kwargs, plans)
            if plan.trains or plan.survey.marks:
                self.step = Step(self.original, self._driver(), plans, args, kwargs)
        except Exception as error:
            # If the error is the job's own, its call raises it again.
            self._is_examined = False
            self.original.trace(*args, **kwargs)
            self._is_examined = True
            if marks.thread.gradients:
                text = f"{self.original.__name__} is neither checked nor watched: {error}."
                log.debug("%s", text, exc_info=error)
                self._driver().missed(text)
                self._driver().notice(text)

    def _examine_again(self) -> None:
        """With other arguments than at first, it takes a gradient after all."""
        if self._is_examined:
            self._is_examined = False
            self._driver().missed(
                f"The first gradient of {self.original.__name__} was not checked."
            )

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self)["original"], name) if "original" in vars(self) else None
        if name not in ("lower", "trace", "eval_shape") or is_taken_over():
            return found

        # JAX keeps the trace, and the step's own call will need its marks.
        def marked(*args: Any, **kwargs: Any) -> Any:
            with marking():
                result = found(*args, **kwargs)  # type: ignore[misc]
            if name != "eval_shape" and self.step is None and marks.thread.gradients:
                for observer in marks.observers:
                    observer(True)
            return result

        return marked

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self.original]),)

    def __repr__(self) -> str:
        return repr(self.original)
