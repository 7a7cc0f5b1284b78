"""Runs graphs, and offers their tensors to a publisher's listeners."""

import asyncio
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from .._core import dtypes
from .._core.errors import Error, InvalidArgument, Unsupported
from .._core.events import Name
from .._publish import Publisher
from .._wire.tasks import let_others_settle
from ._graph import Graph
from ._graphdef_writer import outlines
from ._nodes import Node, Output
from ._plan import Plan
from ._run import SLICE_SECONDS, Run
from ._steps import DEAD, Opaque, scalar_form
from ._values import as_tensor, compatible, listed
from ._watches import Gates, Watch

Tensor = Output | Node | str

_PLANS_KEPT = 32
# The step of each publisher's latest run, whichever executor made it.
_last_steps: weakref.WeakKeyDictionary[Publisher, int] = weakref.WeakKeyDictionary()


@dataclass(slots=True)
class _Prepared:
    plan: Plan
    gates: Gates | None = None
    undeclared: list[tuple[list[Name], bytes | None]] = field(default_factory=list)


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
        self._prepared: dict[object, _Prepared] = {}
        self._has_waited = False
        self._next_turn = 0.0
        self._described = False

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
        graph, publisher = self.graph, self.publisher
        if isinstance(fetches, Mapping):
            raise InvalidArgument("fetches must be a tensor or a list of them; feeds come second")
        wanted = tuple(map(graph.tensor, listed(fetches)))
        ends = graph._own_nodes(targets)
        fed = self._fed(feeds or {})
        chosen = None if watches is None else tuple(listed(watches))
        if not all(isinstance(watch, Watch) for watch in chosen or ()):
            raise InvalidArgument("watches must be Watch objects")
        if chosen and publisher is None:
            raise InvalidArgument("watches need a publisher: use Executor(graph, publisher)")
        prepared = await self._prepare(wanted, frozenset(fed), ends, chosen)
        step = 0
        if publisher is not None and prepared.gates is not None:
            for declared, outline in prepared.undeclared:
                publisher.declare(declared, graph=outline)
            prepared.undeclared = []
            await self._meet_listeners(publisher, prepared.gates)
            if graph._modules and not self._described:
                publisher.note("modules", graph._modules)
                self._described = True
            step = self._take_step(publisher)
            names = ([x.name for x in group] for group in (fed, wanted, ends))
            await publisher.begin_run(*names)
        run = Run(prepared.plan, prepared.gates, step)
        for output, value in fed.items():
            run.registers[prepared.plan.fed[output]] = value
        # As in TensorFlow, a NaN is a result and not a warning. The setting is this task's own.
        with np.errstate(all="ignore"):
            await run.finish()
        values = map(run.registers.__getitem__, prepared.plan.fetched)
        results = list(map(_result, wanted, values))
        return results[0] if isinstance(fetches, Tensor) else results

    async def _meet_listeners(self, publisher: Publisher, gates: Gates) -> None:
        """Gated watches wait for nobody. Ungated ones would, so their first run starts late."""
        if gates.needs_every_url and not self._has_waited:
            await publisher.ready()
            self._has_waited = True
        elif perf_counter() > self._next_turn:
            # A short run never yields. A job made of them must still connect and get its rules.
            await let_others_settle()
            self._next_turn = perf_counter() + SLICE_SECONDS

    def _fed(self, feeds: Mapping[Any, Any]) -> dict[Output, Any]:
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

    async def _prepare(
        self,
        fetches: tuple[Output, ...],
        feeds: frozenset[Output],
        targets: tuple[Node, ...],
        watches: tuple[Watch, ...] | None,
    ) -> _Prepared:
        def prepare() -> _Prepared:
            plan = Plan(fetches, feeds, targets, self._soft_placement)
            if self.publisher is None:
                return _Prepared(plan)
            gates = Gates(self.publisher, self.graph, plan, watches)
            return _Prepared(plan, gates, self._declarations(gates))

        key = (fetches, feeds, targets, watches, self.graph._version)
        prepared = self._prepared.pop(key, None) or await asyncio.to_thread(prepare)
        self._prepared[key] = prepared
        if len(self._prepared) > _PLANS_KEPT:
            del self._prepared[next(iter(self._prepared))]
        return prepared

    def _declarations(self, gates: Gates) -> list[tuple[list[Name], bytes | None]]:
        """Names and their GraphDef: of all nodes, as a dump directory has one for all its runs."""
        names = [probe.declaration() for probe in gates.probes]
        try:
            graphs = outlines(self.graph)
        except Unsupported:
            return [(names, None)]
        by_device: dict[str, list[Name]] = {}
        for name in names:
            by_device.setdefault(name.device, []).append(name)
        return [(own, graphs.get(device)) for device, own in by_device.items()]

    def _take_step(self, publisher: Publisher) -> int:
        if self._advance_step and _last_steps.get(publisher) == publisher.current_step:
            publisher.step()
        _last_steps[publisher] = publisher.current_step
        return publisher.current_step


def _feed_value(output: Output, value: Any) -> Any:
    if output.dtype and dtypes.named(output.dtype).numpy is None:
        return Opaque(value)
    array = as_tensor(value, output.dtype or None)[1]
    if not compatible(array.shape, output.shape):
        raise InvalidArgument(f"the value has shape {array.shape}; the tensor has {output.shape}")
    return scalar_form(array)


def _result(output: Output, value: Any) -> Any:
    if value is DEAD:
        raise InvalidArgument(f"{output.name!r} has no value: it is on a branch that was not taken")
    if type(value) is Opaque:
        return value.value
    array = np.asarray(value)
    return array if array.flags.writeable else array.copy()
