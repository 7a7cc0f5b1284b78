"""What the trap remembers of a step: its calls, one norm per tensor, and the tensors themselves.

Norms stay on their devices until `read`. Tensors are held detached, not copied, and are let go
oldest first once they pass the budget.
"""

import math
import sys
from collections import deque
from typing import Any

import torch

from ._compat import is_freed
from ._leaves import numbers_of, parts, version_of
from ._norms import norm_of, norms_of, read_norms
from ._sites import Call

OUTPUT, LOSS, GRADIENT, PARAMETER_GRADIENT, PARAMETER, INPUT = range(6)

_DEPTH = 8
_ITEMS = 1000
_CALLS = 100_000
_RECENT_GRADIENTS = 4
_PLAIN = (type(None), bool, int, float, str)
_SUMMED = (torch.float32, torch.bfloat16)
_next_node = torch.autograd._get_sequence_nr


class Probe:
    """A tensor of the step. `norm` is a device scalar until the tape is read, then a float."""

    __slots__ = (
        *("name", "role", "call", "tensor", "version", "dtype", "shape", "size"),
        *("norm", "position", "node", "hooked", "live", "computed"),
    )
    position: int

    def __init__(self, name: str, role: int, call: Call | None, tensor: Any) -> None:
        self.name = name
        self.role = role
        self.call = call
        self.tensor = tensor
        self.version = version_of(tensor)
        self.dtype = tensor.dtype
        self.shape = tensor.shape
        self.size = 0  # bytes counted against the budget
        self.norm: Any = None
        self.node: Any = None  # of autograd, that received this gradient
        self.hooked = False  # the job's own hook saw this gradient before we did
        self.live = False  # an input that requires a gradient
        self.computed = False  # and that is no leaf

    @property
    def intact(self) -> bool:
        tensor = self.tensor
        return tensor is not None and version_of(tensor) == self.version and not is_freed(tensor)


class Tape:
    def __init__(self, keep_bytes: int) -> None:
        self.keep_bytes = keep_bytes
        self.position = 0
        self.roots: list[Call] = []
        self.probes: list[Probe] = []
        self.graphs: list[Any] = []  # the autograd nodes where backward passes began
        self._unread: list[Probe] = []
        # Parameters come many at a time, and get a probe only if their norm is not finite.
        self._weighed: list[tuple[str, int, Any, Any]] = []
        self._activations: deque[Probe] = deque()
        self._gradients: deque[Probe] = deque()
        self._root_inputs: list[Probe] = []
        self._reached: set[Call] = set()  # by a backward pass
        self._bytes = 0
        self._calls = 0
        self._last: tuple[Any, Probe] | None = None

    @property
    def over_budget(self) -> bool:
        return self._bytes > self.keep_bytes

    @property
    def too_long(self) -> bool:
        return self._calls > _CALLS

    @property
    def is_read(self) -> bool:
        return not self._unread and not self._weighed

    @property
    def on_cpu(self) -> bool:
        return all(probe.norm.is_cpu for probe in self._unread[-1:])

    def results(self) -> set[Probe]:
        """What the outermost calls have returned."""
        return {probe for root in self.roots for probe in root.outputs}

    def awaits_gradients(self, names: set[str]) -> bool:
        """Whether one of these outputs is from a call whose graph no backward pass has reached."""
        calls = {p.call.outermost() for p in self.probes if p.call and p.name in names}
        reached = {call.outermost() for call in self._reached} if calls else set()
        return any(call.last_node > call.first_node for call in calls - reached)

    def enter(self, call: Call, args: Any, kwargs: Any) -> None:
        call.children, call.inputs, call.outputs, call.last_node = [], [], [], math.inf
        parent, call.taped = call.parent, True
        shared = parent is not None and parent.taped and parent.site.session is call.site.session
        call.outer = parent if shared else None
        siblings = call.outer.children if call.outer else self.roots
        siblings.append(call)
        self._calls += 1
        # Past Trap.enter, its lock, Session.enter, _enter, its guard and our Module.__call__.
        frame = sys._getframe(7)
        call.caller = frame.f_code.co_filename, frame.f_lineno
        call.arguments = (
            [self._hold(item, str(index), call, _DEPTH) for index, item in enumerate(args)],
            {key: self._hold(item, key, call, _DEPTH) for key, item in kwargs.items()},
        )
        if siblings is self.roots and not call.recomputed:
            # The latest batch is kept whatever the budget.
            self._activations += self._root_inputs
            self._bytes += sum(probe.size for probe in self._root_inputs)
            self._root_inputs = list(call.inputs)
        else:
            self._activations += call.inputs

    def leave(self, call: Call) -> None:
        call.last_node = _next_node()
        if call.outer is None:
            self._last = None  # the one tensor here that keeps its graph alive

    def add_output(self, name: str, tensor: Any, call: Call) -> bool:
        """Returns False if the tensor needs no gradient hook: it has one, or holds no numbers."""
        last = self._last
        if last and last[0] is tensor and last[1].intact:
            call.outputs.append(last[1])  # a module that returns what its last child did
            return False
        probe = self.add(name, OUTPUT, call, tensor)
        if probe is None:
            return False
        call.outputs.append(probe)
        self._last = tensor, probe
        return True

    def add(self, name: str, role: int, call: Call | None, tensor: Any) -> Probe | None:
        numbers = numbers_of(tensor)
        if numbers is None:
            return None
        # A sum takes half the time of a norm, and the run-up has the parameters' gradients.
        summed = role == GRADIENT and numbers.dtype in _SUMMED
        norm = numbers.sum() if summed else norm_of(numbers)
        if norm is None:
            return None
        probe = Probe(name, role, call, numbers)
        probe.norm = norm
        probe.position = self.position = self.position + 1
        self.probes.append(probe)
        self._unread.append(probe)
        if role == PARAMETER_GRADIENT:
            probe.tensor = None  # holding it would make autograd copy it
        elif role != LOSS:
            probe.size = numbers.nbytes
            self._bytes += probe.size
            (self._gradients if role == GRADIENT else self._activations).append(probe)
            if role == GRADIENT and call:
                self._reached.add(call)
        return probe

    def weigh(self, parameters: dict[str, Any], role: int) -> None:
        """Adds the norms of the parameters, or of their gradients."""
        tensors = parameters
        if role == PARAMETER_GRADIENT:
            tensors = {name: parameter.grad for name, parameter in parameters.items()}
        self._weighed += [(n, role, parameters[n], norm) for n, norm in norms_of(tensors).items()]

    def read(self) -> tuple[dict[str, float], list[Probe]]:
        """The norms that are new since the last call, and the probes of those not finite."""
        probes, weighed, self._unread, self._weighed = self._unread, self._weighed, [], []
        values = iter(read_norms([probe.norm for probe in probes] + [row[3] for row in weighed]))
        norms, unusual = {}, []
        for probe in probes:
            probe.norm = next(values)
            if probe.role != GRADIENT:
                norms[probe.name] = probe.norm
            if not math.isfinite(probe.norm):
                unusual.append(probe)
        # Infinities of both signs add up to NaN; a norm tells them from one.
        if unsure := [p for p in unusual if p.role == GRADIENT and p.intact]:
            exact = read_norms([norm_of(probe.tensor) for probe in unsure])
            for probe, norm in zip(unsure, exact, strict=True):
                probe.norm = norm
        for (name, role, parameter, _), norm in zip(weighed, values, strict=True):
            norms[name] = norm
            if not math.isfinite(norm):
                unusual.append(probe := Probe(name, role, None, numbers_of(parameter)))
                probe.norm, probe.position = norm, self.position + len(unusual)
                if role == PARAMETER_GRADIENT:
                    probe.tensor = None
                    probe.node = torch.autograd.graph.get_gradient_edge(parameter).node
        return norms, unusual

    def shrink(self, open_call: Call | None) -> None:
        """Lets go of tensors that have been read, down to half the budget."""
        needed: set[Probe] = set()
        while open_call is not None:
            needed.update(open_call.inputs)
            open_call = open_call.outer
        kept = []
        for held, spared in ((self._gradients, _RECENT_GRADIENTS), (self._activations, 0)):
            while len(held) > spared and self._bytes > self.keep_bytes // 2:
                probe = held.popleft()
                self._bytes -= probe.size
                probe.size = 0
                if probe in needed:
                    kept.append(probe)
                else:
                    probe.tensor = None
        self._activations.extendleft(kept)

    def forget_backward(self) -> None:
        """Once a backward pass has been read, nothing of it is needed, least of all its graph."""
        for probe in self._gradients:
            self._bytes -= probe.size
            probe.tensor = None
        for probe in self.probes:
            probe.node = None
        self._gradients.clear()
        self.probes = [probe for probe in self.probes if probe.role == OUTPUT]
        self.graphs = []

    def clear(self) -> None:
        """Calls live on in the hooks of any graph that the job keeps; their tensors must not."""
        self.forget_backward()
        for held in (self._activations, self._root_inputs):
            for probe in held:
                probe.tensor = None
            held.clear()
        self.roots, self.probes, self._reached = [], [], set()
        self._bytes = self._calls = 0

    def _hold(self, value: Any, path: str, call: Call, depth: int) -> Any:
        """An argument with probes in place of tensors, and types in place of other objects."""
        if isinstance(value, torch.Tensor):
            last = self._last
            known = last[1].tensor if last and last[0] is value else None
            numbers = numbers_of(value) if known is None else known
            if numbers is None or value.layout is not torch.strided or value.is_nested:
                return type(value)
            probe = Probe(path, INPUT, call, numbers)
            probe.live = value.requires_grad
            probe.computed = call.outer is None and value.grad_fn is not None
            if known is None:
                probe.size = numbers.nbytes
                self._bytes += probe.size if call.outer or call.recomputed else 0
            call.inputs.append(probe)
            return probe
        if isinstance(value, _PLAIN):
            return value
        items = parts(value) if depth else None
        if items is None or (isinstance(value, tuple | list | dict) and len(value) > _ITEMS):
            return type(value)
        held = {key: self._hold(item, f"{path}/{key}", call, depth - 1) for key, item in items}
        if isinstance(value, tuple | list):
            return (tuple if isinstance(value, tuple) else list)(held.values())
        return held
