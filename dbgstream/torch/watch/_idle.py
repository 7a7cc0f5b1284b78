"""Tells the user of watches that are open and have nothing to show."""

from collections.abc import Iterable

from ..._adapt.guard import log
from ..._core.notes import NoteKind
from ..._core.refs import is_gradient
from ..._diagnose.wording import listed
from ..._publish import SyncPublisher
from .._compat import compiler_has_run
from .._sites import Site

_NOTICES = 100
_REMEDY = (
    "To see inside, attach with compiled_watches=True (dbgstream run --compiled-watches), which "
    "compiles watch points in, or with uncompile=True (--uncompile), which runs the job eagerly "
    "while such a watch is open."
)
_NO_POINTS = (
    "Code that was compiled before attaching has no watch points, nor has a checkpoint, "
    "torch.cond or an autograd function inside compiled code; uncompile=True (--uncompile) "
    "sees those."
)


class IdleWatchReporter:
    """A name is reported once, when a whole call or step has passed without it."""

    def __init__(self, publisher: SyncPublisher) -> None:
        self._publisher = publisher
        self.uncompile = self.compiled_watches = False
        self.waiting: set[str] = set()  # open, and neither heard from nor reported since
        self._due_in_call: set[str] = set()
        self._due_in_step: set[str] = set()
        self._settled: set[str] = set()
        self._told: set[str] = set()

    def expect(self, names: Iterable[str]) -> None:
        self.waiting = set(names) - self._settled

    def heard(self, name: str) -> None:
        if name in self.waiting:
            self.waiting.discard(name)
            self._settled.add(name)

    def begin_call(self) -> None:
        self._due_in_call = set(self.waiting)

    def end_call(self, site: Site) -> None:
        due = (name for name in self._due_in_call if not is_gradient(name))
        under = {name for name in due if name == site.name or name.startswith(site.scope)}
        self._report(under, self._publisher.current_step)

    def end_step(self, step: int) -> None:
        self._report(self._due_in_step, step)
        self._due_in_step = set(self.waiting)

    def warn_of_compilation(self) -> None:
        if not (self.uncompile or self.compiled_watches):
            self.tell(
                "This job uses torch.compile. Watches on modules inside compiled code cannot "
                f"fire; parameters, their gradients and a compiled model's output can. {_REMEDY}",
                logged=False,
            )

    def tell(self, text: str, logged: bool = True) -> None:
        if text not in self._told and len(self._told) < _NOTICES:
            self._told.add(text)
            self._publisher.note(NoteKind.NOTICE, {"text": text})
            if logged:
                log.info("%s", text)

    def _report(self, due: set[str], step: int) -> None:
        silent = sorted(due & self.waiting)
        if not silent:
            return
        for name in silent:
            self.heard(name)
        if all(is_gradient(name) for name in silent):
            reason = "The backward pass computed no such gradient."
        else:
            reason = (
                "A watch cannot fire unless Python calls the module as module(...), which "
                "containers, TorchScript and fused kernels do not, and it returns a tensor."
            )
        if compiler_has_run() and not self.uncompile:
            inside = f"A watch cannot fire inside torch.compile. {_REMEDY}"
            reason = f"{_NO_POINTS if self.compiled_watches else inside} Otherwise: {reason}"
        self.tell(f"Nothing came from {listed(silent)} in step {step}. {reason}")
