"""Follows a job through its steps, sends its vitals, and hands them to the rules.

- The loss and the gradient norm come from the trap's checks where there is a trap. Everything else
  waits in the postbox for the trap's read, so vitals add none. Without a trap they make one a step.
- Nothing here changes a value of the job, or talks to another rank.
- The lock is taken under a trap's, and never the other way round.
"""

import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._adapt.batches import keep_batch
from ..._adapt.guard import log_failure
from ..._adapt.historian import Historian
from ..._adapt.sharing import Share
from ..._core import vitals as series
from ..._core.notes import NoteKind
from ..._core.symptom import Checksums
from ..._diagnose.symptoms import wording
from ..._diagnose.symptoms.monitor import Batch
from ..._diagnose.symptoms.schedule import is_milestone
from ..._publish import SyncPublisher
from .. import _compat
from .._clock import Clock
from .._guard import calling_line
from .._sites import Call, Model, ParameterRef, Site
from .._tree import is_dense, leaves
from ..capture import _checks as checks
from ..capture._lookout import BackwardPass, Computation, loss_of
from ..capture._ranks import world_size
from ..capture._rescue import gradients_of, parameters_of
from ..capture._tape import held_by
from ._leftovers import Leftovers
from ._postbox import Postbox
from ._replicas import Replicas
from ._sampling import Sampling
from ._weights import Elements, rate_of

F = TypeVar("F", bound=Callable[..., Any])

_MOST_SERIES = 16  # of losses, and of learning rates
_MOST_UNREAD = 256


def _guarded(method: F) -> F:
    """A failure here must not keep the trap from its checks."""

    @functools.wraps(method)
    def guarded(self: "Vitals", *arguments: Any) -> Any:
        with self.lock:
            try:
                return method(self, *arguments)
            except Exception as error:
                self.unseen[wording.FAILED] = None
                log_failure(method.__qualname__, error)
                return None

    return cast(F, guarded)


class _Pass(NamedTuple):
    step: int
    kind: Hashable
    is_scaled: bool
    inputs: list[tuple[str, weakref.ref[Tensor]]]


class Vitals(Historian):
    """`models` is its session's own list."""

    def __init__(self, publisher: SyncPublisher, models: list[Model], clock: Clock) -> None:
        super().__init__(Share(publisher, "torch"))
        self.lock = threading.RLock()
        self._models, self._clock = models, clock
        self._postbox = Postbox()
        self._elements, self._replicas = Elements(), Replicas()
        self.sampling: Sampling | None = Sampling(models, self._elements, ())
        self._scaler: weakref.ref[Any] | None = None
        self._scale = 1.0
        self._leftovers: weakref.WeakKeyDictionary[Optimizer, Leftovers]
        self._leftovers = weakref.WeakKeyDictionary()
        self._trainees: weakref.WeakKeyDictionary[Optimizer, list[Model]]
        self._trainees = weakref.WeakKeyDictionary()
        self._unread: dict[int, _Pass] = {}  # by the id of the trap's computation
        # Since the last backward pass: what tells one task from another, and the models' inputs.
        self._task: set[str] = set()
        self._inputs: list[tuple[str, weakref.ref[Tensor]]] = []
        self._loss: Tensor | None = None  # before scaling
        # In this step.
        self._values: dict[str, float] = {}
        self._losses: dict[Hashable, list[float]] = {}  # the position, the sum and the count
        self._in_training: set[Model] = set()
        self._has_trained = self._has_gradients = False

    @property
    def was_called(self) -> bool:
        """Whether one of its models has run with gradients since the last backward pass."""
        return bool(self._task)

    # The forward pass

    @_guarded
    def before_call(self, site: Site, args: Any, kwargs: Any) -> bool:
        """Of an outermost module. True if the calls inside are wanted."""
        if torch.is_grad_enabled() and len(self._task) < _MOST_SERIES:
            self._task.add(site.name)
            for key, value in (*enumerate(args), *kwargs.items()):
                if type(value) is str and value.isidentifier():  # a task's name, and no prompt
                    self._task.add(value)
                elif len(self._inputs) < _MOST_SERIES and isinstance(value, (Tensor, dict)):
                    named = leaves(value, f"{site.input_name}/{key}", 1)
                    self._inputs += [(name, weakref.ref(each)) for name, each in named]
        return self.sampling is not None and self.sampling.looks_into_call()

    @_guarded
    def before_sampled_call(self, call: Call) -> None:
        # Before a first step, nobody knows whether this is about to be compiled.
        if self.sampling is not None and (self.age or not _compat.has_compilable()):
            self.sampling.attention.enter(call)

    @_guarded
    def after_call(self, call: Call, tensors: list[tuple[str, Tensor]]) -> None:
        if self.sampling is not None:
            start = time.perf_counter()
            self.sampling.see_output(call, tensors)
            self.sampling.seconds += time.perf_counter() - start

    # The backward pass

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        self._scaler = weakref.ref(scaler)
        self._loss = loss if isinstance(loss, Tensor) else None

    @_guarded
    def before_backward(self, roots: Sequence[Any]) -> None:
        if self.sampling is not None:
            self.sampling.stop_tracing(roots)
        for leftovers in self._leftovers.values() if self._leftovers else ():
            leftovers.before_backward()

    @_guarded
    def after_backward(self, roots: Sequence[Any], computation: Computation | None) -> None:
        """With a `computation`, a trap will read the loss and the norm, and call `see_pass`."""
        step, unscaled, self._loss = self._publisher.current_step, self._loss, None
        losses = roots if unscaled is None else [unscaled]
        made_by = type(getattr(losses[0], "grad_fn", None)) if len(losses) else None
        kind: tuple[object, ...] = made_by, calling_line(), frozenset(self._task)
        this = _Pass(step, kind, unscaled is not None, self._inputs)
        self._task, self._inputs = set(), []
        self._in_training.update(m for m in self._models if getattr(m.root(), "training", True))
        if not self._has_gradients and is_milestone(self.age) and world_size() > 1:
            tell = functools.partial(self._send_checksums, step)
            self._replicas.measure(self._parameters(), self._postbox, tell)
        self._has_trained = self._has_gradients = True
        if this.is_scaled and self._scaler and (scaler := self._scaler()) is not None:
            self._postbox.post([_compat.loss_scale(scaler).clone()], self._see_scale)
        if self.sampling is not None:
            start = time.perf_counter()
            self.sampling.is_scaled = this.is_scaled
            self.sampling.after_backward()
            self.sampling.seconds += time.perf_counter() - start
        if computation is None:
            self._measure_pass(this, loss_of(losses))
        else:
            self._unread[id(computation)] = this
        if len(self._unread) > _MOST_UNREAD:
            del self._unread[next(iter(self._unread))]
        if len(self._postbox) > _MOST_UNREAD:
            self._postbox.flush()

    def _parameters(self) -> list[ParameterRef]:
        return [each for model in self._models for each in model.parameters()]

    def _measure_pass(self, this: _Pass, loss: Tensor | None) -> None:
        parameters = parameters_of(self._clock.optimizers)
        parameters = parameters or [p for e in self._parameters() if (p := e.get()) is not None]
        norms, has_loss = checks.total_norms(gradients_of(parameters)), loss is not None

        def receive(numbers: Iterator[float]) -> None:
            value = next(numbers) if has_loss else None
            self._see_numbers(this, value, math.hypot(*numbers) if norms else None, None)

        self._postbox.post([*([] if loss is None else [loss]), *norms], receive)

    def _see_scale(self, numbers: Iterator[float]) -> None:
        self._values[series.LOSS_SCALE] = scale = next(numbers)
        self._scale = scale or 1.0

    def riders(self) -> list[Tensor]:
        """For the trap's read. Their values go to `deliver`."""
        return self._postbox.scalars()

    @_guarded
    def deliver(self, numbers: Sequence[float]) -> None:
        self._postbox.deliver(numbers)

    @_guarded
    def see_pass(self, backward: BackwardPass, loss: float | None, norm: float | None) -> None:
        if this := self._unread.pop(id(backward.computation), None):
            self._see_numbers(this, loss, norm, backward.computation)

    def _see_numbers(
        self, this: _Pass, loss: float | None, norm: float | None, computation: Computation | None
    ) -> None:
        if norm is not None and this.is_scaled:  # a scaler overflows on purpose
            norm = norm / self._scale if math.isfinite(norm) else None
        if this.kind in self._losses or len(self._losses) < _MOST_SERIES:
            # Passes of one kind are the micro-batches of one loss.
            tally = self._losses.setdefault(this.kind, [len(self._losses), 0.0, 0])
            if loss is not None:
                tally[1:] = tally[1] + loss, tally[2] + 1
                self._values[series.numbered(series.LOSS, int(tally[0]))] = tally[1] / tally[2]
            if norm is not None:
                self._values[series.numbered(series.GRADIENT_NORM, int(tally[0]))] = norm

        def batch() -> Batch:
            named = [(name, reference()) for name, reference in this.inputs]
            held = held_by(computation.entries()) if computation else ()
            named += [(each.name, each.tensor) for each in held if not each.requires_grad]
            alive = [(name, tensor) for name, tensor in named if tensor is not None]
            data = [(n, t) for n, t in alive if is_dense(t) and not isinstance(t, nn.Parameter)]
            return keep_batch(data, this.step, self._publisher)

        self.monitor.see_pass(this.step, this.kind, loss, norm, batch)

    # The update

    def wants_skip(self) -> bool:
        return self.monitor.wants_skip()

    @_guarded
    def skipped(self) -> None:
        self._values[series.SKIPPED_SPIKE] = 1.0
        self.monitor.skipped()

    @_guarded
    def before_update(self, optimizer: Optimizer) -> None:
        """After the trap's turn, and so after its read."""
        if not self._has_gradients and optimizer not in self._clock.optimizers:
            return
        step, self._has_trained = self._publisher.current_step, True
        self._postbox.flush()
        self.monitor.see_update()
        if self._leftovers and (leftovers := self._leftovers.pop(optimizer, None)):
            leftovers.before_update(functools.partial(self.monitor.see_leftovers, step))
        if self._has_gradients:
            self.monitor.see_mode(step, id(optimizer), self._idle_layers(optimizer))
        if self.sampling is not None and self.sampling.weights is not None:
            start = time.perf_counter()
            self.sampling.weights.before_update(optimizer)
            own = set(map(id, parameters_of([optimizer])))
            parameters = [each for each in self._parameters() if id(each.get()) in own]
            self._leftovers[optimizer] = Leftovers(parameters, self._postbox)
            self._trainees.pop(optimizer, None)
            self.sampling.seconds += time.perf_counter() - start
        position = 0
        for each in self._clock.optimizers:
            for group in each.param_groups[: _MOST_SERIES - position]:
                if each is optimizer and (rate := rate_of(group)) is not None:
                    self._values[series.numbered(series.LEARNING_RATE, position)] = rate
                position += 1

    def _idle_layers(self, optimizer: Optimizer) -> list[str]:
        """Its dropout and batch norm, if all that the optimizer trains is in eval mode."""
        if len(self._in_training) == len(self._models):
            return []
        if optimizer not in self._trainees:
            own = {id(each) for each in parameters_of([optimizer]) if each.requires_grad}
            self._trainees[optimizer] = [
                m for m in self._models if any(id(each.get()) in own for each in m.parameters())
            ]
        models = self._trainees[optimizer]
        if not self._in_training.isdisjoint(models):
            return []
        modules = {site.name: site.module() for model in models for site in model.sites.values()}
        if any(getattr(each, "training", False) for each in modules.values()):
            return []
        return [name for name, module in modules.items() if _needs_training_mode(module)]

    # Between steps

    @_guarded
    def end_step(self, step: int) -> None:
        seconds = self.lap()
        if not self._has_trained:  # an evaluation, whose outputs the next sample keeps
            if self.sampling is not None:
                self.sampling.stop_tracing()
            return
        if series.LOSS not in self._values and not self._unread:  # no optimizer has made a read
            self._postbox.flush()
        self.send_step(step, self._values, seconds)
        self._values, self._losses, self._in_training = {}, {}, set()
        self._has_trained = self._has_gradients = False
        was_sampled = self.sampling is not None
        if self.sampling is not None:
            self._finish_sample(self.sampling, step)
        self.count_step(was_sampled)
        if self.schedule.is_due(self.age, seconds, self.monitor.wants_sample):
            self.sampling = Sampling(self._models, self._elements, self.monitor.weights.to_trace)

    def _finish_sample(self, sampling: Sampling, step: int) -> None:
        self.sampling, start, is_scaled = None, time.perf_counter(), sampling.is_scaled
        scalars, read = sampling.finish(step, self.age, list(self._clock.optimizers))

        def receive(numbers: Iterator[float]) -> None:
            self.send_sample(read(numbers, self._scale), is_scaled)

        self._postbox.post(scalars, receive)
        self.schedule.spent(sampling.seconds + time.perf_counter() - start)
        if _compat.compiler_has_run():
            self.unseen[wording.COMPILED] = None
        if any(model.is_sharded for model in self._models):
            self.unseen[wording.SHARDED] = None

    @_guarded
    def finish(self) -> None:
        self._postbox.flush()
        if self._has_trained:
            self.end_step(self._publisher.current_step)
            self._postbox.flush()
        if self.sampling is not None:
            self.sampling.stop_tracing()
        self.send_checkup(True)

    def _send_checksums(self, step: int, checksums: Checksums) -> None:
        self._publisher.note(NoteKind.CHECKSUMS, checksums.to_json(), step=step)


def _needs_training_mode(module: nn.Module | None) -> bool:
    if isinstance(module, _compat.BatchNorm):
        return module.track_running_stats
    if isinstance(module, _compat.Dropout):
        return module.p > 0
    return isinstance(module, nn.RNNBase | nn.MultiheadAttention) and module.dropout > 0
