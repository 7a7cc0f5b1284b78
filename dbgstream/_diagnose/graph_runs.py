"""The trap of a graph's runs: what is a fault there, how often to replay, and the words for it."""

import math
import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._core.dtypes import Array
from .._core.finding import Exhibit, Finding
from .._core.wording import counted
from .blame import Kind
from .record import Scope, Value

# A constant of which this share is -inf is a mask, whatever the rest holds.
_MASKED_SHARE = 0.1
# These make a mask of zeros and a huge negative number, in a dtype too narrow for it.
_SCALES_MASKS = re.compile("Cast|Mul")

ONLY_CONTINUES = "a graph's trap only reports: the caller has its result before the replay begins"
NO_FLOATS = "Some runs fetched no floating-point tensor, so a NaN in them would not have shown."
UNTRAPPED = "Some runs were made by an executor without a trap."
LIFTED = "The trap was off for some runs."
UNDER_WAY = "A run with a bad fetch is still being replayed."
FAILED = "dbgstream itself failed in some run: see the job's log."
MASK_UNKNOWN = "A run had -inf in a fetch, and no replay has shown whether that was a mask."
REPLAY_DIFFERS = (
    "The replay spoiled other elements of the fetch than the run did, as it may where kernels "
    "are fused or round differently. So the blame is a guess."
)
# Each ends the sentence "The run could not be replayed, because".
OWN_FAILURE = "dbgstream itself failed: see the job's log"
INTERRUPTED = "it was interrupted before its feeds were copied"
JOB_ENDED = "the job ended first"
TOO_LARGE = "its feeds are too large to keep"
TOO_SLOW = "that took far longer than the run itself"


class Badness(NamedTuple):
    """Which non-finite values a tensor has. The worse ones compare greater."""

    nan: bool = False
    pos_inf: bool = False
    neg_inf: bool = False


def is_given_mask(array: Array, *, is_constant: bool) -> bool:
    """For a feed or a constant whose only bad values are -inf."""
    masked = ~np.isfinite(array)
    if is_constant and masked.mean() >= _MASKED_SHARE:
        return True
    return bool(array.ndim and (masked | (array == 0)).all())


def is_made_mask(op: str, result: Array, operands: list[Array], *, of_flags: bool) -> bool:
    """For a result whose only bad values are -inf, from finite operands.

    `of_flags` says that the operands were given or converted, and not computed.
    """
    masked = ~np.isfinite(result)
    if op == "Log":  # that of a saturated softmax looks the same
        return of_flags and bool((masked | (result == 0)).all() and not masked.all())
    if _SCALES_MASKS.fullmatch(op):
        is_literal = op == "Cast" and of_flags and result.size == 1
        return is_literal or bool((masked | (result == 0)).all() and not masked.all())
    if op in ("Add", "AddV2") and result.dtype.kind == "f":  # a mask of the lowest finite number
        lowest = np.finfo(result.dtype).min
        return any(bool((~masked | (operand == lowest)).all()) for operand in operands)
    return False


def may_be_masked(result: Array) -> bool:
    """Whether a fetch with -inf has something left in every row, as masked scores have."""
    rows = result.reshape(len(result) if result.ndim > 1 else 1, -1)
    return bool(np.isfinite(rows).any(axis=1).all())


def ancestors(harm: Value) -> Iterator[Value]:
    """It, and the bad values that have flowed into it."""
    seen, stack = {harm}, [harm]
    while stack:
        value = stack.pop()
        yield value
        new = set(value.op.inputs if value.op else ()) - seen
        seen |= new
        stack += new


def drop_other_origins(values: Sequence[Value], origin: Value, masks: Sequence[Value]) -> None:
    """Leaves in the record only what has come from `origin`, and the masks that it has met."""
    reached, kept = {origin}, set(masks)
    for value in sorted(values, key=lambda value: value.op.position if value.op else -1):
        if value.op is not None and value not in kept:
            value.op.inputs = [x for x in value.op.inputs if x in reached or x in kept]
            if not reached.isdisjoint(value.op.inputs):
                reached.add(value)


class Allowance:
    """Permits a burst, and then one more in each `interval` of seconds."""

    def __init__(self, burst: int, interval: float = math.inf) -> None:
        self.interval = interval
        self._burst, self._left, self._time = burst, float(burst), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._time) / self.interval)
        self._time = now
        if self._left < 1:
            return False
        self._left -= 1
        return True


def unexplained(
    step: int, scope: Scope, fetch: Exhibit, bad: Badness, obstacle: str, is_fused: bool
) -> Finding:
    """Of a bad fetch that no replay explains. Without an `obstacle`, the replay was finite."""
    detail = f"The run could not be replayed, because {obstacle}. So the node is not known."
    if not obstacle and is_fused:
        detail = (
            "A replay node by node on the CPU did not show the fault: it comes from a fused "
            "kernel or from the execution provider, or it depends on rounding."
        )
    elif not obstacle:
        detail = "A replay did not show the fault: a kernel marked as pure may not be."
    return Finding(
        module=scope.module,
        pass_="forward",
        name=fetch.name,
        step=step,
        cause=Kind.UNSEEN.value,
        summary=f"the fetch {fetch.name} held {Value(*bad).word}.",
        kind=scope.kind,
        details=(detail,),
        tensor=fetch,
        reproduced=None if obstacle else False,
    )


def failure_text(error: Exception) -> str:
    return f"a node then failed ({error!s:.200})"


def same_step_text(module: str) -> str:
    return f"A later run in a step that has a report went bad too, in {module}."


def spared_texts(faults: int, masks: int, requests: Sequence[str]) -> list[str]:
    """Of the runs that were not replayed, by what they were taken for, with some ids."""
    texts = []
    if faults:
        runs = counted(faults, "run")
        text = f"To spare the machine, {runs} with a bad fetch had no replay, only a count."
        if requests:
            text += f" The latest requests: {', '.join(map(repr, requests))}."
        texts.append(f"{text} That they repeat a fault is a guess.")
    if masks:
        texts.append(
            f"To spare the machine, {counted(masks, 'run')} with -inf in a fetch had no replay: "
            "in those that had, it was a mask."
        )
    return texts
