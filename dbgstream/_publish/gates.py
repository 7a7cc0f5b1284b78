"""The names that a job offers, and the state of their gates on every URL.

- Any thread may call anything. `lock` is reentrant, for signal handlers that tap.
- A key's gates are a cache. Whoever changes what a `GateSource` answers calls `invalidate`.
- A name is in `quiet` only while all its gates are shut. A closed tap looks at nothing else.
- `step` is that of all work outside requests. No request shares it, unless the job names a step.
"""

import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .._core import frameworks, limits
from .._core.errors import InvalidArgument, LimitExceeded
from .._core.events import IDENTITY, Name, check_index, check_text
from .._core.rules import SHUT, Gate, Trigger
from .._wire.native.entries import Header
from .requests import CURRENT, Request, Requests, follow_into_threads

_RECENT_REQUESTS = 1024


class Key:
    """One name, slot and op. `gates`, `shut` and `fixed_mode` hold while `version` is current."""

    __slots__ = (
        *("name", "tapped", "read_only", "version", "gates", "shut", "fixed_mode"),
        *("last_header", "last_dtype", "last_is_float", "nan_time", "nan_step"),
    )

    def __init__(self, name: Name) -> None:
        self.name = name
        self.tapped = False
        self.read_only = ""  # why an edit could not take effect
        self.version = -1
        self.gates: tuple[Gate, ...] = ()  # by the URL's position
        self.shut = False
        # With one URL, whose source accepts any entry: the mode, if it is always the same.
        self.fixed_mode: int | None = None
        # Of the last small array that went out. The next one like it takes a short path.
        self.last_header: Header | None = None
        self.last_dtype: np.dtype[Any] | None = None
        self.last_is_float = False
        # When a NaN last went out under this key.
        self.nan_time, self.nan_step = -math.inf, 0


class GateSource:
    """Decides the gates of one URL. This base has them all shut."""

    # Whether a gate's answer depends on the step.
    periodic = False
    # Whether any gate may be open.
    has_rules = False
    # One trigger for each way in which its gates tell steps and requests apart.
    selective: tuple[Trigger, ...] = ()
    # Whether entries may be queued for it unchecked.
    accepts_any_entry = False

    def gate(self, name: str, slot: int, op: str) -> Gate:
        return SHUT

    def on_declare(self, key: Key) -> None:
        """A name is new or has changed. Called from any thread, with the table's lock."""

    def on_step(self) -> None:
        """A step or a request begins. Called from any thread, with the table's lock."""


class GateTable:
    def __init__(self, url_count: int, warn: Callable[[str], object]) -> None:
        self.keys: dict[tuple[str, int, str], Key] = {}
        self.quiet: set[str] = set()
        self.graphs: dict[str, bytes] = {}  # by device; replaced, never changed
        self.sources = [GateSource()] * url_count
        self.step = 0
        self.newest_step = 0  # the one that began last, in a request or not
        self.last_request_step = 0
        self._recent: deque[tuple[int, str]] = deque(maxlen=_RECENT_REQUESTS)
        self.version = 0  # changes with the gates
        self.epoch = 0  # changes with the gates, and with the step where that matters to one
        self.lock = threading.RLock()
        self.on_change: list[Callable[[], object]] = []
        self._warn = warn

    def set_source(self, position: int, source: GateSource) -> None:
        with self.lock:
            self.sources[position] = source
            self.invalidate()

    def invalidate(self) -> None:
        with self.lock:
            self.version += 1
            self.epoch += 1
            self.quiet.clear()
            for function in self.on_change:
                function()

    def shut_after_fork(self) -> None:
        """In a forked child, where the lock may be held for ever."""
        self.lock = threading.RLock()
        self.sources = []
        self.invalidate()

    def set_step(self, step: int | None) -> None:
        """Does nothing inside a request, which has one step for life."""
        if step is not None:
            step = check_index("step", step, 0, 62)
        if self.request():
            return
        with self.lock:
            self.step = self.newest_step = self._unused_step() if step is None else step
            for source in self.sources:
                self.epoch += source.periodic
                source.on_step()

    def _unused_step(self) -> int:
        return (self.step if self.step > self.last_request_step else self.last_request_step) + 1

    def new_request(self, request_id: str) -> Request:
        with self.lock:
            if not self.last_request_step:
                follow_into_threads()
                self.epoch += 1  # `may_fire_somewhere` has other answers now
            step = self.newest_step = self.last_request_step = self._unused_step()
            for source in self.sources:
                source.on_step()
        self._recent.append((step, request_id))
        return Request(self, request_id, step)

    def request(self) -> Request | None:
        """That of the calling task or thread."""
        return CURRENT.get().get(self)

    def requests_at(self, step: int) -> Requests:
        """The context for a trap's report on `step`, which it may make during a later request."""
        if self.now()[0] == step:
            return CURRENT.get()
        request_id = dict(self._recent.copy()).get(step)
        return {self: Request(self, request_id, step)} if request_id else {}

    def now(self) -> tuple[int, str | None]:
        """The step and the request id of the calling task or thread."""
        request = CURRENT.get().get(self)
        return (request.step, request.id) if request else (self.step, None)

    def epoch_of(self, request: Request) -> int:
        """`epoch`, with a bit for each selective trigger: equal where the gates' answers are."""
        epoch, version = self.epoch, self.version
        seen, bits = request._view
        if seen != version:
            triggers = [trigger for source in self.sources for trigger in source.selective]
            bits = int(bool(triggers))
            for trigger in triggers:
                bits = bits << 1 | trigger.applies(request.step, request.id)
            request._view = version, bits
        return epoch + (bits << 64)

    def may_fire_somewhere(self, gate: Gate) -> bool:
        """At the job's step, or in any request."""
        return bool(gate.triggers) if self.last_request_step else gate.may_fire(self.step)

    def key(self, name: str, slot: int, op: str) -> Key:
        """The key, with its gates up to date. Asking about a name declares it."""
        try:
            key = self.keys[name, slot, op]
        except (KeyError, TypeError):
            key = self.declare(Name(name, slot, op), replaces=False)
        if key.version != self.version:
            with self.lock:
                version, sources = self.version, self.sources
                key.gates = gates = tuple(source.gate(name, slot, op) for source in sources)
                key.shut = all(gate is SHUT for gate in gates)
                is_simple = len(gates) == 1 and sources[0].accepts_any_entry
                key.fixed_mode = gates[0].fixed if is_simple else None
                key.version = version
        return key

    def key_for_tap(self, name: str, slot: int, op: str, device: str, value: object) -> Key:
        """As `key`, and takes the name's dtype, shape and device from its first value."""
        key = self.key(name, slot, op)
        if not key.tapped:
            dtype, shape = frameworks.describe(value)
            old, device = key.name, device or key.name.device
            if (dtype, shape, device) != (old.dtype, old.shape, old.device):
                shape = old.shape if shape is None else shape
                self.declare(replace(old, dtype=dtype or old.dtype, shape=shape, device=device))
            # A tap that is traced runs only once, so it cannot wait for its gate to say so.
            reason = frameworks.why_symbolic(value)
            key.tapped = reason is None
            if reason:
                self._warn(f"{name!r:.200} cannot be tapped: {reason}")
            if reason is not None and reason != key.name.unavailable:
                self.declare(replace(key.name, unavailable=reason))
        if key.tapped and key.shut and slot == 0 and op == IDENTITY:
            with self.lock:
                if key.version == self.version and len(self.quiet) < limits.NAMES:
                    self.quiet.add(name)
        return key

    def declare(self, name: Name, replaces: bool = True) -> Key:
        name = _checked(name)
        index = name.name, name.slot, name.op
        with self.lock:
            key = self.keys.get(index)
            if key is None:
                key = Key(name)
                if len(self.keys) >= limits.NAMES:
                    self._warn(f"names past the limit of {limits.NAMES} work, but are not listed")
                    key.tapped = True
                    return key
                self.keys[index] = key
            else:
                if key.name.kind and not name.kind:  # a tap knows the shape, but not the layer
                    name = replace(name, kind=key.name.kind)
                if not replaces or key.name == name:
                    return key
            key.name = name
            for source in self.sources:
                source.on_declare(key)
        return key

    def all_keys(self) -> list[Key]:
        with self.lock:
            return list(self.keys.values())


def _checked(name: Name) -> Name:
    if not isinstance(name, Name):
        raise InvalidArgument(f"declare takes Name objects, not {type(name).__name__}")
    check_text("a name", name.name)
    for field in ("op", "device", "dtype", "kind", "unavailable"):
        check_text(field, getattr(name, field))
    if len(name.inputs) > limits.FIELDS:
        raise LimitExceeded(f"the inputs of {name.name!r} are past the field limit {limits.FIELDS}")
    for source in name.inputs:
        check_text("an input", source)
    if sum(map(len, name.inputs)) + len(name.inputs) > limits.CONTROL_MESSAGE_BYTES:
        raise LimitExceeded(f"the inputs of {name.name!r} are past the control message size limit")
    slot, shape = check_index("slot", name.slot), name.shape
    if shape is not None:
        shape = tuple(-1 if size is None else check_index("a size", size, -1, 62) for size in shape)
        shape = shape if len(shape) <= limits.TENSOR_RANK else None
    if type(name.slot) is int and type(name.inputs) is tuple and shape == name.shape:
        return name
    return replace(name, slot=slot, shape=shape, inputs=tuple(name.inputs))
