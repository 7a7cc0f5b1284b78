"""A failed step, as the driver needs it: its replay, its state, and the way back."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..._adapt import Case, Failure, Readings, explained, unexplained
from ..._core.errors import Unsupported
from ..._core.finding import Pass
from ..._diagnose.record import LOSS, Origin, Scope
from .._capture import Cell, Given, Replay
from .checks import Report
from .marks import Role
from .plan import Plan


class Arguments:
    """Those of one call, by name and on the host."""

    def __init__(self, plan: Plan, values: Sequence[Any]) -> None:
        self._plan, self._values = plan, values

    @cached_property
    def data(self) -> dict[str, Any]:
        return self._named(is_data=True)

    @cached_property
    def state(self) -> dict[str, Any]:
        return self._named(is_data=False)

    def _named(self, is_data: bool) -> dict[str, Any]:
        plan, given = self._plan, enumerate(self._values)
        return {
            plan.argument_names[at]: _on_host(x) for at, x in given if (at in plan.data) == is_data
        }

    def replay(self) -> Replay:
        plan = self._plan
        origins = dict.fromkeys(plan.data, Origin.DATA)
        given = [
            Given(plan.argument_names[at], value, origins.get(at, Origin.PARAMETER))
            for at, value in enumerate(self._values)
        ]
        return Replay(plan.closed, given)


class Fault:
    """`arguments` are None if they are gone."""

    def __init__(
        self, plan: Plan, step: int, report: Report, arguments: list[Any] | None, first_step: int
    ) -> None:
        self._plan, self._step, self._report, self._first_step = plan, step, report, first_step
        self.arguments, self._given = arguments, Arguments(plan, arguments or ())
        self._marked: dict[str, Any] = {}

    def failure(self, readings: Readings, had_bad_weights: bool) -> Failure:
        """`had_bad_weights` is what earlier steps suggest, for when the weights are gone."""
        report = self._report
        if self.arguments is not None:
            places = (at for name, at in self._plan.weights.items() if name not in self._plan.masks)
            weights = (self.arguments[at] for at in places if at is not None)
            had_bad_weights = not all(np.isfinite(np.asarray(each)).all() for each in weights)
        return Failure(
            self._step,
            (id(self._plan), report.bad_loss, report.bad_gradient, report.bad_buffer),
            lambda: self._case,
            readings,
            had_bad_weights=had_bad_weights,
            spoils_weights=bool(report.bad_update),
            state=self._saved,
            lookup=lambda name: (self._marked | self._given.data | self._given.state).get(name),
        )

    def _saved(self) -> dict[str, Any]:
        if self.arguments is None:
            raise Unsupported("the host has no copy of the state from before that step")
        return self._given.state

    def shows_in_replay(self) -> bool:
        return bool(self._case.finding.reproduced)

    @cached_property
    def _case(self) -> Case:
        report = self._report
        pass_: Pass = "backward" if report.bad_gradient else "update"
        pass_ = "forward" if report.bad_loss or report.bad_buffer else pass_
        scope = Scope("the optimizer" if pass_ == "update" else LOSS)
        if self.arguments is None:
            obstacle = "the update had already overwritten the state that it donates"
            if pass_ != "update":
                obstacle = "this host has no room for the state that it donates, or only a part"
            return unexplained(self._step, pass_, scope, obstacle=obstacle)
        try:
            replay = self._given.replay()
        except Unsupported as error:
            return unexplained(self._step, pass_, scope, data=self._given.data, obstacle=str(error))
        self._marked = {mark.name: cell.value for mark, cell in replay.marks}
        record = replay.record(self._matters(replay), self._step, self._first_step)
        if record is None:
            return unexplained(self._step, pass_, scope, data=self._given.data, is_compiled=True)
        case = explained(record, data=self._given.data, weights=self._given.state)
        is_late = self._plan.handed_out and self._step > self._first_step
        if is_late and case.finding.cause == "parameter":
            case.add_details(
                "The weights are updated outside the function that takes the gradient, so look at "
                f"the update of step {self._step - 1}. Put it inside, and the trap checks it."
            )
        return case

    def _matters(self, replay: Replay) -> Iterator[tuple[str, Cell]]:
        plan, report = self._plan, self._report
        if report.bad_loss:
            yield from ((m.name, cell) for m, cell in replay.marks if m.role is Role.LOSS)
            if plan.returned_loss is not None:
                yield LOSS, replay.outputs[plan.returned_loss]
        yield from ((m.name, cell) for m, cell in replay.marks if m.role is Role.GRADIENT)
        for at in (*plan.checked, *plan.learned, *plan.buffers):
            name = plan.argument_names[plan.state[at]] if at in plan.state else ""
            if name and (at not in plan.buffers or np.isfinite(self._given.state[name]).all()):
                yield name, replay.outputs[at]
        yield from (
            ("/".join(("result", *plan.results[at])), replay.outputs[at]) for at in plan.handed_out
        )


def restored(plan: Plan, results: Any, arguments: Sequence[Any]) -> Any:
    """What the step would have returned had it left its update out."""
    leaves = plan.result_tree.flatten_up_to(results)
    for at, argument in plan.changed.items():
        leaves[at] = _in_place_of(leaves[at], arguments[argument])
    for at in plan.handed_out:
        leaves[at] = _in_place_of(leaves[at], np.zeros(leaves[at].shape, leaves[at].dtype))
    return plan.result_tree.unflatten(leaves)


def _in_place_of(new: Any, old: Any) -> Any:
    """Typed and placed as `new` is, so that the next step need not be compiled again."""
    if new.weak_type:
        return jax.numpy.full_like(new, old)
    return jax.device_put(
        jax.numpy.asarray(old, new.dtype), new.sharding if new.committed else None
    )


def _on_host(value: Any) -> Any:
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )
    return np.asarray(jax.random.key_data(value) if is_key else value)
