"""What is compiled into a step: its check, a copy of a failed step's arguments, and the skip.

The check comes between the gradients and the update. Only so can a step that donates its state
still have the old one at a fault, with no second copy.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._capture import Setting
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


# Squares of float32 overflow from 1e19. Scaled by this they last to 1e28, and down to 1e-10.
_SHRINK = 2.0**-30


def wide(x: Any) -> Any:
    x = abs(x) if jnp.iscomplexobj(x) else jnp.asarray(x)
    return x if x.dtype.itemsize > 2 else x.astype(jnp.float32)


def _squares(x: Any) -> Any:
    return jnp.sum(jnp.square(wide(x) * _SHRINK)).astype(jnp.float32)


def _is_bad(values: Sequence[Any]) -> Any:
    """`x * 0` is NaN exactly where `x` is not finite, and sums are what XLA does fastest."""
    return jnp.isnan(sum((jnp.sum(wide(x) * 0).astype(jnp.float32) for x in values), 0.0))


def _any(*flags: Any) -> Any:
    return functools.reduce(operator.or_, flags, jnp.bool_(False))


def _is_checked(eqn: Any) -> bool:
    mark = mark_of(eqn)
    return mark is not None and mark.role in (Role.LOSS, Role.GRADIENT)


def _observe(eqn: Any, results: list[Any], _: Setting) -> tuple[Role, Any]:
    role = eqn.params["mark"].role
    return role, wide(results[0]).mean() if role is Role.LOSS else _squares(results[0])


class CheckedStep:
    """Traces one step. `keep(alarm)` copies its arguments at an alarm, and returns tickets."""

    def __init__(
        self,
        plan: Plan,
        closed: Any,
        arguments: Sequence[Any],
        skips: bool,
        keep: Callable[[Any], Any] | None,
    ) -> None:
        self._plan, self._arguments, self._skips, self._keep = plan, list(arguments), skips, keep
        is_checked = _is_checked if plan.is_marked else lambda _: False
        self._walk = walk = Walk(closed, arguments, _observe, is_checked)
        equations = walk.jaxpr.eqns
        marked = [at for at, e in enumerate(equations) if is_checked(e) or holds(e, is_checked)]
        # What the job makes of bad gradients is known only after its update.
        is_early = plan.is_marked and not (skips and plan.survey.repairs_gradient)
        cut = marked[-1] + 1 if is_early else len(equations)
        walk.run(equations[:cut])
        loss, norm, scale, bad_loss, bad_gradient = self._read_pass()
        bad_buffer = self._spoils_buffers()
        if is_early:
            drops = alarm = _any(bad_loss, bad_gradient, bad_buffer)
            tickets = self._take_copy(alarm)
            self._update(equations[cut:], drops)
            bad_update = self._spoils_update()
        else:
            bad_update = self._spoils_update()
            drops = _any(bad_loss, bad_buffer, bad_update)
            tickets = self._take_copy(drops | bad_gradient)
        self.results = walk.results()
        if skips:
            self._put_back(drops)
        rate = next((r for r in map(plan.rate_of, plan.weights) if r is not None), None)
        rate = jnp.nan if rate is None else abs(walk.read(rate))
        numbers = [loss, norm, scale, rate, bad_loss, bad_gradient, bad_buffer, bad_update]
        numbers += [drops & skips, *tickets]
        self.report = jnp.stack([jnp.asarray(each).astype(jnp.float32) for each in numbers])

    def _read_pass(self) -> tuple[Any, Any, Any, Any, Any]:
        plan, walk = self._plan, self._walk
        losses = [each.mean() for role, each in walk.observed if role is Role.LOSS]
        squares = [each.mean() for role, each in walk.observed if role is Role.GRADIENT]
        if not plan.is_marked and plan.returned_loss is not None:
            losses = [walk.read(walk.jaxpr.outvars[plan.returned_loss])]
        total, scale = jnp.asarray(sum(squares, 0.0)), jnp.nan
        norm = jnp.sqrt(total) / _SHRINK
        if plan.scaling and plan.is_marked:
            scale, losses[0] = map(walk.read, plan.scaling)
            norm /= wide(scale)
        loss = losses[0] if losses else jnp.nan
        return loss, norm, scale, _is_bad(losses), ~jnp.isfinite(total)

    def _spoils_buffers(self) -> Any:
        """A buffer may hold infinities on purpose, as the best loss so far does at first."""
        plan, walk = self._plan, self._walk
        known = [at for at in plan.buffers if walk.jaxpr.outvars[at] in walk.values]
        old = [self._arguments[plan.state[at]] for at in known]
        new = [walk.read(walk.jaxpr.outvars[at]) for at in known]
        pairs = zip(old, new, strict=True)
        return _is_bad([jnp.where(jnp.isfinite(a), b, 0) for a, b in pairs])

    def _spoils_update(self) -> Any:
        """Bad moments spoil the weights in the same step, and so need no look of their own."""
        plan = self._plan
        results = list(plan.new_weights.values()) or [*plan.learned, *plan.handed_out]
        return _is_bad([self._walk.read(self._walk.jaxpr.outvars[at]) for at in results])

    def _take_copy(self, alarm: Any) -> Sequence[Any]:
        if self._keep is None:
            return ()
        tickets = self._keep(alarm)
        # XLA copies an argument that it cannot show to be read before it is overwritten. This
        # choice is never taken, and makes the update wait for the copy to the host.
        for at in map(self._plan.state.__getitem__, self._plan.learned):
            var, value = self._walk.jaxpr.invars[at], self._arguments[at]
            value = jax.lax.select(tickets[0] < 0, jnp.zeros_like(value), value)
            self._walk.values[var] = self._arguments[at] = value
        return list(tickets)

    def _update(self, equations: Sequence[Any], drops: Any) -> None:
        """Each new value is chosen before anything reads it, which lets XLA update in place."""
        walk, plan = self._walk, self._plan
        waiting = {walk.jaxpr.outvars[at]: at for at in plan.learned} if self._skips else {}
        self._chosen: set[int] = set()
        for eqn in equations:
            walk.run([eqn])
            for var in waiting.keys() & eqn.outvars:
                walk.values[var] = self._old_if(drops, waiting[var], walk.values[var])
                self._chosen.add(waiting[var])

    def _put_back(self, drops: Any) -> None:
        for at in self._plan.changed.keys() - getattr(self, "_chosen", ()):
            self.results[at] = self._old_if(drops, at, self.results[at])
        for at in self._plan.handed_out:
            new = self.results[at]
            self.results[at] = jax.lax.select(drops, jnp.zeros_like(new), new)

    def _old_if(self, drops: Any, result: int, new: Any) -> Any:
        old = self._arguments[self._plan.state[result]]
        if old.dtype != new.dtype:
            old = old.astype(new.dtype)
        return jax.lax.select(drops, old, new)
