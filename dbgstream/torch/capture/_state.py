"""What a forward pass depends on besides its arguments and weights, and may also change."""

import random
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import _compat
from .._sites import Model, Site
from .._tree import is_dense, is_plain_object

_MOST_ITEMS = 2000
_DEPTH = 3
# A larger buffer is copied on every step only if it has been seen to change.
_SMALL_BUFFER_BYTES = 64 << 10
_LOOSE_BYTES = 1 << 20
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


@dataclass(frozen=True, slots=True)
class RandomState:
    """Python's and NumPy's generators are slow to save, and None unless they were asked for."""

    cpu: Tensor
    cuda: Tensor | None
    python: Any = None
    numpy: Any = None

    @classmethod
    def now(cls, others: bool = False) -> "RandomState":
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        if others:
            return cls(torch.get_rng_state(), cuda, random.getstate(), np.random.get_state())
        return cls(torch.get_rng_state(), cuda)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.cuda is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(self.cuda)
        if self.python is not None:
            random.setstate(self.python)
            np.random.set_state(self.numpy)

    def others_have_moved(self) -> bool:
        numpy: Any = np.random.get_state()
        same = numpy[2:] == self.numpy[2:] and np.array_equal(numpy[1], self.numpy[1])
        return not same or random.getstate() != self.python


class Modes(NamedTuple):
    grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def now(cls) -> "Modes":
        if not _compat.any_autocast():
            return cls(torch.is_grad_enabled(), ())
        devices = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        return cls(
            torch.is_grad_enabled(), tuple((d, torch.get_autocast_dtype(d)) for d in devices)
        )

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device, _ in Modes.now().autocast:
                stack.enter_context(torch.autocast(device, enabled=False))
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield


class Attributes:
    """A shallow copy of a module's own Python state: counters, lists, caches and generators."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        own = vars(module)
        self.own = {k: v for k, v in own.items() if k not in _compat.MODULE_ATTRIBUTES}
        self._containers: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._lengths: list[tuple[list[Any], int]] = []
        self._room = _MOST_ITEMS
        for value in self.own.values():
            self._note(value, _DEPTH)

    @property
    def module(self) -> nn.Module:
        return nn.Module() if (module := self._module()) is None else module

    def _note(self, value: Any, depth: int) -> None:
        if value is None or type(value) in (bool, int, float, str):
            return
        if isinstance(value, Tensor):
            self._versions.append((value, _compat.version_of(value)))
        elif isinstance(value, torch.Generator | random.Random | np.random.RandomState):
            self._generators.append((value, _state_of(value)))
        elif isinstance(value, np.random.Generator):
            self._generators.append((value, value.bit_generator.state))
        elif isinstance(value, dict | list | deque | set | tuple):
            self._room -= len(value)
            if self._room < 0:
                self._room += len(value)
                if isinstance(value, list):  # too long to copy, and most likely only appended to
                    self._lengths.append((value, len(value)))
                return
            items = list(value.values() if isinstance(value, dict) else value)
            if not isinstance(value, tuple):
                self._containers.append((value, dict(value) if isinstance(value, dict) else items))
            for item in items if depth > 1 else ():
                self._note(item, depth - 1)
        elif depth == _DEPTH and is_plain_object(value):
            self._note(vars(value), depth - 1)

    def has_changed(self) -> bool:
        now = {k: v for k, v in vars(self.module).items() if k not in _compat.MODULE_ATTRIBUTES}
        if any(len(items) != length for items, length in self._lengths):
            return True
        if _differ(now, self.own) or any(_differ(*pair) for pair in self._containers):
            return True
        return any(repr(_state_of(each)) != repr(state) for each, state in self._generators)

    def was_written_in_place(self) -> bool:
        """Into a tensor, whose earlier values are then gone."""
        return any(_compat.version_of(tensor) != version for tensor, version in self._versions)

    def let_go_of_graphs(self) -> None:
        """So that keeping this keeps no earlier step's autograd graph."""
        self.own = {key: _detached(value) for key, value in self.own.items()}
        self._containers = [(container, _detached(kept)) for container, kept in self._containers]
        self._versions, self._lengths = [], []

    def restore(self) -> None:
        own = vars(self.module)
        for key in own.keys() - _compat.MODULE_ATTRIBUTES - self.own.keys():
            del own[key]
        own.update(self.own)
        for container, kept in self._containers:
            if _differ(container, kept):
                container.clear()
                add = container.update if isinstance(container, dict | set) else container.extend
                add(kept)
        for items, length in self._lengths:
            del items[length:]
        for generator, state in self._generators:
            _set_state(generator, state)


def _differ(container: Any, kept: Any) -> bool:
    if len(container) != len(kept):
        return True
    if isinstance(kept, dict):
        return any(key not in container or container[key] is not kept[key] for key in kept)
    return any(new is not old for new, old in zip(container, kept, strict=True))


def _detached(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if value.grad_fn is None else value.detach().requires_grad_()
    if type(value) is dict and any(isinstance(item, Tensor) for item in value.values()):
        return {key: _detached(item) for key, item in value.items()}
    if type(value) in (tuple, list) and any(isinstance(item, Tensor) for item in value):
        return type(value)(map(_detached, value))
    return value


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


class TensorState:
    """The small tensors that a module holds outside its parameters, for a skip to put back."""

    def __init__(self, module: nn.Module, buffers: bool) -> None:
        owners = list(module.modules()) if buffers else []
        tables = [vars(module), *map(vars, owners[1:]), *map(_compat.own_buffers, owners)]
        self._saved = [
            (table, key, tensor, tensor.clone())
            for table in tables
            for key, tensor in table.items()
            if type(tensor) is Tensor and tensor.grad_fn is None and is_dense(tensor)
            if tensor.nbytes <= _LOOSE_BYTES
        ]

    def restore(self) -> None:
        for table, key, tensor, copy in self._saved:
            tensor.data.copy_(copy)
            table[key] = tensor


class Buffer(NamedTuple):
    site: Site
    key: str
    tensor: Tensor
    copy: Tensor

    @property
    def name(self) -> str:
        return self.site.scope + self.key

    def current(self) -> Tensor | None:
        module = self.site.module()
        buffers = {} if module is None else _compat.own_buffers(module)
        return buffers[self.key] if self.key in buffers else None  # noqa: SIM401 (TorchScript)


class Buffers:
    """A model's buffers as they were when the step began. The copies' memory is used again."""

    def __init__(self) -> None:
        self.saved: list[Buffer] = []
        self.is_current = False
        # Those that are not finite in healthy steps too, or that a reported fault has spoiled.
        self.known_bad: set[str] = set()
        self._large: dict[str, tuple[int, int]] = {}
        self._changing: set[str] = set()

    def save(self, model: Model, every_one: bool) -> None:
        old = {(buffer.site, buffer.key): buffer.copy for buffer in self.saved}
        self.saved, self.is_current = [], True
        for site in model.buffered:
            module = site.module()
            for key, tensor in () if module is None else _compat.own_buffers(module).items():
                if type(tensor) is not Tensor or tensor.layout is not torch.strided:
                    continue
                small = tensor.nbytes <= _SMALL_BUFFER_BYTES
                is_wanted = small or (every_one and tensor.is_floating_point())
                if not (is_wanted or self._changes(site.scope + key, tensor)):
                    continue
                copy = old.get((site, key))
                if copy is None or not _are_alike(copy, tensor):
                    if not is_dense(tensor):
                        continue
                    with torch.inference_mode(False):
                        copy = torch.empty_like(tensor)
                self.saved.append(Buffer(site, key, tensor, copy))
        # One call for each dtype, or it would fall back on a copy for each tensor.
        groups: dict[torch.dtype, list[Buffer]] = {}
        for buffer in self.saved:
            groups.setdefault(buffer.copy.dtype, []).append(buffer)
        with torch.no_grad():
            for group in groups.values():
                _compat.foreach_copy([each.copy for each in group], [each.tensor for each in group])

    def _changes(self, name: str, tensor: Tensor) -> bool:
        """Before anything is known of it, unless it may be the weights of a quantized model."""
        mark = id(tensor), _compat.version_of(tensor)
        is_new = name not in self._large and tensor.is_floating_point()
        # A batch norm's statistics change without a trace in their version.
        if self._large.setdefault(name, mark) != mark or "running_" in name:
            self._changing.add(name)
        return is_new or name in self._changing

    def to_check(self) -> list[Tensor]:
        floats = (buffer for buffer in self.saved if buffer.copy.is_floating_point())
        now = (
            each.current()
            for each in floats
            if not self.known_bad or each.name not in self.known_bad
        )
        return [tensor for tensor in now if tensor is not None]

    def restore(self) -> None:
        for buffer in self.saved if self.is_current else ():
            module = buffer.site.module()
            if module is not None:
                # Through `data`, or autograd would refuse a backward pass that is still to come.
                buffer.tensor.data.copy_(buffer.copy)
                _compat.own_buffers(module)[buffer.key] = buffer.tensor


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype is b.dtype and a.device == b.device
