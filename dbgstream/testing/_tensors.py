"""What a test's listener has received, and assertions about it."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._core.contents import COUNTING_OPS, NAN_COUNT, holds_no_numbers, reported_stats
from .._core.dtypes import Array
from .._core.errors import Closed, InvalidArgument
from .._core.events import NOT_DENSE, TensorEvent, check_seconds
from .._core.notes import NoteKind
from .._core.patterns import check_pattern, close_names, matcher
from .._core.refs import TensorRef, label, readings
from .._core.request_ids import request_pattern
from .._core.request_source import RequestSource
from .._core.selection import Selection, step_range
from .._core.source import Source
from .._core.stats import Stats
from .._core.vitals import GRADIENT_NORM, is_loss
from .._diagnose.symptoms.check import examine
from .._diagnose.why import why
from .._publish import SyncPublisher
from .._query.occurrences import counted_events
from ._publisher import DELIVERY_TIMEOUT
from ._snapshots import Snapshots

__tracebackhide__ = True

_POLL = 0.005
_LISTED = 20


class Tensors:
    """The `dbg_tensors` fixture. Every failure is an AssertionError that lists what did arrive.

    `filters` are those of `Recording.events`: run, rank, step, request, slot and op.
    """

    def __init__(
        self,
        source: Source,
        publishers: Sequence[SyncPublisher],
        snapshots: Snapshots,
        timeout: float,
        request: str | None = None,
    ) -> None:
        self._whole, self._request, self._publishers = source, request, publishers
        self._source = source if request is None else RequestSource(source, request)
        self._snapshots, self._timeout = snapshots, timeout

    def __getitem__(self, name: str) -> Array:
        """The latest value of `name`, `name:slot` or `name:slot:op`."""
        event = self._latest(name, values=True)
        if event is None:
            raise self._absent(f"no tensor named {name!r} has arrived", name)
        if event.value is None:
            raise AssertionError(f"{name!r} arrived without its value: {event.missing}")
        return event.value

    def __contains__(self, name: str) -> bool:
        return self._latest(name, values=False) is not None

    def __iter__(self) -> Iterator[str]:
        """The names that have arrived, in order."""
        self._flush()
        return iter({label(event): None for event in self._source.events(values=False)})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def request(self, id: object) -> "Tensors":
        """The same, narrowed to one request, or to those that match a pattern."""
        if id is None:
            raise InvalidArgument("the request is None: give an id or a pattern")
        pattern = request_pattern(id)
        return Tensors(self._whole, self._publishers, self._snapshots, self._timeout, pattern)

    @property
    def requests(self) -> list[str]:
        """The ids of the requests that tensors have arrived from, in order."""
        self._flush()
        events = self._source.events(values=False)
        return list({event.request: None for event in events if event.request})

    def events(self, pattern: str = "*", **filters: Any) -> list[TensorEvent]:
        """What has arrived so far, in order."""
        self._flush()
        return list(self._source.events(pattern, **filters))

    async def wait(
        self, pattern: str, *, timeout: float | None = None, **filters: Any
    ) -> TensorEvent:
        """The first match, whether it has already arrived or does so within `timeout`."""
        polls = self._polls(pattern, timeout, filters)
        while (event := next(polls)) is None:
            await asyncio.sleep(_POLL)
        return event

    def wait_sync(
        self, pattern: str, *, timeout: float | None = None, **filters: Any
    ) -> TensorEvent:
        """`wait` for plain tests."""
        polls = self._polls(pattern, timeout, filters)
        while (event := next(polls)) is None:
            time.sleep(_POLL)
        return event

    def assert_no_nan(self, pattern: str = "*", **filters: Any) -> None:
        """Infinities pass, since masks hold them."""
        self._assert_none("NaN", ("nan",), pattern, filters)

    def assert_finite(self, pattern: str = "*", **filters: Any) -> None:
        self._assert_none("NaN or infinity", ("nan", "pos_inf", "neg_inf"), pattern, filters)

    def assert_healthy(self, *, run: str | None = None, mute: str | Iterable[str] = ()) -> None:
        """Fails with the trap's finding or the symptoms, and if no training step was examined."""
        self._flush()
        examination = examine(self._source, run, mute=mute)
        if finding := why(self._source, run=run):
            raise AssertionError(str(finding))
        if examination.symptoms:
            raise AssertionError(str(examination))
        if not examination.judged:
            raise AssertionError(
                "no training step was examined: "
                "use attach(model, publisher, optimizer=optimizer, trap=True, vitals=True)"
            )
        for name in self._source.vital_names("*", run=run):
            if is_loss(name.name) or name.name == GRADIENT_NORM:  # there may be no trap
                series = self._source.vitals(name.name, run=name.run, rank=name.rank)
                for step, value in zip(series.steps, series.values, strict=True):
                    if not math.isfinite(value):
                        raise AssertionError(f"{name.name} is {value} at step {step}")

    def assert_snapshot(
        self,
        pattern: str = "*",
        *,
        rtol: float | None = None,
        atol: float | None = None,
        **filters: Any,
    ) -> None:
        """Compares with the values that `pytest --dbgstream-update` stored for this test."""
        self._require_all(pattern, filters)
        self._snapshots.check(lambda: self._source.events(pattern, **filters), rtol, atol)

    def _flush(self) -> None:
        for publisher in self._publishers:
            with suppress(Closed):  # closing has flushed it
                publisher.flush(DELIVERY_TIMEOUT)

    def _latest(self, text: str, values: bool) -> TensorEvent | None:
        self._flush()
        for name, slot, op in readings(text):
            for event in self._source.events(
                name=name, slot=slot, op=op, values=values, reverse=True, limit=1
            ):
                return event
        return None

    def _polls(
        self, pattern: str, timeout: float | None, filters: dict[str, Any]
    ) -> Iterator[TensorEvent | None]:
        """The first match or None, each time it is asked. Raises once the time is up."""
        check_pattern(pattern)
        seconds = self._timeout if timeout is None else timeout
        check_seconds("timeout", seconds)
        deadline = time.monotonic() + seconds
        while True:
            late = time.monotonic() >= deadline
            if late:
                self._flush()
            yield next(self._source.events(pattern, limit=1, **filters), None)
            if late:
                what = _selection(pattern, filters)
                raise self._absent(f"no tensor {what} arrived within {seconds:g} s", pattern)

    def _require_all(self, pattern: str, filters: dict[str, Any]) -> None:
        """An assertion about all tensors means nothing if there are none, or some were lost."""
        self._flush()
        if not any(event.stats for event in self._source.events(pattern, values=False, **filters)):
            self._require_readable(pattern, filters)
            raise self._absent(f"no tensor {_selection(pattern, filters)} has arrived", pattern)
        lost = sum(info.dropped + info.evicted_events for info in self._source.runs())
        if lost:
            raise AssertionError(
                f"{lost} tensors were dropped or evicted, and cannot be checked: "
                "watch fewer, or give the publisher on_full='wait'"
            )
        for note in self._source.notes(
            NoteKind.LOST, run=filters.get("run"), rank=filters.get("rank")
        ):
            raise AssertionError(
                f"run {note.run!r}, rank {note.rank} ended without closing its publisher, "
                "so its last tensors may be missing"
            )

    def _assert_none(
        self, what: str, counts: tuple[str, ...], pattern: str, filters: dict[str, Any]
    ) -> None:
        self._require_all(pattern, filters)
        lines, found = [], 0
        for event, stats in self._suspects(pattern, filters):
            if any(getattr(stats, count) for count in counts):
                found += 1
                if found <= _LISTED:
                    lines.append(
                        f"  {label(event)!r} at {_moment(event)}: {stats.nan} NaN, {stats.pos_inf}"
                        f" +inf, {stats.neg_inf} -inf in {event.dtype}{list(event.shape)}"
                    )
        if found > _LISTED:
            lines.append(f"  and {found - _LISTED} more")
        if lines:
            raise AssertionError("\n".join([f"{what} found, in order of arrival:", *lines]))
        self._require_readable(pattern, filters)
        if "pos_inf" in counts:
            self._require_more_than_nan_counts(pattern, filters)

    def _suspects(
        self, pattern: str, filters: dict[str, Any]
    ) -> Iterator[tuple[TensorEvent, Stats]]:
        """The events that may tell of a NaN or an infinity, with the statistics that they tell."""
        where = dict(filters)
        selection = Selection(pattern, steps=step_range(where.pop("step", None)), **where)
        for event in counted_events(self._source, replace(selection, nonfinite=True)):
            if event.stats and event.op not in COUNTING_OPS:
                yield event, event.stats
        for op in COUNTING_OPS:
            if selection.op in (None, op):
                for event in self._source.select(replace(selection, op=op)):
                    stats = reported_stats(event)
                    if stats is None:
                        raise AssertionError(f"cannot check {label(event)!r}: watch its values")
                    yield event, stats

    def _require_more_than_nan_counts(self, pattern: str, filters: dict[str, Any]) -> None:
        tensors = {TensorRef.of(e) for e in self._source.events(pattern, values=False, **filters)}
        covered = {(tensor.name, tensor.slot) for tensor in tensors if tensor.op != NAN_COUNT}
        for tensor in sorted(tensors):
            if (tensor.name, tensor.slot) not in covered:
                raise AssertionError(f"cannot check {label(tensor)!r}: it counts no infinities")

    def _require_readable(self, pattern: str, filters: dict[str, Any]) -> None:
        unreadable: dict[object, TensorEvent] = {}
        for event in self._source.events(pattern, values=False, **filters):
            tap = event.name, event.step, event.iteration, event.rank, event.device, event.dtype
            whole = unreadable.get((tap, event.slot - 1))
            if event.stats is None and not holds_no_numbers(event):
                unreadable[tap, event.slot] = event
            elif whole and NOT_DENSE in str(whole.missing):
                del unreadable[tap, whole.slot]  # these are its numbers, from an attached model
        for event in unreadable.values():
            raise AssertionError(f"cannot check {label(event)!r}: {event.missing}")

    def _absent(self, problem: str, pattern: str) -> AssertionError:
        arrived: dict[str, TensorEvent] = {}
        counts: Counter[str] = Counter()
        for event in self._source.events(values=False):
            arrived[label(event)] = event
            counts[label(event)] += 1
        names = {event.name for event in arrived.values()}
        offered = [name.name for name in self._source.names()]
        lines = [problem]
        if self._request:
            lines[0] += f" from the request {self._request!r}"
        if self._request and not arrived:
            ids = dict.fromkeys(e.request for e in self._whole.events(request="*", values=False))
            known = ", ".join(map(repr, list(ids)[:_LISTED])) or "none"
            return AssertionError(f"{lines[0]}\nthe requests that tensors came from: {known}")
        matches = matcher(pattern)
        silent = [name for name in offered if matches(name) and name not in names]
        similar = close_names(pattern, offered)
        if silent:
            lines.append(f"{silent[0]!r} is offered, but its gate was closed or it never ran")
        elif pattern in arrived and pattern not in names:
            event = arrived[pattern]
            lines.append(f"patterns leave out the slot: use {event.name!r}, slot={event.slot}")
        elif similar and not any(map(matches, names)):
            lines.append(f"did you mean {', '.join(map(repr, similar))}?")
        lines.append("these did arrive:" if arrived else "nothing has arrived")
        for name in sorted(arrived, key=lambda name: not matches(arrived[name].name))[:_LISTED]:
            last, number = arrived[name], counts[name]
            what = f"{last.dtype}{list(last.shape)}" if last.stats else last.missing
            lines.append(f"  {name!r}: {what}, {number} in all, the last at {_moment(last)}")
        if len(arrived) > _LISTED:
            lines.append(f"  and {len(arrived) - _LISTED} more names")
        return AssertionError("\n".join(lines))


def _moment(event: TensorEvent) -> str:
    return f"step {event.step}" + (f" of the request {event.request!r}" if event.request else "")


def _selection(pattern: str, filters: dict[str, Any]) -> str:
    narrowed = "".join(f", {name}={value!r}" for name, value in filters.items())
    return f"matching {pattern!r}{narrowed}"
