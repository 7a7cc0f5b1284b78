"""Unmodified scripts under plain `dbgstream run`, and the callback, on each backend."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import dbgstream
from tests.torch.support import DEADLINE, dbgstream_command

HERE = Path(__file__).parent
EVERYWHERE = ("jax", "tensorflow", "torch")

pytestmark = [pytest.mark.peer("keras", *EVERYWHERE), pytest.mark.timeout(900)]


class Fault(NamedTuple):
    step: int
    pass_: str
    layer: str
    op: str
    rows: tuple[int, ...]


FAULTS = {
    "log_features": Fault(5, "forward", "scale", "log", (3,)),
    "elu_gradient": Fault(6, "backward", "block/elu", "exp", (2,)),
    "custom_step": Fault(4, "forward", "loss", "div", (6,)),
    "validation_loss": Fault(5, "forward", "loss", "sqrt", (1,)),
    "predict_only": Fault(0, "forward", "normalize", "div", (4,)),
    "huge_rate": Fault(2, "update", "head", "SGD.step", ()),
    "standard_model": Fault(2, "forward", "stretch", "div", (1,)),
    "adam_moments": Fault(2, "update", "head", "Adam.step", ()),
    "stateful_rnn": Fault(3, "forward", "jitter", "sqrt", (4,)),
    "two_losses": Fault(0, "forward", "loss", "log", (5,)),
}
SYMPTOMS = {"sick_layers": ("dead_units", ("dead",)), "cut_gradient": ("no_gradient", ("cut",))}
HEALTHY = ["healthy_masks", "healthy_mixed_precision", *SYMPTOMS]
SAVED = ["adam_moments", "stateful_rnn", "two_losses"]
COMPARED = ["log_features", "elu_gradient"]
# Compiling takes seconds a script, so the other pairs of script and backend are soak tests.
USUAL = {
    "jax": [*COMPARED, "custom_step", "cut_gradient"],
    "tensorflow": [*COMPARED, "predict_only", "cut_gradient"],
    "torch": [*FAULTS, *HEALTHY],
}


def runnable(backend, names):
    return [each for each in names if (backend, each) != ("jax", "two_losses")]


def on_each_backend(names):
    return pytest.mark.parametrize(
        ("backend", "name"),
        [
            pytest.param(backend, name, marks=[] if name in USUAL[backend] else pytest.mark.soak)
            for backend in EVERYWHERE
            for name in runnable(backend, names)
        ],
    )


def script(name):
    return HERE / "cases" / f"{name}.py"


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @functools.cache
    def launch(command, backend, *scripts):
        """Returns the folder that they ran in."""
        directory = tmp_path_factory.mktemp(backend)
        result = subprocess.run(
            [*command, HERE / "each_script.py", *scripts],
            cwd=directory,
            env=os.environ | {"KERAS_BACKEND": backend, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=3 * DEADLINE,
        )
        assert result.stdout.splitlines() == [f"{each.stem} 0" for each in scripts], result.stderr
        assert "missed something" not in result.stderr, result.stderr
        return directory

    return launch


@pytest.fixture
def debugged(launch, backend, name):
    unusual = [
        each for each in runnable(backend, [*FAULTS, *HEALTHY]) if each not in USUAL[backend]
    ]
    names = USUAL[backend] if name in USUAL[backend] else unusual
    return launch(tuple(dbgstream_command("run")), backend, *map(script, names))


@pytest.fixture
def plain(launch, backend):
    return launch((sys.executable,), backend, *map(script, COMPARED), HERE / "live.py")


@pytest.fixture
def recording(debugged):
    with dbgstream.Recording(debugged / "dbgstream-runs") as recording:
        yield recording


def weights(directory, name):
    with np.load(directory / f"{name}.npz") as arrays:
        return list(arrays.values())


@on_each_backend(FAULTS)
def test_the_step_the_pass_the_layer_the_op_and_the_line_are_named(recording, name):
    finding = dbgstream.why(recording, run=name)
    culprit = finding.culprit
    assert (finding.step, finding.pass_, finding.module, culprit.op, finding.samples) == FAULTS[
        name
    ]
    assert culprit.file == str(script(name))
    assert script(name).read_text().splitlines()[culprit.line - 1].endswith("# culprit")
    assert len({note.step for note in recording.notes("trap", run=name)}) == 1


@on_each_backend(COMPARED)
def test_training_is_bit_identical_and_each_step_is_counted_once(debugged, plain, recording, name):
    for ours, own in zip(weights(debugged, name), weights(plain, name), strict=True):
        np.testing.assert_array_equal(ours, own)
    loss = recording.vitals("loss", run=name)
    assert loss.steps.tolist() == list(range(12))
    assert np.isfinite(loss.values[: FAULTS[name].step]).all()


@on_each_backend(HEALTHY)
def test_a_script_without_a_fault_raises_no_alarm(recording, name):
    assert dbgstream.why(recording, run=name) is None
    coverage = recording.notes("coverage", run=name)[-1].data
    assert (coverage["final"], coverage["first_step"], coverage["gaps"]) == (True, 0, [])
    assert (coverage["scaler_skipped"] > 0) == (name == "healthy_mixed_precision")
    symptoms = [(each.kind, each.names) for each in dbgstream.check(recording, run=name)]
    assert symptoms == ([SYMPTOMS[name]] if name in SYMPTOMS else [])
    assert recording.notes("checkup", run=name)[-1].data["unseen"] == []


@pytest.mark.parametrize("backend", EVERYWHERE)
def test_the_callback_passes_the_tests_of_live_py(plain):
    assert plain.exists()


@pytest.mark.parametrize(
    ("backend", "names"),
    [
        ("torch", SAVED),
        *(
            pytest.param(each, [*COMPARED, *SAVED, "custom_step"], marks=pytest.mark.soak)
            for each in EVERYWHERE
        ),
    ],
)
def test_run_with_skip_saves_each_script(launch, backend, names):
    names = runnable(backend, names)
    command = tuple(dbgstream_command("run", "--on-fault", "skip"))
    directory = launch(command, backend, *map(script, names))
    with dbgstream.Recording(directory / "dbgstream-runs") as recording:
        for name in names:
            finding = dbgstream.why(recording, run=name)
            assert (finding.step, finding.action) == (FAULTS[name].step, "skipped")
            assert recording.notes("coverage", run=name)[-1].data["skipped"] == 1
            assert all(np.isfinite(each).all() for each in weights(directory, name))
