"""One run of a plan.

Steps are walked by a generator, which yields whenever it needs something. The same generator
is resumed on the event loop for short work and in a thread for long work, where it stays until
it needs the loop again: a model of many long kernels costs one trip, not one each.

Invariants:
- A plan is shared by runs that overlap. All that one run computes is in its own registers.
- The publisher is called only on the event loop.
- After a cancellation, a kernel that is in a thread ends there, and no other is started.
"""

import asyncio
import functools
import heapq
import threading
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from time import perf_counter

import anyio
import numpy as np

from ..model._nodes import Output
from ._cuts import Piece
from ._gates import PROBES_PER_TURN, Gates, OpenGates
from ._plan import Effect, Frame, Plan, Step
from ._steps import DEAD, Registers
from ._tape import Tape
from ._watches import Probe

# How long the event loop may wait for its turn.
SLICE_SECONDS = 0.001

# What a generator yields: something to await on the event loop, or this, to go on in a thread.
_TO_THREAD = None
Request = Callable[[], Awaitable[None]] | None


class PieceFailed(Exception):
    """ONNX Runtime could not run a piece of a cut model."""


class Unfinished(Exception):
    """The plan's next piece cannot be used, so another plan must go on from `values`.

    Those in `offered` have been past their gates. After a failure, no piece should be tried.
    """

    def __init__(self, values: dict[Output, object], offered: set[Output], failed: bool) -> None:
        self.values, self.offered, self.failed = values, offered, failed


class Run:
    """`offered` are feeds that have been past their gates already."""

    def __init__(
        self,
        plan: Plan,
        gates: Gates | None,
        step: int,
        tape: Tape | None,
        offered: Collection[Output] = (),
    ) -> None:
        self._registers: Registers = [DEAD] * plan.size
        self._plan, self._gates, self._step = plan, gates, step
        self._tape, self._offered = tape, offered
        self._open = OpenGates()
        # What follows a step: its open probes, and before them its effect, if there is a tape.
        self._after = self._effects()
        self._deadline = perf_counter() + SLICE_SECONDS
        self._sending = False
        self._abandoned = threading.Event()

    async def finish(self, feeds: Mapping[Output, object]) -> list[object]:
        """Runs the plan, and returns what the register of each fetch then holds."""
        for output, value in feeds.items():
            self._registers[self._plan.tensors[output].register] = value
        try:
            # As in TensorFlow, a NaN is a result and not a warning. The setting is this task's own.
            with np.errstate(all="ignore"):
                await self._drive(self._frame(self._plan.root, None))
        finally:
            self._abandoned.set()
        return [self._registers[register] for register in self._plan.fetched]

    def _effects(self) -> dict[Step, list[Effect | Probe]]:
        return {effect.step: [effect] for effect in self._plan.effects} if self._tape else {}

    async def _adopt(self, opened: OpenGates) -> None:
        after = self._effects()
        for count, probe in enumerate(opened.probes, 1):
            place = self._plan.tensors.get(probe.output)
            if place and probe.output not in self._offered:
                after.setdefault(place.step, []).append(probe)
            if not count % PROBES_PER_TURN:
                await asyncio.sleep(0)
        self._open, self._after = opened, after

    async def _drive(self, work: Iterator[Request]) -> None:
        gates = self._gates
        while True:
            if gates and gates.have_changed(self._open):
                await self._adopt(await gates.open())
            request = next(work, _finished)
            if request is _TO_THREAD:
                request = await asyncio.to_thread(self._drive_in_thread, work)
                self._deadline = perf_counter() + SLICE_SECONDS
            if request is _finished:
                return
            await request()

    def _drive_in_thread(self, work: Iterator[Request]) -> Callable[[], Awaitable[None]]:
        """Goes on until the work needs the event loop, and returns what it needs there."""
        for request in work:
            if request is not _TO_THREAD:
                return request
            if self._abandoned.is_set():
                break
        return _finished

    async def _take_turns(self) -> None:
        # A rule needs several passes to land. But while tensors flow, each pass costs a batch.
        for _ in range(1 if self._sending else 4):
            await asyncio.sleep(0)
        self._sending = False
        self._deadline = perf_counter() + SLICE_SECONDS

    def _frame(self, frame: Frame, iteration: int | None) -> Iterator[Request]:
        if frame.is_async:
            return iter([functools.partial(self._overlap, frame, iteration)])
        return self._walk(frame.steps, iteration)

    def _walk(
        self, steps: Sequence[Step], iteration: int | None, freeing: bool = True
    ) -> Iterator[Request]:
        regs, gates = self._registers, self._gates
        for step in steps:
            if step.run(regs):
                if step.loop:
                    yield from self._iterate(step.loop)
                elif step.piece:
                    yield functools.partial(self._run_piece, step, step.piece)
                elif step.call:
                    yield functools.partial(step.call, regs)
                else:
                    yield _TO_THREAD
                    step.run(regs, True)
                    self._deadline = perf_counter() + SLICE_SECONDS
                    if gates and gates.have_changed(self._open):
                        yield self._take_turns
            if self._after and step in self._after:
                yield from self._follow(self._after.get(step, ()), iteration)
            if freeing:
                for register in step.frees:
                    regs[register] = DEAD
            if perf_counter() > self._deadline:
                yield self._take_turns

    def _follow(self, after: Sequence[Effect | Probe], iteration: int | None) -> Iterator[Request]:
        regs = self._registers
        for item in after:
            if isinstance(item, Probe):
                self._sending = True
                register = self._plan.tensors[item.output].register
                if regs[register] is not DEAD:
                    yield functools.partial(self._offer, item, register, iteration)
            elif self._tape and item.registers and regs[item.registers[0]] is not DEAD:
                results = [regs[register] for register in item.registers]
                yield functools.partial(self._tape.keep, item.node, results)

    async def _offer(self, probe: Probe, register: int, iteration: int | None) -> None:
        edit = await probe.emit(self._registers[register], self._step, iteration)
        if edit is not None:
            self._registers[register] = edit
            if self._tape:
                self._tape.keep_edit(probe.output, iteration, edit)

    async def _run_piece(self, step: Step, piece: Piece) -> None:
        assert step.call
        # A gate has opened since the cut. Async kernels that are under way cannot be handed over.
        if not (piece.hidden.isdisjoint(self._open.outputs) or self._plan.root.is_async):
            raise self._unfinished(step, failed=False)
        try:
            await step.call(self._registers)
        except PieceFailed:
            raise self._unfinished(step, failed=True) from None
        self._deadline = perf_counter() + SLICE_SECONDS

    def _unfinished(self, step: Step, failed: bool) -> Unfinished:
        regs, places = self._registers, self._plan.tensors
        values = {x: regs[at.register] for x, at in places.items() if regs[at.register] is not DEAD}
        offered = {output for output in values if places[output].step.rank < step.rank}
        return Unfinished(values, {*self._offered, *offered}, failed)

    def _iterate(self, loop: Frame) -> Iterator[Request]:
        """Repeats the loop's frame until no NextIteration node gets a value."""
        regs, iteration = self._registers, 0
        while True:
            yield from self._frame(loop, iteration)
            for register in loop.carried:
                if regs[register] is not DEAD:
                    break
            else:
                return
            iteration += 1

    async def _overlap(self, frame: Frame, iteration: int | None) -> None:
        """Runs a frame that has async kernels: each step as soon as its inputs are there."""
        waits, holders = [step.waits for step in frame.steps], frame.holders.copy()
        # Those that become tasks come first, so that they start before any long kernel does.
        ready = [(not _is_task(step), step.rank) for step in frame.steps if not step.waits]
        heapq.heapify(ready)
        running: dict[asyncio.Task[None], Step] = {}
        ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
        try:
            while ready or running:
                if ready and ended.empty():
                    step = frame.steps[heapq.heappop(ready)[1]]
                    work = self._walk([step], iteration, freeing=False)
                    if _is_task(step):
                        task = asyncio.create_task(self._drive(work))
                        task.add_done_callback(ended.put_nowait)
                        running[task] = step
                        continue
                    await self._drive(work)
                else:
                    task = await ended.get()
                    step = running.pop(task)
                    task.result()
                for register in step.holds:
                    holders[register] -= 1
                    if not holders[register]:
                        self._registers[register] = DEAD
                for follower in step.followers:
                    waits[follower.rank] -= 1
                    if not waits[follower.rank]:
                        heapq.heappush(ready, (not _is_task(follower), follower.rank))
        finally:
            for task in running:
                task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*running, return_exceptions=True)


def _is_task(step: Step) -> bool:
    return step.call is not None or step.loop is not None


async def _finished() -> None:
    """Stands for the end of a generator."""
