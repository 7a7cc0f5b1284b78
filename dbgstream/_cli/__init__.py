"""The `dbgstream` command."""

from .app import app


def main() -> None:
    app(prog_name="dbgstream")
