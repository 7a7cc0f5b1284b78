"""Tells the driver what became of each step.

A bad gradient is no fault yet: a loss scaler or the job's own code may deal with it. So the
weights are looked at after the update, and an update that must not stay is undone.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ..._adapt import Case, Driver, Failure, Readings
from .. import _compat
from .._compat import Handle, Tensor
from .._state import Snapshot, measure
from ..notes.layers import registry
from ..replay.flow import count_bad
from .sampler import Sampler
from .updates import Update, blame_update
from .watches import Watches

# Steps whose verdict waits for that of a bad gradient, which may be accumulating for an update.
_MOST_WAITING = 64


@dataclass(eq=False)
class Step:
    """One forward and backward pass. `trained` and `buffers` go by the number of the handle."""

    number: int
    sampler: Sampler | None
    readings: Readings = field(default_factory=Readings)
    before: Snapshot = field(default_factory=Snapshot)
    can_undo: bool = False  # whether `before` gets all that the step writes
    trained: dict[int, Handle] = field(default_factory=dict)
    # What else must stay finite: statistics, and sums of gradients.
    buffers: dict[int, Handle] = field(default_factory=dict)
    losses: set[int] = field(default_factory=set)  # the numbers of those that were counted
    has_bad_gradient: bool = False
    has_bad_buffer: bool = False
    explain: Callable[[], Case] | None = None
    uses_float16: Callable[[], bool] = bool

    # Of its update, if that was seen.
    is_updated: bool = False
    optimized: set[int] = field(default_factory=set)
    update: Update | None = None
    weights_are_finite: bool | None = None
    next_loss_scale: float | None = None  # only under a scaler that leaves updates out
    is_spoiled: bool = False
    outcome: Literal["kept", "undone"] | None = None

    @property
    def has_bad_loss(self) -> bool:
        return not math.isfinite(self.readings.loss or 0)

    @property
    def is_suspect(self) -> bool:
        return self.has_bad_loss or self.has_bad_gradient or self.has_bad_buffer

    def add_numbers(self, loss: float | None, scaled: float | None, squares: float | None) -> None:
        """Of one backward pass. `squares` is the sum over the gradients of the scaled loss."""
        readings, scale = self.readings, 1.0
        if loss is not None:
            readings.loss = (readings.loss or 0) + loss
        if loss and scaled and math.isfinite(loss):
            scale = readings.loss_scale = scaled / loss
        if squares is not None:
            self.has_bad_gradient |= not math.isfinite(squares)
            norm = math.sqrt(squares) / scale
            readings.gradient_norm = math.hypot(readings.gradient_norm or 0, norm)

    def measure_weights(self, rate: Sequence[Tensor] = (), scale: Sequence[Handle] = ()) -> None:
        weights = [*self.trained.values(), *self.buffers.values()]
        rate_now, scale_now, squares = measure([rate, scale], [weights])
        self.weights_are_finite = math.isfinite(squares)
        if rate and self.readings.learning_rate is None:
            self.readings.learning_rate = rate_now
        if scale:
            self.next_loss_scale = scale_now

    def spoiled(self) -> list[int]:
        """Some models keep -inf in a weight on purpose, so only more than before counts."""
        if self.weights_are_finite:
            return []
        found = []
        for number, handle in (self.trained | self.buffers).items():
            before = self.before.values.get(number)
            if count_bad(_compat.read(handle)) > (0 if before is None else count_bad(before)):
                found.append(number)
        return found

    def had_bad_weights(self) -> bool:
        before = (self.before.values.get(number) for number in self.trained)
        return any(np.isnan(_compat.view(each)).any() for each in before if each is not None)

    def is_unchanged(self) -> bool:
        return all(
            _compat.view(before).tobytes() == _compat.view(_compat.read(handle)).tobytes()
            for number, handle in self.trained.items()
            if (before := self.before.values.get(number)) is not None
        )

    def was_left_out_by_scaler(self) -> bool:
        if self.next_loss_scale is None:
            return False
        return self.has_bad_gradient or self.next_loss_scale < 0.75 * (
            self.readings.loss_scale or 0
        )


class Judge:
    """A step lasts until the next begins, so that what the job does in between counts to it."""

    def __init__(self, driver: Driver, optimizers: "weakref.WeakSet[Any]") -> None:
        self.driver, self.optimizers = driver, optimizers
        self.watches = Watches(driver)
        self.step: Step | None = None
        self._waiting: list[Step] = []
        self._last_sample: dict[int, Any] = {}
        driver.on_settle(self.settle)

    def begin(self) -> Step:
        """Goes on with the present step if that has taken no gradient for training."""
        last, driver = self.step, self.driver
        if last is not None and last.trained:
            self._queue(last)
            if not self._may_wait():
                self.settle()
            if last.number == driver.publisher.current_step:
                driver.advance()
        elif last is not None and last.number == driver.publisher.current_step:
            return last
        number = driver.begin_step()
        sampler = Sampler(self._last_sample) if driver.wants_sample else None
        self.step = Step(number, sampler, can_undo=driver.acts)
        self.watches.begin_step(number)
        return self.step

    def await_update(self, step: Step) -> None:
        """Its gradients are known. Holding the weights makes their update copy them."""
        known = (registry.weights.get(number) for number in step.trained)
        were_finite = all(weight and weight.was_finite for weight in known)
        if step.is_suspect or step.sampler or step.can_undo or not were_finite:
            step.before.add(list(step.trained.values()))

    def undecided(self) -> list[Step]:
        """Those that an update now would belong to, the oldest first."""
        step = self.step
        is_open = step and step.trained and not step.outcome and step not in self._waiting
        return [*self._waiting, step] if step and is_open else list(self._waiting)

    def settle(self) -> None:
        steps, self._waiting = self.undecided(), []
        is_ruined = False  # they share one update, which is the fault of the first
        for step in steps:
            self._conclude(step, is_ruined)
            is_ruined = is_ruined or (step.outcome == "kept" and step.is_spoiled)

    def _queue(self, step: Step) -> None:
        if step.outcome is None:
            if self._waiting:  # one step's tensors are enough to hold on to
                step.explain, step.before = self._waiting[0].explain, self._waiting[0].before
            self._waiting.append(step)

    def _may_wait(self) -> bool:
        if not (self._waiting and self.optimizers) or len(self._waiting) >= _MOST_WAITING:
            return False
        first = self._waiting[0]
        return first.is_suspect and not first.is_updated and first.is_unchanged()

    def _conclude(self, step: Step, is_ruined: bool) -> None:
        step.outcome = "kept"
        try:
            if step.weights_are_finite is None:
                step.measure_weights()
            if step.sampler is not None:
                step.sampler.send(self.driver, step.number, step.trained, step.before.values)
            for number in step.trained:
                if weight := registry.weights.get(number):
                    weight.was_finite = bool(step.weights_are_finite)
            self._give_verdict(step, is_ruined)
        finally:
            step.explain, step.before, step.sampler = None, Snapshot(), None
            step.readings, step.uses_float16, step.update = Readings(), bool, None

    def _give_verdict(self, step: Step, is_ruined: bool) -> None:
        driver, readings = self.driver, step.readings
        has_failed = step.has_bad_loss or (step.is_suspect and not step.weights_are_finite)
        if is_ruined or (has_failed and step.had_bad_weights()):
            self.fail(step, spoiled=list(step.trained), had_bad_weights=True)
        elif spoiled := step.spoiled():
            self.fail(step, spoiled=spoiled)
        elif step.has_bad_loss:
            by: Literal["job", "scaler"] = "scaler" if step.was_left_out_by_scaler() else "job"
            self.fail(step, dropped_by=by if step.is_unchanged() else None)
        elif step.was_left_out_by_scaler() or self._was_left_out_by_hand(step):
            if driver.scaler_skipped(step.number, readings.loss_scale, readings.loss):
                self.fail(step, dropped_by="scaler")
        elif step.has_bad_gradient and step.is_unchanged():
            self.fail(step, dropped_by="job")
        else:
            if step.has_bad_gradient:  # the job has repaired it
                readings.gradient_norm = None
            if driver.healthy(step.number, readings) and step.can_undo:
                self._undo(step)

    def _was_left_out_by_hand(self, step: Step) -> bool:
        """Whoever trains in float16 and tests the gradients has written a loss scaler."""
        return step.has_bad_gradient and step.uses_float16() and step.is_unchanged()

    def fail_before_update(self, step: Step) -> None:
        """For an update that could not be found afterwards."""
        step.outcome = "kept"
        self._waiting.clear()
        self.fail(step, spoiled=list(step.trained), had_bad_weights=step.had_bad_weights())
        step.explain, step.before, step.sampler = None, Snapshot(), None

    def fail(
        self,
        step: Step,
        *,
        spoiled: Sequence[int] = (),
        had_bad_weights: bool = False,
        dropped_by: Literal["job", "scaler"] | None = None,
    ) -> None:
        handles = [(step.trained | step.buffers)[number] for number in spoiled]

        step.is_spoiled = any(number in step.trained for number in spoiled)

        def lookup(name: str) -> object | None:
            return self._state(step.before).get(name)

        self.driver.failed(
            Failure(
                step.number,
                (step.readings.task, step.has_bad_loss, step.has_bad_gradient, *spoiled[:1]),
                step.explain
                or (lambda: blame_update(step.number, step.update, handles, len(step.trained))),
                step.readings,
                can_undo=step.can_undo,
                undo=lambda: self._undo(step),
                had_bad_weights=had_bad_weights,
                spoils_weights=step.is_spoiled,
                dropped_by=dropped_by,
                state=lambda: self._state(step.before),
                lookup=lookup,
            )
        )

    def _undo(self, step: Step) -> None:
        step.before.restore()
        step.outcome = "undone"
        for later in (*self._waiting, self.step):
            if later is not None:
                later.weights_are_finite = None

    def _state(self, before: Snapshot) -> dict[str, Tensor]:
        """The weights and the optimizers' variables, as they were before the step."""
        named = {each.name: each.variable() for each in list(registry.weights.values())}
        for optimizer in list(self.optimizers):
            for variable in optimizer.variables:
                name = variable.path
                while name in named:  # two optimizers may have one name
                    name += "_"
                named[name] = variable
        state = {}
        for name, variable in named.items():
            for plain in _compat.plain_variables(variable)[:1]:
                value = before.values.get(_compat.number_of(plain.handle))
                state[name] = _compat.read(plain.handle) if value is None else value
        return state
