"""Names the loss, weights, gradients and layers in a jaxpr, with a primitive that compiles away.

Marks are made only while a thread is inside `marking`. JAX may keep a marked trace in its caches
and use it anywhere, which is harmless.
"""

import threading
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._core.refs import gradient_of
from .. import _compat
from .._lowering import stage_tap
from .names import weight_names


class Role(Enum):
    LOSS = auto()
    WEIGHT = auto()
    GRADIENT = auto()
    LAYER = auto()
    LAYER_GRADIENT = auto()


class Mark(NamedTuple):
    role: Role
    name: str
    kind: str = ""


class _Thread(threading.local):
    is_marking = False
    depth = 0  # of gradients within gradients
    gradients = 0  # taken in this trace
    on_unmarked_gradient: Callable[[], object] | None = None


thread = _Thread()
# Told of each gradient that is taken outside `marking`, and whether it is being traced.
observers: list[Callable[[bool], object]] = []


def _differentiate(primals: list[Any], tangents: list[Any], **given: Any) -> tuple[Any, Any]:
    mark = given["mark"]
    if mark.role is not Role.LAYER:
        return primals[0], tangents[0]
    return _mark(*primals, **given), _tangent(*tangents, mark=mark)


def _transpose(cotangent: Any, _: Any, *, mark: Mark) -> list[Any]:
    if _compat.is_symbolic_zero(cotangent):
        return [cotangent]
    return [put(Mark(Role.LAYER_GRADIENT, gradient_of(mark.name), mark.kind), cotangent)]


# With a `site`, it is a tap.
_mark = _compat.define_mark("dbgstream_mark", stage=stage_tap, jvp=_differentiate)
_tangent = _compat.define_linear_identity("dbgstream_tangent", transpose=_transpose)


def put(mark: Mark, value: Any) -> Any:
    return _mark(value, mark=mark, site=None) if is_float_tracer(value) else value


def mark_of(eqn: Any) -> Mark | None:
    mark: Mark | None = eqn.params["mark"] if eqn.primitive.name == "dbgstream_mark" else None
    return mark


def is_float_tracer(value: Any) -> bool:
    return _compat.is_tracer(value) and bool(jax.dtypes.issubdtype(value.dtype, np.inexact))


@cache
def watch_gradients() -> None:
    """Has `jax.grad` and `jax.value_and_grad` mark what they take and give, however imported."""
    _compat.wrap_vjp(_marked_vjp)


def _marked_vjp(vjp: Callable[..., Any], function: Any, *primals: Any, **options: Any) -> Any:
    if not thread.is_marking:
        for observer in observers:
            observer(not _compat.is_outside_traces())
    if not thread.is_marking or thread.depth:  # an inner gradient is part of the outer loss
        return vjp(function, *primals, **options)
    prefix = f"{thread.gradients}/" if thread.gradients else ""
    names = [prefix + name for name in weight_names(primals)]

    def marked(role: Role, tree: Any, rename: Callable[[str], str]) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        pairs = zip(names, leaves, strict=True)
        return structure.unflatten([put(Mark(role, rename(name)), leaf) for name, leaf in pairs])

    thread.depth += 1
    try:
        loss, pull_back, *rest = vjp(function, *marked(Role.WEIGHT, primals, str), **options)
    finally:
        thread.depth -= 1
    if not is_float_tracer(loss) or loss.ndim:  # a Jacobian
        return loss, pull_back, *rest

    def pull_back_marked(cotangent: Any) -> Any:
        return marked(Role.GRADIENT, pull_back(cotangent), gradient_of)

    thread.gradients += 1
    return put(Mark(Role.LOSS, prefix + "loss"), loss), pull_back_marked, *rest
