"""What an event tells of its tensor's numbers, where that is not simply its value."""

import math

from .events import UNINITIALIZED, TensorEvent
from .stats import Stats

NAN_COUNT = "DebugNanCount"
# TensorFlow's debug ops whose value is a summary of the watched tensor.
COUNTING_OPS = ("DebugNumericSummary", NAN_COUNT)


def holds_no_numbers(event: TensorEvent) -> bool:
    """Whether a check has nothing to miss in it: a variable's handle, or one not yet set."""
    return event.dtype == "resource" or event.missing == UNINITIALIZED


def reported_stats(event: TensorEvent) -> Stats | None:
    """The statistics that one of TensorFlow's two counting ops reports."""
    value = event.value
    if value is None or value.ndim != 1 or value.dtype.kind not in "fi":
        return None
    numbers = value[:12].tolist()
    if event.op == NAN_COUNT and len(numbers) == 1 and math.isfinite(numbers[0]):
        return Stats(int(numbers[0]), int(numbers[0]), 0, 0, 0, *[math.nan] * 5)
    if len(numbers) < 12 or not all(map(math.isfinite, numbers[:8])):
        return None
    _, count, nan, neg_inf, _, zeros, _, pos_inf = map(int, numbers[:8])
    low, high, mean, variance = numbers[8:] if count > nan + neg_inf + pos_inf else [math.nan] * 4
    moments = (low, high, mean, math.sqrt(abs(variance)), max(abs(low), abs(high)))
    return Stats(count, nan, neg_inf, pos_inf, zeros, *moments)
