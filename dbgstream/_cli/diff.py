"""`dbgstream diff`."""

import os
import re
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from typer import Argument, Option

from .._core.errors import InvalidArgument, NotFound, Unavailable
from .._core.paths import user_path
from .._core.runs import find_run
from .exits import Code
from .options import Json, Records, Steps, Token, Url
from .sources import open_source
from .terminal import print_json, say

if TYPE_CHECKING:
    from .._core.source import Source

_SIDE = "A run, or a recording's directory. Add @N for one rank; N alone is a rank."
_CODES = {
    **dict.fromkeys(("identical", "rounding"), Code.OK),
    **dict.fromkeys(("diverged", "drift"), Code.NO),
    **dict.fromkeys(("unverified", "incomparable"), Code.USAGE),
}


class _Side(NamedTuple):
    source: "Source"
    run: str | None
    rank: int | None


class _Sides:
    """Reads A and B, opening each source once, and a listener only if a side is in it."""

    def __init__(
        self,
        stack: ExitStack,
        records: list[Path] | None,
        url: str | None,
        token: str | None,
        everywhere: bool,
    ) -> None:
        self._stack, self._where = stack, (records, url, token)
        self._everywhere = everywhere
        self._has_named_source = bool(records or url)
        self._opened: dict[tuple[Path, ...], Source] = {}

    @cached_property
    def shared(self) -> "Source":
        return self._stack.enter_context(open_source(*self._where, everywhere=self._everywhere))

    def find(self, text: str, run: str | None) -> _Side:
        readings: list[tuple[str, int | None]] = [(text, None), (text.strip(), None)]
        found = re.fullmatch(r"(?:(.*?)\s*[@:]\s*)?([0-9]{1,10})", text.strip(), re.DOTALL)
        if found:
            readings.append((found[1] or "", int(found[2])))
        # A run often has the name of the directory that holds its checkpoints.
        runs_first = self._has_named_source and any(self._is_run(name) for name, _ in readings)
        for name, rank in () if runs_first else readings:
            paths = _directories(name)
            if paths:
                if paths not in self._opened:
                    self._opened[paths] = self._stack.enter_context(open_source(paths, None, None))
                return _Side(self._opened[paths], run, rank)
        try:
            name, rank = next((r for r in readings if self._is_run(r[0])), readings[-1])
        except Unavailable as error:
            error.add_note(f"There is no directory {text!r}, so it was taken for a run or a rank.")
            raise
        return _Side(self.shared, name or run, rank)

    def _is_run(self, name: str) -> bool:
        return find_run(self.shared.runs(), name) is not None


def diff(
    a: Annotated[str | None, Argument(metavar="A", help=_SIDE)] = None,
    b: Annotated[str | None, Argument(metavar="B", help="The same, for the other side.")] = None,
    pattern: Annotated[
        str, Option("--pattern", metavar="PATTERN", help="Only these names of A: '*.weight'.")
    ] = "*",
    run: Annotated[
        str | None,
        Option("--run", metavar="RUN", help="The run of a directory or rank. Default: the last."),
    ] = None,
    request: Annotated[
        list[str] | None,
        Option("--request", metavar="ID", help="Compare requests: give it for A, then for B."),
    ] = None,
    step: Steps = None,
    step_offset: Annotated[
        int, Option("--step-offset", metavar="N", help="Compare step S of A with S + N of B.")
    ] = 0,
    tolerance: Annotated[
        float | None,
        Option(
            "--tolerance",
            metavar="ERROR",
            help="Allow this relative error, in place of what rounding explains. 0 is exact.",
        ),
    ] = None,
    pair: Annotated[
        list[str] | None,
        Option("--pair", metavar="A=B", help="Names to compare: 'fc=dense', 'bert.*=*'. Repeat."),
    ] = None,
    full: Annotated[bool, Option("--all", help="List every layer and unpaired name.")] = False,
    record: Records = None,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Find the first tensor where two runs, ranks or requests part.

    Without A and B, compares the last two runs. Exits with 0 if they agree up to rounding,
    with 1 if they part, and with 2 if their agreement cannot be verified.
    """
    from .._diagnose.diff import diff as compare

    pairs = dict(map(_parse_pair, pair or ()))
    requests = [text.strip() for text in request or ()]
    if len(requests) > 2:
        raise InvalidArgument("diff has two sides: give --request once or twice")
    with ExitStack() as stack:
        names_a_run = any(text and not text.strip().isdecimal() for text in (a, b, run))
        sides = _Sides(stack, record, url, token, everywhere=names_a_run)
        left = sides.find(a, run) if a is not None else _Side(sides.shared, run, None)
        right = sides.find(b, run) if b is not None else _Side(left.source, None, None)
        if requests and b is None:
            right = left
        if b is not None and left == right and not requests:
            raise InvalidArgument(f"{a!r} and {b!r} are the same side: name another run or rank")
        try:
            result = compare(
                left.source,
                None if right.source is left.source else right.source,
                run_a=left.run,
                run_b=right.run,
                rank_a=left.rank,
                rank_b=right.rank,
                request_a=requests[0] if requests else None,
                request_b=requests[-1] if requests else None,
                pattern=pattern,
                step=step,
                step_offset=step_offset,
                tolerance=tolerance,
                pairs=pairs,
            )
        except NotFound as error:
            # A script must not take a mistyped run for runs that part.
            raise InvalidArgument(str(error)) from None
    if json:
        print_json(result.to_json())
    else:
        for line in result.report(full).split("\n"):
            say((line, "bold") if line == result.summary or line.startswith(">") else line)
    raise typer.Exit(_CODES[result.verdict])


def _parse_pair(text: str) -> tuple[str, str]:
    ours, *theirs = (part.strip() for part in text.split("="))
    if len(theirs) != 1:
        raise InvalidArgument(f"cannot read --pair {text!r}: write one = between the two names")
    return ours, theirs[0]


def _directories(text: str) -> tuple[Path, ...]:
    """One directory, or several with commas between; none if `text` is something else."""
    for parts in ([text], [part.strip() for part in text.split(",")]):
        if all(part and os.path.isdir(user_path(part)) for part in parts):
            return tuple(user_path(part).resolve() for part in parts)
    return ()
