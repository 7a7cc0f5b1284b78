"""The checks of every step: outputs, losses, gradients and buffers. Nothing here judges or reports.

Each check is a few scalars. They are read at once where that is free, and otherwise together, just
before the update. Until then a check holds what a replay of its pass would need.
"""

import itertools
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..._adapt.reporter import RUN_UP_STEPS
from .._sites import Model
from .._tree import leaves
from . import _checks as checks
from ._checks import Badness, badness
from ._diagnosis import Alarm
from ._probes import GradientProbes
from ._recorder import Tested
from ._rescue import gradients_of
from ._state import Buffers, TensorState
from ._step import Given
from ._tape import Entry, Held, Logged, Result, program
from ._thread import Habits, Thread

_MOST_UNREAD_OUTPUTS = 4


@dataclass
class Computation:
    """A part of a thread's tape: what `roots` depend on, and the call `within` if it still runs."""

    thread: Thread
    roots: Sequence[Given]
    within: Entry | None = None
    gradients: Sequence[Given] | None = None
    log: Sequence[Logged] = ()
    micro_batch: int = 0

    def entries(self) -> list[Entry]:
        ends = [root.entry for root in self.roots if isinstance(root, Result)]
        ends += [each for root in self.roots if isinstance(root, Result) for each in root.after]
        ends += [each.entry for each in self.gradients or () if isinstance(each, Result)]
        return program([*ends, *filter(None, [self.within])])


@dataclass
class BackwardPass:
    step: int
    computation: Computation
    # The weights whose gradients count, and the inputs whose gradients go to another rank.
    parameters: list[Any]
    sent: list[Tensor]
    loss: Tensor | None
    is_scaled: bool
    probes: GradientProbes | None
    scalars: list[Tensor] = field(default_factory=list)
    own_ranges: int = 0  # how many of the scalars they are, at the end
    gradient_norms: int = 0  # how many of the scalars they are, after the loss


class Output(NamedTuple):
    step: int
    thread: Thread
    entry: Entry
    unmeasured: list[tuple[str, Result | None, weakref.ref[Tensor]]]
    results: list[tuple[str, Given]]
    scalars: list[Tensor]

    def measure(self) -> None:
        """A tensor that the job has let go of by now has done no harm."""
        for name, result, reference in self.unmeasured:
            tensor = reference()
            if tensor is not None and (peak := checks.peak(tensor)) is not None:
                # Among other values, or all alone in a larger tensor, -inf is a mask.
                self.scalars.append(peak if tensor.numel() == 1 else peak.clamp(min=0))
                self.results.append((name, result))
        self.unmeasured.clear()

    @property
    def is_final(self) -> bool:
        """What one part of a model returns, the next may still deal with."""
        return self.entry.site is None or self.entry.site.is_model


class Sighting(NamedTuple):
    """`backward` is None for a bad output, or for a loss that the job has given up on."""

    alarm: Alarm
    computation: Computation
    backward: BackwardPass | None = None


class Observer(Protocol):
    """Vitals, which share the lookout's numbers and its reads."""

    def riders(self) -> list[Tensor]:
        """Scalars to take along in a read. `deliver` gets their values."""

    def deliver(self, numbers: Sequence[float]) -> None: ...

    def see_pass(self, backward: BackwardPass, loss: float | None, norm: float | None) -> None: ...

    def wants_skip(self) -> bool:
        """Whether a pass since the last update was a spike. `skipped` tells that it was dropped."""

    def skipped(self) -> None: ...


class Lookout:
    def __init__(self) -> None:
        self.observer: Observer | None = None
        self.loose_state: dict[nn.Module, TensorState] = {}  # as the step began
        self.with_gradients: list[Any] = []  # the weights that had any after the last pass
        self.gradient_norm = math.inf  # theirs, once it has been read
        self.buffers: dict[Model, Buffers] = {}
        self.passes: list[BackwardPass] = []
        self.outputs: list[Output] = []
        self.run_up: dict[str, deque[tuple[int, float]]]
        self.run_up = defaultdict(lambda: deque(maxlen=RUN_UP_STEPS))

    def see_output(
        self, step: int, thread: Thread, entry: Entry, habits: Habits, output: Any, is_lazy: bool
    ) -> None:
        name = entry.site.name if entry.site else "output"
        if type(output) is Tensor and output.requires_grad and not entry.given:
            named = [(name, output)] if output.is_floating_point() else []
        else:
            named = _results_among(output, name, entry, habits)
        if self.outputs:
            self.outputs = [e for e in self.outputs if e.is_final or e.thread is not thread]
        if named:
            tensors = [
                (key, thread.tape.find(t), weakref.ref(t))
                for key, t in named
                if type(t) is Tensor or not isinstance(t, nn.Parameter)
            ]
            self.outputs.append(Output(step, thread, entry, tensors, [], []))
            if not is_lazy:
                self.outputs[-1].measure()

    def due_outputs(self, thread: Thread, is_training: bool) -> list[Output]:
        """Those that no backward pass is likely to follow."""
        if len(self.outputs) == 1 and is_training and self.outputs[0].entry.modes.grad:
            return []
        own = [each for each in self.outputs if each.thread is thread and each.is_final]
        if len(own) > _MOST_UNREAD_OUTPUTS:
            return own[:-1]
        final = (each for each in own if not (is_training and each.entry.modes.grad))
        return [each for each in final if checks.reads_are_free(each.scalars)]

    def see_backward(self, backward: BackwardPass) -> None:
        self.with_gradients, self.gradient_norm = [], math.inf
        gradients: list[Tensor] = []
        buffers: list[Tensor] = []
        for parameter in backward.parameters:
            if (gradient := parameter.grad) is not None:
                self.with_gradients.append(parameter)
                gradients.append(gradient)
        if backward.sent:
            gradients += gradients_of(backward.sent)
        norms = checks.total_norms(gradients)
        loss = [] if backward.loss is None else [backward.loss]
        for saved in self.buffers.values():
            buffers += saved.to_check() if saved.is_current else ()
        ranges = backward.probes.own_ranges() if backward.probes else []
        backward.scalars = [*loss, *norms, *checks.total_norms(buffers), *ranges]
        backward.gradient_norms, backward.own_ranges = len(norms), len(ranges)
        self.passes.append(backward)
        # The loss and the gradients now speak for the outputs that they were computed from.
        own = self.outputs_of(backward.computation.thread)
        used = set(backward.computation.entries()) if len(own) > 1 else set()
        for output in own:
            is_unused = bool(used) and output.entry not in used and not output.entry.obstacle
            if not output.is_final or (output.entry.modes.grad and not is_unused):
                self.forget_outputs([output])

    def outputs_of(self, thread: Thread) -> list[Output]:
        return [each for each in self.outputs if each.thread is thread] if self.outputs else []

    def forget_outputs(self, outputs: list[Output]) -> None:
        for output in outputs:
            self.outputs = [each for each in self.outputs if each is not output]

    def save_buffers(self, models: Sequence[Model], every_one: bool) -> None:
        """Once in a step, before they can change."""
        for model in models:
            if model.buffered:
                buffers = self.buffers.setdefault(model, Buffers())
                if not buffers.is_current:
                    buffers.save(model, every_one)

    def end_step(self) -> None:
        self.loose_state, self.with_gradients = {}, []
        for buffers in self.buffers.values():
            buffers.is_current = False

    def read(
        self, outputs: list[Output], extra: Sequence[Tensor] = ()
    ) -> tuple[list[Sighting], list[float]]:
        """All passes and these outputs, in one transfer with the scalars `extra`."""
        passes, self.passes = self.passes, []
        self.forget_outputs(outputs)
        scalars: list[Tensor] = []
        for output in outputs:
            output.measure()
            scalars += output.scalars
        for backward in passes:
            scalars += backward.scalars
        riders = self.observer.riders() if self.observer and (scalars or extra) else []
        numbers = iter(checks.read([*riders, *scalars, *extra]))
        if self.observer and riders:
            self.observer.deliver([next(numbers) for _ in riders])
        sightings = []
        for output in outputs:
            sightings.append(_judge_output(output, numbers))
        for backward in passes:
            sightings.append(self._judge_pass(backward, numbers))
        return list(filter(None, sightings)), list(numbers)

    def _judge_pass(self, backward: BackwardPass, numbers: Iterator[float]) -> Sighting | None:
        found = list(itertools.islice(numbers, len(backward.scalars)))
        loss = 0.0 if backward.loss is None else found.pop(0)
        norm, self.gradient_norm = math.hypot(*found[: backward.gradient_norms]), math.inf
        if self.observer:
            seen_loss = None if backward.loss is None else loss
            self.observer.see_pass(backward, seen_loss, norm if backward.gradient_norms else None)
        if not math.isfinite(sum(found, loss)) and (alarm := self._alarm(backward, loss, found)):
            return Sighting(alarm, backward.computation, backward)
        if backward.probes is not None:
            backward.probes.release()
        if backward.loss is not None:
            self._remember("loss", backward.step, loss)
        if not backward.is_scaled and backward.gradient_norms:
            self.gradient_norm = norm
            self._remember("gradient norm", backward.step, norm)
        return None

    def _alarm(self, backward: BackwardPass, loss: float, found: list[float]) -> Alarm | None:
        """`found` has the values of its scalars after the loss."""
        ranges = [found.pop() for _ in range(backward.own_ranges)]
        norm = math.hypot(*found[: backward.gradient_norms])
        alarm = Alarm(backward.step, Badness.of_range(loss, loss), gradient_probes=backward.probes)
        # A norm can overflow though every element is finite.
        if not math.isfinite(norm):
            gradients = gradients_of([*backward.parameters, *backward.sent])
            is_sure = math.isnan(norm) or bool(alarm.result)
            alarm.has_bad_gradients = is_sure or any(map(badness, gradients))
        if not alarm.has_bad_gradients and not all(map(math.isfinite, ranges)):
            alarm.has_bad_gradients = alarm.is_in_other_shards = True
        if not all(map(math.isfinite, found[backward.gradient_norms :])):
            alarm.buffers = self.spoiled_buffers()
        return alarm if alarm.result or alarm.has_bad_gradients or alarm.buffers else None

    def spoiled_buffers(self) -> list[str]:
        spoiled = []
        for buffers in self.buffers.values():
            for buffer in buffers.saved if buffers.is_current else ():
                now = buffer.current()
                if buffer.name not in buffers.known_bad and now is not None and badness(now):
                    if badness(buffer.copy):  # such as a mask, or a minimum that starts at inf
                        buffers.known_bad.add(buffer.name)
                    else:
                        spoiled.append(buffer.name)
        return spoiled

    def _remember(self, series: str, step: int, value: float) -> None:
        points = self.run_up[series]
        if points and points[-1][0] == step:
            points.pop()
        points.append((step, value))


def given_up(step: int, thread: Thread) -> Sighting | None:
    """A loss that the job has tested and found bad, and so has never called `backward()` on."""
    tested: list[Tested] = list(thread.recorder.tested)
    thread.recorder.tested.clear()
    for each, value in zip(tested, checks.read([t.value.reshape(()) for t in tested]), strict=True):
        if bad := Badness.of_range(value, value):
            root: Given = each.result
            if each.result.entry.obstacle:
                root = Held(each.value)
                root.computed_by(each.result.entry, each.value)
            return Sighting(
                Alarm(step, bad), Computation(thread, [root], log=list(thread.tape.log))
            )
    return None


def _judge_output(output: Output, numbers: Iterator[float]) -> Sighting | None:
    found = [(*result, next(numbers)) for result in output.results]
    bad = [(name, root, peak) for name, root, peak in found if not math.isfinite(peak)]
    if not bad:
        return None
    name, _, peak = next((each for each in bad if math.isnan(each[2])), bad[0])
    alarm = Alarm(output.step, Badness.of_range(peak, peak), name)
    roots = [root for _, root, _ in bad]
    return Sighting(
        alarm, Computation(output.thread, roots, output.entry, log=list(output.thread.tape.log))
    )


def _results_among(
    output: Any, name: str, entry: Entry, habits: Habits
) -> list[tuple[str, Tensor]]:
    """Neither the arguments that it hands back, nor metrics."""
    every = leaves(output, name, objects=0 if _is_container(output) else 1)
    named = [(k, t) for k, t in every if t.is_floating_point() and id(t) not in entry.given]
    if any(tensor.requires_grad for _, tensor in named):
        habits.metrics.update(key for key, tensor in named if not tensor.requires_grad)
    return [(key, tensor) for key, tensor in named if key not in habits.metrics] or named


def _is_container(output: Any) -> bool:
    """The objects inside one, such as a cache, are no results."""
    return isinstance(output, Tensor | tuple | list | dict) or hasattr(
        output, "__dataclass_fields__"
    )


def loss_of(roots: Sequence[Any]) -> Tensor | None:
    """The sum of a backward pass's roots, if they are scalars."""
    if len(roots) == 1 and checks.are_ordinary(roots) and not roots[0].dim():
        loss: Tensor = roots[0].detach()
        return loss
    tensors = [root for root in roots if isinstance(root, Tensor) and root.numel() == 1]
    numbers = [each for root in tensors if (each := checks.real_numbers(root)) is not None]
    if len(numbers) != len(roots) or not numbers:
        return None
    return (
        numbers[0].reshape(())
        if len(numbers) == 1
        else torch.stack([n.sum() for n in numbers]).sum()
    )
