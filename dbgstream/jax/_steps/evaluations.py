"""Checks the calls of a Flax model that take no gradient, in a small program that follows each."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._adapt import Case, Driver, Failure, explained, never_raises, unexplained
from ..._core.errors import Unsupported
from ..._diagnose.record import Scope
from .. import _compat
from .faults import Arguments
from .layers import MODEL
from .plan import Plan

_MOST_HARMLESS = 3  # each takes a replay


@_compat.jit
def _has_nan(arrays: list[Any]) -> Any:
    """Infinities are left alone: in logits they are masks."""
    return jnp.array([jnp.isnan(each).any() for each in arrays], bool).any()


@never_raises
def start_check(plan: Plan, results: Any) -> Any:
    leaves = plan.result_tree.flatten_up_to(results)
    return _has_nan([each for at, each in enumerate(leaves) if plan.is_float(at)])


class Evaluations:
    """A result may be NaN on purpose, as the mean of no rows is. Only a model's NaN is a fault."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._harmless: Counter[Plan] = Counter()
        self._faulty: set[Plan] = set()

    def judge(self, step: int, plan: Plan, task: str, alarm: Any, given: Sequence[Any]) -> None:
        try:
            failure = self._failure(step, plan, given) if np.asarray(alarm) else None
        except Unsupported as error:
            failure = None
            self._driver.missed(f"{task} returned NaN, and was not replayed: {error}.")
        if failure is None:
            self._driver.healthy(step, trained=False)
        else:
            self._driver.failed(failure)

    def _failure(self, step: int, plan: Plan, given: Sequence[Any]) -> Failure | None:
        if any(x is None or (isinstance(x, jax.Array) and x.is_deleted()) for x in given):
            raise Unsupported("its arguments were donated")
        arguments = Arguments(plan, given)

        @cache
        def find() -> Case | None:
            replay = arguments.replay()
            outputs = [(m.name, cell) for m, cell in replay.marks if m.name.split("/")[0] == MODEL]
            record = replay.record(outputs, step, self._driver.first_step)
            if record is None or not record.harm.nan:
                return None
            return explained(record, data=arguments.data, weights=arguments.state)

        def explain() -> Case:
            return find() or unexplained(step, "forward", Scope(MODEL), is_compiled=True)

        has_bad_weights = any(np.isnan(each).any() for each in arguments.state.values())
        # Once a fault is known, the driver decides which calls are worth a replay.
        if not has_bad_weights and plan not in self._faulty:
            if self._harmless[plan] >= _MOST_HARMLESS:
                raise Unsupported("in earlier calls, that NaN had not come from the model")
            if find() is None:
                self._harmless[plan] += 1
                return None
            self._faulty.add(plan)
        return Failure(step, id(plan), explain, has_update=False, had_bad_weights=has_bad_weights)
