"""Which tensors of a run are offered to listeners, and the sending of them."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.errors import InvalidArgument, Unsupported
from .._core.events import IDENTITY, Name, check_index
from .._core.patterns import matcher
from .._publish import Publisher
from .._wire.addresses import parse_url
from ._debug_ops import DebugOp, is_real, parse_debug_op
from ._graph import Graph
from ._nodes import Node, Output, input_names, wire_name
from ._plan import Plan, Step
from ._registry import not_found
from ._steps import INLINE_ELEMENTS, Opaque, Registers
from ._values import fully_known

_GATES_PER_TURN = 512


@dataclass(frozen=True, slots=True, init=False)
class Watch:
    """Offers a tensor, or all that match a pattern with `*`, through each of the debug `ops`.

    A gated watch sends only what a listener asks for. `urls` are some of the publisher's.
    """

    name: str | Node | Output
    slot: int | None
    ops: tuple[str, ...]
    urls: tuple[str, ...] | None
    gated: bool

    def __init__(
        self,
        name: str | Node | Output,
        slot: int | None = None,
        ops: str | Iterable[str] = IDENTITY,
        urls: str | Iterable[str] | None = None,
        gated: bool = True,
    ) -> None:
        ops = (ops,) if isinstance(ops, str) else tuple(ops)
        if urls is not None:
            urls = (urls,) if isinstance(urls, str) else tuple(urls)
        if slot is not None:
            slot = check_index("a watch's slot", slot)
        if not [parse_debug_op(op) for op in ops]:
            raise InvalidArgument(f"the watch of {name!r} has no debug op")
        for field, value in zip(self.__slots__, (name, slot, ops, urls, gated), strict=True):
            object.__setattr__(self, field, value)


class Probe:
    """One debug op on one tensor of a plan."""

    __slots__ = ("gated", "name", "op", "output", "publisher", "register", "slot", "urls")

    def __init__(
        self, publisher: Publisher, output: Output, register: int, op: DebugOp, watch: Watch
    ) -> None:
        self.publisher, self.output, self.register, self.op = publisher, output, register, op
        self.name, self.slot = wire_name(output)
        self.gated = watch.gated if op.gated is None else op.gated
        self.urls = watch.urls

    def declaration(self) -> Name:
        node, shape = self.output.node, self.output.shape
        dtype, sizes = self.output.dtype, fully_known(shape)
        if self.op.compute:
            dtype, sizes = self.op.result(None if shape is None else len(shape))
        where = (self.name, self.slot, self.op.name, node.assigned_device)
        return Name(*where, dtype, sizes, node.op, input_names(node))

    def is_open(self) -> bool:
        urls = self.publisher.urls if self.urls is None else self.urls
        if not self.gated:
            return bool(urls)
        if self.urls is None:
            return self.publisher.is_open(self.name, self.slot, self.op.name)
        return any(self.publisher.is_open(self.name, self.slot, self.op.name, url) for url in urls)

    async def emit(self, regs: Registers, step: int, iteration: int | None) -> None:
        publisher, sent = self.publisher, regs[self.register]
        if self.op.compute:
            sent = await self._summary(sent)
            if sent is None:
                return
        elif isinstance(sent, np.generic):
            sent = np.asarray(sent)
        # `tap` sends what is no tensor as a name with a reason, where `publish` would raise.
        strict = not self.gated and type(sent) is not Opaque
        back = await (publisher.publish if strict else publisher.tap)(
            self.name,
            sent,
            slot=self.slot,
            op=self.op.name,
            device=self.output.node.assigned_device,
            iteration=iteration,
            step=step,
            gated=self.gated,
            urls=self.urls,
        )
        if back is not sent:
            if not self.op.compute:
                regs[self.register] = back
            else:
                self._notice("an edit of a summary does not change the tensor")

    async def _summary(self, value: Any) -> Any:
        assert self.op.compute is not None
        try:
            if value.size > INLINE_ELEMENTS:
                return await asyncio.to_thread(self.op.compute, value, **self.op.attrs)
            return self.op.compute(value, **self.op.attrs)
        except Unsupported as error:  # only where the dtype was not known beforehand
            self._notice(str(error))
            return None

    def _notice(self, text: str) -> None:
        self.publisher.note("notice", {"text": f"{self.name}:{self.slot}:{self.op.name}: {text}"})


class Gates:
    """Keeps each step's `open` equal to its probes that would send, so closed ones cost nothing."""

    def __init__(
        self, publisher: Publisher, graph: Graph, plan: Plan, watches: Sequence[Watch] | None
    ) -> None:
        self._publisher, self._epoch = publisher, -1
        # By all that tells probes apart, so that overlapping patterns send a tensor once.
        by_step: dict[Step, dict[object, Probe]] = {}
        for watch in [Watch("*")] if watches is None else watches:
            for url in watch.urls or ():
                if parse_url(url).url not in publisher.urls:
                    raise InvalidArgument(
                        f"the watch's URL {url!r} is none of the publisher's: {publisher.urls}"
                    )
            ops = list(map(parse_debug_op, watch.ops))
            for output, by_pattern in _watched(graph, plan, watch):
                step, register = plan.tensors[output]
                for op in ops:
                    if not op.compute or not output.dtype or is_real(output.dtype):
                        probe = Probe(publisher, output, register, op, watch)
                        key = (output, op.name, *op.attrs.items(), probe.gated, probe.urls)
                        by_step.setdefault(step, {})[key] = probe
                    elif not by_pattern:
                        raise InvalidArgument(
                            f"{op.name} needs real numbers, but {output.name!r} is {output.dtype}"
                        )
        self._steps = sorted(by_step, key=lambda step: step.node._index if step.node else 0)
        for step, probes in by_step.items():
            step.probes = list(probes.values())
        self.probes = [probe for step in self._steps for probe in step.probes]
        ungated = {probe.urls for probe in self.probes if not probe.gated}
        needed = {parse_url(url).url for urls in ungated for url in urls or ()}
        self.needs_every_url = None in ungated or needed == set(publisher.urls)

    def stale(self) -> bool:
        return self._publisher.gate_epoch != self._epoch

    async def refresh(self) -> None:
        epoch = self._publisher.gate_epoch
        for count, step in enumerate(self._steps, 1):
            step.open = [probe for probe in step.probes if probe.is_open()]
            if not count % _GATES_PER_TURN:
                await asyncio.sleep(0)
        self._epoch = epoch


def _watched(graph: Graph, plan: Plan, watch: Watch) -> Iterator[tuple[Output, bool]]:
    """The watch's tensors that the plan has, and whether a pattern chose them."""
    if isinstance(watch.name, str) and "*" in watch.name:
        matches = matcher(watch.name.strip())
        if watch.name != "*" and not any(map(matches, known := graph._tensors or graph._nodes)):
            raise not_found("tensor", watch.name, known)
        for output in plan.tensors:
            name, slot = wire_name(output)
            if watch.slot in (None, slot) and matches(name):
                yield output, True
        return
    output = graph.tensor(watch.name)
    if watch.slot not in (None, wire_name(output)[1]):
        output = output.node.output(watch.slot or 0)
    if output in plan.tensors:
        yield output, False
