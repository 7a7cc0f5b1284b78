"""Two real ranks under torchrun, with gloo."""

import json
import os
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import dbgstream
from tests.torch.support import DEADLINE, JOBS, Station, blamed, cli, models, started, torch

pytestmark = pytest.mark.peer("torch")


def torchrun(directory, *urls, job="ranks.py"):
    """The ranks meet through files: PyTorch's TCP store would listen on every interface."""
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
    command += [f"--rdzv-endpoint={directory}/rendezvous", JOBS / job, directory / "store"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(JOBS.parents[2]),
    }
    return [*command, *urls], environment


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """One launch for several runs, each rank with a listener of its own."""
    directory = tmp_path_factory.mktemp("ranks")
    with ExitStack() as stack:
        stations = [Station(stack, directory / f"rank{rank}") for rank in range(2)]
        for station in stations:
            station.watch("head.weight*", run="shards", rank=0)
        arguments, environment = torchrun(directory, *(station.url for station in stations))
        first = stations[0]
        with ExitStack() as session:
            client = session.enter_context(
                first.entered(dbgstream.Client(first.url, token=first.listener.token))
            )
            pauses = session.enter_context(first.entered(client.breakpoints("head", rank=0)))
            process = stack.enter_context(started([sys.executable, *arguments], env=environment))
            first.next_pause(pauses)
            held = first.call(first.listener.status).pauses
        assert process.wait(DEADLINE) == 0
    with dbgstream.Recording(*(station.directory for station in stations)) as both:
        yield SimpleNamespace(both=both, held=held, first=first.directory)


def test_a_held_rank_is_shown_and_goes_on_when_its_client_leaves(job):
    assert [(pause.run, pause.rank, pause.name) for pause in job.held] == [("held", 0, "head")]


@pytest.mark.parametrize("run", ["ddp backward", "fsdp forward", "fsdp backward"])
def test_why_names_the_rank_that_failed_first(job, run):
    finding = dbgstream.why(job.both, run=run)
    assert (finding.rank, *blamed(finding)) == (1, 2, "blocks.1.spot", run.split()[1], "nan")
    assert [(other["rank"], other["cause"]) for other in finding.other_ranks] == [(0, "received")]
    assert "Rank 0 received the bad values" in str(finding)


def test_the_recording_of_an_innocent_rank_says_that_others_are_missing(job):
    with dbgstream.Recording(job.first) as alone:
        finding = dbgstream.why(alone, run="ddp backward")
    assert finding.cause == "received"
    assert "add the recordings of the other ranks" in str(finding)


def test_a_sharded_parameter_is_the_local_shard_of_the_chosen_rank(job):
    """The job itself checks that it made no more collectives, and the same losses, as unwatched."""
    torch.manual_seed(0)
    whole = models.Net().head.weight
    events = list(job.both.events(run="shards"))
    assert [event.name for event in events] == ["head.weight", "head.weight/grad"] * 4
    assert {(event.rank, event.device) for event in events} == {(0, "cpu Shard(dim=0) of [2, 8]")}
    assert events[0].value.tolist() == whole[:1].tolist()


def test_run_reaches_the_ranks_that_a_launcher_starts(tmp_path):
    arguments, environment = torchrun(tmp_path)
    result = cli("run", "--trap", *arguments, env=environment, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "dbgstream: Step 2, rank 1, in the forward pass" in result.stderr
    finding = json.loads(cli("why", "--json", cwd=tmp_path).stdout)
    assert (finding["rank"], finding["step"], finding["module"]) == (1, 2, "blocks.1.spot")
    assert finding["run"].startswith("ranks-")
