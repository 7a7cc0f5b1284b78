"""The part of vitals that measures nothing: when to sample, the symptoms, and the checkup."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace

from .._core import vitals as series
from .._core.notes import NoteKind
from .._core.symptom import Checkup, Symptom
from .._diagnose.symptoms import wording
from .._diagnose.symptoms.monitor import Monitor
from .._diagnose.symptoms.samples import Sample
from .._diagnose.symptoms.schedule import Schedule, is_milestone
from .guard import log
from .sharing import Share


class Historian:
    """`age` counts the steps trained so far. `unseen` has sentences for `check`."""

    def __init__(self, share: Share) -> None:
        self.monitor = Monitor(self._tell)
        self.schedule = Schedule()
        self.unseen: dict[str, None] = {}
        self.age = 0
        self._share, self._publisher = share, share.publisher
        self._samples = self._first_step = self._last_step = 0
        self._began = time.perf_counter()
        share.on_update(NoteKind.CHECKUP, lambda: self.send_checkup(is_final=False))

    def mute(self, kinds: Iterable[str]) -> None:
        self.monitor.muted = (*dict.fromkeys((*self.monitor.muted, *kinds)),)

    def lap(self) -> float:
        """The seconds since the last call."""
        now = time.perf_counter()
        seconds, self._began = now - self._began, now
        return seconds

    def send_step(self, step: int, values: Mapping[str, float], seconds: float) -> None:
        """Of a step that trained. `count_step` follows, once its sample has been taken."""
        self.monitor.see_update()
        self._publisher.adapter.send_vitals(step, {**values, series.STEP_SECONDS: seconds})
        if not self.age:
            self._first_step = step
        self._last_step = step

    def count_step(self, was_sampled: bool) -> None:
        self.age += 1
        if was_sampled or is_milestone(self.age - 1):
            self.send_checkup(is_final=False)

    def send_sample(self, sample: Sample, is_scaled: bool) -> None:
        self._samples += 1
        self._publisher.adapter.send_vitals(sample.step, _series_of(sample, is_scaled))
        self.monitor.see_sample(sample)

    def send_checkup(self, is_final: bool) -> None:
        if is_final:
            self._share.on_update(NoteKind.CHECKUP, None)
        unseen = list(self.unseen)
        if self.monitor.muted:
            unseen.append(wording.muted(self.monitor.muted))
        if is_final and self.monitor.weights.to_trace:
            unseen.append(wording.untraced(sorted(self.monitor.weights.to_trace)))
        counts = self.age, self._samples, len(self.monitor.told)
        self._share.send_checkup(
            Checkup(self._first_step, self._last_step, *counts, tuple(unseen), is_final)
        )

    def _tell(self, symptom: Symptom) -> None:
        log.warning("dbgstream: %s", replace(symptom, rank=self._publisher.rank))
        self._publisher.note(NoteKind.SYMPTOM, symptom.to_json(), step=symptom.step)


def _series_of(sample: Sample, is_scaled: bool) -> dict[str, float]:
    values = {}
    for layer in sample.layers:
        # The infinities of a mask are no part of a history.
        if layer.low != -math.inf or not math.isfinite(layer.high):
            peak = max(layer.high, -layer.low)
            values[series.layer_series(layer.name, series.ABSMAX)] = peak
            if math.isfinite(layer.rms) or not math.isfinite(peak):
                values[series.layer_series(layer.name, series.RMS)] = layer.rms
        if layer.activation is not None:
            values[series.layer_series(layer.name, series.DEAD)] = layer.dead
    for name, gap in sample.logits.items():
        values[series.layer_series(name, series.ATTENTION_LOGIT)] = gap
    for weight in sample.weights:
        if weight.gradient is not None and (math.isfinite(weight.gradient) or not is_scaled):
            name = series.layer_series(weight.layer, series.GRADIENT_NORM)
            values[name] = math.hypot(values.get(name, 0), weight.gradient)
        if weight.update_ratio is not None:  # of the layer's first parameter, which is its weight
            name = series.layer_series(weight.layer, series.UPDATE_RATIO)
            values.setdefault(name, weight.update_ratio)
    return values
