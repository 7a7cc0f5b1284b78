"""Real processes, started as each launcher starts them, say who they take themselves for."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from collections import namedtuple

import psutil
import pytest

from dbgstream._launch import process_group, roll_call

DEADLINE = 120
Who = namedtuple("Who", "run launch rank")
TELL = """
import json, os
from dbgstream._launch import identity

def tell(rank=None):
    found = identity.default_run(rank), identity.default_launch(None, rank)
    line = json.dumps([*found, identity.default_rank() if rank is None else rank])
    os.write(1, line.encode() + b"\\n")
"""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.fixture
def script(tmp_path):
    def write(body="tell()"):
        (tmp_path / "train.py").write_text(TELL + textwrap.dedent(body))
        return str(tmp_path / "train.py")

    return write


def start(arguments, *environments):
    """One process for each environment, all at once. Gives what they told, by rank."""
    processes = [
        subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ | {name: str(value) for name, value in environment.items()},
            stdout=subprocess.PIPE,
        )
        for environment in environments or [{}]
    ]
    try:
        lines = b"".join(process.communicate(timeout=DEADLINE)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert {process.returncode for process in processes} == {0}
    return sorted((Who(*json.loads(line)) for line in lines.splitlines()), key=lambda w: w.rank)


def the_launch(told, ranks):
    assert [who.rank for who in told] == list(range(ranks))
    assert len({(who.run, who.launch) for who in told}) == 1, told
    assert told[0].run.startswith("train-")
    return told[0].launch


def slurm(rank, **more):
    return {"SLURM_JOB_ID": 81, "SLURM_NTASKS": 2, "SLURM_PROCID": rank} | more


LAUNCHERS = {
    "fixed port": lambda rank: {"RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": 29500},
    "srun": lambda rank: slurm(rank, SLURM_STEP_ID=3),
    "mpirun": lambda rank: {"PMIX_NAMESPACE": "prterun-a-7@1", "OMPI_COMM_WORLD_RANK": rank},
    "hydra": lambda rank: {"PMI_RANK": rank},
    "fixed rendezvous id": lambda rank: {
        "TORCHELASTIC_RUN_ID": "fixed",
        "RANK": rank,
        "WORLD_SIZE": 2,
        "LOCAL_WORLD_SIZE": 2,
    },
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_share_a_launch_and_the_same_environment_again_is_another(launcher, script):
    environments = [LAUNCHERS[launcher](rank) for rank in range(2)]
    first, second = (the_launch(start([script()], *environments), 2) for _ in range(2))
    assert first != second
    assert "@" not in first


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_ID": 4294967290}], ids=["sbatch", "salloc"])
def test_scripts_in_one_allocation_are_apart(step, script, tmp_path):
    homes = [slurm(0, DBGSTREAM_HOME=tmp_path / home, **step) for home in "ab"]
    first, second = start([script()], *homes)
    assert first.launch != second.launch


def test_nodes_that_share_no_files_agree_under_a_scheduler(script, tmp_path):
    nodes = [slurm(n, SLURM_STEP_ID=3, DBGSTREAM_HOME=tmp_path / str(n)) for n in range(2)]
    assert the_launch(start([script()], *nodes), 2) == "81.3"
    requeued = [node | {"SLURM_RESTART_COUNT": 1} for node in nodes]
    assert the_launch(start([script()], *requeued), 2) == "81.3.requeue1"


def test_a_chosen_id_is_whole_and_a_restart_is_another_launch(script):
    chosen = {"DBGSTREAM_LAUNCH": "experiment-2031-sweep-0001"}
    told = start([script()], chosen, chosen | {"TORCHELASTIC_RESTART_COUNT": 2})
    assert [who.launch for who in told] == [
        "experiment-2031-sweep-0001",
        "experiment-2031-sweep-0001.restart2",
    ]


def test_ranks_that_are_only_given_as_arguments_meet(script):
    path = script("tell(int(os.environ['N']))")
    late, early = start([path], {"N": 1}), start([path], {"N": 0})
    the_launch(early + late, 2)


def test_a_start_that_lost_a_rank_does_not_take_it_from_a_later_one(tmp_path, monkeypatch):
    call = roll_call.RollCall(tmp_path, "key")
    assert call.join(0, "old") == "old"
    monkeypatch.setattr(roll_call, "JOIN_SECONDS", -1)
    assert call.join(1, "new") == "new"
    monkeypatch.undo()
    assert call.join(0, "newer") == "new"


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_children_of_multiprocessing_share_a_launch(method, script):
    path = script(f"""
        if __name__ == "__main__":
            import multiprocessing
            context = multiprocessing.get_context({method!r})
            for rank in range(2):
                context.Process(target=tell, args=[rank]).start()
    """)
    assert the_launch(start([path]), 2) != the_launch(start([path]), 2)


def test_workers_that_are_no_ranks_have_a_run_each(script):
    path = script("""
        import multiprocessing
        for _ in range(2):
            multiprocessing.get_context("fork").Process(target=tell).start()
    """)
    first, second = start([path])
    assert first.run != second.run


def test_an_unusable_home_costs_nothing_but_the_meeting(script, tmp_path):
    (tmp_path / "file").touch()
    (told,) = start([script()], {"RANK": 1, "DBGSTREAM_HOME": tmp_path / "file/home"})
    assert told.rank == 1


@pytest.mark.peer("lightning")
def test_lightnings_own_launcher_in_a_batch_script(script):
    """Its launcher alone: a whole fit would open PyTorch's store on every interface."""
    path = script("""
        tell()
        if "LOCAL_RANK" not in os.environ:
            from lightning.fabric.plugins.environments import LightningEnvironment
            from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

            launcher = _SubprocessScriptLauncher(LightningEnvironment(), 3, 1)
            launcher.launch(lambda: [child.wait() for child in launcher.procs])
    """)
    the_launch(start([path], slurm(0, SLURM_NTASKS=1, MASTER_PORT=29500)), 3)


@pytest.mark.peer("torch")
def test_nodes_that_share_only_a_process_group_agree_on_launch_and_name(script, tmp_path):
    path = script(f"""
        import torch.distributed as dist

        rank = int(os.environ["N"])
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
        tell()
        dist.barrier()
        dist.destroy_process_group()
    """)
    nodes = [
        {"N": n, "DBGSTREAM_LAUNCH": f"node{n}", "DBGSTREAM_RUN": f"train-node{n}"} | LOOPBACK
        for n in range(2)
    ]
    assert the_launch(start([path], *nodes), 2) in ("node0", "node1")


@pytest.mark.peer("torch")
def test_nodes_agree_through_torchruns_store_before_there_is_a_process_group(script, tmp_path):
    from torch.distributed import TCPStore

    bound = socket.create_server(("127.0.0.1", 0))
    port = bound.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=bound.detach())
    agent = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": True}
    agent |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    agent |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1}
    nodes = [agent | {"RANK": n, "DBGSTREAM_HOME": tmp_path / str(n)} for n in range(2)]
    launch = the_launch(start([script("import torch; tell()")], *nodes), 2)
    assert store.get("dbgstream/launch/0") == launch.encode()


def test_a_rank_whose_parent_is_a_daemon_of_root_is_no_fork(monkeypatch):
    def environ(process):
        raise psutil.AccessDenied(process.pid)

    monkeypatch.setattr(psutil.Process, "cmdline", lambda process: [str(process.pid)])
    monkeypatch.setattr(psutil.Process, "environ", environ)
    assert not process_group._is_fork()
