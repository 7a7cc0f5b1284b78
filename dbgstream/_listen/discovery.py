"""Connects to all of a user's listeners on this host."""

import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

import anyio

from .._core.errors import Error
from .._core.status import Status
from .._wire.addresses import Address
from .._wire.places import default_socket
from . import registry
from .remote import Remote

log = logging.getLogger("dbgstream")


@dataclass(frozen=True)
class Member:
    """A listener that answered, its status at that time, and its entry if it has one."""

    remote: Remote
    status: Status
    entry: registry.Entry | None = None

    @property
    def is_launch(self) -> bool:
        return self.entry is not None and self.entry.run is not None

    @property
    def directory(self) -> str | None:
        """Of its recording or its history. A listener of release 0.1 tells only the first."""
        return self.status.directory or self.status.record


async def join(stack: AsyncExitStack, remote: Remote) -> Member:
    await stack.enter_async_context(remote)
    return Member(remote, await remote.status())


async def join_all(
    stack: AsyncExitStack, make: Callable[[str], Remote], timeout: float
) -> list[Member]:
    """Those that answer within `timeout`. If none does, raises why the default one did not."""
    entries = registry.entries()
    usual = str(default_socket())
    candidates: dict[str, registry.Entry | None] = {usual: None}
    candidates |= {entry.reachable_socket: entry for entry in entries}
    remotes = {path: make(Address("unix", path=path).url) for path in candidates}
    if len(remotes) == 1:
        member = await join(stack, remotes[usual])
        return [Member(member.remote, member.status, candidates[usual])]

    statuses: dict[str, Status] = {}
    errors: dict[str, Error] = {}

    async def ask(path: str) -> None:
        try:
            statuses[path] = (await join(stack, remotes[path])).status
        except Error as error:
            errors[path] = error

    # Side by side, so that a job that is suspended does not hide the others.
    with anyio.move_on_after(timeout):
        async with anyio.create_task_group() as tasks:
            for path in remotes:
                tasks.start_soon(ask, path)
    for path, entry in candidates.items():
        if path in errors and entry:
            registry.forget(entry)
        elif path not in errors and path not in statuses:
            name = entry.run if entry and entry.run else path
            log.warning("dbgstream: the listener of %s does not answer, and is left out", name)
    members = [
        Member(remotes[path], statuses[path], entry)
        for path, entry in candidates.items()
        if path in statuses
    ]
    if not members:
        raise errors.get(usual) or remotes[usual].silence(timeout)
    return _each_job_once(members)


def _each_job_once(members: list[Member]) -> list[Member]:
    """A job that also sends to `serve` is reached there, or it would be paused twice."""
    shared = {url for member in members if not member.is_launch for url in member.status.urls}
    return [m for m in members if m.entry is None or shared.isdisjoint(m.entry.also)]
