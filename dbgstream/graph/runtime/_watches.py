"""A watch as users ask for it, and its probes: one for each tensor and debug op, which sends."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core.dtypes import Array
from ..._core.errors import InvalidArgument, Unsupported
from ..._core.events import IDENTITY, Name, check_index
from ..._core.notes import NoteKind
from ..._publish import Publisher
from ..model._nodes import Node, Output, input_names, ref_of
from ..model._values import fully_known, listed
from ._debug_ops import DebugOp, parse_debug_op
from ._steps import INLINE_ELEMENTS, Opaque


@dataclass(frozen=True, slots=True)
class Watch:
    """Offers a tensor, or all that match a pattern with `*`, through each of the debug `ops`.

    A gated watch sends only what a listener asks for. `urls` are some of the publisher's.
    """

    name: str | Node | Output
    slot: int | None = None
    ops: Sequence[str] = IDENTITY
    urls: Sequence[str] | None = None
    gated: bool = True

    def __post_init__(self) -> None:
        # Tuples, since a watch is part of the key of a plan.
        object.__setattr__(self, "ops", tuple(listed(self.ops)))
        if self.urls is not None:
            object.__setattr__(self, "urls", tuple(listed(self.urls)))
        if self.slot is not None:
            object.__setattr__(self, "slot", check_index("a watch's slot", self.slot))
        if not self.ops:
            raise InvalidArgument(f"the watch of {self.name!r} has no debug op")
        for op in self.ops:
            parse_debug_op(op)


class Probe:
    """One debug op on one tensor."""

    def __init__(self, publisher: Publisher, output: Output, op: DebugOp, watch: Watch) -> None:
        self.publisher, self.output, self.op = publisher, output, op
        self.ref = ref_of(output)._replace(op=op.name)
        self.gated = watch.gated if op.gated is None else op.gated
        self.urls = watch.urls

    def declaration(self) -> Name:
        node, shape = self.output.node, self.output.shape
        dtype, sizes = self.output.dtype, fully_known(shape)
        if self.op.compute:
            dtype, sizes = self.op.result(None if shape is None else len(shape))
        return Name(*self.ref, node.assigned_device, dtype, sizes, node.op, input_names(node))

    def is_open(self) -> bool:
        """Whether `emit` could send something. It depends on the step and the request."""
        urls = self.publisher.urls if self.urls is None else self.urls
        if not self.gated:
            return bool(urls)
        if self.urls is None:
            return self.publisher.is_open(*self.ref)
        return any(self.publisher.is_open(*self.ref, url) for url in urls)

    async def emit(self, value: Any, step: int, iteration: int | None) -> Array | None:
        """Sends the tensor or its summary, waits out a pause, and returns an edit."""
        publisher, sent = self.publisher, value
        if self.op.compute:
            sent = await self._summary(sent)
            if sent is None:
                return None
        elif isinstance(sent, np.generic):
            sent = np.asarray(sent)
        # `tap` sends what is no tensor as a name with a reason, where `publish` would raise.
        strict = not self.gated and type(sent) is not Opaque
        back = await (publisher.publish if strict else publisher.tap)(
            self.ref.name,
            sent,
            slot=self.ref.slot,
            op=self.op.name,
            device=self.output.node.assigned_device,
            iteration=iteration,
            step=step,
            gated=self.gated,
            urls=self.urls,
        )
        return None if back is sent or self.op.compute else back

    async def _summary(self, value: Array) -> Array | None:
        assert self.op.compute is not None
        try:
            if value.size > INLINE_ELEMENTS:
                return await asyncio.to_thread(self.op.compute, value, **self.op.attrs)
            return self.op.compute(value, **self.op.attrs)
        except Unsupported as error:  # only where the dtype was not known beforehand
            self.publisher.note(NoteKind.NOTICE, {"text": f"{self.ref.key}: {error}"})
            return None
