"""The names that a job offers, and the state of their gates on every URL."""

import logging
import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .._core import frameworks, limits
from .._core.errors import InvalidArgument, LimitExceeded
from .._core.events import IDENTITY, Name, check_index, check_text
from .._core.rules import SHUT, Gate
from .._wire.native.entries import Header

if TYPE_CHECKING:
    from .link import Link

log = logging.getLogger("dbgstream")
_MOST_WARNINGS = 100
_MOST_STANDING_NOTES = 256


class Key:
    """One name, slot and op. `gates`, `shut` and `direct` hold while `version` is current."""

    __slots__ = ("direct", "gates", "last_array", "name", "read_only", "shut", "tapped", "version")

    def __init__(self, name: Name) -> None:
        self.name = name
        self.tapped = False
        self.read_only = ""  # why an edit could not take effect
        self.version = -1
        self.gates: tuple[Gate, ...] = ()
        self.shut = False
        # With one connected URL that takes anything: the mode, if it is always the same.
        self.direct: int | None = None
        # The header and dtype of the last small array that went out.
        self.last_array: tuple[Header | None, Any] = None, None


class Switchboard:
    """For any thread."""

    def __init__(self) -> None:
        self.links: list[Link] = []
        self.keys: dict[tuple[str, int, str], Key] = {}
        # Names whose plain tap has nothing to do. A closed tap looks at nothing else.
        self.quiet: set[str] = set()
        # Notes that each new connection is sent, by what they are about.
        self.standing: dict[tuple[str, str], tuple[Header, bytes]] = {}
        self.graphs: dict[str, bytes] = {}  # by device
        self.step = self.version = self.epoch = 0
        self.lock = threading.RLock()
        self._warned: set[str] = set()

    def invalidate(self) -> None:
        with self.lock:
            self.version += 1
            self.epoch += 1
            self.quiet.clear()

    def set_step(self, step: int | None) -> None:
        with self.lock:
            self.step = self.step + 1 if step is None else check_index("step", step, 0, 62)
            for link in self.links:
                self.epoch += link.session.periodic
                link.session.on_step()

    def key(self, name: str, slot: int, op: str) -> Key:
        """With its gates up to date. Asking about a name offers it."""
        try:
            key = self.keys[name, slot, op]
        except (KeyError, TypeError):
            key = self.declare(Name(name, slot, op), replaces=False)
        if key.version != self.version:
            with self.lock:
                version, sessions = self.version, [link.session for link in self.links]
                key.gates = gates = tuple(s.gate(name, slot, op) for s in sessions)
                key.shut = all(gate is SHUT for gate in gates)
                alone = len(gates) == 1 and self.links[0].connected and not sessions[0].is_choosy
                key.direct = gates[0].fixed if alone else None
                key.version = version
        return key

    def tapped(self, name: str, slot: int, op: str, device: str, value: Any) -> Key:
        """As `key`, but learns what it can from the first value."""
        key = self.key(name, slot, op)
        if not key.tapped:
            dtype, shape = frameworks.describe(value)
            old = key.name
            if (dtype, shape, device or old.device) != (old.dtype, old.shape, old.device):
                shape = old.shape if shape is None else shape
                known = {"dtype": dtype or old.dtype, "device": device or old.device}
                self.declare(replace(old, shape=shape, **known))  # type: ignore[arg-type]
            key.tapped = True
        if key.shut and slot == 0 and op == IDENTITY:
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
                    self.warn(f"names past the limit of {limits.NAMES} work, but are not listed")
                    key.tapped = True
                    return key
                self.keys[index] = key
            elif not replaces or key.name == name:
                return key
            key.name = name
            for link in self.links:
                link.session.announce(key)
        return key

    def stand(self, about: tuple[str, str], header: Header, data: bytes) -> bool:
        """Keeps a note for connections to come. False if it is nothing new."""
        with self.lock:
            if self.standing.get(about) == (header, data):
                return False
            if len(self.standing) < _MOST_STANDING_NOTES or about[0] != "notice":
                self.standing[about] = header, data
            return True

    def warn(self, text: str) -> bool:
        """Once, since a tap may be called millions of times. True if this was that time."""
        if text in self._warned or len(self._warned) >= _MOST_WARNINGS:
            return False
        self._warned.add(text)
        log.warning("dbgstream: %s", text)
        return True

    def all_keys(self) -> Iterable[Key]:
        with self.lock:
            return list(self.keys.values())


def _checked(name: Name) -> Name:
    if not isinstance(name, Name):
        raise InvalidArgument(f"declare takes Name objects, not {type(name).__name__}")
    check_text("a name", name.name)
    for field in ("op", "device", "dtype", "kind"):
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
