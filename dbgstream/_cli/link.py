"""`dbgstream link`, which keeps the page's token out of logs."""

from typing import TextIO

from .._core.errors import Unavailable
from .options import Json, Run
from .terminal import Line, print_json, say, warn


def page_line(link: str, stream: TextIO) -> Line:
    """The whole link for a terminal. Anything else may be a log that others can read."""
    if stream.isatty():
        return [(link, "bold")]
    return [link.partition("?")[0], " (`dbgstream link` prints it with its token)"]


async def link(run: Run = None, as_json: Json = False) -> None:
    """Print the links to your pages on this machine, with their tokens."""
    from .._listen import Client, registry
    from .._wire.addresses import Address

    pages = []
    for entry in registry.entries():
        if entry.page and run in (None, entry.run):
            try:
                async with Client(Address("unix", path=entry.reachable_socket).url):
                    pages.append({"run": entry.run, "page": entry.page})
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
