"""Measures the trainable parameters in a sampled step.

Gradient norms are exact. Updates are measured on a fixed few elements of each parameter, since a
copy of the weights could be more than the device has room for.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._diagnose.symptoms.samples import Weight
from .. import _compat
from .._tree import numbers_of
from ..capture._values import dtype_name

_ELEMENTS = 256
_STRIDE = 2_147_483_647  # a prime, so that it favours no row or column


def is_measurable(parameter: Any) -> bool:
    if type(parameter) is not nn.Parameter or not parameter.is_floating_point():
        return False
    is_dense = parameter.layout is torch.strided and not parameter.is_meta
    return is_dense and parameter.itemsize > 1 and parameter.numel() > 0


def norms_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """One for each, in at least single precision."""
    dense = [each if each.layout is torch.strided else numbers_of(each) for each in tensors]
    halves = [each for each in dense if each is not None and each.itemsize == 2]
    others = [each for each in dense if each is not None and each.itemsize != 2]
    with torch.no_grad():
        narrow = iter(_compat.foreach_norm(halves, 2, dtype=torch.float32) if halves else ())
        wide = iter(_compat.foreach_norm(others) if others else ())
    return [
        torch.zeros(()) if each is None else next(narrow if each.itemsize == 2 else wide)
        for each in dense
    ]


def rate_of(group: dict[str, Any]) -> float | None:
    """None if it has none, or one on a device, which would cost a read."""
    rate = group.get("lr")
    if isinstance(rate, Tensor):
        return float(rate) if rate.is_cpu and rate.numel() == 1 else None
    return None if rate is None else float(rate)


class Elements:
    """The chosen elements of each parameter, and their values at the last sample."""

    def __init__(self) -> None:
        self.previous: dict[str, Tensor] = {}
        self._indices: dict[tuple[int, torch.device], Tensor] = {}

    def of(self, tensor: Tensor) -> Tensor:
        key = tensor.numel(), tensor.device
        if key not in self._indices:
            self._indices[key] = torch.arange(_ELEMENTS, device=key[1]) * _STRIDE % key[0]
        return tensor.take(self._indices[key])


@dataclass(slots=True)
class Tracked:
    weight: Weight
    parameter: nn.Parameter
    site: object = None
    norm: Tensor | None = None
    # The chosen elements, just before the update.
    before: Tensor | None = None
    gradient: Tensor | None = None


class Weights:
    def __init__(self, tracked: Iterable[Tracked], elements: Elements) -> None:
        self.tracked = {id(each.parameter): each for each in tracked}
        self._elements = elements
        self._order: list[tuple[Weight, bool, bool]] = []

    def after_backward(self) -> None:
        """After an update, what other passes leave in a gradient does not count."""
        open_ = [each for each in self.tracked.values() if each.before is None]
        found = [(each, g) for each in open_ if (g := each.parameter.grad) is not None]
        for (each, _), norm in zip(found, norms_of([g for _, g in found]), strict=True):
            each.norm = norm

    @torch.no_grad()
    def before_update(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            rate = rate_of(group)
            for parameter in group["params"]:
                each = self.tracked.get(id(parameter))
                if each is not None and each.before is None:
                    each.weight.rate, each.before = rate, self._elements.of(parameter)
                    gradient = parameter.grad
                    if gradient is not None and gradient.layout is torch.strided:
                        each.gradient = self._elements.of(gradient)

    @torch.no_grad()
    def scalars(self) -> list[Tensor]:
        """At the end of the step. Lets go of the parameters."""
        groups: dict[tuple[torch.device, torch.dtype], list[Tracked]] = {}
        for each in self.tracked.values():
            groups.setdefault((each.parameter.device, each.parameter.dtype), []).append(each)
        previous, self._elements.previous, self.tracked = self._elements.previous, {}, {}
        scalars: list[Tensor] = []
        for (device, dtype), group in groups.items():
            now = [self._elements.of(each.parameter) for each in group]
            befores, earlier, gradients, zeros = [], [], [], torch.zeros_like(now[0])
            for each, after in zip(group, now, strict=True):
                before = after if each.before is None else each.before
                last = previous.get(each.weight.name, before)
                befores.append(before)
                earlier.append(last if (last.device, last.dtype) == (device, dtype) else before)
                gradients.append(zeros if each.gradient is None else each.gradient)
                self._elements.previous[each.weight.name] = after
                each.weight.dtype, each.weight.epsilon = dtype_name(after), torch.finfo(dtype).eps
                self._order.append((each.weight, each.norm is not None, each.before is not None))
            table = _changes(*map(torch.stack, (now, befores, earlier, gradients)))
            for each, row in zip(group, table.unbind(), strict=True):
                scalars += row.unbind()
                scalars += [] if each.norm is None else [each.norm]
        return scalars

    def weights(self, numbers: Iterator[float], scale: float) -> list[Weight]:
        """Takes the values of `scalars`, and the factor that is in the gradients."""
        for weight, has_gradient, was_updated in self._order:
            size, update, moved, active, stuck = (next(numbers) for _ in range(5))
            weight.rms, weight.has_moved = size / math.sqrt(_ELEMENTS), moved > 0
            if was_updated and size:
                weight.update_ratio = update / size
            if active:
                weight.stuck = stuck / active
            if has_gradient:
                weight.gradient = next(numbers) / scale
        return [weight for weight, _, _ in self._order]


def _changes(now: Tensor, before: Tensor, earlier: Tensor, gradients: Tensor) -> Tensor:
    """A row for each parameter, in the order in which `Weights.weights` reads them."""
    wide = torch.promote_types(now.dtype, torch.float32)
    same, active = now == earlier, gradients != 0
    norms = [before.to(wide).norm(dim=1), (now.to(wide) - before.to(wide)).norm(dim=1)]
    counts = [each.sum(1, dtype=wide) for each in (~same, active, same & active)]
    return torch.stack([*norms, *counts], dim=1)
