"""Ops by name, their kernels, and the choice of a kernel for a node."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from .._core.errors import InvalidArgument, NotFound
from .._core.patterns import close_names
from ._kernel_def import KernelDef, KernelDefBuilder
from ._op_def import OpDef, ShapeFunction, parse_op
from ._values import as_dtype

if TYPE_CHECKING:
    from ._nodes import Node

Function = TypeVar("Function", bound=Callable[..., Any])

_DEVICE = re.compile(
    r"(?:/?job:(?P<job>[^/]+))?(?:/?replica:(?P<replica>\d+))?(?:/?task:(?P<task>\d+))?"
    r"(?:/?(?:device:)?(?P<type>[A-Za-z]\w*)(?::(?:(?P<index>\d+)|\*))?)?"
)


def not_found(what: str, name: str, known: Iterable[str]) -> NotFound:
    close = " or ".join(map(repr, close_names(name, known)))
    return NotFound(f"no {what} is named {name!r}" + (f"; did you mean {close}?" if close else ""))


@functools.lru_cache(256)
def parse_device(device: str) -> tuple[str, str]:
    """The device type and the full name of `GPU`, `/gpu:1`, `/job:a/device:CPU:0` and the like."""
    match = _DEVICE.fullmatch(device.strip()) if isinstance(device, str) else None
    if not match:
        raise InvalidArgument(f"{device!r} is not a device, such as 'CPU' or '/device:GPU:0'")
    kind = (match["type"] or "CPU").upper()
    return kind, (
        f"/job:{match['job'] or 'localhost'}/replica:{match['replica'] or 0}"
        f"/task:{match['task'] or 0}/device:{kind}:{match['index'] or 0}"
    )


@dataclass(frozen=True, slots=True)
class Kernel:
    function: Callable[..., Any]
    definition: KernelDef
    constraints: tuple[tuple[str, tuple[str, ...]], ...]
    attrs: tuple[str, ...]  # those that the function takes
    inline: bool

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def bind(self, node: "Node") -> Callable[..., Any]:
        wanted = {name: node.attrs[name] for name in self.attrs}
        return functools.partial(self.function, **wanted) if wanted else self.function

    def fits(self, node: "Node", device_type: str) -> bool:
        if (self.definition.device_type.upper(), self.definition.label) != (
            device_type,
            node.label,
        ):
            return False
        return all(
            {node.attrs[name]} <= {*allowed}
            if isinstance(node.attrs[name], str)
            else {*node.attrs[name]} <= {*allowed}
            for name, allowed in self.constraints
        )

    def __str__(self) -> str:
        parts = [f"device={self.definition.device_type!r}"]
        parts += [f"label={self.definition.label!r}"] * bool(self.definition.label)
        parts += [f"{name} in [{', '.join(allowed)}]" for name, allowed in self.constraints]
        parts += [f"priority={self.definition.priority}"] * bool(self.definition.priority)
        return "; ".join(parts)


class Registry:
    """Ops and kernels for the graphs that are given it, on top of the process-wide ones."""

    def __init__(self, parent: "Registry | None" = None) -> None:
        self._layers: list[Registry] = [self, *(parent._layers if parent else _BASE_LAYERS)]
        self._ops: dict[str, OpDef] = {}
        self._kernels: dict[str, list[Kernel]] = {}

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
        self._ops[name] = parse_op(name, inputs, outputs, attrs, shape)

    def register_kernel(
        self, definition: KernelDef | KernelDefBuilder | str, *, inline: bool = False
    ) -> Callable[[Function], Function]:
        """A decorator. An op's name stands for a CPU kernel with no constraints.

        The function gets the inputs, then those attributes that it names as keyword-only
        parameters. Unless it is `async` it runs in a thread, or with `inline` on the event
        loop while its inputs are small.
        """
        if isinstance(definition, str):
            definition = KernelDefBuilder(definition).device("CPU")
        message = definition.build() if isinstance(definition, KernelDefBuilder) else definition
        op = self._op(message.op)
        constraints = _constraints(op, message)

        def register(function: Function) -> Function:
            kernel = Kernel(function, message, constraints, _wanted_attrs(op, function), inline)
            self._kernels.setdefault(op.name, []).append(kernel)
            return function

        return register

    def __contains__(self, op: str) -> bool:
        return any(op in layer._ops for layer in self._layers)

    def _op(self, name: str) -> OpDef:
        for layer in self._layers:
            if name in layer._ops:
                return layer._ops[name]
        raise not_found("op", name, (op for layer in self._layers for op in layer._ops))

    def _select(self, node: "Node", device_type: str) -> Kernel:
        """The fitting kernel of highest priority. Between equals, the nearest registry wins."""
        known = [
            ((kernel.definition.priority, -distance), kernel)
            for distance, layer in enumerate(self._layers)
            for kernel in layer._kernels.get(node.op, ())
        ]
        fitting = [(rank, kernel) for rank, kernel in known if kernel.fits(node, device_type)]
        if not fitting:
            types = [name for name, attr in self._op(node.op).attrs.items() if attr.kind == "type"]
            wanted = [f"device={device_type!r}", *[f"label={node.label!r}"] * bool(node.label)]
            wanted += [f"{name}={node.attrs[name]}" for name in types]
            listed = "".join(f"\n  {kernel}" for _, kernel in known) or " none"
            raise NotFound(
                f"node {node.name!r}: no {node.op} kernel for {'; '.join(wanted)}. "
                f"Registered kernels:{listed}"
            )
        top = max(rank for rank, _ in fitting)
        best = [kernel for rank, kernel in fitting if rank == top]
        if len(best) > 1:
            raise InvalidArgument(
                f"node {node.name!r}: several {node.op} kernels fit with the same priority:"
                + "".join(f"\n  {kernel}" for kernel in best)
            )
        return best[0]


def _constraints(op: OpDef, kernel: KernelDef) -> tuple[tuple[str, tuple[str, ...]], ...]:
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
    return tuple(constraints)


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


_BASE_LAYERS: list[Registry] = []
# Two layers, so that a user's kernel replaces a built-in one of the same priority.
BUILT_IN = Registry()
PROCESS_WIDE = Registry(BUILT_IN)
_BASE_LAYERS += PROCESS_WIDE._layers
