"""The table of commands."""

from importlib.metadata import version
from typing import Annotated

import typer

from . import diff, run, why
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

app.command("run", context_settings=_PASS_THROUGH)(guarded(run.run))
app.command("why")(guarded(why.why))
app.command("diff")(guarded(diff.diff))
