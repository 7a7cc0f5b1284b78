"""Measures the weights of a sampled step, on a fixed few elements of each."""

import math
import time

import keras
import ml_dtypes
import numpy as np

from .._adapt import Driver, log, never_raises
from .._adapt.batches import on_host
from .._core.dtypes import Array
from .._diagnose.symptoms import samples, wording
from ._backends.base import Ran, Runner
from ._names import Weight
from ._outputs import Outputs
from ._probe import Numbers

_ELEMENTS = 256
_STRIDE = 2_147_483_647  # a prime, so that it favours no row or column


class Sampler:
    def __init__(self, runner: Runner, driver: Driver) -> None:
        self._runner, self._driver = runner, driver
        self._outputs = Outputs()
        # The chosen elements by the weight's name: before this step, and after the last sample.
        self._before: dict[str, Array] = {}
        self._previous: dict[str, Array] = {}
        self._seconds = 0.0
        self._is_used: dict[str, bool | None] = {}  # of the layers that have got no gradient

    @never_raises
    def begin(self) -> Outputs:
        began = time.perf_counter()
        self._outputs, self._before = Outputs(), self._elements()
        self._seconds = time.perf_counter() - began
        return self._outputs

    @never_raises
    def finish(self, step: int, ran: Ran, numbers: Numbers) -> None:
        began = time.perf_counter()
        asked = sorted(self._driver.layers_to_trace - self._is_used.keys())
        if asked and math.isfinite(numbers.loss or 0):
            self._is_used |= dict.fromkeys(asked)
            self._is_used |= self._find_use(ran, asked)
        layers, now = self._outputs.layers(), self._elements()
        if not layers:
            self._driver.unseen(wording.COMPILED)
        called = {each.name for each in layers}
        weights = [
            self._measured(each, numbers, now[each.name], each.site.name in called)
            for each in self._runner.names.weights.values()
            if each.name in now and id(each.variable) in numbers.rates
        ]
        seconds = self._seconds + self._outputs.seconds + time.perf_counter() - began
        self._driver.sample(
            step, layers, weights, seconds=seconds, is_scaled=numbers.scale is not None
        )
        self._previous = now

    def _find_use(self, ran: Ran, layers: list[str]) -> dict[str, bool]:
        try:
            return self._runner.find_use(ran, layers)
        except Exception:  # the job's code may refuse the NaN; `check` says what was not found out
            log.debug("dbgstream could not follow %s to the loss", layers, exc_info=True)
            return {}

    def _elements(self) -> dict[str, Array]:
        found = {}
        for weight in self._runner.names.weights.values():
            if weight.variable.trainable and keras.backend.is_float_dtype(weight.variable.dtype):
                array = on_host(self._runner.value(weight.variable))
                if array is not None and array.size:
                    chosen = np.arange(_ELEMENTS, dtype=np.int64) * _STRIDE % array.size
                    found[weight.name] = array.take(chosen).astype(np.float64)
        return found

    @np.errstate(all="ignore")
    def _measured(self, weight: Weight, numbers: Numbers, now: Array, ran: bool) -> samples.Weight:
        key, site, dtype = id(weight.variable), weight.site, weight.variable.dtype
        gradient = numbers.gradients.get(key)
        # JAX gives zeros for a layer whose output nothing takes, and that is no fault.
        is_used = site.is_wired or self._is_used.get(site.name)
        if gradient == 0 and not is_used:
            gradient = None
        measured = samples.Weight(weight.name, site.name, gradient, dtype, has_run=ran)
        measured.epsilon, measured.rate = float(ml_dtypes.finfo(dtype).eps), numbers.rates[key]
        measured.is_used = is_used
        measured.rms = float(np.linalg.norm(now)) / math.sqrt(_ELEMENTS)
        before = self._before.get(weight.name)
        if before is not None and (size := np.linalg.norm(before)):
            measured.update_ratio = float(np.linalg.norm(now - before) / size)
        previous = self._previous.get(weight.name, before)
        if previous is not None:
            measured.has_moved = bool((now != previous).any())
            # Most rows of an embedding get no gradient.
            if gradient and not isinstance(site.layer, keras.layers.Embedding):
                measured.stuck = float((now == previous).mean())
        return measured
