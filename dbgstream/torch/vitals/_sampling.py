"""One sampled step: its layers and parameters, from the first call to the numbers."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._diagnose.symptoms.samples import Sample, Weight
from .. import _compat
from .._sites import Call, Model
from ..capture._rescue import parameters_of
from ._attention import Attention
from ._outputs import Outputs
from ._usage import Usage, can_trace
from ._weights import Elements, Tracked, Weights, is_measurable

# Outermost calls that are looked into. A step may hold a whole validation, or an episode.
_MOST_CALLS = {True: 64, False: 4}


class Sampling:
    """`to_trace` names the modules of which it is asked whether their output is used."""

    def __init__(self, models: list[Model], elements: Elements, to_trace: Collection[str]) -> None:
        self.seconds = 0.0  # that it has taken
        self.weights: Weights | None = None
        self.is_scaled = False
        self.attention = Attention()
        self._models, self._elements = models, elements
        self._outputs = Outputs()
        self._calls = {True: 0, False: 0}
        self._depth = 0
        self._strays: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._usage = None
        if to_trace and can_trace(models):
            self._usage = Usage(to_trace, lambda: self._depth > 0)

    def looks_into_call(self) -> bool:
        """Asked as an outermost call begins."""
        is_training = torch.is_grad_enabled()
        self._calls[is_training] += 1
        self._depth = 1
        return self._calls[is_training] <= _MOST_CALLS[is_training]

    def see_output(self, call: Call, tensors: list[tuple[str, Tensor]]) -> None:
        self.attention.leave(call)
        is_training = torch.is_grad_enabled() or _compat.in_function_forward()
        self._outputs.see(call.site, tensors, is_training)
        if call.parent is None:
            self._depth = 0
        if self._usage is not None and is_training and call.site.name in self._usage.layers:
            self._usage.follow(call.site.name, (tensor for _, tensor in tensors))

    def see_stray(self, module: nn.Module) -> None:
        """A module that a model calls and does not own."""
        if _compat.own_parameters(module):
            self._strays[module] = None

    def stop_tracing(self, losses: Sequence[object] = ()) -> None:
        if self._usage is not None:
            self._usage.stop(losses)

    def after_backward(self) -> None:
        if self.weights is None:
            self.weights = Weights([], self._elements)
        for each in self._trainable():
            self.weights.tracked.setdefault(id(each.parameter), each)
        self.weights.after_backward()

    def _trainable(self) -> Iterator[Tracked]:
        known = self.weights.tracked if self.weights else {}
        for model in self._models:
            for reference in () if model.is_sharded else model.parameters():
                parameter, site = reference.get(), reference.site
                is_new = id(parameter) not in known and is_measurable(parameter)
                if is_new and parameter.requires_grad:
                    weight = Weight(reference.name, site.name, None)
                    weight.is_set_aside = not getattr(site.module(), "training", True)
                    yield Tracked(weight, parameter, site)
        for position, module in enumerate(self._strays):
            layer = f"unregistered {type(module).__name__} {position}"
            for key, parameter in _compat.own_parameters(module).items():
                if is_measurable(parameter) and parameter.requires_grad:
                    weight = Weight(f"{layer}.{key}", layer, None, is_registered=False)
                    weight.is_set_aside = not module.training
                    yield Tracked(weight, parameter)

    def finish(
        self, step: int, age: int, optimizers: Sequence[Optimizer]
    ) -> tuple[list[Tensor], Callable[[Iterator[float], float], Sample]]:
        """Returns scalars, and what makes a sample of their values and the loss scale."""
        self.stop_tracing()
        outputs, weights, usage = self._outputs, self.weights, self._usage
        tracked = weights.tracked if weights else {}
        held = {id(each): each for each in parameters_of(optimizers)}
        # Such as master weights in float32.
        copies = sum(
            p.numel() for key, p in held.items() if key not in tracked and p.grad is not None
        )
        left_out = [e.parameter.numel() for key, e in tracked.items() if key not in held]
        is_known = bool(held) and copies < max(left_out, default=0)
        for key, each in tracked.items():
            each.weight.is_optimized = key in held or (False if is_known else None)
            each.weight.has_run = each.site in outputs.trained
            if usage is not None and each.weight.layer in usage.layers:
                each.weight.is_used = each.weight.layer in usage.used
        is_scaled, gaps = self.is_scaled, self.attention.gaps

        def read(numbers: Iterator[float], scale: float) -> Sample:
            sample = Sample(step, age, outputs.layers(numbers))
            sample.logits = {site.name: next(numbers) for site in gaps}
            if weights is not None:
                sample.weights = weights.weights(numbers, scale if is_scaled else 1.0)
            return sample

        return [*outputs.scalars(), *gaps.values(), *(weights.scalars() if weights else ())], read
