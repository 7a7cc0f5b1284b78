"""Unmodified scripts under `dbgstream run`, against the same scripts without it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dbgstream
from tests.torch.support import DEADLINE, cli

pytestmark = [pytest.mark.peer("jax", "flax", "optax"), pytest.mark.timeout(900)]

JOBS = Path(__file__).with_name("jobs")
# The layer and op of the forward fault in step 3, and of the backward fault in step 6.
FAULTS = {
    "plain": [("loss", "log"), ("loss", "sqrt")],
    "resnet": [("exposure", "exp"), ("head", "norm")],
    "transformer": [("age", "sqrt"), ("age", "sqrt")],
}
# Each launch compiles for many seconds.
slow = [pytest.param(name, marks=pytest.mark.soak) for name in FAULTS]


def alone(script, *arguments):
    command = [sys.executable, script, *arguments]
    job = subprocess.run(command, capture_output=True, text=True, check=True, timeout=DEADLINE)
    return job.stdout.splitlines()


def run(directory, *arguments):
    job = cli("run", *arguments, cwd=directory)
    assert job.returncode == 0 and "missed something" not in job.stderr, job.stderr
    return job.stdout.splitlines()


def line_of(script, word):
    lines = enumerate(script.read_text().splitlines(), 1)
    return next(number for number, text in lines if word in text.partition("  # ")[2])


@pytest.mark.parametrize("name", ["plain", "resnet", slow[2]])
def test_both_faults_are_named_and_skipped(tmp_path, name):
    script = JOBS / f"{name}.py"
    printed = run(tmp_path, "--on-fault", "skip", script)
    assert printed[-1] == alone(script, "3", "6")[-1]
    with dbgstream.Recording(tmp_path / "dbgstream-runs") as recording:
        findings = [dbgstream.Finding.from_json(note.data) for note in recording.notes("trap")]
        history = recording.vitals("loss")
    assert [(f.step, f.pass_, f.samples, f.action) for f in findings] == [
        (3, "forward", (5,), "skipped"),
        (6, "backward", (2,), "skipped"),
    ]
    assert [(f.module, f.culprit.op) for f in findings] == FAULTS[name]
    assert [(f.culprit.file, f.culprit.line) for f in findings] == [
        (str(script), line_of(script, word)) for word in ("forward", "backward")
    ]
    losses = [float(line.split()[2]) for line in printed if line.startswith("loss")]
    assert history.steps.tolist() == list(range(10))
    np.testing.assert_allclose(history.values, losses, 1e-5)


@pytest.mark.parametrize("name", slow)
def test_training_is_bit_identical_with_every_name_watched(tmp_path, name):
    script = JOBS / f"{name}.py"
    assert run(tmp_path, "--watch", "*", script, "3", "6") == alone(script, "3", "6")
    assert cli("why", cwd=tmp_path).returncode == 0
    with dbgstream.Recording(tmp_path / "dbgstream-runs") as recording:
        assert {each.name for each in recording.names()} == {e.name for e in recording.events()}


@pytest.mark.peer("torch")
def test_no_framework_is_imported_early_and_a_script_with_two_gets_both(tmp_path):
    assert json.loads(run(tmp_path, JOBS / "with_torch.py")[0]) == [[], ["jax"], ["jax", "torch"]]
    with dbgstream.Recording(tmp_path / "dbgstream-runs") as recording:
        findings = [dbgstream.Finding.from_json(note.data) for note in recording.notes("trap")]
    assert [(each.step, each.culprit.op) for each in findings] == [(2, "log"), (5, "sqrt")]
