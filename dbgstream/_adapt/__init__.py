"""What every framework's adapter shares: reporting a fault, deciding on it, and sending vitals.

An adapter that sees a step as a whole needs only the names below. PyTorch's sees each pass and
each update, and so builds on `Reporter`, `Decider` and `Historian` itself.
"""

from .cases import Case, explained, unexplained
from .driver import Driver, driver_for_run, driver_of
from .guard import is_taken_over, log, never_raises, taken_over
from .steps import Failure, Readings

__all__ = [
    "Case",
    "Driver",
    "Failure",
    "Readings",
    "driver_for_run",
    "driver_of",
    "explained",
    "is_taken_over",
    "log",
    "never_raises",
    "taken_over",
    "unexplained",
]
