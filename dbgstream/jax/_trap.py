"""The public `trap`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from .._adapt import driver_of, log
from .._core.errors import InvalidArgument, Unsupported
from .._core.events import check_choice
from .._core.policies import POLICIES, Policy
from .._core.symptom import check_kinds
from .._publish import SyncPublisher
from . import _compat

F = TypeVar("F", bound=Callable[..., Any])


def trap(
    step: F,
    dbg: SyncPublisher,
    *,
    on_fault: Policy = "continue",
    vitals: bool = True,
    skip_spikes: bool = False,
    mute: str | Iterable[str] = (),
) -> F:
    """Returns `step`, a function of `jax.jit` or `nnx.jit`, checked for NaN and infinity.

    Each call that takes a gradient is a step. Its Flax layers, weights and gradients can be
    watched by name. `vitals` keeps a history and reports symptoms, but for the kinds in `mute`.
    `skip_spikes` also drops updates far outside the recent range. The options hold for all the
    JAX steps of `dbg`. A function of `nnx.jit` is changed in place.
    """
    if not isinstance(dbg, SyncPublisher):
        raise InvalidArgument(
            f"trap takes the result of dbgstream.connect_sync(), not a {type(dbg).__name__}"
        )
    check_choice("on_fault", on_fault, POLICIES)
    muted, inner = check_kinds(mute), getattr(step, "jitted_fn", step)
    if not _compat.is_jitted(inner):
        raise InvalidArgument(
            f"trap takes the result of jax.jit or nnx.jit, not a {type(step).__name__}: "
            "write trap(jax.jit(step), dbg)"
        )
    try:
        _compat.check_version_for_steps()
    except Unsupported as error:
        log.warning("%s: dbgstream.jax.trap does nothing", error)
        return step
    from ._steps.jitted import Jitted

    driver = driver_of(dbg, "jax")
    driver.configure(on_fault, vitals=vitals, skip_spikes=skip_spikes, mute=muted)

    # A function of its own, since JAX may have a trace of this one that has no marks.
    @functools.wraps(inner, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return cast(Any, inner).__wrapped__(*args, **kwargs)

    trapped = Jitted(_compat.jit(function, **_compat.options_of(inner)), lambda: driver)
    if inner is step:
        return cast(F, trapped)
    step.jitted_fn = trapped  # type: ignore[attr-defined]
    return step
