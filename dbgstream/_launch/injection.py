"""Has a running process execute our start-up file, through `sys.remote_exec`."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import psutil

from .._core.errors import Error, InvalidArgument, Unauthorized, Unavailable, Unsupported
from .._wire import places, tasks

_SOURCE = Path(__file__).parent / "startup" / "attach.py"
_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 5
_INSTEAD = "Or start the job with `dbgstream run`."


def find_job(pid: int) -> list[psutil.Process]:
    """The process, or the workers if it is torchrun. Raises if it cannot be attached to."""
    if not hasattr(sys, "remote_exec"):
        raise Unsupported(
            "attaching needs Python 3.14 or later, in the job and here, and this is "
            f"{sys.version.split()[0]}. Run dbgstream from the job's own environment. {_INSTEAD}"
        )
    try:
        process = psutil.Process(pid)
        if process.uids().effective != os.geteuid():
            raise Unauthorized(f"process {pid} is {process.username()}'s: attach as that user")
        _check_same_files(pid)
        if "TORCHELASTIC_RUN_ID" in process.environ():
            return [process]
        return [child for child in process.children() if _is_worker(child)] or [process]
    except psutil.NoSuchProcess:
        raise InvalidArgument(f"there is no process {pid} on this machine") from None
    except (psutil.AccessDenied, PermissionError):
        raise _no_permission(pid) from None


def _is_worker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "TORCHELASTIC_RUN_ID" in process.environ()
    return False


def _check_same_files(pid: int) -> None:
    theirs = Path(f"/proc/{pid}/root{places.SHARED_TEMPORARY}")
    if theirs.exists() and not theirs.samefile(places.SHARED_TEMPORARY):
        raise Unsupported(
            f"process {pid} has a /tmp of its own: attach from inside its container, "
            "or with `srun --jobid JOB --overlap`"
        )


def _no_permission(pid: int) -> Unauthorized:
    return Unauthorized(
        f"the system does not let you debug process {pid}. Linux needs "
        "`sysctl kernel.yama.ptrace_scope=0`, a container needs `--cap-add SYS_PTRACE`, "
        f"and macOS needs the debugger entitlement. {_INSTEAD}"
    )


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


async def ask(
    process: psutil.Process, request: Mapping[str, str], on_slow: Callable[[], None]
) -> dict[str, Any]:
    """The reply of `startup/attach.py`. Waits until the job is free to give one, or ends."""

    async def mention_delay() -> None:
        await anyio.sleep(_PATIENCE_SECONDS)
        on_slow()

    delay = tasks.spawn(mention_delay(), "waiting for the job")
    try:
        while (reply := await _execute(process, request)).get("busy"):
            await anyio.sleep(_POLL_SECONDS)
    finally:
        await tasks.stop(delay)
    if "missing" in reply:
        raise Unsupported(
            f"process {process.pid} cannot import dbgstream: {reply['missing']}. Install this "
            f"version with `{reply['python']} -m pip`, and attach again; the job can keep running"
        )
    if "failed" in reply:
        raise Error(f"attaching to process {process.pid} failed: {reply['failed']}")
    return reply


async def _execute(process: psutil.Process, request: Mapping[str, str]) -> dict[str, Any]:
    # Whoever could write here could run code in the job.
    places.make_private(places.socket_directory())
    directory = Path(tempfile.mkdtemp(prefix="attach-", dir=places.socket_directory()))
    script, reply = directory / "attach.py", directory / "reply.json"
    script.write_text(f"{_SOURCE.read_text()}\nanswer({json.dumps(request)!a}, {str(reply)!a})\n")
    is_pending = False
    try:
        _remote_exec(process.pid, script)
        is_pending = True
        while not reply.exists():
            if not is_running(process):
                is_pending = False
                raise Unavailable(f"process {process.pid} ended before it answered")
            await anyio.sleep(_POLL_SECONDS)
        is_pending = False
        return dict(json.loads(reply.read_text()))
    finally:
        if is_pending:
            # The job will still open the file, and would print an error if it were gone.
            script.write_text("")
        else:
            shutil.rmtree(directory)


def _remote_exec(pid: int, script: Path) -> None:
    try:
        sys.remote_exec(pid, str(script))  # type: ignore[attr-defined]
    except (OSError, RuntimeError) as error:
        if isinstance(error, PermissionError) or isinstance(error.__cause__, PermissionError):
            raise _no_permission(pid) from None
        version = ".".join(map(str, sys.version_info[:2]))
        raise Unsupported(
            f"cannot attach to process {pid}, which must run Python {version}, as this command "
            f"does, with remote debugging left on ({error}). {_INSTEAD}"
        ) from None
