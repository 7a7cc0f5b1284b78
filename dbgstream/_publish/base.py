"""What the async and the blocking publisher share: the methods that never wait."""

from collections.abc import Coroutine, Iterable, Mapping
from functools import partial
from ssl import SSLContext
from typing import Any, TypeVar

from .._core import limits
from .._core.errors import Closed, Error, LimitExceeded
from .._core.events import IDENTITY, Name, check_index, check_text
from .._core.notes import NoteKind
from .._core.request_ids import request_id
from .._launch import identity
from .._wire.addresses import check_token
from .._wire.native.entries import NOTE, Header, pack_note
from .._wire.tfdbg.metadata import core_metadata
from .adapter import Adapter
from .emitter import Emitter
from .link import Link
from .links import LinkSet, State
from .options import OnFull, Options, Protocol, Urls, parse_urls
from .outbox import Counters
from .requests import Request, call_in

T = TypeVar("T")
_RUN = Header(NoteKind.RUN, form=NOTE)


class BasePublisher:
    _MAX_PAUSED_REQUESTS = 16

    def __init__(
        self,
        urls: Urls = None,
        *,
        run: str | None = None,
        rank: int | None = None,
        connect_timeout: float = 30,
        close_timeout: float = 5,
        break_timeout: float = 300,
        max_bytes: int = 64 * limits.MIB,
        on_full: OnFull = "drop",
        protocol: Protocol = "auto",
        token: str | None = None,
        ssl: SSLContext | None = None,
        shared_memory: bool = True,
        max_file_bytes: int = 10 * limits.GIB,
        max_paused_requests: int | None = None,
    ) -> None:
        if max_paused_requests is None:
            max_paused_requests = self._MAX_PAUSED_REQUESTS
        self._options = Options(
            run=identity.default_run(rank) if run is None else run,
            rank=identity.default_rank() if rank is None else rank,
            launch=identity.default_launch(run, rank),
            connect_timeout=connect_timeout,
            close_timeout=close_timeout,
            break_timeout=break_timeout,
            max_bytes=max_bytes,
            on_full=on_full,
            protocol=protocol,
            token=None if token is None else check_token(token),
            ssl=ssl,
            shared_memory=shared_memory,
            max_file_bytes=max_file_bytes,
            max_paused_requests=max_paused_requests,
        )
        self._links = LinkSet(parse_urls(urls), self._options)
        self._gates = self._links.gates
        self._quiet = self._gates.quiet
        self._emitter = Emitter(self._links)
        self.adapter = Adapter(self._links, self._emitter, self._call)
        self._runs_begun = 0
        self._last_run: object = None

    @property
    def urls(self) -> tuple[str, ...]:
        return self._links.urls

    @property
    def run(self) -> str:
        return self._options.run

    @property
    def rank(self) -> int:
        return self._options.rank

    @property
    def current_step(self) -> int:
        """Inside a request, that request's."""
        return self._gates.now()[0]

    @property
    def current_request(self) -> str | None:
        """The id of the request that the calling task or thread is in."""
        return self._gates.now()[1]

    @property
    def connected(self) -> bool:
        """Whether some URL has a listener now, or is a directory."""
        return bool(self._links.connected())

    @property
    def gate_epoch(self) -> int:
        """Answers of `is_open` can be cached by it: it differs whenever, and wherever, they may.

        Requests that the rules treat alike have the same.
        """
        request = self._gates.request()
        return self._gates.epoch_of(request) if request else self._gates.epoch

    def is_open(self, name: str, slot: int = 0, op: str = IDENTITY, url: str | None = None) -> bool:
        """Whether a tap could send something here and now. Lets a caller skip a costly copy."""
        try:
            key = self._gates.key(name, slot, op)
        except Error as error:
            self._links.warn(f"{name!r:.200} cannot be tapped: {error}")
            return False
        if key.shut:
            return False
        now = self._gates.now()
        return any(key.gates[link.position].may_fire(*now) for link in self._links.select(url))

    def step(self, n: int | None = None) -> None:
        """Goes to the next step, or to step `n`. Inside a request it does nothing."""
        self._gates.set_step(n)

    def request(self, id: object = None) -> Request:
        """For `with`: gives this task, and the tasks and threads it starts, a step and a label.

        Any `id` is taken as text, and shortened past 256 bytes. Without one, a new one is made.
        """
        return self._gates.new_request(request_id(id))

    def counters(self, url: str | None = None) -> Counters:
        """Summed over all URLs, or for one."""
        return self._links.counters(url)

    def declare(self, names: Iterable[Name], *, graph: bytes | None = None) -> None:
        """Offers names before their first tap. `graph` is their serialized GraphDef."""
        devices = {self._gates.declare(name).name.device: None for name in names}
        if graph and len(graph) > limits.GRAPH_BYTES:
            raise LimitExceeded(f"the graph is past the graph size limit {limits.GRAPH_BYTES}")
        for device in devices or [""]:
            if graph and graph != self._gates.graphs.get(device):
                self._gates.graphs = {**self._gates.graphs, device: bytes(graph)}
                data = pack_note({"device": device}, graph)
                self._links.send_note(NoteKind.GRAPH, data, about=device)

    def note(
        self, kind: str, data: Mapping[str, Any], blob: bytes = b"", step: int | None = None
    ) -> None:
        """Sends a `Note`, whatever the gates are. Like a tap, it never raises or waits."""
        try:
            check_text("a note's kind", kind)
            step = None if step is None else check_index("step", step, 0, 62)
            packed = pack_note(data, bytes(blob))
            describes_job = kind in (NoteKind.NOTICE, NoteKind.MODULES)
            send = partial(self._links.send_note, kind, packed, step)
            if kind == NoteKind.TRAP and step is not None:
                call_in(self._gates.requests_at(step), send)
            else:
                send(repr(data) if describes_job else None)
        except Exception as error:
            self._links.warn(f"dropped a note of kind {kind!r:.200}: {error}")

    def scalar(self, name: str, value: object, step: int | None = None) -> None:
        """Adds a number, or a tensor of one element, to the vitals. Never raises.

        It does not wait for a listener, but it does for the device of a tensor, as `item()` would.
        """
        if self._links.state is State.OPEN:
            self._links.vitals.add_scalar(name, value, self.current_step if step is None else step)

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Blocks until the senders' loop has run `coroutine`, where that is another thread's."""
        coroutine.close()
        raise Closed("an async publisher cannot block")

    def _announce_run(
        self, feeds: Iterable[str], fetches: Iterable[str], targets: Iterable[str]
    ) -> dict[Link, int]:
        """Returns the links whose gates depend on this run's metadata, with its seq."""
        self._links.check_open()
        run = {"input_names": [*feeds], "output_names": [*fetches], "target_nodes": [*targets]}
        is_new, self._last_run = run != self._last_run, run
        self._runs_begun += 1
        told = [link for link in self._links.connected() if is_new or link.session.wants_every_run]
        if not (is_new or told):
            return {}
        step, request = self._gates.now()
        data = pack_note(core_metadata(step, {"session_run_index": self._runs_begun - 1, **run}))
        self._links.retain_note(_RUN, "", data)
        seqs = {link: link.outbox.put_note(_RUN, step, data, request) for link in told}
        return {link: seq for link, seq in seqs.items() if link.session.wants_every_run}
