"""Which events a query asks for. `Recording.events` says what each field means."""

import operator
from dataclasses import dataclass, replace

from .errors import InvalidArgument
from .events import check_index, check_text
from .patterns import check_pattern
from .refs import Keyed
from .request_ids import request_pattern

_LOWEST, _HIGHEST = -(1 << 63), (1 << 63) - 1
ALL_STEPS = range(_LOWEST, _HIGHEST + 1)


def step_range(step: int | range | None) -> range:
    """The same steps, ascending, and within what a recording can hold."""
    if step is None:
        return ALL_STEPS
    if not isinstance(step, range):
        try:
            step = range(step, operator.index(step) + 1)
        except TypeError:
            raise InvalidArgument(f"step must be a whole number or a range, not {step!r}") from None
    steps = step if step.step > 0 else step[::-1]
    skipped = max(0, -((steps.start - _LOWEST) // steps.step))
    return range(steps.start + skipped * steps.step, min(steps.stop, _HIGHEST + 1), steps.step)


@dataclass(frozen=True)
class Selection:
    """Checked when it is made. None means any."""

    pattern: str = "*"
    name: str | None = None
    run: str | None = None
    rank: int | None = None
    steps: range = ALL_STEPS
    slot: int | None = None
    op: str | None = None
    values: bool = True
    nonfinite: bool = False
    reverse: bool = False
    limit: int | None = None
    request: str | None = None

    def __post_init__(self) -> None:
        check_pattern(self.pattern)
        object.__setattr__(self, "request", request_pattern(self.request))
        for field in ("name", "run", "op"):
            if getattr(self, field) is not None:
                check_text(field, getattr(self, field))
        for field, bits in (("rank", 31), ("slot", 31), ("limit", 63)):
            if getattr(self, field) is not None:
                object.__setattr__(self, field, check_index(field, getattr(self, field), 0, bits))
        for field in ("values", "nonfinite", "reverse"):
            object.__setattr__(self, field, bool(getattr(self, field)))
        object.__setattr__(self, "steps", step_range(self.steps))

    def only(self, tensor: Keyed) -> "Selection":
        """Narrowed to one tensor."""
        return replace(self, pattern="*", name=tensor.name, slot=tensor.slot, op=tensor.op)

    def at(self, step: int | range | None) -> "Selection":
        """The same, in other steps."""
        return replace(self, steps=step_range(step))
