"""Reduces the outputs of layers in a sampled step. No output is kept."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import ml_dtypes
from keras import ops

from .._diagnose.symptoms.samples import Activation, Layer
from ._names import Site
from ._probe import Onlooker

_MOST_CALLS = 3  # a layer may serve in several places
_NEAR = 1e-3
_PLAIN = (keras.layers.Dense, keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)


class Outputs(Onlooker):
    """As an onlooker it serves a step that runs eagerly."""

    def __init__(self) -> None:
        self.seconds = 0.0  # that the measuring has taken
        self._measured: list[tuple[int, Site, str, Any]] = []

    @contextmanager
    def timed(self) -> Iterator[None]:
        before, began = self.seconds, time.perf_counter()
        yield
        self.seconds = before + time.perf_counter() - began

    def output(self, site: Site, iteration: int, output: Any) -> Any:
        with self.timed():
            if (reduced := reduce(site, iteration, output)) is not None:
                self.add(len(self._measured), site, *reduced)
        return output

    def add(self, position: int, site: Site, dtype: str, vector: Any) -> None:
        self._measured.append((position, site, dtype, vector))

    def layers(self) -> list[Layer]:
        """In the order in which they returned."""
        layers: dict[str, Layer] = {}
        weighted = set()
        for _, site, dtype, vector in sorted(self._measured, key=lambda each: each[0]):
            square, low, high, *shares = ops.convert_to_numpy(vector).tolist()
            limit = float(ml_dtypes.finfo(dtype).max)
            layer = Layer(site.name, math.sqrt(square), low, high, dtype, limit)
            activation = _activation_of(site.layer)
            layer.is_plain = isinstance(site.layer, _PLAIN) and activation == "linear"
            if shares:
                is_saturating = activation in ("tanh", "sigmoid")
                layer.activation = Activation.SATURATING if is_saturating else Activation.RECTIFIER
                layer.flat, layer.dead = 1 - shares[0], 1 - shares[1]
            layers[site.name] = _joined(layers.get(site.name, layer), layer)
            if site.layer._trainable_variables:
                weighted.add(site.name)
        for layer in reversed(layers.values()):  # nothing is learned after these
            layer.is_last = True
            if layer.name in weighted:
                break
        return list(layers.values())


def reduce(site: Site, iteration: int, output: Any) -> tuple[str, Any] | None:
    """The dtype of a layer's first output of real numbers, and a vector for `Outputs.add`."""
    # A recurrent cell runs once for each token, and its layer has the result.
    if iteration >= _MOST_CALLS or (hasattr(site.layer, "state_size") and not _is_rnn(site.layer)):
        return None
    tensor = next(filter(_is_measurable, keras.tree.flatten(output)), None)
    if tensor is None:
        return None
    values = ops.cast(ops.stop_gradient(tensor), "float32")
    numbers = [ops.mean(values * values), ops.min(values), ops.max(values)]
    rank = len(values.shape)
    if rank > 1 and (is_sloped := _is_sloped(_activation_of(site.layer), values)) is not None:
        order = getattr(site.layer, "data_format", None) or keras.config.image_data_format()
        units = 1 if order == "channels_first" and rank > 2 else rank - 1
        shares = ops.mean(ops.cast(is_sloped, "float32"), [a for a in range(rank) if a != units])
        numbers += [ops.mean(shares), ops.mean(ops.sign(shares))]
    return keras.backend.standardize_dtype(tensor.dtype), ops.stack(numbers)


def _is_rnn(layer: Any) -> bool:
    return isinstance(layer, keras.layers.RNN)


def _is_measurable(leaf: Any) -> bool:
    if not ops.is_tensor(leaf) or hasattr(leaf, "row_splits") or hasattr(leaf, "dense_shape"):
        return False
    dtype = keras.backend.standardize_dtype(leaf.dtype)
    return dtype in ("float16", "bfloat16", "float32", "float64") and 0 not in tuple(leaf.shape)


def _activation_of(layer: Any) -> str:
    """The name of the function that Keras's own layers end with."""
    if isinstance(layer, keras.layers.ReLU):
        return "" if layer.negative_slope else "relu"
    if isinstance(layer, (*_PLAIN, keras.layers.Activation, keras.layers.EinsumDense)):
        return getattr(layer.activation, "__name__", "")
    return ""


def _is_sloped(activation: str, output: Any) -> Any:
    """Where an activation is not flat. None if it has no flat part."""
    if activation in ("relu", "relu6"):
        return output > 0
    if activation in ("gelu", "silu", "mish"):
        return (output > 0) | (output < -_NEAR)
    if activation == "tanh":
        return ops.abs(output) < 1 - _NEAR
    if activation == "sigmoid":
        return (output > _NEAR) & (output < 1 - _NEAR)
    return None


def _joined(first: Layer, second: Layer) -> Layer:
    """Two calls of one layer: as large as the larger, and as dead as the less dead."""
    return replace(
        first,
        rms=max(first.rms, second.rms),
        low=min(first.low, second.low),
        high=max(first.high, second.high),
        flat=min(first.flat, second.flat),
        dead=min(first.dead, second.dead),
    )
