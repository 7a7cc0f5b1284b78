"""An update that is made apart from its step: eagerly, or in a function of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..._adapt import Case
from ..._adapt.cases import exhibit
from ..._core.events import EVIDENCE
from ..._core.refs import gradient_of
from ..._diagnose import outcomes
from ..._diagnose.record import Line
from .. import _compat
from .._compat import Handle
from .._notes.layers import registry, scope_of
from .._notes.traced import values_of
from .._replay.flow import UNNAMED
from .._state import Snapshot, handles_of, is_float_variable

_SETTINGS = "epsilon", "momentum", "weight_decay", "clipnorm", "global_clipnorm"


@dataclass
class Update:
    """`written` has the weights, in the order of `gradients`, if those are known."""

    optimizer: Any
    written: list[Handle]
    line: Line | None
    variables: Sequence[Any] = ()
    gradients: Sequence[Any] = ()
    # Random generators, which an undo leaves alone.
    random: Sequence[Handle] = field(default=())

    def save(self, snapshot: Snapshot) -> None:
        if self.variables and not self.optimizer.built:  # its state must exist to be put back
            _compat.build(self.optimizer, self.variables)
        snapshot.add(self.written + handles_of(self.optimizer.variables))
        snapshot.leave_out_of_undo(self.random)

    def keep_cleared(self, snapshots: Sequence[Snapshot]) -> None:
        """After it has run. A sum of gradients that it has reset must not come back in an undo."""
        slots = set(map(_compat.number_of, handles_of(self.optimizer.variables)))
        cleared = [
            each
            for each in self.written
            if _compat.number_of(each) not in slots
            and is_float_variable(each)
            and not (registry.weight_of(each) or _compat.view(_compat.read(each)).any())
        ]
        for snapshot in snapshots:
            snapshot.leave_out_of_undo(cleared)


def blame_update(step: int, update: Update | None, spoiled: Sequence[Handle], total: int) -> Case:
    """The loss and the tape's gradients were finite."""
    handle = spoiled[0]
    weight, value = registry.weight_of(handle), _compat.read(handle)
    name = weight.name if weight else UNNAMED
    optimizer = getattr(update.optimizer, "inner_optimizer", update.optimizer) if update else None
    pairs = zip(update.written, update.gradients, strict=False) if update else ()
    gradient = next((values_of(given) for each, given in pairs if each is handle), None)
    settings = {key: given for key in _SETTINGS if (given := getattr(optimizer, key, None))}
    if epsilon := settings.pop("epsilon", None):
        settings["eps"] = epsilon
    record = outcomes.UpdateRecord(
        step,
        scope_of(weight.site if weight else None),
        "the job" if optimizer is None else type(optimizer).__name__,
        update.line if update else None,
        exhibit(name, value),
        None if gradient is None else exhibit(gradient_of(name), gradient),
        state={},
        settings=settings,
        was_checked=True,
        eps_is_zero=bool(epsilon) and not np.array(epsilon, value.dtype.as_numpy_dtype),
        in_group=False,
        spoiled=len(spoiled),
        total=total,
    )
    case = Case(replace(outcomes.describe_update(record), op=EVIDENCE), {name: value})
    culprit = case.finding.culprit
    # Without the gradient that it was given, the optimizer is not known to be at fault.
    is_known = culprit is not None and gradient is not None
    case.change(
        culprit=replace(culprit, op=f"{record.optimizer}.apply") if culprit and is_known else None
    )
    case.add_code()
    return case
