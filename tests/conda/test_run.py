"""The main job, end to end. CI also runs this folder under conda's oldest and newest Pythons."""

import sys
from pathlib import Path

import pytest

import dbgstream
from tests.cli.support import cli, cli_json

pytestmark = pytest.mark.peer("torch")

TRAIN = Path(__file__).with_name("train.py")
SWEEP = Path(__file__).with_name("sweep.py")


def test_run_then_why(spawn):
    job = spawn("run", "--trap", TRAIN)
    assert job.wait() == 0
    assert "dbgstream: Step 3" in job.text
    finding = cli_json("why")
    assert (finding["step"], finding["module"], finding["pass"]) == (3, "scale", "forward")


def test_a_nan_late_in_a_forked_sweep_outlives_its_exit_and_is_not_the_next_launchs(spawn):
    failed = spawn("run", "--run", "sweep", SWEEP, "--nan")
    assert failed.wait() == 0
    assert "dbgstream: Step 102" in failed.text
    assert cli_json("why")["samples"] == [1]
    fixed = spawn("run", "--run", "sweep", SWEEP)
    assert fixed.wait() == 0
    assert "All clear: the trap checked steps 0 to 103 on rank 0" in fixed.text
    assert cli_json("why", code=1) is None


def test_a_launch_keeps_its_finding_and_evidence_when_an_earlier_one_ends_first(spawn):
    first = spawn("run", "--run", "first", "-c", "print('started', flush=True); input()")
    first.expect("started")
    second = spawn("run", "--run", "second", TRAIN, "--wait")
    second.expect("training")
    first.send("")
    assert first.wait() == 0
    Path("fail").touch()
    assert second.wait() == 0
    assert cli_json("why")["module"] == "scale"
    with dbgstream.Recording("dbgstream-runs") as recording:
        finding = dbgstream.why(recording, run="second")
        (batch,), _, _ = dbgstream.torch.load_evidence(recording, finding)
    assert batch.tolist() == [[-1.0] * 4] * 8


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="it can attach")
def test_attach_on_an_older_python_says_what_it_needs(spawn):
    job = spawn("-c", "input()", program=[sys.executable])
    assert "Python 3.14" in cli("attach", job.process.pid, code=2).stderr
    assert not Path("dbgstream-runs").exists()
