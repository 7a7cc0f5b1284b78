"""Reduces the outputs of modules in a sampled step. No output is kept."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._diagnose.symptoms.samples import Activation, Layer
from .._sites import Site
from .._tree import numbers_of
from ..capture._values import dtype_name

# A module may serve in several places, or once for each token.
_MOST_CALLS = 3
_PLAIN = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_RECTIFIERS = (nn.ReLU, nn.ReLU6)
_SOFT_RECTIFIERS = (nn.GELU, nn.SiLU, nn.Mish)
_NEAR = 1e-3


class _Measured(NamedTuple):
    layer: Layer
    elements: int
    scalars: list[Tensor]


class Outputs:
    def __init__(self) -> None:
        # The modules that have run with gradients on, or under reentrant checkpointing.
        self.trained: set[Site] = set()
        self._calls: dict[tuple[Site, bool], int] = {}
        self._measured: list[_Measured] = []

    def see(self, site: Site, tensors: list[tuple[str, Tensor]], is_training: bool) -> None:
        tensor = next((each for _, each in tensors if each.is_floating_point()), None)
        numbers = None if tensor is None else numbers_of(tensor)
        if numbers is None or not numbers.numel() or numbers.itemsize == 1:
            return
        if is_training:
            self.trained.add(site)
        calls = self._calls[site, is_training] = self._calls.get((site, is_training), 0) + 1
        if calls > (_MOST_CALLS if is_training else 1):
            return
        module = site.module()
        wide = torch.float32 if numbers.itemsize == 2 else None
        scalars = [torch.linalg.vector_norm(numbers, dtype=wide), *torch.aminmax(numbers)]
        limit = torch.finfo(numbers.dtype).max
        layer = Layer(site.name, 0, 0, 0, dtype_name(numbers), limit, is_training)
        layer.is_plain = isinstance(module, _PLAIN)
        if numbers.dim() > 1 and (slope := _slope(module, numbers)) is not None:
            layer.activation, distance = slope
            # Channels come second in images, and features last in all else.
            axis = 1 if numbers.dim() > 3 else numbers.dim() - 1
            others = [each for each in range(numbers.dim()) if each != axis]
            active = distance.sign().sum(others, dtype=torch.float32)
            scalars += [active.sum(), active.sign().mean()]
        self._measured.append(_Measured(layer, numbers.numel(), scalars))

    def scalars(self) -> list[Tensor]:
        return [scalar for each in self._measured for scalar in each.scalars]

    def layers(self, numbers: Iterator[float]) -> list[Layer]:
        """Takes the values of `scalars`."""
        layers: dict[str, Layer] = {}
        for layer, elements, _ in self._measured:
            layer.rms = next(numbers) / math.sqrt(elements)
            layer.low, layer.high = next(numbers), next(numbers)
            if layer.activation is not None:
                layer.flat, layer.dead = 1 - next(numbers) / elements, 1 - next(numbers)
            earlier = layers.get(layer.name)
            if earlier is None or layer.is_training > earlier.is_training:
                layers[layer.name] = layer
            elif layer.is_training:
                layers[layer.name] = _joined(earlier, layer)
        ordered = list(layers.values())
        weighted = {site.name for site in self.trained if site.parameters}
        for layer in reversed(ordered):  # nothing is learned after these
            if layer.name in weighted and layer.is_plain:
                break
            layer.is_last = True
        return ordered


def _slope(module: nn.Module | None, output: Tensor) -> tuple[Activation, Tensor] | None:
    """For an activation, a tensor that is 0 where it is flat, and positive elsewhere."""
    if isinstance(module, _RECTIFIERS):
        return Activation.RECTIFIER, output
    if isinstance(module, _SOFT_RECTIFIERS):
        return Activation.RECTIFIER, (output + _NEAR / 2).abs_().sub_(_NEAR / 2).clamp_(min=0)
    if isinstance(module, nn.Tanh):
        return Activation.SATURATING, (1 - output.abs()).sub_(_NEAR).clamp_(min=0)
    if isinstance(module, nn.Sigmoid):
        return Activation.SATURATING, torch.minimum(output, 1 - output).sub_(_NEAR).clamp_(min=0)
    return None


def _joined(first: Layer, second: Layer) -> Layer:
    """Two calls of one module: as large as the larger, and as dead as the less dead."""
    return replace(
        first,
        rms=max(first.rms, second.rms),
        low=min(first.low, second.low),
        high=max(first.high, second.high),
        flat=min(first.flat, second.flat),
        dead=min(first.dead, second.dead),
    )
