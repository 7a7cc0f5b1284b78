"""Applies all the rules to one process's numbers, and tells each symptom once."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from ..._core.symptom import Symptom
from . import wording
from .layers import LayerRules
from .samples import Sample
from .trends import Leap, Task
from .weights import WeightRules

_MOST_TASKS = 64
_MOST_OF_A_KIND = 10
_MOST_SKIPS_IN_A_ROW = 5
_CARRIED_CHECKS = 3
_EVAL_UPDATES = 8


class Batch(NamedTuple):
    """`rows` stand out, each in the tensor named. `save` stores the batch and returns its names."""

    rows: Mapping[int, str]
    save: Callable[[], Sequence[str]]


class _Spike(NamedTuple):
    """The latest pass in which a leap began."""

    step: int
    batch: Batch


class Monitor:
    """`tell` is called with each symptom whose kind is not in `muted`."""

    def __init__(self, tell: Callable[[Symptom], None], muted: Collection[str] = ()) -> None:
        self.muted = muted
        self.told: list[Symptom] = []
        self.layers, self.weights = LayerRules(), WeightRules()
        self._tell = tell
        self._tasks: dict[Hashable, Task] = {}
        self._spike: _Spike | None = None
        # Since the last update: what has leapt. And the updates skipped in a row for that.
        self._leap: tuple[str, Leap] | None = None
        self._proved: tuple[str, Leap] | None = None
        self._skips = 0
        self._carried: dict[str, tuple[int, int]] = {}  # by layer: the first step, and how often
        self._in_eval: dict[Hashable, tuple[int, int]] = {}  # likewise, by optimizer
        self._norm = self._sampled_norm = 0.0  # smoothed: now, and at the last sample

    @property
    def wants_sample(self) -> bool:
        """Whether a rule needs another look, or the gradients have changed much since the last."""
        has_moved = not self._sampled_norm / 10 <= self._norm <= self._sampled_norm * 4
        return has_moved or self.layers.has_suspect or self.weights.has_suspect

    def see_pass(
        self,
        step: int,
        kind: Hashable,
        loss: float | None,
        norm: float | None,
        batch: Callable[[], Batch],
    ) -> None:
        """One backward pass. Passes of another `kind` are another task's, with its own range."""
        task = self._tasks.get(kind)
        if task is None:
            if len(self._tasks) >= _MOST_TASKS:
                del self._tasks[next(iter(self._tasks))]
            task = self._tasks[kind] = Task()
        if norm is not None and math.isfinite(norm):
            self._norm += (norm - self._norm) / (5 if self._norm else 1)
        diverges = loss is not None and math.isfinite(loss) and task.diverges(step, loss)
        if diverges and not self._has_told("diverging"):
            self._report(wording.loss_diverging(step, task))
        for what, series, value in (
            ("loss", task.loss, loss),
            ("gradient norm", task.gradient, norm),
        ):
            if value is None or not math.isfinite(value):
                continue
            was_leaping = series.leap is not None
            proved = series.see(step, value)
            if series.leap is None and proved is None:
                continue
            if not was_leaping and not (self._spike and self._spike.step == step):
                self._spike = _Spike(step, batch())
            if series.leap is not None and series.is_leaping:
                self._leap = self._leap or (what, series.leap)
            if proved is not None and self._leap is None:
                self._report_spike(what, proved, is_skipped=False)
            elif proved is not None:  # its update may yet be skipped
                self._proved = self._proved or (what, proved)

    def _report_spike(self, what: str, leap: Leap, is_skipped: bool) -> None:
        earlier = [each.step for each in self.told if each.kind == "spike"]
        # What follows a spike within a few steps is its echo.
        if "spike" in self.muted or any(0 <= leap.step - each <= 5 for each in earlier):
            return
        if len(earlier) >= _MOST_OF_A_KIND or self._has_told("diverging", of_loss=True):
            return
        kept = self._spike.batch if self._spike and self._spike.step == leap.step else None
        rows, names = (kept.rows, kept.save()) if kept else ({}, ())
        self._spike = None
        self._report(wording.spike(what, leap, rows, names, is_skipped))

    def wants_skip(self) -> bool:
        """Asked before an update. A level that lasts is the job's new one, and must be learned."""
        return self._leap is not None and self._skips < _MOST_SKIPS_IN_A_ROW

    def skipped(self) -> None:
        if self._leap is not None:
            self._report_spike(*self._leap, is_skipped=True)

    def see_update(self) -> None:
        """Also where a step ends without one."""
        if self._proved is not None:
            self._report_spike(*self._proved, is_skipped=False)
        self._skips = self._skips + 1 if self._leap else 0
        self._leap = self._proved = None
        if self._spike and not any(t.loss.leap or t.gradient.leap for t in self._tasks.values()):
            self._spike = None

    def see_sample(self, sample: Sample) -> None:
        self._sampled_norm = self._norm
        has_learned = any(task.has_learned for task in self._tasks.values())
        for symptom in self.layers.see(sample, has_learned):
            if symptom.kind == "dead_units" or not self._has_told(symptom.kind):
                self._report(symptom)
        for symptom in self.weights.see(sample, self.layers.has_dead_units):
            self._report(symptom)

    def see_leftovers(self, step: int, norms: Mapping[str, float]) -> None:
        """By layer, the least that was left of one update's gradients before the next's passes."""
        due = []
        for layer, norm in norms.items():
            first, times = self._carried.pop(layer, (step, 0))
            if 0 < norm < math.inf or times >= _CARRIED_CHECKS:
                self._carried[layer] = first, times + 1
                if times + 1 == _CARRIED_CHECKS:
                    due.append(layer)
        if due:
            first, norm = self._carried[due[0]][0], math.hypot(*(norms[each] for each in due))
            self._report(wording.gradients_not_cleared(first, _CARRIED_CHECKS, due, norm))

    def see_mode(self, step: int, optimizer: Hashable, idle: Sequence[str]) -> None:
        """`idle` are the dropout and batch norm layers, if all that it trains is in eval mode."""
        first, updates = self._in_eval.pop(optimizer, (step, 0))
        if idle:
            self._in_eval[optimizer] = first, updates + 1
            if updates + 1 == _EVAL_UPDATES and not self._has_told("eval_mode"):
                self._report(wording.eval_mode(first, _EVAL_UPDATES, idle))

    def _has_told(self, kind: str, of_loss: bool = False) -> bool:
        return any(each.kind == kind and not (of_loss and each.names) for each in self.told)

    def _report(self, symptom: Symptom) -> None:
        alike = sum(each.kind == symptom.kind for each in self.told)
        if symptom.kind not in self.muted and alike < _MOST_OF_A_KIND:
            self.told.append(symptom)
            self._tell(symptom)
