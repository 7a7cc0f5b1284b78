"""Starts each framework's adapter once the program has imported that framework.

Importing it any sooner would change the job: scripts set variables that PyTorch and NumPy read
on import, and launchers never need them. So this module must not import either.
"""

import functools
import importlib
import logging
import sys
from types import ModuleType

import wrapt

from .settings import Settings

# A framework, and the module whose `start(settings)` finds its models.
ADAPTERS = {
    "jax": "dbgstream.jax._discover",
    "keras": "dbgstream.keras._discover",
    "tensorflow": "dbgstream.tensorflow._discover",
    "torch": "dbgstream.torch._discover",
}

logger = logging.getLogger("dbgstream")

# What this process was given, and why adapters did not start, for `dbgstream attach` to report.
installed: Settings | None = None
failures: list[str] = []


def install(settings: Settings) -> None:
    """A framework that is imported already has its adapter started at once."""
    global installed
    installed = settings
    for framework, adapter in ADAPTERS.items():
        wrapt.register_post_import_hook(functools.partial(_start, adapter, settings), framework)


def _start(adapter: str, settings: Settings, framework: ModuleType) -> None:
    try:
        importlib.import_module(adapter).start(settings)
    except Exception as error:  # it would surface in the program's own `import`
        failures.append(f"cannot attach to {framework.__name__} in {sys.prefix}: {error}")
        logger.error("dbgstream %s", failures[-1])
