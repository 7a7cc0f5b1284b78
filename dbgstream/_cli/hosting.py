"""The listener, the folder and the page of one launch, for `run` and `attach`.

Nothing here may keep a job from starting: each step that fails, in whatever way, says what to
do about it, and the launch goes on with what is left.
"""

import os
import re
import secrets
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import anyio

from .._core.errors import Error, InvalidArgument, Unavailable
from .._core.rules import ActiveRule, Rule, rule_fields
from .._listen import Client, Listener, registry
from .._wire.addresses import Address, chosen_url, parse_urls, stored_token
from .._wire.places import default_socket
from .link import page_line
from .sources import RUNS
from .terminal import warn

_ANSWER_SECONDS = 5


@dataclass(frozen=True)
class Launch:
    run: str
    id: str
    # As the user gave them: --record, --url and --watch.
    record: Path | None
    url: str | None
    rules: list[Rule]
    # True of `attach`, which leaves the job to any listener that is there.
    leaves_job: bool = False


@dataclass
class Hosting:
    """Where a launch's data goes."""

    # Every listener that the job sends to, the one that holds its result first.
    urls: list[str] = field(default_factory=list)
    listener: Listener | None = None
    # The launch's own recording, and the directory that holds it among others.
    folder: Path | None = None
    root: Path | None = None
    # The lasting listener that records the launch, if it has no folder.
    service: str | None = None

    def reading_options(self) -> list[str]:
        """What a command needs to find the result, here or in a shell with no DBGSTREAM_URL."""
        if self.service:
            is_found = self.service == _usual_address().url and not chosen_url()
            return [] if is_found else ["--url", self.service]
        is_found = self.root == RUNS and not chosen_url()
        return [] if is_found else ["--record", str(self.root)]


@asynccontextmanager
async def hosted(launch: Launch) -> AsyncIterator[Hosting]:
    async with AsyncExitStack() as stack:
        hosting = Hosting()
        vacant = None
        for address, is_named in _destinations(launch.url):
            if address.scheme == "file":
                hosting.urls.append(address.url)
                continue
            try:
                await _use_service(stack, launch, hosting, address)
            except Unavailable:
                if is_named and not vacant and _can_stand_in(address):
                    vacant = address
                elif is_named:
                    warn(f"dbgstream: {address.url} does not answer; the job will keep trying it.")
                    hosting.urls.append(address.url)
            except Exception as error:
                warn(f"dbgstream: not sending to {address.url}: {error}")
        if not hosting.service:
            await _listen(stack, launch, hosting, vacant)
        yield hosting
        try:
            await stack.aclose()
        except Exception as error:  # the job's exit code matters more
            warn(f"dbgstream: the recording may lack its end: {error}")


def _can_stand_in(address: Address) -> bool:
    """Not on the socket of `serve`, which must be able to come back."""
    return address.is_local and address.scheme != "grpcs" and address.path != str(default_socket())


def _destinations(url: str | None) -> list[tuple[Address, bool]]:
    """Other listeners to send to, and whether the user has named each."""
    if url is not None:
        return [(address, True) for address in parse_urls(url)]
    if chosen := chosen_url():
        try:
            return [(address, True) for address in parse_urls(chosen)]
        except InvalidArgument as error:
            warn(f"dbgstream: ignoring DBGSTREAM_URL: {error}")
    return [(_usual_address(), False)]


def _usual_address() -> Address:
    return Address("unix", path=str(default_socket()))


async def _use_service(
    stack: AsyncExitStack, launch: Launch, hosting: Hosting, address: Address
) -> None:
    """Sends to the listener at `address` too, or to it alone if it has a lasting recording."""
    with anyio.move_on_after(_ANSWER_SECONDS) as scope:
        client = await stack.enter_async_context(Client(address.url))
        status = await client.status()
    if scope.cancelled_caught:
        raise Unavailable
    for entry in registry.entries():
        if entry.run and Address("unix", path=entry.socket).url in status.urls:
            raise InvalidArgument(f"that is the listener of {entry.run}, and ends with it")
    for rule in launch.rules:
        ours = replace(rule, run=launch.run)
        active = await client.watch(**rule_fields(ours))
        if not launch.leaves_job:
            stack.push_async_callback(_unwatch, client, active)
    lasts = status.record and not status.record_error
    if (lasts or launch.leaves_job) and not (launch.record or hosting.service):
        hosting.service = address.url
        hosting.urls.insert(0, address.url)
    else:
        hosting.urls.append(address.url)


async def _unwatch(client: Client, rule: ActiveRule) -> None:
    # The listener may have gone, and the program's exit code matters more.
    with suppress(Error), anyio.move_on_after(_ANSWER_SECONDS):
        await client.unwatch(rule)


async def _listen(
    stack: AsyncExitStack, launch: Launch, hosting: Hosting, vacant: Address | None
) -> None:
    await _make_folder(launch, hosting)
    own = None
    if vacant:
        try:
            own = await _start_listener(stack, launch, hosting, vacant)
        except Exception as error:
            warn(f"dbgstream: {error}. This launch takes a socket of its own.")
    try:
        listener, entry = own or await _start_listener(stack, launch, hosting, None)
    except Exception as error:
        warn(f"dbgstream: nothing will be recorded: {error}.")
        warn("Set DBGSTREAM_HOME to a short path that you can write to.")
        hosting.folder = None
        return
    hosting.listener = listener
    hosting.urls.insert(0, listener.urls[-1])
    if hosting.folder:
        warn(f"dbgstream: recording the run {launch.run} to {hosting.folder}")
    if link := await _serve_page(stack, listener, hosting.root):
        stack.enter_context(registry.announced(replace(entry, page=link)))
        warn("dbgstream: page at ", *page_line(link, sys.stderr))


def _here() -> str | None:
    with suppress(OSError):  # it may have been deleted
        return os.getcwd()
    return None


async def _make_folder(launch: Launch, hosting: Hosting) -> None:
    from .._store import begin_launch

    # No other launch or host can come up with this name, so no two ever share an index.
    words = [launch.run[:80], socket.gethostname().partition(".")[0], secrets.token_hex(3)]
    if launch.id not in launch.run:
        words.insert(1, time.strftime("%m%d-%H%M%S"))
    name = re.sub(r"[^\w-]", "_", "-".join(words), flags=re.ASCII)

    async def begin(root: Path) -> None:
        await anyio.to_thread.run_sync(begin_launch, root, root / name, launch.run, launch.id)
        hosting.root, hosting.folder = root, root / name

    root = launch.record or RUNS
    try:
        await begin(root)
    except Exception as error:
        warn(f"dbgstream: cannot record to {root}: {error}. Choose a place with --record DIR.")
        with suppress(Exception):
            await begin(Path(tempfile.mkdtemp(prefix="dbgstream-runs-")))


async def _start_listener(
    stack: AsyncExitStack, launch: Launch, hosting: Hosting, address: Address | None
) -> tuple[Listener, registry.Entry]:
    """On a socket of the launch's own, and at `address` if there is one."""
    port, host, token = None, "127.0.0.1", None
    if address and address.scheme == "grpc":
        port, host = address.port, address.host
        token = os.environ.get("DBGSTREAM_TOKEN") or stored_token(create=True)
    async with AsyncExitStack() as attempt:
        if address and address.scheme == "unix":
            path = Path(address.path)
        else:
            path = registry.new_socket()
            attempt.callback(registry.remove_socket, path)
        listener = Listener(
            port, host, socket=path, record=hosting.folder, rules=launch.rules, token=token
        )
        # Before it listens, so that no other launch can take it for a lasting listener.
        entry = registry.Entry(
            os.getpid(), str(path), None, launch.run, _here(), tuple(hosting.urls)
        )
        if not attempt.enter_context(registry.announced(entry)):
            warn(f"dbgstream: commands will find this job only with --url {path}")
        await attempt.enter_async_context(listener)
        stack.push_async_exit(attempt.pop_all())
    return listener, entry


async def _serve_page(stack: AsyncExitStack, listener: Listener, root: Path | None) -> str | None:
    """On the usual port, else on any, else not at all."""
    from .._web import serve_page

    try:
        try:
            return await stack.enter_async_context(serve_page(listener, record=root))
        except Unavailable:
            return await stack.enter_async_context(serve_page(listener, port=0, record=root))
    except Exception as error:
        warn(f"dbgstream: {error}")
        return None
