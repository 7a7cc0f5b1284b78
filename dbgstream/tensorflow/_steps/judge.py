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
from .._notes.layers import registry
from .._replay.flow import count_bad
from .._state import Snapshot, measure
from .rounds import Rounds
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
    losses: dict[int, float] = field(default_factory=dict)  # by the position of their series
    counted: set[int] = field(default_factory=set)  # the numbers of the eager ones among them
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
    has_waited: bool = False  # it changed no weight before the next pass began
    is_spoiled: bool = False
    outcome: Literal["kept", "undone"] | None = None

    @property
    def has_bad_loss(self) -> bool:
        return not all(map(math.isfinite, self.losses.values()))

    @property
    def is_suspect(self) -> bool:
        return self.has_bad_loss or self.has_bad_gradient or self.has_bad_buffer

    def add_loss(self, position: int, loss: float) -> None:
        """Those of one model are summed, as the gradients of its replicas are."""
        self.losses[position] = self.losses.get(position, 0) + loss
        readings = self.readings
        (readings.position, readings.loss), *others = self.losses.items()
        readings.other_losses = dict(others)

    def add_numbers(self, loss: float | None, scaled: float | None, squares: float | None) -> None:
        """Of one backward pass. `squares` is the sum over the gradients of the scaled loss."""
        readings, scale = self.readings, 1.0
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

    def was_left_out(self) -> bool:
        """The weights are finite, so a later update cannot have used a gradient that is not."""
        may_be_bad = self.has_bad_gradient or self.readings.gradient_norm is None
        return (self.has_waited and may_be_bad) or self.is_unchanged()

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
        self._rounds = Rounds(optimizers)
        self._sampler: Sampler | None = None  # the first of this step
        self._spoiled: int | None = None  # a weight that the latest update has left bad
        driver.on_settle(self.settle)

    def begin(self, owner: int | None = None) -> Step:
        """Goes on with the present step if that has taken no gradient for training."""
        last, driver, adds_to_step = self.step, self.driver, False
        if last is not None and last.trained:
            self._queue(last)
            if not self._may_wait():
                self.settle()
            is_current = last.number == driver.publisher.current_step
            adds_to_step = self._rounds.is_open(owner) and is_current
            if is_current and not adds_to_step:
                driver.advance()
        elif last is not None and last.number == driver.publisher.current_step:
            return last
        if adds_to_step:
            number, sampler = driver.publisher.current_step, self._sampler and self._sampler.next()
        else:
            number, sampler = self._open_step(), self._sampler
        self.step = Step(number, sampler, Readings(adds_to_step=adds_to_step), can_undo=driver.acts)
        return self.step

    def _open_step(self) -> int:
        self._rounds.close()
        number = self.driver.begin_step()
        self._sampler = Sampler(self._last_sample) if self.driver.wants_sample else None
        self.watches.begin_step(number)
        return number

    def position_of(self, step: Step, owner: int) -> int:
        """Before the step has its weights. Only now does an eager tape show what it trains."""
        if step.readings.adds_to_step and not step.trained and not self._rounds.is_open(owner):
            self.driver.advance()
            step.number, step.readings.adds_to_step = self._open_step(), False
            step.sampler = self._sampler
        return self._rounds.add(owner)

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
        may_wait = first.is_suspect and not first.is_updated and first.is_unchanged()
        self._waiting[-1].has_waited = may_wait
        return may_wait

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
        earlier, self._spoiled = self._spoiled, None
        if is_ruined or (has_failed and (_is_still_bad(earlier, step) or step.had_bad_weights())):
            self._spoiled = earlier
            self.fail(step, spoiled=list(step.trained), had_bad_weights=True)
        elif spoiled := step.spoiled():
            self._spoiled = spoiled[0] if spoiled[0] in step.trained else None
            self.fail(step, spoiled=spoiled)
        elif step.has_bad_loss:
            by: Literal["job", "scaler"] = "scaler" if step.was_left_out_by_scaler() else "job"
            self.fail(step, dropped_by=by if step.was_left_out() else None)
        elif step.was_left_out_by_scaler() or self._was_left_out_by_hand(step):
            if driver.scaler_skipped(step.number, readings.loss_scale, readings.loss, readings):
                self.fail(step, dropped_by="scaler")
        elif step.has_bad_gradient and step.was_left_out():
            self.fail(step, dropped_by="job")
        else:
            if step.has_bad_gradient:  # the job has repaired it
                readings.gradient_norm = None
            if driver.healthy(step.number, readings) and step.can_undo:
                self._undo(step)

    def _was_left_out_by_hand(self, step: Step) -> bool:
        """Whoever trains in float16 and tests the gradients has written a loss scaler."""
        return step.has_bad_gradient and step.uses_float16() and step.was_left_out()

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


def _is_still_bad(number: int | None, step: Step) -> bool:
    """A weight of another model, such as the critic that a generator's loss goes through."""
    weight = None if number is None or number in step.trained else registry.weights.get(number)
    variable = weight.variable() if weight else None
    return variable is not None and count_bad(_compat.read(variable.handle)) > 0
