"""What is compiled into a step: its check, a copy of a failed step's arguments, and the skip.

- The check comes between the gradients and the update. Only so can a step that donates its state
  still have the old one at a fault, with no second copy.
- Nothing is put into the job's arithmetic: even a `where` that changes no value has XLA round
  differently. What happens at a fault is in loops that otherwise run zero times, since XLA gives a
  loop its operands in place, and copies those of a `cond`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._capture import Setting
from .copies import Copier
from .marks import Role, mark_of
from .plan import Plan
from .walk import Walk, holds


class Report(NamedTuple):
    """The numbers that a step gives the host. NaN is an unknown scale or rate."""

    loss: float
    gradient_norm: float
    loss_scale: float
    learning_rate: float
    bad_loss: float
    bad_gradient: float
    bad_buffer: float
    bad_update: float
    was_skipped: float
    tickets: Sequence[float]  # for the copy of its arguments

    @classmethod
    def of(cls, numbers: list[float]) -> "Report":
        fixed = len(cls._fields) - 1
        return cls._make([*numbers[:fixed], numbers[fixed:]])


def wide(x: Any) -> Any:
    x = abs(x) if jnp.iscomplexobj(x) else jnp.asarray(x)
    return x if x.dtype.itemsize > 2 else x.astype(jnp.float32)


def row(*numbers: Any) -> Any:
    return jnp.stack([jnp.asarray(each).astype(jnp.float32) for each in numbers])


def _squares(x: Any) -> Any:
    """On the processor a dot is twice as fast as a sum, but it would gather a sharded array."""
    x = wide(x)
    total = jnp.vdot(x, x) if jax.typeof(x).sharding.mesh.empty else jnp.sum(x * x)
    return total.astype(jnp.float32)


def _is_bad(values: Sequence[Any]) -> Any:
    """A sum is three times as fast as `isfinite`, and overflows only where its terms nearly do."""
    return ~jnp.isfinite(sum((jnp.sum(wide(x)) for x in values), 0.0))


def _any(*flags: Any) -> Any:
    return functools.reduce(operator.or_, flags, jnp.bool_(False))


def _is_checked(eqn: Any) -> bool:
    mark = mark_of(eqn)
    return mark is not None and mark.role in (Role.LOSS, Role.GRADIENT)


def _observe(eqn: Any, results: list[Any], _: Setting) -> tuple[Role, Any]:
    role = eqn.params["mark"].role
    return role, wide(results[0]).mean() if role is Role.LOSS else _squares(results[0])


class CheckedStep:
    """Traces one step. With a `copier`, it copies its arguments to the host at a fault."""

    def __init__(
        self, plan: Plan, closed: Any, arguments: Sequence[Any], skips: bool, copier: Copier | None
    ) -> None:
        self._plan, self._arguments = plan, list(arguments)
        is_checked = _is_checked if plan.is_marked else lambda _: False
        self._walk = walk = Walk(closed, arguments, _observe, is_checked)
        equations = walk.jaxpr.eqns
        marked = [at for at, e in enumerate(equations) if is_checked(e) or holds(e, is_checked)]
        cut = marked[-1] + 1 if marked else len(equations)
        walk.run(equations[:cut])
        loss, norm, scale, bad_loss, squares = self._read_pass()
        is_done = all(walk.has(walk.jaxpr.outvars[at]) for at in plan.checked)
        alarm = _any(bad_loss, ~jnp.isfinite(squares), self._spoils_buffers())
        alarm |= is_done and self._spoils_update()
        tickets = self._copy_out(copier, alarm) if copier else jnp.zeros(0, jnp.int32)
        walk.run(equations[cut:])
        self.results = walk.results()
        bad_buffer, bad_update = self._spoils_buffers(), self._spoils_update()
        # The squares of finite gradients overflow too.
        bad_gradient = jnp.isnan(squares) | jnp.isinf(squares) & (
            bad_update | plan.survey.tests_gradient
        )
        drops: Any = False
        if skips:
            is_left = not plan.survey.repairs_gradient
            drops = _any(bad_loss, bad_buffer, bad_update, is_left and bad_gradient)
            drops = self._put_back(drops, copier if copier and copier.fits else None, tickets)
        rate = next((r for r in map(plan.rate_of, plan.weights) if r is not None), None)
        rate = jnp.nan if rate is None else abs(walk.read(rate))
        numbers = loss, norm, scale, rate, bad_loss, bad_gradient, bad_buffer, bad_update, drops
        self.report = jnp.concatenate([row(*numbers), tickets.astype(jnp.float32)])

    def _read_pass(self) -> tuple[Any, Any, Any, Any, Any]:
        plan, walk = self._plan, self._walk
        losses = [each.mean() for role, each in walk.observed if role is Role.LOSS]
        squares = [each.mean() for role, each in walk.observed if role is Role.GRADIENT]
        if not plan.is_marked and plan.returned_loss is not None:
            losses = [walk.read(walk.jaxpr.outvars[plan.returned_loss])]
        total, scale = jnp.asarray(sum(squares, 0.0)), jnp.nan
        norm = jnp.sqrt(total)
        if plan.scaling and plan.is_marked:
            scale, losses[0] = map(walk.read, plan.scaling)
            norm /= wide(scale)
        loss = losses[0] if losses else jnp.nan
        return loss, norm, scale, _is_bad(losses), total

    def _spoils_buffers(self) -> Any:
        """A buffer may hold infinities on purpose, as the best loss so far does at first."""
        plan, walk = self._plan, self._walk
        known = [at for at in plan.buffers if walk.has(walk.jaxpr.outvars[at])]
        old = [self._arguments[plan.state[at]] for at in known]
        new = [walk.read(walk.jaxpr.outvars[at]) for at in known]
        pairs = zip(old, new, strict=True)
        return _is_bad([jnp.where(jnp.isfinite(a), b, 0) for a, b in pairs])

    def _spoils_update(self) -> Any:
        return _is_bad([self._walk.read(self._walk.jaxpr.outvars[at]) for at in self._plan.checked])

    def _copy_out(self, copier: Copier, alarm: Any) -> Any:
        places = [self._plan.state[at] for at in self._plan.learned]

        def copy(one: Any, carried: Any) -> Any:
            arguments = list(self._arguments)
            for at, value in zip(places, carried[1], strict=True):
                arguments[at] = value
            tickets = copier.stage_copy(arguments, one)
            # No ticket is negative. Not knowing that, XLA has the update wait for the copy.
            return tickets, [jax.lax.select(tickets[0] < 0, -each, each) for each in carried[1]]

        carried = jnp.zeros(copier.devices, jnp.int32), [self._arguments[at] for at in places]
        tickets, values = _once_if(alarm, copy, carried)
        for at, value in zip(places, values, strict=True):
            self._walk.values[self._walk.jaxpr.invars[at]] = value
        return tickets

    def _put_back(self, drops: Any, copier: Copier | None, tickets: Any) -> Any:
        """Returns whether it did. Without a `copier`, the old state stays on the device."""
        plan = self._plan
        places = [*plan.changed, *plan.handed_out]

        def restore(one: Any, new: list[Any]) -> list[Any]:
            wanted = list(plan.changed.values())
            old = (
                copier.stage_fetch(tickets * one, wanted)
                if copier
                else [self._arguments[at] for at in wanted]
            )
            old += [0] * len(plan.handed_out)
            return [jnp.full_like(like, each) for like, each in zip(new, old, strict=True)]

        if copier:
            drops &= tickets.min() > 0
        values = _once_if(drops, restore, [self.results[at] for at in places])
        for at, value in zip(places, values, strict=True):
            self.results[at] = value
        return drops


def _once_if(condition: Any, body: Callable[[Any, Any], Any], carried: Any) -> Any:
    """`body` is also given a 1. What does not depend on that, XLA may move out of the loop."""

    def step(pair: Any) -> Any:
        return pair[0] - 1, body(*pair)

    return jax.lax.while_loop(lambda pair: pair[0] > 0, step, (jnp.int32(condition), carried))[1]
