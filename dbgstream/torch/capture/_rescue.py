"""Leaves an update out, or saves the state from before it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._adapt.decider import save_file
from .. import _compat
from .._sites import Model
from ._ranks import rank


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Any]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def gradients_of(parameters: Iterable[Any]) -> list[Tensor]:
    return [gradient for p in parameters if (gradient := p.grad) is not None]


def cannot_skip(optimizer: Optimizer) -> str:
    """Why an update of this optimizer cannot be left out, or "" if it can."""
    if isinstance(optimizer, torch.optim.LBFGS):
        return "LBFGS changes the weights before it has seen all of a step's gradients"
    return ""


class SkippedUpdate:
    """An optimizer does nothing to a parameter without a gradient. With zeros, it would."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._groups = [(group, dict(group)) for each in optimizers for group in each.param_groups]
        self._gradients = [(p, p.grad) for p in parameters_of(optimizers) if p.grad is not None]
        for parameter, _ in self._gradients:
            parameter.grad = None

    def end(self) -> None:
        """Some optimizers count their steps in the group. The job may still use its gradients."""
        for parameter, gradient in self._gradients:
            parameter.grad = (
                gradient.detach().zero_() if gradient.requires_grad else gradient.zero_()
            )
        for group, settings in self._groups:
            group.clear()
            group.update(settings)


def save_state(
    models: Sequence[Model], optimizers: Sequence[Optimizer], step: int, directory: str | None
) -> str:
    """Returns the path of a new file that `torch.load(weights_only=True)` reads."""
    weights = {model.prefix: _weights_of(model) for model in models if model.root() is not None}
    states = [_plain(Optimizer.state_dict(optimizer)) for optimizer in optimizers]
    content = {"step": step, "models": weights, "optimizers": states}
    content |= {"model": next(iter(weights.values()), {}), "optimizer": next(iter(states), {})}
    shard = f"-rank{rank()}" if any(model.is_sharded for model in models) or rank() else ""
    prefix = f"stopped-step{step}{shard}-"
    return save_file(directory, prefix, ".pt", lambda file: torch.save(content, file))


def _weights_of(model: Model) -> Any:
    root = model.root()
    assert root is not None
    if not model.is_sharded:
        return _plain(root.state_dict())
    # Its `state_dict` could start a collective. Each rank saves its own shards.
    tensors = [*nn.Module.named_parameters(root), *nn.Module.named_buffers(root)]
    return _plain(dict(tensors))


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _compat.local_shard(value).detach()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    is_plain = value is None or type(value) in (bool, int, float, str, bytes, torch.dtype)
    return value if is_plain else repr(value)
