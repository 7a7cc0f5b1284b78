"""Rules about parameters: `no_gradient`, `not_optimized` and `updates_vanish`."""

import math
from collections.abc import Callable, Iterable

from ..._core.symptom import Symptom
from . import wording
from .samples import Sample, Streak, Weight, extend

# Gradients take some steps to get through layers that start at zero. A test of 20 steps is enough.
_SAMPLES, _STEPS = 4, 16


class Rule:
    """Follows a condition on each parameter. One that was once seen well is cleared for good."""

    def __init__(self, word: Callable[[int, int, list[Weight]], Symptom]) -> None:
        self.streaks: dict[str, Streak] = {}
        self._settled: set[str] = set()
        self._word = word

    def is_open(self, name: str) -> bool:
        return name not in self._settled

    def clear(self, names: Iterable[str]) -> None:
        for name in names:
            self._settled.add(name)
            self.streaks.pop(name, None)

    def see(self, sample: Sample, suspects: list[Weight]) -> list[Symptom]:
        suspects = [each for each in suspects if self.is_open(each.name)]
        due = [
            each
            for each in suspects
            if extend(self.streaks, each.name, sample).lasts(sample, _SAMPLES, _STEPS)
        ]
        if not due:
            return []
        first = min(self.streaks[each.name].step for each in due)
        self.clear(each.name for each in due)
        return [self._word(first, sample.step, due)]


class WeightRules:
    def __init__(self) -> None:
        # The modules of which the adapter is asked whether their output reaches the loss.
        self.to_trace: set[str] = set()
        self.has_suspect = False
        self._no_gradient = Rule(wording.no_gradient)
        self._not_optimized = Rule(wording.not_optimized)
        self._updates_vanish = Rule(wording.updates_vanish)
        self._used: set[str] = set()
        self._rates: dict[str, float] = {}

    def see(self, sample: Sample, has_dead_units: bool) -> list[Symptom]:
        weights = sample.weights
        if not all(math.isfinite(each.gradient or 0) for each in weights):
            return []  # the trap's business, or a loss scaler's
        found = [
            *self._no_gradient.see(sample, self._without_gradient(weights, has_dead_units)),
            *self._not_optimized.see(sample, self._without_optimizer(weights)),
            *self._updates_vanish.see(sample, self._rounded_away(weights)),
        ]
        rules = (self._no_gradient, self._not_optimized, self._updates_vanish)
        self.has_suspect = any(rule.streaks for rule in rules)
        return found

    def _without_gradient(self, weights: list[Weight], has_dead_units: bool) -> list[Weight]:
        """By module, since one parameter may cancel out, as a bias does before a softmax."""
        learning = {each.layer for each in weights if each.gradient}
        rule = self._no_gradient
        rule.clear(
            each.name
            for each in weights
            if each.layer in learning or (each.gradient is None and each.has_moved)
        )
        starved = [each for each in weights if each.rate and each.has_run]
        rule.clear(each.name for each in starved if each.gradient is None and each.is_used is False)
        starved = [each for each in starved if rule.is_open(each.name)]
        self._used.update(each.layer for each in starved if each.is_used)
        self.to_trace = {each.layer for each in starved if each.gradient is None} - self._used
        # Dead units explain zeros, and are reported themselves.
        suspects = [each for each in starved if each.gradient is None or not has_dead_units]
        return [e for e in suspects if e.layer not in self.to_trace or e.name not in rule.streaks]

    def _without_optimizer(self, weights: list[Weight]) -> list[Weight]:
        rule = self._not_optimized
        rule.clear(e.name for e in weights if e.is_optimized is False and e.has_moved)
        for each in weights:
            if each.is_optimized is not False:
                rule.streaks.pop(each.name, None)
        return [e for e in weights if e.is_optimized is False and e.gradient and not e.is_set_aside]

    def _rounded_away(self, weights: list[Weight]) -> list[Weight]:
        """From the start only: at convergence, or at the end of a schedule, it is no fault."""
        judged = [each for each in weights if each.rate and each.stuck is not None]
        self._updates_vanish.clear(each.name for each in judged if (each.stuck or 0) < 0.9)
        largest = max((each.gradient or 0 for each in weights), default=0)
        suspects = []
        for each in judged:
            rate = each.rate or 0.0
            is_warming_up = rate > self._rates.get(each.name, rate)
            self._rates[each.name] = rate
            is_coarse = each.epsilon > 1e-4 or each.rms * each.epsilon > 1e-4
            is_noise = (each.gradient or 0) < 1e-4 * largest
            if is_warming_up:
                self._updates_vanish.streaks.pop(each.name, None)
            elif is_coarse and not is_noise:
                suspects.append(each)
        return suspects
