"""The names of layers and weights. A layer is one of Keras, or a `tf.Module`."""

import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from ..._diagnose.record import LOSS, Scope
from .. import _compat
from .._compat import Handle, Tensor

_OUTPUT = "output"
_MOST_COLLECTIONS = 20  # each takes a tenth of a second or more

# Gives a layer a name other than ours, or None.
NameOf = Callable[[Any], str | None]


@dataclass(eq=False)
class Site:
    """A layer that has been called. The names of the layers in it begin with `prefix`."""

    name: str
    kind: str
    layer: "weakref.ref[Any]"
    prefix: str
    own_name: str
    is_model: bool
    has_weights: bool = False  # whether they have been looked for

    def name_by(self, name_of: NameOf | None) -> str:
        layer = self.layer()
        return (name_of(layer) if name_of and layer is not None else None) or self.name

    def scope(self, name_of: NameOf | None = None) -> Scope:
        return Scope(self.name_by(name_of), self.kind, is_model=self.is_model)


@dataclass(eq=False)
class Weight:
    """`leaf` is its name within `site`, or the whole name of a bare variable."""

    leaf: str
    site: Site | None
    variable: "weakref.ref[Any]"
    was_finite: bool = False  # after the last step that trained it

    @property
    def name(self) -> str:
        return self.name_by(None)

    def name_by(self, name_of: NameOf | None) -> str:
        if self.site is None or self.site.is_model:
            return self.leaf
        return f"{self.site.name_by(name_of)}/{self.leaf}"


@dataclass
class Registry:
    """Forgets what the job has let go of. `version` changes when it learns of a weight."""

    sites: dict[int, Site] = field(default_factory=dict)  # by the id of the layer
    weights: dict[int, Weight] = field(default_factory=dict)  # by the number of the handle
    version: int = 0
    _taken: set[str] = field(default_factory=set)
    _collections: Iterator[int] = field(default_factory=itertools.count)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def site_of(self, layer: Any, parent: Site | None) -> Site:
        """A layer keeps the name of the place where it was first called."""
        if site := self.sites.get(id(layer)):
            return site
        own = _own_name(layer, parent and parent.layer())
        is_model = parent is None and _is_model(layer)
        # The first model to use a name has it plain. Another puts its own in front.
        if is_model:
            if _OUTPUT in self._taken and next(self._collections) < _MOST_COLLECTIONS:
                gc.collect()  # a model that the job has discarded gives up its names
            name = self._take(own if _OUTPUT in self._taken else _OUTPUT)
        elif parent is not None and parent.is_model and own in self._taken:
            name = self._take(f"{parent.own_name}/{own}")
        else:
            name = self._take(parent.prefix + own if parent else own)
        prefix = "" if is_model else f"{name}/"
        site = Site(name, type(layer).__name__, weakref.ref(layer), prefix, own, is_model)
        self.sites[id(layer)] = site
        self._forget_with(layer, self.sites, id(layer), name)
        return site

    def find_weights(self, site: Site) -> None:
        """After its first call, when the layers in it have claimed theirs."""
        site.has_weights = True
        for owner, leaf, variable in _weights_of(site.layer()):
            self.add_weight(variable, f"{owner}{leaf}", site)

    def add_weight(self, variable: Any, leaf: str = "", site: Site | None = None) -> None:
        for plain in _compat.plain_variables(variable):
            number = _compat.number_of(plain.handle)
            if _compat.is_eager(plain.handle) and number not in self.weights:
                prefix = site.prefix if site else ""
                name = self._take(prefix + (leaf or _variable_name(variable)))
                self.weights[number] = Weight(name.removeprefix(prefix), site, weakref.ref(plain))
                self._forget_with(plain, self.weights, number, name)
                self.version += 1

    def weight_of(self, handle: Handle) -> Weight | None:
        return self.weights.get(_compat.number_of(handle))

    def _take(self, wanted: str) -> str:
        names = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(1)))
        with self._lock:
            name = next(each for each in names if each not in self._taken)
            self._taken.add(name)
        return name

    def _forget_with(self, owner: object, table: dict[int, Any], key: int, name: str) -> None:
        def forget() -> None:
            table.pop(key, None)
            self._taken.discard(name)

        weakref.finalize(owner, forget).atexit = False


registry = Registry()


def scope_of(site: Site | None, name_of: NameOf | None = None) -> Scope:
    return site.scope(name_of) if site else Scope(LOSS)


def leaves(output: object) -> Iterator[tuple[str, Tensor]]:
    """The tensors that a layer has returned, each with what follows the layer's name."""
    if isinstance(output, tf.Tensor):
        yield "", output
    elif isinstance(output, dict | list | tuple):
        for key, item in output.items() if isinstance(output, dict) else enumerate(output):
            for below, tensor in leaves(item):
                yield f"/{key}{below}", tensor


def _is_model(layer: Any) -> bool:
    if isinstance(layer, tf.Module):
        return any(isinstance(each, tf.Module) or _is_keras(each) for _, each in _members(layer))
    return hasattr(layer, "fit")


def _is_keras(item: object) -> bool:
    return hasattr(type(item), "stateless_call")


def _own_name(layer: Any, parent: Any) -> str:
    """Keras numbers its layers. Modules of one class share a name, but not an attribute."""
    if not isinstance(layer, tf.Module):
        return str(layer.name)
    for name, member in _members(parent) if parent is not None else ():
        if member is layer:
            return name
    return str(vars(layer).get("_name") or type(layer).__name__.lower())


def _members(owner: Any) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(owner).items()):
        if name.startswith("_self_"):  # TensorFlow's own lists of the same
            continue
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}/{key}", item) for key, item in items)
        else:
            yield name, value


def _weights_of(layer: Any) -> Iterator[tuple[str, str, Any]]:
    """Also those of layers in it that were not called, with the name of such an owner."""
    if isinstance(layer, tf.Module):
        yield from (("", name, v) for name, v in _members(layer) if isinstance(v, tf.Variable))
        return
    for variable in layer.weights:
        *owners, leaf = variable.path.split("/")
        is_own = not owners or owners[-1] == layer.name
        yield "" if is_own else f"{owners[-1]}/", leaf, variable


def _variable_name(variable: Any) -> str:
    return str(getattr(variable, "path", variable.name)).removesuffix(":0")
