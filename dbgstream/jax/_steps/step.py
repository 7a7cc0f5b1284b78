"""Runs a jitted function that takes a gradient or calls Flax layers, under the trap and watches.

The function's Python runs once for each signature, as it does without dbgstream. Its marked jaxpr
is then traced again into each variant that is needed, inside a `jit` with the same options.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._adapt import Driver, never_raises
from ..._adapt.guard import log_failure
from ..._core.errors import Unsupported
from .. import _compat
from .checks import CheckedStep
from .copies import Copier
from .evaluations import start_check
from .layers import marking
from .names import leaves_with_paths
from .plan import Plan
from .sampling import Sampler
from .verdicts import Run, every, verdicts_of
from .watches import Watches, tapped

_MOST_VARIANTS = 8


class Variant(NamedTuple):
    checks: bool
    copies: bool  # what it donates, at a fault
    skips: bool  # on the device, so that the host need not wait
    taps: frozenset[str]


class _Call(threading.local):
    arguments: Any = None  # of the call in progress
    has_traced = False


_call = _Call()


def plan_of(jitted: Any, args: Any, kwargs: Any, known: dict[Any, Plan]) -> Plan:
    with marking():
        traced = jitted.trace(*args, **kwargs)
    if traced.jaxpr not in known:
        named = _compat.named_arguments(jitted, args, kwargs)
        paths = [(name, *path[1:]) for name, tree in named for path, _ in leaves_with_paths([tree])]
        if len(paths) != len(traced.jaxpr.in_avals) or _compat.has_references(traced.jaxpr):
            raise Unsupported("it takes or closes over a mutable array")
        known[traced.jaxpr] = Plan(traced, paths)
    return known[traced.jaxpr]


def _masks_among(plan: Plan, arguments: list[Any]) -> frozenset[str]:
    weights = {name: arguments[at] for name, at in plan.weights.items() if at is not None}
    weights = {name: x for name, x in weights.items() if np.size(x) > 1 and np.isrealobj(x)}
    with jax.transfer_guard("allow"), jax.debug_infs(False):
        lowest = jax.device_get(_lowest(weights))
    return frozenset(name for name, each in lowest.items() if each == -np.inf)


@_compat.jit
def _lowest(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: each.min() for name, each in arrays.items()}


class Step:
    """`plans` has that of the first call, which is about to be made with `args` and `kwargs`."""

    def __init__(
        self, jitted: Any, driver: Driver, plans: dict[Any, Plan], args: Any, kwargs: Any
    ) -> None:
        self.name: str = getattr(jitted, "__name__", "the step")
        self._jitted, self._driver, self._plans = jitted, driver, plans
        self._options = _compat.options_of(jitted)
        self._donates = _compat.donates(jitted)
        self._verdicts, self._watches = verdicts_of(driver), Watches(driver.publisher)
        self._variants: dict[Variant, Callable[..., Any]] = {}
        self._samplers: dict[Plan, Sampler | None] = {}
        self._offered: set[Plan] = set()
        self._trains = self._is_broken = self._watches_inside = False
        (plan,) = plans.values()
        self._masks = _masks_among(plan, self._leaves(args, kwargs))
        self._offer(plan)

    def __call__(self, args: Any, kwargs: Any) -> Any:
        driver, verdicts, watches = self._driver, self._verdicts, self._watches
        if self._is_broken or driver not in every:
            return self._jitted(*args, **kwargs)
        if self._donates:
            verdicts.release()
        step = verdicts.begin_step(self._trains)
        watches.poll()
        wants_sample = self._trains and verdicts.wants_sample()
        sample = (
            self._look_first(args, kwargs, wants_sample) if wants_sample or watches.open else None
        )
        taps = watches.open if watches.pausing or self._watches_inside else frozenset[str]()
        # A healthy step may be undone too: as a spike, or from a breakpoint.
        keeps_all = driver.acts and bool(taps or driver.skips_spikes)
        waits = keeps_all or bool(taps) or driver.policy in ("pause", "stop")
        variant = Variant(
            checks=driver.policy is not None or driver.has_vitals,
            copies=driver.policy is not None and self._donates and not keeps_all,
            skips=driver.policy == "skip" and not waits,
            taps=taps,
        )
        arguments = self._leaves(args, kwargs) if self._trains else None
        if arguments is not None and keeps_all and self._donates:
            arguments = [each.copy() if isinstance(each, jax.Array) else each for each in arguments]
        _call.arguments, _call.has_traced = (args, kwargs), False
        try:
            results, report, (plan, copier) = self._compiled(variant)(*args, **kwargs)
        except Exception as error:
            if not _call.has_traced:  # the job's own
                raise
            failure = error
        else:
            if taps:
                jax.effects_barrier()
            if plan.trains:
                verdicts.count(step)
            elif driver.policy is not None and jax.process_count() == 1:
                report, waits = start_check(plan, results), False
            if report is None:
                return results
            kept = self._kept(plan, arguments or self._leaves(args, kwargs), keeps_all)
            run = Run(step, plan, self.name, report, copier, kept, sample=sample)
            verdicts.add(run)
            if not waits:
                return results
            run.results = results
            verdicts.settle()
            return run.results
        finally:
            _call.arguments = None
        return self._give_up(failure, args, kwargs)

    def _give_up(self, error: Exception, args: Any, kwargs: Any) -> Any:
        results = self._jitted(*args, **kwargs)  # if this raises too, the fault was the job's
        self._is_broken = True
        log_failure("a JAX step", error)
        text = f"{self.name} is neither checked nor watched: it could not be compiled with checks."
        self._driver.missed(text)
        self._driver.notice(text)
        return results

    def _leaves(self, args: Any, kwargs: Any) -> list[Any]:
        leaves: list[Any] = jax.tree.leaves(_compat.traced_arguments(self._jitted, args, kwargs))
        return leaves

    def _kept(self, plan: Plan, arguments: list[Any], keeps_all: bool) -> list[Any]:
        """A loader may fill its array again before the step is judged."""
        kept = [each.copy() if type(each) is np.ndarray else each for each in arguments]
        for at in () if keeps_all else plan.donated:
            kept[at] = None
        return kept

    @never_raises
    def _look_first(self, args: Any, kwargs: Any, wants_sample: bool) -> tuple[Sampler, Any] | None:
        """Runs the programs beside the step, while its arguments are still there."""
        try:
            plan = plan_of(self._jitted, args, kwargs, self._plans)
        except Exception:  # the step itself is about to raise it
            return None
        self._offer(plan)
        self._watches.poll()
        arguments = self._leaves(args, kwargs)
        if self._watches.open and not (self._watches.pausing or self._watches_inside):
            self._watches_inside = True  # unless they can run beside it
            if jax.process_count() == 1:
                try:
                    self._watches.run_beside(plan, arguments)
                    self._watches_inside = False
                except Unsupported:
                    pass
        return self._sample(plan, arguments) if wants_sample and plan.trains else None

    def _sample(self, plan: Plan, arguments: list[Any]) -> tuple[Sampler, Any] | None:
        sampler = self._samplers.get(plan)
        if sampler is None and plan in self._samplers:
            return None
        self._samplers[plan] = None  # for good, if anything below fails
        try:
            if jax.process_count() > 1:
                raise Unsupported("it runs on several hosts, which would sample different steps")
            if not plan.is_marked:
                raise Unsupported("its gradient is taken by jax.vjp, or in shard_map or a branch")
            sampler = sampler or Sampler(plan)
        except Unsupported as error:
            self._driver.unseen(f"The layers and weights of {self.name} were not judged: {error}.")
            return None
        with jax.debug_nans(False), jax.debug_infs(False):
            table = sampler.program(arguments)
        self._samplers[plan] = sampler
        return sampler, table

    def _offer(self, plan: Plan) -> None:
        if plan not in self._offered:
            self._offered.add(plan)
            self._trains |= plan.trains
            plan.masks = self._masks
            if plan.trains and plan.handed_out and not plan.learned:
                self._driver.missed(
                    f"{self.name} returns its gradients. Each update shows only in its next call, "
                    "so the last one was not checked."
                )
            self._watches.offer(plan.offered())

    def _compiled(self, variant: Variant) -> Callable[..., Any]:
        if variant not in self._variants:

            @functools.wraps(self._jitted, updated=())
            def traced(*args: Any, **kwargs: Any) -> Any:
                return self._trace(variant, args, kwargs)

            if len(self._variants) >= _MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
            results = self._options["out_shardings"], None, None
            self._variants[variant] = _compat.jit(
                traced, **self._options | {"out_shardings": results}
            )
        return self._variants[variant]

    def _trace(self, variant: Variant, args: Any, kwargs: Any) -> Any:
        _call.has_traced = True
        plan = plan_of(self._jitted, args, kwargs, self._plans)
        self._offer(plan)
        publisher = self._driver.publisher
        closed, arguments = tapped(
            plan, plan.closed, self._leaves(args, kwargs), variant.taps, publisher
        )
        if not (plan.trains and variant.checks):
            return (
                plan.result_tree.unflatten(_compat.evaluate(closed, arguments)),
                None,
                (plan, None),
            )
        copier = None
        if variant.copies:
            actual = [getattr(each, "sharding", None) for each in self._leaves(*_call.arguments)]
            shardings = [a or b for a, b in zip(plan.in_shardings, actual, strict=True)]
            copier = Copier(plan.closed.in_avals, shardings, is_needed=variant.skips)
        checked = CheckedStep(plan, closed, arguments, variant.skips, copier)
        return plan.result_tree.unflatten(checked.results), checked.report, (plan, copier)
