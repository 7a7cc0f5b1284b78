"""Counts steps as the job itself does.

A step is one round of all its optimizers' parameter groups. A framework's own count, which knows
of resumed checkpoints, takes precedence.
"""

import os
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FrameType

from torch.optim import Optimizer

from . import _compat
from ._sites import ParameterRef

# A trainer's file and function on the stack, and how to ask it for its step.
_TRAINERS: list[tuple[str, str, Callable[..., int]]] = [
    ("transformers/trainer.py", "train", lambda trainer: int(trainer.state.global_step)),
    ("trainer/trainer.py", "_run_stage", lambda trainer: int(trainer.global_step)),
]

# The groups of each optimizer, by their positions.
Groups = weakref.WeakKeyDictionary[Optimizer, set[int]]


class Clock:
    """A step ends when every group that took part in the last one has been updated again."""

    def __init__(self) -> None:
        # In the order in which they came.
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self.guesses = False  # the job cannot call `step()`, and may use no optimizer
        self.has_trained = False
        self.adopts = False  # it was given no optimizer, and the job may never call `step()`
        self._strangers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._strangers_step: int | None = None
        self._expected: Groups = weakref.WeakKeyDictionary()
        self._updated: Groups = weakref.WeakKeyDictionary()
        self._has_ticked = False
        self._has_new_gradients = True
        self._versions: list[int] | None = None  # of the weights, after the last backward pass
        self._trainer: Callable[[], int | None] = lambda: None

    def add(self, optimizer: Optimizer) -> None:
        if optimizer in self.optimizers:
            return
        self.optimizers[optimizer] = None
        if self._has_ticked:  # it may take the place of the others, as in a sweep
            self._expected, self._has_ticked = weakref.WeakKeyDictionary(), False
        groups = enumerate(optimizer.param_groups)
        trained = {at for at, group in groups if any(p.requires_grad for p in group["params"])}
        self._expected[optimizer] = trained

    def remove(self, optimizer: Optimizer) -> None:
        self.optimizers.pop(optimizer, None)
        self._expected.pop(optimizer, None)

    def stranger_stepped(self, optimizer: Optimizer, step: int, own: Iterable[object]) -> None:
        weights = set(map(id, own))
        if any(id(p) in weights for group in optimizer.param_groups for p in group["params"]):
            self._strangers.add(optimizer)
            self._strangers_step = step

    def adopt_strangers(self, step: int) -> bool:
        """Whether their update has ended a step that nobody counted.

        Asked as the next training pass begins, since only then is it known that the job does not
        count by itself.
        """
        if self._strangers_step is None:
            return False
        is_uncounted, self._strangers_step = step == self._strangers_step, None
        self.adopts = is_uncounted or bool(self.optimizers)
        for optimizer in self._strangers if self.adopts else ():
            self.add(optimizer)
        self._strangers.clear()
        if is_uncounted:
            self.end_step()
        return is_uncounted

    def is_overdue(self, optimizer: Optimizer) -> bool:
        """Whether a group is about to be updated again, which shows that others are not coming."""
        if optimizer in self.optimizers:  # its closure may run the model on changed weights
            self._has_ticked, self._versions = True, None
        if not self._updated:
            return False
        again = self._updated.get(optimizer, set()) & _with_gradients(optimizer)
        if not again or not self._has_new_gradients:
            return False
        self._expected, self._updated = self._updated, weakref.WeakKeyDictionary()
        return True

    def completes_step(self, optimizer: Optimizer) -> bool:
        """Called after an update. More updates from the same gradients belong to the same step."""
        if optimizer not in self.optimizers:
            return False
        self._has_ticked, self._versions = True, None
        if self.has_trained and not self._has_new_gradients and not self._updated:
            return False
        if len(self.optimizers) == 1 and len(optimizer.param_groups) == 1:
            self.end_step()
            return True
        self._updated.setdefault(optimizer, set()).update(_with_gradients(optimizer))
        for each, groups in self._expected.items():
            present = {at for at in groups if at < len(each.param_groups)}
            if each not in self._updated or not present <= self._updated[each]:
                return False
        self.end_step()
        return True

    def end_step(self) -> None:
        self._has_ticked, self._versions, self._has_new_gradients = True, None, False
        if self._updated:
            self._updated.clear()

    def gradients_computed(self, parameters: list[ParameterRef]) -> None:
        self.has_trained = self._has_new_gradients = True
        if self.guesses and not self._has_ticked:
            self._versions = _versions_of(parameters)

    def model_called(self) -> None:
        """An optimizer may get its gradients in ways that we do not see."""
        self._has_new_gradients = True

    def was_updated_by_hand(self, parameters: list[ParameterRef]) -> bool:
        """Asked as a forward pass begins."""
        before, self._versions = self._versions, None
        if before is None:
            return False
        # A write through `.data` leaves no trace, but with no optimizer there is no other way.
        now = _versions_of(parameters)
        return not self.optimizers or (len(now) == len(before) and now != before)

    def trainer_step(self) -> int | None:
        return self._trainer()

    def look_for_trainer(self) -> None:
        """Hugging Face's or Lightning's, among the callers."""
        frame: FrameType | None = sys._getframe(1)
        self._trainer = lambda: None
        while frame is not None:
            code = frame.f_code
            for file, function, step_of in _TRAINERS:
                if code.co_name == function and code.co_filename.endswith(os.sep + file):
                    trainer = weakref.ref(frame.f_locals["self"])
                    self._trainer = lambda: step_of(t) if (t := trainer()) else None  # noqa: B023
                    return
            frame = frame.f_back


def _with_gradients(optimizer: Optimizer) -> set[int]:
    """All its groups if none has gradients, as after a skipped update."""
    groups = optimizer.param_groups
    if len(groups) == 1:
        return {0}
    found = {at for at, g in enumerate(groups) if any(p.grad is not None for p in g["params"])}
    return found or set(range(len(groups)))


def _versions_of(parameters: list[ParameterRef]) -> list[int]:
    weights = (each.get() for each in parameters)
    return [_compat.version_of(weight) for weight in weights if weight is not None]
