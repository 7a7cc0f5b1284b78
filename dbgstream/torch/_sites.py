"""The models, modules and parameters that have names, and one call of such a module."""

import weakref
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from .._core import frameworks
from .._core.events import Name
from .._core.refs import PARAMETER_KIND, gradient_of
from .._diagnose.record import Scope
from . import _compat

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_INNER = (_compat.COMPILED_CHILD, *_compat.HIDDEN_CHILDREN)


class Site:
    """A module. Nothing is stored on the module itself, so copies and pickles of it are clean."""

    def __init__(self, module: nn.Module, name: str, scope: str, model: "Model") -> None:
        self.module = weakref.ref(module)
        self.name = name
        self.scope = scope  # what the names of its children begin with
        self.kind = type(module).__name__
        self.model = model
        self.parameters: list[ParameterRef] = []
        self.outputs = {name}
        self.arguments: set[str] = set()  # the names of the tensors of its outermost calls
        self.sources: dict[str, tuple[str, ...]] | None = None  # of each output, once traced
        self.described = False  # whether the dtype and shape of its output have been declared
        self.calls = 0  # in the step `counted_step`
        self.counted_step = -1
        self.outermost_calls = 0

    @property
    def is_model(self) -> bool:
        return self.name == self.model.name

    @property
    def input_name(self) -> str:
        """What the names of its arguments begin with."""
        return f"{self.name}/input" if self.scope else "input"

    def count_call(self, step: int) -> int:
        """Returns how many calls the step has had before this one."""
        if self.counted_step != step:
            self.counted_step, self.calls = step, 0
        self.calls += 1
        return self.calls - 1

    def blamed(self, iteration: int | None = None) -> Scope:
        return Scope(
            self.name, self.kind, iteration, is_model=not self.scope or self.name == self.kind
        )


class ParameterRef:
    """A parameter, looked up at each use: sharding and loading put other objects in its place."""

    def __init__(self, site: Site, key: str, name: str) -> None:
        self.site = site
        self.key = key
        self.name = name
        self.backwards = 0
        self.is_frozen: bool | None = None  # as it was last declared

    def get(self) -> Any:
        module = self.site.module()
        if module is None:
            return None
        parameters = _compat.own_parameters(module)
        return parameters[self.key] if self.key in parameters else None  # noqa: SIM401 (TorchScript)


class Model:
    """An attached module and what is under it.

    `registry` has every attached module by its id, and `owner` is the key of the model's session.
    """

    def __init__(self, root: nn.Module, prefix: str, registry: dict[int, Site], owner: int) -> None:
        self.root = weakref.ref(root)
        self.prefix = prefix
        self.scope = f"{prefix}." if prefix else ""
        # A child may be called `output` too, and keeps its name.
        self.name = prefix or "output"
        taken = {*_compat.own_children(root).keys(), *_compat.own_parameters(root).keys()}
        while not prefix and self.name in taken:
            self.name += "_"
        self.owner = owner
        self.sites: dict[int, Site] = {}
        self.is_sharded = False
        # Whether DistributedDataParallel averages its gradients over all ranks.
        self.is_replicated = False
        # The modules that have buffers, and a count of the changes that `scan` has found.
        self.buffered: list[Site] = []
        self.revision = 0
        self._registry = registry

    def scan(self, take_over: bool = False) -> list[Name]:
        """Follows changes to the model, and returns the names that are new."""
        root, registry = self.root(), self._registry
        names: list[Name] = []
        found: dict[int, Site] = {}
        seen: set[int] = set()
        self.buffered = []
        for path, module in () if root is None else root.named_modules():
            key, owner = id(module), registry.get(id(module))
            if owner is not None and owner is not self.sites.get(key) and not take_over:
                continue
            self.is_sharded |= _is_sharded(module)
            if any(child in _compat.own_children(module) for child in _compat.HIDDEN_CHILDREN):
                continue  # the module inside the wrapper takes its name
            path = ".".join(p for p in path.split(".") if p not in _compat.HIDDEN_CHILDREN)
            name = self.scope + path if path else self.name
            site = self.sites.get(key)
            if site is None or site.name != name or site.module() is not module:
                site = Site(module, name, f"{name}." if path else self.scope, self)
                # Before the module's id can be given to another object.
                site.module = weakref.ref(module, lambda _, key=key: registry.pop(key, None))  # type: ignore[misc]
                reason = "the module is never called" if type(module) in _CONTAINERS else ""
                texts = name, gradient_of(name)
                names += [Name(text, kind=site.kind, unavailable=reason) for text in texts]
            found[key] = registry[key] = site
            names += _scan_parameters(site, module, seen)
            if len(_compat.own_buffers(module)):
                self.buffered.append(site)
        self.revision += bool(names)
        self.forget(keep=found)
        return names

    def forget(self, keep: dict[int, Site]) -> None:
        for key, site in self.sites.items():
            if key not in keep and self._registry.get(key) is site:
                del self._registry[key]
        self.sites = keep

    def parameters(self) -> list[ParameterRef]:
        return [each for site in self.sites.values() for each in site.parameters]


def _scan_parameters(site: Site, module: nn.Module, seen: set[int]) -> list[Name]:
    """A tied parameter has the first of its names."""
    names = []
    old, site.parameters = {each.key: each for each in site.parameters}, []
    for key, parameter in _compat.own_parameters(module).items():
        if parameter is not None and id(parameter) not in seen:
            seen.add(id(parameter))
            reference = old.get(key) or ParameterRef(site, key, site.scope + key)
            site.parameters.append(reference)
            if reference.is_frozen is not (is_frozen := not parameter.requires_grad):
                reference.is_frozen = is_frozen
                value, *gradient = names_of(reference.name, PARAMETER_KIND, parameter)
                reason = "the parameter is frozen" if is_frozen else ""
                names += [value, *(replace(each, unavailable=reason) for each in gradient)]
    return names


def _is_sharded(module: nn.Module) -> bool:
    """By FSDP, tensor parallelism or DeepSpeed, all of which communicate in the forward pass."""
    parameters = [each for each in _compat.own_parameters(module).values() if each is not None]
    return _compat.is_sharded(module) or any(
        _compat.local_shard(each) is not each or hasattr(each, "ds_id") for each in parameters
    )


def names_of(name: str, kind: str, tensor: Tensor) -> list[Name]:
    """A tensor's name, and that of its gradient if it can have one."""
    dtype, shape = frameworks.describe(tensor)
    device = str(_compat.local_shard(tensor).device)
    differentiable = dtype.startswith(("float", "bfloat", "complex"))
    texts = (name, gradient_of(name)) if differentiable else (name,)
    return [Name(text, device=device, dtype=dtype, shape=shape, kind=kind) for text in texts]


class Call:
    """One call of a module."""

    __slots__ = (
        "first_node",
        "is_sampled",
        "number",
        "parent",
        "recomputed",
        "site",
        "stand_in",
        "survey",
    )

    def __init__(self, site: Site, parent: "Call | None", recomputed: bool) -> None:
        self.site = site
        self.parent = parent
        self.recomputed = recomputed  # by activation checkpointing, during the backward pass
        self.number = 0  # among the module's calls in this step
        self.stand_in = False  # the call of torch.compile's wrapper around the module
        self.survey = False  # look at every module, even though no gate is open
        self.is_sampled = False  # by vitals
        self.first_node = 0  # the number of the first autograd node that it may have made


class Hook:
    """A gradient hook of ours."""

    __slots__ = ()
    # Keeps torch.save from warning about a tensor that carries one.
    __torch_unserializable__ = True


def takes_hooks(parameter: Any) -> bool:
    """False too for what `functional_call` has put in a parameter's place."""
    real = isinstance(parameter, nn.Parameter) and not nn.parameter.is_lazy(parameter)
    return real and bool(parameter.requires_grad)


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside the wrappers that PyTorch puts around one."""
    children = _compat.own_children(module)
    if isinstance(module, _PARALLEL):
        return unwrapped(children["module"])
    for child in _INNER:
        if child in children:
            return unwrapped(children[child])
    return module
