"""Takes the place of a model's step function, and runs its steps one at a time under the driver.

While no policy acts, a step's verdict waits until the next is about to begin. So Keras loads a
batch and runs its callbacks while the device computes, as it does without us. Where the backend
can afford it, the verdict waits one step more, and the device never waits for a dispatch.
"""

import functools
import importlib
import sys
import threading
from collections import deque
from collections.abc import Iterable
from types import FrameType
from typing import Any

import keras

from .._adapt import Driver, never_raises, taken_over
from .._core.errors import Stopped
from .._diagnose import outcomes
from .._diagnose.record import Line
from .._diagnose.symptoms.schedule import LAST_FIXED_SAMPLE
from . import _hooks
from ._backends.base import Keep, Runner, Task
from ._judge import Judge, Step
from ._names import Names
from ._sampling import Sampler
from ._watches import Watches, declare_unavailable

FRAMEWORK = "keras"
_BACKENDS = ("jax", "tensorflow", "torch")


class Session:
    """What all the models on one publisher share."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.judge = driver, Judge(driver)
        self.pending: deque[Step] = deque()
        self.thread = 0  # that ran them
        driver.on_settle(self.settle)
        driver.publisher.adapter.on_close(lambda: _sessions.pop(driver, None))

    @never_raises
    def settle(self, ahead: int = 0) -> None:
        while len(self.pending) > ahead:
            step = self.pending.popleft()
            with taken_over():
                self.judge.judge(step, step.ran.read())


_sessions: dict[Driver, Session] = {}


def session_of(driver: Driver) -> Session:
    if driver not in _sessions:
        _sessions[driver] = Session(driver)
    return _sessions[driver]


def settle_all() -> None:
    for session in list(_sessions.values()):
        session.settle()


@functools.cache
def _settle_at_sync() -> None:
    """On JAX, whoever gets the state back from `fit` may donate it, as `predict` does."""

    def around(original: Any) -> Any:
        def state_sync(model: Any) -> Any:
            for session in list(_sessions.values()):
                if session.thread == threading.get_ident():  # some callbacks run in a pool
                    session.settle()
            return original(model)

        return state_sync

    if keras.backend.backend() == "jax":
        _hooks.patch(keras.Model, "state_sync", around)


class StandIn:
    """Is called in place of `original`. This one sees nothing of a step, and only counts it."""

    def __init__(self, session: Session, model: Any, task: Task, original: Any) -> None:
        self.session, self.original = session, original
        self._steps = model.steps_per_execution if task is Task.FIT else 0

    def begin(self) -> None:
        """A call of `fit`, `evaluate` or `predict`."""

    def __call__(self, *args: Any) -> Any:
        with taken_over():
            result = self.original(*args)
        self.session.driver.advance(self._steps)
        return result


class Follower(StandIn):
    def __init__(self, session: Session, runner: Runner) -> None:
        super().__init__(session, runner.model, runner.task, runner.original)
        self._runner, self._driver = runner, session.driver
        self._watches = Watches(runner, session.driver)
        self._sampler = Sampler(runner, session.driver)
        self._function = runner.function(self._execute)
        self._logs: Any = None  # of the latest step that was not skipped
        self._batches = self._age = 0
        self._line: Line | None = None

    def begin(self) -> None:
        self._batches = 0

    def __call__(self, *args: Any) -> Any:
        with taken_over():
            return self._function(*args)

    def _execute(self, batches: Iterable[Any]) -> Any:
        outputs = [self._step(batch) for batch in batches]
        if not outputs:
            raise StopIteration
        return self._runner.gathered(outputs)

    def _step(self, batch: Any) -> Any:
        driver, runner, trains = self._driver, self._runner, self._runner.task is Task.FIT
        session = self.session
        # A late verdict would move the first samples from their fixed steps.
        runs_ahead = runner.can_run_ahead and self._batches > 1 and self._age > LAST_FIXED_SAMPLE
        session.settle(ahead=int(runs_ahead))
        number = driver.begin_step(trains)
        if self._batches < 2 or driver.wants_sample:  # the first step may build the model
            never_raises(runner.refresh)()
            self._line = _calling_line()
        edited = self._watches.offer(batch)
        keep = Keep.TO_REPLAY if driver.policy else Keep.NOTHING
        keep = Keep.TO_UNDO if trains and driver.acts else keep
        is_tapped = self._watches.is_tapped
        waits = keep is Keep.TO_UNDO or is_tapped or driver.wants_sample
        if waits or any(each.runner is not runner for each in list(session.pending)):
            session.settle()
        sample = self._sampler.begin() if driver.wants_sample else None
        ran = runner.run(batch if edited is None else edited, keep, is_tapped, sample)
        step = Step(runner, ran, keep, number, self._batches, self._line)
        self._batches += 1
        outputs = ran.outputs
        if waits:
            try:
                if self._judge_now(step, is_sampled=sample is not None):
                    outputs = self._logs_without(outputs)
            except Stopped:
                runner.hand_back()
                raise
        else:
            for earlier in list(session.pending):
                runner.pass_on(earlier.ran, ran)
            session.pending.append(step)
            session.thread = threading.get_ident()
        if trains:
            self._age += 1
            self._logs = outputs
            driver.advance()
        return outputs

    @never_raises
    def _judge_now(self, step: Step, is_sampled: bool) -> bool:
        numbers = step.ran.read()
        self._watches.after_step()
        if is_sampled:
            self._sampler.finish(step.number, step.ran, numbers)
        return self.session.judge.judge(step, numbers)

    def _logs_without(self, logs: Any) -> Any:
        """Callbacks such as TerminateOnNaN must not see a skipped step. An empty mean is 0."""
        if self._logs is not None:
            return self._logs
        return keras.tree.map_structure(keras.ops.zeros_like, logs)


def follow(session: Session, model: Any, task: Task) -> StandIn:
    """A stand-in for the function that the model has now. It is not yet in its place."""
    original = getattr(model, task.function)
    original = original.original if isinstance(original, StandIn) else original
    name, names, driver = keras.backend.backend(), Names(model), session.driver
    if name not in _BACKENDS:
        obstacle = f"it runs on the {name} backend"
    elif not getattr(original, "__module__", "").startswith("keras."):
        obstacle = f"it has a {task.function} of its own"
    else:
        backend = importlib.import_module(f"{__package__}._backends.{name}")
        if not (obstacle := backend.obstacle(model)):
            _hooks.install()
            _settle_at_sync()
            return Follower(session, backend.BackendRunner(names, task, original, driver.publisher))
    text = outcomes.unfollowed_text(model.name, obstacle)
    driver.missed(text)
    driver.unseen(text)
    driver.notice(text)
    if task is Task.FIT:
        driver.refuse(f"the steps of {model.name} are not seen")
    names.scan()
    declare_unavailable(driver, names.declarations(), f"{obstacle}: tap its tensors by hand")
    return StandIn(session, model, task, original)


def _calling_line() -> Line | None:
    """Where the job has called `fit`, or its like."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("keras", "dbgstream"):
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None
