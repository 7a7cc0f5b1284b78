"""Traces a jaxpr again, equation by equation, and carries observations out of its loops."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax

from .. import _compat
from .._capture import Setting

# Given an equation and its results, returns a key and an array to carry out, or None.
Observe = Callable[[Any, list[Any], Setting], tuple[Hashable, Any] | None]


class Walk:
    """`observed` gets one more leading axis for each scan that an observation was inside."""

    def __init__(
        self,
        closed: Any,
        operands: Sequence[Any],
        observe: Observe,
        is_wanted: Callable[[Any], bool],
        setting: Setting | None = None,
    ) -> None:
        self.jaxpr, constants = _compat.opened(closed)
        self.values = dict(zip(self.jaxpr.invars, operands, strict=True))
        self.values.update(zip(self.jaxpr.constvars, constants, strict=True))
        self.observed: list[tuple[Hashable, Any]] = []
        self._observe, self._is_wanted, self._setting = observe, is_wanted, setting or Setting()

    def read(self, atom: Any) -> Any:
        return atom.val if _compat.is_literal(atom) else self.values[atom]

    def has(self, atom: Any) -> bool:
        return _compat.is_literal(atom) or atom in self.values

    def run(self, equations: Iterable[Any]) -> None:
        for eqn in equations:
            operands, setting = [*map(self.read, eqn.invars)], self._setting.enter(eqn)
            if not (_compat.can_open(eqn) and holds(eqn, self._is_wanted)):
                results = _compat.bind(eqn, operands)
                if self._is_wanted(eqn) and (seen := self._observe(eqn, results, setting)):
                    self.observed.append(seen)
            elif eqn.primitive.name == "scan":
                results = self._scan(eqn, operands, setting)
            else:
                results, observed = self._inside(eqn.params["jaxpr"], operands, setting)
                self.observed += observed
            self.values.update(zip(eqn.outvars, results, strict=True))

    def results(self) -> list[Any]:
        return [*map(self.read, self.jaxpr.outvars)]

    def _inside(
        self, closed: Any, operands: Sequence[Any], setting: Setting
    ) -> tuple[list[Any], list[tuple[Hashable, Any]]]:
        walk = Walk(closed, operands, self._observe, self._is_wanted, setting)
        walk.run(walk.jaxpr.eqns)
        return walk.results(), walk.observed

    def _scan(self, eqn: Any, operands: list[Any], setting: Setting) -> list[Any]:
        given, keys = eqn.params, list[Hashable]()
        fixed, carried = given["num_consts"], given["num_carry"]

        def body(carry: list[Any], parts: list[Any]) -> Any:
            inner = [*operands[:fixed], *carry, *parts]
            results, observed = self._inside(given["jaxpr"], inner, setting)
            keys[:] = [key for key, _ in observed]
            return results[:carried], (results[carried:], [each for _, each in observed])

        carry, (stacked, observed) = jax.lax.scan(
            body,
            operands[fixed : fixed + carried],
            operands[fixed + carried :],
            **{key: given[key] for key in ("length", "reverse", "unroll")},
        )
        self.observed += zip(keys, observed, strict=True)
        return [*carry, *stacked]


def holds(eqn: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Whether a wanted equation is inside this one, at any depth."""
    inner = (each for jaxpr in _compat.jaxprs_in(eqn) for each in jaxpr.eqns)
    return any(is_wanted(each) or holds(each, is_wanted) for each in inner)


def rewritten(
    closed: Any, change: Callable[[Any, Setting], Any | None], setting: Setting | None = None
) -> Any:
    """A copy in which `change` has replaced each innermost equation, or dropped it with None."""
    jaxpr, _ = _compat.opened(closed)
    equations = []
    for eqn in jaxpr.eqns:
        inner = (setting or Setting()).enter(eqn)
        if _compat.jaxprs_in(eqn):
            new = _compat.with_jaxprs(eqn, lambda each: rewritten(each, change, inner))  # noqa: B023
        else:
            new = change(eqn, inner)
        equations += [] if new is None else [new]
    is_same = [*map(id, equations)] == [*map(id, jaxpr.eqns)]
    return closed if is_same else _compat.with_equations(closed, equations)
