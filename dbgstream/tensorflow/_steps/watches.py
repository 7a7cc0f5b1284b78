"""Offers layers and weights by name, and tells of watches that have nothing to show."""

from collections.abc import Iterable

from ..._adapt import Driver
from ..._core.events import IDENTITY, Name
from ..._core.refs import PARAMETER_KIND
from ..._diagnose.wording import listed, steps_text
from .. import _compat
from .._compat import Tensor
from .._notes.layers import Site, registry
from .._notes.traced import Label
from .._tap import count_call

# Of two models that take turns, each is silent for some steps.
_PATIENCE = 6
_READ_ONLY = (
    "it is computed again after the tf.function has run. To edit it, run the step eagerly, or put "
    "dbgstream.tensorflow.tap in the layer"
)
_SILENT = (
    "A watch fires where the layer is called as layer(...), eagerly or in a tf.function that "
    "Python calls, but not in a tf.data pipeline. A gradient comes only if the tape computes it: "
    "a loss that takes a softmax's logits passes the layer by. dbgstream.tensorflow.tap reaches "
    "any tensor."
)


class Watches:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._publisher = driver, driver.publisher
        self._offered: set[str] = set()
        self._open: set[str] = set()
        self._open_at: object = None
        self._weights_at = -1
        self._step = 0
        self._heard: set[str] = set()
        self._sent_weights: set[str] = set()  # in this step
        self._silent_since: dict[str, int] = {}

    @property
    def open(self) -> set[str]:
        state = self._publisher.adapter.epoch, len(self._offered)
        if state != self._open_at:
            self._open = set(filter(self._publisher.adapter.is_wanted, list(self._offered)))
            self._open_at = state
        return self._open

    def offer(self, label: Label, tensor: Tensor | None) -> str:
        """Returns the name."""
        name = label.name()
        if name not in self._offered:
            kind = label.owner.kind if isinstance(label.owner, Site) else PARAMETER_KIND
            dtype, shape = "", None
            if tensor is not None:
                dtype = tensor.dtype.name
                shape = None if tensor.shape.rank is None else tuple(tensor.shape)
            self._publisher.declare([Name(name, dtype=dtype, shape=shape, kind=kind)])
            self._offered.add(name)
        return name

    def send(self, name: str, tensor: Tensor, *, is_copy: bool = False) -> Tensor:
        """Returns the tensor or its edit."""
        self._heard.add(name)
        self._publisher.adapter.forbid_edits(name, 0, IDENTITY, _READ_ONLY if is_copy else "")
        return self._publisher.tap(name, tensor, iteration=count_call(self._publisher, name))

    def send_weights(self) -> None:
        """Once in a step, before its update. An edit is written to the variable."""
        if self._weights_at != registry.version:
            self._weights_at = registry.version
            for weight in list(registry.weights.values()):
                self.offer(Label(weight, ""), weight.variable())
        for weight in list(registry.weights.values()) if self.open else ():
            name, variable = weight.name, weight.variable()
            if name in self.open and name not in self._sent_weights and variable is not None:
                self._sent_weights.add(name)
                value = _compat.read(variable.handle)
                if (edited := self.send(name, value)) is not value:
                    _compat.write(variable.handle, edited)

    def begin_step(self, step: int) -> None:
        self._step = step
        self._sent_weights.clear()
        self._report_silent(self.open - self._heard)
        self.send_weights()

    def cannot_fire(self, names: Iterable[str], obstacle: str) -> None:
        if names := sorted(set(names) - self._heard):
            self._heard.update(names)
            self._driver.notice(
                f"Nothing can come from {listed(names)}. A watch inside a tf.function is computed "
                f"again after the call, and here that fails, because {obstacle}. Run the step "
                "eagerly, or put dbgstream.tensorflow.tap in the layer."
            )

    def _report_silent(self, silent: set[str]) -> None:
        since = self._silent_since = {n: self._silent_since.get(n, self._step) for n in silent}
        if due := sorted(name for name in silent if self._step - since[name] >= _PATIENCE):
            self._heard.update(due)
            steps = steps_text(self._step - _PATIENCE, self._step - 1)
            self._driver.notice(f"Nothing came from {listed(due)} in {steps}. {_SILENT}")
