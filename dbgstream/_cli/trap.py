"""`trap`: set, change or lift the trap of running jobs."""

from typing import Annotated

import typer

from .._core.errors import InvalidArgument, NotFound
from .._core.policies import Policy
from .._core.status import Status, TrapAnswer
from . import describe
from .exits import Code
from .options import Json, Run, Token, Url, policy_option
from .sources import connect
from .terminal import print_json, say


async def trap(
    on_fault: Annotated[Policy | None, policy_option("Default: as it is.")] = None,
    off: Annotated[bool, typer.Option("--off", help="Lift the trap.")] = False,
    run: Run = None,
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Set, change or lift the NaN trap of running jobs."""
    if off and on_fault:
        raise InvalidArgument("give either --on-fault or --off, not both")
    async with connect(url, token) as client:
        answers = await client.set_trap(not off, on_fault=on_fault, run=run)
        if not answers:
            raise _no_job(await client.status(), run)
    answers.sort(key=lambda answer: (answer.run, answer.rank))
    if as_json:
        print_json(answers)
    else:
        for answer in answers:
            style = "none" if answer.outcome == "applied" else "yellow"
            say(f"{describe.job(answer)}: ", (_outcome_text(answer), style))
    # A process may have a publisher for its own taps beside the one of its model.
    applied = {(answer.run, answer.rank) for answer in answers if answer.outcome == "applied"}
    for answer in answers:
        is_beside = answer.outcome == "no model" and (answer.run, answer.rank) in applied
        if answer.outcome != "applied" and not is_beside:
            raise typer.Exit(Code.NO)


def _no_job(status: Status, run: str | None) -> NotFound:
    running = sorted({job.run for job in status.jobs if job.connected})
    if run is None or not running:
        return NotFound("no job is running")
    return NotFound(
        f"no job of the run {run!r} is running; there is {', '.join(map(repr, running))}"
    )


def _outcome_text(answer: TrapAnswer) -> str:
    state = f"the trap is on, with --on-fault {answer.trap}" if answer.trap else "the trap is off"
    return {
        "applied": f"applied; {state}",
        "refused": f"refused: {answer.reason}",
        "no model": "it has no attached model. Start it with `dbgstream run`, or attach its model",
        "too old": "its dbgstream is too old to know this message",
        "unanswered": "it has not answered, and may apply this later. `dbgstream status` will show",
    }[answer.outcome]
