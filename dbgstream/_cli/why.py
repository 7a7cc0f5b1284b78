"""`dbgstream why`, and the verdict at the end of `dbgstream run`."""

import shlex
from typing import TYPE_CHECKING

import typer

from .describe import BAD
from .exits import Code
from .options import Json, Records, Request, Run, Token, Url
from .sources import open_source
from .terminal import print_json, say, warn

if TYPE_CHECKING:
    from .._core.source import Source

_NO_TRAP = "The trap is set when the program first runs a model."


def why(
    record: Records = None,
    url: Url = None,
    token: Token = None,
    run: Run = None,
    request: Request = None,
    as_json: Json = False,
) -> None:
    """Say where a NaN came from. If none was seen, say what was checked, and exit with 1.

    With no listener to ask, it reads what `dbgstream run` recorded in this directory.
    """
    from .._diagnose.symptoms.check import check
    from .._diagnose.why import verdict as judge

    with open_source(record, url, token, everywhere=(run or request) is not None) as source:
        verdict = judge(source, run=run, request=request)
        is_about_run = verdict.run and request is None
        symptoms = check(source, run) if is_about_run and verdict.finding is None else []
    finding = verdict.finding
    if run is None and verdict.run is not None and not verdict.other_faults:
        # The launch that the user has in mind may have recorded elsewhere.
        warn(f"This is about the run {verdict.run!r}.")
    if as_json and finding:
        report = finding.to_json()
        del report["recipe"]
        print_json(report)
    elif as_json:
        print_json(None)
        for line in verdict.lines():
            warn(line)
    else:
        headline, *rest = verdict.lines()
        say((headline, BAD) if finding else headline)
        for line in rest:
            say(line)
    if verdict.other_faults:
        warn(f"To see another run, add --run {shlex.quote(verdict.other_faults[0])}")
    if symptoms:
        kinds = ", ".join(dict.fromkeys(each.kind for each in symptoms))
        (warn if as_json else say)(
            f"It has symptoms that make no NaN: {kinds}. See `dbgstream check`."
        )
    if finding is None:
        if not verdict.trapped and request is None:
            warn("`dbgstream run` checks each training step; `watch` records more tensors.")
        raise typer.Exit(Code.NO)


def conclude(source: "Source", run: str, hint: str) -> None:
    """The verdict on a job that has ended. `hint` is the command that tells the rest."""
    from .._core.runs import find_run
    from .._diagnose.why import judge

    if find_run(source.runs(), run) is None:
        warn(f"dbgstream: nothing was checked. {_NO_TRAP}")
        return
    verdict = judge(source, run, job_ended=True)
    headline, *rest = verdict.lines()
    if verdict.finding is None:
        warn("dbgstream: ", headline)
        for line in rest:
            warn(line)
        if not verdict.trapped:
            warn(f"  {_NO_TRAP}")
        return
    warn("dbgstream: ", (headline, BAD))
    for sentence in verdict.unseen:
        warn(f"  {sentence}")
    warn(f"`{hint}` has the rest.")
