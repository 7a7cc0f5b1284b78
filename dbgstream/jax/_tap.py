"""The public `tap`, which lets the job run under a version of JAX that it cannot work with."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import jax

from .._core.errors import InvalidArgument
from .._core.events import check_text
from .._publish import SyncPublisher, connect_sync
from ._callers import follow_calls, publishers
from ._compat import NEWEST, OLDEST, VERSION
from ._dispatch import follow_gates
from ._site import Site

log = logging.getLogger("dbgstream")
T = TypeVar("T")
_RANGE = "dbgstream is tested with JAX {}.{} to {}.{}".format(*OLDEST, *NEWEST)


def tap(name: str, x: T, dbg: SyncPublisher) -> T:
    """Returns `x`, or its edit at a pause. `x` may be any pytree; leaves add `/key` or `/0`.

    Gates switch with no retrace, and a closed tap compiles to nothing. Under `grad`, the
    gradient with respect to the result is tapped as `name/grad`.
    """
    check_text("a name", name)
    if not isinstance(dbg, SyncPublisher):
        raise InvalidArgument(
            f"dbg must come from dbgstream.connect_sync(), since compiled code cannot await; "
            f"it is a {type(dbg).__name__}"
        )
    tap_leaf = _load_primitives()
    if tap_leaf is None:
        return x
    # Compiled code runs after its call has returned, and must not see the next step's number.
    dbg.add_barrier(jax.effects_barrier)
    publishers.add(dbg)
    follow_gates(dbg)

    def tap_at(path: tuple[Any, ...], leaf: Any) -> Any:
        below = jax.tree_util.keystr(path, simple=True, separator="/")
        return tap_leaf(Site(f"{name}/{below}" if path else name, dbg), leaf)

    tapped: T = jax.tree_util.tree_map_with_path(tap_at, x)
    return tapped


@cache
def _load_primitives() -> Callable[[Site, Any], Any] | None:
    """What taps one leaf, or None. Logs one line if this JAX is outside the tested range."""
    found = f"{_RANGE}, and this is {jax.__version__}"
    if VERSION < OLDEST:
        log.warning("%s: dbgstream.jax.tap does nothing", found)
        return None
    try:
        from ._primitives import tap_leaf

        follow_calls()
        if VERSION > NEWEST:
            _compile_a_trial(tap_leaf)
            log.warning("%s: trying it", found)
    except Exception as error:  # JAX's insides have changed
        reason = str(error).partition("\n")[0]
        log.warning("%s: dbgstream.jax.tap does nothing (%s)", found, reason)
        return None
    return tap_leaf


def _compile_a_trial(tap_leaf: Callable[[Site, Any], Any]) -> None:
    """Fails here, where it can be caught, and not later in the job's own compilation."""
    with connect_sync([]) as nobody:
        site = Site("trial", nobody)
        trial = jax.jit(jax.vmap(jax.grad(lambda x: tap_leaf(site, x))))
        trial.lower(jax.ShapeDtypeStruct((2,), "float32"))
