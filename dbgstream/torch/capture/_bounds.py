"""Tells when an update cannot have made a weight NaN or infinite, so that none need be read.

Reading them is a second pass over the model, and makes the host wait for an accelerator. SGD and
Adam move a weight by a bounded amount, if their settings and the gradients are moderate.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import optim

from .. import _compat
from ._checks import are_ordinary

# With these, no number of updates between two reads comes near float32's limit of 3e38.
_LARGEST_NORM = 1e10
_LARGEST_RATE = 100
_SMALLEST_EPS = 1e-16
# The first updates show a bad state, as from a checkpoint. Later reads are for what we cannot see.
_FIRST_READS = 2
_READ_EVERY = 16


class Bounds:
    """Of a job's only optimizer."""

    def __init__(self) -> None:
        self.gradient_norm = math.inf  # of what the coming update uses, if that is known
        self._streak = 0  # of bounded updates
        self._state = 0  # the id of the optimizer's, which loading replaces

    def vouch_for(self, optimizer: optim.Optimizer, weights: Sequence[Any]) -> bool:
        """Asked once after each update."""
        norm, self.gradient_norm = self.gradient_norm, math.inf
        state, self._state = self._state, id(optimizer.state)
        is_bounded = norm < _LARGEST_NORM and state == self._state and _is_stock(optimizer)
        self._streak = self._streak + 1 if is_bounded and are_ordinary(weights) else 0
        return self._streak > _FIRST_READS and self._streak % _READ_EVERY != 0

    def weights_read(self, norm: float) -> None:
        if not norm < _LARGEST_NORM:
            self._streak = 0


def _is_stock(optimizer: optim.Optimizer) -> bool:
    kind = type(optimizer)
    if kind not in (optim.SGD, optim.Adam, optim.AdamW) or _compat.step_hooks(optimizer) > 2:
        return False  # two of the hooks are ours
    for group in optimizer.param_groups:
        rate, decay = group["lr"], group["weight_decay"]
        if kind is optim.SGD:
            eps, shares = 1.0, (group["momentum"], group["dampening"])
        else:
            eps, shares = group["eps"], group["betas"]
        # A setting that is a tensor could be read only by waiting for its device.
        if not all(isinstance(each, (int, float)) for each in (rate, decay, eps, *shares)):
            return False
        is_moderate = 0 <= rate <= _LARGEST_RATE and 0 <= decay <= 1 and rate * decay <= 1
        if not (is_moderate and eps >= _SMALLEST_EPS and 0 <= shares[0] < 1 and 0 <= shares[1] < 1):
            return False
    return True
