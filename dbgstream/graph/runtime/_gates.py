"""Which tensors of a plan are offered to listeners, and which of them are wanted now."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..._core.errors import InvalidArgument, Unsupported
from ..._core.events import IDENTITY, Name
from ..._core.patterns import matcher
from ..._publish import Publisher
from ..._wire.addresses import parse_url
from ..formats._graphdef_writer import outlines
from ..model._errors import not_found
from ..model._graph import builder_of
from ..model._nodes import Output, ref_of
from ..model._sharing import sharing_gil
from ._debug_ops import is_real, parse_debug_op
from ._plan import Plan
from ._watches import Probe, Watch

_ANSWERS_KEPT = 64
PROBES_PER_TURN = 256
_SUMMARY = "it is a summary, and the run goes on with the tensor itself"


class OpenGates(NamedTuple):
    """The probes that would send in one run."""

    probes: Sequence[Probe] = ()
    outputs: frozenset[Output] = frozenset()
    epoch: int = -1  # the publisher's `gate_epoch` that it holds for


class Gates:
    """Finds the open probes of a run, at a cost that does not grow with the closed ones.

    Runs that overlap differ in request, and so in their gates. Each holds an answer of its own.

    Making one declares its names. That takes a while for a large graph, and is safe in a thread.
    """

    def __init__(self, publisher: Publisher, plan: Plan, watches: Sequence[Watch]) -> None:
        self.publisher = publisher
        # Keyed by all that tells probes apart, so that overlapping patterns send a tensor once.
        distinct = {
            (probe.ref, *probe.op.attrs.items(), probe.gated, probe.urls): probe
            for watch in watches
            for probe in sharing_gil(_probes_of(watch, publisher, plan))
        }
        self._probes = sorted(distinct.values(), key=lambda x: plan.positions[x.output.node])
        ungated = [probe for probe in self._probes if not probe.gated]
        needed = {url for x in ungated for url in (publisher.urls if x.urls is None else x.urls)}
        self.needs_every_url = {parse_url(url).url for url in needed} == set(publisher.urls)
        self._declare(plan)
        self._answers: dict[int, OpenGates] = {}
        self._asking = asyncio.Lock()

    def _declare(self, plan: Plan) -> None:
        """Offers the names, with their GraphDef."""
        by_device: dict[str, list[Name]] = {}
        for name in map(Probe.declaration, sharing_gil(self._probes)):
            by_device.setdefault(name.device, []).append(name)
        graphs: dict[str, bytes] = {}
        with suppress(Unsupported):  # an ONNX model, or a dtype that TensorFlow lacks
            # Of all nodes and not only the plan's, as a dump directory has one for all its runs.
            graphs = outlines(plan.graph)
        for device, names in by_device.items():
            self.publisher.declare(sharing_gil(names), graph=graphs.get(device))
            for name in names:
                if name.op != IDENTITY:
                    self.publisher.adapter.forbid_edits(name.name, name.slot, name.op, _SUMMARY)

    def have_changed(self, since: OpenGates) -> bool:
        return self.publisher.gate_epoch != since.epoch

    async def open(self) -> OpenGates:
        """For the caller's step and request."""
        answer = self._answers.get(self.publisher.gate_epoch)
        if answer is not None:
            return answer
        # One at a time, or a new rule would have every request under way ask at once.
        async with self._asking:
            return self._answers.get(self.publisher.gate_epoch) or await self._ask()

    async def _ask(self) -> OpenGates:
        epoch, probes = self.publisher.gate_epoch, []
        for count, probe in enumerate(self._probes, 1):
            if probe.is_open():
                probes.append(probe)
            if not count % PROBES_PER_TURN:
                await asyncio.sleep(0)
        answer = OpenGates(probes, frozenset(probe.output for probe in probes), epoch)
        if len(self._answers) >= _ANSWERS_KEPT:
            del self._answers[next(iter(self._answers))]
        if not self.have_changed(answer):
            self._answers[epoch] = answer
        return answer


def _probes_of(watch: Watch, publisher: Publisher, plan: Plan) -> Iterator[Probe]:
    for url in watch.urls or ():
        if parse_url(url).url not in publisher.urls:
            raise InvalidArgument(
                f"the watch's URL {url!r} is none of the publisher's: {publisher.urls}"
            )
    ops = list(map(parse_debug_op, watch.ops))
    pattern = watch.name if isinstance(watch.name, str) and "*" in watch.name else None
    for output in _matching(pattern, watch.slot, plan) if pattern else _named(watch, plan):
        for op in ops:
            if not op.compute or not output.dtype or is_real(output.dtype):
                yield Probe(publisher, output, op, watch)
            elif not pattern:
                raise InvalidArgument(
                    f"{op.name} needs real numbers, but {output.name!r} is {output.dtype}"
                )


def _matching(pattern: str, slot: int | None, plan: Plan) -> list[Output]:
    matches, builder = matcher(pattern.strip()), builder_of(plan.graph)
    known = builder.onnx.tensors or builder.nodes
    if pattern != "*" and not any(map(matches, known)):
        raise not_found("tensor", pattern, known)
    refs = {output: ref_of(output) for output in plan.tensors}
    return [x for x, ref in refs.items() if slot in (None, ref.slot) and matches(ref.name)]


def _named(watch: Watch, plan: Plan) -> list[Output]:
    """The tensor, unless the plan does not compute it."""
    output = plan.graph.tensor(watch.name)
    if watch.slot is not None and watch.slot != ref_of(output).slot:
        output = output.node.output(watch.slot)
    return [output] if output in plan.tensors else []
