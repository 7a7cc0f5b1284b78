"""Reads many tensors and variables in one call, and keeps variables' values for an undo."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import tensorflow as tf

from . import _compat
from ._compat import Handle, Tensor


class _Item(NamedTuple):
    dtype: Any
    is_variable: bool

    def spec(self) -> Any:
        return tf.TensorSpec(None, tf.resource if self.is_variable else self.dtype)

    def value(self, symbol: Tensor) -> Tensor:
        if self.is_variable:
            return tf.raw_ops.ReadVariableOp(resource=symbol, dtype=self.dtype)
        return symbol


def _items(tensors: Iterable[Tensor]) -> tuple[_Item, ...]:
    return tuple(
        _Item(_compat.variable_dtype(each), True)
        if each.dtype == tf.resource
        else _Item(each.dtype, False)
        for each in tensors
    )


class Meter:
    """Gives a total for each group: of the elements in `sums`, and of their squares in `squares`.

    It is called with tensors and variables like those of the groups, all in one list.
    """

    def __init__(
        self, sums: Sequence[Sequence[Tensor]], squares: Sequence[Sequence[Tensor]]
    ) -> None:
        self._concrete = _totals(tuple(map(_items, sums)), tuple(map(_items, squares)))
        self._name = _compat.function_of(self._concrete).name.decode()

    def __call__(self, tensors: Sequence[Tensor]) -> list[float]:
        totals: list[float] = _compat.view(_compat.run_op(self._name, tensors, None, 1)[0]).tolist()
        return totals


def measure(sums: Sequence[Sequence[Tensor]], squares: Sequence[Sequence[Tensor]]) -> list[float]:
    return Meter(sums, squares)([tensor for group in (*sums, *squares) for tensor in group])


@lru_cache(maxsize=64)
def _totals(sums: tuple[tuple[_Item, ...], ...], squares: tuple[tuple[_Item, ...], ...]) -> Any:
    def totals(*symbols: Tensor) -> Tensor:
        remaining, results = iter(symbols), []
        for index, group in enumerate((*sums, *squares)):
            values = [_widened(item.value(next(remaining))) for item in group]
            is_sum = index < len(sums)
            parts = [tf.reduce_sum(each) if is_sum else tf.nn.l2_loss(each) for each in values]
            total = tf.constant(0, tf.float64)
            for dtype in (tf.float32, tf.float64):
                if same := [each for each in parts if each.dtype == dtype]:
                    total += tf.cast(tf.add_n(same), tf.float64)
            results.append(total if is_sum else 2 * total)
        return tf.stack(results)

    return _traced(totals, [item for group in (*sums, *squares) for item in group])


def _widened(tensor: Tensor) -> Tensor:
    tensor = tf.abs(tensor) if tensor.dtype.is_complex else tensor
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def _traced(function: Any, items: Sequence[_Item]) -> Any:
    with _compat.stop_recording():
        traced = _compat.quiet_function(function, autograph=False)
        return traced.get_concrete_function(*(item.spec() for item in items))


class Reader:
    """Reads variables like these. A value shares its variable's memory until that is written."""

    def __init__(self, handles: Sequence[Handle]) -> None:
        self._concrete = _reads(_items(handles))
        self._name = _compat.function_of(self._concrete).name.decode()

    def __call__(self, handles: Sequence[Handle]) -> list[Tensor]:
        return _compat.run_op(self._name, handles, None, len(handles)) if handles else []


@lru_cache(maxsize=64)
def _reads(items: tuple[_Item, ...]) -> Any:
    def read(*symbols: Tensor) -> list[Tensor]:
        return [item.value(symbol) for item, symbol in zip(items, symbols, strict=True)]

    return _traced(read, items)


class Snapshot:
    """The first value that it is given of each variable, by the number of the handle."""

    def __init__(self) -> None:
        self.values: dict[int, Tensor] = {}
        self.handles: dict[int, Handle] = {}  # those that an undo puts back

    def add(self, handles: Sequence[Handle], values: Sequence[Tensor] | None = None) -> None:
        for index, handle in enumerate(handles):
            number = _compat.number_of(handle)
            if number not in self.values:
                value = _compat.read(handle) if values is None else values[index]
                if not _compat.is_unset(value, handle):
                    self.values[number], self.handles[number] = value, handle

    def leave_out_of_undo(self, handles: Iterable[Handle]) -> None:
        for handle in handles:
            self.handles.pop(_compat.number_of(handle), None)

    def restore(self) -> None:
        for number, handle in self.handles.items():
            _compat.write(handle, self.values[number])

    @contextmanager
    def restored(self) -> Iterator[None]:
        now = Snapshot()
        now.add(list(self.handles.values()))
        try:
            self.restore()
            yield
        finally:
            now.restore()


def handles_of(variables: Iterable[Any]) -> list[Handle]:
    return [plain.handle for each in variables for plain in _compat.plain_variables(each)]


def is_float_variable(handle: Handle) -> bool:
    dtype = _compat.variable_dtype(handle)
    return bool(dtype is not None and (dtype.is_floating or dtype.is_complex))
