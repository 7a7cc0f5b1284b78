"""Follows the gates of one model's names, and offers the weights and the data before a step."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .._adapt import Driver, never_raises
from .._core import frameworks
from .._core.events import Name
from .._core.refs import gradient_of, is_gradient
from .._diagnose.wording import listed
from ._backends.base import Runner, Task
from ._names import Weight, data_of, with_data


class Watches:
    def __init__(self, runner: Runner, driver: Driver) -> None:
        self.is_tapped = False  # whether something is wanted from inside the step
        self._runner, self._driver, self._publisher = runner, driver, driver.publisher
        self._declared: dict[str, Name] = {}
        self._revision = self._epoch = -1
        self._data: list[str] | None = None
        self._open: set[str] = set()
        self._open_weights: list[Weight] = []
        self._unheard: set[str] = set()

    @never_raises
    def offer(self, batch: Any) -> Any:
        """Returns the batch if a pause has edited it. An edit of a weight stays in the model."""
        self._follow(batch)
        runner, tap = self._runner, self._publisher.tap
        for weight in self._open_weights:
            value = runner.value(weight.variable)
            if (result := tap(weight.name, value)) is not value:
                runner.assign(weight.variable, result)
        if self._open.isdisjoint(self._data or ()):
            return None
        data = data_of(batch)
        edits = {k: new for k, old in data.items() if (new := tap(k, old)) is not old}
        return with_data(batch, edits) if edits else None

    def _follow(self, batch: Any) -> None:
        names, publisher = self._runner.names, self._publisher
        if self._data is None:
            data = data_of(batch)
            self._data = list(data)
            described = {name: frameworks.describe(tensor) for name, tensor in data.items()}
            self._declare(
                Name(k, dtype=d, shape=s, kind="Input") for k, (d, s) in described.items()
            )
        if self._revision != names.revision:
            self._revision = names.revision
            self._declare(names.declarations())
        if self._epoch != publisher.adapter.epoch:
            self._epoch = publisher.adapter.epoch
            self._open = set(filter(publisher.adapter.is_wanted, self._declared))
            self._open_weights = [w for w in names.weights.values() if w.name in self._open]
            inside = self._open - {*self._data, *(each.name for each in self._open_weights)}
            self._unheard = {
                name
                for name in inside
                if not self._declared[name].unavailable
                and (self._runner.task is Task.FIT or not is_gradient(name))
            }
            self.is_tapped = bool(self._unheard)

    def _declare(self, names: Iterable[Name]) -> None:
        new = {each.name: each for each in names if self._declared.get(each.name) != each}
        if new:
            self._declared |= new
            self._publisher.declare(new.values())
            self._epoch = -1

    @never_raises
    def after_step(self) -> None:
        """Says why a watch that was open for this whole step had nothing to show."""
        if not self._unheard or self._runner.task is not Task.FIT:
            return
        tapped, silent, self._unheard = self._runner.tapped, self._unheard, set()
        silent -= tapped
        unused = {name for name in silent if not is_gradient(name)}
        if unused:
            self._driver.notice(
                f"Nothing comes from {listed(sorted(unused))}. A watch cannot fire unless the "
                "step calls the layer as layer(...), not layer.call(...), and it returns a tensor."
            )
        if starved := silent - unused - set(map(gradient_of, unused)):
            self._driver.notice(
                f"Nothing comes from {listed(sorted(starved))}. The backward pass computes no "
                "such gradient: it needs a trainable weight before it, and the loss after it."
            )


def declare_unavailable(driver: Driver, names: Iterable[Name], reason: str) -> None:
    driver.publisher.declare([replace(each, unavailable=reason) for each in names])
