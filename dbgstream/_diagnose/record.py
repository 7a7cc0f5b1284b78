"""The record of a failed step: how non-finite values flowed through it, in any framework.

An adapter fills it from a replay (then an `Op` is one op), from live probes or from recorded events
(then it is a module or a node). Finite values have no place in it, so that a NaN which was thrown
away leads nowhere. An op's `inputs` are only the bad values that reached its bad results.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from .._core.finding import Exhibit, Operand, Pass

# The `module` of the model's own code, of code outside all modules, and of the data.
LOSS = "loss"
INPUT = "input"


class Origin(Enum):
    """Where a value that no op of the record made comes from."""

    DATA = auto()
    PARAMETER = auto()  # or a buffer
    RANK = auto()  # another rank sent it
    UNSEEN = auto()  # computed where nothing was looking


class Line(NamedTuple):
    file: str
    number: int


class Scope(NamedTuple):
    """One call of a module. `kind` is its class, and `iteration` its number within the step."""

    module: str
    kind: str = ""
    iteration: int | None = None
    is_model: bool = False
    # The unwatched code that took the module's output, and not the module itself.
    is_after: bool = False


@dataclass(eq=False)
class Value:
    """A tensor with non-finite elements."""

    nan: bool = False
    pos_inf: bool = False
    neg_inf: bool = False
    # The op that made it, or else where it comes from.
    op: "Op | None" = None
    origin: Origin = Origin.UNSEEN
    name: str = ""
    exhibit: Exhibit | None = None
    # The rows of the batch that its bad elements belong to, if that is known.
    rows: tuple[int, ...] = ()
    # The first of those elements.
    first: float | None = None
    # Its infinities are there on purpose: the rest is zero, or healthy steps had them too.
    is_mask: bool = False
    # The node that holds it, where data and parameters are nodes of a graph.
    scope: Scope | None = None
    # Nothing looked at it in the step before, so it may have been bad for long.
    unseen_before: bool = False

    @property
    def infinite(self) -> bool:
        return self.pos_inf or self.neg_inf

    @property
    def word(self) -> str:
        return "NaN" if self.nan else "an infinity"


@dataclass(eq=False)
class Op:
    """`name` is as users call it, or "" where only the module is known.

    An op of the backward pass has the name, scope, line and operands of its forward op.
    """

    name: str
    scope: Scope
    pass_: Pass = "forward"
    line: Line | None = None
    inputs: list[Value] = field(default_factory=list)
    operands: tuple[Operand, ...] = ()
    # Whether the code gave it NaN or an infinity as a constant, as `masked_fill` is given one.
    fills: bool = False
    # Whether it computes with data alone, before any model.
    prepares_data: bool = False
    # Orders the ops of a step.
    position: int = 0
    # False if it may have read a bad value that nothing looked at.
    inputs_seen: bool = True


@dataclass(frozen=True)
class StepRecord:
    """`harm` is the bad value that matters: the loss, an output, a gradient or a buffer."""

    step: int
    pass_: Pass
    harm: Value
    # 0 where no batch is known.
    batch_rows: int = 0
    # The first step that was checked.
    first_step: int = 0
    # No graph is known: an op's inputs are guessed from the order in which tensors arrived.
    guessed_inputs: bool = False
