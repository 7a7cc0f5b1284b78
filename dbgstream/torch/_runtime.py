"""The state of this process: what is attached, and where each thread is."""

import threading
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._adapt.guard import is_taken_over
from .._publish.adapter import Epoch
from ._guard import never_raises
from ._session import Session
from ._sites import Call, Site
from .capture._loaders import Loaders
from .capture._thread import Thread
from .capture._trap import Trap
from .vitals._vitals import Vitals


class Finder:
    """Told of modules and optimizers that nothing has attached. `dbgstream run` sets its own."""

    sets_traps = False

    def module_called(self, module: nn.Module) -> None:
        pass

    def optimizer_stepping(self, optimizer: Optimizer) -> None:
        pass

    def code_compiled(self) -> None:
        pass

    def forked(self) -> None:
        pass

    def exiting(self) -> None:
        pass


@dataclass(slots=True)
class Quiet:
    """Inner calls need no attention while the gates stay at this epoch and nothing is replayed."""

    gates: Epoch
    epoch: int
    thread: Thread


class Place(threading.local):
    """Where a thread is."""

    call: Call | None = None
    quiet: Quiet | None = None
    thread: Thread | None = None
    updates = 0  # calls of any optimizer


class Runtime:
    def __init__(self) -> None:
        self.sites: dict[int, Site] = {}  # by the id of the module
        self.sessions: dict[int, Session] = {}  # by the id of the publisher
        self.finder = Finder()
        self.loaders = Loaders()
        self.place = Place()
        # The thread whose backward pass is being probed, which an accelerator runs in another.
        self.probing: Thread | None = None

    def thread(self) -> Thread:
        if self.place.thread is None:
            self.place.thread = Thread(self.loaders)
        return self.place.thread

    def traps(self) -> list[tuple[Session, Trap]]:
        return [(each, trap) for each in list(self.sessions.values()) if (trap := each.trap)]

    def vitals(self) -> list[Vitals]:
        return [each.vitals for each in list(self.sessions.values()) if each.vitals]

    @never_raises
    def code_compiled(self, *details: Any) -> None:
        if is_taken_over():
            return
        self.finder.code_compiled()
        for session in list(self.sessions.values()):
            session.idle.warn_of_compilation()

    @never_raises
    def exiting(self) -> None:
        """Before `os._exit`, which runs no handler, and with which a forked worker ends."""
        for session, _ in self.traps():
            session.end()
            session.publisher.adapter.deliver(5)
        self.finder.exiting()

    def forked(self) -> None:
        """In the child, where the publishers are silent and any lock may be held."""
        for session in self.sessions.values():
            session.trap = session.vitals = None
        if (thread := self.place.thread) is not None:
            thread.forget()
        self.finder.forked()


runtime = Runtime()
