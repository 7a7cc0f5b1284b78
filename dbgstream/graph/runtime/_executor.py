"""Runs graphs, and offers their tensors to a publisher's listeners."""

import asyncio
import weakref
from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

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
from ._cache import Cache
from ._gates import Gates
from ._plan import Plan, Task
from ._run import SLICE_SECONDS, Run
from ._steps import DEAD, Opaque, scalar_form
from ._trap import Trap, trap_of, untrapped
from ._watches import Watch

if TYPE_CHECKING:
    from ._fusion import Fusion

Tensor = Output | Node | str

_PLANS_KEPT = 32
# Converting or copying more than this would hold up the event loop.
_INLINE_ELEMENTS = 1 << 17
# The step of each publisher's latest run, whichever executor made it.
_last_steps: weakref.WeakKeyDictionary[Publisher, int] = weakref.WeakKeyDictionary()


class _Signature(NamedTuple):
    """All that a plan and its gates depend on."""

    task: Task
    watches: tuple[Watch, ...] | None
    graph_version: int


class _Prepared(NamedTuple):
    plan: Plan  # node by node
    whole: Plan | None
    gates: Gates | None


class Executor:
    """Runs a graph. It keeps its plans, so use one for many runs; they may overlap.

    Each run begins a new step of the publisher, unless `advance_step` is false or the caller
    has moved the step since the last run. With `soft_placement`, a node whose device has no
    kernel for it runs on the CPU.

    With `fused`, ONNX Runtime runs an ONNX model whole, on `providers`, and it is cut only at the
    tensors whose gates are open. Results may then differ by rounding with the gates.

    With `trap`, a run with NaN or an infinity in a fetch is replayed in the background, and
    `dbgstream why` tells where that began.
    """

    def __init__(
        self,
        graph: Graph,
        publisher: Publisher | None = None,
        *,
        advance_step: bool = True,
        soft_placement: bool = False,
        fused: bool = False,
        trap: bool = False,
        providers: Sequence[str | tuple[str, dict[str, Any]]] | None = None,
    ) -> None:
        if publisher is not None and not isinstance(publisher, Publisher):
            raise InvalidArgument(f"an executor needs a Publisher, not {type(publisher).__name__}")
        if trap and publisher is None:
            raise InvalidArgument("a trap needs a publisher: use Executor(graph, publisher)")
        if providers is not None and not fused:
            raise InvalidArgument("providers need fused=True: single nodes run on the CPU")
        self.graph, self.publisher = graph, publisher
        self._fusion = _fusion_of(graph, providers, soft_placement) if fused else None
        self._advance_step, self._soft_placement = advance_step, soft_placement
        self._prepared: Cache[_Prepared] = Cache(_PLANS_KEPT)
        self._wants_trap = trap
        self._trap: Trap | None = None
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
        fed = await self._fed(feeds or {})
        chosen = None if watches is None else tuple(listed(watches))
        if not all(isinstance(watch, Watch) for watch in chosen or ()):
            raise InvalidArgument("watches must be Watch objects")
        if chosen and self.publisher is None:
            raise InvalidArgument("watches need a publisher: use Executor(graph, publisher)")
        key = _Signature(Task(wanted, frozenset(fed), ends), chosen, builder.version)
        plan, whole, gates = await self._prepared.get(key, lambda: self._prepare(key))
        step = await self._begin(gates, fed, wanted, ends) if gates else 0
        tape = self._trap.new_tape() if self._trap else None
        if self._fusion and whole:
            values = await self._fusion.run(whole, fed, gates, step, tape)
        else:
            values = await Run(plan, gates, step, tape).finish(fed)
        results = [await _result(*pair) for pair in zip(wanted, values, strict=True)]
        if self._trap and tape:
            await self._trap.check(plan, whole is not None, step, tape, fed, results)
        return results[0] if isinstance(fetches, Tensor) else results

    async def wait_for_trap(self) -> None:
        """Waits until the bad runs so far have been explained, and the listeners have that."""
        if self._trap:
            await self._trap.settle()

    def _prepare(self, key: _Signature) -> _Prepared:
        plan, gates = Plan(self.graph, key.task, self._soft_placement), None
        if self.publisher is not None:
            watches = [Watch("*")] if key.watches is None else key.watches
            gates = Gates(self.publisher, plan, watches)
        return _Prepared(plan, self._fusion.whole_plan(key.task) if self._fusion else None, gates)

    async def _begin(self, gates: Gates, *parts: Iterable[Output | Node]) -> int:
        """Tells listeners of a run by its feeds, fetches and targets, and returns its step."""
        publisher, modules = gates.publisher, builder_of(self.graph).onnx.modules
        # Gated watches wait for nobody. Ungated ones would, so their first run starts late.
        if gates.needs_every_url and not self._has_waited:
            await publisher.ready()
            self._has_waited = True
        if modules and not self._has_sent_modules:
            publisher.note(NoteKind.MODULES, modules)
            self._has_sent_modules = True
        in_request = publisher.current_request is not None  # which has one step for life
        if self._advance_step and _last_steps.get(publisher) == publisher.current_step:
            publisher.step()
        step = publisher.current_step
        if not in_request:
            _last_steps[publisher] = step
        await publisher.begin_run(*([x.name for x in part] for part in parts))
        if self._wants_trap:
            self._trap = self._trap or trap_of(publisher)
        else:
            untrapped.add(publisher)
        # A short run never yields. A job made of them must still connect and get its rules.
        if not self._fusion and perf_counter() > self._next_turn:
            await let_others_settle()
            self._next_turn = perf_counter() + SLICE_SECONDS
        return step

    async def _fed(self, feeds: Mapping[Tensor, object]) -> dict[Output, object]:
        if not isinstance(feeds, Mapping):
            raise InvalidArgument("feeds must map tensors, or their names, to values")
        fed = {}
        for key, value in feeds.items():
            output = self.graph.tensor(key)
            if output in fed:
                raise InvalidArgument(f"{output.name!r} is fed twice")
            try:
                if _takes_converting(output, value):
                    fed[output] = await asyncio.to_thread(_feed_value, output, value)
                else:
                    fed[output] = _feed_value(output, value)
            except Error as error:
                raise InvalidArgument(f"cannot feed {output.name!r}: {error}") from None
        return fed


def _fusion_of(graph: Graph, providers: Sequence[Any] | None, soft_placement: bool) -> "Fusion":
    if builder_of(graph).onnx.outputs is None:
        raise InvalidArgument("fused=True is for an ONNX model, and this graph is none")
    from ._fusion import Fusion  # which imports ONNX Runtime

    return Fusion(graph, providers, soft_placement)


def _takes_converting(output: Output, value: object) -> bool:
    if not isinstance(value, np.ndarray) or value.size <= _INLINE_ELEMENTS:
        return False
    return value.dtype.name != output.dtype or not value.flags.c_contiguous


def _feed_value(output: Output, value: object) -> object:
    if output.dtype and dtypes.named(output.dtype).numpy is None:
        return Opaque(value)
    array = as_tensor(value, output.dtype or None)[1]
    if not compatible(array.shape, output.shape):
        raise InvalidArgument(f"the value has shape {array.shape}; the tensor has {output.shape}")
    return scalar_form(array)


async def _result(output: Output, value: object) -> object:
    if value is DEAD:
        raise InvalidArgument(f"{output.name!r} has no value: it is on a branch that was not taken")
    if type(value) is Opaque:
        return value.value
    array = np.asarray(value)
    if array.flags.writeable:
        return array
    return array.copy() if array.size <= _INLINE_ELEMENTS else await asyncio.to_thread(array.copy)
