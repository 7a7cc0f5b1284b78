"""What the three backends have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import keras
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.models.model import Trainer

from ..._adapt import Case
from ..._core.finding import Pass
from ..._diagnose.record import Line
from ..._publish import SyncPublisher
from .._names import Names, Site
from .._outputs import Outputs
from .._probe import Layout, Numbers, Onlooker
from .._taps import Taps


class Task(Enum):
    """The value is the word in Keras's own names, as in `train_step`."""

    FIT = "train"
    EVALUATE = "test"
    PREDICT = "predict"

    @property
    def function(self) -> str:
        return f"{self.value}_function"


class Keep(Enum):
    """How much of the state from before a step is held until its verdict."""

    NOTHING = auto()
    TO_REPLAY = auto()  # all but the optimizer's moments
    TO_UNDO = auto()


@dataclass
class Ran:
    """A step that has been dispatched. `before` gives None for a variable that was not kept."""

    batch: Any
    outputs: Any
    layout: Layout
    vector: Any
    before: Callable[[Any], Any]
    after: Callable[[Any], Any]
    held: Any  # the backend's own form of the state before

    def read(self) -> Numbers:
        """Waits for the device."""
        vector = () if self.vector is None else keras.ops.convert_to_numpy(self.vector).tolist()
        return self.layout.read(vector)

    def used(self, variable: Any) -> Any:
        """The value that the step computed with, as far as it is known."""
        before = self.before(variable)
        return self.after(variable) if before is None else before


@dataclass
class Question:
    """What a replay is to explain. `buffers` are those that the step has spoiled, by name."""

    step: int
    first_step: int
    line: Line | None  # where the job called `fit`
    pass_: Pass  # as far as the step's numbers tell
    buffers: dict[str, Any]


class Shift(Onlooker):
    """Adds a number to the outputs of some layers, to see where it goes."""

    def __init__(self, shifts: Mapping[str, Any]) -> None:
        self._shifts = shifts
        self.shifted: set[str] = set()  # not those that return only integers

    def output(self, site: Site, iteration: int, output: Any) -> Any:
        def shifted(leaf: Any) -> Any:
            if not (keras.ops.is_tensor(leaf) and keras.backend.is_float_dtype(leaf.dtype)):
                return leaf
            self.shifted.add(site.name)
            return leaf + keras.ops.cast(self._shifts[site.name], leaf.dtype)

        return keras.tree.map_structure(shifted, output) if site.name in self._shifts else output


class Runner(ABC):
    """Stands in for one of a model's three step functions, which is `original`."""

    def __init__(self, names: Names, task: Task, original: Any, publisher: SyncPublisher) -> None:
        self.names, self.model, self.task = names, names.model, task
        self.original, self.publisher = original, publisher
        self.step = getattr(self.model, f"{task.value}_step")
        self.is_stock = getattr(self.step, "__func__", None) is getattr(
            Trainer, f"{task.value}_step"
        )
        self.is_compiled = bool(self.model.jit_compile) and not self.model.run_eagerly
        self.can_run_ahead = False  # of one step whose verdict is still to come
        self.checked: list[Any] = []
        self.tapped: set[str] = set()  # the names that a tapped step has been seen to offer

    def refresh(self) -> None:
        """Follows changes to the model's variables."""
        self.names.scan()
        weights = self.names.weights.values() if self.task is Task.FIT else ()
        self.checked = [
            each.variable
            for each in weights
            if not each.is_frozen and keras.backend.is_float_dtype(each.variable.dtype)
        ]

    def spared(self, keep: Keep) -> list[Any]:
        """The variables that need no copy. A step of the job's own may read or write any."""
        if self.task is not Task.FIT:
            return [each.variable for each in self.names.weights.values() if not each.is_buffer]
        if not self.is_stock:
            return []
        frozen = [each.variable for each in self.names.weights.values() if each.is_frozen]
        return frozen + self.moments(keep)

    def moments(self, keep: Keep) -> list[Any]:
        """Those of the optimizer that neither a replay nor the policy needs."""
        if keep is Keep.TO_UNDO or self.task is not Task.FIT or not self.is_stock:
            return []
        return [each for each in getattr(self.model.optimizer, "variables", ()) if each.shape]

    def variables(self) -> list[Any]:
        """All that an eager step may write. The model's own lists leave some out."""
        own = vars(self.model).values() if self.task is Task.FIT else ()
        owners = [each for each in own if isinstance(each, keras.Optimizer)]
        found = [*self.model.variables, *self.model.metrics_variables]
        for site in self.names.sites.values():
            owners += site.layer._metrics
            if isinstance(site.layer, keras.layers.RNN) and site.layer.states is not None:
                found += keras.tree.flatten(site.layer.states)
        found += [variable for each in owners for variable in each.variables]
        if generator := get_global_attribute("global_seed_generator"):
            found.append(generator.state)
        return list({id(each): each for each in found}.values())

    def holds_updates(self, keep: Keep) -> bool:
        """Whether an eager step must hold all that its optimizers write, new variables too."""
        return keep is Keep.TO_UNDO or (keep is Keep.TO_REPLAY and not self.is_stock)

    def onlookers(self, is_tapped: bool, sample: Onlooker | None = None) -> list[Onlooker]:
        taps = [Taps(self.names, self.tap, self.tapped)] if is_tapped else []
        return [*taps, *([sample] if sample else [])]

    def gathered(self, outputs: Sequence[Any]) -> Any:
        """What Keras expects of several steps in one execution."""
        if self.task is not Task.PREDICT or len(outputs) == 1:
            return outputs[-1]
        return keras.tree.map_structure(lambda *parts: keras.ops.concatenate(parts), *outputs)

    def value(self, variable: Any) -> Any:
        """Between two steps."""
        return variable.value

    def assign(self, variable: Any, value: Any) -> None:
        variable.assign(value)

    def pass_on(self, earlier: Ran, later: Ran) -> None:  # noqa: B027 (only JAX runs ahead)
        """Gives a waiting step the later values of what the next has used up."""

    def hand_back(self) -> None:  # noqa: B027 (only JAX takes them away)
        """Puts the variables' values back into the model, since `fit` ends here."""

    @abstractmethod
    def function(self, execute: Callable[[Iterable[Any]], Any]) -> Callable[..., Any]:
        """A function like `original`, which gives its batches to `execute`."""

    @abstractmethod
    def run(self, batch: Any, keep: Keep, is_tapped: bool, sample: Outputs | None) -> Ran: ...

    @abstractmethod
    def undo(self, ran: Ran) -> None: ...

    @abstractmethod
    def explain(self, ran: Ran, question: Question) -> Case | None:
        """None if the replay was finite. It leaves no trace in the job."""

    @abstractmethod
    def find_use(self, ran: Ran, layers: Collection[str]) -> dict[str, bool]:
        """Whether each layer's output reaches the loss, with a gradient or not, if that shows."""

    @abstractmethod
    def tap(self, name: str, tensor: Any) -> Any:
        """Offers a tensor inside the step, and its gradient. Returns it, or its edit."""
