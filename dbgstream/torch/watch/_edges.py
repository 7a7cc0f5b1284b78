"""Learns which tensors each module's output is computed from, and declares them as its `inputs`.

During a traced call a function mode passes labels from the arguments of each op to its results,
and a module's output is labelled with its own name. That needs no autograd graph, so it follows
integers, frozen layers and `no_grad`. Tensors are referred to weakly, and only during the call.

The mode must not change what runs. It steps aside for modules that would give up a fused kernel,
and no call is traced in a job that compiles, since the compiler would compile again for it.
"""

import re
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._adapt.guard import log_failure
from ..._core.events import Name
from ..._publish import SyncPublisher
from .. import _compat
from .._sites import Call, Site, names_of
from .._tree import arguments_of

Labels = tuple[str, ...]

_MOST_INPUTS = 64
_FIRST_TRACES = 2
# In eval mode these take another kernel if any function mode is in force.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
# Ops that take only a shape, dtype or device from all their arguments, or from all but the first.
_READS_NONE = re.compile(r"(zeros|ones|full|rand|randn|randint)_like|new_(zeros|ones|full)")
_READS_FIRST = re.compile(r"to|(type|view|reshape|expand)_as")


class _Flow(TorchFunctionMode):
    """The labels of the tensors of one outermost call."""

    def __init__(self) -> None:
        super().__init__()
        self.is_paused = False
        self._labels: dict[int, tuple[weakref.ref[Tensor], Labels]] = {}

    def label(self, tensor: Tensor, labels: Labels) -> None:
        self._labels[id(tensor)] = weakref.ref(tensor), labels

    def labels_of(self, tensors: Iterable[Tensor]) -> Labels:
        found: Labels = ()
        for tensor in tensors:
            if id(tensor) in self._labels:
                reference, labels = self._labels[id(tensor)]
                if reference() is tensor:
                    found = _joined(found, labels)
        return found

    @_compat.not_compiled
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = _compat.all_keywords(function, kwargs)
        result = function(*args, **kwargs)
        if not _compat.is_tracing_graph():
            try:
                self._pass_on(getattr(function, "__name__", ""), args, kwargs, result)
            except Exception as error:
                log_failure("Edges", error)
        return result

    def _pass_on(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        results = list(_tensors_in([args[0] if op == "__setitem__" else result]))
        if not results or _READS_NONE.fullmatch(op):
            return
        read = args[:1] if _READS_FIRST.fullmatch(op) else (*args, *kwargs.values())
        labels = self.labels_of(_tensors_in(read))
        if not labels:
            return
        for tensor in results:
            self.label(tensor, labels)
        if op.endswith("_") and args and results[0] is args[0]:  # in place, perhaps through a view
            with _compat.without_function_modes():
                base = _compat.base_of(results[0])
            if base is not None:
                self.label(base, _joined(self.labels_of([base]), labels))


class _Running(threading.local):
    flow: _Flow | None = None


_running = _Running()


class TracedCall:
    """A module's call within a traced one. `site` is None if the module has no name."""

    def __init__(self, edges: "Edges", flow: _Flow, site: Site | None, given: Labels) -> None:
        self._edges, self._flow, self._site, self._given = edges, flow, site, given
        self.is_outermost = self.has_paused = False

    def end(self, outputs: list[tuple[str, Tensor]]) -> None:
        flow = self._flow
        if self.has_paused:
            flow.is_paused = False
            _compat.add_function_mode(flow)
        if self.is_outermost:
            _running.flow = None
            _compat.remove_function_mode(flow)
        if self._site is None:
            return
        # Where the trail breaks, as in a fused kernel or in NumPy, the arguments stand for it.
        sources = [flow.labels_of([tensor]) or self._given for _, tensor in outputs]
        self._edges.declare(self._site, outputs, sources)
        for name, tensor in outputs:
            flow.label(tensor, (name,))


class Edges:
    """A model's first calls are traced, and later surveys while they still meet new modules."""

    def __init__(self, publisher: SyncPublisher) -> None:
        self._publisher = publisher
        self._has_met_new = self._has_compilable = False

    def enter(
        self, module: nn.Module, call: Call | None, args: Any, kwargs: Any
    ) -> TracedCall | None:
        """Of any module during a survey."""
        site = call.site if call is not None and not call.recomputed else None
        is_outermost = call is not None and call.parent is None
        if site is not None and is_outermost and self._should_trace(site, module):
            self._has_met_new = False
            _running.flow = _Flow()
            for name, tensor in arguments_of(site.input_name, args, kwargs):
                _running.flow.label(tensor, (name,))
            _compat.add_function_mode(_running.flow)
        if site is not None and site.sources is None:
            self._has_met_new = True
        flow = _running.flow
        if flow is None:
            return None
        given = flow.labels_of(tensor for _, tensor in arguments_of("", args, kwargs))
        traced = TracedCall(self, flow, site, given)
        traced.is_outermost = is_outermost
        may_fuse = isinstance(module, _FUSED) and not all(m.training for m in module.modules())
        if may_fuse and not flow.is_paused:
            flow.is_paused = traced.has_paused = _compat.remove_function_mode(flow)
        return traced

    def _should_trace(self, site: Site, module: nn.Module) -> bool:
        # Once a whole call has compiled nothing, what has been marked for it is not in the model.
        marked_before, self._has_compilable = self._has_compilable, _compat.has_compilable()
        is_untried = self._has_compilable and (site.outermost_calls == 1 or not marked_before)
        if is_untried or _compat.compiler_has_run():
            return False
        is_due = site.outermost_calls <= _FIRST_TRACES or self._has_met_new
        # Code that is compiled under our mode would be compiled again without it.
        return is_due and not any(map(_is_compiled, module.modules()))

    def declare(self, site: Site, outputs: list[tuple[str, Tensor]], sources: list[Labels]) -> None:
        """A module that is called several times has the inputs of all its calls."""
        if site.sources is None:
            site.sources = {}
        known, changed = site.sources, []
        for (name, tensor), labels in zip(outputs, sources, strict=True):
            if name in site.outputs and not set(labels) <= set(known.get(name, ())):
                known[name] = _joined(known.get(name, ()), labels)
                changed.append(replace(names_of(name, site.kind, tensor)[0], inputs=known[name]))
        if changed and site.name not in dict(outputs):  # its own name has the tensors as slots
            for each in changed:
                known[site.name] = _joined(known.get(site.name, ()), each.inputs)
            changed.append(Name(site.name, kind=site.kind, inputs=known[site.name]))
        if changed:
            self._publisher.declare(changed)


def _is_compiled(module: nn.Module) -> bool:
    return _compat.is_compiled_wrapper(module) or _compat.is_compiled_in_place(module)


def _joined(first: Labels, second: Labels) -> Labels:
    if not first:
        return second
    return tuple(dict.fromkeys(first + second))[-_MOST_INPUTS:]


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors_in(value)
