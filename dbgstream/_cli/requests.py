"""`ls --requests`: the newest requests that have recorded tensors."""

from collections.abc import Iterator
from dataclasses import replace

from .._core.errors import NotFound
from .._core.events import RequestInfo
from .._core.selection import Selection
from .._core.source import Source
from .._query.questions import AskRequests, ask
from .describe import BAD, NAME
from .terminal import Line, print_json, print_table, warn

_SHOWN, _PAGE = 40, 1000


def print_requests(source: Source, wanted: Selection, everything: bool, as_json: bool) -> None:
    if everything or as_json:
        requests, has_more = list(_all_requests(source, wanted)), False
    else:
        page = ask(source, AskRequests(replace(wanted, limit=_SHOWN)))
        requests, has_more = page.requests, page.next_before is not None
    if as_json:
        print_json(requests)
    if not requests:
        raise no_such_request(str(wanted.request))
    if not as_json:
        print_table(["REQUEST", ">RANK", ">STEP", ">TENSORS", ">NOT FINITE"], map(_row, requests))
        older = " These are the newest; --all lists the rest." if has_more else ""
        warn(f"This is about the run {requests[0].run!r}.{older}")


def no_such_request(pattern: str) -> NotFound:
    error = NotFound(f"no recorded tensor is of a request that matches {pattern!r}")
    error.add_note("A request leaves none while its gates are closed: see `dbgstream watch`.")
    return error


def _all_requests(source: Source, wanted: Selection) -> Iterator[RequestInfo]:
    wanted = replace(wanted, limit=_PAGE)
    while True:
        page = ask(source, AskRequests(wanted))
        yield from page.requests
        if page.next_before is None:
            return
        wanted = replace(wanted, run=page.requests[0].run).at(range(page.next_before))


def _row(info: RequestInfo) -> Line:
    rank = str(info.rank) if info.rank else ""
    bad = (f"{info.nonfinite:,}", BAD) if info.nonfinite else ""
    return [(info.request, NAME), rank, str(info.step), f"{info.events:,}", bad]
