"""Which run and rank a process is, when its caller does not say."""

import os
import secrets
import sys
import time
from pathlib import Path

from .._core.errors import InvalidArgument

_RANK_VARIABLES = ("DBGSTREAM_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def default_rank() -> int:
    for name in _RANK_VARIABLES:
        text = _variable(name)
        if text.isdecimal():
            return int(text)
        if text and name == "DBGSTREAM_RANK":  # the others may mean something else here
            raise InvalidArgument(f"DBGSTREAM_RANK must be a whole number, not {text!r}")
    return 0


def default_run() -> str:
    """The same on every rank of one launch, and different for the next launch."""
    if chosen := _variable("DBGSTREAM_RUN"):
        return chosen
    script = Path(sys.argv[0]).stem.encode(errors="replace").decode() if sys.argv else ""
    return f"{script if script[:1].isalnum() else 'python'}-{_launch()}"


def _launch() -> str:
    if (elastic := _variable("TORCHELASTIC_RUN_ID")) not in ("", "none"):
        return elastic[:13]
    if _variable("RANK") and _variable("WORLD_SIZE") == _variable("LOCAL_WORLD_SIZE") != "":
        return str(os.getppid())
    if _variable("SLURM_JOB_ID") and _variable("SLURM_NTASKS") not in ("", "1"):
        return f"{_variable('SLURM_JOB_ID')}.{_variable('SLURM_STEP_ID') or 0}"
    if _variable("RANK") and _variable("MASTER_PORT"):
        return f"{_variable('MASTER_ADDR')}-{_variable('MASTER_PORT')}"
    if namespace := _variable("PMIX_NAMESPACE"):
        return namespace
    return f"{time.strftime('%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def default_launch(run: str | None = None, rank: int | None = None) -> str:
    """The id of this start of the job. `run` and `rank` are what the caller was given, if any."""
    return _variable("DBGSTREAM_LAUNCH") or _PROCESS


_PROCESS = f"{time.strftime('%m%d-%H%M%S')}-{secrets.token_hex(3)}"
