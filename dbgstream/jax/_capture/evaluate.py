"""Runs a jaxpr one equation at a time, through its calls, branches and loops."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..._core.errors import Unsupported
from .. import _compat
from .places import Place, Setting, is_jax_function, place_of
from .tracer import Cell, Tracer

_MOST_SECONDS = 120
# These give back what they are given.
_IDENTITIES = frozenset(
    {"dbgstream_tap", "dbgstream_tangent", "dbgstream_mark", "name", "sharding_constraint"}
    | {"device_put", "optimization_barrier"}
)


class Evaluator:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._deadline = time.monotonic() + _MOST_SECONDS
        self.marks: list[tuple[Any, Cell]] = []  # of what was marked, in order

    def run(
        self, closed: Any, operands: Sequence[Cell], setting: Setting, place: Place | None = None
    ) -> list[Cell]:
        """`place` is that of the call, inside one of JAX's own functions."""
        jaxpr, constants = _compat.opened(closed)
        cells = dict(zip(jaxpr.invars, operands, strict=True))
        cells.update(zip(jaxpr.constvars, map(self._tracer.constant, constants), strict=True))
        last_use = {id(var): eqn for eqn in jaxpr.eqns for var in eqn.invars}
        last_use.update({id(var): None for var in jaxpr.outvars})

        def read(var: Any) -> Cell:
            if _compat.is_literal(var):
                return self._tracer.constant(np.asarray(var.val, var.aval.dtype), is_number=True)
            return cells[var]

        for eqn in jaxpr.eqns:
            if time.monotonic() > self._deadline:
                raise Unsupported(f"op by op it takes more than {_MOST_SECONDS} seconds")
            results = self._equation(eqn, [*map(read, eqn.invars)], setting.enter(eqn), place)
            cells.update(zip(eqn.outvars, results, strict=True))
            for var in eqn.invars:
                if last_use[id(var)] is eqn and not _compat.is_literal(var):
                    cells.pop(var, None)
        return [*map(read, jaxpr.outvars)]

    def _equation(
        self, eqn: Any, operands: list[Cell], setting: Setting, place: Place | None
    ) -> list[Cell]:
        name, given = eqn.primitive.name, eqn.params
        if name == "dbgstream_mark":
            self._tracer.use(operands, None)
            self.marks.append((given["mark"], operands[0]))
        if name in _IDENTITIES:
            return operands
        if name == "scan":
            return self._scan(eqn, operands, setting, place)
        if name == "while":
            return self._while(eqn, operands, setting, place)
        if name == "cond":
            branch = given["branches"][int(operands[0].value)]
            return self.run(branch, operands[1:], setting, place)
        body = _compat.called_jaxpr(eqn)
        if body is not None and (place or not is_jax_function(_compat.opened(body)[0])):
            return self.run(body, operands, setting, place)
        if _compat.has_effects(eqn):
            if not eqn.outvars:  # it prints, and has done so
                return []
            raise Unsupported(f"its {name} has effects, which would happen twice")
        values = _compat.bind(eqn, [each.value for each in operands])
        place = place or place_of(eqn)
        if body is None:
            return self._tracer.see(eqn, operands, values, setting, place)
        # Tracebacks inside JAX's functions are those of whoever called them first.
        place = place._replace(function=place.function or _compat.function_name(body))
        if results := self._tracer.see_if_finite(eqn, operands, values, setting, place):
            return results
        return self.run(body, operands, setting, place)

    def _scan(
        self, eqn: Any, operands: list[Cell], setting: Setting, place: Place | None
    ) -> list[Cell]:
        given, own_place = eqn.params, place or place_of(eqn)
        fixed, carried, length = given["num_consts"], given["num_carry"], given["length"]
        if not length:
            values = _compat.bind(eqn, [each.value for each in operands])
            return self._tracer.see(eqn, operands, values, setting, own_place)
        carry, outputs = operands[fixed : fixed + carried], {}
        for index in range(length)[:: -1 if given["reverse"] else 1]:
            inner = setting._replace(iterations=(*setting.iterations, index))
            parts = [
                self._tracer.part(each, index, inner, own_place)
                for each in operands[fixed + carried :]
            ]
            results = self.run(given["jaxpr"], [*operands[:fixed], *carry, *parts], inner, place)
            carry, outputs[index] = results[:carried], results[carried:]
        columns = zip(*(outputs[index] for index in range(length)), strict=True)
        return [*carry, *(self._tracer.stack(each, setting, own_place) for each in columns)]

    def _while(
        self, eqn: Any, operands: list[Cell], setting: Setting, place: Place | None
    ) -> list[Cell]:
        given = eqn.params
        first, second = given["cond_nconsts"], given["cond_nconsts"] + given["body_nconsts"]
        carry, index = operands[second:], 0
        while True:
            inner = setting._replace(iterations=(*setting.iterations, index))
            (test,) = self.run(given["cond_jaxpr"], [*operands[:first], *carry], inner, place)
            if not np.any(test.value):
                return carry
            new = self.run(given["body_jaxpr"], [*operands[first:second], *carry], inner, place)
            if not np.all(test.value):  # under `vmap`, where some rows have finished
                new = [
                    self._keep_finished(test, *pair, inner, place or place_of(eqn))
                    for pair in zip(carry, new, strict=True)
                ]
            carry, index = new, index + 1

    def _keep_finished(
        self, goes_on: Cell, old: Cell, new: Cell, setting: Setting, place: Place
    ) -> Cell:
        def choose(goes_on: Any, old: Any, new: Any) -> Any:
            rows = jax.lax.broadcast_in_dim(goes_on, old.shape, range(goes_on.ndim))
            return jax.lax.select(rows, new, old)

        jaxpr = jax.make_jaxpr(choose)(goes_on.value, old.value, new.value)
        return self.run(jaxpr, [goes_on, old, new], setting, place)[0]
