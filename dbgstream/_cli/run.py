"""`dbgstream run`: the program is a child process, and this one is its listener."""

import asyncio
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import anyio
import typer
from typer import Argument

from .._core.errors import InvalidArgument
from .._core.symptom import check_kinds
from .._launch.settings import VARIABLE
from . import launching
from .launching import JobOptions
from .terminal import warn

if TYPE_CHECKING:
    from .._launch.signals import Relay
    from .._listen import Listener

_STARTUP = Path(__file__).parents[1] / "_launch" / "startup"
_STRAGGLER_SECONDS = 30


async def run(
    command: Annotated[
        list[str],
        Argument(
            metavar="SCRIPT",
            help="A Python script, -m MODULE, or a launcher such as torchrun, with its arguments.",
        ),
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
    """Run a program with its models attached, and exit with its code."""
    from .._launch import identity
    from .._launch.signals import Relay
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
    arguments = _resolve(command)
    _leave_outer_launch()
    name = name or os.environ.get("DBGSTREAM_RUN", "").strip()
    script = launching.script_of(command)
    launch_id = identity.local_launch(name or script, record or launching.RUNS)
    name = name or identity.run_name(script, launch_id)
    launch = Launch(name, launch_id, record, url, launching.rules(watch))
    relay = Relay()
    async with hosted(launch) as hosting:
        paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            VARIABLE: options.settings(hosting).to_json(),
            "DBGSTREAM_RUN": name,
            "DBGSTREAM_LAUNCH": launch_id,
            "DBGSTREAM_URL": ",".join(hosting.urls),
        }
        code = await relay.run_child(arguments, environment)
        if hosting.listener:
            await _outlast_other_processes(hosting.listener, relay)
    await asyncio.to_thread(launching.conclude_launch, launch, hosting, options)
    raise typer.Exit(code)


def _leave_outer_launch() -> None:
    """A sweep under `run` may start each trial with `run` again, as a launch of its own."""
    if os.environ.pop(VARIABLE, None):
        for name in ("DBGSTREAM_RUN", "DBGSTREAM_LAUNCH", "DBGSTREAM_URL"):
            os.environ.pop(name, None)


def _resolve(command: list[str]) -> list[str]:
    first = command[0]
    if first.startswith("--"):
        raise InvalidArgument(f"`dbgstream run` has no option {first}; a script's go after it")
    if not first.startswith("-") and not first.endswith(".py"):
        beside_python = shutil.which(first, path=os.path.dirname(sys.executable))
        if program := shutil.which(first) or beside_python:
            return [program, *command[1:]]
    if not first.startswith("-") and not os.path.exists(first):
        raise InvalidArgument(f"there is no script or program {first!r}")
    return [sys.executable, *command]


async def _outlast_other_processes(listener: "Listener", relay: "Relay") -> None:
    """Workers may still be sending when the first process has ended."""
    with anyio.move_on_after(_STRAGGLER_SECONDS):
        while not relay.interrupted and await _connected(listener):
            await anyio.sleep(0.05)
    if pids := await _connected(listener):
        with suppress(OSError):  # the terminal may have gone
            warn(f"dbgstream: the recording ends here, though process {', '.join(pids)} goes on.")
            warn("Start `dbgstream serve --record DIR` for a listener that stays.")


async def _connected(listener: "Listener") -> list[str]:
    return sorted({str(job.pid) for job in (await listener.status()).jobs if job.connected})
