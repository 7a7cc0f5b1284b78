"""`dbgstream attach`, on processes that were started without dbgstream."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.cli.support import cli, cli_json, eventually

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs sys.remote_exec")

TRAIN = Path(__file__).with_name("train.py")
IDLE = """
import os, time
print("started", flush=True)
while not os.path.exists("end"):
    time.sleep(0.02)
"""


@pytest.fixture
def plain(spawn):
    return lambda *arguments, **options: spawn(*arguments, program=[sys.executable], **options)


def wait_for_steps(count):
    """Until the job is past that step, by which time its model is attached and checked."""

    def step():
        return max((job["step"] for job in cli_json("status")["jobs"]), default=0)

    eventually(lambda: step() > count)


def assert_left_alone(job):
    Path("end").touch()
    assert (job.wait(), job.text) == (0, "started\n")
    assert not Path("dbgstream-runs").exists()


@pytest.mark.peer("torch")
def test_it_is_the_listener_until_the_job_ends_and_can_come_back(plain, spawn):
    job = plain(TRAIN, "--wait")
    job.expect("training")
    first = spawn("attach", job.process.pid, "--first-step", 1_000_000, "--watch", "head")
    first.expect(r"attached to process \d+, as the run train-")
    wait_for_steps(1_000_002)
    assert cli_json("show", "head")["shape"] == [8, 1]
    assert "attached already" in cli("attach", job.process.pid, code=2).stderr
    assert first.stop() == 0

    second = spawn("attach", job.process.pid)
    second.expect("listening again(?s:.*)attached to process")
    wait_for_steps(1_000_002)
    Path("fail").touch()
    assert (job.wait(), second.wait()) == (0, 0)
    finding = cli_json("why")
    assert (finding["module"], finding["step"] > 1_000_002) == ("scale", True)
    assert f"dbgstream: Step {finding['step']}" in second.text
    assert len(cli_json("status")["runs"]) == 1


@pytest.mark.peer("torch")
def test_it_leaves_the_job_to_a_listener_that_is_there(plain, spawn, serve):
    serve()
    job = plain(TRAIN, "--wait")
    job.expect("training")
    assert spawn("attach", job.process.pid, "--run", "late").wait() == 0
    wait_for_steps(2)
    Path("fail").touch()
    assert job.wait() == 0
    assert cli_json("why", "--run", "late")["module"] == "scale"


@pytest.mark.peer("torch")
def test_it_saves_a_run_that_was_started_without_it(plain, spawn):
    job = plain(TRAIN, "--wait")
    job.expect("training")
    attach = spawn("attach", job.process.pid, "--on-fault", "skip")
    attach.expect("attached to process")
    wait_for_steps(2)
    Path("fail").touch()
    job.expect("the weights are finite")
    assert (job.wait(), attach.wait()) == (0, 0)
    assert cli_json("why")["action"] == "skipped"


@pytest.mark.peer("torch")
def test_torchrun_stands_for_its_ranks(plain, spawn, torchrun):
    job = plain(*torchrun, TRAIN, "--wait")
    job.expect("training(?s:.*)training")
    attach = spawn("attach", job.process.pid)
    attach.expect("attached(?s:.*)attached")
    eventually(lambda: sum(job["step"] > 2 for job in cli_json("status")["jobs"]) == 2)
    Path("fail").touch()
    assert (job.wait(), attach.wait()) == (0, 0)
    assert [run["ranks"] for run in cli_json("status")["runs"]] == [[0, 1]]


def test_a_job_that_lacks_the_package_is_left_alone(plain):
    job = plain("-I", "-S", "-c", IDLE)
    job.expect("started")
    assert "cannot import dbgstream" in cli("attach", job.process.pid, code=2).stderr
    assert_left_alone(job)


def test_a_job_that_forbids_it_is_left_alone(plain):
    job = plain("-X", "disable-remote-debug", "-c", IDLE)
    job.expect("started")
    assert "remote debugging" in cli("attach", job.process.pid, code=2).stderr
    assert_left_alone(job)


def test_no_permission_names_the_remedy(plain, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    job = plain("-c", IDLE)
    job.expect("started")
    monkeypatch.setattr(sys, "remote_exec", refuse)  # root is never refused
    assert "ptrace_scope" in cli("attach", job.process.pid, code=4).stderr
    assert_left_alone(job)


def test_what_is_no_python_or_no_process(spawn):
    other = spawn(program=["cat"])
    assert "must run Python" in cli("attach", other.process.pid, code=2).stderr
    other.close()
    assert "no process" in cli("attach", other.process.pid, code=2).stderr


def test_giving_up_on_a_job_that_does_not_answer_leaves_no_trace_in_it(plain, spawn):
    job = plain("-c", IDLE)
    job.expect("started")
    os.kill(job.process.pid, signal.SIGSTOP)
    attach = spawn("attach", job.process.pid)
    attach.expect("Ctrl-C gives up")
    assert attach.stop() == 130
    os.kill(job.process.pid, signal.SIGCONT)
    assert_left_alone(job)
