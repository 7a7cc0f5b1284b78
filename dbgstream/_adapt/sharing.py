"""Lets the adapters of several frameworks share one publisher, and look like one to a listener."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable

from .._core.finding import Coverage
from .._core.notes import NoteKind
from .._core.policies import Policy
from .._core.symptom import Checkup
from .._launch.settings import Settings
from .._publish import SyncPublisher, connect_sync
from .._publish.base import BasePublisher
from .guard import never_raises

_OWN_LISTENER_SECONDS = 5.0


class _Launch:
    """The publisher that `run` or `attach` gives this process, opened when it is first needed."""

    def __init__(self) -> None:
        self.publisher: SyncPublisher | None = None
        self._lock = threading.RLock()
        self._parents_step: int | None = None

    def connect(self, settings: Settings) -> SyncPublisher:
        with self._lock:
            if self.publisher is None:
                publisher = connect_sync(list(settings.urls))
                # The launch's own listener is there, and has `--watch` rules for the first step.
                deadline = time.monotonic() + (_OWN_LISTENER_SECONDS if settings.directory else 0)
                while not publisher.connected and time.monotonic() < deadline:
                    time.sleep(0.01)
                step = self._parents_step
                publisher.step(settings.first_step if step is None else step)
                self.publisher = publisher
            return self.publisher

    def forked(self) -> None:
        """A worker that trains is a job of its own. Its parent's publisher is silent here."""
        if self.publisher is not None:
            self._parents_step = self.publisher.current_step
        self.publisher, self._lock = None, threading.RLock()


launch = _Launch()
os.register_at_fork(after_in_child=launch.forked)


class _Parts:
    """The latest word of each framework's adapter."""

    def __init__(self) -> None:
        self.coverages: dict[str, Coverage] = {}
        self.checkups: dict[str, Checkup] = {}
        self.policies: dict[str, Policy | None] = {}
        self.skipped: dict[str, int] = {}
        self.trained: tuple[str, int] = "", -1  # the framework and the step that did so last
        # What sends each anew, by framework and kind of note, until that has been final.
        self.senders: dict[tuple[str, str], Callable[[], object]] = {}


_parts: weakref.WeakKeyDictionary[BasePublisher, _Parts] = weakref.WeakKeyDictionary()


@never_raises
def bring_up_to_date(publisher: SyncPublisher) -> None:
    """Has every adapter say how far it has checked. The job must be between steps."""
    if parts := _parts.get(publisher):
        for send in list(parts.senders.values()):
            send()


class Share:
    """One framework's part in what a publisher says only once: its coverage, checkup and status."""

    def __init__(self, publisher: BasePublisher, framework: str) -> None:
        self.publisher = publisher
        self.framework = framework
        self._parts = _parts.setdefault(publisher, _Parts())

    def on_update(self, kind: str, send: Callable[[], object] | None) -> None:
        """Has `bring_up_to_date` call `send` for the note of this kind, or with None no longer."""
        if send is None:
            self._parts.senders.pop((self.framework, kind), None)
        else:
            self._parts.senders[self.framework, kind] = send

    def is_taken(self) -> bool:
        """Whether another framework has trained in the current step."""
        framework, last = self._parts.trained
        return last == self.publisher.current_step and framework != self.framework

    def take_step(self) -> bool:
        """True if the current step is taken. Then the next is."""
        is_taken = self.is_taken()
        self._parts.trained = self.framework, self.publisher.current_step + is_taken
        return is_taken

    def send_coverage(self, coverage: Coverage) -> None:
        self._parts.coverages[self.framework] = coverage
        parts = list(self._parts.coverages.values())
        whole = Coverage(
            first_step=min(_known(each.first_step for each in parts), default=None),
            last_step=max(_known(each.last_step for each in parts), default=None),
            start_step=min(each.start_step for each in parts),
            trained=any(each.trained for each in parts),
            final=all(each.final for each in parts),
            gaps=tuple(dict.fromkeys(gap for each in parts for gap in each.gaps)),
            world_size=max(each.world_size for each in parts),
            skipped=sum(each.skipped for each in parts),
            scaler_skipped=sum(each.scaler_skipped for each in parts),
            repeats=tuple(repeats for each in parts for repeats in each.repeats),
            bad_requests=tuple(bad for each in parts for bad in each.bad_requests),
        )
        self.publisher.note(NoteKind.COVERAGE, whole.to_json())

    def send_checkup(self, checkup: Checkup) -> None:
        self._parts.checkups[self.framework] = checkup
        parts = list(self._parts.checkups.values())
        trained = [each for each in parts if each.steps] or parts
        whole = Checkup(
            first_step=min(each.first_step for each in trained),
            last_step=max(each.last_step for each in trained),
            steps=sum(each.steps for each in parts),
            samples=sum(each.samples for each in parts),
            symptoms=sum(each.symptoms for each in parts),
            unseen=tuple(dict.fromkeys(text for each in parts for text in each.unseen)),
            final=all(each.final for each in parts),
        )
        self.publisher.note(NoteKind.CHECKUP, whole.to_json())

    def show_trap(self, policy: Policy | None, skipped: int) -> None:
        """For `status`. None as a policy means that this framework's trap is off."""
        parts = self._parts
        parts.policies[self.framework], parts.skipped[self.framework] = policy, skipped
        shown = policy or next(filter(None, list(parts.policies.values())), None)
        self.publisher.adapter.set_trap_status(shown, sum(list(parts.skipped.values())))


def _known(steps: Iterable[int | None]) -> list[int]:
    return [step for step in steps if step is not None]
