"""Unmodified scripts under `dbgstream run`. Each faulty one goes wrong in row 5 of step 3."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import dbgstream
from tests.torch.support import DEADLINE, cli

pytestmark = [pytest.mark.peer("tensorflow", "keras"), pytest.mark.timeout(900)]

HERE = Path(__file__).parent
# The pass, the layer and the op.
FAULTS = {
    "log_features": ("forward", "log_prices", "log"),
    "module_elu": ("backward", "act", "exp"),
    "bare_distance": ("backward", "loss", "sqrt"),
    "vae_noise": ("forward", "loss", "exp"),
    "compiled_model": ("backward", "root", "sqrt"),
    "mobilenet_blank": ("forward", "loss", "div"),
    "checkpointed": ("backward", "length", "sqrt"),
    "graph_gradients": ("forward", "rate", "div"),
    "mirrored": ("forward", "root", "sqrt"),
    "second_model": ("forward", "log_counts", "log1p"),
}
FAULTY = [
    *("log_features-eager", "log_features-graph", "log_features-xla"),
    *("module_elu-eager", "module_elu-graph", "module_elu-xla"),
    *("bare_distance-eager", "bare_distance-graph", "vae_noise-graph", "compiled_model-graph"),
    *("checkpointed-eager", "checkpointed-graph", "graph_gradients-graph", "mirrored-graph"),
    *("second_model-eager", "second_model-graph", "mobilenet_blank-graph"),
]
HEALTHY = [
    *("healthy_masks-eager", "healthy_masks-graph", "healthy_gan-eager", "healthy_gan-graph"),
    *("healthy_scaling-eager", "healthy_scaling-graph", "healthy_scaling-xla"),
]
SKIPPED = [case for case in FAULTY if not case.startswith(("mobilenet", "module_elu-xla"))]


def results(directory, case):
    with np.load(directory / f"{case}.npz") as saved:
        return {name: saved[name] for name in saved}


@contextmanager
def launched(directory, options, cases):
    result = cli("run", *options, HERE / "each_case.py", *cases, cwd=directory, timeout=800)
    assert "Traceback" not in result.stderr, result.stderr
    assert "AutoGraph" not in result.stderr, result.stderr
    assert result.stdout.split() == [word for case in cases for word in (case, "0")]
    with dbgstream.Recording(directory / "dbgstream-runs") as recording:
        yield SimpleNamespace(recording=recording, directory=directory)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plain")
    command = [sys.executable, HERE / "each_case.py", *FAULTY, *HEALTHY]
    subprocess.run(command, cwd=directory, check=True, capture_output=True, timeout=800)
    return directory


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    with launched(tmp_path_factory.mktemp("watched"), [], FAULTY + HEALTHY) as launch:
        yield launch


@pytest.fixture(scope="module")
def skipping(tmp_path_factory):
    with launched(tmp_path_factory.mktemp("skip"), ["--on-fault", "skip"], SKIPPED) as launch:
        yield launch


@pytest.mark.parametrize("case", FAULTY)
def test_the_step_pass_layer_op_line_and_row_are_named(watched, case):
    name = case.split("-")[0]
    finding = dbgstream.why(watched.recording, run=case)
    culprit = finding.culprit
    assert (finding.step, finding.pass_, finding.module, culprit.op) == (3, *FAULTS[name])
    assert Path(culprit.file) == HERE / "cases" / f"{name}.py"
    assert culprit.code.endswith("# culprit")
    made = "gradient" if (finding.pass_, culprit.op) == ("backward", "sqrt") else "result"
    assert f"first bad   the {made} of {culprit.op}, float32" in str(finding)
    assert (finding.samples, finding.reproduced, finding.action) == ((5,), True, "continued")


@pytest.mark.parametrize("case", FAULTY + HEALTHY)
def test_training_is_bit_identical_and_the_loss_has_its_history(plain, watched, case):
    expected, found = results(plain, case), results(watched.directory, case)
    for name, array in expected.items():
        assert found[name].tobytes() == array.tobytes(), name
    for name, losses in zip(("loss", "loss/1"), np.atleast_2d(expected["losses"].T), strict=False):
        history = watched.recording.vitals(name, run=case)
        assert history.steps.tolist() == list(range(len(losses)))
        np.testing.assert_allclose(history.values, losses, rtol=1e-6)


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_script_raises_no_alarm(watched, case):
    assert dbgstream.why(watched.recording, run=case) is None
    assert dbgstream.check(watched.recording, run=case) == []
    coverage = watched.recording.notes("coverage", run=case)[-1].data
    assert (coverage["final"], coverage["first_step"], coverage["gaps"]) == (True, 0, [])
    assert bool(coverage["scaler_skipped"]) == ("scaling" in case)


@pytest.mark.parametrize("case", SKIPPED)
def test_skipping_saves_the_run(plain, skipping, case):
    assert not all(np.isfinite(each).all() for each in results(plain, case).values())
    found = results(skipping.directory, case)
    assert np.isfinite(np.delete(found.pop("losses"), 3, axis=0)).all()
    assert all(np.isfinite(each).all() for each in found.values())
    finding = dbgstream.why(skipping.recording, run=case)
    assert (finding.step, finding.action) == (3, "skipped")
    assert finding.culprit.op == FAULTS[case.split("-")[0]][2]


def test_show_loss_prints_the_history(watched):
    shown = cli("show", "loss", "--run", "module_elu-graph", cwd=watched.directory)
    assert (shown.returncode, "1.21" in shown.stdout) == (0, True), shown


def test_run_does_not_import_tensorflow_for_a_script_that_does_not(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import sys\nprint({'tensorflow', 'keras'} & set(sys.modules))")
    assert cli("run", script, cwd=tmp_path, timeout=DEADLINE).stdout == "set()\n"
