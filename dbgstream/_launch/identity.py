"""Which launch, run and rank a process is, when its caller does not say.

A launch is one start of a job. All its processes must find the same id, and the next start
another, even where ports, job numbers and rendezvous ids repeat. So an id rests on, in order:

1. DBGSTREAM_LAUNCH, which `dbgstream run` sets.
2. The process that started the ranks of this host, or the scheduler's id of this start.
3. For ranks that were started one by one, the ranks that started about then (`roll_call`).

Where PyTorch has a store, the nodes then settle on one of their ids (`process_group`).
"""

import hashlib
import itertools
import multiprocessing
import os
import re
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from .._core.errors import InvalidArgument
from .._wire.places import state_directory
from . import process_group, roll_call

# Slurm numbers the steps that are not srun's, such as the shell of salloc, from the top.
_SPECIAL_SLURM_STEPS = 0xFFFFFFF0
_OWN_ID = f"{time.strftime('%m%d-%H%M%S')}-{secrets.token_hex(3)}"
_unnamed_runs = itertools.count()
_adopted: dict[str, str] = {}


def default_rank() -> int:
    if text := _variable("DBGSTREAM_RANK"):
        if not text.isdecimal():
            raise InvalidArgument(f"DBGSTREAM_RANK must be a whole number, not {text!r}")
        return int(text)
    return _stated_rank() or 0


def default_launch(run: str | None = None, rank: int | None = None) -> str:
    """The id of this start of the job. `run` and `rank` are what the caller was given, if any."""
    return _with_restart(_shared_id(run, rank))


def default_run(rank: int | None = None) -> str:
    """The same on every rank of one launch, and different for the next launch."""
    launch = _shared_id(None, rank)
    if chosen := _variable("DBGSTREAM_RUN"):
        # `dbgstream run` ends a default name with its own id, before the nodes have agreed.
        proposed = _chosen_id()
        if proposed and chosen.endswith(f"-{proposed}"):
            return chosen.removesuffix(proposed) + launch
        return chosen
    name = run_name(_script(), launch)
    if rank is not None or _stated_rank() is not None:
        return name
    # Lightning's first process learns that it is a rank only later, so it keeps the plain name.
    if multiprocessing.parent_process() is None and next(_unnamed_runs) == 0:
        return name
    return f"{name}-{secrets.token_hex(2)}"


def run_name(script: str, launch: str) -> str:
    stem = Path(script).stem.encode(errors="replace").decode()
    return f"{stem if stem[:1].isalnum() else 'python'}-{launch}"


def local_launch(name: str, directory: Path) -> str:
    """The id that `dbgstream run` gives its job. The ranks of `name` meet in `directory`."""
    return _chosen_id() or _local_id(name, None, directory)


def adopt(run: str, launch: str) -> None:
    """As if DBGSTREAM_RUN and DBGSTREAM_LAUNCH were set, which could crash a job with threads."""
    _adopted.update(DBGSTREAM_RUN=run, DBGSTREAM_LAUNCH=launch)


@contextmanager
def adopted(run: str, launch: str) -> Iterator[None]:
    """`adopt`, for the publishers that are made meanwhile."""
    before = dict(_adopted)
    adopt(run, launch)
    try:
        yield
    finally:
        _adopted.clear()
        _adopted.update(before)


def given() -> dict[str, str]:
    """The run and the launch that `run` or `attach` gave this process."""
    return {"run": _variable("DBGSTREAM_RUN"), "launch": _chosen_id()}


def process_id(process: psutil.Process) -> str:
    """When it started, and enough of a hash to tell it from any other that started then."""
    started = process.create_time()
    digest = hashlib.sha256(f"{socket.gethostname()} {process.pid} {started}".encode()).hexdigest()
    return f"{time.strftime('%m%d-%H%M%S', time.localtime(started))}-{digest[:6]}"


def _variable(name: str) -> str:
    return _adopted.get(name) or os.environ.get(name, "").strip()


def _number(*names: str) -> int | None:
    """The first of these variables that holds one. Others may mean something else here."""
    for name in names:
        if _variable(name).isdecimal():
            return int(_variable(name))
    return None


def _script() -> str:
    return sys.argv[0] if sys.argv else ""


def _plain(text: str) -> str:
    return re.sub(r"[^\w.-]", "-", text, flags=re.ASCII)


def _chosen_id() -> str:
    return _plain(_variable("DBGSTREAM_LAUNCH"))


def _stated_rank() -> int | None:
    for rank in (_number("DBGSTREAM_RANK"), process_group.rank()):
        if rank is not None:
            return rank
    by_launcher = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"
    if _slurm_step():
        return _number(*by_launcher, "SLURM_PROCID")
    # Lightning sets only LOCAL_RANK, and all that a batch script starts has SLURM_PROCID=0.
    return _number(*by_launcher, "LOCAL_RANK", "SLURM_PROCID")


def _with_restart(launch: str) -> str:
    count = _number("TORCHELASTIC_RESTART_COUNT")
    return f"{launch}.restart{count}" if count else launch


def _shared_id(run: str | None, rank: int | None) -> str:
    name = run or _variable("DBGSTREAM_RUN") or _script()
    return process_group.agree(_chosen_id() or _local_id(name, rank, state_directory()))


def _local_id(name: str, rank: int | None, directory: Path) -> str:
    try:
        me = psutil.Process()
        head = _head_of_family(me)
        family = process_id(head)
    except (psutil.Error, OSError):  # a sandbox may hide /proc
        return _slurm_step() or _OWN_ID
    if rank is None:
        rank = _stated_rank()
    if rank is None:
        return family
    given = _id_from_launcher(me)
    if not given and _variable("WORLD_SIZE") == "1":
        return family
    rendezvous = map(_variable, ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"))
    key = _with_restart(repr([name, given or list(rendezvous)]))
    try:
        call = roll_call.RollCall(directory, key)
        if known := call.launch_of(family):
            return known
        if given:
            return call.count_in(rank, family, given)
        # A child has its head's id, and must not take the place of a rank that starts apart.
        return call.join(rank, family) if head == me else family
    except OSError:
        return given or family


def _head_of_family(me: psutil.Process) -> psutil.Process:
    """The script's first process, where `multiprocessing` or Lightning has started this one."""
    with suppress(psutil.Error):
        if starter := multiprocessing.parent_process():
            return psutil.Process(starter.pid)
        if _number("LOCAL_RANK") and _variable("NODE_RANK") and not _variable("RANK"):
            parent = me.parent()
            if parent and parent.exe() == me.exe():
                return parent
    return me


def _id_from_launcher(me: psutil.Process) -> str | None:
    """An id that every rank can work out alone. Its launcher may use it for several starts."""
    if _variable("TORCHELASTIC_RUN_ID"):
        if _variable("WORLD_SIZE") == _variable("LOCAL_WORLD_SIZE"):
            return _elastic_agent(me)
    elif namespace := _variable("PMIX_NAMESPACE"):
        return _plain(namespace)
    return _slurm_step()


def _elastic_agent(me: psutil.Process) -> str | None:
    """torchrun is the nearest process that was not itself started with its variables."""
    with suppress(psutil.Error):
        for process in [me, *me.parents()]:
            if "TORCHELASTIC_RUN_ID" not in process.environ():
                return process_id(process)
    return None


def _slurm_step() -> str | None:
    """Only where srun has started several tasks: a shell inherits the variables of its job."""
    job, step = _number("SLURM_JOB_ID"), _number("SLURM_STEP_ID")
    tasks = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1
    if job is None or step is None or step >= _SPECIAL_SLURM_STEPS:
        return None
    if tasks == 1 or _variable("SLURM_PTY_PORT"):
        return None
    requeues = _number("SLURM_RESTART_COUNT")
    return f"{job}.{step}.requeue{requeues}" if requeues else f"{job}.{step}"
