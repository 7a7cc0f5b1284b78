"""Rules about the outputs of modules: `dead_units`, `near_overflow` and `diverging`."""

import math
from collections.abc import Iterator

from ..._core.symptom import Symptom
from . import wording
from .samples import Activation, Layer, Sample, Streak, extend
from .trends import Growth

_SMALLEST_DIVERGED = 1000.0  # outputs that start at zero grow by any factor


class LayerRules:
    def __init__(self) -> None:
        self.has_dead_units = False
        self.has_suspect = False
        self._flat: dict[str, Streak] = {}
        self._growth: dict[str, Growth] = {}
        self._logits: dict[str, Growth] = {}
        self._told: set[str] = set()

    def see(self, sample: Sample, has_learned: bool) -> Iterator[Symptom]:
        """`has_learned` tells that the loss has fallen far."""
        self.has_suspect = False
        layers = [each for each in sample.layers if math.isfinite(each.high)]
        yield from self._dead_units(sample, layers, has_learned)
        # The layers after the first only pass its values on.
        if first := next(filter(_is_near_overflow, layers), None):
            yield wording.near_overflow(sample.step, first, _peak(first))
        yield from self._diverging(sample, layers)

    def _dead_units(
        self, sample: Sample, layers: list[Layer], has_learned: bool
    ) -> Iterator[Symptom]:
        self.has_dead_units = False
        for layer in layers:
            if layer.activation is None or not layer.is_training:
                continue
            if layer.flat < 0.85:
                self._flat.pop(layer.name, None)
                continue
            streak = extend(self._flat, layer.name, sample)
            if not _is_dead(layer, has_learned and streak.age > 0):
                if layer.activation is Activation.RECTIFIER:
                    del self._flat[layer.name]
                continue
            self.has_dead_units = True
            if layer.name not in self._told:
                self.has_suspect = True
                if streak.lasts(sample, samples=4, steps=8):
                    self._told.add(layer.name)
                    yield wording.dead_units(streak.step, sample.step, layer)

    def _diverging(self, sample: Sample, layers: list[Layer]) -> Iterator[Symptom]:
        grown = []
        for layer in layers:
            if layer.is_training:
                growth = self._growth.setdefault(layer.name, Growth())
                if self._has_diverged(growth, sample.step, layer.rms):
                    grown.append(wording.layer_diverging(sample.step, layer, growth))
        for name, gap in sample.logits.items():
            growth = self._logits.setdefault(name, Growth())
            if self._has_diverged(growth, sample.step, gap):
                grown.append(wording.logits_diverging(sample.step, name, gap, growth))
        yield from grown[:1]

    def _has_diverged(self, growth: Growth, step: int, size: float) -> bool:
        if not math.isfinite(size):
            return False
        growth.see(step, size)
        if growth.has_passed(size, _SMALLEST_DIVERGED):
            return True
        if growth.rungs and size > max(100 * growth.base, _SMALLEST_DIVERGED):
            self.has_suspect = True
        return False


def _is_dead(layer: Layer, has_learned: bool) -> bool:
    if layer.activation is Activation.RECTIFIER:
        # Sparse codes are mostly zero too, but their units take turns.
        return layer.flat >= 0.995 and layer.dead >= 0.95
    if has_learned:
        return False
    # A confident classifier's output is saturated, at both ends.
    return layer.high - layer.low < 0.05 if layer.is_last else layer.flat >= 0.9


def _peak(layer: Layer) -> float:
    """A very negative value is a mask, unless a plain layer has computed it."""
    return max(layer.high, -layer.low) if layer.is_plain else layer.high


def _is_near_overflow(layer: Layer) -> bool:
    headroom = 3 if layer.limit < 1e6 else 1e6
    # The limit itself is what a clamp or a fill leaves.
    return layer.limit / headroom <= _peak(layer) < layer.limit
