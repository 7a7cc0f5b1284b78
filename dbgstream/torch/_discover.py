"""Finds the models and optimizers of a program that `dbgstream run` started."""

import gc
import itertools
import os
import weakref
from typing import Any

import torch

from .._launch.settings import Settings
from .._publish import SyncPublisher, connect_sync
from . import _intercept
from ._attach import Attachment, configure, drop_collected
from ._harmless import harmless, log, tracer
from ._session import SESSIONS, SITES

SEARCHES = 100
# Modules that PyTorch puts around a model, and the child that holds it.
_WRAPPERS = {
    torch.nn.parallel.DistributedDataParallel: "module",
    torch.nn.DataParallel: "module",
    torch.jit.ONNXTracedModule: "inner",
    torch.nn.Module: "_orig_mod",  # what torch.compile returns
}


class _Discovery(_intercept.Finder):
    """A model is attached when it is first called, or when an optimizer first updates it."""

    def __init__(self, urls: list[str], trap: bool, uncompile: bool) -> None:
        self._urls, self._trap, self._uncompile = urls, trap, uncompile
        self._publisher: SyncPublisher | None = None
        self._considered: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._searches = 0

    def module_called(self, module: Any) -> None:
        if id(module) in self._considered or tracer():
            return
        self._considered[id(module)] = module
        # Losses, metrics and transforms are modules too, but have no parameters.
        if next(module.parameters(), None) is not None:
            self._attach_owners({id(module)})

    def optimizer_stepping(self, optimizer: Any) -> None:
        if id(optimizer) in self._considered:
            return
        self._considered[id(optimizer)] = optimizer
        self.optimizer_made(optimizer)
        attached = {id(slot.get()) for session in SESSIONS.values() for slot in session.slots}
        parameters = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if not parameters & attached:  # the model is called only from compiled code
            self._attach_owners(parameters)

    def code_compiled(self) -> None:
        if not SESSIONS and not self._optimizers and not self._searches:
            # A compiled function may be all that will ever call the model.
            self._attach_owners({id(p) for root in _outermost_modules() for p in root.parameters()})

    @harmless
    def optimizer_made(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)
        if session := SESSIONS.get(id(self._publisher)):
            session.clock.add(optimizer)

    def _attach_owners(self, wanted: set[int]) -> None:
        """Attaches the outermost modules that are, or that hold, the objects with these ids."""
        if torch.utils.data.get_worker_info() is not None:
            return
        self._searches += 1
        if self._searches > SEARCHES:
            if self._searches == SEARCHES + 1:
                log.warning("dbgstream has seen %d models, and attaches no more", SEARCHES)
            return
        gc.collect()  # a discarded model gives up its names
        drop_collected()
        for root in _outermost_modules():
            held = map(id, itertools.chain(root.modules(), root.parameters()))
            if not wanted.isdisjoint(held) and id(model := _unwrapped(root)) not in SITES:
                self._attach(model)

    def _attach(self, model: Any) -> None:
        if self._publisher is None:
            distributed = torch.distributed
            grouped = distributed.is_available() and distributed.is_initialized()
            chosen = not grouped or "DBGSTREAM_RANK" in os.environ
            rank = None if chosen else distributed.get_rank()
            self._publisher = connect_sync(self._urls, rank=rank)
        session = SESSIONS.get(id(self._publisher))
        taken = {other.scope for other in session.models} if session else set()
        kind = type(model).__name__
        prefixes = itertools.chain(["", kind], (f"{kind}{n}" for n in itertools.count(2)))
        prefix = next(text for text in prefixes if (f"{text}." if text else "") not in taken)
        Attachment(model, self._publisher, prefix, take_over=False)
        session = SESSIONS[id(self._publisher)]
        session.clock.guesses = True
        for optimizer in self._optimizers:
            session.clock.add(optimizer)
        configure(session, self._trap, self._uncompile)


def start(settings: Settings) -> None:
    discovery = _Discovery(list(settings.urls), settings.trap, settings.uncompile)
    _intercept.finder = discovery
    _intercept.install()
    initialize = torch.optim.Optimizer.__init__

    def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        initialize(optimizer, *args, **kwargs)
        discovery.optimizer_made(optimizer)

    torch.optim.Optimizer.__init__ = __init__


def _outermost_modules() -> list[Any]:
    # A module does not know its parent. `isinstance` would ask lazy proxies for their class.
    found = (item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module))
    modules = [module for module in found if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module._modules.values()}
    return [module for module in modules if id(module) not in children]


def _unwrapped(module: Any) -> Any:
    for kind, child in _WRAPPERS.items():
        if isinstance(module, kind) and child in module._modules:
            return _unwrapped(module._modules[child])
    return module
