"""Unmodified scripts under plain `dbgstream run`, against the answers in cases/cases.json."""

import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import dbgstream
from tests.torch.support import JOBS, cli

FOLDER = Path(__file__).with_name("cases")
CASES = {case["name"]: case for case in json.loads((FOLDER / "cases.json").read_text())}

pytestmark = [pytest.mark.peer("torch"), pytest.mark.timeout(900)]


def of_kind(kind):
    return [
        pytest.param(name, marks=pytest.mark.peer(*case["needs"]), id=f"{name}-needs_library")
        if case.get("needs")
        else name
        for name, case in CASES.items()
        if case["kind"] == kind
    ]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cases")
    names = [
        n
        for n, case in CASES.items()
        if all(map(importlib.util.find_spec, case.get("needs") or ()))
    ]
    scripts = [FOLDER / f"{name}.py" for name in names]
    result = cli("run", JOBS / "each_case.py", *scripts, cwd=directory, timeout=800)
    assert "missed something" not in result.stderr, result.stderr
    codes = dict(line.split() for line in result.stdout.splitlines())
    with dbgstream.Recording(directory / "dbgstream-runs") as recording:
        yield SimpleNamespace(recording=recording, codes=codes, directory=directory)


@pytest.mark.parametrize("name", of_kind("nonfinite"))
def test_the_step_the_line_and_the_sample_are_named(launch, name):
    case, finding = CASES[name], dbgstream.why(launch.recording, run=name)
    assert launch.codes[name] == ("1" if case.get("raises") else "0")
    assert (finding.step, finding.pass_, finding.module) == (
        case["step"],
        case["pass"],
        case["module"],
    )
    assert finding.samples == (() if case["sample"] is None else (case["sample"],))
    if case.get("dataset_index") is not None:
        assert finding.dataset_indices == (case["dataset_index"],)
    if case["line_is_an_op"]:
        lines = (FOLDER / f"{name}.py").read_text().splitlines()
        culprit = finding.culprit
        assert (culprit.op, Path(culprit.file).stem) == (case["op"].rstrip("_"), name)
        assert "# culprit" in lines[culprit.line - 1]
        assert culprit.code == lines[culprit.line - 1].strip()


@pytest.mark.parametrize("name", of_kind("healthy"))
def test_a_healthy_script_raises_no_alarm(launch, name):
    assert launch.codes[name] == "0"
    assert dbgstream.why(launch.recording, run=name) is None
    (coverage,) = launch.recording.notes("coverage", run=name)
    assert (coverage.data["final"], coverage.data["first_step"], coverage.data["gaps"]) == (
        True,
        0,
        [],
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("labels_all_ignored", "Every label is ignored (-100)"),
        ("ctc_short_input", "No CTC alignment exists"),
        ("attention_masked_row", "A row is masked whole"),
        ("ppo_single_advantage", "The std of a single element"),
        ("batchnorm_stats_amp", "past 65,504"),
        (
            "batchnorm_stats_amp",
            "running statistics norm.running_mean, norm.running_var are now ruined",
        ),
        ("where_exp_grad", "exp(104.6) = inf"),
        ("where_exp_grad", "row 3 of the batch: input/0[3, 0] = 900"),
        ("wgan_gp_sqrt", "the gradient of sqrt(0) is"),
        ("blank_image_minmax", "item 43 of the dataset"),
        ("slow_divergence", "diverging"),
        ("adam_eps_fp16", "an eps of 1e-08 is 0"),
    ],
)
def test_a_well_known_cause_is_said_plainly(launch, name, words):
    assert words in str(dbgstream.why(launch.recording, run=name))


def test_the_command_gives_the_same_answer(launch):
    answer = json.loads(cli("why", "--json", "--run", "kl_log_zero", cwd=launch.directory).stdout)
    assert (answer["culprit"]["op"], answer["samples"]) == ("log", [5])
    assert (answer["reproduced"], answer["action"]) == (True, "continued")
    assert answer["culprit"]["operands"][0]["value"] == 0
