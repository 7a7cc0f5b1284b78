"""A failed step as JSON and tensors, from which another process can replay it.

Reading one runs no code of the recording's: it names only modules of the model that it is given,
and functions from PyTorch's own table of tensor operations.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._core.errors import NotFound, Unsupported
from ..._diagnose.record import Line
from .. import _compat
from .._sites import Model
from .._tree import is_dense
from ._state import Modes, RandomState
from ._step import Given, Step
from ._tape import Entry, Held, Packed, Result
from ._tracer import Tracer

_LONGEST_TEXT = 1000
_PLAIN = (type(None), bool, int, float, str)


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    groups = torch.overrides.get_overridable_functions().values()
    named = ((torch.overrides.resolve_name(each), each) for group in groups for each in group)
    return {name: each for name, each in named if name} | {"grad": torch.autograd.grad}


def _name_of(function: Callable[..., Any]) -> str:
    name = "grad" if function is torch.autograd.grad else torch.overrides.resolve_name(function)
    if name not in _functions():
        raise Unsupported(f"it calls {getattr(function, '__qualname__', function)}")
    return str(name)


def checksum(tensor: Tensor) -> float:
    return float(tensor.detach().sum(dtype=torch.float64).nan_to_num())


class Writer:
    """`tensors` are those that the recipe names, the most needed first."""

    def __init__(self, step: Step, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self._step = step
        self._numbers: dict[Entry, int] = {}
        self._names = {id(each.get()): each.name for m in step.models for each in m.parameters()}

    def name(self, tensor: Tensor, wanted: str) -> str:
        """The same name for the same tensor, and another for any other."""
        name, number = wanted, 1
        while self.tensors.setdefault(name, tensor) is not tensor:
            number += 1
            name = f"{wanted}#{number}"
        return name

    def write(self, tracer: Tracer, last_op: float) -> dict[str, Any]:
        """Weights that are first read after `last_op` have no part in the fault."""
        step, entries = self._step, []
        recipe: dict[str, Any] = {}
        try:
            for entry in step.entries:
                entries.append(self._entry(entry))
                self._numbers[entry] = len(entries) - 1
            recipe["roots"] = [self.value(root) for root in step.roots]
            if step.gradients is not None:
                recipe["gradients"] = [self.value(each) for each in step.gradients]
        except Unsupported as error:
            recipe = {"cut": str(error)}
        recipe["entries"] = entries
        recipe["buffers"] = {each.name: self.name(each.copy, each.name) for each in step.buffers}
        return recipe | self._weights(tracer, last_op)

    def _weights(self, tracer: Tracer, last_op: float) -> dict[str, Any]:
        """Frozen ones are as the model was loaded. Of an embedding, few rows may be needed."""
        weights, rows, frozen = {}, {}, {}
        for reference in (each for model in self._step.models for each in model.parameters()):
            name, parameter = reference.name, reference.get()
            if parameter is None or not is_dense(parameter):
                continue
            memory = _compat.storage_id(parameter)
            is_read = tracer.first_read.get(memory, math.inf) <= min(last_op, tracer.position)
            if not (is_read or memory in tracer.looked_up):
                continue
            if not parameter.requires_grad and name not in self.tensors:
                frozen[name] = checksum(parameter)
            elif is_read or name in self.tensors:
                weights[name] = self.name(parameter, name)
            else:
                indices = torch.cat(tracer.looked_up[memory]).unique()
                values = self.name(parameter.detach()[indices], f"{name}/rows")
                rows[name] = [self.name(indices, f"{name}/indices"), values]
        return {"weights": weights, "rows": rows, "frozen": frozen}

    def _entry(self, entry: Entry) -> dict[str, Any]:
        written = {"args": self.value(entry.args), "kwargs": self.value(entry.kwargs or None)}
        if entry.site is not None:
            written |= {"module": entry.site.name, "training": entry.training}
            written["attributes"] = self._attributes(entry)
        else:
            written |= {"function": _name_of(entry.function), "in_place": entry.is_in_place}
        autocast = [[device, str(dtype)] for device, dtype in entry.modes.autocast]
        written |= {"grad": entry.modes.grad, "autocast": autocast, "line": entry.line}
        written["finished"] = entry.is_finished
        if random := entry.random:
            cuda = None if random.cuda is None else self.name(random.cuda, "random/cuda")
            written["random"] = [self.name(random.cpu, "random/cpu"), cuda]
            if random.python is not None:
                written["generators"] = [random.python, random.numpy]
        return written

    def _attributes(self, entry: Entry) -> dict[str, dict[str, Any]]:
        """The counters and flags of the modules that change theirs."""
        sites = {key: site for model in self._step.models for key, site in model.sites.items()}
        known = (state for state in entry.states if id(state.module) in sites)
        return {
            sites[id(state.module)].name: {
                key: self.value(value)
                for key, value in state.own.items()
                if type(value) in _PLAIN or type(value) is Tensor
            }
            for state in known
        }

    def value(self, value: Any) -> Any:
        if isinstance(value, Result):
            return {"result": [self._numbers[value.entry], value.output]}
        if isinstance(value, Held):
            if value.tensor is None:
                raise Unsupported("its data was larger than keep_bytes")
            if value.tensor.layout is not torch.strided:
                raise Unsupported("it is given a sparse tensor")
            if id(value.tensor) in self._names:
                return {"weight": self._names[id(value.tensor)]}
            kind = "variable" if value.requires_grad else "tensor"
            return {kind: self.name(value.tensor, value.name or "data")}
        if isinstance(value, Tensor):
            return {"tensor": self.name(value, "data")}
        if isinstance(value, Packed):
            items = [self.value(item) for item in value.items.values()]
            if issubclass(value.kind, tuple | list):
                return {"tuple": items} if issubclass(value.kind, tuple) else items
            if value.is_object and issubclass(value.kind, Mapping) and "data" in value.items:
                return self.value(value.items["data"])  # a UserDict
            if value.is_object or not all(isinstance(key, int | str) for key in value.items):
                raise Unsupported(f"it is given a {value.kind.__name__}")
            return {"dict": [list(pair) for pair in zip(value.items, items, strict=True)]}
        return _constant(value)


def _constant(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if type(value) in _PLAIN and len(str(value)) <= _LONGEST_TEXT:
        return value
    if isinstance(value, slice):
        return {"slice": [_constant(each) for each in (value.start, value.stop, value.step)]}
    if isinstance(value, torch.Size):
        return {"tuple": list(value)}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value)}
    if isinstance(value, torch.device):
        return {"device": None}
    if value is Ellipsis:
        return {"ellipsis": None}
    raise Unsupported(f"it is given a {type(value).__name__}")


class Reader:
    """`load` gives a saved tensor by its name."""

    def __init__(self, models: Sequence[Model], load: Callable[[str], Tensor]) -> None:
        self._models = models
        self._modules = {s.name: s for model in models for s in model.sites.values()}
        self._weights: dict[str, Tensor] = {}
        for site in self._modules.values():
            module = site.module()
            assert module is not None
            own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            self._weights |= {site.scope + key: tensor for key, tensor in own}
        device = next((tensor.device for tensor in self._weights.values()), torch.device("cpu"))
        self._device, self._load = device, load
        self._tensor = functools.cache(lambda name: load(name).to(device))
        self._entries: list[Entry] = []

    def differing(self, recipe: Mapping[str, Any]) -> list[str]:
        """The frozen weights that are not as they were in the job."""
        sums = ((name, checksum(self._weight(name)), was) for name, was in recipe["frozen"].items())
        return [
            name
            for name, now, was in sums
            if not math.isclose(now, was, rel_tol=1e-6, abs_tol=1e-9)
        ]

    def read(self, recipe: Mapping[str, Any]) -> Step:
        """Also gives the models the weights and buffers that they had."""
        saved = {
            name: self._load(held)
            for name, held in {**recipe["weights"], **recipe["buffers"]}.items()
        }
        for name, tensor in saved.items():
            if self._weight(name).shape != tensor.shape:
                raise NotFound(
                    f"{name} had the shape {list(tensor.shape)} in the job, and has another here"
                )
        with torch.no_grad():
            for name, tensor in saved.items():
                self._weight(name).data = tensor.to(self._weight(name).device)
            for name, (indices, values) in recipe["rows"].items():
                self._weight(name)[self._tensor(indices)] = self._tensor(values)
        for written in recipe["entries"]:
            self._entries.append(self._entry(written))
        roots: list[Given] = [self._value(root, None) for root in recipe.get("roots", ())]
        gradients = recipe.get("gradients")
        given = None if gradients is None else [self._value(each, None) for each in gradients]
        return Step(self._entries, roots, self._models, gradients=given)

    def _weight(self, name: str) -> Tensor:
        if name not in self._weights:
            raise NotFound(f"the job's model had {name}, which this one lacks")
        return self._weights[name]

    def _module(self, name: str) -> nn.Module:
        module = self._modules[name].module() if name in self._modules else None
        if module is None:
            raise NotFound(f"the job called the module {name}, which is in no model given here")
        return module

    def _entry(self, written: Mapping[str, Any]) -> Entry:
        name = written.get("module")
        function = _functions()[written["function"]] if name is None else self._module(name)
        entry = Entry(function, Line(*written["line"]) if written["line"] else None)
        entry.site = self._modules.get(name or "")
        entry.training, entry.is_in_place = (
            written.get("training", True),
            written.get("in_place", False),
        )
        entry.is_finished = written["finished"]
        autocast = tuple((self._device.type, _dtype(dtype)) for _, dtype in written["autocast"])
        entry.modes = Modes(written["grad"], autocast)
        entry.args = self._value(written["args"], entry)
        entry.kwargs = self._value(written["kwargs"], entry) or {}
        for module, attributes in written.get("attributes", {}).items():
            own = vars(self._module(module))
            for key, value in attributes.items():
                if type(own.get(key)) in (*_PLAIN, Tensor):
                    given = self._value(value, None)
                    own[key] = given.tensor if isinstance(given, Held) else given
        if "random" in written:
            cpu, cuda = (name and self._load(name) for name in written["random"])
            python, numpy = written.get("generators", (None, None))
            python = python and (python[0], tuple(python[1]), python[2])
            entry.random = RandomState(cpu, cuda, python, numpy and tuple(numpy))
        return entry

    def _value(self, written: Any, entry: Entry | None) -> Any:
        if isinstance(written, list):
            return Packed(list, dict(enumerate(self._value(item, entry) for item in written)))
        if not isinstance(written, dict):
            return written
        ((kind, content),) = written.items()
        if kind == "tuple":
            return self._value(content, entry)._replace(kind=tuple)
        if kind == "dict":
            return Packed(dict, {key: self._value(item, entry) for key, item in content})
        if kind == "result":
            result = Result(self._entries[content[0]], content[1])
            if entry is not None:
                entry.sources.append(result.entry)
            return result
        if kind in ("tensor", "variable", "weight"):
            held = Held(self._weight(content) if kind == "weight" else self._tensor(content))
            held.name = content
            held.requires_grad |= kind == "variable"
            if entry is not None:
                entry.held.append(held)
            return held
        if kind == "slice":
            return slice(*content)
        constants = {"device": self._device, "ellipsis": Ellipsis}
        return (
            constants[kind]
            if kind in constants
            else {"float": float, "dtype": _dtype}[kind](content)
        )


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise Unsupported(f"this PyTorch has no dtype {name}")
    return dtype
