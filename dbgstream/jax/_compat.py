"""Every name of JAX that is private, or that differs between the supported versions.

Each is looked up when it is used, so that this module loads under any version.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import Any

import jax
import numpy as np

OLDEST, NEWEST = (0, 6), (0, 10)
VERSION: tuple[int, ...] = jax.__version_info__[:2]

Function = Callable[..., Any]

_BODIES = dict.fromkeys(("jit", "pjit", "checkpoint", "remat2"), "jaxpr")
_BODIES |= dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")


@dataclass(frozen=True)
class Placement:
    """Where the code that is being compiled will run."""

    is_one_device: bool
    mapped_axes: dict[str, int]  # the mesh's axes and their sizes, inside a `shard_map`
    is_partly_mapped: bool  # the `shard_map` is over only some of them


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def enable_x64() -> AbstractContextManager[None]:
    switch = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
    context: AbstractContextManager[None] = switch(True)
    return context


def define_effectful_identity(
    name: str, *, run: Function, stage: Function, jvp: Function, transpose: Function, vmap: Function
) -> Function:
    """A primitive of one operand that is never optimized away. Returns what applies it.

    `stage(placement, x, **parameters)` is traced to make its compiled form.
    """
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    def lower(context: Any, operand: Any, **parameters: Any) -> Any:
        placement = _placement(context.module_context.axis_context)
        lowered = mlir.lower_fun(lambda x: stage(placement, x, **parameters), False)
        return lowered(context, operand)

    primitive, effects = Primitive(name), _callback_effects()
    primitive.def_impl(run)
    primitive.def_effectful_abstract_eval(lambda x, **_: (x, effects))
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = lambda cotangent, x, **parameters: transpose(
        ad.instantiate_zeros(cotangent), x, **parameters
    )
    batching.primitive_batchers[primitive] = vmap
    _register_uncached(primitive, lower)
    apply: Function = primitive.bind
    return apply


def define_linear_identity(name: str, *, transpose: Function) -> Function:
    """A primitive of one operand that does nothing until it is transposed."""
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    primitive = Primitive(name)
    primitive.def_impl(lambda x, **_: x)
    primitive.def_abstract_eval(lambda x, **_: x)
    ad.deflinear2(primitive, transpose)
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, lambda _context, x, **_: [x])
    apply: Function = primitive.bind
    return apply


def define_direct_callback(name: str) -> Function:
    """Returns an `io_callback` for one device, without its round trip through JAX arrays."""
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    def lower(context: Any, *operands: Any, function: Function, aval: Any) -> Any:
        options = {"returns_token": False} if _accepts(emit, "returns_token") else {}
        arguments = lambda *values: (function(*values),), None, operands, context.avals_in, [aval]
        return emit(context, *arguments, has_side_effect=True, **options)[0]

    def call(function: Function, result: Any, *operands: Any) -> Any:
        aval = shaped_array(result.shape, result.dtype)
        return primitive.bind(*operands, function=function, aval=aval)

    emit, shaped_array = mlir.emit_python_callback, jax.core.ShapedArray
    primitive, effects = Primitive(name), _callback_effects()
    primitive.def_effectful_abstract_eval(lambda *_, function, aval: (aval, effects))
    _register_uncached(primitive, lower)
    return call


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr, closed or not, as an open one and its constants."""
    return (jaxpr.jaxpr, list(jaxpr.consts)) if hasattr(jaxpr, "consts") else (jaxpr, [])


def is_literal(atom: Any) -> bool:
    return hasattr(atom, "val")


def called_jaxpr(eqn: Any) -> Any | None:
    """The body of an equation that only calls it, with the same operands and results."""
    key = _BODIES.get(eqn.primitive.name)
    return None if key is None else eqn.params[key]


def function_name(jaxpr: Any) -> str:
    name: str = opened(jaxpr)[0].debug_info.func_name
    return name


def has_effects(eqn: Any) -> bool:
    """JAX counts the use of a mesh's axis as one, and that does not count here."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """Applies an equation. If that is being traced, the new equation keeps its source."""
    from jax.extend import source_info_util as sources

    functions, parameters = (), eqn.primitive.get_bind_params(eqn.params)
    if isinstance(parameters, tuple):  # before 0.10
        functions, parameters = parameters
    stack = sources.current_name_stack() + eqn.source_info.name_stack
    with sources.user_context(eqn.source_info.traceback, name_stack=stack), eqn.ctx.manager:
        results = eqn.primitive.bind(*functions, *operands, **parameters)
    return list(results) if eqn.primitive.multiple_results else [results]


def as_operand(value: Any, aval: Any) -> Any:
    """An argument as `jit` hands it to its jaxpr: a Python number or float64 is converted."""
    return (
        value if isinstance(value, jax.Array) else np.asarray(value).astype(aval.dtype, copy=False)
    )


def name_stack(eqn: Any) -> list[tuple[str, bool]]:
    """The names around an equation, outermost first, and whether each is a transformation's."""
    stack = eqn.source_info.name_stack.stack
    return [(each.name, type(each).__name__ == "Transform") for each in stack]


def frames(eqn: Any) -> Iterable[tuple[CodeType, int]]:
    """The code and instruction of each frame that traced an equation, innermost first."""
    traceback = eqn.source_info.traceback
    return zip(*traceback.raw_frames(), strict=True) if traceback else ()


def line_number(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
    return next(lines, code.co_firstlineno)


def _placement(axis_context: Any) -> Placement:
    axes = dict(axis_context.mesh.shape) if hasattr(axis_context, "mesh") else {}
    return Placement(
        is_one_device=getattr(axis_context, "num_devices", None) == 1,
        mapped_axes=axes,
        is_partly_mapped=bool(axes) and axis_context.manual_axes != set(axes),
    )


@cache
def _callback_effects() -> Any:
    """Those of `jax.debug.callback`, which JAX keeps when unused and allows under every
    transformation. It has no public way to register an effect of our own.
    """
    return jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects


def _register_uncached(primitive: Any, lower: Function) -> None:
    """On TPU, each callback needs a channel of its own. Old versions cache no lowering."""
    from jax.interpreters.mlir import register_lowering

    options = {"cacheable": False} if _accepts(register_lowering, "cacheable") else {}
    register_lowering(primitive, lower, **options)


def _accepts(function: Function, keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters
