"""Routes about a whole run: its curves, and what befell it."""

from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from .._core.events import EVIDENCE, Name, full_name
from .._core.finding import SECOND_HAND, Finding
from .._core.source import Source
from .._diagnose.symptoms.check import examine
from .._diagnose.why import verdict, why
from .._listen.listener import Listener, fault_of
from .._query import story
from .._query.curves import curves
from .exchange import Parameters, Workers
from .history import recording_of


class OverviewRoutes:
    def __init__(self, listener: Listener) -> None:
        self._listener, self._workers = listener, Workers(2)

    async def vitals(self, request: Request) -> Response:
        query, recording = Parameters(request), recording_of(self._listener)
        selection = replace(query.selection(), limit=query.amount("points", 1000, 10_000))
        layer = query.text("layer")

        def work() -> dict[str, Any]:
            found, left_out = curves(recording, selection, layer)
            fields = ("name", "run", "rank", "steps", "values")
            series = [
                {field: getattr(each, field) for field in fields} | {"thinned": each.skipped.any()}
                for each in found
            ]
            return {"series": series, "left_out": left_out}

        return await self._workers.answer(request, work)

    async def story(self, request: Request) -> Response:
        query, recording = Parameters(request), recording_of(self._listener)
        run, selection = query.required("run"), query.selection()

        def work() -> dict[str, Any]:
            judged, examined = verdict(recording, run=run), examine(recording, run)
            finding = judged.finding
            return {
                "finding": finding and _shown(recording, finding),
                "later": finding and _later(story.findings(recording, run), finding),
                "clear": judged.clear,
                "trapped": judged.trapped,
                "verdict": [] if finding else [line.strip() for line in judged.lines()],
                "check": examined,
                "marks": story.marks(recording, selection, examined.symptoms),
            }

        return await self._workers.answer(request, work)

    async def faulty(self, request: Request) -> Response:
        recording = recording_of(self._listener)
        return await self._workers.answer(request, lambda: story.faulty_ranks(recording))

    async def why(self, request: Request) -> Response:
        query, recording = Parameters(request), recording_of(self._listener)
        run, step, rank = query.text("run"), query.step(), query.number("rank")
        # A held job has the facts of this very step, also of a repeat, which is never recorded.
        held = query.text("fault") and await fault_of(self._listener, query.required("fault"))

        def work() -> dict[str, Any] | None:
            finding: Finding | None
            if held:
                finding = replace(held.finding, run=full_name(held.status.run, held.status.launch))
            elif step is None:
                finding = why(recording, run=run)
            else:
                finding = story.finding_at(recording, query.required("run"), step, rank)
            if finding is None:
                return None
            names = recording.names(run=finding.run, rank=finding.rank)
            return _shown(recording, finding) | {"path_names": _outputs(finding, names)}

        return await self._workers.answer(request, work)


def _shown(source: Source, finding: Finding) -> dict[str, Any]:
    # Only a replay needs the recipe, and it can be large.
    shown = replace(finding, recipe={}).to_json()
    shown["stuck"] = story.is_stuck(source, finding)
    del shown["recipe"]
    if finding.culprit and finding.culprit.operands:
        shown["culprit"]["call"] = finding.culprit.call
    return shown


def _later(found: list[Finding], first: Finding) -> dict[str, Any] | None:
    """The last of the faults that differ from the first, and how many there are."""
    later = [each for each in found if each.step > first.step and each.cause not in SECOND_HAND]
    if not later:
        return None
    fields = ("step", "rank", "summary", "action")
    return {field: getattr(later[-1], field) for field in fields} | {"count": len(later)}


def _outputs(finding: Finding, names: list[Name]) -> list[str | None]:
    """The node of the graph for each module: its output, or the first part of that."""
    nodes: dict[str, str] = {}
    for name in names:
        if name.op != EVIDENCE:
            nodes.setdefault(name.name, name.name)
    for name in reversed(names):
        module = name.name.rpartition("/")[0]
        if name.inputs and name.dtype and module in nodes:
            nodes[module] = name.name
    described = {name.name for name in names if name.dtype and name.op != EVIDENCE}
    if finding.path and finding.name in described:  # bad data comes from no module
        nodes.setdefault(finding.path[0], finding.name)
    return [module if module in described else nodes.get(module) for module in finding.path]
