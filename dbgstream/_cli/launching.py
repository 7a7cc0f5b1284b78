"""The options that `run` and `attach` share, and the verdict that both end with."""

import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from .._core.errors import InvalidArgument
from .._core.policies import Policy
from .._core.rules import Rule
from .._launch.settings import Settings
from .._wire.addresses import chosen_url
from . import check
from .check import Mute as Mute
from .options import parse_path, policy_option, whole
from .sources import RUNS as RUNS
from .sources import open_source
from .terminal import warn
from .why import conclude

if TYPE_CHECKING:
    from .hosting import Hosting, Launch


Trap = Annotated[
    bool, Option("--trap/--no-trap", help="Report the first NaN, and save what led to it.")
]
OnFault = Annotated[Policy, policy_option("Default: continue.")]
Vitals = Annotated[
    bool,
    Option("--vitals/--no-vitals", help="Keep a history, and warn of faults that make no NaN."),
]
SkipSpikes = Annotated[
    bool,
    Option(
        "--skip-spikes", help="Drop updates whose loss or gradient leaps, and those with a NaN."
    ),
]
FirstStep = Annotated[
    int, whole("--first-step", "The number of the first step, for a resumed job.")
]
Watches = Annotated[
    list[str] | None,
    Option("--watch", metavar="PATTERN", help="Record these values from the first step."),
]
Record = Annotated[
    Path | None,
    Option(
        "--record",
        metavar="DIR",
        parser=parse_path,
        help=f"Make this launch's folder in here. Default: ./{RUNS}.",
    ),
]
Urls = Annotated[
    str | None,
    Option(
        "--url",
        metavar="URL",
        help="Send to this listener. Default: DBGSTREAM_URL, else `dbgstream serve` if it runs.",
    ),
]
RunName = Annotated[
    str | None,
    Option("--run", metavar="RUN", help="The run's name. Default: the script's, and the time."),
]
Uncompile = Annotated[
    bool, Option("--uncompile", help="Suspend torch.compile while a module is watched.")
]
CompiledWatches = Annotated[
    bool, Option("--compiled-watches", help="Compile watch points into torch.compile's modules.")
]


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """Those options that are for the job, and not for its listener."""

    trap: bool
    on_fault: Policy
    first_step: int
    uncompile: bool
    compiled_watches: bool
    vitals: bool
    skip_spikes: bool
    mute: tuple[str, ...]

    def __post_init__(self) -> None:
        if not self.trap and self.on_fault != "continue":
            raise InvalidArgument(f"--on-fault {self.on_fault} needs the trap: drop --no-trap")
        if self.skip_spikes and not (self.trap and self.vitals):
            raise InvalidArgument("--skip-spikes needs the trap and vitals: drop the --no- option")

    def settings(self, hosting: "Hosting") -> Settings:
        return Settings(
            urls=tuple(hosting.urls),
            trap=self.trap,
            on_fault=self.on_fault,
            vitals=self.vitals,
            skip_spikes=self.skip_spikes,
            mute=self.mute,
            first_step=self.first_step,
            uncompile=self.uncompile,
            compiled_watches=self.compiled_watches,
            directory=str(hosting.folder.absolute()) if hosting.folder else None,
        )


def script_of(command: list[str]) -> str:
    return next((word for word in command if word.endswith(".py")), command[0])


def rules(patterns: list[str] | None) -> list[Rule]:
    return [Rule(pattern.strip(), "values") for pattern in patterns or ()]


def conclude_launch(launch: "Launch", hosting: "Hosting", options: JobOptions) -> None:
    """Repeats the verdict at the end, where it is seen. It never costs the job its exit code."""
    if (options.trap or options.vitals) and (hosting.folder or hosting.service):
        with suppress(OSError):  # the terminal may have gone
            try:
                _conclude(launch, hosting, options)
            except Exception as error:
                warn(f"dbgstream: there is no verdict, for the result cannot be read: {error}")
    if hosting.folder:
        where = [] if hosting.root == RUNS and not chosen_url() else [str(hosting.root)]
        with suppress(OSError):
            warn(f"dbgstream: `{shlex.join(['dbgstream', 'view', *where])}` shows the page again.")


def _conclude(launch: "Launch", hosting: "Hosting", options: JobOptions) -> None:
    records = [hosting.folder] if hosting.folder else None
    where = hosting.reading_options()
    with open_source(records, hosting.service, None) as source:
        # A launch that restarted is several, and its script may name runs of its own.
        runs = source.runs()
        if hosting.service:
            runs = [info for info in runs if info.launch.partition(".restart")[0] == launch.id]
        if not runs and options.trap:
            warn(
                f"dbgstream: nothing was recorded as {launch.run}: the program ran no "
                "model, or it took the name of another node. `dbgstream status` lists the runs."
            )
        for info in runs:
            # A default name ends with its launch's id, and so can mean no later launch.
            is_unique = len(runs) == 1 and info.run.endswith(launch.id)
            name = info.run if is_unique else info.full_name
            if len(runs) > 1:
                warn(f"dbgstream: {name}:")
            if options.vitals:
                check.conclude(source, name)
            if options.trap:
                conclude(source, name, shlex.join(["dbgstream", "why", "--run", name, *where]))
