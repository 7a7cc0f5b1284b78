"""How runs are named when a name has been launched more than once.

`train` means the newest launch of that name, and `train@ID` the launch with that id.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .events import RunInfo, full_name

__all__ = ["Launch", "find_run", "full_name", "label_launches", "narrow_labels"]


class Launch(NamedTuple):
    run: str
    id: str


def label_launches(oldest_first: Iterable[Launch]) -> dict[Launch, str]:
    """What each launch is called in results, in the order in which they first appear."""
    launches = dict.fromkeys(oldest_first)
    newest = {launch.run: launch for launch in launches}
    return {
        launch: launch.run if launch == newest[launch.run] else full_name(*launch)
        for launch in launches
    }


def narrow_labels(labels: Mapping[Launch, str], run: str | None) -> Mapping[Launch, str]:
    """The launch that `run` names, called just that. For None, all of them."""
    if run is None:
        return labels
    wanted = [launch for launch, label in labels.items() if label == run]
    wanted += [launch for launch in labels if full_name(*launch) == run]
    return dict.fromkeys(wanted[:1], run)


def find_run(runs: Sequence[RunInfo], text: str) -> RunInfo | None:
    """The run that `text` names, in either way."""
    for info in runs:
        if info.run == text:
            return info
    return next((info for info in runs if info.full_name == text), None)
