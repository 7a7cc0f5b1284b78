"""`dbgstream why`."""

from typing import TYPE_CHECKING

import typer

from .describe import BAD
from .exits import Code
from .options import Json, Records, Run, Token, Url
from .sources import open_source
from .terminal import Part, print_json, say, warn

if TYPE_CHECKING:
    from .._core.source import Source
    from .._diagnose.why import Finding


def why(
    record: Records = None,
    url: Url = None,
    token: Token = None,
    run: Run = None,
    as_json: Json = False,
) -> None:
    """Say where the first NaN came from. Exits with 1 if there was none.

    With no listener to ask, it reads what `dbgstream run` recorded in this directory.
    """
    from .._diagnose.why import why as find

    with open_source(record, url, token) as source:
        finding = find(source, run=run)
    if as_json:
        print_json(finding and finding.to_json())
    elif finding:
        for line in story(finding):
            say(line)
    if finding is None:
        warn("No trap has fired, and no recorded tensor holds a NaN.")
        warn("Run the job with `dbgstream run --trap`, or record more of it with `watch`.")
        raise typer.Exit(Code.NO)


def conclude(source: "Source", run: str, hint: str) -> None:
    """The verdict at the end of `dbgstream run`. `hint` is the command that tells the rest."""
    from .._diagnose.why import why as find

    if run not in [info.run for info in source.runs()]:
        warn("dbgstream: the trap was never set, for the program called no PyTorch model.")
        return
    finding = find(source, run=run)
    if finding is None:
        warn("dbgstream: the trap saw no NaN in the model or its training loss.")
    else:
        warn("dbgstream: ", story(finding)[0])
        warn(f"`{hint}` has the rest.")


def story(finding: "Finding") -> list[Part]:
    headline, *rest = finding.lines()
    return [(headline, BAD), *rest]
