"""Where a command gets its data: a live listener, or recordings."""

import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from pathlib import Path
from ssl import SSLCertVerificationError
from typing import TYPE_CHECKING, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from .._core.errors import InvalidArgument, RecordingError, Unauthorized, Unavailable
from .._core.paths import RUNS as RUNS
from .._store import Recording, launch_folders
from .._wire.addresses import chosen_url
from .terminal import warn

if TYPE_CHECKING:
    from .._listen import Client
    from .._listen.discovery import Member
    from .._listen.live_source import LiveSource

T = TypeVar("T")


@asynccontextmanager
async def connect(url: str | None, token: str | None) -> AsyncIterator["Client"]:
    """A client whose failure to connect says what to do about it."""
    from .._listen import Client

    async with AsyncExitStack() as stack:
        try:
            client = await stack.enter_async_context(Client(url, token=token))
        except Unavailable as error:
            if isinstance(error.__cause__, SSLCertVerificationError):
                error.add_note("To trust a private authority, name its file in SSL_CERT_FILE.")
            else:
                error.add_note(
                    "Start a job with `dbgstream run` or a listener with `dbgstream serve`, "
                    "or name a listener with --url."
                )
            raise
        except Unauthorized as error:
            error.add_note("Set DBGSTREAM_TOKEN to the listener's token, or pass --token.")
            raise
        yield client


@contextmanager
def open_source(
    records: Sequence[Path] | None, url: str | None, token: str | None, *, everywhere: bool = False
) -> Iterator["Recording | LiveSource"]:
    """The recordings if there are any, else the listener at `url`.

    With neither, the user's live jobs and what `run` has recorded here, as one. Where this
    directory has launches of its own, those started elsewhere count only with `everywhere`:
    an answer about "the run" must not be about an unrelated job.
    """
    if records and url:
        raise InvalidArgument("give either --record or --url, not both")
    with ExitStack() as stack:
        if records:
            yield stack.enter_context(Recording(*records))
            return
        from .._listen.live_source import LiveSource

        portal = stack.enter_context(start_blocking_portal())
        is_named = url is not None or chosen_url() is not None
        source: Recording | LiveSource
        try:
            client = stack.enter_context(entered(portal, connect(url, token)))
        except Unavailable as error:
            if is_named or not RUNS.is_dir():
                directory = RUNS if RUNS.is_dir() else "DIR"
                error.add_note(f"To read a recording instead, pass --record {directory}")
                raise
            warn(f"No listener is running; reading {RUNS}.")
            source = stack.enter_context(Recording(RUNS))
        else:
            source = LiveSource(portal, client, beside=None if is_named else RUNS)
            if not is_named:
                _choose_launches(source, everywhere)
        yield source


def recorded_directories() -> list[Path]:
    """Where the user's live jobs are recorded, and what `run` has recorded here."""
    with open_source(None, None, None, everywhere=True) as source:
        if isinstance(source, Recording):
            return [RUNS]
        members = source.members
    live = [Path(each.directory) for each in members if each.directory]
    live = [directory for directory in live if directory.is_dir()]
    if not live and not RUNS.is_dir():
        raise RecordingError("no listener keeps a recording on this machine: name a directory")
    services = [member for member in members if not member.is_launch]
    if services:  # one of them may hold a launch that is recorded here too
        return list(dict.fromkeys(path.resolve() for path in live + _folders_beside(services)))
    elsewhere = [directory for directory in live if directory.parent != RUNS.resolve()]
    return [RUNS] * RUNS.is_dir() + elsewhere


def _choose_launches(source: "LiveSource", everywhere: bool) -> None:
    members = source.members
    services = [member for member in members if not member.is_launch]
    folders = _folders_beside(services)
    elsewhere = [member for member in members if member.is_launch and not _is_from_here(member)]
    has_own = folders or len(services) + len(elsewhere) < len(members)
    if has_own and elsewhere and not everywhere:
        members = [member for member in members if member not in elsewhere]
        names = ", ".join(member.entry.run or "" for member in elsewhere if member.entry)
        warn(f"Reading this directory's launches. For another, pass --run: {names}.")
    if folders or members != source.members:
        source.read_from(members, folders)


def _is_from_here(member: "Member") -> bool:
    started_here = member.entry is not None and member.entry.working_directory == os.getcwd()
    record = member.status.record
    return started_here or (record is not None and Path(record).parent == RUNS.resolve())


def _folders_beside(services: Sequence["Member"]) -> list[Path]:
    """This directory's launches, but for those whose every rank a lasting listener holds too."""

    def ranks(directory: Path | str) -> set[tuple[str, int | None]]:
        with Recording(directory) as recording:
            runs = recording.runs()
        # None stands for the launch itself, which may have sent nothing.
        return {(info.full_name, rank) for info in runs for rank in (None, *info.ranks)}

    if not RUNS.is_dir():
        return []
    try:
        folders = launch_folders(RUNS)
        kept = [member.directory for member in services if member.directory]
        held = {rank for directory in kept for rank in ranks(directory)}
        return [folder for folder in folders if not (held and ranks(folder) <= held)]
    except RecordingError as error:
        warn(f"Leaving out {RUNS}: {error}")
        return []


@contextmanager
def entered(portal: BlockingPortal, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    """`async with`, from the main thread, whose exceptions (Ctrl-C too) stay out of the loop."""
    wrapped = portal.wrap_async_context_manager(manager)
    value = wrapped.__enter__()
    try:
        yield value
    finally:
        wrapped.__exit__(None, None, None)
