"""The callback, for a script that is not started by `dbgstream run`."""

import functools
from collections.abc import Iterable
from typing import Any

import keras

from .. import notebook
from .._adapt import driver_for_run, driver_of, never_raises
from .._core.errors import InvalidArgument
from .._core.events import check_choice
from .._core.policies import POLICIES, Policy
from .._core.symptom import check_kinds
from .._launch import hooks
from .._publish import SyncPublisher
from ._backends.base import Task
from ._follower import FRAMEWORK, Session, StandIn, follow, session_of
from ._version import is_usable


class Debugger(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives a call of `fit`, `evaluate` or `predict` the trap, vitals, and its layers by name.

    Without a publisher it takes that of `dbgstream run`, or connects to the default listener.
    `on_fault` is what the job does at a NaN: by default "continue", or what `run` was given.
    `vitals` keeps a history and reports symptoms, but for the kinds in `mute`. `skip_spikes`
    drops updates far outside the recent range, as well as those with a NaN.
    """

    def __init__(
        self,
        publisher: SyncPublisher | None = None,
        *,
        on_fault: Policy | None = None,
        vitals: bool = True,
        skip_spikes: bool = False,
        mute: str | Iterable[str] = (),
    ) -> None:
        super().__init__()
        if publisher is not None and not isinstance(publisher, SyncPublisher):
            raise InvalidArgument(
                "Debugger takes the result of dbgstream.connect_sync(), and a policy as on_fault=; "
                f"it was given a {type(publisher).__name__}"
            )
        if on_fault is not None:
            check_choice("on_fault", on_fault, POLICIES)
        self._publisher, self._on_fault = publisher, on_fault
        self._vitals, self._skip_spikes, self._mute = vitals, skip_spikes, check_kinds(mute)
        self._session: Session | None = None
        # Kept from one call to the next, or each validation would compile again.
        self._stand_ins: dict[Task, StandIn] = {}
        self._replaced: dict[Task, Any] = {}

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin(Task.FIT)

    def on_train_end(self, logs: Any = None) -> None:
        self._end(Task.FIT)

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin(Task.EVALUATE)

    def on_test_end(self, logs: Any = None) -> None:
        self._end(Task.EVALUATE)

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin(Task.PREDICT)

    def on_predict_end(self, logs: Any = None) -> None:
        self._end(Task.PREDICT)

    def _connected(self) -> Session:
        """Once, so that a later `dbgstream trap` is not overruled by the next validation."""
        if self._session is None:
            if self._publisher is None and hooks.installed is not None:
                driver = driver_for_run(hooks.installed, FRAMEWORK)
                policy = self._on_fault or driver.policy or "continue"
            else:
                driver = driver_of(self._publisher or _default_publisher(), FRAMEWORK)
                policy = self._on_fault or "continue"
            self._session = session_of(driver)
            self._session.settle()
            driver.configure(
                policy, vitals=self._vitals, skip_spikes=self._skip_spikes, mute=self._mute
            )
        return self._session

    def _begin(self, task: Task) -> None:
        if is_usable():
            self._stand_in(self._connected(), task)

    @never_raises
    def _stand_in(self, session: Session, task: Task) -> None:
        model = self.model
        current = getattr(model, task.function)
        if getattr(current, "session", None) is not session:
            original = current.original if isinstance(current, StandIn) else current
            if getattr(self._stand_ins.get(task), "original", None) is not original:
                self._stand_ins[task] = follow(session, model, task)
            self._replaced[task] = current
            setattr(model, task.function, self._stand_ins[task])
        getattr(model, task.function).begin()

    def _end(self, task: Task) -> None:
        if self._session is not None:
            self._session.settle()
        if task in self._replaced:
            setattr(self.model, task.function, self._replaced.pop(task))


@functools.cache
def _default_publisher() -> SyncPublisher:
    """One for all the callbacks of a process, which closes it as it exits."""
    return notebook.connect()
