"""Finds the models and optimizers of a program that `dbgstream run` or `attach` has entered."""

import gc
import itertools
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer

from .._adapt.guard import log
from .._adapt.sharing import launch
from .._core.errors import Unsupported
from .._launch.settings import Settings
from .._publish import SyncPublisher
from . import _compat, _hooks
from ._attach import Attachment, configure, drop_collected, forget_all, session_of
from ._guard import never_raises
from ._runtime import Finder, runtime
from ._session import Session
from ._sites import unwrapped
from .capture._rescue import parameters_of
from .watch._compiled import points

# Of the whole heap, for models that Python never calls. Each takes a tenth of a second or more.
_MOST_SEARCHES = 100


class _Discovery(Finder):
    """A model is attached when it is first called, or when an optimizer first updates it."""

    def __init__(self, settings: Settings) -> None:
        self.sets_traps = settings.trap
        self._settings = settings
        self._publisher: SyncPublisher | None = None
        self._considered: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        # A module does not know its parent.
        self._parents: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._searches = 0

    def adopted(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if not torch.compiler.is_compiling() and child is not None:
            known = self._parents.get(id(child))
            # A wrapper or a second owner does not take a module from its model.
            if known is None or not _is_child(child, known):
                self._parents[id(child)] = parent

    def module_called(self, module: nn.Module) -> None:
        if id(module) in self._considered or _compat.transform():
            return
        self._considered[id(module)] = module
        root, seen = module, {id(module)}
        while (parent := self._parents.get(id(root))) is not None and _is_child(root, parent):
            if id(parent) in seen:
                break
            root = parent
            seen.add(id(root))
        model = unwrapped(root)
        # Losses, metrics and transforms are modules too, but have no parameters.
        if next(module.parameters(), None) is None:
            return
        if site := runtime.sites.get(id(model)):  # it has been added to a model since
            runtime.sessions[site.model.owner].rescan()
        if id(module) not in runtime.sites:
            self._attach(model if any(each is module for each in model.modules()) else module)

    def optimizer_stepping(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._considered:
            return
        self._considered[id(optimizer)] = optimizer
        self.optimizer_made(optimizer)
        models = [model for each in runtime.sessions.values() for model in each.models]
        attached = {id(each.get()) for model in models for each in model.parameters()}
        parameters = set(map(id, parameters_of([optimizer])))
        is_sharded = any(m.is_sharded for each in runtime.sessions.values() for m in each.models)
        if not parameters & attached and not is_sharded:  # only compiled code calls the model
            self._search(parameters)
        if session := self._session():  # it may train plain tensors
            session.clock.add(optimizer)

    def code_compiled(self) -> None:
        if not runtime.sites and not self._searches:
            # A compiled function may be all that will ever call the model.
            trained = parameters_of(self._optimizers)
            self._search(set(map(id, trained)) if trained else None)

    @never_raises
    def optimizer_made(self, optimizer: Optimizer) -> None:
        self._optimizers[optimizer] = None
        if self._publisher is not None:
            session_of(self._publisher).clock.add(optimizer)

    def forked(self) -> None:
        self._publisher = None
        self._considered.clear()
        self._optimizers.clear()
        forget_all()

    def exiting(self) -> None:
        if self._publisher is not None:
            self._publisher.close()

    def _search(self, parameters: set[int] | None) -> None:
        """Attaches the models that hold the parameters with these ids, or any at all."""
        self._searches += 1
        if self._searches > _MOST_SEARCHES:
            return
        modules = live_modules()
        children = {id(child) for module in modules for child in module.children()}
        for root in modules:
            if id(root) in children or id(unwrapped(root)) in runtime.sites:
                continue
            if any(parameters is None or id(each) in parameters for each in root.parameters()):
                self._attach(unwrapped(root))

    def _session(self) -> Session | None:
        if torch.utils.data.get_worker_info() is not None:
            return None
        if self._publisher is not None:
            return session_of(self._publisher)
        settings = self._settings
        self._publisher = launch.connect(settings)
        session = session_of(self._publisher)
        session.clock.guesses, session.directory = True, settings.directory
        for optimizer in self._optimizers:
            session.clock.add(optimizer)
        configure(session, settings.on_fault if settings.trap else None, settings.uncompile)
        if settings.vitals:
            session.set_vitals(settings.mute, settings.skip_spikes)
        return session

    def _attach(self, model: nn.Module) -> None:
        session = self._session()
        if session is None:
            return
        drop_collected(keep=session.publisher)  # a discarded model gives up its names
        taken = {other.scope for other in session.models}
        kind = type(model).__name__
        prefixes = itertools.chain(["", kind], (f"{kind}{n}" for n in itertools.count(2)))
        prefix = next(text for text in prefixes if (f"{text}." if text else "") not in taken)
        Attachment(model, session.publisher, prefix, take_over=False)
        configure(session, None, self._settings.uncompile)


def start(settings: Settings) -> None:
    runtime.finder = discovery = _Discovery(settings)
    _hooks.install()
    if settings.compiled_watches:
        try:
            points.turn_on()
        except Unsupported as error:
            log.warning("dbgstream: %s", error)

    def around_optimizer(original: Any) -> Any:
        def __init__(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            discovery.optimizer_made(optimizer)

        return __init__

    def around_copy(original: Any) -> Any:
        def __setstate__(module: nn.Module, state: Any) -> None:
            original(module, state)
            for name, child in _compat.own_children(module).items():
                discovery.adopted(module, name, child)

        return __setstate__

    patches = _hooks.patches
    patches.wrap(Optimizer, "__init__", around_optimizer)
    patches.wrap(nn.Module, "__setstate__", around_copy)
    patches.on_undo(register_module_module_registration_hook(discovery.adopted).remove)
    for module in live_modules():  # there are some after `dbgstream attach`
        for name, child in module.named_children():
            discovery.adopted(module, name, child)
    for optimizer in _live_optimizers():
        discovery.optimizer_made(optimizer)


def _live_optimizers() -> list[Optimizer]:
    found = (item for item in gc.get_objects() if issubclass(type(item), Optimizer))
    return [each for each in found if "param_groups" in vars(each)]


def live_modules() -> list[nn.Module]:
    # `isinstance` would ask lazy proxies for their class.
    found = (item for item in gc.get_objects() if issubclass(type(item), nn.Module))
    return [module for module in found if _compat.is_built(module)]


def _is_child(child: nn.Module, parent: nn.Module) -> bool:
    return _compat.is_built(parent) and any(
        each is child for each in _compat.own_children(parent).values()
    )
