"""`dbgstream link`, which keeps the page's token out of logs."""

from contextlib import suppress
from typing import TYPE_CHECKING, TextIO
from urllib.parse import urlencode

from .._core.errors import RecordingError, Unavailable, Unsupported
from .._core.runs import find_run, full_name
from .options import Json, Run
from .terminal import Line, print_json, say, warn

if TYPE_CHECKING:
    from .._listen import Client


def shown_link(link: str, stream: TextIO) -> str:
    """The whole link for a terminal. Anything else may be a log that others can read."""
    return link if stream.isatty() else link.partition("?")[0]


def page_line(link: str, stream: TextIO) -> Line:
    shown = shown_link(link, stream)
    if shown == link:
        return [(link, "bold")]
    return [shown, " (`dbgstream link` prints it with its token)"]


async def _holds(client: "Client", run: str) -> bool:
    """Whether the listener has a job or a record of `run`, which is NAME or NAME@ID."""
    jobs = (await client.status()).jobs
    if any(run in (job.run, full_name(job.run, job.launch)) for job in jobs):
        return True
    with suppress(Unsupported, RecordingError):  # it keeps nothing, or cannot
        return find_run(await client.runs(), run) is not None
    return False


async def link(run: Run = None, as_json: Json = False) -> None:
    """Print the links to your pages on this machine, with their tokens."""
    from .._listen import Client, registry
    from .._wire.addresses import Address

    pages = []
    for entry in registry.entries():
        if not entry.page:
            continue
        try:
            async with Client(Address("unix", path=entry.reachable_socket).url) as client:
                if run is None or run == entry.run:
                    pages.append({"run": entry.run, "page": entry.page})
                elif await _holds(client, run):
                    # Left to itself, the page would open its newest run.
                    opened = f"{entry.page}#{urlencode({'run': run})}"
                    pages.append({"run": entry.run, "page": opened})
        except Unavailable:
            registry.forget(entry)
    if not pages:
        of = "" if run is None else f" for the run {run!r}"
        raise Unavailable(f"no `dbgstream run`, `attach` or `serve` has a page{of} on this machine")
    if as_json:
        print_json(pages)
        return
    for page in pages:
        if len(pages) > 1:
            warn(f"{page['run'] or 'dbgstream serve'}:")
        say(str(page["page"]))
