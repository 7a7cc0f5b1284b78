"""Turns the marks whose gates are open into taps.

A watch runs in a program beside the step, and so cannot change its results. A breakpoint may
edit, and is compiled into the step.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import jax

from ..._core.errors import Error
from ..._core.events import Name
from ..._publish import SyncPublisher
from .. import _compat
from .._capture import Setting
from .._primitives import tap_leaf
from .._site import Site
from .aside import without_effects
from .marks import mark_of
from .plan import Plan
from .walk import rewritten

_MOST_PROGRAMS = 4


def tapped(
    plan: Plan,
    closed: Any,
    arguments: Sequence[Any],
    names: Collection[str],
    dbg: SyncPublisher,
    only_observes: bool = False,
) -> tuple[Any, list[Any]]:
    """The jaxpr and its arguments. A weight is tapped as an argument, so that its edit lasts."""
    arguments, inside = list(arguments), set(names)
    for name, at in plan.weights.items():
        if name in names and at is not None:
            arguments[at] = tap_leaf(Site(name, dbg, only_observes), arguments[at])
            inside.remove(name)

    def change(eqn: Any, setting: Setting) -> Any:
        mark = mark_of(eqn)
        if mark is None or mark.name not in inside or setting.is_recomputed:
            return eqn
        return _compat.with_site(eqn, Site(mark.name, dbg, only_observes))

    return rewritten(closed, change) if inside else closed, arguments


class Watches:
    """Of one jitted function. `open` and `pausing` are brought up to date by `poll`."""

    def __init__(self, dbg: SyncPublisher) -> None:
        self.open = self.pausing = frozenset[str]()
        self._dbg = dbg
        self._offered: set[str] = set()
        self._epoch: int | None = None
        self._programs: dict[tuple[Plan, frozenset[str]], Callable[..., Any]] = {}

    def offer(self, names: Iterable[Name]) -> None:
        for name in names:
            with suppress(Error):  # a name past a limit
                self._dbg.declare([name])
                self._offered.add(name.name)
        self._epoch = None

    def poll(self) -> None:
        adapter = self._dbg.adapter
        if self._epoch == adapter.epoch:
            return
        self._epoch = adapter.epoch
        self.open = frozenset(filter(adapter.is_wanted, self._offered))
        self.pausing = frozenset(name for name in self.open if Site(name, self._dbg).may_pause(0))

    def run_beside(self, plan: Plan, arguments: Sequence[Any]) -> None:
        """Raises `Unsupported` if the step cannot run twice."""
        names = self.open
        wider = (p for (own, taps), p in self._programs.items() if own is plan and taps >= names)
        program = next(wider, None)
        if program is None:
            closed = without_effects(plan.closed)
            program = _compat.jit(functools.partial(self._taps_alone, plan, closed, names))
            if len(self._programs) >= _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[plan, names] = program
        program(arguments)
        jax.effects_barrier()

    def _taps_alone(self, plan: Plan, closed: Any, names: frozenset[str], arguments: Any) -> None:
        _compat.evaluate(*tapped(plan, closed, arguments, names, self._dbg, only_observes=True))
