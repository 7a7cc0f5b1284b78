"""Watches a call as it runs, for when it cannot be replayed. No tensor of the job's is held.

Each module's inputs and outputs get one reduction, and so do the gradients that leave the autograd
nodes most likely to make a NaN. Nothing is read unless the step fails. The blame then reaches the
module, and the op only in the backward pass.
"""

import re
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..._core.finding import Exhibit
from ..._core.refs import gradient_of
from ..._diagnose.record import LOSS, Op, Origin, Scope, Value
from .. import _compat
from .._guard import never_raises
from .._sites import Call, Site
from .._tree import leaves
from ._checks import Badness, badness, read, real_numbers
from ._ranks import world_size

_MOST_CALLS = 20_000
# Ops whose derivative is infinite or undefined at some finite input.
_SINGULAR = re.compile(
    r"Sqrt|Rsqrt|Pow|Log(?!Softmax|Sigmoid)|Xlogy|Div|Reciprocal|Exp(?!and)|Linalg|Norm|Std|"
    r"Acos|Asin|Atan[2h]|Tan(?!h)|Cdist|Pdist|Dist|Hypot|Angle|Prod|Cumprod|Erfinv|Lgamma|Digamma"
)
# Functions that PyTorch itself puts around modules.
_PLUMBING = re.compile("CheckpointFunction|RegisterPostBackward|_DDPSink|_FromTorch|_ToTorch")


class Probe:
    """The range of one tensor: an input of `call`, or else an output."""

    __slots__ = ("call", "dtype", "is_input", "name", "position", "range", "shape", "value")

    def __init__(self, name: str, numbers: Tensor, call: "Probed | None", position: int) -> None:
        self.name, self.call, self.position = name, call, position
        self.dtype, self.shape = numbers.dtype, numbers.shape
        self.range = torch.aminmax(numbers)
        self.is_input = False
        self.value: Value | None = None

    def read(self) -> Value | None:
        """None if it is finite. The value has no history yet."""
        bad = Badness.of_range(*read(self.range))
        if not bad:
            return None
        exhibit = Exhibit(
            self.name, str(self.dtype).removeprefix("torch."), tuple(self.shape), None
        )
        return Value(*bad, name=self.name, exhibit=exhibit)


class Probed:
    """One call. Its autograd nodes have the numbers from `first_node` up to `last_node`."""

    __slots__ = (
        "children",
        "first_node",
        "inputs",
        "last_node",
        "outputs",
        "parent",
        "scope",
        "site",
    )

    def __init__(self, call: Call, parent: "Probed | None") -> None:
        self.site: Site = call.site
        self.scope = call.site.blamed(call.number)
        self.parent = parent
        self.children: list[Probed] = []
        self.inputs: list[Probe] = []
        self.outputs: list[Probe] = []
        self.first_node = self.last_node = call.first_node


class Probes:
    """Of one outermost call. `origin` is where its arguments come from."""

    def __init__(self, origin: Origin) -> None:
        self.calls: list[Probed] = []
        self._origin = origin
        self._open: list[Probed | None] = []
        self._known: dict[int, tuple[weakref.ref[Tensor], int, Probe]] = {}
        self._count = 0
        self._last: Value | None = None
        # The numbers of the nodes that made the modules' outputs.
        self.boundaries: set[int] = set()

    def enter(self, call: Call, args: Any, kwargs: Any) -> None:
        if len(self.calls) >= _MOST_CALLS:
            self._open.append(None)
            return
        probed = Probed(call, self._open[-1] if self._open else None)
        if probed.parent:
            probed.parent.children.append(probed)
        self.calls.append(probed)
        self._open.append(probed)
        name = call.site.input_name
        tensors = [*leaves(args, name), *leaves(kwargs, name)]
        probed.inputs = self._probe(tensors, probed, is_input=True)

    def leave(self, tensors: list[tuple[str, Tensor]]) -> None:
        probed = self._open.pop() if self._open else None
        if probed is not None:
            probed.outputs = self._probe(tensors, probed, is_input=False)
            probed.last_node = _compat.next_node_number()
            nodes = (tensor.grad_fn for _, tensor in tensors)
            self.boundaries.update(_compat.node_number(node) for node in nodes if node)

    def of(self, tensor: Tensor) -> Probe | None:
        known = self._known.get(id(tensor))
        if known and known[0]() is tensor and known[1] == _compat.version_of(tensor):
            return known[2]
        return None

    def _probe(
        self, tensors: list[tuple[str, Tensor]], call: Probed, is_input: bool
    ) -> list[Probe]:
        probes = []
        for name, tensor in tensors:
            probe = self.of(tensor)
            if probe is None and (numbers := real_numbers(tensor)) is not None:
                self._count += 1
                probe = Probe(name, numbers, call, self._count)
                probe.is_input = is_input
                if not isinstance(tensor, torch.nn.Parameter):  # it could no longer be swapped
                    self._known[id(tensor)] = weakref.ref(tensor), _compat.version_of(tensor), probe
            if probe is not None:
                probes.append(probe)
        return probes

    def last_bad(self) -> Value | None:
        """The latest bad tensor, with its history: the call's result, unless it raised."""
        self._trace_all()
        return self._last

    def value_of(self, probe: Probe) -> Value | None:
        self._trace_all()
        return probe.value

    def _trace_all(self) -> None:
        """Gives the bad probes their values, oldest first, so that each finds those before it."""
        if self._last is None:
            probes = {probe for call in self.calls for probe in (*call.inputs, *call.outputs)}
            for probe in sorted(probes, key=lambda each: each.position):
                probe.value = probe.read()
                if probe.value is not None:
                    self._link(probe, probe.value)
                    self._last = probe.value

    def _link(self, probe: Probe, value: Value) -> None:
        assert probe.call is not None
        # An input that no module returned was made by the code of the caller.
        maker = probe.call.parent if probe.is_input else probe.call
        if maker is None:
            value.origin = self._origin
            return
        inputs: list[Value] = []
        for source in (*(child.outputs for child in reversed(maker.children)), maker.inputs):
            found = [each.value for each in source if each.value and each.position < probe.position]
            if not any(each.nan for each in inputs):
                inputs += found
        value.op = Op("", maker.scope, inputs=inputs, position=probe.position)
        for reference in maker.site.parameters:
            parameter = reference.get()
            if parameter is not None and (bad := badness(parameter)):
                inputs.append(Value(*bad, origin=Origin.PARAMETER, name=reference.name))


class GradientProbes:
    """Of one backward pass, through calls that have `Probes`."""

    def __init__(self) -> None:
        self._forward: list[Probes] = []
        self._seen: list[tuple[Any, list[Probe]]] = []
        self._ranges: list[Tensor] = []
        self._handles: list[RemovableHandle] = []

    def hook(self, roots: Iterable[Tensor], calls: list[Probes]) -> None:
        """Also for the passes that reentrant checkpointing nests in it, with their own `calls`."""
        self._forward = self._forward + calls
        boundaries = {number for probes in self._forward for number in probes.boundaries}
        pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
        visited, is_in_group = set(pending), world_size() > 1
        while pending:
            node = pending.pop()
            if is_in_group and isinstance(getattr(node, "variable", None), torch.nn.Parameter):
                self._handles.append(node.register_prehook(self._see_own_gradient))
            if _op_name(node) or _compat.node_number(node) in boundaries:
                node.register_hook(_NodeHook(self._seen))
            for source, _ in node.next_functions:
                if source is not None and source not in visited:
                    visited.add(source)
                    pending.append(source)

    @never_raises
    def _see_own_gradient(self, gradients: tuple[Tensor | None, ...]) -> None:
        for gradient in gradients:
            if gradient is not None and (numbers := real_numbers(gradient)) is not None:
                self._ranges.extend(torch.aminmax(numbers))

    def own_ranges(self) -> list[Tensor]:
        """Of the weights' gradients as this rank computed them, before it kept only its shard."""
        while self._handles:  # a weight's node can outlive the pass
            self._handles.pop().remove()
        return self._ranges

    def release(self) -> None:
        """The nodes hold their hooks, which hold this list, which holds the nodes."""
        self._seen.clear()

    def first_harmful(self) -> Value | None:
        """The first bad gradient that no later probe has seen to be masked."""
        bad = {}
        for node, probes in self._seen:
            bad[node] = next(filter(None, (probe.read() for probe in probes)), None)
        for position, (node, value) in enumerate(bad.items()):
            if value is not None and _reaches_a_leaf(node, bad):
                scope = self._owner(node)
                value.op = Op(_op_name(node), scope, "backward", position=position + _MOST_CALLS)
                value.name = gradient_of(scope.module)
                value.exhibit = None
                return value
        return None

    def _owner(self, node: Any) -> Scope:
        number = _compat.node_number(node)
        calls = (call for probes in reversed(self._forward) for call in reversed(probes.calls))
        inside = (call.scope for call in calls if call.first_node <= number < call.last_node)
        return next(inside, Scope(LOSS))


class _NodeHook:
    def __init__(self, seen: list[tuple[Any, list[Probe]]]) -> None:
        self._seen = seen

    @never_raises
    def __call__(self, produced: tuple[Tensor | None, ...], given: Any) -> None:
        numbers = (real_numbers(each) for each in produced if each is not None)
        probes = [Probe("", each, None, 0) for each in numbers if each is not None]
        self._seen.append((_compat.current_node(), probes))


def _op_name(node: Any) -> str:
    """As users call it, if it is an op that may well be to blame itself."""
    name: str = node.name()
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return "" if _PLUMBING.search(name) else name.removesuffix("Backward")
    return name.partition("Backward")[0].lower() if _SINGULAR.match(name) else ""


def _reaches_a_leaf(start: Any, bad: dict[Any, Value | None]) -> bool:
    pending, visited = [start], {start}
    while pending:
        sources = [source for source, _ in pending.pop().next_functions if source is not None]
        if not sources:
            return True
        for source in sources:
            if source not in visited and (source not in bad or bad[source] is not None):
                visited.add(source)
                pending.append(source)
    return False
