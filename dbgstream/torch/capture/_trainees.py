"""Which models have run in this step, and which optimizers and weights are theirs."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._sites import Model, takes_hooks
from ._checks import badness
from ._rescue import parameters_of
from ._thread import Thread


class Trainees:
    """`models` is the session's own list. Earlier models of a sweep may still be in it."""

    def __init__(self, models: list[Model]) -> None:
        self.models = models
        self.awaits_backward = False
        self.callers: weakref.WeakSet[Thread] = weakref.WeakSet()
        self._called: dict[Model, None] = {}
        self._owners: weakref.WeakKeyDictionary[Optimizer, set[Model]] = weakref.WeakKeyDictionary()
        self._masked: set[int] = set()  # the ids of weights that hold infinities on purpose

    def called(self, thread: Thread, models: Sequence[Model]) -> None:
        """With gradients."""
        self._called |= dict.fromkeys(models)
        self.callers.add(thread)
        self.awaits_backward = True

    def end_step(self, thread: Thread) -> None:
        self._called, self.awaits_backward = {}, False
        self.callers.discard(thread)

    def models_changed(self, added: Model | None) -> None:
        ids = {id(each.get()) for each in added.parameters()} if added else set()
        for optimizer, owners in self._owners.items():
            owners.intersection_update(self.models)
            if added and (
                added.is_sharded or any(id(p) in ids for p in parameters_of([optimizer]))
            ):
                owners.add(added)
        self._called = {model: None for model in self._called if model in self.models}

    def forget(self, optimizer: Optimizer) -> None:
        self._owners.pop(optimizer, None)

    def updated(self, optimizer: Optimizer) -> None:
        """Of a hundred clients that take turns in one step, only one has gradients to check."""
        if len(self._called) > 1:
            for model in self.models_of(optimizer):
                self._called.pop(model, None)

    def is_replicated(self, optimizer: Optimizer) -> bool:
        """Whether DistributedDataParallel averages every gradient that it uses."""
        models = [m for m in self.models_of(optimizer) if m.is_replicated and not m.is_sharded]
        averaged = {id(each.get()) for model in models for each in model.parameters()}
        return all(id(p) in averaged or not p.requires_grad for p in parameters_of([optimizer]))

    def active(self) -> list[Model]:
        """All of them if none has run, since Python does not see the calls of compiled code."""
        return list(self._called or self.models)

    def models_of(self, optimizer: Optimizer) -> set[Model]:
        if optimizer not in self._owners:
            ids = set(map(id, parameters_of([optimizer])))
            self._owners[optimizer] = {
                model
                for model in self.models
                # Sharding keeps other objects in the modules during a step.
                if model.is_sharded or any(id(each.get()) in ids for each in model.parameters())
            }
        return self._owners[optimizer]

    def trainers(self, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
        """Those of the active models, and those that have only parameters outside any model."""
        if len(self.models) == 1:
            return list(optimizers)
        active = self.active()
        owners = ((each, self.models_of(each)) for each in optimizers)
        return [each for each, models in owners if not models or not models.isdisjoint(active)]

    def weights(self) -> list[Any]:
        """The trainable ones of the active models."""
        every = (each.get() for model in self.active() for each in model.parameters())
        return [each for each in every if takes_hooks(each)]

    def allow_infinities(self, weights: Sequence[Tensor]) -> None:
        """Those that are there before the first update are masks."""
        found = ((weight, badness(weight)) for weight in weights)
        self._masked.update(id(weight) for weight, bad in found if bad and not bad.nan)

    def bad_weights(self, weights: Sequence[Tensor]) -> list[Tensor]:
        found = ((weight, badness(weight)) for weight in weights)
        return [each for each, bad in found if bad.nan or (bad and id(each) not in self._masked)]
