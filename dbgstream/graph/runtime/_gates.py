"""Which tensors of a plan are offered to listeners, and which of them are wanted now."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ..._core.errors import InvalidArgument, Unsupported
from ..._core.events import IDENTITY, Name
from ..._core.patterns import matcher
from ..._publish import Publisher
from ..._wire.addresses import parse_url
from ..formats._graphdef_writer import outlines
from ..model._errors import not_found
from ..model._graph import builder_of
from ..model._nodes import Output, ref_of
from ._debug_ops import is_real, parse_debug_op
from ._plan import Plan, Step
from ._watches import Probe, Watch

_STEPS_PER_TURN = 512
_SUMMARY = "it is a summary, and the run goes on with the tensor itself"


class Gates:
    """Keeps each step's `open` equal to its probes that would send, so closed ones cost nothing.

    Making one takes a while for a large graph, and is safe in a thread.
    """

    def __init__(self, publisher: Publisher, plan: Plan, watches: Sequence[Watch]) -> None:
        self.publisher, self._epoch = publisher, -1
        # Keyed by all that tells probes apart, so that overlapping patterns send a tensor once.
        self._probes: dict[Step, dict[object, Probe]] = {}
        for watch in watches:
            for probe in _probes_of(watch, publisher, plan):
                key = (probe.ref, *probe.op.attrs.items(), probe.gated, probe.urls)
                self._probes.setdefault(plan.tensors[probe.output].step, {})[key] = probe
        probes = [probe for by_key in self._probes.values() for probe in by_key.values()]
        probes.sort(key=lambda probe: plan.positions[probe.output.node])
        ungated = [probe for probe in probes if not probe.gated]
        needed = {url for x in ungated for url in (publisher.urls if x.urls is None else x.urls)}
        self.needs_every_url = {parse_url(url).url for url in needed} == set(publisher.urls)
        self._undeclared: dict[str, list[Name]] = {}  # by device
        for name in map(Probe.declaration, probes):
            self._undeclared.setdefault(name.device, []).append(name)
        self._outlines: dict[str, bytes] = {}
        with suppress(Unsupported):  # an ONNX model, or a dtype that TensorFlow lacks
            # Of all nodes and not only the plan's, as a dump directory has one for all its runs.
            self._outlines = outlines(plan.graph)

    def declare(self) -> None:
        """Offers the names, with their GraphDef. Only the first call has anything to do."""
        for device, names in self._undeclared.items():
            self.publisher.declare(names, graph=self._outlines.get(device))
            for name in names:
                if name.op != IDENTITY:
                    self.publisher.adapter.forbid_edits(name.name, name.slot, name.op, _SUMMARY)
        self._undeclared, self._outlines = {}, {}

    def stale(self) -> bool:
        return self.publisher.gate_epoch != self._epoch

    async def refresh(self) -> None:
        epoch = self.publisher.gate_epoch
        for count, (step, probes) in enumerate(self._probes.items(), 1):
            step.open = [probe for probe in probes.values() if probe.is_open()]
            if not count % _STEPS_PER_TURN:
                await asyncio.sleep(0)
        self._epoch = epoch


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
                yield Probe(publisher, output, plan.tensors[output].register, op, watch)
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
