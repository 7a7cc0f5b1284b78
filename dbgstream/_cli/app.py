"""The table of commands."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from . import (
    attach,
    breaking,
    check,
    demo,
    diff,
    link,
    listing,
    overview,
    run,
    serve,
    show,
    transfer,
    trap,
    view,
    watching,
    why,
)
from .exits import guarded
from .terminal import safe, say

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


class _Command(TyperCommand):
    """Escapes a stray argument, which Typer would print as it is."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if stray := super().parse_args(ctx, args):
            ctx.fail(safe(f"unexpected argument {stray[0]!r}"))
        return []


_PASS_THROUGH = {
    "allow_extra_args": True,
    "allow_interspersed_args": False,
    "ignore_unknown_options": True,
}

_COMMANDS: dict[str, Callable[..., Any]] = {
    "demo": demo.demo,
    "serve": serve.serve,
    "run": run.run,
    "attach": attach.attach,
    "view": view.view,
    "link": link.link,
    "status": overview.status,
    "ls": listing.ls,
    "watch": watching.watch,
    "unwatch": watching.unwatch,
    "tail": watching.tail,
    "break": breaking.break_,
    "trap": trap.trap,
    "show": show.show,
    "why": why.why,
    "check": check.check,
    "diff": diff.diff,
    "export": transfer.export,
    "import": transfer.import_,
}

for _name, _command in _COMMANDS.items():
    if _name == "run":
        app.command(_name, context_settings=_PASS_THROUGH)(guarded(_command))
    else:
        app.command(_name, cls=_Command)(guarded(_command))
