"""The requests that a recording has events of, a page at a time."""

from dataclasses import dataclass, replace
from functools import partial

from .._core.events import RequestInfo, check_index
from .._core.selection import Selection
from .._store import Recording, requests
from .._store.recording import parts_of, read_part

_LONGEST_PAGE = 1000


@dataclass(frozen=True)
class RequestPage:
    """Newest first. If there are older ones, they are at the steps below `next_before`."""

    requests: list[RequestInfo]
    next_before: int | None = None


def list_requests(recording: Recording, selection: Selection, limit: int = 100) -> RequestPage:
    """Those of `limit` steps, and 1,000 at most, of one run: by default the newest that has any.

    Only the selected events are counted.
    """
    limit = min(check_index("limit", limit, 1, 63), _LONGEST_PAGE)
    runs = [selection.run] if selection.run else [run.run for run in reversed(recording.runs())]
    for run in runs:
        of_run, query = replace(selection, run=run), partial(requests.latest, count=limit + 1)
        pieces = (read_part(recording, part, query, of_run) for part in parts_of(recording, of_run))
        found = requests.merged(info for piece in pieces for info in piece)
        if found:
            found.sort(key=lambda info: (info.step, info.wall_time), reverse=True)
            steps = list(dict.fromkeys(info.step for info in found))
            if len(steps) <= limit:
                return RequestPage(found)
            lowest = steps[limit - 1]
            return RequestPage([info for info in found if info.step >= lowest], lowest)
    return RequestPage([])
