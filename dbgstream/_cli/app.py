"""The table of commands."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from . import breaking, demo, diff, overview, run, serve, show, transfer, watching, why
from .exits import guarded
from .terminal import say

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # Rich would read the brackets of slices and IPv6 addresses as markup.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"dbgstream {version('dbgstream')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Watch, pause and edit the tensors of a running program. Start with `dbgstream demo`."""


_PASS_THROUGH = {
    "allow_extra_args": True,
    "allow_interspersed_args": False,
    "ignore_unknown_options": True,
}

_COMMANDS: dict[str, Callable[..., Any]] = {
    "demo": demo.demo,
    "serve": serve.serve,
    "run": run.run,
    "status": overview.status,
    "ls": overview.ls,
    "watch": watching.watch,
    "unwatch": watching.unwatch,
    "tail": watching.tail,
    "break": breaking.break_,
    "show": show.show,
    "why": why.why,
    "diff": diff.diff,
    "export": transfer.export,
    "import": transfer.import_,
}

for _name, _command in _COMMANDS.items():
    app.command(_name, context_settings=_PASS_THROUGH if _name == "run" else {})(guarded(_command))
