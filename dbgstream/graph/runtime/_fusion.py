"""Runs an ONNX model whole, or in as few pieces as its open gates allow."""

import asyncio
import functools
import logging
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..._core import limits
from ..._core.errors import InvalidArgument
from ..kernels import _onnx_pieces as pieces
from ..kernels._onnx_session import Provider, Session, StopSignal, checked_providers
from ..model._graph import BaseGraph, builder_of
from ..model._nodes import Node, Output
from ._cache import Cache
from ._cuts import Piece, cut, is_constant
from ._gates import Gates, OpenGates
from ._plan import PieceRunner, Plan, Task, needed_nodes
from ._run import PieceFailed, Run, Unfinished
from ._tape import Tape

log = logging.getLogger("dbgstream")
_CUTS_KEPT = 32
# Each piece is a session with threads of its own. Past this many, nodes run one by one.
_MOST_PIECES = min(32, max(4, 256 // (os.cpu_count() or 1)))
# The weights in the sessions of one cache may come to this, or to twice the model's.
_SESSION_BYTES = 512 * limits.MIB
_MOST_SESSIONS = 2 * _MOST_PIECES


class Fusion:
    """One executor's cuts and sessions.

    Sessions for closed gates have a cache of their own, so that no cut evicts or delays them.
    """

    def __init__(
        self, graph: BaseGraph, providers: Sequence[Provider] | None, soft_placement: bool
    ) -> None:
        self._graph, self._parts = graph, builder_of(graph).onnx
        self._providers, self._soft_placement = checked_providers(providers), soft_placement
        weights = sum(node.attrs["value"].nbytes for node in graph.nodes if is_constant(node))
        budget = max(_SESSION_BYTES, 2 * weights)
        self._least_cost = budget // _MOST_SESSIONS
        self._cuts: Cache[Plan] = Cache(_CUTS_KEPT)
        self._whole_sessions: Cache[Session] = Cache(budget)
        self._cut_sessions: Cache[Session | None] = Cache(budget)

    def whole_plan(self, task: Task) -> Plan:
        """For closed gates. It takes a while for a large graph, and is safe in a thread."""
        return self._plan(task, self._cut(task, frozenset()), self._run_whole)

    async def run(
        self,
        whole: Plan,
        feeds: Mapping[Output, object],
        gates: Gates | None,
        step: int,
        tape: Tape | None,
    ) -> list[object]:
        """A gate that opens meanwhile takes effect from the next piece on."""
        opened = await gates.open() if gates else OpenGates()
        plan = whole
        if not whole.hidden.isdisjoint(opened.outputs):
            # A piece may fail, and async kernels that are under way could not be handed over.
            watched = None if whole.root.is_async else opened.outputs & whole.hidden
            plan = await self._cut_plan(whole.task, watched)
        run = Run(plan, gates, step, tape)
        while True:
            try:
                return await run.finish(feeds)
            except Unfinished as rest:
                feeds, offered, failed = rest.values, rest.offered, rest.failed
            opened = await gates.open() if gates else opened
            task = whole.task._replace(feeds=frozenset(feeds))
            plan = await self._cut_plan(task, None if failed else opened.outputs)
            run = Run(plan, gates, step, tape, offered)

    async def _cut_plan(self, task: Task, watched: frozenset[Output] | None) -> Plan:
        """One in which these tensors can be watched; with None, all of them."""

        def make() -> Plan:
            parts = [] if watched is None else self._cut(task, watched)
            if self._providers is None:  # the node's own kernel does as well
                parts = [piece for piece in parts if len(piece.nodes) > 1]
            return self._plan(task, parts if len(parts) <= _MOST_PIECES else [], self._run_cut)

        return await self._cuts.get((task, watched), make)

    def _plan(self, task: Task, parts: Sequence[Piece], runner: PieceRunner) -> Plan:
        return Plan(self._graph, task, self._soft_placement, pieces=dict.fromkeys(parts, runner))

    def _cut(self, task: Task, watched: frozenset[Output]) -> list[Piece]:
        nodes = needed_nodes(self._graph, task)
        # A random node keeps one generator under every cut, and a replay needs what it drew.
        lone: set[Node] = {*self._parts.random, *task.targets}
        for node in nodes:
            if node not in self._parts.sources:  # added after loading
                lone.update((node, *node.control_inputs))
            elif node.control_inputs:
                raise InvalidArgument(
                    f"with fused=True, the model's node {node.name!r} cannot have a control edge"
                )
        return cut(nodes, task.fetches, task.feeds, watched, lone)

    async def _run_whole(self, piece: Piece, values: Sequence[Any]) -> list[Any]:
        key, make = self._session_of(piece, values)
        try:
            session = await self._whole_sessions.get(key, make, self._cost(piece))
            return await _run(session, piece, values)
        except Exception as error:
            raise InvalidArgument(f"the model failed: {type(error).__name__}: {error}") from error

    async def _run_cut(self, piece: Piece, values: Sequence[Any]) -> list[Any]:
        """A watch must not fail a run, so the nodes get their turn where a piece fails."""
        key, make = self._session_of(piece, values)

        def try_to_make() -> Session | None:
            try:
                return make()
            except Exception as error:
                log.warning("dbgstream: a cut of the model runs node by node, since: %s", error)
                return None

        session = await self._cut_sessions.get(key, try_to_make, self._cost(piece))
        if session is None:
            raise PieceFailed
        try:
            return await _run(session, piece, values)
        except Exception as error:
            raise PieceFailed from error

    def _session_of(
        self, piece: Piece, values: Sequence[Any]
    ) -> tuple[Hashable, functools.partial[Session]]:
        """The key of the session for these values, and what makes it."""
        inputs = dict(zip(piece.inputs, values, strict=True))
        kinds = pieces.kinds_of(self._parts, inputs)
        contents = piece.nodes, piece.constants, inputs, piece.outputs
        make = functools.partial(pieces.session, self._parts, *contents, self._providers)
        return (piece.key, kinds), make

    def _cost(self, piece: Piece) -> int:
        return max(piece.weight_bytes, self._least_cost)


async def _run(session: Session, piece: Piece, values: Sequence[Any]) -> list[Any]:
    feeds = {output.name: value for output, value in zip(piece.inputs, values, strict=True)}
    signal = StopSignal()
    try:
        return await asyncio.to_thread(pieces.run, session, feeds, signal)
    finally:
        signal.terminate = True  # if the caller was cancelled, at the next node
