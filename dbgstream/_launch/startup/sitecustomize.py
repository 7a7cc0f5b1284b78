"""Runs first in every Python process under `dbgstream run`, which puts it on PYTHONPATH.

That may be any Python, of any version, with or without dbgstream.
"""

import importlib
import importlib.util
import os
import sys


def _install() -> None:
    try:
        from dbgstream._launch import hooks, settings

        hooks.install(settings.Settings.from_environment())
    except Exception as error:
        # A system tool that the job calls has nothing to attach to, and should stay quiet.
        if importlib.util.find_spec("torch"):
            print(f"dbgstream cannot attach in {sys.prefix}: {error}", file=sys.stderr)


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    try:
        _run_hidden_sitecustomize()  # first, since it may be what puts dbgstream on the path
    finally:
        _install()
