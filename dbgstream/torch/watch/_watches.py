"""Sends the tensors whose gates are open, and puts edited values in their place."""

import bisect
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..._core.dtypes import Array
from ..._core.events import IDENTITY
from ..._core.frameworks import restore, to_array
from ..._core.refs import gradient_of, is_gradient, primal_of
from ..._core.rules import Trigger
from ..._publish import SyncPublisher
from .. import _compat
from .._compat import local_shard
from .._guard import never_raises
from .._sites import Call, Hook, ParameterRef, Site, names_of, takes_hooks
from .._tree import arguments_of, replaced
from ._edges import Edges
from ._idle import IdleWatchReporter

_REPLAYED_EDITS = 64
_LEAF_HOOKS = 10_000
_ARGUMENTS = 1000
_COMPILED = "it is inside compiled code; with --uncompile it can be edited"

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Edit(NamedTuple):
    name: str
    original: bytes
    value: Array


class _ParameterHook(NamedTuple):
    parameter: Tensor
    handle: RemovableHandle


class Watches:
    """`open` has the names that are open in the job or in any request. `poll` updates it."""

    def __init__(
        self, publisher: SyncPublisher, idle: IdleWatchReporter, poll: Callable[[], None]
    ) -> None:
        self._publisher = publisher
        self._idle = idle
        self.poll = poll
        self.edges = Edges(publisher)
        self.open: set[str] = set()
        self._gradients_open = False
        self._outputs_open = False
        self._sent_parameters: set[str] = set()
        self._parameter_hooks: dict[ParameterRef, _ParameterHook] = {}
        self._leaf_hooks: deque[RemovableHandle] = deque()
        self._edits: deque[_Edit] = deque(maxlen=_REPLAYED_EDITS)
        self._is_eager = False

    def follow_gates(self, sites: list[Site], references: list[ParameterRef]) -> None:
        outputs = {name for site in sites for name in self._open_outputs(site)}
        self.open = outputs | self._open_among(each.name for each in references)
        arguments = (name for site in sites for name in site.arguments)
        self.open.update(filter(self._publisher.adapter.is_wanted, arguments))
        self._sent_parameters &= self.open
        self._outputs_open = bool(outputs)
        self._gradients_open = any(is_gradient(name) for name in outputs)
        self._expect()
        self.hook_parameters(references)

    def follow_new_outputs(self, site: Site) -> None:
        if opened := self._open_outputs(site):
            self.open |= opened
            self._outputs_open = True
            self._gradients_open |= any(is_gradient(name) for name in opened)
            self._expect()

    @property
    def has_edits(self) -> bool:
        return bool(self._edits)

    def begin_step(self) -> None:
        self._sent_parameters.clear()
        self._edits.clear()
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()
        for reference in self._parameter_hooks:
            reference.backwards = 0
        self.choose_stance()

    def begin_pass(self, references: list[ParameterRef]) -> None:
        """Sends each open parameter once a step, before the step uses it if it can."""
        self.choose_stance()
        if not self.open:
            return
        self.hook_parameters(references)
        for reference in references:
            parameter = reference.get() if reference.name in self.open else None
            if parameter is None or torch.nn.parameter.is_lazy(parameter):
                continue
            if self._is_first_in_step(reference.name):
                self.tap_in_place(reference.name, parameter, None)

    def _is_first_in_step(self, name: str) -> bool:
        in_request = self._publisher.adapter.count_in_request(("parameter", name))
        if in_request is not None:
            return in_request == 0
        is_first = name not in self._sent_parameters
        self._sent_parameters.add(name)
        return is_first

    def hook_parameters(self, references: list[ParameterRef]) -> None:
        for reference, (parameter, handle) in list(self._parameter_hooks.items()):
            current = reference.get()
            # During a pass, a whole copy that gets no `.grad` stands in for a sharded parameter.
            gathered = local_shard(parameter) is not parameter and local_shard(current) is current
            if gradient_of(reference.name) not in self.open or not (
                current is parameter or gathered
            ):
                handle.remove()
                del self._parameter_hooks[reference]
        if self.open:
            self._hook_new_parameters(references)

    def _hook_new_parameters(self, references: list[ParameterRef]) -> None:
        for reference in references:
            if gradient_of(reference.name) in self.open and reference not in self._parameter_hooks:
                parameter = reference.get()
                if takes_hooks(parameter):
                    handle = parameter.register_post_accumulate_grad_hook(
                        _Accumulated(self, reference)
                    )
                    self._parameter_hooks[reference] = _ParameterHook(parameter, handle)

    def offer_arguments(self, call: Call, args: Any, kwargs: Any) -> Arguments | None:
        """Of an outermost call. Returns the arguments if a pause has edited one."""
        start = call.site.input_name
        edits = {}
        for name, tensor in arguments_of(start, args, kwargs):
            if name not in call.site.arguments:
                self._declare_argument(call.site, name, tensor)
            result = tensor
            if call.recomputed:
                result = self.replay_edit(name, tensor)
            elif name in self.open:
                result = self.tap(name, tensor, call.number)
                self._remember_edit(name, tensor, result)
            if result is not tensor:
                edits[name] = result
        if not edits:
            return None
        return replaced(args, start, edits), replaced(kwargs, start, edits)

    def _declare_argument(self, site: Site, name: str, tensor: Tensor) -> None:
        if len(site.arguments) < _ARGUMENTS:
            site.arguments.add(name)
            # `why` takes an Input for data, which what another module has computed is not.
            kind = "Input" if site.is_model and tensor.grad_fn is None else "Argument"
            self._publisher.declare(names_of(name, kind, tensor)[:1])
            if self._publisher.adapter.is_wanted(name):
                self.open.add(name)

    def _remember_edit(self, name: str, original: Tensor, result: Tensor) -> None:
        if result is not original:
            self._edits.append(_Edit(name, _bits(original), to_array(result)[1].copy()))

    def offer_compiled(
        self, name: str, module: str, slot: int, tensor: Tensor, number: int
    ) -> None:
        """The graph goes on with its own tensor, whatever a pause would put in its place."""
        keys = [key for key in ((name, 0), (module, slot)) if key[0] in self.open]
        keys = [key for key in keys if self._triggers(*key)]
        for key in keys:
            self._publisher.adapter.forbid_edits(*key, IDENTITY, _COMPILED)
        try:
            self.offer(name, module, slot, tensor, number)
        finally:
            for key in keys:  # the module may be called eagerly too
                self._publisher.adapter.forbid_edits(*key, IDENTITY, "")

    def offer_outputs(self, call: Call, tensors: list[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Returns the tensors that a pause has replaced, by name."""
        edits, module = {}, call.site.name
        for slot, (name, tensor) in enumerate(tensors):
            if call.recomputed:
                result = self.replay_edit(name, tensor)
            else:
                result = self.offer(name, module, slot, tensor, call.number)
                self._remember_edit(name, tensor, result)
            if result is not tensor:
                edits[name] = result
            # All gradients, not only open ones: a pause may open the next or step to it.
            if self._gradients_open and result.requires_grad:
                self._hook_gradient(_Gradient(self, name, slot, call), result, call)
        self._hook_new_parameters(call.site.parameters)  # lazy ones exist only now
        return edits

    def offer(self, name: str, module: str, slot: int, tensor: Tensor, number: int) -> Tensor:
        """A tensor that a module returns among others is also a slot of the module's own name."""
        if name in self.open:
            tensor = self.tap(name, tensor, number)
        if name != module and module in self.open:
            # A rule such as `*` matches both names, and must not get the tensor twice.
            served = self._triggers(name, 0)
            if any(trigger not in served for trigger in self._triggers(module, slot)):
                tensor = self.tap(module, tensor, number, slot)
        return tensor

    def tap(self, name: str, tensor: Tensor, number: int | None, leaf: int | None = None) -> Tensor:
        self._idle.heard(name)
        local = local_shard(tensor)
        device = str(local.device)
        if local is not tensor:
            placements = "x".join(map(repr, getattr(tensor, "placements", ())))
            device += f" {placements} of {list(tensor.shape)}"
        result = self._publisher.tap(name, tensor, leaf or 0, device=device, iteration=number)
        for slot, part in enumerate(_stored_parts(local) if leaf is None else (), 1):
            self._publisher.adapter.forbid_edits(name, slot, IDENTITY, "it is sparse or nested")
            self._publisher.tap(name, part, slot, device=device, iteration=number)
        return result

    def tap_in_place(self, name: str, tensor: Tensor, number: int | None) -> None:
        with torch.no_grad():
            result = self.tap(name, tensor, number)
            if result is not tensor:
                local_shard(tensor).data.copy_(local_shard(result))

    def unhook(self) -> None:
        self.open = set()
        self.hook_parameters([])

    def close(self) -> None:
        self._outputs_open = False
        self.begin_step()

    def _open_among(self, names: Iterable[str]) -> set[str]:
        is_open = self._publisher.adapter.is_wanted
        return {text for name in names for text in (name, gradient_of(name)) if is_open(text)}

    def _open_outputs(self, site: Site) -> set[str]:
        slots = range(1, len(site.outputs) - 1)
        names = (site.name, gradient_of(site.name))
        by_slot = {name for name in names for slot in slots if self._triggers(name, slot)}
        return self._open_among(site.outputs) | by_slot

    def _triggers(self, name: str, slot: int) -> list[tuple[int, Trigger]]:
        """Unlike `is_wanted`, this tells rules apart and declares no name."""
        return self._publisher.adapter.triggers(name, slot)

    def _expect(self) -> None:
        """A container or a tuple is not silent while something under its name is open."""
        names = sorted({primal_of(name) for name in self.open})

        def covered(name: str) -> bool:
            after = ((bisect.bisect(names, name + mark), name + mark) for mark in "./")
            return any(i < len(names) and names[i].startswith(start) for i, start in after)

        self._idle.expect(name for name in self.open if not covered(primal_of(name)))

    def _hook_gradient(self, hook: "_Gradient", tensor: Tensor, call: Call) -> None:
        handle = tensor.register_hook(hook)
        if tensor.grad_fn is None:  # it may outlive the step, and would collect hooks
            self._leaf_hooks.append(handle)
            if len(self._leaf_hooks) > _LEAF_HOOKS:
                self._leaf_hooks.popleft().remove()
            return
        # Changing a view in place, as ReLU(inplace=True) does to a Linear's output, cuts the
        # view out of the graph. Its gradient then shows only at the tensor that it is a view of.
        base = _compat.base_of(tensor) if type(tensor) is torch.Tensor else None
        if (
            base is None
            or base.grad_fn is None
            or _compat.node_number(base.grad_fn) < call.first_node
        ):
            return
        if base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous():
            base.register_hook(_BaseGradient(hook, tensor.shape))

    def replay_edit(self, name: str, tensor: Tensor) -> Tensor:
        """Checkpointing must recompute what the forward pass went on with."""
        for edit in self._edits:
            if edit.name == name and _bits(tensor) == edit.original:
                edited: Tensor = restore(tensor, edit.value)
                return edited
        return tensor

    def choose_stance(self, may_restore: bool = True) -> None:
        """Under `uncompile`, compiled code runs eagerly while a watch on a module is open."""
        eager = self._idle.uncompile and self._outputs_open
        if eager == self._is_eager:
            return
        # The stance cannot change inside compiled code; the next chance will do.
        with suppress(RuntimeError):
            if eager:
                _compat.EAGER_STANCE.hold()
                self._is_eager = True
            elif may_restore and not _compat.in_full_graph():
                _compat.EAGER_STANCE.release()
                self._is_eager = False


class _Gradient(Hook):
    __slots__ = ("fired", "module", "name", "number", "slot", "watches")

    def __init__(self, watches: Watches, name: str, slot: int, call: Call) -> None:
        self.watches, self.slot, self.number = watches, slot, call.number
        self.name, self.module = gradient_of(name), gradient_of(call.site.name)
        self.fired = False

    @never_raises
    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        self.fired = True
        self.watches.poll()
        if gradient is None:
            return None
        result = self.watches.offer(self.name, self.module, self.slot, gradient, self.number)
        return None if result is gradient else result


class _BaseGradient(Hook):
    __slots__ = ("shape", "view")

    def __init__(self, view: _Gradient, shape: torch.Size) -> None:
        self.view, self.shape = view, shape

    @never_raises
    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        edited = None
        if not self.view.fired and gradient is not None:
            edited = self.view(gradient.reshape(self.shape))
        self.view.fired = False
        return None if edited is None or gradient is None else edited.reshape(gradient.shape)


class _Accumulated(Hook):
    __slots__ = ("reference", "watches")

    def __init__(self, watches: Watches, reference: ParameterRef) -> None:
        self.watches, self.reference = watches, reference

    @never_raises
    def __call__(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self.watches.tap_in_place(
                gradient_of(self.reference.name), parameter.grad, self.reference.backwards
            )
            self.reference.backwards += 1


def _bits(tensor: Tensor) -> bytes:
    return to_array(tensor)[1].tobytes()


def _stored_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """The dense tensors that a sparse or nested one is made of, its values first."""
    if tensor.layout is torch.strided and not tensor.is_nested:
        return ()
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return tensor.values(), tensor.indices()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.values(), tensor.crow_indices(), tensor.col_indices()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.values(), tensor.ccol_indices(), tensor.row_indices()
    if tensor.layout is torch.jagged:
        return tensor.values(), tensor.offsets()  # type: ignore[attr-defined]
    return tuple(tensor.unbind()) if tensor.is_nested else ()
