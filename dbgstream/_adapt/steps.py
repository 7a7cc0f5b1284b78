"""What an adapter tells the driver of one step: its numbers, and how it failed."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from .._publish.hold import Lookup
from .cases import Case, Tensors


@dataclass(slots=True)
class Readings:
    """The numbers of one step. The loss and the norm are those without any loss scale."""

    loss: float | None = None
    gradient_norm: float | None = None
    learning_rate: float | None = None
    loss_scale: float | None = None
    # Steps of another task, such as another model's, have their own range of losses.
    task: Hashable = None
    # Called only if the loss or the norm has leapt.
    batch: Callable[[], Tensors] = dict
    # How long the step took, where the time between two verdicts does not tell.
    seconds: float | None = None
    # Where several models train: the number of this one's series, and the others' losses by theirs.
    position: int = 0
    other_losses: dict[int, float] = field(default_factory=dict)
    # Whether another model has already had its verdict in this step.
    adds_to_step: bool = False


@dataclass
class Failure:
    """A step that has made NaN or an infinity which matters."""

    step: int
    # What is known without a replay. A fault with the same ones may be taken for a repeat.
    symptoms: Hashable
    # Replays the step. It is called before `undo`, if at all.
    explain: Callable[[], Case]
    readings: Readings = field(default_factory=Readings)
    # False for an evaluation or a prediction, which is only reported.
    has_update: bool = True
    # Whether the state from before the step is still to be had, and what puts it back.
    can_undo: bool = True
    undo: Callable[[], object] = lambda: None
    had_bad_weights: bool = False
    # Whether the update, if it stays, leaves weights that are not finite.
    spoils_weights: bool = True
    # The job's own code, or its loss scaler, has left the update out.
    dropped_by: Literal["job", "scaler"] | None = None
    # The weights and the optimizer's state after `undo`, which a stopped job saves.
    state: Callable[[], Tensors] = dict
    # Saves them in the framework's own format instead. It takes a folder, and returns a path.
    save: Callable[[str | None], str] | None = None
    # Finds a tensor for whoever looks at the held job.
    lookup: Lookup = lambda name: None
