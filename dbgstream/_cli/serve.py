"""`serve`: a listener and its page, until a signal stops them."""

import asyncio
import errno
import functools
import logging
import os
import signal
import ssl
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import anyio
from anyio.abc import TaskStatus
from typer import Option

from .._core import arrays
from .._core.errors import InvalidArgument, Unavailable
from .._core.events import TensorEvent
from .._core.limits import GIB
from .._core.patterns import PatternIndex
from .._core.rules import Rule
from .._core.wording import counted
from .describe import EventLines
from .link import page_line, shown_link
from .options import Json, MaxSize, path_option, whole
from .outlet import Outlet, OutletHandler
from .terminal import Line, json_line, render

if TYPE_CHECKING:
    from .._listen import Listener

logger = logging.getLogger("dbgstream")

_HISTORY_BYTES = GIB


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


def _port(flag: str, text: str) -> Any:
    return whole(flag, f"{text} 0 picks a free one.", highest=65535)


async def serve(
    watch: Annotated[
        list[str] | None,
        Option(
            "--watch",
            metavar="PATTERN",
            help="Open these tensors' values and print them. Repeatable.",
        ),
    ] = None,
    record: Annotated[
        Path | None,
        path_option(
            "--record", "DIR", "Keep what arrives here. Without it, history ends with the listener."
        ),
    ] = None,
    max_size: MaxSize = None,
    host: Annotated[
        str, Option("--host", metavar="HOST", help="The address for gRPC.")
    ] = "127.0.0.1",
    port: Annotated[int, _port("--port", "The port for gRPC.")] = 6064,
    socket: Annotated[
        Path | None,
        path_option(
            "--socket", "PATH", "The unix socket. Default: the one that jobs and commands try."
        ),
    ] = None,
    http_host: Annotated[
        str, Option("--http-host", metavar="HOST", help="The address for the page.")
    ] = "127.0.0.1",
    http_port: Annotated[int, _port("--http-port", "The port for the page.")] = 6065,
    no_web: Annotated[
        bool, Option("--no-web", help="Serve no page, HTTP health route or metrics.")
    ] = False,
    token: Annotated[
        str | None,
        Option(
            "--token",
            metavar="TOKEN",
            envvar="DBGSTREAM_TOKEN",
            help="What TCP clients must present. Default: one kept in a private file.",
        ),
    ] = None,
    tls_cert: Annotated[
        Path | None,
        path_option("--tls-cert", "FILE", "Serve grpcs:// and https:// with this PEM certificate."),
    ] = None,
    tls_key: Annotated[
        Path | None, path_option("--tls-key", "FILE", "Its private key, if in a file of its own.")
    ] = None,
    allow_tensorflow: Annotated[
        bool,
        Option(
            "--allow-tensorflow",
            help="Admit TensorFlow, which has no token, from other users and hosts.",
        ),
    ] = False,
    break_timeout: Annotated[
        float,
        Option(
            "--break-timeout",
            metavar="SECONDS",
            help="Release a paused job after this long.",
        ),
    ] = 300,
    log_level: Annotated[
        LogLevel, Option("--log-level", case_sensitive=False, help="What to log on stderr.")
    ] = LogLevel.info,
    as_json: Json = False,
) -> None:
    """Start a listener and its web page."""
    from .._listen import Listener, registry
    from .._store.eviction import check_cap
    from .._wire.addresses import stored_token
    from .._wire.places import default_socket

    check_cap(max_size)
    rules = [Rule(pattern.strip(), "values") for pattern in watch or ()]
    socket = (socket or default_socket()).absolute()
    listener = Listener(
        port,
        _bare(host),
        socket=socket,
        record=record,
        record_max_bytes=max_size if record else None,
        history=0 if record else max_size or _HISTORY_BYTES,
        rules=rules,
        token=token or stored_token(create=True),
        ssl=_tls(tls_cert, tls_key),
        allow_tensorflow=allow_tensorflow,
        break_timeout=break_timeout,
    )
    with stop_signals() as stop, _logging(log_level), closing(_Screen(as_json)) as screen:
        # The listener closes first, so that the last tensors are still printed.
        async with anyio.create_task_group() as tasks, AsyncExitStack() as stack:
            link = None
            with _hint(
                "Is `dbgstream serve` running already? "
                "A second needs its own --port, --socket and --http-port."
            ):
                await stack.enter_async_context(listener)
                if rules:
                    await tasks.start(screen.follow, listener, rules)
            if not no_web:
                from .._web import serve_page

                page = serve_page(
                    listener, _bare(http_host), http_port, certfile=tls_cert, keyfile=tls_key
                )
                with _hint("Choose another --http-port, or pass --no-web."):
                    link = await stack.enter_async_context(page)
            stack.enter_context(registry.announced(registry.Entry(os.getpid(), str(socket), link)))
            screen.announce(listener, link, record)
            _warn_if_exposed(listener)
            await stop.wait()
            logger.info("stopping")


def _bare(host: str) -> str:
    bare = host.strip().removeprefix("[").removesuffix("]")
    if not bare:  # an unset shell variable must not mean every interface
        raise InvalidArgument("the host is empty: name an address, such as 127.0.0.1")
    return bare


def _tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key:
            raise InvalidArgument("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise InvalidArgument(
            f"cannot load a PEM certificate from {certificate} and its key from "
            f"{key or 'the same file'}: {error.strerror}"
        ) from None
    context.set_alpn_protocols(["h2"])
    return context


def _warn_if_exposed(listener: "Listener") -> None:
    from .._wire.addresses import parse_url

    address = parse_url(listener.url)
    if address.scheme == "grpc" and not address.is_local:
        logger.warning("without --tls-cert, tensors and the token cross the network unencrypted")


@contextmanager
def _hint(text: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        # The page's error has no cause, and its hint fits any.
        cause = error.__cause__
        if not isinstance(cause, OSError) or cause.errno in (errno.EADDRINUSE, errno.EAGAIN):
            error.add_note(text)
        raise


@contextmanager
def stop_signals() -> Iterator[asyncio.Event]:
    """An event that Ctrl-C, SIGTERM and a closing terminal set."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    for number in numbers:
        loop.add_signal_handler(number, stop.set)
    try:
        yield stop
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)


@contextmanager
def _logging(level: LogLevel) -> Iterator[None]:
    outlet = Outlet(sys.stderr, lambda count: f"skipped {counted(count, 'log line')}")
    outlet.start()
    handler = OutletHandler(outlet)
    logging.basicConfig(
        handlers=[handler], format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S"
    )
    handler.setLevel(level.upper())
    logger.setLevel(level.upper())
    with closing(outlet):
        yield


class _Screen:
    """What `serve` prints on stdout: its addresses, then the watched tensors."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._lines = EventLines()
        self._outlet = Outlet(sys.stdout, self._skipped)

    def announce(self, listener: "Listener", link: str | None, record: Path | None) -> None:
        lines: list[Line] = [["Listening on ", (url, "bold")] for url in listener.urls]
        if link:
            lines.append(["Page at ", *page_line(link, sys.stdout)])
        if record:
            lines.append(["Recording to ", os.fspath(record)])
        data = {
            "urls": listener.urls,
            "page": link and shown_link(link, sys.stdout),
            "record": record,
        }
        self._outlet.start(json_line(data) if self._as_json else _text(lines))

    async def follow(
        self, listener: "Listener", rules: list[Rule], *, task_status: TaskStatus[None]
    ) -> None:
        index = PatternIndex((rule.pattern, True) for rule in rules)
        # This loop never waits for anything else, so the listener never waits for it.
        async with listener.subscribe("*", on_full="wait") as events:
            task_status.started()
            async for event in events:
                if any(index.find(event.name)):
                    size = 0 if event.value is None else arrays.stored_size(event.value)
                    self._outlet.offer(functools.partial(self._format, event), size)

    def close(self) -> None:
        if count := self._outlet.close():
            logger.warning("%s received but not printed before the end", counted(count, "tensor"))

    def _format(self, event: TensorEvent) -> str:
        return json_line(event) if self._as_json else _text(self._lines(event))

    def _skipped(self, count: int) -> str:
        if self._as_json:
            return json_line({"skipped": count})
        return f"({counted(count, 'tensor')} received but not printed: the terminal fell behind)"


def _text(lines: list[Line]) -> str:
    return "\n".join(render(line, sys.stdout) for line in lines)
