"""When the trap looks at its tape, and which of the things that it sees there are an alarm."""

import math
import threading
import weakref
from collections import OrderedDict, deque
from typing import TYPE_CHECKING, Any, cast

import torch

from . import _blame
from ._blame_backward import blame_gradient
from ._clock import Clock
from ._evidence import Case, History, build_case
from ._fates import Fate, Fates
from ._harmless import F, harmless, log
from ._leaves import numbers_of
from ._reports import Reports
from ._sites import GRAD, Call, Hook, Slot
from ._tape import (
    GRADIENT,
    LOSS,
    OUTPUT,
    PARAMETER,
    PARAMETER_GRADIENT,
    Probe,
    Tape,
)
from ._watch import takes_hooks

if TYPE_CHECKING:
    from .._publish import SyncPublisher

# A scaler that starts at 2**30 and halves is below 1 by then.
SKIPS_IN_A_ROW = 32
_RUN_UP_STEPS = 20
_TESTED_LOSSES = 16
_graph_task = torch._C._current_graph_task_id
_current_node = torch._C._current_autograd_node


def _locked(method: F) -> F:
    """The job may run the model on several threads."""

    def locked(trap: "Trap", *arguments: Any) -> None:
        with trap.lock:
            method(trap, *arguments)

    return cast(F, locked)


class Trap:
    def __init__(self, publisher: "SyncPublisher", clock: Clock, keep_bytes: int) -> None:
        self._publisher = publisher
        self._clock = clock
        self._tape = Tape(keep_bytes)
        self.lock = threading.RLock()
        self._open_roots = 0
        self._history: History = deque(maxlen=_RUN_UP_STEPS + 1)
        self._step = publisher.current_step
        # Reading `.grad` after the backward pass is cheaper, where that is soon enough.
        self._hooks_parameters = False
        self._hooks: dict[Slot, dict[int, tuple[Any, Any]]] = {}
        self._fates = Fates()
        # Each optimizer that has stepped, and those of its parameters that no module holds.
        self._updaters: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._reports = Reports(publisher)
        self._last_bad_step: int | None = None  # no reports until a whole step has been healthy
        self._suspended: Case | None = None  # an overflow that a scaler may be expecting
        self._skips = 0
        self._scaler: Any = None
        self._loss_is_scaled = False
        self._awaits_backward = False  # else nothing on the tape is of use to a later pass
        self._losses: list[Any] = []
        # What the job has tested since the forward pass. It counts if no backward pass follows.
        self._tested: deque[Any] = deque(maxlen=_TESTED_LOSSES)

    @_locked
    def enter(self, call: Call, args: Any, kwargs: Any, slots: list[Slot]) -> None:
        if call.parent is None and not call.recomputed:
            if self._tested:
                self.settle()
            idle = not self._awaits_backward and not self._open_roots
            if idle or self._tape.too_long or call.step != self._step:
                self._start_over()
            self._open_roots += 1
            self._hooks_parameters |= _blame.in_a_group()  # by then it has been all-reduced
            self._hook_parameters(slots)
        self._tape.enter(call, args, kwargs)
        if call.parent is None and call.recomputed:
            # Reentrant checkpointing starts a graph of its own from detached inputs.
            for index, item in enumerate(args):
                if type(item) is torch.Tensor and item.requires_grad and item.grad_fn is None:
                    self._hook(item, f"{call.site.name}/input/{index}", call)

    @_locked
    def leave(self, call: Call, tensors: list[tuple[str, Any]]) -> None:
        if not call.taped:  # it began before the trap was set
            return
        tape, differentiable = self._tape, False
        for name, tensor in tensors:
            is_new = call.recomputed or tape.add_output(name, tensor, call)
            if tensor.grad_fn is not None:
                differentiable = True
                if is_new:
                    self._hook(tensor, name, call)
        tape.leave(call)
        # Lazy parameters exist only now, and sharded ones are whole only during the call.
        self._hook_parameters(call.site.slots)
        if call.outer is None and not call.recomputed:
            self._awaits_backward |= differentiable
            self._open_roots -= call.parent is None
            if not self._awaits_backward and not self._open_roots:
                self._start_over()
            elif self._reads_after_each_pass():
                self.check()
        if tape.over_budget:
            self.check()
            tape.shrink(call.outer)

    @_locked
    def gradient(self, name: str, role: int, call: Call | None, tensor: Any, hooked: bool) -> None:
        tape = self._tape
        if self._losses:
            self._add_losses()
        probe = tape.add(name, role, call, tensor)
        if probe is not None:
            probe.node, probe.hooked = _current_node(), hooked
            if tape.over_budget:
                self.check()
                tape.shrink(None)

    def loss_tested(self, tensor: Any) -> None:
        if self._awaits_backward and tensor.grad_fn is not None and tensor.numel() == 1:
            self._tested.append(tensor.detach())

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        self._scaler, self._loss_is_scaled = scaler, True
        self._losses = [loss] if isinstance(loss, torch.Tensor) else []

    @_locked
    def before_backward(self, outputs: Any, slots: list[Slot]) -> None:
        self._tested.clear()
        if not self._tape.roots:
            self._follow_step()
            self._hooks_parameters = True  # nothing else shows whose backward pass this is
            self._hook_parameters(slots)
        if self._suspended and not self._scaler and _graph_task() == -1 and _are_clean(slots):
            self._count_skip()  # the job's own scaler has thrown the overflow away
        tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
        self._tape.graphs += [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
        if _graph_task() == -1 and not self._loss_is_scaled:
            # Kept until a gradient shows that this backward pass is about our model.
            self._losses = tensors

    @_locked
    def after_backward(self, accumulated: bool, slots: list[Slot]) -> None:
        if _graph_task() == -1:
            if accumulated and not self._hooks_parameters:
                parameters = {slot.name + GRAD: slot.get() for slot in slots}
                trained = {name: p for name, p in parameters.items() if takes_hooks(p)}
                self._tape.weigh(trained, PARAMETER_GRADIENT)
            self._losses, self._loss_is_scaled = [], False
            self._awaits_backward = False
            if self._reads_after_each_pass():
                self.check()
                self._tape.forget_backward()

    @_locked
    def before_update(self, optimizer: Any, slots: list[Slot]) -> None:
        self._follow_step()
        self.settle()
        if optimizer not in self._updaters:
            self._updaters[optimizer] = _loose_parameters(optimizer, slots)
            unusual = self._weigh(_slots_of(optimizer, slots))
            self._fates.habitual.update(probe.name for probe in unusual if math.isinf(probe.norm))

    @_locked
    def after_update(self, optimizer: Any, slots: list[Slot]) -> None:
        self.check()  # an optimizer with a closure has run the model since
        slots = _slots_of(optimizer, slots)
        unusual = self._weigh(slots)
        bad = [probe for probe in unusual if _blame.spoils_weights(probe, self._fates.habitual)]
        self._fates.is_harmed |= bool(bad)
        if bad and self._suspended:
            self._alarm(self._suspended.with_detail("The update let it reach the weights."))
        elif bad and self._is_armed():
            by_name = {slot.name: slot for slot in slots}
            verdict = _blame.blame_update(bad, by_name, optimizer, self._history[-1][1].keys())
            self._alarm(self._case(verdict))
        elif self._suspended:
            self.update_skipped()
        else:
            self._skips = 0
            if not (bad or self._fates.is_harmed):
                self._reports.clear_untried()
        if bad:
            self._last_bad_step = self._step
        self._start_over()

    @_locked
    def update_skipped(self) -> None:
        self.check()
        self._count_skip()
        self._start_over()

    def _count_skip(self) -> None:
        self._skips += 1
        scale = self._scaler.get_scale() if self._scaler else None
        self._publisher.note("skipped", {"scale": scale, "in_a_row": self._skips})
        log.info("step %d overflowed and did not reach the weights (scale %s)", self._step, scale)
        exhausted = self._skips > 1 and scale is not None and scale < 1
        if self._suspended and (exhausted or self._skips >= SKIPS_IN_A_ROW):
            down = "" if scale is None else f", and the loss scale is down to {scale:g}"
            detail = f"{self._skips} steps in a row have been skipped{down}."
            self._fates.is_harmed = True
            self._alarm(self._suspended.with_detail(detail))
        self._suspended = None

    @_locked
    def finish(self) -> None:
        self._start_over(is_last=True)
        for hooked in self._hooks.values():
            for _, handles in hooked.values():
                _remove(handles)
        self._hooks.clear()

    @_locked
    def settle(self) -> None:
        while self._tested:
            self._tape.add("loss", LOSS, None, self._tested.popleft())
        self.check()

    @_locked
    def check(self) -> None:
        if not self._tape.is_read and (unusual := self._read()):
            self._judge(unusual)

    def _judge(self, unusual: list[Probe]) -> None:
        tape = self._tape
        unusual = self._fates.sift(unusual, tape, is_scaled=self._scaler is not None)
        forward = [probe for probe in unusual if probe.role in (OUTPUT, LOSS)]
        first = _blame.first_forward_fault(forward, tape, self._fates.habitual)
        if first is not None:
            if self._is_armed():
                verdict = _blame.blame_forward(
                    first, tape, self._fates.habitual, self._fates.contained
                )
                verdict.details += _blame.spoiled_loose_parameters(self._updaters)
                earlier = self._suspended if verdict.cause == "parameter" else None
                self._alarm(earlier or self._case(verdict))
            self._last_bad_step = self._step
            return
        self._fates.note_infinities(forward)
        backward = [probe for probe in unusual if probe.role not in (OUTPUT, LOSS)]
        first = _blame.first_backward_fault(backward)
        if first is None or self._suspended:
            return
        if self._is_armed():
            case = self._case(blame_gradient(first, tape))
            if self._may_be_skipped(backward):
                self._suspended = case
                return
            self._alarm(case)
        self._last_bad_step = self._step

    def _may_be_skipped(self, gradients: list[Probe]) -> bool:
        if self._scaler is not None:
            return True
        if any(probe.dtype is torch.float16 for probe in gradients):
            # Some libraries scale the loss themselves. Their overflows begin as infinities.
            return _blame.has_infinity(gradients[0])
        will_update = self._clock.running or bool(self._updaters)
        return will_update and not any(math.isnan(probe.norm) for probe in gradients)

    def _reads_after_each_pass(self) -> bool:
        """Reading costs nothing on the CPU. Elsewhere it waits for the update, if one will come."""
        return not self._clock.running or self._tape.on_cpu

    def _follow_step(self) -> None:
        """For a model that only compiled code calls, so that no forward pass has been seen."""
        if not self._tape.roots and self._step != self._publisher.current_step:
            self._start_over()

    def _start_over(self, is_last: bool = False) -> None:
        self.settle()
        step = self._publisher.current_step
        fate = self._fates.end_pass(self._tape, ends_step=is_last or step != self._step)
        self._reports.settle(fate)
        # A NaN that went nowhere must not hide a later one.
        if fate in (Fate.HARMLESS, Fate.UNTRIED) and self._last_bad_step == self._step:
            self._last_bad_step = None
        self._tape.clear()
        self._awaits_backward = False
        if step != self._step:
            self._fates.end_step(had_fault=self._last_bad_step == self._step)
            self._step, self._tape.position = step, 0

    def _is_armed(self) -> bool:
        recovered = self._last_bad_step is None or abs(self._step - self._last_bad_step) > 1
        return recovered and not self._reports.are_used_up

    def _case(self, verdict: _blame.Verdict) -> Case:
        return build_case(verdict, self._step, self._tape, self._history)

    def _alarm(self, case: Case) -> None:
        self._suspended, self._last_bad_step = None, self._step
        self._reports.offer(case, has_done_harm=self._fates.is_harmed)

    def _read(self) -> list[Probe]:
        norms, unusual = self._tape.read()
        if not self._history or self._history[-1][0] != self._step:
            self._history.append((self._step, {}))
        self._history[-1][1].update(norms)
        return unusual

    def _add_losses(self) -> None:
        losses, self._losses = self._losses, []
        for loss in losses:
            if loss.numel() == 1:
                self._tape.add("loss", LOSS, None, loss)

    def _weigh(self, slots: list[Slot]) -> list[Probe]:
        self._tape.weigh({slot.name: slot.get() for slot in slots}, PARAMETER)
        return self._read()

    def _hook_parameters(self, slots: list[Slot]) -> None:
        for slot in slots if self._hooks_parameters else ():
            parameter = slot.get()
            hooked = self._hooks.get(slot)
            if (hooked is None or id(parameter) not in hooked) and takes_hooks(parameter):
                hooked = self._hooks.setdefault(slot, {})
                if len(hooked) == 2:  # a sharded parameter and its whole are the most in use
                    _remove(hooked.pop(next(iter(hooked)))[1])
                hooked[id(parameter)] = parameter, self._hook(parameter, slot.name, None)

    def _hook(self, tensor: Any, name: str, call: Call | None) -> list[Any]:
        """Looks at a gradient first, and again after the job's own hooks if it has any."""
        if call and type(tensor) is torch.Tensor and tensor._backward_hooks is None:
            # What register_hook does, less a handle: these hooks end with their tensor.
            tensor._backward_hooks = OrderedDict({-1: _Seen(self, name, call, hooked=False)})
            if tensor.grad_fn is not None:
                tensor.grad_fn._register_hook_dict(tensor)
            return []
        handles = [tensor.register_hook(_Seen(self, name, call, hooked=False))]
        hooks = tensor._backward_hooks
        if len(hooks) > 1:
            # Autograd goes by the order of insertion, not by that of the OrderedDict.
            theirs = [key for key, hook in hooks.items() if not isinstance(hook, Hook)]
            for key in theirs:
                hooks[key] = hooks.pop(key)
            if theirs:
                handles.append(tensor.register_hook(_Seen(self, name, call, hooked=True)))
        return handles


class _Seen(Hook):
    __slots__ = ("call", "hooked", "name", "trap")

    def __init__(self, trap: Trap, name: str, call: Call | None, hooked: bool) -> None:
        self.trap, self.name, self.call, self.hooked = trap, name + GRAD, call, hooked

    @harmless
    def __call__(self, gradient: Any) -> None:
        if gradient is not None:
            role = GRADIENT if self.call else PARAMETER_GRADIENT
            self.trap.gradient(self.name, role, self.call, gradient, self.hooked)


def _are_clean(slots: list[Slot]) -> bool:
    gradients = (slot.get().grad for slot in slots if takes_hooks(slot.get()))
    held = (numbers_of(gradient) for gradient in gradients if gradient is not None)
    return all(numbers is None or numbers.isfinite().all() for numbers in held)


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


def _slots_of(optimizer: Any, slots: list[Slot]) -> list[Slot]:
    owned = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return [slot for slot in slots if id(slot.get()) in owned]


def _loose_parameters(optimizer: Any, slots: list[Slot]) -> list[Any]:
    held = {id(slot.get()) for slot in slots}
    return [p for group in optimizer.param_groups for p in group["params"] if id(p) not in held]
