"""`attach`, and the handle that undoes it."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from .._core import limits
from .._core.errors import InvalidArgument
from .._core.events import check_index, check_text
from .._publish import SyncPublisher, connect_sync
from . import _intercept
from ._session import SESSIONS, Session
from ._silence import compiler_has_run
from ._trap import Trap

KEEP_BYTES = limits.GIB
_attached: dict[int, "Attachment"] = {}  # by the id of the model


class Attachment:
    """What `attach` returns. The model stays attached when this is dropped.

    As a context manager, it detaches on exit. `publisher` is where the tensors go.
    """

    def __init__(self, model: Any, publisher: SyncPublisher, prefix: str, take_over: bool) -> None:
        self.publisher = publisher
        self._owns_publisher = False
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._key = id(model)
        if id(publisher) not in SESSIONS:
            SESSIONS[id(publisher)] = Session(publisher)
        self._session = SESSIONS[id(publisher)]
        self._model = self._session.add(model, prefix, take_over)
        _attached[self._key] = self
        _intercept.install()
        publisher.add_barrier(_intercept.settle)

    def detach(self) -> None:
        """Reports what the trap has not yet, and lets go. Closes a publisher that it opened."""
        if _attached.get(self._key) is not self:
            return
        del _attached[self._key]
        session = self._session
        session.remove(self._model)
        for optimizer in self._optimizers:
            session.clock.remove(optimizer)
        if not session.models:
            del SESSIONS[id(self.publisher)]
            _intercept.uninstall_if_idle()
        if self._owns_publisher:
            self.publisher.close()

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def attach(
    model: Any,
    publisher: SyncPublisher | None = None,
    *,
    optimizer: Any = None,
    trap: bool = False,
    prefix: str = "",
    uncompile: bool = False,
    keep_bytes: int = KEEP_BYTES,
) -> Attachment:
    """Offers a model's outputs, parameters and their gradients to the publisher's listeners.

    Without a publisher it connects to the default listener. `optimizer`, one or several, advances
    the step. `trap` reports the first NaN, holding on to at most `keep_bytes` of the step's
    tensors as evidence. `prefix` tells several models apart. `uncompile` suspends torch.compile
    while a watch on a module is open. Attaching a model again replaces its first attachment.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgument(f"attach takes a torch.nn.Module, not a {type(model).__name__}")
    if publisher is not None and not isinstance(publisher, SyncPublisher):
        raise InvalidArgument(
            f"attach takes the result of dbgstream.connect_sync(), not a {type(publisher).__name__}"
        )
    several = isinstance(optimizer, Iterable)
    optimizers = list(optimizer) if several else [] if optimizer is None else [optimizer]
    for each in optimizers:
        if not isinstance(each, torch.optim.Optimizer):
            raise InvalidArgument(f"a {type(each).__name__} is not a torch.optim.Optimizer")
    check_text("the prefix", prefix)
    keep_bytes = check_index("keep_bytes", keep_bytes, bits=62)

    drop_collected()
    owned = publisher is None
    if earlier := _attached.get(id(model)):
        if earlier.publisher is publisher:
            owned, earlier._owns_publisher = earlier._owns_publisher, False
        earlier.detach()
    attachment = Attachment(model, publisher or connect_sync(), prefix.rstrip("."), take_over=True)
    attachment._owns_publisher = owned
    for each in optimizers:
        # Accelerate and Lightning wrap the optimizer whose step runs the hooks.
        while isinstance(inner := getattr(each, "optimizer", None), torch.optim.Optimizer):
            each = inner
        attachment._optimizers.add(each)
        attachment._session.clock.add(each)
    configure(attachment._session, trap, uncompile, keep_bytes)
    return attachment


def configure(session: Session, trap: bool, uncompile: bool, keep_bytes: int = KEEP_BYTES) -> None:
    session.silence.uncompile |= uncompile
    if compiler_has_run():
        session.warn_of_compilation()
    if trap and session.trap is None:
        session.trap = Trap(session.publisher, session.clock, keep_bytes)
        _intercept.overhear_loss_tests()
    session.follow_gates()


def drop_collected() -> None:
    """Not a finalizer: one could run in the middle of anything, on any thread."""
    for attachment in list(_attached.values()):
        if attachment._model.root() is None:
            attachment.detach()
