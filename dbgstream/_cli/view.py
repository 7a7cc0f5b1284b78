"""`dbgstream view`: the page on recordings."""

import asyncio
import shlex
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument

from .._core.errors import Unavailable
from .._core.paths import RUNS
from .._store import Recording
from .._wire.addresses import chosen_url
from .options import parse_path, whole
from .serve import stop_signals
from .sources import recorded_directories
from .terminal import say, warn


async def view(
    directories: Annotated[
        list[Path] | None,
        Argument(
            metavar="[DIR]...",
            parser=parse_path,
            help="Recordings, read as one. Default: those of your live jobs, and ./dbgstream-runs.",
        ),
    ] = None,
    http_port: Annotated[
        int | None,
        whole("--http-port", "The port for the page. Default: 6065 or a free one.", highest=65535),
    ] = None,
) -> None:
    """Serve the page on recordings, read-only, until Ctrl-C."""
    from .._web import serve_recording

    try:
        directories = directories or await asyncio.to_thread(recorded_directories)
    except Unavailable:
        if chosen_url():
            raise
        raise Unavailable(
            f"no job is running, and there is no ./{RUNS}: name a recording, as in "
            "`dbgstream view DIR`, or make one with `dbgstream run`"
        ) from None
    with Recording(*directories) as recording, stop_signals() as stop:
        async with AsyncExitStack() as stack:
            try:
                page = serve_recording(recording, port=6065 if http_port is None else http_port)
                link = await stack.enter_async_context(page)
            except Unavailable:
                if http_port is not None:
                    raise
                link = await stack.enter_async_context(serve_recording(recording, port=0))
            warn(f"Showing {shlex.join(map(str, directories))}, read-only. Ctrl-C ends it.")
            say("Page at ", (link, "bold"))
            await stop.wait()
