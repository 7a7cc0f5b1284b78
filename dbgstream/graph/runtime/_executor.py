"""Runs graphs, and offers their tensors to a publisher's listeners."""

import asyncio
import weakref
from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ..._core import dtypes
from ..._core.errors import Error, InvalidArgument
from ..._core.notes import NoteKind
from ..._publish import Publisher
from ..._wire.tasks import let_others_settle
from .._graph import Graph
from ..model._graph import builder_of
from ..model._nodes import Node, Output
from ..model._values import as_tensor, compatible, listed
from ._gates import Gates
from ._plan import Plan
from ._run import SLICE_SECONDS, Run
from ._steps import DEAD, Opaque, scalar_form
from ._watches import Watch

Tensor = Output | Node | str

_PLANS_KEPT = 32
# The step of each publisher's latest run, whichever executor made it.
_last_steps: weakref.WeakKeyDictionary[Publisher, int] = weakref.WeakKeyDictionary()


class _Signature(NamedTuple):
    """All that a plan and its gates depend on."""

    fetches: tuple[Output, ...]
    feeds: frozenset[Output]
    targets: tuple[Node, ...]
    watches: tuple[Watch, ...] | None
    graph_version: int


class Executor:
    """Runs a graph. It keeps its plans, so use one for many runs; they may overlap.

    Each run begins a new step of the publisher, unless `advance_step` is false or the caller
    has moved the step since the last run. With `soft_placement`, a node whose device has no
    kernel for it runs on the CPU.
    """

    def __init__(
        self,
        graph: Graph,
        publisher: Publisher | None = None,
        *,
        advance_step: bool = True,
        soft_placement: bool = False,
    ) -> None:
        if publisher is not None and not isinstance(publisher, Publisher):
            raise InvalidArgument(f"an executor needs a Publisher, not {type(publisher).__name__}")
        self.graph, self.publisher = graph, publisher
        self._advance_step, self._soft_placement = advance_step, soft_placement
        self._prepared: dict[_Signature, tuple[Plan, Gates | None]] = {}  # the latest used is last
        self._has_waited = self._has_sent_modules = False
        self._next_turn = 0.0

    async def run(
        self,
        fetches: Tensor | Iterable[Tensor],
        feeds: Mapping[Any, Any] | None = None,
        *,
        targets: Tensor | Iterable[Tensor] = (),
        watches: Watch | Iterable[Watch] | None = None,
    ) -> Any:
        """A list with the value of each fetch, or one value for a fetch not in a list.

        Only what `fetches` and `targets` need is run. Without `watches`, every tensor is a
        gated watch. Cancelling stops the run at once; a kernel in a thread ends unheeded.
        """
        if isinstance(fetches, Mapping):
            raise InvalidArgument("fetches must be a tensor or a list of them; feeds come second")
        builder = builder_of(self.graph)
        wanted = tuple(map(self.graph.tensor, listed(fetches)))
        ends = builder.own_nodes(targets)
        fed = self._fed(feeds or {})
        chosen = None if watches is None else tuple(listed(watches))
        if not all(isinstance(watch, Watch) for watch in chosen or ()):
            raise InvalidArgument("watches must be Watch objects")
        if chosen and self.publisher is None:
            raise InvalidArgument("watches need a publisher: use Executor(graph, publisher)")
        key = _Signature(wanted, frozenset(fed), ends, chosen, builder.version)
        kept = self._prepared.pop(key, None)
        plan, gates = self._prepared[key] = kept or await asyncio.to_thread(self._prepare, key)
        if len(self._prepared) > _PLANS_KEPT:
            del self._prepared[next(iter(self._prepared))]
        step = await self._begin(gates, fed, wanted, ends) if gates else 0
        results = list(map(_result, wanted, await Run(plan, gates, step).finish(fed)))
        return results[0] if isinstance(fetches, Tensor) else results

    def _prepare(self, key: _Signature) -> tuple[Plan, Gates | None]:
        plan = Plan(self.graph, key.fetches, key.feeds, key.targets, self._soft_placement)
        if self.publisher is None:
            return plan, None
        watches = [Watch("*")] if key.watches is None else key.watches
        return plan, Gates(self.publisher, plan, watches)

    async def _begin(self, gates: Gates, *parts: Iterable[Output | Node]) -> int:
        """Tells listeners of a run by its feeds, fetches and targets, and returns its step."""
        publisher, modules = gates.publisher, builder_of(self.graph).onnx.modules
        gates.declare()
        # Gated watches wait for nobody. Ungated ones would, so their first run starts late.
        if gates.needs_every_url and not self._has_waited:
            await publisher.ready()
            self._has_waited = True
        if modules and not self._has_sent_modules:
            publisher.note(NoteKind.MODULES, modules)
            self._has_sent_modules = True
        if self._advance_step and _last_steps.get(publisher) == publisher.current_step:
            publisher.step()
        step = _last_steps[publisher] = publisher.current_step
        await publisher.begin_run(*([x.name for x in part] for part in parts))
        # A short run never yields. A job made of them must still connect and get its rules.
        if perf_counter() > self._next_turn:
            await let_others_settle()
            self._next_turn = perf_counter() + SLICE_SECONDS
        return step

    def _fed(self, feeds: Mapping[Tensor, object]) -> dict[Output, object]:
        if not isinstance(feeds, Mapping):
            raise InvalidArgument("feeds must map tensors, or their names, to values")
        fed = {}
        for key, value in feeds.items():
            output = self.graph.tensor(key)
            if output in fed:
                raise InvalidArgument(f"{output.name!r} is fed twice")
            try:
                fed[output] = _feed_value(output, value)
            except Error as error:
                raise InvalidArgument(f"cannot feed {output.name!r}: {error}") from None
        return fed


def _feed_value(output: Output, value: object) -> object:
    if output.dtype and dtypes.named(output.dtype).numpy is None:
        return Opaque(value)
    array = as_tensor(value, output.dtype or None)[1]
    if not compatible(array.shape, output.shape):
        raise InvalidArgument(f"the value has shape {array.shape}; the tensor has {output.shape}")
    return scalar_form(array)


def _result(output: Output, value: object) -> object:
    if value is DEAD:
        raise InvalidArgument(f"{output.name!r} has no value: it is on a branch that was not taken")
    if type(value) is Opaque:
        return value.value
    array = np.asarray(value)
    return array if array.flags.writeable else array.copy()
