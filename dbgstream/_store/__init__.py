"""Recordings: an SQLite index and append-only payload segments. docs/format.md has the format."""

from .recorder import Recorder
from .recording import Recording
from .sweeps import begin_launch, launch_folders

__all__ = ["Recorder", "Recording", "begin_launch", "launch_folders"]
