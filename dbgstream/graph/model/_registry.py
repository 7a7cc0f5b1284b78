"""Ops by name, their kernels, and the choice of a kernel for a node.

A registry is a stack of layers: its own, its parent's, the process-wide one, the built-in one.
It writes only to its own, and the nearest wins, so a user's kernel replaces a built-in one.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..._core.errors import InvalidArgument, NotFound
from ._errors import not_found
from ._kernel_def import KernelDef, KernelDefBuilder
from ._nodes import Node
from ._op_def import OpDef, ShapeFunction, parse_op
from ._values import as_dtype, listed

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Kernel:
    function: Callable[..., Any]
    definition: KernelDef = field(default_factory=KernelDef)
    constraints: Sequence[tuple[str, tuple[str, ...]]] = ()  # type attributes, and what each may be
    attrs: tuple[str, ...] = ()  # those that the function takes
    inline: bool = False
    pure: bool = False  # whether it may be run again

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def bind(self, node: Node) -> Callable[..., Any]:
        wanted = {name: node.attrs[name] for name in self.attrs}
        return functools.partial(self.function, **wanted) if wanted else self.function

    def fits(self, node: Node, device_type: str) -> bool:
        own = self.definition
        if own.device_type.upper() != device_type or own.label != node.label:
            return False
        return all({*listed(node.attrs[name])} <= {*dtypes} for name, dtypes in self.constraints)

    def __str__(self) -> str:
        parts = _where(self.definition.device_type, self.definition.label)
        parts += [f"{name} in [{', '.join(dtypes)}]" for name, dtypes in self.constraints]
        if self.definition.priority:
            parts.append(f"priority={self.definition.priority}")
        return "; ".join(parts)


@dataclass(slots=True)
class Layer:
    ops: dict[str, OpDef] = field(default_factory=dict)
    kernels: dict[str, list[Kernel]] = field(default_factory=dict)


class Registry:
    """Ops and kernels for the graphs that are given it, on top of the process-wide ones."""

    def __init__(self, parent: "Registry | None" = None) -> None:
        self._layers: list[Layer] = [Layer(), *(layers_of(parent) if parent else _SHARED_LAYERS)]

    def register_op(
        self,
        name: str,
        *,
        inputs: Iterable[str] = (),
        outputs: Iterable[str] = (),
        attrs: Iterable[str] = (),
        shape: ShapeFunction | None = None,
    ) -> None:
        """Declares an op, as in `inputs=["x: T"], outputs=["y: T"], attrs=["T: type"]`."""
        if not re.fullmatch(r"\w+", name):
            raise InvalidArgument(f"{name!r} is not an op name: use letters, digits and _")
        if name in self:
            raise InvalidArgument(f"op {name!r} is already registered")
        self._layers[0].ops[name] = parse_op(name, inputs, outputs, attrs, shape)

    def register_kernel(
        self,
        definition: KernelDef | KernelDefBuilder | str,
        *,
        inline: bool = False,
        pure: bool = False,
    ) -> Callable[[Function], Function]:
        """A decorator. An op's name stands for a CPU kernel with no constraints.

        The function gets the inputs, then those attributes that it names as keyword-only
        parameters. Unless it is `async` it runs in a thread, or with `inline` on the event
        loop while its inputs are small. A trap runs it again only if it is `pure`: it has no
        effects, and its results depend on nothing but its arguments.
        """
        if isinstance(definition, str):
            definition = KernelDefBuilder(definition).device("CPU")
        message = definition.build() if isinstance(definition, KernelDefBuilder) else definition
        op = find_op(self, message.op)
        constraints = _constraints(op, message)

        def register(function: Function) -> Function:
            attrs = _wanted_attrs(op, function)
            kernel = Kernel(function, message, constraints, attrs, inline, pure)
            self._layers[0].kernels.setdefault(op.name, []).append(kernel)
            return function

        return register

    def __contains__(self, op: str) -> bool:
        return any(op in layer.ops for layer in self._layers)


def layers_of(registry: Registry) -> list[Layer]:
    """Nearest first. A function, since every plain attribute of a registry is public API."""
    return registry._layers  # noqa: SLF001


def find_op(registry: Registry, name: str) -> OpDef:
    for layer in layers_of(registry):
        if name in layer.ops:
            return layer.ops[name]
    raise not_found("op", name, (op for layer in layers_of(registry) for op in layer.ops))


def select_kernel(registry: Registry, node: Node, device_type: str) -> Kernel:
    """The fitting kernel of highest priority. Between equals, the nearest layer wins."""
    known = [
        ((kernel.definition.priority, -distance), kernel)
        for distance, layer in enumerate(layers_of(registry))
        for kernel in layer.kernels.get(node.op, ())
    ]
    fitting = [(rank, kernel) for rank, kernel in known if kernel.fits(node, device_type)]
    if not fitting:
        attrs = find_op(registry, node.op).attrs.values()
        wanted = _where(device_type, node.label)
        wanted += [f"{attr.name}={node.attrs[attr.name]}" for attr in attrs if attr.kind == "type"]
        lines = "".join(f"\n  {kernel}" for _, kernel in known)
        raise NotFound(
            f"node {node.name!r}: no {node.op} kernel for {'; '.join(wanted)}. "
            f"Registered kernels:{lines or ' none'}"
        )
    top = max(rank for rank, _ in fitting)
    best = [kernel for rank, kernel in fitting if rank == top]
    if len(best) > 1:
        raise InvalidArgument(
            f"node {node.name!r}: several {node.op} kernels fit with the same priority:"
            + "".join(f"\n  {kernel}" for kernel in best)
        )
    return best[0]


def _where(device_type: str, label: str) -> list[str]:
    return [f"device={device_type!r}", f"label={label!r}"] if label else [f"device={device_type!r}"]


def _constraints(op: OpDef, kernel: KernelDef) -> list[tuple[str, tuple[str, ...]]]:
    if not kernel.device_type:
        raise InvalidArgument(f"the {op.name} kernel has no device type, such as 'CPU'")
    for arg in kernel.host_memory_arg:
        if arg not in (known.name for known in op.inputs + op.outputs):
            raise InvalidArgument(f"op {op.name} has no argument {arg!r} to keep in host memory")
    constraints = []
    for constraint in kernel.constraint:
        if constraint.name not in op.attrs or op.attrs[constraint.name].kind != "type":
            raise InvalidArgument(f"op {op.name} has no type attribute {constraint.name!r}")
        values = constraint.allowed_values
        codes = values.list.type if values and values.list else []
        constraints.append((constraint.name, tuple(map(as_dtype, codes))))
    return constraints


def _wanted_attrs(op: OpDef, function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some functions written in C
        return ()
    for parameter in list(parameters)[len(op.inputs) :]:
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.name in op.attrs:
            raise InvalidArgument(
                f"the {op.name} kernel would never get the attribute {parameter.name!r}: "
                f"make it keyword-only, as in (*, {parameter.name})"
            )
    keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
    for parameter in keywords:
        if parameter.name not in op.attrs and parameter.default is parameter.empty:
            raise InvalidArgument(f"op {op.name} has no attribute {parameter.name!r} to pass")
    return tuple(parameter.name for parameter in keywords if parameter.name in op.attrs)


_SHARED_LAYERS: list[Layer] = []  # empty while the two registries that fill it are made
BUILT_IN = Registry()
PROCESS_WIDE = Registry(BUILT_IN)
_SHARED_LAYERS += layers_of(PROCESS_WIDE)
register_op, register_kernel = PROCESS_WIDE.register_op, PROCESS_WIDE.register_kernel
