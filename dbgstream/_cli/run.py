"""`dbgstream run`: the program is a child process, and this one is its listener if need be."""

import asyncio
import os
import shutil
import signal
import sys
import tempfile
from contextlib import AsyncExitStack, suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import anyio
import typer
from typer import Argument, Option

from .._core.errors import Error, InvalidArgument, RecordingError, Unavailable
from .._core.rules import ActiveRule, Rule
from .._launch.settings import VARIABLE, Settings
from .options import Url, parse_path, whole
from .sources import RUNS, open_source
from .terminal import warn
from .why import conclude

if TYPE_CHECKING:
    from .._listen import Client, Listener

_STARTUP = Path(__file__).parents[1] / "_launch" / "startup"
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_RIVAL_SECONDS = 3
_STRAGGLER_SECONDS = 30


class OnFault(StrEnum):
    CONTINUE = "continue"
    SKIP = "skip"
    PAUSE = "pause"
    STOP = "stop"


async def run(
    command: Annotated[
        list[str],
        Argument(
            metavar="SCRIPT",
            help="A Python script, -m MODULE, or a launcher such as torchrun, with its arguments.",
        ),
    ],
    trap: Annotated[
        bool,
        Option("--trap/--no-trap", help="Report the first NaN, and save what led to it."),
    ] = True,
    on_fault: Annotated[
        OnFault,
        Option(
            "--on-fault",
            metavar="POLICY",
            case_sensitive=False,
            help="At a NaN: continue, skip the update, pause before it, or stop and save.",
        ),
    ] = OnFault.CONTINUE,
    first_step: Annotated[
        int, whole("--first-step", "The number of the first step, for a resumed job.")
    ] = 0,
    watch: Annotated[
        list[str] | None,
        Option("--watch", metavar="PATTERN", help="Record these values from the first step."),
    ] = None,
    record: Annotated[
        Path | None,
        Option(
            "--record",
            metavar="DIR",
            parser=parse_path,
            help=f"Record here. Default: a running listener, else ./{RUNS}.",
        ),
    ] = None,
    url: Url = None,
    name: Annotated[
        str | None, Option("--run", metavar="RUN", help="The run's name. Default: the script's.")
    ] = None,
    uncompile: Annotated[
        bool, Option("--uncompile", help="Suspend torch.compile while a module is watched.")
    ] = False,
    compiled_watches: Annotated[
        bool,
        Option("--compiled-watches", help="Compile watch points into torch.compile's modules."),
    ] = False,
) -> None:
    """Run a program with its PyTorch models attached, and exit with its code."""
    from .._wire.addresses import default_url, parse_url

    arguments = _resolve(command)
    name = name or _run_name(command)
    rules = [Rule(pattern, "values", run=name) for pattern in watch or ()]
    url = parse_url(url or default_url()).url
    async with AsyncExitStack() as stack:
        listener, client = await _listen(stack, url, record, rules)
        urls = [url] if listener is None or url in listener.urls else [url, listener.url]
        if listener:
            record = record or RUNS
            warn(f"dbgstream: recording the run {name} to {record}")
            if url in listener.urls:
                await _serve_page(stack, listener)
        elif client:
            for rule in rules:
                active = await client.watch(rule.pattern, mode="values", run=name)
                stack.push_async_callback(_unwatch, client, active)
        settings = Settings(
            tuple(urls),
            trap,
            on_fault.value,
            first_step,
            uncompile,
            compiled_watches,
            str(record.absolute()) if listener and record else None,
        )
        paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            VARIABLE: settings.to_json(),
            "DBGSTREAM_RUN": name,
            "DBGSTREAM_URL": url,
        }
        code = await _wait_for(arguments, environment)
        if listener:
            await _outlast_other_ranks(listener, name)
    if trap and (listener or client):
        with suppress(Error):
            await asyncio.to_thread(_conclude, record if listener else None, url, name)
    raise typer.Exit(code)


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


def _run_name(command: list[str]) -> str:
    """A publisher's default, which the ranks of one launch share, but after the script."""
    from .._launch.identity import default_run

    if os.environ.get("DBGSTREAM_RUN", "").strip():
        return default_run()
    script = next((word for word in command if word.endswith(".py")), command[0])
    stem = Path(script).stem.encode(errors="replace").decode()
    return f"{stem if stem[:1].isalnum() else 'python'}-{default_run().partition('-')[2]}"


async def _listen(
    stack: AsyncExitStack, url: str, record: Path | None, rules: list[Rule]
) -> tuple["Listener | None", "Client | None"]:
    """A listener of our own, or else a client of the one that is running."""
    from .._listen import Client, Listener
    from .._wire.addresses import parse_url, stored_token

    address = parse_url(url)
    if address.scheme == "file" and not record:
        return None, None
    # Every rank of a launch may get here at once; those that lose the race use the winner's.
    deadline = anyio.current_time() + _RIVAL_SECONDS
    while True:
        client = None
        if address.scheme != "file":
            with suppress(Unavailable):
                client = await stack.enter_async_context(Client(url))
        if client and (not record or _same((await client.status()).record, record)):
            return None, client
        directory = record or RUNS
        if not client and address.scheme == "unix":
            listener = Listener(None, socket=address.path, record=directory, rules=rules)
        elif not client and address.scheme == "grpc" and address.is_local:
            token = os.environ.get("DBGSTREAM_TOKEN") or stored_token(create=True)
            listener = Listener(
                address.port, address.host, record=directory, rules=rules, token=token
            )
        else:
            private = stack.enter_context(tempfile.TemporaryDirectory(prefix="dbgstream-"))
            listener = Listener(None, socket=f"{private}/run.sock", record=directory, rules=rules)
        try:
            return await stack.enter_async_context(listener), None
        except (Unavailable, RecordingError):
            if anyio.current_time() > deadline:
                raise
            await anyio.sleep(0.1)


async def _serve_page(stack: AsyncExitStack, listener: "Listener") -> None:
    """On the usual port, else on any, else not at all: the program matters more."""
    from .._web import serve_page

    try:
        try:
            link = await stack.enter_async_context(serve_page(listener))
        except Unavailable:
            link = await stack.enter_async_context(serve_page(listener, port=0))
    except Unavailable as error:
        warn(f"dbgstream: {error}")
    else:
        warn("dbgstream: page at ", (link, "bold"))


def _same(theirs: str | None, ours: Path) -> bool:
    return theirs is not None and Path(theirs).resolve() == ours.resolve()


async def _unwatch(client: "Client", rule: ActiveRule) -> None:
    with suppress(Error):  # the listener may have gone, and the program's code matters more
        await client.unwatch(rule)


async def _wait_for(arguments: list[str], environment: dict[str, str]) -> int:
    child = await asyncio.create_subprocess_exec(*arguments, env=environment, close_fds=False)
    loop = asyncio.get_running_loop()

    def forward(number: int) -> None:
        if number != signal.SIGINT or not _in_foreground():
            with suppress(ProcessLookupError):
                child.send_signal(number)

    for number in (signal.SIGINT, *_FORWARDED):
        loop.add_signal_handler(number, forward, number)
    try:
        code = await child.wait()
    finally:
        for number in (signal.SIGINT, *_FORWARDED):
            loop.remove_signal_handler(number)
    return code if code >= 0 else 128 - code


def _in_foreground() -> bool:
    """If so, the terminal has sent Ctrl-C to the child too, and twice means "stop now"."""
    for descriptor in range(3):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


async def _outlast_other_ranks(listener: "Listener", name: str) -> None:
    with anyio.move_on_after(_STRAGGLER_SECONDS):
        while any(job.connected and job.run == name for job in (await listener.status()).jobs):
            await anyio.sleep(0.05)
    if others := sorted({job.run for job in (await listener.status()).jobs if job.connected}):
        warn(f"dbgstream: this listener ends now, though {', '.join(others)} still used it.")
        warn("Start `dbgstream serve` for one that stays.")


def _conclude(record: Path | None, url: str, name: str) -> None:
    with open_source([record] if record else None, None if record else url, None) as source:
        conclude(source, name, f"dbgstream why --record {record}" if record else "dbgstream why")
