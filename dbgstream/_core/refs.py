"""How one tensor is referred to: `name`, `name:slot` or `name:slot:op`, and what it is to its job.

A name may itself hold colons, so a text can have several readings. Only the names that a job
offers tell which is meant, and the most literal reading that exists wins.
"""

from collections.abc import Container
from enum import StrEnum
from typing import NamedTuple, Protocol

from .events import EVIDENCE, IDENTITY

# The `Name.kind` of a parameter, and of its gradient.
PARAMETER_KIND = "Parameter"

_GRADIENT_SUFFIX = "/grad"
_CONTROL_PREFIX = "^"


class Role(StrEnum):
    OUTPUT = "output"
    GRADIENT = "gradient"
    PARAMETER = "parameter"
    EVIDENCE = "evidence"  # a copy that the trap saved; the job no longer computes with it


class Keyed(Protocol):
    """An event, a name, a pause: whatever is about one tensor."""

    @property
    def name(self) -> str: ...
    @property
    def slot(self) -> int: ...
    @property
    def op(self) -> str: ...


class TensorRef(NamedTuple):
    """One tensor of a job, in whichever step."""

    name: str
    slot: int = 0
    op: str = IDENTITY

    @classmethod
    def of(cls, tensor: Keyed) -> "TensorRef":
        return cls(tensor.name, tensor.slot, tensor.op)

    @property
    def key(self) -> str:
        """The full form, `name:slot:op`."""
        return f"{self.name}:{self.slot}:{self.op}"

    def role(self, kind: str = "") -> Role:
        """`kind` is that of the tensor's `Name`, without which a parameter is an output."""
        if self.op == EVIDENCE:
            return Role.EVIDENCE
        if is_gradient(self.name):
            return Role.GRADIENT
        return Role.PARAMETER if kind == PARAMETER_KIND else Role.OUTPUT


def label(tensor: Keyed) -> str:
    """The name, with as much of `:slot:op` as differs from the usual."""
    if tensor.op != IDENTITY:
        return TensorRef.of(tensor).key
    return f"{tensor.name}:{tensor.slot}" if tensor.slot else tensor.name


def gradient_of(name: str) -> str:
    """The name of the gradient with respect to `name`."""
    return name + _GRADIENT_SUFFIX


def is_gradient(name: str) -> bool:
    return name.endswith(_GRADIENT_SUFFIX)


def primal_of(name: str) -> str:
    """The name that a gradient is taken with respect to. Any other name stays as it is."""
    return name.removesuffix(_GRADIENT_SUFFIX)


def split_slot(text: str) -> TensorRef | None:
    """Reads `name:slot`. None if the text does not end in a slot."""
    name, colon, slot = text.rpartition(":")
    if colon and slot.isascii() and slot.isdigit() and len(slot) < 10:
        return TensorRef(name, int(slot))
    return None


def split_key(text: str) -> TensorRef | None:
    """Reads `name:slot:op`. None if the text has another form."""
    head, _, op = text.rpartition(":")
    ref = split_slot(head)
    return TensorRef(ref.name, ref.slot, op) if ref else None


def readings(text: str) -> list[TensorRef]:
    """What `name[:slot[:op]]` may mean, the most literal first."""
    return [ref for ref in (TensorRef(text), split_slot(text), split_key(text)) if ref]


def parse_input(text: str, names: Container[str]) -> tuple[TensorRef, bool]:
    """Reads one of `Name.inputs`, given the job's names. Also tells if it is a control input."""
    if text in names:
        return TensorRef(text), False
    if text.startswith(_CONTROL_PREFIX):
        return TensorRef(text.removeprefix(_CONTROL_PREFIX)), True
    return split_slot(text) or TensorRef(text), False
