"""The `dbgstream` command."""

import signal


def main() -> None:
    try:
        from .app import app
    except KeyboardInterrupt:  # loading takes long enough for one
        raise SystemExit(128 + signal.SIGINT) from None
    app(prog_name="dbgstream")
