"""Steps under an eager `GradientTape`. One begins when the outermost tape is entered."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from ..._adapt import Case, never_raises, unexplained
from ..._core.finding import Pass
from ..._diagnose.record import LOSS, Scope
from .. import _compat
from .._compat import Handle, Tensor
from .._notes import hooks
from .._notes.hooks import Request
from .._notes.layers import Site, leaves, registry
from .._notes.traced import Label, values_of
from .._replay.flow import UNNAMED
from .._replay.journal import Journal
from .._state import handles_of, is_float_variable, measure
from .judge import Judge, Step

_PASS = "_dbgstream_pass"
_DRAWS = "its backward pass draws random numbers, which the job would then miss"


class Recording:
    """What belongs to tapes that were entered together. They hold it, and it goes with them."""

    def __init__(self) -> None:
        self.journal = Journal()
        self.unscaled: dict[int, Tensor] = {}
        self.has_drawn = False  # in its backward pass, which then must not run again
        # The gradients to send, by the id of the attributes of the op that made the output.
        self.watched: dict[int, list[tuple[int, str]]] = {}


class Tapes:
    def __init__(self, judge: Judge) -> None:
        self.recording: Recording | None = None  # while a tape is open
        self.unused = 0  # the step's tapes that may yet give gradients
        self._judge, self._watches = judge, judge.watches
        self._open = 0
        self._backward: Recording | None = None
        # After a skip with no optimizer, the kinds of variable whose next write is dropped.
        self._refused: set[tuple[Any, str]] = set()
        self._dropped: set[int] = set()

    @never_raises
    def entering(self, tape: Any) -> bool:
        """True if the tape is to be replayable."""
        if self.recording is None:
            self.begin_step()
            self.recording = Recording()
            self.recording.journal.start()
        self._open += 1
        self.unused += 1
        setattr(tape, _PASS, self.recording)
        return self._judge.driver.policy is not None

    def begin_step(self, owner: int | None = None) -> Step:
        self._refused, self._dropped, self.unused = set(), set(), 0
        return self._judge.begin(owner)

    @never_raises
    def left(self, tape: Any) -> None:
        if self.recording is not None:
            self._open -= 1
            if not self._open:
                self.recording.journal.stop()
                self.recording = None

    def loss_scaled(self, loss: Tensor, scaled: Tensor) -> None:
        if self.recording is not None:
            self.recording.unscaled[_compat.number_of(scaled)] = loss

    # Layers

    def layer_returned(self, site: Site, output: Any, is_trainer: bool) -> Any:
        step, recording, edits = self._judge.step, self.recording if is_trainer else None, {}
        for suffix, tensor in leaves(output):
            if not _compat.is_eager(tensor):
                continue
            name = self._watches.offer(Label(site, suffix), tensor)
            if recording is not None and step is not None and step.sampler is not None:
                step.sampler.see_layer(site, suffix, tensor)
            if recording is not None and tensor.dtype.is_floating:
                self._watch_gradient(recording, Label(site, suffix, is_gradient=True), tensor)
            edited = self._watches.send(name, tensor) if name in self._watches.open else tensor
            if edited is not tensor:
                edits[id(tensor)] = edited
        if not edits:
            return output
        return tf.nest.map_structure(lambda each: edits.get(id(each), each), output)

    def _watch_gradient(self, recording: Recording, label: Label, tensor: Tensor) -> None:
        name = self._watches.offer(label, tensor)
        if name in self._watches.open and (maker := recording.journal.maker_of(tensor)):
            slot = maker.outputs.index(_compat.number_of(tensor))
            recording.watched.setdefault(id(maker.attributes), []).append((slot, name))

    def around_op_gradient(self, compute: Any, args: tuple[Any, ...]) -> Any:
        recording = self._backward
        if recording is None:
            return compute(*args)
        if (watched := recording.watched.get(id(args[1]))) and not _compat.thread.is_replaying:
            gradients = list(args[5])
            for slot, name in reversed(watched):
                if _compat.is_eager(gradients[slot]):
                    gradients[slot] = self._watches.send(name, gradients[slot])
            args = (*args[:5], gradients, *args[6:])
        recording.journal.forward = id(args[1])
        try:
            return compute(*args)
        finally:
            recording.journal.forward = None

    # Gradients

    def around_gradient(self, compute: Callable[[], Any], request: Request) -> Any:
        recording, tape = getattr(request.tape, _PASS, None), _compat.recording_of(request.tape)
        if recording is None:
            return compute()
        hooks.thread.has_drawn = False
        gradients = self._in_backward_pass(recording, compute, _compat.is_open(request.tape))
        recording.has_drawn |= hooks.thread.has_drawn
        if _compat.recording_of(request.tape) is None:  # it is used up
            delattr(request.tape, _PASS)
            self.unused -= 1
        checked = self._check(recording, request, tape, gradients)
        return gradients if checked is None else checked

    def _in_backward_pass(
        self, recording: Recording, compute: Callable[[], Any], is_open: bool = False
    ) -> Any:
        journal = recording.journal
        before = self._backward, journal.pass_, journal.is_muted
        # The backward pass is noted only for an outer tape, or in a replay.
        is_noted = self._open > is_open or _compat.thread.is_replaying
        self._backward, journal.pass_, journal.is_muted = recording, "backward", not is_noted
        try:
            return compute()
        finally:
            self._backward, journal.pass_, journal.is_muted = before

    @property
    def journal(self) -> Journal | None:
        """The one that is noting ops now."""
        recording = self._backward if _compat.thread.is_replaying else self.recording
        return recording.journal if recording and not recording.journal.is_muted else None

    @never_raises
    def _check(self, recording: Recording, request: Request, tape: Any, gradients: Any) -> Any:
        """Returns the gradients that the job is to get, if they are others."""
        step, pairs = self._judge.step, request.trained(gradients)
        if step is None or not pairs:
            return None
        owner = _compat.number_of(handles_of([pairs[0][0]])[0])
        if step.outcome is not None:  # a second gradient from a tape whose step is over
            step = self.begin_step(owner)
        position = self._judge.position_of(step, owner)
        with recording.journal.muted():
            edits = self._see_gradients(step, pairs)
            given = [edits.get(id(g), g) for _, g in pairs]
            self._measure(step, position, recording, request, given)
            if step.is_suspect and step.explain is None:
                step.explain = self._explainer(step, recording, request, tape, pairs)
                step.uses_float16 = recording.journal.uses_float16
            self._judge.await_update(step)
            if step.is_suspect and step.can_undo and not self._judge.optimizers:
                edits = self._decide_now(step, pairs) or edits
        if not edits:
            return None
        return tf.nest.map_structure(lambda each: edits.get(id(each), each), gradients)

    def _see_gradients(self, step: Step, pairs: list[tuple[Any, Any]]) -> dict[int, Tensor]:
        edits = {}
        for variable, gradient in pairs:
            handle = _compat.plain_variables(variable)[0].handle
            number = _compat.number_of(handle)
            if number not in registry.weights:
                registry.add_weight(variable)
            step.trained[number] = handle
            if gradient is None:
                continue
            name = self._watches.offer(Label(registry.weights[number], "", True), gradient)
            if step.sampler is not None:
                step.sampler.see_gradient(number, values_of(gradient), _compat.is_eager(gradient))
            if name in self._watches.open:
                dense = tf.convert_to_tensor(gradient)
                if (edited := self._watches.send(name, dense)) is not dense:
                    edits[id(gradient)] = edited
        self._watches.send_weights()
        return edits

    def _measure(
        self,
        step: Step,
        position: int,
        recording: Recording,
        request: Request,
        gradients: list[Any],
    ) -> None:
        targets = request.losses
        losses = [recording.unscaled.get(_compat.number_of(each), each) for each in targets]
        values = [values_of(each) for each in gradients if each is not None]
        for number, handle in step.before.handles.items():  # what the forward pass has written
            if (
                number not in step.trained
                and registry.weight_of(handle)
                and is_float_variable(handle)
            ):
                step.buffers[number] = handle
        buffers = list(step.buffers.values())
        loss, scaled, squares, in_buffers = measure([losses, targets], [values, buffers])
        numbers = set(map(_compat.number_of, losses))
        if numbers - step.counted:  # a persistent tape may be asked twice
            step.add_loss(position, loss)
        step.counted |= numbers
        is_scaled = any(a is not b for a, b in zip(losses, targets, strict=True))
        step.add_numbers(loss, scaled if is_scaled else None, squares)
        step.has_bad_buffer = not math.isfinite(in_buffers)
        step.readings.task = next(iter(step.trained))
        batch = recording.journal.batch() if self._judge.driver.has_vitals else {}
        step.readings.batch = lambda: batch
        if step.sampler is not None:
            step.sampler.scale = step.readings.loss_scale or 1
            step.sampler.used = (step.sampler.used or set()) | recording.journal.sites_behind(
                losses
            )

    def _explainer(
        self, step: Step, recording: Recording, request: Request, tape: Any, pairs: Sequence[Any]
    ) -> Callable[[], Case]:
        handles = handles_of(variable for variable, _ in pairs)
        losses = [recording.unscaled.get(_compat.number_of(each), each) for each in request.losses]
        has_bad_loss, has_bad_gradient = step.has_bad_loss, step.has_bad_gradient
        before, buffers, number = step.before, list(step.buffers.values()), step.number

        def backward() -> list[Any]:
            seeds = None if request.seeds is None else tf.nest.flatten(request.seeds)
            return _compat.gradients_again(tape, tf.nest.flatten(request.target), handles, seeds)

        def harms() -> Mapping[str, tuple[Pass, Tensor]]:
            if has_bad_loss:
                return {f"the loss{' ' * at}": ("forward", loss) for at, loss in enumerate(losses)}
            if not has_bad_gradient:
                return {_name(each): ("forward", each) for each in buffers}
            gradients = zip(handles, self._in_backward_pass(recording, backward), strict=True)
            return {
                f"{_name(handle)}/grad": ("backward", values_of(gradient))
                for handle, gradient in gradients
                if gradient is not None
            }

        def explain() -> Case:
            first_step = self._judge.driver.first_step
            if has_bad_gradient and recording.has_drawn and not has_bad_loss:
                data = recording.journal.batch()
                return unexplained(number, "backward", Scope(LOSS), data=data, obstacle=_DRAWS)
            # A gradient function may run its layers again, and read their weights.
            with _compat.replaying(), nullcontext() if has_bad_loss else before.restored():
                return recording.journal.explain(number, first_step, harms, handles, before.values)

        return explain

    def _decide_now(self, step: Step, pairs: list[tuple[Any, Any]]) -> dict[int, Tensor]:
        """Nothing marks the end of an update that is written by hand, so it must not begin."""
        if not step.has_bad_loss and step.uses_float16():
            return {}  # the job's own loss scaler must see these gradients
        if not (step.has_bad_loss or step.has_bad_gradient or step.spoiled()):
            return {}
        self._judge.fail_before_update(step)
        if step.outcome != "undone":
            return {}
        self._refused = set(map(_kind_of, step.trained.values()))
        return {id(gradient): _zeros(gradient) for _, gradient in pairs if gradient is not None}

    # Writes

    def allows_write(self, variable: Any) -> bool:
        handle, step = variable.handle, self._judge.step
        if _compat.thread.is_replaying:  # a layer that is run again for its gradient
            return False
        number = _compat.number_of(handle)
        if self._refused and number not in self._dropped and _kind_of(handle) in self._refused:
            self._dropped.add(number)
            return False
        if step is None or step.outcome is not None or _compat.is_random_state(variable):
            return True
        if self.recording is not None or (step.can_undo and step.is_suspect):
            step.before.add([handle])
        return True


def _name(handle: Handle) -> str:
    weight = registry.weight_of(handle)
    return weight.name if weight else UNNAMED


def _kind_of(handle: Handle) -> tuple[Any, str]:
    """A momentum has the dtype and the shape of its weight."""
    dtype = _compat.variable_dtype(handle)
    return dtype, str(_compat.variable_shape(handle)) if dtype else ""


def _zeros(gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        zeros = tf.zeros_like(gradient.values)
        return tf.IndexedSlices(zeros, gradient.indices, gradient.dense_shape)
    return tf.zeros_like(gradient)
