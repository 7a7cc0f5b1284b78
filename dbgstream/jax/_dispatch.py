"""Picks, at each call of a compiled function with taps, the program that its gates ask for.

A callback slows JAX's dispatch and stops XLA's fusion even in a branch that is never taken. So
the one trace of such a function is compiled in up to three ways:

- without its taps, which gives the results;
- with nothing but its open taps, which runs beside that;
- whole, in place of both: for a breakpoint, whose edit must reach the results, and for a watch in
  a function that cannot run twice.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import jax

from .._adapt import never_raises
from .._core.errors import Unsupported
from .._publish import SyncPublisher
from . import _compat
from ._capture import Setting
from ._site import Site
from ._steps.aside import without_effects
from ._steps.walk import rewritten

_programs: WeakKeyDictionary[Any, "_Programs | None"] = WeakKeyDictionary()
_followed: WeakSet[SyncPublisher] = WeakSet()
_changes = itertools.count(1)
_MOST_OBSERVERS = 4


def follow_gates(dbg: SyncPublisher) -> None:
    if dbg not in _followed:
        _followed.add(dbg)
        if _install():
            dbg.adapter.on_gates_change(_change_key)


def _change_key() -> None:
    if set_key := _install():
        set_key(next(_changes))


@cache
def _install() -> Callable[[int], None] | None:
    """Returns what makes JAX forget which program it has dispatched, but not what it compiled."""
    if not _compat.OLDEST_FOR_STEPS <= _compat.VERSION <= _compat.NEWEST:
        return None
    set_key = _compat.define_dispatch_key("dbgstream_gates")
    _compat.wrap_dispatch(_choose)
    return set_key


class _Programs:
    """It must not hold the whole jaxpr, which is its weak key."""

    def __init__(self, whole: Any) -> None:
        self.gates: set[tuple[Site, int]] = set()
        self.untapped = rewritten(whole, self._untap)
        self._observers: dict[Hashable, Callable[..., Any]] = {}
        self.repeatable: Any = None  # unless it has effects of its own
        if self.gates:
            with suppress(Unsupported):
                self.repeatable = without_effects(whole, keeps_taps=True)

    def _untap(self, eqn: Any, _: Setting) -> Any:
        if eqn.primitive.name != "dbgstream_tap" or eqn.params["site"].only_observes:
            return eqn
        site, aval = eqn.params["site"], eqn.invars[0].aval
        slots = site.declare(_compat.placement_of(aval), aval)
        self.gates.update((site, slot) for slot in slots)
        return _compat.as_copy(eqn)

    def observer(self, sites: frozenset[Site], shardings: tuple[Any, ...]) -> Callable[..., Any]:
        """Each tap ends a fusion. Without the closed ones, it rounds most like the real program."""
        program = self._observers.get((sites, shardings))
        if program is None:
            closed = rewritten(self.repeatable, partial(_as_observer, sites))

            def observe(*arguments: Any) -> None:
                _compat.evaluate(closed, arguments)

            program = _compat.jit(observe, in_shardings=shardings, keep_unused=True)
            latest = list(self._observers.items())[1 - _MOST_OBSERVERS :]
            self._observers = dict([*latest, ((sites, shardings), program)])
        return program


def _as_observer(sites: frozenset[Site], eqn: Any, _: Setting) -> Any:
    if eqn.primitive.name != "dbgstream_tap":
        return eqn
    if eqn.params["site"] not in sites:
        return _compat.as_copy(eqn)
    return _compat.with_site(eqn, replace(eqn.params["site"], only_observes=True))


@never_raises
def _choose(
    whole: Any, arguments: Sequence[Any], shardings: tuple[Any, ...]
) -> tuple[Any, bool] | None:
    """The jaxpr to run in its place, and whether JAX may keep to that until the gates change."""
    # Hosts whose gates differ must still run the same collectives.
    if not whole.effects or jax.process_count() > 1 or _compat.has_references(whole):
        return None
    if whole not in _programs:
        programs = never_raises(_Programs)(whole)
        _programs[whole] = programs if programs and programs.untapped is not whole else None
    if (chosen := _programs[whole]) is None:
        return None
    wanted = [(site, at) for site, at in chosen.gates if site.dbg.adapter.is_wanted(site.name, at)]
    if not wanted:
        has_rules = any(site.dbg.adapter.triggers(site.name, at) for site, at in chosen.gates)
        return chosen.untapped, not has_rules
    if any(site.may_pause_this_request(at) for site, at in wanted):
        # JAX has other threads wait for the end of the first call under each key.
        _change_key()
    if chosen.repeatable is None or any(site.may_pause(at) for site, at in wanted):
        return None
    chosen.observer(frozenset(site for site, _ in wanted), shardings)(*arguments)
    return chosen.untapped, False
