"""Runs part of a tape again under the tracer, and leaves no trace of that in the job.

The model computes with stand-ins for its weights, which share their memory but not their gradients
or hooks, and with copies of its buffers and data. The Python state of every module that runs, and
all random generators, are put back afterwards.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.refs import gradient_of
from ..._diagnose.record import LOSS, Line, Origin, Scope, Value
from .. import _compat
from .._guard import TORCH_FOLDER
from .._shared import Shared
from .._sites import Hook, Site
from .._tree import is_dense, leaves, replaced
from . import _values as values
from ._checks import Badness
from ._rows import Rows
from ._state import Attributes, RandomState
from ._step import Given, Step, describe_data
from ._tape import Entry, Held, Result, unpack
from ._tracer import Focus, Namer, Tracer, Untrusted

_NO_WARNINGS = Shared(lambda: warnings.catch_warnings(action="ignore"))
_NO_ANOMALY_MODE = Shared(lambda: torch.autograd.set_detect_anomaly(False))


class Finished(BaseException):
    """The replay has come as far as the job had, in a call that holds a whole training step."""


class Replay:
    """One run. `hooks` keeps the job's own hooks, which are otherwise left out as onlookers."""

    def __init__(
        self,
        step: Step,
        *,
        hooks: bool = False,
        focus: Focus | None = None,
        wanted: Scope | None = None,
    ) -> None:
        self.step = step
        self.tracer = Tracer(_guess_rows(step.data), focus)
        self.tracer.describe_leaf = self._describe_leaf
        self.has_left_out_hooks = self.is_time_first = False
        self.raised: Exception | None = None
        # The bad values among the roots, the gradients of weights, and the buffers.
        self.roots: list[Value | None] = []
        self.gradients: list[Value] = []
        self.buffers: dict[str, Value] = {}
        # Of the call `wanted`.
        self.arguments: tuple[Any, Any] | None = None
        self.output: Any = None
        self.called_from: Line | None = None
        self.keeps_hooks, self._wanted = hooks, wanted
        self._sites = {key: site for model in step.models for key, site in model.sites.items()}
        self._undo = ExitStack()
        self._guarded: set[int] = set()
        self._calls: Counter[Site] = Counter()
        self._stand_ins: dict[int, Tensor] = {}  # by the id of the job's tensor
        self._ends: list[Tensor] = []  # the stand-ins that take gradients
        self._leaves: dict[int, Held | str] = {}  # by the id of their memory
        self._results: dict[Entry, list[Tensor]] = {}
        self._namer = Namer(self.tracer)
        self._first_node = 0
        self._open: Entry | None = None

    def run(self) -> None:
        """Raises `Untrusted` if that cannot be done. Only for `Thread.run`."""
        for entry in self.step.entries:
            if entry.obstacle or entry.function is None:
                raise Untrusted(entry.obstacle or "its model is gone")
        if self.step.is_overwritten:
            raise Untrusted("the job has since overwritten its data")
        # Other threads may be drawing from NumPy's and Python's generators.
        others = any(each.random and each.random.python for each in self.step.entries)
        with self._undo as undo:
            undo.callback(RandomState.now(others).restore)
            undo.enter_context(_NO_WARNINGS)
            undo.enter_context(_compat.eagerly())
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            undo.enter_context(_NO_ANOMALY_MODE)
            self._swap_weights()
            self._swap_buffers()
            for held in self.step.data:
                self._tensor_for(held)
            self._first_node = _compat.next_node_number()
            try:
                with suppress(Finished):
                    self._run_entries()
            finally:
                self.tracer.restore_generators()
            for buffer in self.step.buffers:
                now = buffer.current()
                if now is not None and (value := self.tracer.value_of(now)):
                    self.buffers[buffer.name] = value
        self._results.clear()
        self._stand_ins.clear()
        self._ends.clear()

    def _run_entries(self) -> None:
        entries = self.step.entries
        last_use = {source: entry for entry in entries for source in entry.sources}
        kept = {
            each.entry
            for each in (*self.step.roots, *(self.step.gradients or ()))
            if isinstance(each, Result)
        }
        for entry in entries:
            try:
                self._run_entry(entry)
            except Exception as error:
                if entry.is_finished:
                    raise
                self.raised = error  # as it did in the job
                return
            for source in entry.sources:
                if last_use[source] is entry and source not in kept:
                    self._results.pop(source, None)
        roots = [None if root is None else self._tensor_for(root) for root in self.step.roots]
        self.roots = [None if root is None else self.tracer.value_of(root) for root in roots]
        if self.step.gradients is not None:
            self._run_backward(roots, self.step.gradients)

    def _run_backward(self, roots: list[Tensor | None], given: Sequence[Given]) -> None:
        tensors, gradients = [], []
        for root, gradient in zip(roots, given, strict=True):
            if root is not None and root.requires_grad:
                tensors.append(root)
                gradients.append(None if gradient is None else self._tensor_for(gradient))
        self.tracer.line = None
        if tensors:
            with self._traced(named=True):
                torch.autograd.backward(tensors, gradients)

    def _run_entry(self, entry: Entry) -> None:
        args, kwargs = unpack(entry.args, self._tensor_for), unpack(entry.kwargs, self._tensor_for)
        module = entry.function if isinstance(entry.function, nn.Module) else None
        for state in entry.states:
            self._guard(state.module)
            state.restore()
        if module is not None and module.training != entry.training:
            for each in module.modules():
                self._undo.callback(setattr, each, "training", each.training)
                each.training = entry.training
        if entry.random is not None:
            entry.random.restore()
        if entry.site is not None:
            self._calls[entry.site] = entry.iteration
        self.tracer.line, self.tracer.boundary = entry.line, sys._getframe()
        self._open = None if entry.is_finished else entry
        # A function mode would keep attention from the fused path that it took in the job.
        inferring = () if module is None or entry.training or entry.modes.grad else module.modules()
        is_fused = any(isinstance(each, nn.MultiheadAttention) for each in inferring)
        with entry.modes.entered(), self._traced(named=not is_fused):
            output = entry.function(*args, **kwargs)
        results = self._results[entry] = entry.results_in(args[0] if entry.is_in_place else output)
        # Results are known by their place, so one that a hook adds would shift the others.
        is_without_hooks = self.has_left_out_hooks and not self.keeps_hooks
        if (
            is_without_hooks
            and entry.is_finished
            and entry.result_count not in (None, len(results))
        ):
            raise LookupError("a hook changes what the module returns")

    @contextmanager
    def _traced(self, named: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.tracer)
            if named:
                stack.enter_context(self._namer)
            yield

    # PyTorch's calls come here while this is the thread's replay.

    def call_module(self, original: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        site, tracer = self._sites.get(id(module)), self.tracer
        with _compat.without_modes():
            self._guard(module)
            self.is_time_first |= tracer.is_time_first(module, args)
            if site is not None:
                # Checkpointing repeats an earlier call.
                self._calls[site] += not _compat.in_backward()
                scope = site.blamed(max(self._calls[site] - 1, 0))
                if scope == self._wanted and self.arguments is None:
                    self.arguments = _copied(args), _copied(kwargs)
                    self.called_from = tracer.calling_line()
        if site is None:
            return original(module, *args, **kwargs)
        tracer.scopes.append(scope)
        try:
            output = original(module, *args, **kwargs)
            if scope == self._wanted and self.output is None:
                with _compat.without_modes():
                    self.output = _copied(output)
            edit = self.step.edit
            if edit is None:
                return output
            edits = {name: edit(name, tensor) for name, tensor in leaves(output, site.name)}
            return replaced(output, site.name, edits)
        finally:
            tracer.scopes.pop()

    def run_backward(self, original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        """Keeps a backward pass from the job's own graph and gradients."""
        whole_step = self._open is not None and not _compat.in_backward()
        accumulates = kwargs.get("accumulate_grad", True)
        if accumulates and self._is_foreign(roots):
            # Reentrant checkpointing refuses this, which then ends the replay.
            args = (*args[:3], tuple(self._ends), *args[4:])
        if whole_step and accumulates:
            with _compat.without_modes():
                self.roots = [self.tracer.value_of(root) for root in roots]
        outer, self.tracer.name = self.tracer.name, ""
        try:
            with self._namer:
                result = original(roots, *args, **kwargs)
        finally:
            self.tracer.name = outer
        if whole_step and accumulates and (self.gradients or any(self.roots)):
            raise Finished
        return result

    def _is_foreign(self, roots: Any) -> bool:
        """Whether the graph leads to a leaf or a node of the job's."""
        pending = [root.grad_fn for root in roots if getattr(root, "grad_fn", None)]
        visited, ends = set(pending), set(map(id, self._ends))
        while pending:
            node = pending.pop()
            if hasattr(node, "variable"):
                if id(node.variable) not in ends and not self.tracer.owns(node.variable):
                    return True
            elif _compat.node_number(node) < self._first_node:
                return True
            new = {source for source, _ in node.next_functions if source is not None} - visited
            visited |= new
            pending += new
        return False

    # Stand-ins

    def _guard(self, module: nn.Module) -> None:
        if id(module) in self._guarded:
            return
        self._guarded.add(id(module))
        state = Attributes(module)
        self._undo.callback(lambda: state.restore() if state.has_changed() else None)
        self._undo.callback(
            _restore_items, _compat.own_buffers(module), dict(_compat.own_buffers(module).items())
        )
        parameters = _compat.own_parameters(module)
        self._undo.callback(_restore_items, parameters, dict(parameters.items()))
        if self.keeps_hooks or isinstance(module, torch.jit.ScriptModule):
            return
        for hooks in (*_compat.forward_hooks(module), *_compat.backward_hooks(module)):
            onlookers = [key for key, hook in hooks.items() if not _is_the_models(hook)]
            if onlookers:
                self.has_left_out_hooks = True
                self._undo.callback(_restore_items, hooks, dict(hooks))
                for key in onlookers:
                    del hooks[key]

    def _swap_weights(self) -> None:
        for site in self._sites.values():
            module = site.module()
            parameters = {} if module is None else _compat.own_parameters(module)
            for key, parameter in list(parameters.items()):
                if parameter is not None and is_dense(parameter):
                    self._leaves.setdefault(_compat.storage_id(parameter), site.scope + key)
                    # Frozen ones too: a momentum encoder assigns to their `data`.
                    if type(parameter) is nn.Parameter:
                        self._undo.callback(parameters.__setitem__, key, parameter)
                        parameters[key] = self._weight_for(parameter, site.scope + key)
            for key, buffer in () if module is None else _compat.own_buffers(module).items():
                if buffer is not None and is_dense(buffer):
                    self._leaves.setdefault(_compat.storage_id(buffer), site.scope + key)
                    self._undo.callback(setattr, buffer, "data", buffer.data)

    def _weight_for(self, parameter: Tensor, name: str) -> Tensor:
        if id(parameter) not in self._stand_ins:
            stand_in = nn.Parameter(parameter.detach(), parameter.requires_grad)
            self._stand_ins[id(parameter)] = stand_in
            vars(stand_in).update(vars(parameter))
            if not parameter.requires_grad:
                return stand_in
            for hook in _compat.gradient_hooks(parameter):
                if not isinstance(hook, Hook):
                    self.has_left_out_hooks = True
                    if self.keeps_hooks:
                        stand_in.register_hook(self._scoped(hook, name))
            self._take_gradient(stand_in, name)
        return self._stand_ins[id(parameter)]

    def _scoped(self, hook: Callable[[Tensor], Any], name: str) -> Callable[[Tensor], Any]:
        """A hook on a weight belongs to the weight's module."""
        owners = (s for s in self._sites.values() if any(p.name == name for p in s.parameters))
        scope = next((site.blamed() for site in owners), Scope(LOSS))

        def scoped(gradient: Tensor) -> Any:
            self.tracer.scopes.append(scope)
            try:
                return hook(gradient)
            finally:
                self.tracer.scopes.pop()

        return scoped

    def _take_gradient(self, leaf: Tensor, name: str) -> None:
        def seen(gradient: Tensor) -> None:
            with _compat.without_modes():
                if gradient is not None and (value := self.tracer.value_of(gradient)):
                    value.name = value.name or gradient_of(name)
                    self.gradients.append(value)

        leaf.register_hook(seen)
        # A second set of gradients might not fit.
        leaf.register_post_accumulate_grad_hook(lambda leaf: setattr(leaf, "grad", None))
        self._ends.append(leaf)

    def _swap_buffers(self) -> None:
        for buffer in self.step.buffers:
            module = buffer.site.module()
            if module is not None:
                buffers, copy = _compat.own_buffers(module), buffer.copy.clone()
                self._undo.callback(buffers.__setitem__, buffer.key, buffer.current())
                buffers[buffer.key] = copy
                self.tracer.adopt(copy)
                self._leaves[_compat.storage_id(copy)] = buffer.name

    def _tensor_for(self, given: Result | Held) -> Tensor:
        if isinstance(given, Result):
            return self._results[given.entry][given.output]
        tensor = given.tensor
        if tensor is None:
            raise Untrusted("its data was larger than keep_bytes")
        if isinstance(tensor, nn.Parameter):
            self._leaves.setdefault(_compat.storage_id(tensor), _loose_name(tensor))
            return self._weight_for(tensor, _loose_name(tensor)) if given.requires_grad else tensor
        if tensor.layout is not torch.strided:
            return tensor.detach()
        if not is_dense(tensor):
            raise Untrusted("the job has freed its data")
        # The same object must stay the same, for `autograd.grad` to find it.
        key = id(given) if given.is_computed else id(tensor)
        if key not in self._stand_ins:
            copy = self._stand_ins[key] = tensor.detach().clone()
            self.tracer.adopt(copy)
            self._leaves[_compat.storage_id(copy)] = given
            for rows in self.tracer.rows:
                rows.seed(copy)
            if given.requires_grad:
                self._take_gradient(copy.requires_grad_(), given.name or "input")
        return self._stand_ins[key]

    def _describe_leaf(self, tensor: Tensor, bad: Badness) -> Value:
        leaf = self._leaves.get(_compat.storage_id(tensor), "")
        if isinstance(leaf, str):
            value = values.value_of(tensor, bad, leaf)
            value.origin = Origin.PARAMETER if leaf else Origin.UNSEEN
            return value
        return describe_data(leaf, self.step)


def _guess_rows(data: list[Held]) -> list[Rows]:
    """Along the first axis of the model's first input, or else along its second."""
    tensors = [
        h.tensor for h in data if h.tensor is not None and h.tensor.dim() and is_dense(h.tensor)
    ]
    loaded = next((held.items for held in data if held.items is not None), None)
    if loaded is not None:
        return [Rows(len(loaded), 0)]
    return [Rows(size, axis) for axis, size in enumerate(tensors[0].shape[:2])] if tensors else []


def _loose_name(parameter: Tensor) -> str:
    return f"a parameter of shape {list(parameter.shape)} outside the modules"


def _is_the_models(hook: Any) -> bool:
    """Such as those of weight normalization and pruning, without which the module is another."""
    name = getattr(hook, "__module__", None) or ""
    is_torchs = str(getattr(sys.modules.get(name), "__file__", "")).startswith(TORCH_FOLDER)
    return is_torchs or name == "transformers.utils.output_capturing"  # collects hidden states


def _restore_items(mapping: Any, items: dict[Any, Any]) -> None:
    if isinstance(mapping, dict):  # TorchScript's has no way to clear
        mapping.clear()
    for key, item in items.items():
        mapping[key] = item


def _copied(arguments: Any) -> Any:
    """The module may change its arguments in place."""
    tensors = {name: t.detach().clone() for name, t in leaves(arguments, "") if is_dense(t)}
    return replaced(arguments, "", tensors)
