"""Compiles a watch point after each module's call into the graphs of torch.compile.

A point is an op that reads a tensor and calls back into Python, where the gates are. So no switch
changes the graph. It returns a ticket, by which the op in the backward graph knows its tensor.

The blocks of a model that are compiled one by one share a graph. So a point names its module
relative to the innermost call that Python sees, if the graph reaches it from that call's module.
Any other point is tied to its module by a guard.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.errors import Unsupported
from ..._core.refs import gradient_of
from .. import _compat
from .._guard import never_raises
from .._runtime import runtime
from .._session import Session
from .._sites import Site
from .._tree import DEPTH

_TICKETS = 100_000


class _Point(NamedTuple):
    """The id of a module, or else its path from a module of the class `kind`."""

    module_id: int | None
    kind: str = ""
    path: str = ""


class _Ticket(NamedTuple):
    site: Site
    name: str
    slot: int
    number: int


class Points:
    """`is_on` is read by the traced code, which is compiled again if it changes."""

    def __init__(self) -> None:
        self.is_on = False
        self._library: Any = None
        self._points: list[_Point] = []
        self._numbers: dict[_Point, int] = {}
        self._have_run: set[tuple[int, int]] = set()
        self._tickets: dict[int, _Ticket] = {}
        self._last_ticket = 0

    def turn_on(self) -> None:
        """Raises `Unsupported`, and changes nothing, where the compiler cannot do this."""
        global _while_tracing
        if not _compat.trace_module_calls():
            raise Unsupported(
                f"compiled watches do not work with torch {torch.__version__}: "
                "upgrade it, or use uncompile=True (--uncompile)"
            )
        if self._library is None:
            self._library = library = torch.library.Library("dbgstream", "DEF")
            schema = "output(Tensor x, int point, str suffix, int slot) -> Tensor"
            _compat.define_effect(library, schema, self._on_output, lambda *_: _ticket(0))
            schema = "gradient(Tensor x, Tensor ticket) -> ()"
            _compat.define_effect(library, schema, self._on_gradient, lambda *_: None)
            torch.compiler.allow_in_graph(_watch)
            _while_tracing = _compat.while_tracing()
        self.is_on = True

    def turn_off(self) -> None:
        self.is_on = False
        self._tickets.clear()

    def number_for(self, traced: _compat.TracedModule) -> int | None:
        """The point for a call that is being compiled, or None if it gets none."""
        call, site = runtime.place.call, runtime.sites.get(id(traced.module))
        if call is not None and site is call.site:
            return None  # Python sees this call
        point = _Point(id(traced.module))
        if call is not None and traced.root is call.site.module():
            if site is None:
                return None
            if site.model is call.site.model and site.name.startswith(call.site.scope):
                point = _Point(None, call.site.kind, site.name.removeprefix(call.site.scope))
        if point.module_id is not None:
            traced.guard_identity()
        if point not in self._numbers:
            self._numbers[point] = len(self._points)
            self._points.append(point)
        return self._numbers[point]

    def _on_output(self, tensor: Tensor, point: int, suffix: str, slot: int) -> Tensor:
        call = runtime.place.call
        is_survey = (point, slot) not in self._have_run or (call is not None and call.survey)
        if is_survey or _any_may_be_open():
            return _ticket(self._offer_output(tensor, point, suffix, slot) or 0)
        return _ticket(0)

    @never_raises
    def _offer_output(self, tensor: Tensor, point: int, suffix: str, slot: int) -> int:
        site = self._site_of(self._points[point])
        session = _session_of(site)
        if site is None or session is None:
            return 0
        self._have_run.add((point, slot))
        name, watches = site.name + suffix, session.watches
        session.follow_gates()
        session.declare_outputs(site, [(name, tensor)])
        if not watches.open:
            return 0
        number = 0
        if not _compat.in_backward():  # else checkpointing repeats it
            if slot == 0:
                site.count_call(session.publisher.current_step)
            in_request = session.publisher.adapter.count_in_request((site, slot))
            number = max(site.calls - 1, 0) if in_request is None else in_request
            watches.offer_compiled(name, site.name, slot, tensor, number)
        self._last_ticket += 1
        self._tickets[self._last_ticket] = _Ticket(site, name, slot, number)
        self._tickets.pop(self._last_ticket - _TICKETS, None)
        return self._last_ticket

    def _on_gradient(self, gradient: Tensor, ticket: Tensor) -> None:
        if _any_may_be_open():
            self._offer_gradient(gradient, ticket)

    @never_raises
    def _offer_gradient(self, gradient: Tensor, number: Tensor) -> None:
        ticket = self._tickets.get(int(number))
        if ticket is not None and (session := _session_of(ticket.site)):
            session.follow_gates()
            name, module = gradient_of(ticket.name), gradient_of(ticket.site.name)
            session.watches.offer_compiled(name, module, ticket.slot, gradient, ticket.number)

    def _site_of(self, point: _Point) -> Site | None:
        if point.module_id is not None:
            return runtime.sites.get(point.module_id)
        call = runtime.place.call
        if call is None or call.site.kind != point.kind:
            return None
        module = call.site.module()
        for key in point.path.split("."):
            if module is None:
                return None
            children = _compat.own_children(module)
            for hidden in _compat.HIDDEN_CHILDREN:
                if hidden in children:
                    children = _compat.own_children(children[hidden])
            module = children.get(key)
        while module is not None and id(module) not in runtime.sites:  # a hidden wrapper
            children = _compat.own_children(module)
            module = next(
                (children[key] for key in _compat.HIDDEN_CHILDREN if key in children), None
            )
        return runtime.sites.get(id(module))


points = Points()
_while_tracing: Any = None


def _session_of(site: Site | None) -> Session | None:
    return runtime.sessions.get(site.model.owner) if site is not None else None


def _any_may_be_open() -> bool:
    for session in list(runtime.sessions.values()):
        if session.watches.open or session.epoch != session.gates.epoch:
            return True
    return False


def _ticket(number: int) -> Tensor:
    """Always a new tensor, since inductor uses its memory again."""
    return torch.scalar_tensor(number, dtype=torch.int64, device="cpu")


# The compiler traces what follows.


def add_points(module: nn.Module, output: Any) -> None:
    point: int | None = None
    _while_tracing(_choose_point)
    if point is not None:
        for slot, (suffix, tensor) in enumerate(_leaves(output, "", DEPTH)):
            _watch(tensor, point, suffix, slot)


def _choose_point(context: Any) -> None:
    """Runs in the compiler, and sets `point` in the frame of `add_points`."""
    _set_point(context)


@never_raises
def _set_point(context: Any) -> None:
    if traced := _compat.traced_module(context, "module"):
        _compat.set_traced_local(context, "point", points.number_for(traced))


def _leaves(value: Any, suffix: str, depth: int) -> list[tuple[str, Tensor]]:
    """As `_tree.leaves`, in Python that every version of the compiler can trace."""
    if isinstance(value, Tensor):
        return [(suffix, value)]
    items: list[tuple[Any, Any]] = []
    if isinstance(value, (tuple, list)):
        items = list(enumerate(value))
    elif isinstance(value, dict):
        items = list(value.items())
    elif value is not None and hasattr(type(value), "__dataclass_fields__"):
        items = [(key, getattr(value, key, None)) for key in type(value).__dataclass_fields__]
    found = []
    for key, item in items:
        if depth > 0 and isinstance(key, (str, int)):
            found += _leaves(item, suffix + "/" + str(key), depth - 1)
    return found


def _watch(tensor: Tensor, point: int, suffix: str, slot: int) -> None:
    """One node of the first graph. Its hooks run when the backward graph is traced."""
    if tensor.layout is not torch.strided or tensor.is_nested or _compat.wraps_tensors(tensor):
        return
    ticket = torch.ops.dbgstream.output(tensor.detach(), point, suffix, slot)
    if tensor.grad_fn is None:
        return
    has_fired, shape = False, tensor.shape

    def on_gradient(gradient: Tensor | None) -> None:
        nonlocal has_fired
        has_fired = True
        if gradient is not None:
            torch.ops.dbgstream.gradient(gradient.detach(), ticket)

    tensor.register_hook(on_gradient)
    # Changing a view in place cuts it out of the graph. Its gradient then shows at its base.
    base = _compat.base_of(tensor)
    if base is None or base.grad_fn is None or not _compat.is_reshaped(tensor, base):
        return
    alias, version = tensor.detach(), _compat.version_of(tensor)

    def on_base_gradient(gradient: Tensor | None) -> None:
        if gradient is not None and not has_fired and _compat.version_of(alias) != version:
            torch.ops.dbgstream.gradient(gradient.detach().reshape(shape), ticket)

    base.register_hook(on_base_gradient)
