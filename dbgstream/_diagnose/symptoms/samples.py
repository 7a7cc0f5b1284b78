"""What an adapter measures in a sampled step."""

from dataclasses import dataclass, field
from enum import Enum


class Activation(Enum):
    RECTIFIER = "zero"
    SATURATING = "saturated"


@dataclass(slots=True)
class Layer:
    """A module's output. `limit` is the largest value of its dtype."""

    name: str
    rms: float
    low: float
    high: float
    dtype: str = "float32"
    limit: float = 3.4e38
    # Whether it ran with gradients on, and whether it is a plain layer, which applies no mask.
    is_training: bool = True
    is_plain: bool = False
    is_last: bool = False
    activation: Activation | None = None
    # The shares of its elements, and of its units for every input, where the slope is zero.
    flat: float = 0.0
    dead: float = 0.0


@dataclass(slots=True)
class Weight:
    """A trainable parameter of the module `layer`. `gradient` is a norm, from before clipping."""

    name: str
    layer: str
    gradient: float | None
    dtype: str = "float32"
    epsilon: float = 1.2e-7
    rms: float = 1.0
    has_run: bool = True  # its module, with gradients on
    is_used: bool | None = None  # whether its module's output reaches the loss, if that is known
    is_optimized: bool | None = True  # None if an optimizer may hold a copy of it
    is_set_aside: bool = False  # in eval mode, while other modules are not
    is_registered: bool = True
    has_moved: bool = False  # since the previous sample
    # If an optimizer has updated it in this step: its rate, and the update's share of its norm.
    rate: float | None = None
    update_ratio: float | None = None
    # Of its elements with a gradient, the share that has not changed since the previous sample.
    stuck: float | None = None


@dataclass(slots=True)
class Sample:
    """`layers` are in the order in which they returned. `age` counts the steps trained before."""

    step: int
    age: int
    layers: list[Layer] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    # By attention layer: how far the top logit of a query is above the mean of its logits.
    logits: dict[str, float] = field(default_factory=dict)


@dataclass(slots=True)
class Streak:
    """The samples in a row that have shown something."""

    step: int
    age: int
    count: int = 0

    def lasts(self, sample: Sample, samples: int, steps: int) -> bool:
        return self.count >= samples and sample.age - self.age >= steps


def extend(streaks: dict[str, Streak], name: str, sample: Sample) -> Streak:
    streak = streaks.setdefault(name, Streak(sample.step, sample.age))
    streak.count += 1
    return streak
