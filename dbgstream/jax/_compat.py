"""Every name of JAX that is private, or that differs between the supported versions.

Each is looked up when it is used, so that this module loads under any version.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from types import CodeType
from typing import Any

import jax
import numpy as np

from .._core.errors import Unsupported

OLDEST, NEWEST = (0, 6), (0, 10)
OLDEST_FOR_STEPS = 0, 8
VERSION: tuple[int, ...] = jax.__version_info__[:2]

Function = Callable[..., Any]

jit: Function = jax.jit  # as it was before `dbgstream run` replaced it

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


def define_mark(name: str, *, stage: Function, jvp: Function) -> Function:
    """An identity with the parameters `mark` and `site`. It compiles to nothing without a site."""
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    def lower(context: Any, operand: Any, *, mark: Any, site: Any) -> Any:
        if site is None:
            return [operand]
        placement = _placement(context.module_context.axis_context)
        return mlir.lower_fun(lambda x: stage(placement, x, site=site), False)(context, operand)

    primitive = Primitive(name)
    primitive.def_impl(lambda x, **_: x)
    primitive.def_effectful_abstract_eval(
        lambda x, *, mark, site: (x, _callback_effects() if site else frozenset())
    )
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = lambda cotangent, *_, **__: [cotangent]
    batching.defvectorized(primitive)
    _register_uncached(primitive, lower)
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


def evaluate(closed: Any, operands: Sequence[Any]) -> list[Any]:
    return list(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *operands))


def jaxprs_in(eqn: Any) -> list[Any]:
    """The open jaxprs among an equation's parameters."""
    given = (each for value in eqn.params.values() for each in _several(value))
    return [opened(each)[0] for each in given if _is_jaxpr(each)]


def can_open(eqn: Any) -> bool:
    """Whether tracing its body anew, in its place, gives the same program."""
    if eqn.primitive.name not in ("jit", "pjit"):
        return bool(eqn.primitive.name == "scan")
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    return not any(isinstance(each, jax.sharding.Sharding) for each in shardings)


def with_jaxprs(eqn: Any, change: Function) -> Any:
    """The equation with each of its jaxprs changed, or itself if none has."""
    changed = {}
    for key, value in eqn.params.items():
        new = [change(each) if _is_jaxpr(each) else each for each in _several(value)]
        if [*map(id, new)] != [*map(id, _several(value))]:
            changed[key] = tuple(new) if type(value) is tuple else new[0]
    if not changed:
        return eqn
    eqn = eqn.replace(params=eqn.params | changed)
    return eqn.replace(effects=_effects_after(eqn, jaxprs_in(eqn)))


def with_equations(closed: Any, equations: list[Any]) -> Any:
    jaxpr, _ = opened(closed)
    jaxpr = jaxpr.replace(eqns=equations, effects=_effects_after(jaxpr, equations))
    return closed.replace(jaxpr=jaxpr) if hasattr(closed, "consts") else jaxpr


def with_site(eqn: Any, site: Any) -> Any:
    return eqn.replace(params=eqn.params | {"site": site}, effects=_callback_effects())


def as_copy(eqn: Any) -> Any:
    return eqn.replace(primitive=jax.lax.copy_p, params={}, effects=frozenset())


def _effects_after(whole: Any, parts: Iterable[Any]) -> frozenset[Any]:
    """Once its parts have changed. Some effects end inside it, as those of a mesh's axes do."""
    inner = {effect for each in parts for effect in each.effects}
    kinds = set(map(type, inner))
    kept = frozenset(each for each in whole.effects if type(each) in kinds)
    return kept.union(inner & _callback_effects())


def _several(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def _is_jaxpr(value: Any) -> bool:
    return hasattr(value, "eqns")


def has_references(closed: Any) -> bool:
    avals = (var.aval for var in (*closed.jaxpr.invars, *closed.jaxpr.constvars))
    return any(hasattr(aval, "inner_aval") for aval in avals)


def is_symbolic_zero(value: Any) -> bool:
    return type(value).__name__ == "Zero"


def is_outside_traces() -> bool:
    is_clean: bool = jax._src.core.trace_state_clean()
    return is_clean


def wrap_vjp(wrapper: Function) -> None:
    """Has `grad` and `value_and_grad` call `wrapper(vjp, function, *primals, **options)`."""
    api = jax._src.api
    name = "vjp" if "vjp" in _names_in(inspect.unwrap(api.value_and_grad).__code__) else "_vjp"
    setattr(api, name, partial(wrapper, getattr(api, name)))


def define_dispatch_key(name: str) -> Function:
    """Returns what sets a value that keys the cache of dispatches, and not that of traces."""
    key = jax._src.config.config_ext.Config(name, 0, include_in_jit_key=True)
    set_key: Function = key.set_global
    return set_key


def wrap_dispatch(choose: Function) -> None:
    """Has JAX ask `choose(jaxpr, arguments, shardings)` before it runs an uncached program.

    The answer is None, or the jaxpr to run in its place and whether to cache that.
    """
    module = jax._src.pjit
    dispatch = module._pjit_call_impl_python

    def chosen(*arguments: Any, jaxpr: Any, **options: Any) -> Any:
        shardings = [
            s if isinstance(s, jax.sharding.Sharding) else None for s in options["in_shardings"]
        ]
        jaxpr, is_lasting = choose(jaxpr, arguments, tuple(shardings)) or (jaxpr, True)
        results, executable, *rest = dispatch(*arguments, jaxpr=jaxpr, **options)
        return results, executable if is_lasting else None, *rest

    module._pjit_call_impl_python = chosen


def _names_in(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return {*code.co_names, *(name for each in inner for name in _names_in(each))}


def check_version_for_steps() -> None:
    if VERSION < OLDEST_FOR_STEPS:
        raise Unsupported(
            "the trap needs JAX {}.{} or later, and this is {}".format(
                *OLDEST_FOR_STEPS, jax.__version__
            )
        )


def is_jitted(function: Any) -> bool:
    return hasattr(function, "_jit_info")


def is_same_jit(first: Any, second: Any) -> bool:
    return first._fun == second._fun and tuple(first._jit_info) == tuple(second._jit_info)


def donates(jitted: Any) -> bool:
    return bool(jitted._jit_info.donate_argnums or jitted._jit_info.donate_argnames)


def options_of(jitted: Any) -> dict[str, Any]:
    """What `jax.jit` was given."""
    info = jitted._jit_info
    if any(each is not None for each in (*info.in_layouts_leaves, *info.out_layouts_leaves)):
        raise Unsupported("it is given layouts")
    options = {
        key: getattr(info, key) or None
        for key in ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
    }
    options |= {key: getattr(info, key) for key in ("device", "backend", "keep_unused", "inline")}
    options["compiler_options"] = dict(info.compiler_options_kvs) or None
    options["out_shardings"] = info.out_shardings_treedef.unflatten(info.out_shardings_leaves)
    if info.user_specified_in_shardings:
        options["in_shardings"] = info.in_shardings_treedef.unflatten(info.in_shardings_leaves)
    return options


def traced_arguments(jitted: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Those that are not static."""
    info = jitted._jit_info
    if not (info.static_argnums or info.static_argnames):
        return args, kwargs
    static = {at + len(args) * (at < 0) for at in info.static_argnums}
    return (
        [None if at in static else each for at, each in enumerate(args)],
        {key: each for key, each in kwargs.items() if key not in info.static_argnames},
    )


def named_arguments(jitted: Any, args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    """`traced_arguments` by the names of their parameters, in the order of their leaves."""
    args, kwargs = traced_arguments(jitted, args, kwargs)
    signature = jitted._jit_info.fun_signature
    parameters = signature.parameters.values() if signature else ()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names += [f"args/{at}" for at in range(len(args) - len(names))]
    return [*zip(names, args, strict=False), *sorted(kwargs.items())]


def in_shardings(traced: Any) -> list[Any | None]:
    """By leaf, those that `jax.jit` was given."""
    given = traced._params["in_shardings"]
    return [each if isinstance(each, jax.sharding.Sharding) else None for each in given]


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


def wrap_calls_with_callbacks(around: Callable[[Callable[[], Any]], Any]) -> None:
    """Has `around(call)` make each call of compiled code that has host callbacks.

    JAX keeps such code off its C++ path, so all these calls pass through one method.
    """
    from jax._src.interpreters.pxla import ExecuteReplicated

    plain = ExecuteReplicated.__call__

    def call(program: Any, *arguments: Any) -> Any:
        if not program.has_host_callbacks:
            return plain(program, *arguments)
        return around(lambda: plain(program, *arguments))

    ExecuteReplicated.__call__ = call


def tokens_of_last_call() -> list[Any]:
    """Of this thread's. Each has `block_until_ready`, and holds none of the results."""
    from jax._src.dispatch import runtime_tokens

    return list(runtime_tokens.output_runtime_tokens.values())


def placement_of(aval: Any) -> Placement:
    """As far as the type of a value tells it."""
    mesh = aval.sharding.mesh
    axes = dict(mesh.shape) if mesh.manual_axes else {}
    return Placement(mesh.empty, axes, bool(axes) and set(mesh.manual_axes) != set(axes))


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
