"""A failed step as a replay is given it, and what is known of the data that it held."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from ..._diagnose.record import LOSS, Op, Origin, Scope, Value
from .. import _compat
from .._sites import Model
from . import _values as values
from ._checks import badness
from ._state import Buffer
from ._tape import Entry, Held, Logged, Result, held_by

Given = Result | Held | None
Edit = Callable[[str, Tensor], Tensor]


@dataclass
class Step:
    """What is to be replayed: `entries`, and perhaps a backward pass from `roots`."""

    entries: list[Entry]
    roots: Sequence[Given]
    models: Sequence[Model]
    buffers: Sequence[Buffer] = ()
    # The gradients that the backward pass was given for its roots. None is a forward fault.
    gradients: Sequence[Given] | None = None
    log: Sequence[Logged] = ()
    in_group: bool = False
    first_step: int = 0  # that the trap has checked
    # Gives a module's output as a pause has edited it.
    edit: Edit | None = None
    data: list[Held] = field(init=False)
    is_overwritten: bool = field(init=False)

    def __post_init__(self) -> None:
        loose = [each for each in (*self.roots, *(self.gradients or ())) if isinstance(each, Held)]
        by_module = sorted(self.entries, key=lambda entry: entry.site is None)
        held = [*held_by(by_module), *loose]
        # A call that cannot be replayed keeps its inputs as evidence.
        held += held_by(dict.fromkeys(each.made_by for each in held if each.made_by))
        self.data = [each for each in held if not isinstance(each.tensor, nn.Parameter)]
        names = {id(each.tensor): each.name for each in reversed(self.data) if each.name}
        self.is_overwritten = any(
            each.is_overwritten and not each.is_computed for each in self.data
        )
        self.data = [each for each in self.data if each.is_computed or not each.is_overwritten]
        numbers = itertools.count()
        for each in self.data:
            each.name = each.name or names.setdefault(
                id(each.tensor), f"{LOSS}/data/{next(numbers)}"
            )


def describe_data(held: Held, step: Step) -> Value:
    """Of data that is not finite, with the ops that prepared it as far as they were logged."""
    assert held.tensor is not None
    probes = held.made_by.probes if held.made_by else None
    if probes and (found := probes.value_of(held.probe) if held.probe else probes.last_bad()):
        return found
    name = held.name
    value = values.value_of(held.tensor, badness(held.tensor), name)
    value.origin = Origin.UNSEEN if held.is_computed else Origin.DATA
    # What needs a gradient was computed, and in a pipeline by another rank. So was a gradient.
    is_gradient = any(held is each for each in step.gradients or ())
    if step.in_group and not held.is_computed and (held.requires_grad or is_gradient):
        value.origin = Origin.RANK
        value.name = "the gradient of the output" if is_gradient else name
    elif not held.is_computed:
        _trace_data(value, held.tensor, list(step.log))
    return value


def _trace_data(value: Value, tensor: Tensor, log: list[Logged]) -> None:
    """Gives `value` the latest op that wrote its memory, and so on for that op's operands."""
    pending = [(value, tensor, len(log))]
    while pending:
        value, tensor, end = pending.pop()
        for at in reversed(range(end)):
            logged = log[at]
            if _compat.storage_id(logged.result) != _compat.storage_id(tensor):
                continue
            name, in_place = (
                values.op_name(logged.function),
                logged.result is logged.args[0] if logged.args else False,
            )
            tensors = [each for each in logged.args[in_place:] if isinstance(each, Tensor)]
            if any(_compat.storage_id(each) == _compat.storage_id(tensor) for each in tensors):
                continue  # a view
            sources = [(each, bad) for each in tensors if (bad := badness(each))]
            fills = values.has_bad_constant(logged.args, badness(logged.result))
            if not badness(logged.result) or not (sources or fills or (tensors and not in_place)):
                continue  # its operands are overwritten, or it only wraps data from elsewhere
            op = Op(name, Scope(LOSS), line=logged.line, fills=fills, prepares_data=True)
            index = values.first_index(values.bad_elements(logged.result, value.nan))
            is_alike = all(each.shape == logged.result.shape or not each.dim() for each in tensors)
            op.operands = values.operands_of(
                logged.args[in_place:],
                logged.result.shape,
                index if is_alike and not in_place else None,
            )
            op.position, value.op = at - len(log), op
            for each, bad in sources:
                source = values.value_of(each, bad, value.name)
                source.origin = Origin.DATA
                op.inputs.append(source)
                pending.append((source, each, at))
            break
