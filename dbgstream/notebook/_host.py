"""The thread in which a kernel listens and serves pages, so that a busy cell starves neither."""

import logging
import os
import secrets
import tempfile
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from anyio.from_thread import start_blocking_portal

from .._core.errors import RecordingError, Unavailable
from .._core.paths import RUNS
from .._listen import Client, Listener, registry
from .._store import Recording, begin_launch
from .._store.recording import reopened
from .._wire.addresses import new_token

T = TypeVar("T")
log = logging.getLogger("dbgstream")
_PAGE_PORT = 6065


class Host:
    def __init__(self) -> None:
        self._stack = ExitStack()
        self._portal = self._stack.enter_context(start_blocking_portal())
        self._listening: tuple[Listener, registry.Entry, Path] | None = None
        self._links: dict[tuple[str, int | None], str] = {}

    @property
    def url(self) -> str | None:
        return self._listening[0].url if self._listening else None

    def close(self) -> None:
        self._stack.close()

    def _enter(self, stack: ExitStack, manager: AbstractAsyncContextManager[T]) -> T:
        return stack.enter_context(self._portal.wrap_async_context_manager(manager))

    def directory_of(self, url: str) -> str | None:
        """Where the listener at `url` keeps its recording. Raises `Unavailable` if it is away."""
        with ExitStack() as stack:
            status = self._portal.call(self._enter(stack, Client(url)).status)
        return status.directory or status.record

    def listen(self, run: str, launch: str) -> str:
        """Starts a listener with a folder of its own, as `run` does, and returns its URL."""
        folder = _begin_folder(run, launch)
        with ExitStack() as attempt:
            path = registry.new_socket()
            attempt.callback(registry.remove_socket, path)
            # Not DBGSTREAM_TOKEN: the page's link is saved with the notebook.
            make = partial(Listener, None, socket=path, record=folder, token=new_token())
            listener = self._portal.call(make)
            entry = registry.Entry(os.getpid(), str(path), None, run, os.getcwd())
            attempt.enter_context(registry.announced(entry))
            self._enter(attempt, listener)
            self._stack.enter_context(attempt.pop_all())
        self._listening = listener, entry, folder
        return listener.url

    def serve(self, recording: Recording | None, port: int | None) -> str:
        """The link to a page of `recording`, or of the listener. A second call gets the same."""
        key = repr(recording), port
        if key not in self._links:
            try:
                self._links[key] = self._serve(recording, _PAGE_PORT if port is None else port)
            except Unavailable:
                if port is not None:
                    raise
                self._links[key] = self._serve(recording, 0)
        return self._links[key]

    def _serve(self, recording: Recording | None, port: int) -> str:
        from .._web import serve_page, serve_recording

        if recording is not None:
            # A copy, since the page outlives the caller's `with`.
            return self._enter(self._stack, serve_recording(reopened(recording), port))
        assert self._listening
        listener, entry, folder = self._listening
        link = self._enter(self._stack, serve_page(listener, port=port, record=folder.parent))
        self._stack.enter_context(registry.announced(replace(entry, page=link)))
        return link


def _begin_folder(run: str, launch: str) -> Path:
    name = f"notebook-{launch.partition('.')[0]}-{secrets.token_hex(3)}"
    root = RUNS.absolute()
    try:
        begin_launch(root, root / name, run, launch)
    except (OSError, RecordingError) as error:
        root = Path(tempfile.mkdtemp(prefix="dbgstream-runs-"))
        log.warning("dbgstream: recording to %s, and not to %s: %s", root, RUNS, error)
        begin_launch(root, root / name, run, launch)
    return root / name
