"""Warnings from code that may run millions of times."""

import logging

log = logging.getLogger("dbgstream")
_MOST_WARNINGS = 100


class Warner:
    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, text: str) -> bool:
        """Logs each text once. True if this was that time."""
        if text in self._seen or len(self._seen) >= _MOST_WARNINGS:
            return False
        self._seen.add(text)
        log.warning("dbgstream: %s", text)
        return True
