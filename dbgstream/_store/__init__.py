"""Recordings: an SQLite index and append-only payload segments. docs/format.md has the format."""

from .recorder import Recorder
from .recording import Recording

__all__ = ["Recorder", "Recording"]
