"""From a tap to the queues: gate, snapshot, enqueue, pause. Shared by both faces.

Everything here runs in the caller's thread. Whatever must wait on the event loop goes
through `on_loop`, which awaits in the async face and blocks in the other. The async face hands
the copying and the statistics of a large value to a thread, and waits for them.
"""

import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._core import dtypes
from .._core.arrays import Bytes
from .._core.dtypes import Array
from .._core.errors import Closed, Error, InvalidArgument
from .._core.events import EVIDENCE, IDENTITY, check_index, check_text
from .._core.frameworks import is_on_device, restore
from .._core.notes import NoteKind
from .._core.rules import BREAK, CLOSED, STATS, VALUES, Gate
from .._core.stats import summarize
from .._wire.native.entries import NOTE, VALUE, Entry, Header, pack_note
from .._wire.native.ring import SMALLEST, RingSpan
from .errands import Errands
from .gates import Key
from .hold import refusal_of
from .large import is_large
from .link import Link
from .links import LinkSet, State
from .nan_rush import NanRush
from .outbox import STRICT, UNGATED
from .paused import PausedRequests, while_awaited
from .requests import CURRENT
from .sample import Sample
from .session import Breakpoint

T = TypeVar("T")
# Takes a coroutine, and optionally the errands to run while waiting for it.
OnLoop = Callable[..., Awaitable[Any]]
_EDIT, _NOTICE = Header(NoteKind.EDIT, form=NOTE), Header(NoteKind.NOTICE, form=NOTE)
_OPEN = State.OPEN  # a member's lookup is slow


class Call(NamedTuple):
    """The arguments of a `tap` or `publish`, other than the value."""

    name: str
    slot: int
    op: str
    device: str
    iteration: int | None
    wall_time: float | None
    step: int | None
    gated: bool
    urls: Sequence[str] | None
    waits: bool = True  # for room, if the publisher does


class _Stamp(NamedTuple):
    device: str
    step: int
    iteration: int
    wall_time: float
    flags: int
    waits: bool
    request: str | None
    spares_loop: bool  # the value is large, and the caller can await

    def entry(self, header: Header, seq: int, data: Bytes | RingSpan) -> Entry:
        return Entry(header, seq, self.step, self.iteration, self.wall_time, data, self.request)


class Emitter:
    def __init__(self, links: LinkSet) -> None:
        self._links, self._gates = links, links.gates
        self._waits = links.options.on_full == "wait"
        self._rush, self._copiers = NanRush(), links.copiers
        self._paused = PausedRequests(links.options.max_paused_requests)
        self.on_loop: OnLoop = lambda coroutine, errands=None: coroutine
        self.blocks = False  # whether `on_loop` does

    def try_fast(
        self,
        name: str,
        value: Any,
        slot: int,
        op: str,
        device: str,
        iteration: Any,
        step: Any,
        flags: int,
    ) -> bool:
        """Settles the commonest calls without a coroutine: a shut gate, a small array again.

        False if the call has to take the full path.
        """
        gates = self._gates
        try:
            key = gates.keys[name, slot, op]
        except (KeyError, TypeError):
            return False
        if key.version != gates.version or self._links.state is not _OPEN:
            return False
        if key.shut and not flags:
            return key.tapped and (slot != 0 or name in gates.quiet or op != IDENTITY)
        header, mode = key.last_header, key.fixed_mode
        if mode != VALUES and (mode is None or mode == BREAK or not flags & UNGATED):
            return False
        if header is None or type(value) is not np.ndarray or value.dtype is not key.last_dtype:
            return False
        if value.shape != header.shape or device != header.device:
            return False
        if iteration is None:
            iteration = -1
        elif type(iteration) is not int or not 0 <= iteration < 1 << 62:
            return False
        request = CURRENT.get().get(gates)
        if step is None:
            step = request.step if request else gates.step
        elif type(step) is not int or not 0 <= step < 1 << 62:
            return False
        now, rush = time.time(), self._rush
        is_searched = key.last_is_float and not (
            header.shape and rush.rest_from <= now < rush.rest_to
        )
        if is_searched and rush.finds_in_small(value) and rush.patience(key, step):
            return False
        outbox = self._links.live[0].outbox
        label = request.id if request else None
        return outbox.put(header, step, iteration, now, value.tobytes(), flags, label) > 0

    async def tap(self, call: Call, value: Any) -> Any:
        if self._links.state is not _OPEN:
            if self._links.state is State.NEW:
                self._links.warn(f"taps do nothing, because the publisher {State.NEW.value}")
            return value
        try:
            return await self._emit(call, value, strict=False)
        except Exception as error:
            self._give_up(call, error, self._links.live)
            return value

    async def publish(self, call: Call, value: Any) -> Any:
        self._links.check_open()
        return await self._emit(call, value, strict=True)

    def _give_up(self, call: Call, error: Exception, links: Sequence[Link]) -> None:
        self._links.warn(f"dropped a tap of {call.name!r:.200}: {error}")
        for link in links:
            link.outbox.drop(self._gates.now()[0])

    def _stamp(self, call: Call, strict: bool, value: object) -> _Stamp:
        if call.device != "":
            check_text("device", call.device)
        step, request = self._gates.now()
        if call.step is not None:
            step = check_index("step", call.step, 0, 62)
        number = -1 if call.iteration is None else check_index("iteration", call.iteration, 0, 62)
        seconds = time.time() if call.wall_time is None else call.wall_time
        if type(seconds) is not float and isinstance(seconds, Real):
            seconds = float(seconds)
        if type(seconds) is not float or not math.isfinite(seconds * 1e6):
            raise InvalidArgument(f"wall_time must be a number of seconds, not {seconds!r}")
        flags = STRICT * strict | UNGATED * (not call.gated)
        waits = strict or (self._waits and call.waits)
        spares_loop = not self.blocks and call.waits and is_large(value)
        return _Stamp(call.device, step, number, seconds, flags, waits, request, spares_loop)

    async def _emit(self, call: Call, value: Any, strict: bool) -> Any:
        key = self._gates.key_for_tap(call.name, call.slot, call.op, call.device, value)
        if key.shut and call.gated and not strict:
            return value
        stamp, sample = self._stamp(call, strict, value), Sample(value, strict)
        links = self._links.select(call.urls)
        if strict:
            if call.urls and not links:
                raise InvalidArgument(f"the publisher has none of the URLs {call.urls!r}")
            if not call.gated and stamp.spares_loop:
                await sample.load(self._copiers)
            if not call.gated:
                sample.array()  # a bad value is refused before any wait
        failure: Error | None = None
        may_be_edited = False
        rushed: list[Link] = []
        # First the URLs that need no wait, so that a dead or paused one holds up no other.
        for may_wait in (False, True):
            later = []
            for link in links:
                try:
                    if strict and not link.connected:
                        if not may_wait:
                            later.append(link)
                            continue
                        sample.prepare_to_wait()
                        await self.on_loop(link.ready())
                    gate = self._gates.key(call.name, call.slot, call.op).gates[link.position]
                    if may_be_edited and not may_wait and gate.may_break(stamp.step, stamp.request):
                        later.append(link)  # its condition is about the edited value
                        continue
                    result = await self._deliver(link, gate, key, sample, stamp, may_wait, rushed)
                except Error as error:
                    if strict:
                        failure = failure or error
                    else:
                        self._give_up(call, error, [link])
                else:
                    if result is None:
                        later.append(link)
                        may_be_edited |= gate.may_break(stamp.step, stamp.request)
                    else:
                        sample = result
            links = sorted(later, key=lambda link: not link.connected)
        if failure:
            raise failure
        if rushed and call.op != EVIDENCE:
            await self._rush_nan(key, rushed, stamp.step)
        return sample.value

    async def _rush_nan(self, key: Key, links: list[Link], step: int) -> None:
        seconds = self._rush.patience(key, step)
        if seconds:
            started = time.monotonic()
            with suppress(Closed):
                await self.on_loop(self._links.deliver(links, seconds))
            self._rush.waited(key, step, started)

    async def _deliver(
        self,
        link: Link,
        gate: Gate,
        key: Key,
        sample: Sample,
        stamp: _Stamp,
        may_wait: bool,
        rushed: list[Link],
    ) -> Sample | None:
        """The sample, edited or not; or None if that takes a wait which is not allowed yet.

        Adds the link to `rushed` if it has queued a NaN that could be delivered now.
        """
        strength = gate.fixed
        if stamp.spares_loop:
            if strength in (STATS, VALUES) and not (stamp.waits or link.outbox.has_room()):
                link.outbox.drop(stamp.step)
                return sample
            await self._work_ahead(gate, sample, stamp)
        if strength is None:
            strength = gate.decide(stamp.step, sample.stats, stamp.request)
        if stamp.flags & UNGATED:
            strength = max(strength, VALUES)
        if strength == BREAK and key.name.op == EVIDENCE:  # a copy: the job is not at this tensor
            strength = VALUES
        if strength == CLOSED:
            if sample.problem and gate.may_fire(stamp.step, stamp.request):
                self._notify_untestable(link, key, sample.problem)
            return sample
        if strength == BREAK and not may_wait:
            return None
        header, size = sample.describe(key.name, stamp.device, strength)
        enqueue = partial(self._enqueue, link, key, sample, header, size, stamp)
        while not (
            seq := await self._spare_loop(sample, enqueue) if stamp.spares_loop else enqueue()
        ):
            if not stamp.waits:
                link.outbox.drop(stamp.step)
                break
            if not may_wait:
                return None
            sample.prepare_to_wait()
            await self.on_loop(link.wait_for_room())
        if strength != BREAK:
            if seq and link.session.flushes_midway:
                search = partial(self._rush.finds_in, sample, header)
                try:
                    if await self._spare_loop(sample, search) if stamp.spares_loop else search():
                        rushed.append(link)
                except Closed:  # it is queued, and so counted
                    pass
            return sample
        with suppress(Closed):
            sample = await self._pause(link, gate, key, sample, header, seq, stamp)
        return sample

    def _spare_loop(self, sample: Sample, work: Callable[[], T]) -> Awaitable[T]:
        return sample.in_thread(self._copiers, work)

    async def _work_ahead(self, gate: Gate, sample: Sample, stamp: _Stamp) -> None:
        """Has the sample convert and summarize a large value, as far as this gate will ask."""
        triggers = [t for t in gate.triggers if t.applies(stamp.step, stamp.request)]
        # A device's stream belongs to the caller's thread, so its tensors are read there.
        if (triggers or stamp.flags & UNGATED) and not is_on_device(sample.value):
            await sample.load(self._copiers)
            if any(trigger.condition for trigger in triggers):
                await self._spare_loop(sample, sample.stats)

    async def _pause(
        self,
        link: Link,
        gate: Gate,
        key: Key,
        sample: Sample,
        header: Header,
        seq: int,
        stamp: _Stamp,
    ) -> Sample:
        """Waits at a breakpoint, and returns the sample or its edit."""
        result, errands = sample, Errands()

        def apply_edit(edit: Array) -> str | None:
            nonlocal result
            problem = key.read_only
            if not problem:
                try:
                    result = Sample(restore(sample.value, edit), bool(stamp.flags & STRICT))
                except Exception as error:  # the job's own types are at work here
                    problem = str(error) or repr(error)
            if problem:
                refusal = f"an edit of {header.name!r:.200} was not applied: {problem!s:.200}"
                self._notify(link, refusal)
                return refusal
            where = {"name": header.name, "slot": header.slot, "op": header.op}
            where["nonfinite"] = bool(summarize(edit).nonfinite)
            link.outbox.put_note(_EDIT, stamp.step, pack_note(where), stamp.request)
            return None

        copy = partial(sample.snapshot, header)
        entry = stamp.entry(
            header, seq, await self._spare_loop(sample, copy) if stamp.spares_loop else copy()
        )
        rules = gate.breaking_rules(stamp.step, sample.stats, stamp.request)
        skip = self._links.trap.on_skip_request
        at = Breakpoint(
            entry,
            rules,
            key.read_only,
            apply_edit=lambda edit: errands.run(partial(apply_edit, edit)),
            skip_update=partial(errands.run, partial(refusal_of, skip)) if skip else None,
        )
        request = self._gates.request()
        with self._paused.admitted(request, self.blocks) as refusal, suppress(Closed):
            if refusal:
                self._notify(link, refusal)
            else:
                sample.prepare_to_wait()
                pause = partial(link.session.pause, at)
                await self.on_loop(while_awaited(request, pause), errands)
        return result

    def _notify_untestable(self, link: Link, key: Key, problem: str) -> None:
        where = f"slot {key.name.slot} of {key.name.name!r:.200}"
        self._notify(link, f"no condition can fire on {where} ({problem})")

    def _notify(self, link: Link, text: str) -> None:
        if self._links.warn(f"{link.address.url}: {text}"):
            link.outbox.put_note(_NOTICE, self._gates.step, pack_note({"text": text}))

    def _enqueue(
        self, link: Link, key: Key, sample: Sample, header: Header, size: int, stamp: _Stamp
    ) -> int:
        """The entry's seq, or 0 if there is no room."""
        session, outbox, value = link.session, link.outbox, sample.value
        small = header.form == VALUE and size < SMALLEST
        if small and type(value) is np.ndarray and value.dtype in dtypes.PLAIN:
            key.last_header, key.last_dtype = header, value.dtype
            key.last_is_float = value.dtype.kind in "fc" and size > 0
        seq = 0
        try:
            if outbox.reserve(sample, size):
                data = sample.snapshot(header, session.ring)
                if sample.is_abandoned:  # the copy may be torn
                    if isinstance(data, RingSpan):
                        data.ring.release(data)
                    return 0
                if not session.accepts_any_entry:
                    session.check(stamp.entry(header, 0, data))
                when = stamp.step, stamp.iteration, stamp.wall_time
                seq = outbox.put(header, *when, data, stamp.flags, stamp.request, sample)
        finally:
            if not seq:
                outbox.unreserve(sample)
        return seq


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that blocks instead of suspending."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking tap suspended")
