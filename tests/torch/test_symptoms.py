"""Unmodified scripts under plain `dbgstream run`, against the answers in symptoms/cases.json."""

import importlib.util
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

import dbgstream
from tests.torch.support import JOBS, cli

FOLDER = Path(__file__).with_name("symptoms")
CASES = {case["name"]: case for case in json.loads((FOLDER / "cases.json").read_text())}
# A symptom is dated by the first sample that shows it. These have a sharp start, seen every step.
EXACT = ("spike", "eval_mode", "gradients_not_cleared")

pytestmark = [pytest.mark.peer("torch"), pytest.mark.timeout(900)]


def is_runnable(case):
    if not all(map(importlib.util.find_spec, case["needs"])):
        return False
    # They download a model, and take as long as all the others together.
    return not case.get("pretrained") or bool(os.environ.get("DBGSTREAM_TEST_PRETRAINED"))


def of_kind(kind):
    return [name for name, case in CASES.items() if case["kind"] == kind and is_runnable(case)]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    directory = tmp_path_factory.mktemp("symptoms")
    scripts = [FOLDER / f"{name}.py" for name, case in CASES.items() if is_runnable(case)]
    result = cli("run", JOBS / "each_case.py", *scripts, cwd=directory, timeout=800)
    assert "missed something" not in result.stderr, result.stderr
    codes = dict(line.partition(" ")[::2] for line in result.stdout.splitlines())
    with dbgstream.Recording(directory / "dbgstream-runs") as recording:
        yield SimpleNamespace(recording=recording, codes=codes, cwd=directory, log=result.stderr)


def names_module(symptom, module):
    return module is None or any(f"{name}.".startswith(f"{module}.") for name in symptom.names)


@pytest.mark.parametrize("name", of_kind("silent"))
def test_the_symptom_and_its_module_are_named(launch, name):
    case, found = CASES[name], dbgstream.check(launch.recording, name)
    assert launch.codes[name] == "0"
    for wanted in case["symptoms"]:
        alike = [each for each in found if each.kind == wanted["kind"]]
        (symptom,) = [each for each in alike if names_module(each, wanted["module"])]
        assert list(symptom.samples) == wanted.get("rows", [])
        if symptom.kind in EXACT:
            assert symptom.step == wanted["step"]
        else:
            assert abs(symptom.step - wanted["step"]) <= 10
    expected = {each["kind"] for each in case["symptoms"]}
    assert {each.kind for each in found} <= {*expected, *case["allowed"]}


@pytest.mark.parametrize("name", of_kind("healthy"))
def test_ordinary_practice_raises_no_alarm(launch, name):
    examination = dbgstream.examine(launch.recording, name)
    assert (launch.codes[name], examination.symptoms) == ("0", ())
    assert examination.judged.startswith("steps 0 to ")


def test_a_symptom_is_logged_once_and_listed_at_the_end(launch):
    assert launch.log.count("dbgstream: eval_mode, step 150:") == 1
    assert launch.log.count("  eval_mode, step 150:") == 1


def test_the_history_goes_back_to_the_first_step(launch):
    assert list(launch.recording.vitals("loss", run="four_faults").steps) == list(range(40))
    dead = launch.recording.vitals("act/dead", run="four_faults")
    assert dead.steps[0] == 0
    assert list(dead.values > 0.5) == list(dead.steps >= 10)


def test_a_spike_keeps_its_batch(launch):
    (spike,) = dbgstream.check(launch.recording, "sentinel_target")
    saved = [e for name in spike.batch for e in launch.recording.events(name=name, run=spike.run)]
    assert any((event.value[5] == -9999).any() and event.step == 70 for event in saved)


def test_the_commands_give_the_same_answer(launch):
    result = cli("check", "--json", "--run", "left_in_eval", cwd=launch.cwd)
    assert (result.returncode, json.loads(result.stdout)[0]["kind"]) == (1, "eval_mode")
    muted = cli("check", "--run", "left_in_eval", "--mute", "Eval-Mode", cwd=launch.cwd)
    assert (muted.returncode, "Muted: eval_mode" in muted.stdout) == (0, True)
    assert cli("check", "--run", "absent", cwd=launch.cwd).returncode == 2
    assert (
        "eval_mode. See `dbgstream check`"
        in cli("why", "--run", "left_in_eval", cwd=launch.cwd).stdout
    )
