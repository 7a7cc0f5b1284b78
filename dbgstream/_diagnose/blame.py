"""Follows the value that did the harm back to where it began.

The first NaN of a step is often harmless, so the walk starts at the harm. It follows NaN for as
long as there is one, and then the infinity that made it, unless that is there on purpose.
"""

import re
from dataclasses import dataclass
from enum import StrEnum

from .record import INPUT, Op, Origin, Scope, StepRecord, Value

# These are meant to be given -inf, and fail only where a whole row is.
_TAKES_MASKS = re.compile(r"(?i)softmax|attention|logsumexp|cross_?entropy|multinomial")


class Kind(StrEnum):
    """The `cause` of a finding."""

    NAN = "nan"
    OVERFLOW = "overflow"
    DATA = "data"
    PARAMETER = "parameter"
    GRADIENT = "gradient"
    RECEIVED = "received"
    UNSEEN = "unseen"


@dataclass(frozen=True)
class Cause:
    """`value` is the first bad tensor. `op` made it, and is None if it came from outside."""

    kind: Kind
    scope: Scope
    value: Value
    op: Op | None
    # The ops that took it from there to the harm, in order.
    path: tuple[Op, ...]
    # Where an infinity became NaN.
    nan_op: Op | None = None
    # The infinities that `op` was given on purpose, and could not take.
    mask: Value | None = None
    samples: tuple[int, ...] = ()


def blame(record: StepRecord) -> Cause:
    trail = _to_first_parameter(_follow(record.harm, nan=record.harm.nan), record.harm.nan)
    nan_op, mask = None, None
    if record.harm.nan:
        maker = trail[-1].op
        infinities = [value for value in maker.inputs if value.infinite] if maker else []
        trails = [_follow(value, nan=False) for value in infinities]
        accidents = [each for each in trails if maker and not _is_deliberate(each, maker)]
        if accidents:
            nan_op = maker
            trail += min(accidents, key=lambda each: _age(each[-1]))
        elif infinities:
            mask = infinities[0]
    elif len(trail) > 1 and _is_deliberate(trail, None):
        # A mask has reached the loss. The op that turned its sign took it for a number.
        turned = max((at for at, value in enumerate(trail[:-1]) if value.pos_inf), default=0)
        mask, trail = trail[turned + 1], trail[: turned + 1]
    value = trail[-1]
    path = tuple(each.op for each in reversed(trail[:-1]) if each.op)
    samples = _samples(trail, record.batch_rows)
    if value.unseen_before and value.op and not value.op.inputs_seen:
        # Weights that went bad long ago would look the same.
        return Cause(Kind.UNSEEN, value.op.scope, value, None, path, nan_op, samples=samples)
    kind = _kind_of(value)
    # An infinite derivative is no overflow. It is how an op's backward pass makes NaN.
    is_derivative = value.op is not None and value.op.name != "" and value.op.pass_ == "backward"
    if is_derivative and nan_op and value.op and value.op.scope == nan_op.scope:
        kind = Kind.NAN
    return Cause(kind, _scope_of(value, kind, path), value, value.op, path, nan_op, mask, samples)


def _follow(value: Value, *, nan: bool) -> list[Value]:
    """`value` and those before it that held NaN, or else infinities, the oldest last."""
    trail = {value: None}
    while value.op is not None:
        bad = [each for each in value.op.inputs if (each.nan if nan else each.infinite)]
        unvisited = [each for each in bad if each not in trail]  # a recorded graph may have loops
        if not unvisited:
            break
        value = min(unvisited, key=_age if nan else _suspicion)
        trail[value] = None
    return list(trail)


def _to_first_parameter(trail: list[Value], nan: bool) -> list[Value]:
    """An update spoils many weights at once. The first that was used is the one to name."""
    while len(trail) > 1 and _is_parameter(trail[-1]) and (user := trail[-2].op):
        inputs = (each for each in user.inputs if each.op and (each.nan if nan else each.infinite))
        trails = (_follow(each, nan=nan) for each in inputs)
        seen = set(trail[:-1])
        earlier = next(
            (t for t in trails if _is_parameter(t[-1]) and seen.isdisjoint(t[:-1])), None
        )
        if earlier is None:
            break
        trail = trail[:-1] + earlier
    return trail


def _is_parameter(value: Value) -> bool:
    return value.op is None and value.origin is Origin.PARAMETER


def _age(value: Value) -> int:
    return value.op.position if value.op else -1


def _suspicion(value: Value) -> tuple[bool, bool, int]:
    """An overflow is followed before something that may be a mask."""
    return value.is_mask or bool(value.op and value.op.fills), not value.pos_inf, _age(value)


def _is_deliberate(trail: list[Value], user: Op | None) -> bool:
    """Whether the infinities at the end of `trail` were meant. `user` made NaN of them."""
    first = trail[-1]
    if first.op is not None and first.op.fills and not first.op.prepares_data:
        return True
    if first.pos_inf:
        return False
    if first.is_mask:
        return True
    if user is None or not _TAKES_MASKS.search(user.name or user.scope.kind + user.scope.module):
        return False
    # The log of a mask of zeros and ones is a mask. An op of another name has overflowed.
    return first.op is None or first.op.fills or first.op.name in ("", "log")


def _kind_of(value: Value) -> Kind:
    if value.op is None:
        kinds = {Origin.DATA: Kind.DATA, Origin.PARAMETER: Kind.PARAMETER}
        kinds |= {Origin.RANK: Kind.RECEIVED, Origin.UNSEEN: Kind.UNSEEN}
        return kinds[value.origin]
    if value.op.prepares_data and value.op.fills:
        return Kind.DATA
    return Kind.NAN if value.nan else Kind.OVERFLOW


def _scope_of(value: Value, kind: Kind, path: tuple[Op, ...]) -> Scope:
    if value.scope is not None:
        return value.scope
    users = [op.scope for op in path if not op.prepares_data]
    if kind is Kind.DATA:
        return Scope(INPUT)
    if value.op is None:
        return users[0] if users else Scope(value.name or INPUT)
    # Code that prepares data belongs to the input if a module gets its result.
    if value.op.prepares_data and users and users[0].kind:
        return Scope(INPUT)
    return value.op.scope


def _samples(trail: list[Value], batch_rows: int) -> tuple[int, ...]:
    """The rows where the fault first showed. If most are bad, none stands out."""
    for value in reversed(trail):
        if value.rows:
            return value.rows if len(value.rows) * 2 <= batch_rows else ()
        if _is_parameter(value):
            break
    return ()
