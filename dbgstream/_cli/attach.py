"""`dbgstream attach`: what `run` does, for a job that is running already."""

import asyncio
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import anyio
from typer import Argument

from .._core.errors import InvalidArgument, Unavailable
from .._core.symptom import check_kinds
from . import launching
from .launching import JobOptions
from .serve import stop_signals
from .terminal import warn

if TYPE_CHECKING:
    import psutil

_POLL_SECONDS = 0.2


async def attach(
    pids: Annotated[
        list[int],
        Argument(metavar="PID...", min=1, help="The job's process, its torchrun, or its ranks."),
    ],
    trap: launching.Trap = True,
    on_fault: launching.OnFault = "continue",
    vitals: launching.Vitals = True,
    skip_spikes: launching.SkipSpikes = False,
    mute: launching.Mute = None,
    first_step: launching.FirstStep = 0,
    watch: launching.Watches = None,
    record: launching.Record = None,
    url: launching.Urls = None,
    name: launching.RunName = None,
    uncompile: launching.Uncompile = False,
    compiled_watches: launching.CompiledWatches = False,
) -> None:
    """Attach to your own running job, on Python 3.14 or later."""
    from .._launch import identity, injection
    from .hosting import Launch, hosted

    options = JobOptions(
        trap=trap,
        on_fault=on_fault,
        first_step=first_step,
        uncompile=uncompile,
        compiled_watches=compiled_watches,
        vitals=vitals,
        skip_spikes=skip_spikes,
        mute=check_kinds(mute or ()),
    )
    rules = launching.rules(watch)
    processes = list(dict.fromkeys(job for pid in pids for job in injection.find_job(pid)))
    # All are asked before any is changed, so that a refusal leaves the whole job alone.
    replies = [await _ask(process, {}) for process in processes]
    launch_id = identity.process_id(processes[0])
    name = name or identity.run_name(launching.script_of(processes[0].cmdline()), launch_id)
    if earlier := next((reply for reply in replies if reply["urls"]), None):
        url, name, launch_id = await _vacant(earlier["urls"][0]), earlier["run"], earlier["launch"]
        warn("dbgstream: the job was attached before, and keeps its options; listening again.")
    launch = Launch(name, launch_id, record, url, rules, leaves_job=True)
    async with hosted(launch) as hosting:
        request = {"settings": options.settings(hosting).to_json()}
        for process in processes:
            reply = await _ask(process, request | {"run": name, "launch": launch_id})
            warn(f"dbgstream: attached to process {process.pid}, as the run {name}.")
            if not reply["has_framework"]:
                warn("It has imported no framework. Is this the process that trains?")
        if not hosting.listener:
            return
        if not await _wait_for_end(processes):
            warn("dbgstream: the job goes on with no listener. Attach again to be one.")
            return
    await asyncio.to_thread(launching.conclude_launch, launch, hosting, options)


async def _ask(process: "psutil.Process", request: Mapping[str, str]) -> dict[str, Any]:
    from .._launch import injection

    slow = f"dbgstream: waiting until process {process.pid} next runs Python. Ctrl-C gives up."
    return await injection.ask(process, request, functools.partial(warn, slow))


async def _vacant(url: str) -> str:
    """Where a job that was attached before still looks for its listener."""
    from .._listen import Client

    try:
        async with Client(url):
            raise InvalidArgument(
                f"the job is attached already, and sends to {url}: see `dbgstream status`"
            )
    except Unavailable:
        return url


async def _wait_for_end(processes: list["psutil.Process"]) -> bool:
    """False if a signal came first."""
    from .._launch.injection import is_running

    with stop_signals() as stop:
        while any(map(is_running, processes)):
            if stop.is_set():
                return False
            await anyio.sleep(_POLL_SECONDS)
    return True
