"""What a trap makes of the things that it sees, and what it has the job do about them.

A bad loss or gradient is only a suspicion: a loss scaler or the job's own code may yet deal with
it. It becomes a fault when it is about to reach the weights, or when the job has had to drop the
step.
"""

from collections import deque
from enum import Enum, auto

from .._core.policies import Decision, Policy

# A scaler that starts at 2**30 and halves is below 1 by then.
SCALER_SKIPS_IN_A_ROW = 32
# Large gradients can need a scale below 1, so a scaler has a few tries there too.
_SCALER_TRIES = 8
SKIPS_IN_A_ROW = 20
# More than half of this many steps being skipped is no training either.
_RECENT_STEPS = 200


class State(Enum):
    HEALTHY = auto()
    SUSPECT = auto()  # this step has a bad loss or gradient, and its update is still to come
    HARMED = auto()  # such an update is being applied
    RUINED = auto()  # the weights are not finite, so all that follows is one fault


class Event(Enum):
    BAD_PASS = auto()  # a loss, gradient or buffer is not finite
    REPAIRED = auto()  # the job has made its gradients finite again, or its scaler has them
    DROPPED = auto()  # the job, or the policy, has left the update out
    APPLIED = auto()  # the update goes ahead with what was bad
    BAD_WEIGHTS = auto()
    GOOD_WEIGHTS = auto()


TRANSITIONS: dict[State, dict[Event, State]] = {
    State.HEALTHY: {Event.BAD_PASS: State.SUSPECT, Event.BAD_WEIGHTS: State.RUINED},
    State.SUSPECT: {
        Event.REPAIRED: State.HEALTHY,
        Event.DROPPED: State.HEALTHY,
        Event.APPLIED: State.HARMED,
        Event.BAD_WEIGHTS: State.RUINED,
    },
    State.HARMED: {
        Event.BAD_PASS: State.SUSPECT,
        Event.BAD_WEIGHTS: State.RUINED,
        Event.GOOD_WEIGHTS: State.HEALTHY,
    },
    # The job has loaded a checkpoint.
    State.RUINED: {Event.GOOD_WEIGHTS: State.HEALTHY},
}


class Hopeless(Enum):
    """Why skipping cannot save a run."""

    BAD_WEIGHTS = auto()
    BAD_UPDATE = auto()
    IN_A_ROW = auto()
    TOO_OFTEN = auto()


class Course:
    """One trap's state and counts. An event that the table does not list changes nothing."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.state = State.HEALTHY
        self.skipped = self.scaler_skipped = 0
        self.skips_in_a_row = self.scaler_skips_in_a_row = 0
        self._recent_skips: deque[int] = deque(maxlen=_RECENT_STEPS)

    def see(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state].get(event, self.state)

    def hopeless(self, step: int) -> Hopeless | None:
        """Asked before the update of `step` is skipped."""
        if self.state is State.RUINED:
            return Hopeless.BAD_WEIGHTS
        if self.skips_in_a_row >= SKIPS_IN_A_ROW:
            return Hopeless.IN_A_ROW
        recent = {each for each in self._recent_skips if step - _RECENT_STEPS < each <= step}
        return Hopeless.TOO_OFTEN if len(recent) * 2 >= _RECENT_STEPS else None

    def decide(self, step: int) -> Decision | None:
        """What to do with a bad update. None leaves it to a person."""
        if self.policy == "pause":
            return None
        return self.unattended(step) if self.policy == "skip" else self.policy

    def unattended(self, step: int) -> Decision:
        """Skip, for as long as that can help."""
        return "stop" if self.hopeless(step) else "skip"

    def count_skip(self, step: int) -> None:
        self.skipped += 1
        self.skips_in_a_row += 1
        self._recent_skips.append(step)

    def count_scaler_skip(self, scale: float | None) -> bool:
        """True once the scaler has shown that a lower scale does not help."""
        self.scaler_skipped += 1
        self.scaler_skips_in_a_row += 1
        exhausted = self.scaler_skips_in_a_row > _SCALER_TRIES and scale is not None and scale < 1
        return exhausted or self.scaler_skips_in_a_row >= SCALER_SKIPS_IN_A_ROW

    def count_good_update(self) -> None:
        self.skips_in_a_row = self.scaler_skips_in_a_row = 0
