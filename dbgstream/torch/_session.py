"""Everything that is attached to one publisher: its names, its steps, its watches and its trap."""

import os
import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch

from .._core.events import Name
from .._core.frameworks import describe
from ._clock import Clock
from ._compat import local_shard
from ._harmless import tracer
from ._leaves import leaves, replaced
from ._silence import Silence
from ._sites import GRAD, Call, Site, Slot
from ._trap import Trap
from ._watch import Watches

if TYPE_CHECKING:
    from .._publish import SyncPublisher

SITES: dict[int, Site] = {}  # by the id of the module
SESSIONS: dict[int, "Session"] = {}  # by the id of the publisher

# With every gate closed, one outermost call in this many still looks for new outputs.
_SURVEY_EVERY = 64
_OUTPUTS_PER_MODULE = 1000
_graph_task = torch._C._current_graph_task_id
_next_node = torch.autograd._get_sequence_nr


class Model:
    """An attached module and what is under it."""

    def __init__(self, root: Any, prefix: str, session: "Session") -> None:
        self.root = weakref.ref(root)
        self.scope = f"{prefix}." if prefix else ""
        # A child may be called `output` too, and keeps its name.
        self.name = prefix or "output"
        while not prefix and (self.name in root._modules or self.name in root._parameters):
            self.name += "_"
        self.session = session
        self.sites: dict[int, Site] = {}

    def scan(self, take_over: bool = False) -> list[Name]:
        """Follows changes to the model, and returns the names that are new."""
        root, names, found, seen = self.root(), [], {}, set()
        for path, module in () if root is None else root.named_modules():
            key, owner = id(module), SITES.get(id(module))
            if owner is not None and owner is not self.sites.get(key) and not take_over:
                continue
            name = self.scope + path if path else self.name
            site = self.sites.get(key)
            if site is None or site.name != name or site.module() is not module:
                site = Site(module, name, f"{name}." if path else self.scope, self.session)
                # Before the module's id can be given to another object.
                site.module = weakref.ref(module, lambda _, key=key: SITES.pop(key, None))  # type: ignore[misc]
                names += [Name(name, kind=site.kind), Name(name + GRAD, kind=site.kind)]
            found[key] = SITES[key] = site
            old, site.slots = {slot.key: slot for slot in site.slots}, []
            for attribute, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    slot = old.get(attribute) or Slot(site, attribute, site.scope + attribute)
                    site.slots.append(slot)
                    if attribute not in old:
                        names += _names_of(slot.name, "Parameter", parameter)
        self.forget(keep=found)
        return names

    def forget(self, keep: dict[int, Site]) -> None:
        for key, site in self.sites.items():
            if key not in keep and SITES.get(key) is site:
                del SITES[key]
        self.sites = keep


class Session:
    def __init__(self, publisher: "SyncPublisher") -> None:
        self.publisher = publisher
        self.models: list[Model] = []
        self.slots: list[Slot] = []
        self.clock = Clock()
        self.silence = Silence(publisher)
        self.watches = Watches(publisher, self.silence, self.follow_gates)
        self.trap: Trap | None = None
        self._strangers: weakref.WeakSet[type] = weakref.WeakSet()
        self._epoch = -1
        self._step = -1
        self._updates = 0  # optimizer steps since a loss was last scaled

    def add(self, root: Any, prefix: str, take_over: bool) -> Model:
        model = Model(root, prefix, self)
        self.models.append(model)
        self.publisher.declare(model.scan(take_over))
        self._epoch = -1
        return model

    def remove(self, model: Model) -> None:
        if self.trap:
            self.trap.finish()
        self.models.remove(model)
        model.forget(keep={})
        self.watches.unhook()
        self.slots, self._epoch = [], -1
        if not self.models:
            self.watches.close()
            self.trap = None

    def follow_gates(self) -> None:
        epoch = self.publisher.gate_epoch
        if epoch != self._epoch and self.models:
            self._epoch = epoch
            self._scan()

    def stranger_called(self, module: Any) -> None:
        """Either the model has changed, or its code makes modules as it goes."""
        if type(module) not in self._strangers:
            self._scan()
            if id(module) not in SITES:
                self._strangers.add(type(module))

    def enter(self, site: Site, parent: Call | None, args: Any, kwargs: Any) -> Call | None:
        self.follow_gates()
        idle = self.trap is None and not self.watches.open
        if idle and parent is not None and not parent.survey:
            return None
        if transform := tracer():
            if not idle:
                self.silence.tell(f"Watches and the trap see nothing under {transform}.")
            return None
        recomputed = _graph_task() != -1
        if parent is None and not recomputed and self.clock.was_updated_by_hand(self.slots):
            self._advance()
        step = self.publisher.current_step
        call = Call(site, parent, step, recomputed)
        if parent is not None:
            call.survey = parent.survey
        elif not recomputed:
            call.survey = site.outermost_calls % _SURVEY_EVERY < 2
            site.outermost_calls += 1
            self._notice_step()
            self.watches.begin_pass(self.slots)
            self.silence.begin_call()
        if not recomputed:
            if site.counted_step != step:
                site.counted_step, site.calls = step, 0
            call.number = site.calls
            site.calls += 1
        call.first_node = _next_node()
        if self.trap:
            self.trap.enter(call, args, kwargs, self.slots)
        return call

    def leave(self, call: Call, output: Any) -> Any:
        """Returns the module's output if a pause has edited it, else None."""
        site = call.site
        if type(output) is torch.Tensor:
            tensors = [(site.name, output)]
            if not site.described:
                site.described = True
                self.publisher.declare(_names_of(site.name, site.kind, output))
        else:
            tensors = list(leaves(output, site.name))[:_OUTPUTS_PER_MODULE]
            self._offer(site, tensors)
        if self.trap:
            self.trap.leave(call, tensors)
        if not self.watches.open:
            return None
        edits = self.watches.offer_outputs(call, tensors)
        if call.parent is None and not call.recomputed and output is not None:
            self.silence.end_call(site)
        return replaced(output, site.name, edits) if edits else None

    def before_backward(self, outputs: Any) -> None:
        self.follow_gates()
        if self.trap and not tracer():
            self.trap.before_backward(outputs, self.slots)

    def after_backward(self, accumulated: bool) -> None:
        if accumulated and _graph_task() == -1:
            self.clock.gradients_computed(self.slots)
        if self.trap and not tracer():
            self.trap.after_backward(accumulated, self.slots)

    def loss_tested(self, tensor: Any) -> None:
        if self.trap and not tracer():
            self.trap.loss_tested(tensor)

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        self._updates = 0
        if self.trap:
            self.trap.loss_scaled(scaler, loss)

    def scaler_updating(self, scaler: Any) -> None:
        # A scaler that found an overflow has not called the optimizer at all.
        if not self._updates:
            if self.trap:
                self.trap.update_skipped()
            if self.clock.running:
                self.clock.skip()
                self._advance()

    def before_update(self, optimizer: Any) -> None:
        if self.clock.overdue(optimizer):
            self._advance()
        self.follow_gates()
        self.watches.begin_pass(self.slots)
        if self.trap:
            self.trap.before_update(optimizer, self.slots)

    def after_update(self, optimizer: Any) -> None:
        self._updates += 1
        if self.trap:
            self.trap.after_update(optimizer, self.slots)
        if self.clock.completes_step(optimizer):
            self._advance()

    def settle(self) -> None:
        self.follow_gates()
        self.watches.choose_stance(may_restore=False)  # this may not be the job's own thread
        if self.trap:
            self.trap.settle()

    def warn_of_compilation(self) -> None:
        self.silence.warn_of_compilation()

    def _advance(self) -> None:
        self.publisher.step()
        self.follow_gates()
        self._notice_step()
        self.watches.hook_parameters(self.slots)

    def _notice_step(self) -> None:
        step = self.publisher.current_step
        if step != self._step:
            self.silence.end_step(self._step)
            self.watches.begin_step()
            self._step = step

    def _scan(self) -> None:
        if new := [name for model in self.models for name in model.scan()]:
            self.publisher.declare(new)
        sites = [site for model in self.models for site in model.sites.values()]
        self.slots = [slot for site in sites for slot in site.slots]
        self.watches.follow_gates(sites, self.slots)

    def _offer(self, site: Site, tensors: list[tuple[str, Any]]) -> None:
        """Declares the leaves of an output, which are not known until it has been seen."""
        new = [(name, tensor) for name, tensor in tensors if name not in site.outputs]
        if new and len(site.outputs) <= _OUTPUTS_PER_MODULE:
            site.outputs.update(name for name, _ in new)
            self.publisher.declare([n for name, t in new for n in _names_of(name, site.kind, t)])
            self.watches.follow_new_outputs(site)


def _after_fork() -> None:
    for session in SESSIONS.values():
        if session.trap:
            session.trap.lock = threading.RLock()  # whoever held it is not in this process


os.register_at_fork(after_in_child=_after_fork)


def _names_of(name: str, kind: str, tensor: Any) -> list[Name]:
    dtype, shape = describe(tensor)
    device = str(local_shard(tensor).device)
    differentiable = dtype.startswith(("float", "bfloat", "complex"))
    texts = (name, name + GRAD) if differentiable else (name,)
    return [Name(text, device=device, dtype=dtype, shape=shape, kind=kind) for text in texts]
