"""A tap that can stand inline: it has a gradient, and works inside a `tf.function`."""

from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from .._adapt import log
from .._core.errors import InvalidArgument
from .._core.events import Name, check_text
from .._core.notes import NoteKind
from .._core.refs import gradient_of
from .._publish import SyncPublisher
from . import _compat
from ._compat import Tensor
from ._notes.graphs import TAP
from ._values import with_mask_of

T = TypeVar("T")

_NO_XLA = "XLA cannot call Python: take out jit_compile=True, or watch a layer under `run`"
_SHUT = -1

# By publisher and name: the step of the last call, and its number within that step.
_calls: WeakKeyDictionary[SyncPublisher, dict[str, tuple[int, int]]] = WeakKeyDictionary()


def tap(name: str, x: T, dbg: SyncPublisher) -> T:
    """Returns `x`, or its edit at a pause. `x` may be nested; its parts add `/key` or `/0`.

    A traced function asks the gate each time it runs, so gates switch with no retrace. Under a
    tape, the gradient with respect to the result is tapped as `name/grad`.
    """
    check_text("a name", name)
    if not isinstance(dbg, SyncPublisher):
        raise InvalidArgument(
            "dbg must come from dbgstream.connect_sync(), since a graph cannot await; "
            f"it is a {type(dbg).__name__}"
        )

    def tap_at(path: tuple[Any, ...], part: Any) -> Any:
        return _tap_part("/".join([name, *map(str, path)]), part, dbg)

    tapped: T = _compat.map_with_paths(tap_at, x)
    return tapped


def count_call(dbg: SyncPublisher, name: str) -> int:
    """The number of this call within the step."""
    calls, step = _calls.setdefault(dbg, {}), dbg.current_step
    last_step, last = calls.get(name, (None, 0))
    calls[name] = step, (number := last + 1 if last_step == step else 0)
    return number


def _tap_part(name: str, part: Any, dbg: SyncPublisher) -> Any:
    if part is None or _compat.is_saving() or _compat.thread.is_replaying:
        return part
    if not (isinstance(part, tf.Tensor) or _compat.plain_variables(part)):
        return dbg.tap(name, part, iteration=count_call(dbg, name))
    tensor = tf.convert_to_tensor(part)
    if tf.executing_eagerly():
        return _tap_now(name, tensor, dbg)
    shape = None if tensor.shape.rank is None else tuple(tensor.shape)
    reason = _NO_XLA if _compat.is_tracing_for_xla() else ""
    names = [name, gradient_of(name)] if tensor.dtype.is_floating else [name]
    dbg.declare(
        Name(each, dtype=tensor.dtype.name, shape=shape, unavailable=reason) for each in names
    )
    if reason:
        text = f"The tap {name!r} cannot fire. {reason}."
        log.warning("dbgstream: %s", text)
        dbg.note(NoteKind.NOTICE, {"text": text})
        return part

    def both_ways(value: Tensor) -> tuple[Tensor, Any]:
        return _tap_later(name, value, dbg), lambda slope: _tap_later(gradient_of(name), slope, dbg)

    return with_mask_of(part, tf.custom_gradient(both_ways)(tensor))


def _tap_now(name: str, tensor: Tensor, dbg: SyncPublisher) -> Tensor:
    result = dbg.tap(name, tensor, iteration=count_call(dbg, name))
    slope_name = gradient_of(name)
    if _compat.no_tape_records() or not result.dtype.is_floating or not dbg.is_open(slope_name):
        return result

    def backward(slope: Tensor) -> list[Tensor]:
        if _compat.thread.is_replaying:
            return [slope]
        return [dbg.tap(slope_name, slope, iteration=count_call(dbg, slope_name))]

    with _compat.stop_recording():
        copy = tf.identity(result)
    _compat.record_operation(TAP, [copy], [result], backward)
    return with_mask_of(result, copy)


def _tap_later(name: str, tensor: Any, dbg: SyncPublisher) -> Tensor:
    """The tensor leaves its device only if the gate is open."""
    if not isinstance(tensor, tf.Tensor):
        return tensor

    def ask(shut: Any) -> Any:
        number = count_call(dbg, name)
        return np.int64(number) if dbg.is_open(name) else shut

    def send(value: Any, number: Any) -> Any:
        return dbg.tap(name, value, iteration=int(number))

    def sent() -> Tensor:
        result = tf.numpy_function(send, [tensor, number], tensor.dtype, name=TAP)
        result.set_shape(tensor.shape)
        return result

    # A replay passes the input of a tap's op on, and so finds the gate shut.
    number = tf.numpy_function(ask, [tf.constant(_SHUT, tf.int64)], tf.int64, name=TAP)
    number.set_shape(())
    return tf.cond(tf.not_equal(number, _SHUT), sent, lambda: tensor)
