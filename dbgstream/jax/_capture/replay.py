"""Replays a failed step, and fills the common record with what led to its harm."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._core.finding import Pass
from ..._core.refs import is_gradient
from ..._diagnose.record import Origin, StepRecord
from .. import _compat
from .evaluate import Evaluator
from .flow import trail_of
from .places import Setting
from .tracer import Cell, Tracer

Tensors = Mapping[str, Any]


class Given(NamedTuple):
    """An argument of a step."""

    name: str
    value: Any
    origin: Origin


class Replay:
    """Evaluates `jaxpr` at once. Raises `Unsupported` if that would repeat an effect."""

    def __init__(self, jaxpr: Any, arguments: Sequence[Given]) -> None:
        shapes = [np.shape(each.value) for each in arguments if each.origin is Origin.DATA]
        sizes = Counter(shape[0] for shape in shapes if shape)
        self._batch_rows = sizes.most_common(1)[0][0] if sizes else 0
        self._tracer = Tracer(self._batch_rows)
        evaluator = Evaluator(self._tracer)
        with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
            cells = [
                self._tracer.given(name, _compat.as_operand(value, aval), origin)
                for (name, value, origin), aval in zip(arguments, jaxpr.in_avals, strict=True)
            ]
            self.outputs = evaluator.run(jaxpr, cells, Setting())
        self.marks = evaluator.marks

    def record(
        self, matters: Iterable[tuple[str, Cell]], step: int, first_step: int
    ) -> StepRecord | None:
        """The harm is the first of `matters` that is not finite. None if there is none."""
        for name, cell in matters:
            if cell.bad is None:
                continue
            pass_: Pass = "backward" if is_gradient(name) else "forward"
            if pass_ == "forward":
                self._tracer.use([cell], None)
            if cell.bad.op is not None and cell.bad.op.pass_ == "update" and not is_gradient(name):
                pass_ = "update"
            harm = trail_of(cell.bad, self._tracer.finish())
            harm.name = harm.name or name
            return StepRecord(step, pass_, harm, self._batch_rows, first_step)
        return None


def record_step(
    function: Callable[[Tensors, Tensors], Tensors],
    weights: Tensors,
    data: Tensors,
    *,
    step: int,
    first_step: int = 0,
) -> StepRecord | None:
    """Replays `function(weights, data)`, which returns what matters, the most important first.

    That is the loss, gradients (named `NAME/grad`) and new weights. None if all are finite.
    """
    names: list[str] = []

    def flat(weight_values: list[Any], data_values: list[Any]) -> list[Any]:
        results = function(
            dict(zip(weights, weight_values, strict=True)),
            dict(zip(data, data_values, strict=True)),
        )
        names[:] = results
        return list(results.values())

    jaxpr = jax.make_jaxpr(flat)(list(weights.values()), list(data.values()))
    arguments = [Given(name, value, Origin.PARAMETER) for name, value in weights.items()]
    arguments += [Given(name, value, Origin.DATA) for name, value in data.items()]
    replay = Replay(jaxpr, arguments)
    return replay.record(zip(names, replay.outputs, strict=True), step, first_step)
