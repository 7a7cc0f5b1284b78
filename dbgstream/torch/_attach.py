"""`attach`, and the handle that undoes it."""

import weakref
from collections.abc import Iterable
from typing import Self

from torch import nn
from torch.optim import Optimizer

from .._core.errors import InvalidArgument, Unsupported
from .._core.events import check_choice, check_index, check_text
from .._core.policies import POLICIES, Policy
from .._core.symptom import check_kinds
from .._publish import SyncPublisher
from ..notebook import connect
from . import _compat, _hooks
from ._runtime import runtime
from ._session import KEEP_BYTES, Session
from ._training import innermost_optimizer
from .capture._rescue import cannot_skip
from .watch._compiled import points

_attached: dict[int, "Attachment"] = {}  # by the id of the model


class Attachment:
    """What `attach` returns. The model stays attached when this is dropped.

    As a context manager, it detaches on exit. `publisher` is where the tensors go.
    """

    def __init__(
        self, model: nn.Module, publisher: SyncPublisher, prefix: str, take_over: bool
    ) -> None:
        self.publisher = publisher
        self._owns_publisher = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._key = id(model)
        self._session = session_of(publisher)
        self._model = self._session.add(model, prefix, take_over)
        _attached[self._key] = self
        _hooks.install()

    def detach(self) -> None:
        """Reports what the trap has not yet, and lets go. Closes a publisher that it opened."""
        self._detach(keeps_session=False)

    def _detach(self, keeps_session: bool) -> None:
        if _attached.get(self._key) is not self:
            return
        del _attached[self._key]
        session = self._session
        session.remove(self._model, keeps_trap=keeps_session)
        for optimizer in self._optimizers:
            session.clock.remove(optimizer)
        if not session.models and not keeps_session:
            session.close()
            runtime.sessions.pop(id(self.publisher), None)
            _hooks.uninstall_if_idle()
        if self._owns_publisher:
            self.publisher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def attach(
    model: nn.Module,
    publisher: SyncPublisher | None = None,
    *,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    trap: bool = False,
    on_fault: Policy = "continue",
    vitals: bool = False,
    skip_spikes: bool = False,
    mute: str | Iterable[str] = (),
    prefix: str = "",
    uncompile: bool = False,
    compiled_watches: bool = False,
    keep_bytes: int = KEEP_BYTES,
) -> Attachment:
    """Offers a model's outputs, parameters and their gradients to the publisher's listeners.

    Without a publisher it connects to the default listener, or in Jupyter starts one.
    `optimizer`, one or several, advances the step. With neither, any that updates the model does.
    `trap` explains a NaN, for which it holds at most `keep_bytes` of the step's data.
    `on_fault` is what the job then does; any policy but "continue" sets the trap. `prefix` tells
    several models apart. `uncompile` suspends torch.compile while a watch on a module is open.
    `vitals` keeps a history and reports symptoms, but for the kinds in `mute`. `skip_spikes` sets
    both, and drops updates far outside the recent range, as well as those with a NaN.
    `compiled_watches` puts watch points into whatever is compiled from now on.
    Attaching a model again replaces its first attachment.
    """
    if not isinstance(model, nn.Module):
        raise InvalidArgument(f"attach takes a torch.nn.Module, not a {type(model).__name__}")
    if publisher is not None and not isinstance(publisher, SyncPublisher):
        raise InvalidArgument(
            f"attach takes the result of dbgstream.connect_sync(), not a {type(publisher).__name__}"
        )
    check_text("the prefix", prefix)
    check_choice("on_fault", on_fault, POLICIES)
    keep_bytes = check_index("keep_bytes", keep_bytes, bits=62)
    muted, optimizers = check_kinds(mute), _optimizers_in(optimizer)
    if skip_spikes and on_fault == "continue":
        on_fault = "skip"
    for each in optimizers if on_fault in ("skip", "pause") else ():
        if reason := cannot_skip(each):
            raise Unsupported(f"on_fault={on_fault!r} cannot be made safe: {reason}")

    drop_collected(keep=publisher)
    owned = publisher is None
    if earlier := _attached.get(id(model)):
        if earlier.publisher is publisher:
            owned, earlier._owns_publisher = earlier._owns_publisher, False
        earlier.detach()
    if compiled_watches:  # after the detaching, which may turn them off
        points.turn_on()
    attachment = Attachment(model, publisher or connect(), prefix.rstrip("."), take_over=True)
    attachment._owns_publisher = owned
    session = attachment._session
    session.clock.adopts |= publisher is None and not optimizers
    for each in optimizers:
        attachment._optimizers.add(each)
        session.clock.add(each)
    if session.trap is None:
        session.keep_bytes = keep_bytes
    wanted = on_fault != "continue" or (trap and session.trap is None)
    configure(session, on_fault if wanted else None, uncompile)
    if vitals or skip_spikes:
        session.set_vitals(muted, skip_spikes)
    return attachment


def _optimizers_in(given: Optimizer | Iterable[Optimizer] | None) -> list[Optimizer]:
    found = []
    for each in given if isinstance(given, Iterable) else [] if given is None else [given]:
        if not isinstance(each, Optimizer):
            raise InvalidArgument(f"a {type(each).__name__} is not a torch.optim.Optimizer")
        found.append(innermost_optimizer(each))
    return found


def session_of(publisher: SyncPublisher) -> Session:
    if id(publisher) not in runtime.sessions:
        runtime.sessions[id(publisher)] = Session(publisher, runtime.sites, runtime.thread)
    return runtime.sessions[id(publisher)]


def configure(session: Session, policy: Policy | None, uncompile: bool) -> None:
    """With a policy, sets the trap."""
    session.idle.uncompile |= uncompile
    session.idle.compiled_watches = points.is_on
    if _compat.compiler_has_run():
        session.idle.warn_of_compilation()
    if policy is not None:
        session.set_trap(policy)
    session.follow_gates()


def drop_collected(keep: SyncPublisher | None) -> None:
    """Not a finalizer: one could run in the middle of anything, on any thread.

    The publisher `keep` is about to get another model, and its trap stays.
    """
    for attachment in list(_attached.values()):
        if attachment._model.root() is None:
            attachment._detach(keeps_session=attachment.publisher is keep)


def forget_all() -> None:
    """In a forked child, whose models are to be found anew."""
    _attached.clear()
    runtime.sessions.clear()
    runtime.sites.clear()
    runtime.place.call = runtime.place.quiet = runtime.place.thread = None
