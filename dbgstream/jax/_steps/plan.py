"""What is known of one trace of a jitted function: its loss, weights, state and data."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..._core.events import Name
from ..._core.refs import PARAMETER_KIND
from .. import _compat
from .marks import Role
from .names import Path, leaves_with_paths
from .pairs import pair_up
from .survey import Survey

# An argument that the step does not update is data, unless it is named as weights are.
_WEIGHT_WORDS = frozenset(("params", "kernel", "bias", "embedding", "batch_stats"))


@jax.tree_util.register_static
class Plan:
    """Positions count the leaves of the arguments, and of the results."""

    def __init__(self, traced: Any, arguments: list[Path]) -> None:
        self.closed, self.result_tree = traced.jaxpr, traced.out_tree
        self.jaxpr = self.closed.jaxpr
        self.arguments = arguments
        self.in_shardings = _compat.in_shardings(traced)
        self.survey = survey = Survey(self.closed)
        self.trains = survey.has_gradient or any(e.mark.role is Role.LOSS for e in survey.marks)
        self.donated = [at for at, e in enumerate(jax.tree.leaves(traced.args_info)) if e.donated]
        # By name, the argument that holds each weight, if one does.
        self.weights = {
            each.mark.name: each.facts.argument
            for each in survey.marks
            if each.mark.role is Role.WEIGHT
        }
        # The weights that held -inf from the start, as the forbidden transitions of a CRF do.
        self.masks: frozenset[str] = frozenset()

    @cached_property
    def results(self) -> list[Path]:
        tree = self.result_tree.unflatten(range(len(self.jaxpr.outvars)))
        return [path for path, _ in leaves_with_paths(tree)]

    @cached_property
    def state(self) -> dict[int, int]:
        """By the position of a result, that of the argument whose new version it is."""
        return pair_up(self.jaxpr, self.survey.outputs, self.arguments, self.results)

    @cached_property
    def changed(self) -> dict[int, int]:
        """The state that a skipped step puts back.

        Random keys move on, or a step that draws its own batch would fail for ever.
        """
        return {
            result: argument
            for result, argument in self.state.items()
            if self.jaxpr.outvars[result] is not self.jaxpr.invars[argument]
            and not _is_random(self.closed.out_avals[result].dtype)
        }

    @cached_property
    def learned(self) -> list[int]:
        """The results that the gradients reach: weights, and the optimizer's state."""
        reached = (at for at in self.changed if self.survey.outputs[at].from_gradient)
        return [at for at in reached if self.is_float(at)]

    @cached_property
    def buffers(self) -> list[int]:
        """The rest of the state that can hold NaN, such as running statistics."""
        learned = set(self.learned) - {self.new_weights.get(name) for name in self.masks}
        return [at for at in self.changed if at not in learned and self.is_float(at)]

    @cached_property
    def new_weights(self) -> dict[str, int]:
        """By name, the result that holds each weight."""
        results = {argument: result for result, argument in self.state.items()}
        return {name: results[at] for name, at in self.weights.items() if at in results}

    @cached_property
    def handed_out(self) -> list[int]:
        """The gradients or updates, of a function that returns them and updates no weights."""
        if self.new_weights or (self.learned and not self.weights):
            return []
        reached = (at for at, each in enumerate(self.survey.outputs) if each.from_gradient)
        return [at for at in reached if at not in self.state and self.is_float(at)]

    @cached_property
    def checked(self) -> list[int]:
        """The results of the update that are looked at. Bad moments spoil the weights at once."""
        learned = set(self.learned) - set(self.buffers)
        weights = [at for at in self.new_weights.values() if at in learned]
        return weights or [*sorted(learned), *self.handed_out]

    @cached_property
    def is_marked(self) -> bool:
        """Whether the loss and all the gradients can be read inside the step."""
        found = [e for e in self.survey.marks if e.mark.role in (Role.LOSS, Role.GRADIENT)]
        return bool(found) and all(each.is_reachable for each in found)

    @cached_property
    def returned_loss(self) -> int | None:
        """Where the loss is not marked, the result that is taken for it."""
        scalars = [
            at
            for at, aval in enumerate(self.closed.out_avals)
            if not aval.shape and self.is_float(at) and at not in self.state
        ]
        named = [at for at in scalars if "loss" in "".join(self.results[at])]
        return next(iter(named or scalars), None)

    @cached_property
    def scaling(self) -> tuple[Any, Any] | None:
        """The atoms of the loss scale and of the loss without it."""
        for each in self.survey.marks:
            factor, loss = each.facts.factor, each.facts.unscaled
            if each.mark.role is Role.LOSS and self.can_read(factor) and self.can_read(loss):
                return (factor, loss) if self.survey.unscales_by(factor) else None
        return None

    def rate_of(self, weight: str) -> Any | None:
        """The atom of a weight's learning rate."""
        result = self.new_weights.get(weight)
        rate = None if result is None else self.survey.outputs[result].rate
        return rate if self.can_read(rate) else None

    def can_read(self, atom: Any) -> bool:
        return atom is not None and (_compat.is_literal(atom) or atom in self._outermost)

    @cached_property
    def _outermost(self) -> set[Any]:
        return {*self.jaxpr.invars, *(var for eqn in self.jaxpr.eqns for var in eqn.outvars)}

    @cached_property
    def data(self) -> frozenset[int]:
        own = {*self.state.values(), *self.weights.values()}
        owners = {self.arguments[at][0] for at in self.weights.values() if at is not None}
        return frozenset(
            at
            for at, path in enumerate(self.arguments)
            if at not in own and path[0] not in owners and not _is_weight(path)
        )

    @cached_property
    def argument_names(self) -> list[str]:
        weights = {at: name for name, at in self.weights.items()}
        layers = {each.mark.name for each in self.survey.marks}
        names = ["/".join(path) for path in self.arguments]
        names = [f"input/{name}" if name in layers else name for name in names]
        return [weights.get(at, name) for at, name in enumerate(names)]

    def offered(self) -> list[Name]:
        """What can be watched."""
        names = {}
        for mark, aval, _, _ in self.survey.marks:
            kind = PARAMETER_KIND if mark.role in (Role.WEIGHT, Role.GRADIENT) else mark.kind
            if mark.role is not Role.LOSS:
                names[mark.name] = Name(
                    mark.name, 0, dtype=aval.dtype.name, shape=aval.shape, kind=kind
                )
        return list(names.values())

    def is_float(self, result: int) -> bool:
        return bool(jax.dtypes.issubdtype(self.closed.out_avals[result].dtype, np.inexact))


def _is_weight(path: Path) -> bool:
    """nnx joins the parts of a name with dots."""
    return not _WEIGHT_WORDS.isdisjoint(word for part in path for word in part.split("."))


def _is_random(dtype: Any) -> bool:
    """A key, typed or raw, or nnx's count of the keys that it has handed out."""
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.extended) or dtype == np.uint32)
