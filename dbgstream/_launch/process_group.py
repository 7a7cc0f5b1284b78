"""What `torch.distributed` knows of this process, if the program has imported it.

Nodes that were started apart share nothing but the job's key-value store, so the first to get
there leaves its launch id for the others. That is one request, and no collective: it never waits
for another rank.
"""

import importlib
import logging
import os
import sys
from datetime import timedelta
from typing import Any

import psutil

_CONNECT_TIMEOUT = timedelta(seconds=10)

logger = logging.getLogger("dbgstream")

# So that a process keeps one answer, before its process group exists and after it has gone.
_agreed: dict[str, str] = {}


def rank() -> int | None:
    distributed = _distributed()
    if distributed and distributed.is_initialized():
        return int(distributed.get_rank())
    return None


def agree(proposal: str) -> str:
    """The id that the first rank to ask has proposed. With no store to ask, `proposal`."""
    if proposal not in _agreed:
        try:
            if (store := _store()) is not None:
                key = f"dbgstream/launch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
                _agreed[proposal] = store.compare_set(key, "", proposal).decode()
        except Exception as error:  # whatever a store raises, the job must go on
            logger.warning("dbgstream: this rank may be recorded as a launch apart: %s", error)
            _agreed[proposal] = proposal
    return _agreed.get(proposal, proposal)


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if hasattr(module, "is_initialized") else None


def _store() -> Any:
    distributed, environment = _distributed(), os.environ
    if distributed is None:
        return None
    if "LOCAL_WORLD_SIZE" in environment and (
        environment["LOCAL_WORLD_SIZE"] == environment.get("WORLD_SIZE")
    ):
        return None  # one node
    if environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        host, port = environment["MASTER_ADDR"], int(environment["MASTER_PORT"])
        return distributed.TCPStore(host, port, timeout=_CONNECT_TIMEOUT, wait_for_workers=False)
    if not distributed.is_initialized() or distributed.get_world_size() == 1:
        return None
    if distributed.get_backend() == "fake" or _is_fork():
        return None
    return importlib.import_module("dbgstream.torch._compat").default_store()


def _is_fork() -> bool:
    """A forked child shares its parent's connection to the store, and would garble it."""
    me = psutil.Process()
    parent = me.parent()
    # The command first: the environment of slurmstepd or sshd, which are root's, cannot be read.
    if parent is None or parent.cmdline() != me.cmdline():
        return False
    return parent.environ() == me.environ()
