"""What a job does at a fault, and the requests that change it."""

from dataclasses import dataclass
from typing import Literal, get_args

Policy = Literal["continue", "skip", "pause", "stop"]
# How a job that is held at a fault goes on.
Decision = Literal["continue", "skip", "stop"]

POLICIES: tuple[Policy, ...] = get_args(Policy)
DECISIONS: tuple[Decision, ...] = get_args(Decision)


@dataclass(frozen=True, slots=True)
class TrapRequest:
    """Asks a running job to set or lift its trap. With `on_fault` None, its policy stays."""

    on: bool
    on_fault: Policy | None = None
