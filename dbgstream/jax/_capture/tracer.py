"""Looks at the result of each equation of a replay, and notes those that are not finite."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ..._core import frameworks, limits
from ..._core.dtypes import Array
from ..._core.finding import Exhibit, Operand, Pass
from ..._diagnose.record import LOSS, Op, Origin, Scope
from .flow import ELEMENTWISE, PLUMBING, Bad, Call, Code, codes_of
from .places import Place, Setting

_OPERAND_BYTES = limits.GIB
_MOST_OPERANDS = 4
_OPTIMIZER = Scope("the optimizer")


@dataclass(eq=False, slots=True)
class Cell:
    """A tensor of the replay, and what it was computed from."""

    value: Any
    bad: Bad | None = None
    from_data: bool = False
    from_weights: bool = False
    from_gradient: bool = False
    row_axis: int | None = None
    is_number: bool = False  # written out in the code
    # The calls that made it and that last read it, by which a backward op finds its forward op.
    maker: Call | None = None
    reader: Call | None = None
    parts: Sequence["Cell"] = ()  # if a scan has stacked it


class Tracer:
    def __init__(self, batch_rows: int) -> None:
        self._batch_rows = batch_rows
        self._flow: list[Bad] = []
        self._calls: dict[tuple[Place, str], list[Call]] = {}
        self._call: Call | None = None
        self._room = _OPERAND_BYTES
        # Where bad values were results of an op. The others were computed for its derivative.
        self._results: set[tuple[Place, str, str]] = set()

    def given(self, name: str, value: Any, origin: Origin) -> Cell:
        is_data = origin is Origin.DATA
        cell = Cell(value, from_data=is_data, from_weights=not is_data)
        if is_data and np.shape(value)[:1] == (self._batch_rows,):
            cell.row_axis = 0
        if bad := self._note(cell):
            bad.origin, bad.name, bad.exhibit = origin, name, _exhibit(name, value)
        return cell

    def constant(self, value: Any, is_number: bool = False) -> Cell:
        cell = Cell(value, is_number=is_number)
        if bad := self._note(cell):
            bad.is_constant = not np.ndim(value)
            bad.origin, bad.name = Origin.DATA, "an array that the step closes over"
            bad.exhibit = _exhibit(bad.name, value)
        return cell

    def see(
        self, eqn: Any, operands: list[Cell], values: list[Any], setting: Setting, place: Place
    ) -> list[Cell]:
        call = self._enter(eqn.primitive.name, operands, setting, place)
        results = [self._result(eqn, operands, value, setting, call) for value in values]
        for cell in results:
            if bad := self._note(cell):
                self._explain(bad, cell, eqn.primitive.name, operands, setting, call)
                bad.parameters = eqn.params
        return results

    def see_if_finite(
        self, eqn: Any, operands: list[Cell], values: list[Any], setting: Setting, place: Place
    ) -> list[Cell] | None:
        """For a function of JAX's, whose insides matter only if a result is bad."""
        call = self._enter("", operands, setting, place)
        if any(_codes(value) is not None for value in values):
            return None
        return [self._result(eqn, operands, value, setting, call) for value in values]

    def part(self, whole: Cell, index: int, setting: Setting, place: Place) -> Cell:
        """What one iteration of a scan takes."""
        if whole.parts:
            return whole.parts[index]
        value = jax.lax.dynamic_index_in_dim(whole.value, index, keepdims=False)
        row_axis = whole.row_axis - 1 if whole.row_axis else None
        cell = replace(whole, value=value, bad=None, row_axis=row_axis)
        if bad := self._note(cell):
            self._explain(bad, cell, "scan", [whole], setting, _scan_call(setting, place))
        return cell

    def stack(self, parts: Sequence[Cell], setting: Setting, place: Place) -> Cell:
        values = [each.value for each in parts]
        is_plain = not jax.dtypes.issubdtype(values[0].dtype, jax.dtypes.extended)
        cell = _derived(np.stack(values) if is_plain else jax.numpy.stack(values), parts)
        cell.parts = parts
        cell.row_axis = None if parts[0].row_axis is None else parts[0].row_axis + 1
        if bad := self._note(cell):
            self._explain(bad, cell, "scan", parts, setting, _scan_call(setting, place))
        return cell

    def use(self, cells: Sequence[Cell], call: Call | None) -> None:
        """The forward pass has taken these out of the calls that made them."""
        due = [cell.bad for cell in cells if cell.bad and cell.bad.call is not call]
        seen = set(due)
        while due:
            bad = due.pop()
            if bad.call is not None:
                self._results.add((bad.call.place, bad.call.scope.module, bad.primitive))
                inner = {
                    each
                    for each in bad.inputs.values()
                    if each.call is bad.call or bad.primitive == "scan"
                }
                due += inner - seen
                seen |= inner

    def finish(self) -> list[Bad]:
        """All that was bad, in order."""
        for bad in self._flow:
            if bad.op is None or bad.call is None or bad.op.pass_ != "forward":
                continue
            if (bad.call.place, bad.call.scope.module, bad.primitive) not in self._results:
                bad.op.pass_ = "backward"  # JAX works out derivatives during the forward pass
        return self._flow

    def _enter(self, primitive: str, operands: list[Cell], setting: Setting, place: Place) -> Call:
        scope = _scope_of(setting)
        calls = self._calls.setdefault((place, scope.module), [])
        if setting.is_backward and calls:
            own = [call for cell in operands for call in (cell.reader, cell.maker) if call in calls]
            in_step = [call for call in calls if call.iterations == setting.iterations]
            return (own or in_step[::-1] or calls)[0]
        call = self._call
        if not (call and calls and call is calls[-1] and call.iterations == setting.iterations):
            call = self._call = Call(place, scope, setting.iterations)
            if not setting.is_backward:
                calls.append(call)
        if place.function and not call.operands:
            call.operands = self._keep(operands)
        if primitive and (not call.primitive or call.primitive in PLUMBING):
            call.primitive = primitive
            if not place.function:
                call.operands = self._keep(operands)
        if not setting.is_backward:
            self.use(operands, call)
            for cell in operands:
                cell.reader = call
        return call

    def _keep(self, operands: list[Cell]) -> list[tuple[Operand, Array | None]]:
        kept = []
        for cell in operands[:_MOST_OPERANDS]:
            value, array = cell.value, None
            if _is_numeric(value) and value.nbytes <= self._room:
                array = np.asarray(value)
                self._room -= array.nbytes
            kept.append((Operand("" if cell.is_number else str(value.dtype), value.shape), array))
        return kept

    def _result(
        self, eqn: Any, operands: list[Cell], value: Any, setting: Setting, call: Call
    ) -> Cell:
        cell = _derived(value, operands)
        cell.from_gradient |= setting.is_backward
        cell.maker = call
        axes = [axis for axis, size in enumerate(np.shape(value)) if size == self._batch_rows]
        for position, operand in enumerate(operands):
            if operand.row_axis is not None and axes and cell.row_axis is None:
                cell.row_axis = _row_axis(eqn, position, operand.row_axis, axes)
        return cell

    def _note(self, cell: Cell) -> Bad | None:
        codes = _codes(cell.value)
        if codes is not None:
            cell.bad = Bad(codes, len(self._flow), row_axis=cell.row_axis)
            if not (codes == Code.NAN).any() and not (codes == Code.POS_INF).any():
                is_hidden = codes == Code.NEG_INF
                rest = np.asarray(cell.value)[~is_hidden]
                cell.bad.is_mask = bool(rest.size) and not rest.any()
            self._flow.append(cell.bad)
        return cell.bad

    def _explain(
        self,
        bad: Bad,
        cell: Cell,
        primitive: str,
        operands: Sequence[Cell],
        setting: Setting,
        call: Call,
    ) -> None:
        pass_: Pass = "backward" if setting.is_backward else "forward"
        scope = call.scope
        if cell.from_gradient and pass_ == "forward" and not setting.is_differentiated:
            pass_, scope = "update", _OPTIMIZER
        bad.op = Op("", scope, pass_, call.place.line, position=bad.position)
        bad.op.prepares_data = cell.from_data and not cell.from_weights and setting.layer is None
        bad.call, bad.primitive = call, primitive
        bad.inputs = {position: each.bad for position, each in enumerate(operands) if each.bad}
        if primitive == "select_n":
            bad.chosen = np.asarray(operands[0].value)
        if _is_new(bad):
            bad.exhibit = _exhibit("", cell.value)


def _is_new(bad: Bad) -> bool:
    """Whether some element is bad in a way that no operand's was."""
    sources = [each.codes for each in bad.inputs.values() if not each.is_constant]
    for kind in ([Code.NAN], [Code.POS_INF, Code.NEG_INF]):
        unexplained = np.isin(bad.codes, kind)
        for codes in sources:
            had = np.isin(codes, kind)
            unexplained = unexplained & ~(had if bad.primitive in ELEMENTWISE else had.any())
        if unexplained.any():
            return True
    return False


def _row_axis(eqn: Any, position: int, before: int, candidates: list[int]) -> int | None:
    """Where the rows of the batch are in a result, if they were along `before` in an operand."""
    name, given = eqn.primitive.name, eqn.params
    if name == "transpose":
        return list(given["permutation"]).index(before)
    if name == "broadcast_in_dim":
        return int(given["broadcast_dimensions"][before])
    if name == "dot_general" and before in given["dimension_numbers"][0][position]:
        return None
    if name.startswith("reduce_") and before in given.get("axes", ()):
        return None
    return before if before in candidates else candidates[0]


def _derived(value: Any, operands: Sequence[Cell]) -> Cell:
    return Cell(
        value,
        from_data=any(each.from_data for each in operands),
        from_weights=any(each.from_weights for each in operands),
        from_gradient=any(each.from_gradient for each in operands),
    )


def _scope_of(setting: Setting) -> Scope:
    iteration = setting.iterations[-1] if setting.iterations else None
    return (setting.layer or Scope(LOSS))._replace(iteration=iteration)


def _scan_call(setting: Setting, place: Place) -> Call:
    return Call(place._replace(function="scan"), _scope_of(setting), setting.iterations)


def _is_numeric(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, np.number) or value.dtype == bool)


def _codes(value: Any) -> Array | None:
    if not hasattr(value, "dtype") or not jax.dtypes.issubdtype(value.dtype, np.inexact):
        return None
    return codes_of(np.asarray(value))


def _exhibit(name: str, value: Any) -> Exhibit:
    array = np.asarray(value)
    return Exhibit(name, array.dtype.name, array.shape, frameworks.summarize(array))
