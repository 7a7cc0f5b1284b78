"""The names of a model's layers and weights, and of the tensors in a batch."""

import itertools
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from .._core.events import Name
from .._core.refs import PARAMETER_KIND, gradient_of
from .._diagnose.record import INPUT, Scope

_PARTS = (INPUT, "target", "sample_weight")


@dataclass(frozen=True)
class Site:
    """A layer. `is_wired` if a Functional or Sequential model leads its output to the model's."""

    layer: Any
    name: str
    is_model: bool
    is_wired: bool

    def blamed(self, iteration: int | None = None) -> Scope:
        return Scope(self.name, type(self.layer).__name__, iteration, self.is_model)


@dataclass(frozen=True)
class Weight:
    """A buffer, such as a moving mean, was never meant for an optimizer."""

    variable: Any
    name: str
    site: Site
    is_buffer: bool

    @property
    def is_frozen(self) -> bool:
        return not (self.site.layer.trainable if self.is_buffer else self.variable.trainable)


class Names:
    """Both tables go by id. A shared layer or weight has the first of its names."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.sites: dict[int, Site] = {}
        self.weights: dict[int, Weight] = {}
        self.revision = 0

    def scan(self) -> None:
        sites: dict[int, Site] = {}
        weights: dict[int, Weight] = {}
        taken: set[str] = set()

        def visit(site: Site, prefix: str) -> None:
            layer = site.layer
            sites[id(layer)] = site
            buffers = set(map(id, layer._non_trainable_variables))
            for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
                if id(variable) not in weights:
                    taken.add(name := _unique(prefix + variable.name, taken))
                    weights[id(variable)] = Weight(variable, name, site, id(variable) in buffers)
            is_graph = isinstance(layer, keras.Function | keras.Sequential)
            for child in _children(layer):
                if id(child) not in sites:
                    taken.add(name := _unique(prefix + child.name, taken))
                    visit(Site(child, name, False, site.is_wired and is_graph), f"{name}/")

        own = {child.name for child in _children(self.model)}
        visit(Site(self.model, "output_" if "output" in own else "output", True, True), "")
        self.sites, self.weights = sites, weights
        self.revision += 1

    def site_of(self, layer: Any) -> Site | None:
        """A layer may have been made since the last scan, when its owner was built."""
        if id(layer) not in self.sites and not self.is_complete:
            self.scan()
        return self.sites.get(id(layer))

    @property
    def is_complete(self) -> bool:
        """Whether no layer has got children or weights since the last scan."""
        return all(
            id(each) in self.sites or isinstance(each, keras.layers.InputLayer)
            for site in self.sites.values()
            for each in site.layer._layers
        )

    def declarations(self) -> Iterator[Name]:
        for site in self.sites.values():
            for text in site.name, gradient_of(site.name):
                yield Name(text, kind=type(site.layer).__name__)
        for weight in self.weights.values():
            variable = weight.variable
            about = {"dtype": variable.dtype, "shape": tuple(variable.shape)}
            yield Name(weight.name, kind=PARAMETER_KIND, **about)
            if not weight.is_buffer:
                reason = "the parameter is frozen" if weight.is_frozen else ""
                text = gradient_of(weight.name)
                yield Name(text, kind=PARAMETER_KIND, unavailable=reason, **about)


def _children(layer: Any) -> list[Any]:
    return [each for each in layer._layers if not isinstance(each, keras.layers.InputLayer)]


def _unique(name: str, taken: Container[str]) -> str:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(each for each in names if each not in taken)


def leaves(tree: Any, name: str) -> dict[str, Any]:
    """The tensors of a nest. Each has its path after `name`."""
    found = keras.tree.flatten_with_path(tree)
    return {_at(name, path): leaf for path, leaf in found if hasattr(leaf, "dtype")}


def replaced(tree: Any, name: str, tensors: Mapping[str, Any]) -> Any:
    """The nest with these in place of the leaves of the same names."""
    found = keras.tree.flatten_with_path(tree)
    new = [tensors.get(_at(name, path), leaf) for path, leaf in found]
    return keras.tree.pack_sequence_as(tree, new)


def _at(name: str, path: tuple[Any, ...]) -> str:
    return "/".join([name, *map(str, path)])


def _parts(batch: Any) -> Iterator[tuple[str, Any]]:
    """One input alone is `input/0`, as the first of several is."""
    for name, part in zip(_PARTS, keras.utils.unpack_x_y_sample_weight(batch), strict=True):
        yield f"{name}/0" if name == INPUT and not keras.tree.is_nested(part) else name, part


def data_of(batch: Any) -> dict[str, Any]:
    """The tensors of a batch, by name, in the order in which the batch flattens."""
    if isinstance(batch, tuple | list) and len(batch) > len(_PARTS):  # for a step of the job's own
        return leaves(batch, INPUT)
    return {key: leaf for name, part in _parts(batch) for key, leaf in leaves(part, name).items()}


def with_data(batch: Any, data: Mapping[str, Any]) -> Any:
    """The batch with these tensors in place of its own of the same names."""
    own = iter(data_of(batch).items())

    def swapped(leaf: Any) -> Any:
        return data.get(*next(own)) if hasattr(leaf, "dtype") else leaf

    return keras.tree.pack_sequence_as(batch, list(map(swapped, keras.tree.flatten(batch))))
