"""Chooses the runs and ranks to compare, and reports the pair of ranks that parts first."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from ..._core.errors import InvalidArgument, NotFound
from ..._core.events import RunInfo, check_index
from ..._core.notes import NoteKind
from ..._core.patterns import check_pattern, close_names
from ..._core.runs import find_run
from ..._core.selection import Selection
from ..._core.source import Source
from .pairing import check_renames
from .reading import Reader
from .requests import two_requests
from .result import Diff, Side
from .walk import compare

_SEVERITY = ("diverged", "drift", "unverified", "rounding", "identical", "incomparable")


def diff(
    a: Source,
    b: Source | None = None,
    *,
    run_a: str | None = None,
    run_b: str | None = None,
    rank_a: int | None = None,
    rank_b: int | None = None,
    request_a: str | None = None,
    request_b: str | None = None,
    pattern: str = "*",
    step: int | range | None = None,
    step_offset: int = 0,
    tolerance: float | None = None,
    pairs: Mapping[str, str] | None = None,
) -> Diff:
    """Compares two sides, both in `a` unless `b` is given, up to the step where they part.

    By default the sides are the last run of each source, or the last two runs of one, rank
    against rank. `pattern` and `step` select among A's tensors; B's step is A's plus
    `step_offset`. `tolerance` is a fixed limit on the relative error, in place of what rounding
    explains. `pairs` maps A's names to B's, with at most one `*` in each. With `request_a` or
    `request_b`, the sides are two requests; one that is left out has the other's id.
    """
    check_pattern(pattern)
    check_renames(pairs or {})
    if step is not None and not isinstance(step, range):
        step = check_index("step", step, bits=63)
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InvalidArgument(f"the tolerance must be 0 or more, such as 1e-3, not {tolerance!r}")
    for source in (a, a if b is None else b):
        if not isinstance(source, Source):
            raise InvalidArgument(f"diff compares Recordings, not a {type(source).__name__}")
    if request_a is not None or request_b is not None:
        if step is not None or step_offset:
            raise InvalidArgument("a request has one step: leave out the step and its offset")
        latest = partial(Selection, values=False, reverse=True)
        in_a = latest(run=run_a, rank=rank_a, request=request_b if request_a is None else request_a)
        in_b = latest(run=run_b, rank=rank_b, request=request_a if request_b is None else request_b)
        return _diff_requests(a, in_a, a if b is None else b, in_b, pattern, tolerance, pairs or {})
    if b is None:
        b = a
        left, right = _runs_of_one(a.runs(), run_a, run_b, rank_a != rank_b)
    else:
        left, right = _run(a.runs(), run_a), _run(b.runs(), run_b)
    same = a is b and left.run == right.run
    ranks = _ranks(left, right, rank_a, rank_b, same)
    results = [
        compare(
            Reader(a, left, ours, pattern, step),
            Reader(b, right, theirs, "*", _shifted(step, step_offset)),
            step_offset,
            tolerance,
            pairs or {},
        )
        for ours, theirs in ranks
    ]
    result = min(results, key=_urgency)
    caveats = list(result.caveats)
    if len(ranks) > 1:
        caveats.append(f"This is the worst of {len(ranks)} pairs of ranks compared.")
    compared = [each for each in results if each.verdict != "incomparable"]
    for side, source, info, used in (
        ("A", a, left, {each.a.rank for each in compared}),
        ("B", b, right, {each.b.rank for each in compared}),
    ):
        for loss in _losses(source, info, used):
            caveats.append(f"{side} {loss}.")
            result = result.omitting("lost")
    left_out = _ranks_left_out(left, right, results, everyone=not same and rank_a is rank_b is None)
    if left_out and compared:
        caveats.append(f"Left out, with nothing to compare: {', '.join(map(str, left_out))}.")
        result = result.omitting("ranks")
    return replace(result, caveats=tuple(caveats))


def _diff_requests(
    a: Source,
    in_a: Selection,
    b: Source,
    in_b: Selection,
    pattern: str,
    tolerance: float | None,
    pairs: Mapping[str, str],
) -> Diff:
    ours, theirs = two_requests(a, in_a, b, in_b)
    left, right = _run(a.runs(), ours.run), _run(b.runs(), theirs.run)
    result = compare(
        Reader(a, left, ours.rank, pattern, ours.step, ours.request),
        Reader(b, right, theirs.rank, "*", theirs.step, theirs.request),
        theirs.step - ours.step,
        tolerance,
        pairs,
    )
    losses = [f"A {loss}." for loss in _losses(a, left, {ours.rank})]
    losses += [f"B {loss}." for loss in _losses(b, right, {theirs.rank})]
    result = replace(result, caveats=(*result.caveats, *losses))
    return result.omitting("lost") if losses else result


def _urgency(result: Diff) -> tuple[float, ...]:
    """Earliest first: a fault spreads from its rank to the others through the all-reduce."""
    if result.first:
        return 0, result.first.step, result.layers.index(result.first)
    worst = max((layer.error for layer in result.layers if layer.verdict == "rounding"), default=0)
    return _SEVERITY.index(result.verdict), -worst


def _shifted(step: int | range | None, offset: int) -> int | range | None:
    if isinstance(step, range):
        return range(step.start + offset, step.stop + offset, step.step)
    return None if step is None else step + offset


def _run(runs: list[RunInfo], name: str | None) -> RunInfo:
    if name is None:
        latest = next((info for info in reversed(runs) if info.events), None)
        if latest is None:
            raise NotFound("no tensors are recorded: watch some while the job runs")
        return latest
    found = find_run(runs, name)
    if found is None:
        known = [info.run for info in runs]
        choices = close_names(name, known) or known[-5:]
        hint = f"try {', '.join(map(repr, choices))}" if choices else "nothing is recorded"
        raise NotFound(f"there is no run {name!r}; {hint}")
    return found


def _runs_of_one(
    runs: list[RunInfo], run_a: str | None, run_b: str | None, across_ranks: bool
) -> tuple[RunInfo, RunInfo]:
    if run_a is not None and run_b is not None:
        return _run(runs, run_a), _run(runs, run_b)
    given = _run(runs, run_b if run_a is None else run_a)
    others = [info for info in runs if info.events and info.run != given.run]
    within = across_ranks and len(given.ranks) > 1
    other = others[-1] if others and not within else given
    return (other, given) if run_a is None else (given, other)


def _ranks(
    a: RunInfo, b: RunInfo, rank_a: int | None, rank_b: int | None, same: bool
) -> list[tuple[int, int]]:
    for info, rank in ((a, rank_a), (b, rank_b)):
        if rank is not None and rank not in info.ranks:
            raise NotFound(f"run {info.run!r} has no rank {rank!r}; it has {list(info.ranks)}")
    ours = list(a.ranks) if rank_a is None else [rank_a]
    theirs = list(b.ranks) if rank_b is None else [rank_b]
    if same:
        # One rank against each of the others.
        candidates = [(x, y) for x in ours for y in theirs if x != y]
        if not candidates:
            raise InvalidArgument(
                f"both sides are run {a.run!r}, rank {ours[0]}: name another run or rank"
            )
        return [(x, y) for x, y in candidates if rank_b is not None or x == ours[0]]
    return [(rank, rank) for rank in ours if rank in theirs] or [(ours[0], theirs[0])]


def _ranks_left_out(a: RunInfo, b: RunInfo, results: list[Diff], everyone: bool) -> list[Side]:
    """The ranks that share nothing with their partner, and of `everyone`, those with none."""
    left_out = [each.b for each in results if each.verdict == "incomparable"]
    if everyone:
        left_out += [Side(a.run, r) for r in sorted({*a.ranks} - {each.a.rank for each in results})]
        left_out += [Side(b.run, r) for r in sorted({*b.ranks} - {each.b.rank for each in results})]
    return left_out


def _losses(source: Source, info: RunInfo, ranks: set[int]) -> Iterator[str]:
    """What both sides lost alike leaves no other trace, so a loss in any step counts."""
    for problem in source.problems():
        yield f"may be incomplete: {problem.rstrip('.')}"
    lost = info.dropped + info.evicted_events
    if lost:
        yield f"lost {lost:,} tensors, dropped or evicted: they may have parted there"
    if any(note.rank in ranks for note in source.notes(NoteKind.LOST, run=info.full_name)):
        yield "ended without a goodbye, so its last tensors may be missing"
