"""`dbgstream check`, and the list of symptoms at the end of `dbgstream run`."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from .exits import Code
from .options import Json, Records, Run, Token, Url
from .sources import open_source
from .terminal import print_json, say, warn

if TYPE_CHECKING:
    from .._core.source import Source

Mute = Annotated[
    list[str] | None,
    Option("--mute", metavar="KIND", help="Leave out this kind of symptom, such as eval_mode."),
]


def check(
    record: Records = None,
    url: Url = None,
    token: Token = None,
    run: Run = None,
    mute: Mute = None,
    as_json: Json = False,
) -> None:
    """List faults that make no NaN. Exits with 1 if there are any, 2 with nothing to judge by."""
    from .._core.errors import NotFound, Unavailable
    from .._diagnose.symptoms.check import Examination, examine

    try:
        with open_source(record, url, token, everywhere=run is not None) as source:
            result = examine(source, run, mute=mute or ())
    except (NotFound, Unavailable) as error:  # a script would take 1 for a symptom
        result = Examination(unseen=(str(error), *getattr(error, "__notes__", ())))
    if as_json:
        print_json([each.to_json() for each in result.symptoms])
    for line in result.lines():
        (warn if as_json else say)(line)
    if result.symptoms:
        raise typer.Exit(Code.NO)
    if not result.judged:
        raise typer.Exit(Code.USAGE)


def conclude(source: "Source", run: str) -> None:
    """For a job that has ended. One that trained nothing gets no line."""
    from .._diagnose.symptoms.check import examine

    result = examine(source, run)
    if result.symptoms or result.judged:
        headline, *rest = result.lines()
        warn("dbgstream: ", headline)
        for line in rest:
            warn(line)
