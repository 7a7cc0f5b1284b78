"""Unmodified jobs under `dbgstream run`: what is left of them after a fault, and what is said."""

import json
import os
from types import SimpleNamespace

import pytest

import dbgstream
from tests.torch.support import JOBS, cli, torch
from tests.torch.test_ranks import torchrun

pytestmark = pytest.mark.peer("torch")


def launch(directory, module, cases, *options):
    """Makes each call to a job's `module` in a process of its own, as the run of that name."""
    for name, call in cases.items():
        (directory / f"{name}.py").write_text(f"import {module} as job\njob.{call}\n")
    code = f"import {module}, each_case"
    environment = {k: v for k, v in os.environ.items() if not k.startswith("DBGSTREAM_")}
    environment |= {
        "DBGSTREAM_HOME": str(directory / "home"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(JOBS), str(JOBS.parents[2])]),
    }
    scripts = [f"{name}.py" for name in cases]
    result = cli("run", *options, "-c", code, *scripts, cwd=directory, env=environment)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return SimpleNamespace(
        directory=directory,
        codes={name: int(code) for name, code in map(str.split, result.stdout.splitlines())},
        said=result.stderr,
        why=lambda run: cli("why", "--run", run, cwd=directory, env=environment),
    )


def finding_of(job, run=None):
    with dbgstream.Recording(job.directory / "dbgstream-runs") as recording:
        return dbgstream.why(recording, run=run)


def assert_saved(job, run, index):
    """The job has its own account of where it met each sample."""
    truth = json.loads((job.directory / f"{run}.json").read_text())
    assert (job.codes[run], truth["finite"], truth["steps"]) == (0, True, 6)
    finding, seen = finding_of(job, run), truth["seen"][str(index)]
    assert (finding.step, finding.action, finding.repeats) == (seen["step"], "skipped", ())
    assert (finding.samples, finding.dataset_indices) == ((seen["row"],), (index,)), str(finding)
    assert str(index) in finding.sample_text
    assert finding.lines()[0] in job.said
    return finding


@pytest.fixture(scope="module")
def hugging_face(tmp_path_factory):
    cases = {
        "data": "train('data', bad=40)",
        "first": "train('first', interrupted=True)",
        "resumed": "train('resumed', bad=40, resume='first/checkpoint-2')",
    }
    return launch(tmp_path_factory.mktemp("hf"), "hf_trainer", cases, "--on-fault", "skip")


@pytest.mark.peer("transformers", "peft", "accelerate")
@pytest.mark.parametrize("run", ["data", "resumed"])
def test_a_hugging_face_trainer_survives_a_bad_sample_which_is_named(hugging_face, run):
    finding = assert_saved(hugging_face, run, 40)
    assert (finding.module, finding.cause) == ("input", "data")
    assert finding.step >= 2  # so the resumed job counts steps that it never took


@pytest.fixture(scope="module")
def lightning(tmp_path_factory):
    cases = {
        "label": "train('label', bad_label=17)",
        "op": "train('op', bad_variance=17)",
        "first": "train('first', steps=1)",
        "resumed": "train('resumed', bad_variance=17, resume='first.ckpt')",
    }
    directory = tmp_path_factory.mktemp("lightning")
    return launch(directory, "lightning_trainer", cases, "--on-fault", "skip")


@pytest.mark.peer("lightning")
def test_lightning_survives_a_bad_label_which_is_named(lightning):
    assert assert_saved(lightning, "label", 17).cause == "data"


@pytest.mark.peer("lightning")
@pytest.mark.parametrize("run", ["op", "resumed"])
def test_lightning_survives_a_bad_op_in_its_training_step(lightning, run):
    culprit = assert_saved(lightning, run, 17).culprit
    assert (culprit.code, culprit.call) == ("spread = torch.sqrt(variance)", "sqrt(-1) = NaN")


def test_two_ranks_skip_together_and_the_sample_is_named(tmp_path):
    arguments, environment = torchrun(tmp_path, job="ddp_bad_sample.py")
    result = cli("run", "--on-fault", "skip", *arguments, env=environment, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert first["updates"] == second["updates"] == [5]
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)
    assert all(weight.isfinite().all() for weight in first["model"].values())
    finding = finding_of(SimpleNamespace(directory=tmp_path))
    assert (finding.rank, finding.step, finding.action) == (1, 2, "skipped")
    assert (finding.samples, finding.dataset_indices) == ((2,), (21,))
    assert finding.lines()[0] in result.stderr


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    cases = {
        "healthy": "train(5)",
        "sweep": "sweep()",
        "exit": "train(5, bad=3, guarded=True)",
        "crash": "crash()",
        "serve": "serve()",
    }
    return launch(tmp_path_factory.mktemp("endings"), "endings", cases, "--first-step", "1000")


def test_an_all_clear_states_its_steps_from_the_first_step_given(endings):
    answer = endings.why("healthy")
    assert answer.returncode == 1
    assert "All clear: the trap checked steps 1000 to 1004" in answer.stdout


def test_the_101st_model_of_a_sweep_is_trapped(endings):
    finding = finding_of(endings, "sweep")
    assert (finding.step, finding.culprit.op) == (1201, "sqrt")


def test_a_loss_that_the_job_tests_and_exits_on_is_found(endings):
    finding = finding_of(endings, "exit")
    assert (endings.codes["exit"], finding.step) == (1, 1003)
    assert finding.culprit.code == "loss = (-loss).sqrt()"


def test_a_crash_is_no_all_clear(endings):
    answer = endings.why("crash")
    assert (endings.codes["crash"], answer.returncode) == (-9, 1)
    assert "without a goodbye" in answer.stdout
    assert "All clear" not in answer.stdout


def test_in_inference_each_call_is_a_step_and_a_second_fault_is_reported(endings):
    with dbgstream.Recording(endings.directory / "dbgstream-runs") as recording:
        faults = {(n.step, n.data["module"]) for n in recording.notes("trap") if n.run == "serve"}
    assert faults == {(1002, "0"), (1005, "1")}
