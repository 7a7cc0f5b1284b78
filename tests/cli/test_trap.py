"""`trap`, and `break` and `status` with a job that has one."""

import numpy as np
import pytest

import dbgstream
from dbgstream._core.events import Name
from tests.cli.support import DEADLINE, cli, cli_json, eventually
from tests.trapped import be_held, finding, take_trap_requests


def test_setting_changing_and_lifting(job):
    assert "it has no attached model" in cli("trap", code=1).output
    take_trap_requests(job)
    assert (
        "run train, rank 0: applied; the trap is on, with --on-fault continue" in cli("trap").output
    )
    assert cli_json("trap", "--on-fault", " Skip")[0]["trap"] == "skip"
    assert "skip, 3 skipped" in cli("status").output
    assert "the trap is off" in cli("trap", "--off").output
    take_trap_requests(job, "not \x1b[2Jsafe")
    assert r"refused: not \x1b[2Jsafe" in cli("trap", code=1).output
    assert "there is 'train'" in cli("trap", "--run", "trian", code=1).output
    assert "continue, skip, pause, stop" in cli("trap", "--on-fault", "skp", code=2).output
    cli("trap", "--on-fault", "skip", "--off", code=2)


def test_looking_at_a_fault_and_leaving_it_held(job, in_thread, tmp_path):
    job.declare([Name("w", kind="Parameter", dtype="float64", shape=(2, 3))])
    held = in_thread(be_held, job)
    lines = ["help", "ls", "show w/grad", "where", "show 'w'", "p [1]", f"save {tmp_path}/w", "q"]
    text = cli("break", stdin="\n".join(lines)).output
    assert "Held run train, rank 0, at a fault in step 5" in text
    assert "Step 5, in the backward pass: exp overflowed." in text
    assert "w/grad  float64[2,3]\n" in text
    assert "[0, 1] = nan" in text and "[3. 4. 5.]" in text
    assert np.load(tmp_path / "w.npy").sum() == 15
    assert "The job is still held" in text
    status = cli("status").output
    assert " held " in status and "s left to decide" in status and "exp overflowed." in status
    for line, message in [
        ("s", "unknown command 's': try help"),
        ("show w/grd", "'w/grad'"),
        ("p", "show NAME"),
        ("rank 4", "held: 0"),
    ]:
        assert message in cli("break", stdin=line, code=2).output
    assert "The job stops." in cli("break", stdin="stop").output
    assert held.result(DEADLINE) == "stop"
    assert "need a pattern" in cli("break", "--when", "nan", code=2).output


def test_a_choice_that_the_job_did_not_take_is_not_confirmed(job, in_thread):
    in_thread(be_held, job, overrule="skip")
    text = cli("break", "-n", 1, stdin="continue").output
    assert "the decision was `skip`" in text and "goes on with" not in text


def tap_when_open(job):
    eventually(lambda: job.is_open("x"))
    return job.tap("x", np.full(2, np.nan))


def test_skip_is_offered_only_where_the_job_can(job, in_thread):
    tapped = in_thread(tap_when_open, job)
    assert "skip" not in cli("break", "x", "-n", 1, stdin="help\nc").output
    tapped.result(DEADLINE)
    skips = []
    job.adapter.on_skip_request(lambda: skips.append(1))
    in_thread(tap_when_open, job)
    text = cli("break", "x", "-n", 1, stdin="skip").output
    assert "continue, skip, quit" in text and "drops this step's update" in text
    assert skips == [1]


@pytest.mark.parametrize(
    ("kind", "data", "step", "told"),
    [
        ("trap", finding(0).to_json(), 0, True),
        ("notice", {"text": "exp overflowed.", "edit_failed": True}, 0, True),
        ("trap", finding(1).to_json(), 1, False),
    ],
)
def test_an_edit_that_did_not_save_its_step_is_told(job, in_thread, kind, data, step, told):
    def train():
        tap_when_open(job)
        job.note(kind, data, step=step)
        job.flush()
        job.step()
        job.adapter.set_trap_status("skip", 0)

    job.adapter.set_trap_status("continue", 0)
    in_thread(train)
    text = cli("break", "x", "-n", 1, stdin="fix\nc").output
    assert ("the edit of x did not save step 0: exp overflowed." in text) == told
    assert ("did not save" in text) == told


def test_a_fault_in_the_edited_step_comes_to_the_same_prompt(job, in_thread):
    def train():
        tap_when_open(job)
        return be_held(job, finding(0))

    decided = in_thread(train)
    assert "at a fault in step 0" in cli("break", "x", stdin="fix\nc\nstop").output
    assert decided.result(DEADLINE) == "stop"


def test_status_marks_a_job_that_ended_without_a_goodbye(record):
    note = dbgstream.Note("lost", run="train", rank=2, publisher="p", step=19)
    text = cli("status", *record(note)).output
    assert "run train, rank 2: it ended without a goodbye" in text and "step 19" in text
