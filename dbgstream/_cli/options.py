"""Options that several commands share, and parsers for what people type."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option


def user_path(text: str) -> Path:
    """The shell leaves `~` alone in quotes and after `--flag=`."""
    return Path(os.path.expanduser(text))


Url = Annotated[
    str | None,
    Option(
        "--url",
        metavar="URL",
        help="The listener. Default: DBGSTREAM_URL, else the socket of `dbgstream serve`.",
    ),
]
Token = Annotated[
    str | None,
    Option(
        "--token",
        metavar="TOKEN",
        help="The listener's token. Default: DBGSTREAM_TOKEN, else that of `dbgstream serve`.",
    ),
]
Records = Annotated[
    list[Path] | None,
    Option(
        "--record",
        metavar="DIR",
        parser=user_path,
        help="Read this recording, not a live listener. Repeat to read several as one.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Run = Annotated[str | None, Option("--run", metavar="RUN", help="Only this run.")]
Rank = Annotated[int | None, Option("--rank", metavar="N", min=0, help="Only this rank.")]
