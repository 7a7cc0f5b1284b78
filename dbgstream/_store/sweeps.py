"""A directory of launches, as `dbgstream run` fills it: a folder for each launch and host."""

from pathlib import Path

from .._core.paths import StrPath
from .recorder import Recorder
from .recording import Recording, folders_of


def begin_launch(root: StrPath, folder: StrPath, run: str, launch: str) -> None:
    """Makes the recording `folder`, in which `run` means this launch from now on."""
    with Recorder(folder) as recorder:
        recorder.announce(run, launch)


def launch_folders(root: StrPath) -> list[Path]:
    """The directories that `Recording(root)` can read. It logs those that it cannot."""
    with Recording(root) as recording:
        return folders_of(recording)
