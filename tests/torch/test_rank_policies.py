"""Two real ranks, of which one goes bad. jobs/rank_cases.py compares their weights itself."""

import os
import sys
from contextlib import ExitStack

import numpy as np
import pytest

import dbgstream
from tests.torch.support import DEADLINE, JOBS, Station, blamed, started

pytestmark = pytest.mark.peer("torch")


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    directory = tmp_path_factory.mktemp("policies")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": str(JOBS.parents[2]),
    }
    with ExitStack() as stack:
        station = Station(stack, directory / "recording")
        station.watch("*", run="tensor parallel")

        async def skip_all():
            async for fault in station.listener.faults():
                await fault.decide("skip")

        stack.callback(station.portal.start_task_soon(skip_all).cancel)
        ranks = []
        for rank in "01":
            command = [
                sys.executable,
                JOBS / "rank_cases.py",
                rank,
                directory / "store",
                station.url,
            ]
            log = stack.enter_context((directory / f"log{rank}").open("w"))
            ranks.append(
                stack.enter_context(started(command, env=environment, cwd=directory, stderr=log))
            )
        codes = [ranks[0].wait(DEADLINE), ranks[1].wait(DEADLINE)]
    logs = "".join(path.read_text() for path in directory.glob("log?"))
    assert codes == [0, 0] and "missed something" not in logs, logs
    with dbgstream.Recording(station.directory) as both:
        yield both


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("policy", "action"),
    [("continue", "continued"), ("skip", "skipped"), ("pause", "skipped"), ("stop", "stopped")],
)
def test_the_ranks_act_together_and_the_bad_one_is_named(recording, kind, policy, action):
    finding = dbgstream.why(recording, run=f"{kind} {policy}")
    assert (finding.rank, *blamed(finding), finding.action) == (
        1,
        2,
        "input",
        "forward",
        "data",
        action,
    )
    assert finding.samples == (5,)
    assert [other["cause"] for other in finding.other_ranks] == ["received"]
    assert "nobody chose" not in str(finding)


def test_a_policy_is_given_up_if_the_ranks_do_not_update_together(recording):
    notices = recording.notes("notice", run="out of step")
    assert sorted(note.rank for note in notices if "in step" in note.data["text"]) == [0, 1]


def test_a_policy_is_refused_unless_every_rank_has_it(recording):
    (notice,) = recording.notes("notice", run="one rank")
    assert (notice.step, "not every rank" in notice.data["text"]) == (0, True)


@pytest.mark.parametrize(
    ("run", "module", "pass_"),
    [
        ("fsdp1", "blocks.1.spot", "backward"),
        ("pipeline", "1", "backward"),
        ("pipeline edge", "0", "backward"),
        ("communicating", "2", "forward"),
    ],
)
def test_the_rank_and_the_module_are_right(recording, run, module, pass_):
    finding = dbgstream.why(recording, run=run)
    assert (finding.rank, *blamed(finding)) == (1, 2, module, pass_, "nan")
    assert not [name for name in recording.names(run=run) if "_fsdp_wrapped" in name.name]


@pytest.mark.parametrize("run", ["fsdp1 shard", "fsdp shard", "fsdp shard skipped"])
def test_a_rank_is_blamed_for_a_gradient_that_only_another_keeps(recording, run):
    finding = dbgstream.why(recording, run=run)
    assert (finding.rank, *blamed(finding)[:3]) == (1, 2, "1", "backward")
    assert "the gradient of sqrt in 1 (Gain) made an infinity" in str(finding)
    assert finding.action == ("skipped" if "skipped" in run else "continued")


def test_tensor_parallelism_under_selective_checkpointing_is_read_right(recording):
    def first(name, rank):
        return next(
            iter(recording.events(name=name, run="tensor parallel", rank=rank, step=0))
        ).value

    assert dbgstream.why(recording, run="tensor parallel") is None
    shares = sum(first("mlp.1", rank) @ first("mlp.2.weight", rank).T for rank in (0, 1))
    np.testing.assert_allclose(first("mlp.2", 0), shares + first("mlp.2.bias", 0), atol=1e-5)
