"""A setting of the whole process that several threads or sessions may need at once."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class Shared:
    """Set by the first holder and undone by the last.

    If each put back what it had found, two that overlap would leave the job with ours for good.
    """

    def __init__(self, setting: Callable[[], AbstractContextManager[Any]]) -> None:
        self._setting = setting
        self._held: AbstractContextManager[Any] = nullcontext()
        self._holders, self._lock = 0, threading.Lock()

    def hold(self) -> None:
        with self._lock:
            if not self._holders:
                self._held = self._setting()
                self._held.__enter__()
            self._holders += 1

    def release(self) -> None:
        """If the setting refuses to be undone, it is still held, and this can be tried again."""
        with self._lock:
            if self._holders == 1:
                self._held.__exit__(None, None, None)
            self._holders -= 1

    def __enter__(self) -> None:
        self.hold()

    def __exit__(self, *error: object) -> None:
        self.release()
