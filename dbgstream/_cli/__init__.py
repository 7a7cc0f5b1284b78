"""The `dbgstream` command."""

import gc
import signal


def main() -> None:
    # What imports make is never garbage, and collecting it would only slow the start and the exit.
    gc.disable()
    try:
        from .app import app
    except KeyboardInterrupt:  # loading takes long enough for one
        raise SystemExit(128 + signal.SIGINT) from None
    gc.freeze()
    gc.enable()
    app(prog_name="dbgstream")
