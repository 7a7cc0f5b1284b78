"""Measures the layers and the weights of a step that vitals sample."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from ..._adapt import Driver, never_raises
from ..._core.dtypes import Array
from ..._diagnose.record import LOSS
from ..._diagnose.symptoms.samples import Activation, Layer, Weight
from .. import _compat
from .._compat import Handle, Tensor
from .._notes.layers import Site, registry

_NEAR = 0.01  # to the limit of an activation that saturates
_PLAIN = "Dense", "EinsumDense", "Conv1D", "Conv2D", "Conv3D", "Embedding"
_FOLLOWED = 256  # elements of each weight, from sample to sample


class Sampler:
    """`earlier` is shared by a job's samplers, for what they compare with the previous sample."""

    def __init__(self, earlier: dict[int, Any]) -> None:
        self.seconds = 0.0
        self.rate: float | None = None
        self.scale = 1.0
        self.used: set[Site] | None = None  # the layers whose output reaches the loss
        self.optimized: set[int] | None = None
        self._earlier = earlier
        self._layers: dict[str, Layer] = {}
        self._seen: set[str] = set()
        self._ran: set[Site] = set()
        self._norms: dict[int, float] = {}
        self._moving: dict[int, Array] = {}

    def next(self) -> "Sampler":
        """For another model's pass in the same step, which leaves out the layers seen here."""
        sampler = Sampler(self._earlier)
        sampler._seen = self._seen
        return sampler

    @never_raises
    def see_layer(self, site: Site, suffix: str, tensor: Tensor) -> None:
        """Of a layer's calls in one step, the first."""
        self._ran.add(site)
        name = site.name + suffix
        if name in self._seen or not tensor.dtype.is_floating or not tensor.shape.num_elements():
            return
        self._seen.add(name)
        began, array = time.perf_counter(), _widened(tensor)
        layer = self._layers[name] = Layer(
            name,
            _norm(array) / math.sqrt(array.size),
            float(array.min()),
            float(array.max()),
            tensor.dtype.name,
            float(ml_dtypes.finfo(tensor.dtype.as_numpy_dtype).max),
            is_plain=site.kind in _PLAIN,
        )
        if array.ndim > 1 and (found := _sloped(site.layer(), array)):
            layer.activation, sloped = found
            layer.flat = 1 - float(sloped.mean())
            layer.dead = 1 - float(sloped.reshape(-1, array.shape[-1]).any(0).mean())
        if not site.is_model:
            for other in self._layers.values():
                other.is_last = other is layer
        else:
            layer.is_last = True
        self.seconds += time.perf_counter() - began

    @never_raises
    def see_gradient(self, number: int, tensor: Tensor, is_dense: bool = True) -> None:
        array = _widened(tensor)
        self._norms[number] = math.hypot(self._norms.get(number, 0), _norm(array))
        if is_dense:
            self._moving[number] = _followed(array) != 0

    @never_raises
    def send(
        self, driver: Driver, step: int, trained: Mapping[int, Handle], before: Mapping[int, Tensor]
    ) -> None:
        began = time.perf_counter()
        weights = list(self._weights(trained, before))
        for number in self._earlier.keys() - registry.weights.keys():
            del self._earlier[number]
        seconds = self.seconds + time.perf_counter() - began
        layers = list(self._layers.values())
        driver.sample(step, layers, weights, seconds=seconds, is_scaled=self.scale != 1)

    def _weights(
        self, trained: Mapping[int, Handle], before: Mapping[int, Tensor]
    ) -> Iterable[Weight]:
        for number, handle in trained.items():
            known, tensor = registry.weights.get(number), _compat.read(handle)
            if known is None or not tensor.dtype.is_floating or not tensor.shape.num_elements():
                continue
            site, array, norm = known.site, _widened(tensor), self._norms.get(number)
            size, followed = _norm(array), _followed(array).copy()
            weight = Weight(
                known.name,
                site.name if site and not site.is_model else known.name or LOSS,
                None if norm is None else norm / self.scale,
                tensor.dtype.name,
                float(ml_dtypes.finfo(tensor.dtype.as_numpy_dtype).eps),
                size / math.sqrt(array.size),
                has_run=site in self._ran and "/" not in known.leaf,
                is_used=None if self.used is None else site in self.used,
                is_optimized=None if self.optimized is None else number in self.optimized,
                rate=self.rate,
            )
            if number in before and size and math.isfinite(size):
                with np.errstate(all="ignore"):
                    weight.update_ratio = _norm(array - _widened(before[number])) / size
            if (earlier := self._earlier.get(number)) is not None:
                weight.has_moved = bool((earlier != followed).any())
                moving = self._moving.get(number)
                if moving is not None and moving.any():
                    weight.stuck = float((earlier == followed)[moving].mean())
            self._earlier[number] = followed
            yield weight


def _widened(tensor: Tensor) -> Array:
    array = np.asarray(_compat.view(tensor))
    return array.astype(np.float32) if array.itemsize < 4 else array


def _norm(array: Array) -> float:
    flat = array.reshape(-1)
    with np.errstate(all="ignore"):
        return math.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64))


def _followed(array: Array) -> Array:
    return array.reshape(-1)[:: max(array.size // _FOLLOWED, 1)]


def _sloped(layer: Any, output: Array) -> tuple[Activation, Array] | None:
    """For an activation, where it is not flat."""
    name = getattr(getattr(layer, "activation", None), "__name__", "")
    if name in ("relu", "relu6") or type(layer).__name__ == "ReLU":
        return Activation.RECTIFIER, output != 0
    if name == "tanh":
        return Activation.SATURATING, np.abs(output) < 1 - _NEAR
    if name == "sigmoid":
        return Activation.SATURATING, np.minimum(output, 1 - output) > _NEAR
    return None
