"""What a thread has computed in this step, kept so that it can be computed again.

An outermost call of a module is one entry, and so is each op outside the modules that uses such a
result or a weight. Results are never held: an entry refers to the entries that made its arguments,
and lives only as long as a tensor that depends on it, as autograd's graph does. What no entry made
is data, and is held without a copy. The ops that prepare small data are logged apart.
"""

import itertools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..._diagnose.record import Line
from .. import _compat
from .._guard import TORCH_FOLDER, calling_line
from .._sites import Site
from .._tree import DEPTH, is_dense, is_plain_object, leaves, parts
from ._loaders import Items, Loaders
from ._probes import Probe, Probes
from ._state import Attributes, Modes, RandomState

MOST_ENTRIES = 10_000
_MOST_ITEMS = 2000
# Of the tensors in an argument that is an object, such as a cache. Past it, the call is probed.
_OBJECT_BYTES = 16 << 20
_PREDICTIONS_BYTES = 8 << 20
_LOGGED_OPS = 256
_LOGGED_BYTES = 16 << 20
SMALL_BYTES = 4 << 20
_SCALARS = {type(None), bool, int, float, complex, str, bytes, type(...), range, torch.Size}
_SHARED = (
    *(nn.Module, type, Enum, FunctionType, BuiltinFunctionType, MethodType, weakref.ref, slice),
    *(np.ndarray, np.generic, torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(torch.Generator, int, float, str),
)
_numbers = itertools.count()


class Held:
    """Data, a weight, or the result of something that cannot be replayed."""

    __slots__ = (
        *("tensor", "key", "version", "requires_grad", "is_computed"),
        *("name", "items", "made_by", "probe", "__weakref__"),
    )

    def __init__(self, tensor: Tensor) -> None:
        self.is_computed = tensor.grad_fn is not None
        self.tensor: Tensor | None = tensor.detach() if self.is_computed else tensor
        self.key = id(tensor)
        self.version = _compat.version_of(tensor)
        self.requires_grad = tensor.requires_grad
        self.name = ""
        self.items: Items | None = None
        # If it is the result of a call that cannot be replayed.
        self.made_by: Entry | None = None
        self.probe: Probe | None = None

    def accept_changes(self) -> None:
        """Those that the call itself has made in place."""
        if self.tensor is not None:
            self.version = _compat.version_of(self.tensor)

    @property
    def is_overwritten(self) -> bool:
        is_data = self.tensor is not None and not isinstance(self.tensor, nn.Parameter)
        return (
            is_data and self.tensor is not None and _compat.version_of(self.tensor) != self.version
        )

    def computed_by(self, entry: "Entry", tensor: Tensor) -> None:
        self.is_computed, self.made_by = True, entry
        self.probe = entry.probes.of(tensor) if entry.probes else None


class Result(NamedTuple):
    """A tensor that an entry returned. `after` are the entries that changed a view of it."""

    entry: "Entry"
    output: int
    after: tuple["Entry", ...] = ()


class Packed(NamedTuple):
    """A container or a plain object, with the same in place of its contents."""

    kind: type
    items: dict[Any, Any]
    is_object: bool = False


class Entry:
    __slots__ = (
        *("_function", "args", "kwargs", "number", "modes", "random", "line", "sources", "held"),
        *("site", "iteration", "training", "is_compiled", "states", "probes", "obstacle"),
        *("is_finished", "is_in_place", "given", "result_count"),
    )

    def __init__(self, function: Callable[..., Any], line: Line | None) -> None:
        # A model that the job deletes must give up its memory.
        self._function = weakref.ref(function) if isinstance(function, nn.Module) else function
        self.args: Any = ()
        self.kwargs: Any = {}
        self.number = next(_numbers)
        self.modes = Modes.now()
        self.random: RandomState | None = None
        self.line = line
        self.sources: list[Entry] = []
        self.held: list[Held] = []
        self.given: set[int] = set()  # the ids of its arguments, which it may hand back
        self.is_in_place = False  # then its result is its first argument
        # The rest is about calls of modules.
        self.site: Site | None = None
        self.iteration = 0
        self.training = True
        self.is_compiled = False
        self.states: list[Attributes] = []
        self.probes: Probes | None = None
        self.obstacle = ""  # why it cannot be replayed
        self.is_finished = True
        self.result_count: int | None = None

    @property
    def function(self) -> Any:
        """None if it was a module that is gone."""
        return self._function() if isinstance(self._function, weakref.ref) else self._function

    def results_in(self, output: Any) -> list[Tensor]:
        """With those that a module leaves in its attributes, such as a second loss."""
        if type(output) is Tensor and not self.states:
            return [output]
        tensors = [tensor for _, tensor in leaves(output, "", objects=2)]
        for state in self.states:
            own = {
                k: v for k, v in vars(state.module).items() if k not in _compat.MODULE_ATTRIBUTES
            }
            tensors += [tensor for _, tensor in leaves(own, "", 3) if tensor.grad_fn is not None]
        return tensors


class Logged(NamedTuple):
    """An op on data."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    result: Tensor
    line: Line | None
    number: int
    size: int


class _Key(weakref.ref[Tensor]):
    __slots__ = ("key", "result")
    key: int
    result: Result


class Tape:
    def __init__(self, loaders: Loaders) -> None:
        self.keep_bytes = 0
        self.entries = 0  # since it was last cleared
        self.log: deque[Logged] = deque()
        self.loaders = loaders
        self._results: dict[int, _Key] = {}
        # Custom autograd functions, by the numbers of their nodes.
        self._functions: dict[int, Entry] = {}
        self._held: deque[weakref.ref[Held]] = deque()
        self._held_bytes = self._logged_bytes = self._unpruned_bytes = 0
        self._called: weakref.WeakSet[Any] = weakref.WeakSet()
        results = self._results

        def forget(key: _Key) -> None:
            if results.get(key.key) is key:
                del results[key.key]

        self._forget = forget

    def clear(self) -> None:
        self._results.clear()
        self._functions.clear()
        self._held.clear()
        self.log.clear()
        self._called.clear()
        self.entries = self._held_bytes = self._logged_bytes = self._unpruned_bytes = 0

    def prune(self, function: Any) -> None:
        """Before a call. Predictions that the job collects must not keep all their batches."""
        if function in self._called and self._unpruned_bytes > _PREDICTIONS_BYTES:
            self._unpruned_bytes = 0
            for key in list(self._results.values()):
                if (tensor := key()) is None or not tensor.requires_grad:
                    self._forget(key)
        self._called.add(function)

    def find(self, tensor: Tensor) -> Result | None:
        node = tensor.grad_fn if self._functions else None
        if node is not None and (entry := self._functions.get(_compat.node_number(node))):
            return Result(entry, tensor.output_nr)
        key = self._results.get(id(tensor))
        return None if key is None else key.result

    def refer(self, tensor: Tensor) -> "Result | Held | None":
        """A tensor in the terms of a replay, which has none for one that it cannot read."""
        result = self.find(tensor)
        if result is not None and not result.entry.obstacle:
            return result
        is_sparse = type(tensor) is Tensor and tensor.layout in (torch.sparse_coo, torch.sparse_csr)
        held = self.hold(tensor) if is_sparse or is_dense(tensor) else None
        if held is not None and result is not None:
            held.computed_by(result.entry, tensor)
        return held

    def is_result(self, value: Any) -> bool:
        """Or holds one, as the argument of `cat` may."""
        if isinstance(value, Tensor):
            return self.find(value) is not None
        return type(value) in (list, tuple) and any(map(self.is_result, value))

    def begin(self, function: Callable[..., Any], args: Any, kwargs: Any, name: str = "") -> Entry:
        """An entry for a call that is about to be made. `name` begins those of its arguments."""
        entry = Entry(function, calling_line())
        self.entries += 1
        packer = _Packer(self, entry)
        entry.args = packer.pack(args, name, DEPTH)
        entry.kwargs = packer.pack(kwargs, name, DEPTH) if kwargs else {}
        if entry.obstacle:
            self.give_up(entry, entry.obstacle)
        if self._held_bytes > self.keep_bytes:
            self._shrink()
        return entry

    def give_up(self, entry: Entry, obstacle: str) -> None:
        """Keeps only its own arguments that are tensors, as evidence."""
        entry.obstacle, entry.args, entry.kwargs = obstacle, (), {}
        entry.sources, entry.states = [], []
        entry.held = [held for held in entry.held if held.name and not held.is_computed]

    def finish(self, entry: Entry, output: Any) -> list[Tensor]:
        tensors = entry.results_in(output)
        entry.result_count = len(tensors)
        for index, tensor in enumerate(tensors):
            self.remember(tensor, Result(entry, index))
        return tensors

    def remember(self, tensor: Tensor, result: Result) -> None:
        # With a weak reference, a parameter could not be swapped.
        if type(tensor) is Tensor or not isinstance(tensor, nn.Parameter):
            key = self._results[id(tensor)] = _Key(tensor, self._forget)
            key.key, key.result = id(tensor), result

    def changed_through(self, view: Tensor, entry: Entry) -> None:
        base = _compat.base_of(view)
        if base is not None and (result := self.find(base)):
            self.remember(base, result._replace(after=(*result.after, entry)))

    def enter_function(self) -> bool:
        """Whether the forward pass of a custom autograd function is running. That is one entry."""
        if _compat.is_forward_grad_enabled() or torch.is_inference_mode_enabled():
            return False
        number = _compat.next_node_number() - 1
        frame: FrameType | None = None if number in self._functions else sys._getframe(1)
        while frame is not None and frame.f_code is not _compat.FUNCTION_APPLY:
            frame = frame.f_back
        if frame is not None and self.entries < MOST_ENTRIES:
            given = frame.f_locals
            entry = self._functions[number] = self.begin(given["cls"].apply, given["args"], {})
            entry.modes = entry.modes._replace(grad=True)
            entry.random = RandomState.now()
            while frame.f_back is not None and frame.f_code.co_filename.startswith(TORCH_FOLDER):
                frame = frame.f_back
            entry.line = Line(frame.f_code.co_filename, frame.f_lineno)
        return True

    def log_data(self, function: Callable[..., Any], args: tuple[Any, ...], result: Tensor) -> None:
        # The list that `cat` was given may be changed later.
        args = tuple(
            x for each in args for x in (each[:64] if type(each) in (list, tuple) else [each])
        )
        tensors = [result, *(each for each in args if isinstance(each, Tensor))]
        if any(type(each) is not Tensor or each.layout is not torch.strided for each in tensors):
            return
        size = sum(each.untyped_storage().nbytes() for each in tensors)
        if size > SMALL_BYTES or _is_borrowed(result):
            return
        args = tuple(x.clone() if isinstance(x, Tensor) and _is_borrowed(x) else x for x in args)
        self.log.append(Logged(function, args, result, calling_line(), next(_numbers), size))
        self._logged_bytes += size
        most = min(_LOGGED_BYTES, self.keep_bytes // 2)
        while len(self.log) > _LOGGED_OPS or self._logged_bytes > most:
            self._logged_bytes -= self.log.popleft().size

    def hold(self, tensor: Tensor) -> Held:
        held = Held(tensor)
        if type(tensor) is not Tensor and isinstance(tensor, nn.Parameter):
            return held  # the model holds it anyway
        if self.loaders.items:
            held.items = self.loaders.items.get(tensor)
        assert held.tensor is not None
        if tensor.layout is not torch.strided:  # such as a graph's adjacency, which the job keeps
            return held
        size = held.tensor.untyped_storage().nbytes()
        # A slice would keep all that it was cut from.
        is_slice = size > max(8 * tensor.nbytes, SMALL_BYTES)
        if (is_slice or _is_borrowed(tensor)) and not (tensor.requires_grad and tensor.is_leaf):
            if tensor.nbytes > self.keep_bytes:
                held.tensor = None
                return held
            held.tensor, size = held.tensor.clone(), tensor.nbytes
            held.version = _compat.version_of(held.tensor)
        self._unpruned_bytes += size
        self._held.append(weakref.ref(held))
        self._held_bytes += size
        if len(self._held) > 4 * MOST_ENTRIES:
            self._shrink()
        return held

    def _shrink(self) -> None:
        """Counts again, each piece of memory once, and lets the oldest go past the budget."""
        kept: deque[weakref.ref[Held]] = deque()
        counted: set[int] = set()
        self._held_bytes = 0
        for reference in reversed(self._held):
            held = reference()
            if held is None or held.tensor is None:
                continue
            if _compat.storage_id(held.tensor) not in counted:
                size = held.tensor.untyped_storage().nbytes()
                if self._held_bytes + size > self.keep_bytes or len(kept) >= 2 * MOST_ENTRIES:
                    held.tensor = None
                    continue
                counted.add(_compat.storage_id(held.tensor))
                self._held_bytes += size
            kept.appendleft(reference)
        self._held = kept


class _Packer:
    """Turns arguments into what `unpack` can build again, with no result held."""

    def __init__(self, tape: Tape, entry: Entry) -> None:
        self._tape, self._entry = tape, entry
        self._items = self._object_bytes = self._in_objects = 0

    def pack(self, value: Any, name: str, depth: int) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if isinstance(value, Tensor):
            return self._pack_tensor(value, name)
        items: Iterable[tuple[Any, Any]] | None
        if kind is tuple or kind is dict:
            is_object, items = False, enumerate(value) if kind is tuple else value.items()
        elif isinstance(value, _SHARED):
            return value
        else:
            is_object = kind is not list and is_plain_object(value)
            items = vars(value).items() if is_object else parts(value)
        if items is None or not depth or self._items > _MOST_ITEMS:
            self._entry.obstacle = f"it is given a {kind.__name__}, which cannot be copied"
            return None
        is_foreign = is_object and parts(value) is None
        self._in_objects += is_foreign
        packed = {}
        for key, item in list(items):
            if type(item) not in _SCALARS:
                self._items += 1
                item = self.pack(item, name and f"{name}/{key}", depth - 1)
            packed[key] = item
        self._in_objects -= is_foreign
        return Packed(kind, packed, is_object)

    def _pack_tensor(self, tensor: Tensor, name: str) -> Result | Held | None:
        entry, held = self._entry, self._tape.refer(tensor)
        if name.count("/") > 1:  # inside a container, such as a cache
            entry.given.add(id(tensor))
        if isinstance(held, Result):
            entry.sources += (held.entry, *held.after)
            return held
        if held is None:
            entry.obstacle = "it is given a tensor that is sharded, nested or has no data"
            return None
        if self._in_objects and tensor.layout is torch.strided:
            self._object_bytes += tensor.nbytes
            if self._object_bytes > _OBJECT_BYTES:
                entry.obstacle = "it is given a large cache"
                return None
        held.name = name
        entry.held.append(held)
        return held


def _is_borrowed(tensor: Tensor) -> bool:
    """Whether its memory is another library's, which may unmap it while we hold the tensor."""
    return tensor.is_cpu and not tensor.untyped_storage().resizable() and not tensor.is_shared()


def unpack(value: Any, tensor_for: Callable[[Result | Held], Tensor]) -> Any:
    if isinstance(value, Result | Held):
        return tensor_for(value)
    if not isinstance(value, Packed):
        return value
    items = {key: unpack(item, tensor_for) for key, item in value.items.items()}
    kind: Any = value.kind
    if value.is_object:
        built = object.__new__(kind)
        vars(built).update(items)
        return built
    if issubclass(kind, tuple | list):
        return getattr(kind, "_make", kind)(list(items.values()))
    return kind(**items) if hasattr(kind, "__dataclass_fields__") else kind(items)


def program(ends: Iterable[Entry]) -> list[Entry]:
    """These entries and all that they depend on, in their order."""
    found = set(ends)
    pending = list(found)
    while pending:
        new = set(pending.pop().sources) - found
        found |= new
        pending += new
    return sorted(found, key=lambda entry: entry.number)


def held_by(entries: Iterable[Entry]) -> Iterator[Held]:
    return (held for entry in entries for held in entry.held)
