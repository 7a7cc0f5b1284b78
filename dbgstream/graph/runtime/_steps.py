"""Nodes as closures over a list of registers: the executor's inner loop.

A register holds a value or DEAD. DEAD is at once a tensor on a branch not taken, one not yet
computed, and one already freed, so a loop's next iteration starts clean at no cost. Each node
that others wait for also has a token register, which is LIVE once it has run.
"""

import operator
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..._core import arrays, dtypes
from ..._core.dtypes import Array
from ..._core.errors import Error, InvalidArgument, Unsupported
from ..model._nodes import Node, specs_of
from ..model._values import ARRAYS, family

Registers = list[Any]
# Returns True, having done nothing, if the work is too long for the event loop.
Work = Callable[..., bool | None]

# Up to this many input elements a kernel takes microseconds, less than a trip to a thread.
INLINE_ELEMENTS = 4096


class Wires(NamedTuple):
    """The registers of one node."""

    sources: Sequence[int]
    controls: Sequence[int]  # the tokens of its control inputs
    targets: Sequence[int]
    token: int


class Opaque:
    """A value that is no tensor, such as a sequence. Like arrays it has a `size`."""

    __slots__ = ("size", "value")

    def __init__(self, value: object, size: int = 0) -> None:
        self.value, self.size = value, size

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise Unsupported("a sequence, map or optional is not one tensor")


LIVE = Opaque(None)
# So that one sum of the inputs' sizes tells both whether a kernel runs and where.
DEAD = Opaque(None, -(1 << 80))


def _reader(registers: Sequence[int]) -> Callable[[Registers], Sequence[Any]]:
    if len(registers) > 1:
        return operator.itemgetter(*registers)
    start = registers[0] if registers else 0
    return operator.itemgetter(slice(start, start + len(registers)))


def _any_dead(regs: Registers, registers: Sequence[int]) -> bool:
    for register in registers:  # noqa: SIM110 (a generator would cost more than the step)
        if regs[register] is DEAD:
            return True
    return False


def forward(wires: Wires) -> Work:
    (source,), controls, (target,), token = wires

    def run(regs: Registers) -> None:
        value = regs[source]
        if value is not DEAD and not (controls and _any_dead(regs, controls)):
            regs[target] = value
            regs[token] = LIVE

    return run


def constant(node: Node, wires: Wires) -> Work:
    _, controls, (target,), token = wires
    value = scalar_form(node.attrs["value"])

    def run(regs: Registers) -> None:
        if not _any_dead(regs, controls):
            regs[target] = value
            regs[token] = LIVE

    return run


def signal(token: int) -> Work:
    def run(regs: Registers) -> None:
        regs[token] = LIVE

    return run


def switch(node: Node, wires: Wires) -> Work:
    (data, predicate), controls, (if_false, if_true), token = wires

    def run(regs: Registers) -> None:
        value, taken = regs[data], regs[predicate]
        if value is DEAD or taken is DEAD or (controls and _any_dead(regs, controls)):
            return
        if taken.ndim:
            raise InvalidArgument(
                f"node {node.name!r} (Switch): the condition {node.inputs[1].name!r} "
                f"must be a scalar, got shape {taken.shape}"
            )
        regs[if_true if taken else if_false] = value
        regs[token] = LIVE

    return run


def merge(wires: Wires) -> Work:
    sources, _, (target, index_target), token = wires
    choices = [(source, np.int32(index)) for index, source in enumerate(sources)]

    def run(regs: Registers) -> None:
        for source, index in choices:
            if regs[source] is not DEAD:
                regs[target] = regs[source]
                regs[index_target] = index
                regs[token] = LIVE
                return

    return run


def scalar_form(array: Array) -> Array | np.generic:
    """NumPy computes on its scalars several times as fast as on arrays of rank 0."""
    return array[()] if not array.ndim and array.dtype != object else array


class KernelCall:
    """Calls a kernel, and holds its results to the node's declared outputs."""

    def __init__(self, node: Node, function: Callable[..., Any], wires: Wires) -> None:
        sources, controls, self._targets, self._token = wires
        self._node, self._dtypes = node, [spec.dtype for spec in specs_of(node)]
        self._read = _reader([*sources, *controls])
        self._function = function
        count = len(sources)
        if controls or any(_storage(source.dtype) is None for source in node.inputs):
            self._function = lambda *values: function(*map(unwrapped, values[:count]))

    def blocking(self, inline: bool) -> Work:
        read, function, token = self._read, self._function, self._token
        limit = INLINE_ELEMENTS if inline else -1
        # One numeric result of the right dtype is stored without more ado.
        target, storage = 0, None
        if len(self._targets) == 1 and self._dtypes[0] != "string":
            target, storage = self._targets[0], _storage(self._dtypes[0])

        def run(regs: Registers, in_thread: bool = False) -> bool:
            values = read(regs)
            load = 0
            for value in values:
                load += value.size
            if load < 0:
                return False
            if load > limit and not in_thread:
                return True
            try:
                result = function(*values)
            except Exception as error:
                raise self._failure(error) from error
            if isinstance(result, ARRAYS) and result.dtype is storage:
                regs[target] = result
                regs[token] = LIVE
            else:
                self._store(regs, result)
            return False

        return run

    def awaitable(self) -> Callable[[Registers], Awaitable[None]]:
        async def run(regs: Registers) -> None:
            values = self._read(regs)
            if not any(value is DEAD for value in values):
                try:
                    result = await self._function(*values)
                except Exception as error:
                    raise self._failure(error) from error
                self._store(regs, result)

        return run

    def _store(self, regs: Registers, result: object) -> None:
        wanted, results = self._dtypes, result
        if len(wanted) == 1:
            results = [result]
        elif result is None:
            results = []
        try:
            if not isinstance(results, list | tuple) or len(results) != len(wanted):
                raise InvalidArgument(f"the kernel must return {len(wanted)} output(s)")
            for target, value, dtype in zip(self._targets, results, wanted, strict=True):
                regs[target] = conformed(value, dtype)
        except Error as error:
            raise self._failure(error) from None
        regs[self._token] = LIVE

    def _failure(self, error: Exception) -> Error:
        failed = f"node {self._node.name!r} ({self._node.op}) failed"
        if isinstance(error, Error) and type(error).__module__ == Error.__module__:
            return type(error)(f"{failed}: {error}")
        return InvalidArgument(f"{failed}: {type(error).__name__}: {error}")


def _storage(dtype: str) -> np.dtype[Any] | None:
    return dtypes.named(dtype).numpy if dtype else None


def unwrapped(value: object) -> object:
    return value.value if type(value) is Opaque else value


def conformed(value: object, dtype: str) -> object:
    """A result in its declared dtype. NumPy widens freely, so within a family it is cast."""
    storage = _storage(dtype)
    if storage is None:
        # An ONNX model need not say what an inner tensor is.
        return value if not dtype and isinstance(value, ARRAYS) else Opaque(value)
    if value is None:
        raise InvalidArgument(f"the kernel returned None, not {dtype}")
    found, array = arrays.normalize(value)
    whole_number = family(found) == "int" and not hasattr(value, "dtype")
    if family(found) != family(dtype) and not (whole_number and family(dtype) == "float"):
        raise InvalidArgument(f"the kernel returned {found}, not {dtype}")
    return scalar_form(array.astype(storage, copy=False))
