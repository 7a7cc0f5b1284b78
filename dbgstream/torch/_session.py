"""Everything that is attached to one publisher: its names, its steps, its watches and its trap."""

import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._adapt.sharing import Share
from .._core import limits
from .._core.events import Name
from .._core.policies import Policy, TrapRequest
from .._core.refs import gradient_of
from .._publish import SyncPublisher
from . import _compat
from ._clock import Clock
from ._guard import never_raises
from ._sites import Call, Model, ParameterRef, Site, names_of
from ._tree import leaves, replaced
from .capture._ranks import world_size
from .capture._thread import Thread
from .capture._trap import Trap
from .vitals._vitals import Vitals
from .watch._idle import IdleWatchReporter
from .watch._watches import Watches

KEEP_BYTES = limits.GIB
# With every gate closed, one outermost call in this many still looks for new outputs.
_SURVEY_EVERY = 64
_OUTPUTS_PER_MODULE = 1000
_LOCK_SECONDS = 5.0


class Session:
    """`registry` has every attached module by its id. `thread` gives the caller's tape."""

    def __init__(
        self, publisher: SyncPublisher, registry: dict[int, Site], thread: Callable[[], Thread]
    ) -> None:
        self.publisher = publisher
        self.models: list[Model] = []
        self.parameters: list[ParameterRef] = []
        self.clock = Clock()
        self.idle = IdleWatchReporter(publisher)
        self.watches = Watches(publisher, self.idle, self.follow_gates)
        self.trap: Trap | None = None
        self.vitals: Vitals | None = None
        self.keep_bytes = KEEP_BYTES
        self.directory: str | None = None  # where a stopped job saves its state
        self.first_step = publisher.current_step
        self.home = threading.get_ident()
        self.gates, self.epoch = publisher.adapter.gates, -1
        self._registry, self._thread = registry, thread
        self._unregistered: weakref.WeakSet[type] = weakref.WeakSet()
        self._step = publisher.current_step
        self._is_inferring = self._is_late = False
        self._request: TrapRequest | None = None
        self._was_lifted = False
        self._share = Share(publisher, "torch")
        publisher.add_barrier(self.settle)
        publisher.adapter.on_close(self.end)
        publisher.adapter.on_trap_request(self._answer, "torch")

    def add(self, root: nn.Module, prefix: str, take_over: bool) -> Model:
        model = Model(root, prefix, self._registry, id(self.publisher))
        self.models.append(model)
        self.publisher.declare(model.scan(take_over))
        self.epoch = -1
        if trap := self.trap:
            with trap.lock:
                trap.models_changed(model)
        return model

    def remove(self, model: Model, keeps_trap: bool = False) -> None:
        if len(self.models) == 1 and not keeps_trap:
            self.end()
        else:
            self.settle()
        self.models.remove(model)
        model.forget(keep={})
        self.watches.unhook()
        self.parameters, self.epoch = [], -1
        if trap := self.trap:
            with trap.lock:
                trap.models_changed(None)

    def close(self) -> None:
        self.watches.close()
        self.publisher.adapter.on_trap_request(None, "torch")

    def set_vitals(self, muted: Collection[str], skips_spikes: bool) -> None:
        """Skipping spikes takes a trap that acts, and so turns `continue` into `skip`."""
        if self.vitals is None:
            self.vitals = Vitals(self.publisher, self.models, self.clock)
        self.vitals.mute(muted)
        if skips_spikes and (self.trap is None or self.trap.course.policy == "continue"):
            self.set_trap("skip")
        if self.trap is not None:
            self.trap.lookout.observer = self.vitals
            self.trap.decider.skips_spikes |= skips_spikes

    @never_raises
    def end(self) -> None:
        self.finish()
        vitals, self.vitals = self.vitals, None
        if vitals is not None:
            vitals.finish()

    # The trap

    def set_trap(self, policy: Policy) -> None:
        if self.trap is not None:
            self.trap.decider.change(policy)
            return
        self.trap = trap = Trap(
            self.publisher, self.models, policy, self.keep_bytes, self.first_step, self._thread
        )
        trap.lookout.observer = self.vitals
        trap.decider.directory = self.directory
        trap.may_train = lambda: bool(self.clock.optimizers) or trap.course.policy != "continue"
        trap.reporter.edit = lambda: self.watches.replay_edit if self.watches.has_edits else None
        if self._was_lifted:
            trap.reporter.ledger.missed("The trap was lifted for some steps.")
        self.publisher.adapter.on_skip_request(trap.updates.ask_to_skip, "torch")

    def _answer(self, request: TrapRequest) -> str | None:
        """In the senders' thread. Setting and lifting wait for the job's next outermost call."""
        trap = self.trap
        if trap is None:
            if request.on and request.on_fault not in (None, "continue") and not self._can_act():
                return "its ranks see different gradients, so the policy must be given at the start"
        elif not request.on or request.on_fault:
            if refusal := trap.decider.refusal(request.on_fault if request.on else None):
                return refusal
            if request.on and request.on_fault:
                trap.decider.change(request.on_fault)
        self._request = request if request.on != (trap is not None) else None
        if self._request is not None:
            self.publisher.adapter.set_trap_status(
                (request.on_fault or "continue") if request.on else None, 0
            )
        return None

    def _can_act(self) -> bool:
        return world_size() == 1 or all(m.is_replicated and not m.is_sharded for m in self.models)

    def _follow_request(self) -> None:
        request, self._request = self._request, None
        if request is not None and request.on:
            self.set_trap(request.on_fault or "continue")
        elif request is not None and self.trap is not None:
            self.trap.reporter.ledger.missed(f"The trap was lifted at step {self._step}.")
            self._was_lifted = True
            self.finish()

    @never_raises
    def settle(self) -> None:
        """When the job steps, flushes or closes the publisher, which any thread may do."""
        self.follow_gates()
        self.watches.choose_stance(may_restore=False)
        if (trap := self.trap) and not self._is_late and trap.lock.acquire(timeout=_LOCK_SECONDS):
            try:
                trap.settle(self._thread())
            finally:
                trap.lock.release()

    @never_raises
    def finish(self) -> None:
        if (trap := self.trap) and trap.lock.acquire(timeout=_LOCK_SECONDS):
            try:
                self.trap = None
                self.publisher.adapter.on_skip_request(None, "torch")
                trap.finish(self._thread())
            finally:
                trap.lock.release()
                self._thread().forget()

    # Modules

    def follow_gates(self) -> None:
        epoch = self.gates.epoch
        if epoch != self.epoch and self.models:
            self.epoch = epoch
            self.rescan()

    def on_unregistered_module(self, module: nn.Module) -> None:
        """Either the model has changed, or its code makes modules as it goes."""
        if type(module) not in self._unregistered:
            self.rescan()
            if id(module) not in self._registry:
                self._unregistered.add(type(module))
        if self.vitals and self.vitals.sampling and id(module) not in self._registry:
            self.vitals.sampling.see_stray(module)

    def enter(self, site: Site, parent: Call | None, args: Any, kwargs: Any) -> Call | None:
        self.follow_gates()
        if transform := _compat.transform():
            if self.trap or self.watches.open:
                self.idle.tell(f"Watches and the trap see nothing under {transform}.")
            return None
        call = Call(site, parent, recomputed=_compat.in_backward())
        if parent is not None:
            call.survey, call.is_sampled = parent.survey, parent.is_sampled
        elif not call.recomputed:
            call.survey = site.outermost_calls % _SURVEY_EVERY < 2
            site.outermost_calls += 1
            self.begin_outermost(site)
            if self.vitals and self.vitals.before_call(site, args, kwargs):
                call.survey = call.is_sampled = True
            self.watches.begin_pass(self.parameters)
            self.idle.begin_call()
        if not call.recomputed:
            call.number = self.count_call(site)
            if call.is_sampled and self.vitals:
                self.vitals.before_sampled_call(call)
        call.first_node = _compat.next_node_number()
        return call

    def count_call(self, site: Site) -> int:
        number = site.count_call(self._step)
        in_request = self.publisher.adapter.count_in_request(site)
        return number if in_request is None else in_request

    def begin_outermost(self, site: Site | None) -> None:
        """Of a module, or else of a compiled function."""
        clock, publisher = self.clock, self.publisher
        module = site.module() if site else None
        is_training = torch.is_grad_enabled() and getattr(module, "training", True)
        if self._request is not None:
            self._follow_request()
        is_counting = clock.guesses or clock.adopts or clock.optimizers
        if site is not None and site.outermost_calls == 1 and is_counting:
            clock.look_for_trainer()
        if (step := clock.trainer_step()) is not None:
            if not clock.has_trained:
                self._start_at(step)
            elif step != publisher.current_step and is_training:
                publisher.step(step)
        elif (
            is_training and clock.adopt_strangers(publisher.current_step)
        ) or clock.was_updated_by_hand(self.parameters):
            self._advance()
        elif clock.guesses and not (clock.has_trained or clock.optimizers or is_training):
            if self._is_inferring and (
                site is None or site.is_model or site.counted_step == self._step
            ):
                self._advance()
            self._is_inferring = True
        elif self._is_inferring:  # that was an evaluation before training
            self._is_inferring = False
            publisher.step(self.first_step)
        is_first = is_training and clock.optimizers and not clock.has_trained
        if is_first and publisher.current_step and self._share.is_taken():
            self._advance()  # that was the last step of another framework's training
        clock.model_called()
        self._notice_step()

    def _start_at(self, step: int) -> None:
        self.first_step = step
        self.publisher.step(step)
        if self.trap is not None:
            self.trap.reporter.ledger.start_step = step

    def leave(self, call: Call, output: Any) -> tuple[list[tuple[str, Tensor]], Any]:
        """Returns the module's tensors by name, and its output if a pause has edited it."""
        site = call.site
        if type(output) is Tensor:
            tensors = [(site.name, output)]
            if not site.described:
                self.declare_outputs(site, tensors)
        else:
            tensors = list(leaves(output, site.name))[:_OUTPUTS_PER_MODULE]
            self.declare_outputs(site, tensors)
        if call.is_sampled and self.vitals and not call.recomputed:
            self.vitals.after_call(call, tensors)
        if not self.watches.open:
            return tensors, None
        edits = self.watches.offer_outputs(call, tensors)
        if call.parent is None and not call.recomputed and output is not None:
            self.idle.end_call(site)
        if not edits:
            return tensors, None
        return [(n, edits.get(n, t)) for n, t in tensors], replaced(output, site.name, edits)

    # Optimizers

    def optimizers(self) -> list[Optimizer]:
        return [each for ref in self.clock.optimizers.keyrefs() if (each := ref()) is not None]

    def before_update(self, optimizer: Optimizer) -> None:
        if self.clock.is_overdue(optimizer):
            self._advance(is_late=True)
        self.follow_gates()
        self.watches.begin_pass(self.parameters)

    def after_update(self, optimizer: Optimizer) -> None:
        if self.clock.completes_step(optimizer):
            self._advance()
        elif self.clock.adopts and optimizer not in self.clock.optimizers:
            weights = (
                w for m in self.models if (root := m.root()) is not None for w in root.parameters()
            )
            self.clock.stranger_stepped(optimizer, self.publisher.current_step, weights)

    def _advance(self, is_late: bool = False) -> None:
        """If `is_late`, the step ended some time ago, and what the trap has seen is the next's."""
        self._is_late = is_late
        try:
            self.publisher.step()
            self.follow_gates()
            self._notice_step()
        finally:
            self._is_late = False
        self.watches.hook_parameters(self.parameters)

    def _notice_step(self) -> None:
        step = self.publisher.current_step
        if step == self._step:
            return
        if (trap := self.trap) and not self._is_late:
            thread = self._thread()
            with trap.lock:
                trap.end_step(thread)
            thread.end_step(will_train=self.clock.has_trained)
        if self.vitals is not None:
            self.vitals.end_step(self._step)
        if self.publisher.current_request is None:  # requests overlap, so none has ended here
            self.idle.end_step(self._step)
        self.watches.begin_step()
        self._step = step

    def rescan(self) -> None:
        if new := [name for model in self.models for name in model.scan()]:
            self.publisher.declare(new)
        sites = [site for model in self.models for site in model.sites.values()]
        self.parameters = [each for site in sites for each in site.parameters]
        self.watches.follow_gates(sites, self.parameters)

    def declare_outputs(self, site: Site, tensors: list[tuple[str, Tensor]]) -> None:
        """The leaves of an output are not known until it has been seen."""
        if not site.described and tensors and tensors[0][0] == site.name:
            site.described = True
            output = tensors[0][1]
            self.publisher.declare(names_of(site.name, site.kind, output))
            if not (output.is_floating_point() or output.is_complex()):
                name, reason = gradient_of(site.name), "its output is no floating-point tensor"
                self.publisher.declare([Name(name, kind=site.kind, unavailable=reason)])
        new = [(name, tensor) for name, tensor in tensors if name not in site.outputs]
        if new and len(site.outputs) <= _OUTPUTS_PER_MODULE:
            site.outputs.update(name for name, _ in new)
            self.publisher.declare([n for name, t in new for n in names_of(name, site.kind, t)])
            self.watches.follow_new_outputs(site)
