"""Sees one step from inside, and reduces it to one small vector: its loss and a norm per weight."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import keras

from .._adapt import never_raises
from ._names import Names, Site

_TOTALS = ("loss", "total_loss")


class Arithmetic(Protocol):
    """In the backend's own ops, which cost less than those of Keras."""

    def level(self) -> object:
        """The graph or trace that is being built. A tensor of an inner one cannot leave it."""

    def mean(self, value: Any) -> Any:
        """As a vector of one float32."""

    def squares(self, tensors: Sequence[Any]) -> Any:
        """A float32 vector with the sum of the squares of each."""

    def join(self, vectors: Sequence[Any]) -> Any: ...


class Onlooker:
    """Is shown the layers and the gradients of a step, and may put others in their place."""

    def around(self, site: Site, iteration: int) -> AbstractContextManager[object]:
        return nullcontext()

    def output(self, site: Site, iteration: int, output: Any) -> Any:
        return output

    def loss(self, loss: Any) -> None:
        pass

    def gradients(self, variables: Sequence[Any], gradients: list[Any]) -> list[Any]:
        return gradients


class Update(NamedTuple):
    """One call of an optimizer. `variables` are those that had a gradient."""

    optimizer: Any
    variables: list[Any]
    starved: list[Any]
    has_rate: bool

    @property
    def has_scaler(self) -> bool:
        return isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer)


@dataclass
class Numbers:
    """A step's vector, read. Norms go by the id of the variable, and have no loss scale in them."""

    loss: float | None = None
    gradients: dict[int, float] = field(default_factory=dict)
    rates: dict[int, float] = field(default_factory=dict)
    weights: dict[int, float] = field(default_factory=dict)  # after the step
    scale: float | None = None  # of a loss scaler

    @property
    def gradient_norm(self) -> float | None:
        if not self.gradients:
            return None
        return math.sqrt(sum(norm * norm for norm in self.gradients.values()))


@dataclass(eq=False)
class Layout:
    """What the numbers of a vector are. It is fixed when the step is traced."""

    has_loss: bool
    updates: list[Update]
    checked: list[Any]

    def read(self, vector: Sequence[float]) -> Numbers:
        values = iter(vector)
        numbers = Numbers(next(values) if self.has_loss else None)
        for update in self.updates:
            scale = next(values)
            if update.has_scaler:
                numbers.scale = scale
            if update.has_rate:
                keys = map(id, (*update.variables, *update.starved))
                numbers.rates |= dict.fromkeys(keys, next(values))
            for variable, square in zip(update.variables, values, strict=False):
                # An earlier update's NaN must not be hidden by a later one of the same weight.
                if math.isfinite(numbers.gradients.get(id(variable), 0)):
                    numbers.gradients[id(variable)] = math.sqrt(square) / (scale or 1)
        numbers.weights = dict(zip(map(id, self.checked), map(math.sqrt, values), strict=True))
        return numbers


class Probe:
    """For one run of a step, or one tracing of it."""

    def __init__(
        self,
        names: Names,
        math: Arithmetic,
        onlookers: Sequence[Onlooker] = (),
        hold: Callable[[list[Any]], None] | None = None,
    ) -> None:
        """`hold` gets the variables that an optimizer is about to write, in an eager step."""
        self.onlookers, self._hold = onlookers, hold
        self._names, self._math, self._level = names, math, math.level()
        self._calls: Counter[str] = Counter()
        self._losses: dict[str, Any] = {}
        self._updates: list[Update] = []
        self._vectors: list[Any] = []

    def call(self, layer: Any, run: Callable[[], Any]) -> Any:
        site = self._names.site_of(layer) if isinstance(layer, keras.Layer) else None
        if site is None:
            return run()
        iteration = self._calls[site.name]
        self._calls[site.name] += 1
        with ExitStack() as stack:
            for onlooker in self.onlookers:
                stack.enter_context(onlooker.around(site, iteration))
            output = run()
        shown = self._show(site, iteration, output)
        return output if shown is None else shown

    @never_raises
    def _show(self, site: Site, iteration: int, output: Any) -> Any:
        for onlooker in self.onlookers:
            output = onlooker.output(site, iteration, output)
        return output

    @never_raises
    def see_mean(self, name: str, values: Any) -> None:
        """The logs have only the epoch's mean. A step's own loss is what its tracker gets."""
        if "loss" in name and self._math.level() == self._level:
            self._losses[name] = self._math.mean(values)
            for onlooker in self.onlookers if name in _TOTALS else ():
                onlooker.loss(self._losses[name])

    @never_raises
    def see_update(
        self, optimizer: Any, given: Any, variables: list[Any] | None, state: Any = None
    ) -> list[Any] | None:
        """Returns the gradients to apply. `state` has the values of a stateless optimizer."""
        if self._math.level() != self._level:
            return None
        variables = optimizer._trainable_variables if variables is None else variables
        gradients = list(given)
        if len(gradients) != len(variables):  # the optimizer will say so
            return None
        for onlooker in self.onlookers:
            gradients = onlooker.gradients(variables, gradients)
        if self._hold is not None:
            _build(optimizer, variables)
            self._hold([*variables, *optimizer.variables])
        mapping = None if state is None else list(zip(optimizer.variables, state, strict=True))
        with nullcontext() if mapping is None else keras.StatelessScope(mapping):
            vectors = [self._math.mean(optimizer.scale_loss(1.0))]
            if has_rate := _has_readable_rate(optimizer):
                vectors.append(
                    self._math.mean(keras.ops.convert_to_tensor(optimizer.learning_rate))
                )
        has = [each is not None for each in gradients]
        if any(has):
            vectors.append(self._math.squares(list(itertools.compress(gradients, has))))
            starved = [v for v, has_one in zip(variables, has, strict=True) if not has_one]
            updated = list(itertools.compress(variables, has))
            self._updates.append(Update(optimizer, updated, starved, has_rate))
            self._vectors += vectors
        return gradients

    def losses(self, logs: Any) -> dict[str, Any]:
        """The total. Without one, as in a GAN, each loss in the order in which it was tracked."""
        losses = self._losses
        if not losses and isinstance(logs, Mapping):
            losses = {k: self._math.mean(v) for k, v in logs.items() if _is_loss(k, v)}
        return next(({"the loss": losses[name]} for name in _TOTALS if name in losses), losses)

    @never_raises
    def loss(self, logs: Any) -> Any:
        """None if the step shows none. Several are added up."""
        parts = list(self.losses(logs).values())
        return sum(parts[1:], parts[0]) if parts else None

    def finish(self, loss: Any, checked: list[Any], values: list[Any]) -> tuple[Layout, Any]:
        """`values` are those of the variables `checked`. An empty vector is None."""
        vectors = [*([] if loss is None else [loss]), *self._vectors]
        if values:
            vectors.append(self._math.squares(values))
        layout = Layout(loss is not None, self._updates, checked)
        return layout, self._math.join(vectors) if vectors else None


def _is_loss(name: object, value: object) -> bool:
    return "loss" in str(name) and (isinstance(value, float) or keras.ops.is_tensor(value))


def _build(optimizer: Any, variables: list[Any]) -> None:
    """As `apply` is about to, so that the first values of its moments can be held."""
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)
        optimizer.built = True


def _has_readable_rate(optimizer: Any) -> bool:
    """A function of the job's is not called once more, since it may count its calls."""
    rate = getattr(optimizer, "inner_optimizer", optimizer)._learning_rate
    return isinstance(rate, keras.Variable | keras.optimizers.schedules.LearningRateSchedule)
