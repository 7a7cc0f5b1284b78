"""`dbgstream diff`."""

import numpy as np
import pytest

from tests.cli.support import cli, cli_json
from tests.diagnose.test_diff import job
from tests.store.builders import record


@pytest.fixture(autouse=True)
def directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    record(tmp_path / "runs", job("good"), job("7"), job("a@1"), job("bad", wrong=(1, "y")))
    (tmp_path / "empty").mkdir()
    record(tmp_path / "good", job("old", wrong=(0, "x")), job("job"))
    record(tmp_path / "rank1", job("job", rank=1, wrong=(2, "x")))
    record(tmp_path / "other", job("job"), job("job", rank=1))


def test_the_report_and_the_exit_code():
    lines = cli("diff", "good", "bad", "--record", "runs", code=1).stdout.splitlines()
    assert lines[:2] == ["A: run 'good', rank 0", "B: run 'bad', rank 0"]
    assert lines[2].startswith("They part in 'y' at step 1: the error is 0.5")
    assert [line.split()[-1] for line in lines if line.startswith(">")] == ["y"]
    assert "identical" in cli("diff", "good", "7", "--record", "runs").stdout


@pytest.mark.parametrize(
    ("arguments", "a", "b", "code"),
    [
        (["--record", "runs"], "a@1 0", "bad 0", 1),
        (["good", "--record", "runs"], "good 0", "bad 0", 1),
        ([" good ", "a@1", "--record", "~/runs"], "good 0", "a@1 0", 0),
        (["7", "a@1@0", "--record", "runs"], "7 0", "a@1 0", 0),
        (["good", "other"], "job 0", "job 0", 2),  # only `other` has a rank 1
        (["runs"], "a@1 0", "bad 0", 1),
        (["other"], "job 0", "job 1", 0),
        (["~/good/", "rank1"], "job 0", "job 1", 1),
        (["good, rank1", "other"], "job 1", "job 1", 1),
        (["other@0", "./other:1"], "job 0", "job 1", 0),
        (["1", "0", "--record", "good", "--record", "rank1"], "job 1", "job 0", 1),
        (["job@0", "@1", "--record", "other"], "job 0", "job 1", 0),
        (["good", "rank1", "--record", "runs"], "good 0", "job 1", 1),
        (["good", "other", "--run", "job"], "job 0", "job 0", 2),
    ],
)
def test_sides_as_people_type_them(arguments, a, b, code):
    result = cli_json("diff", *arguments, code=code)
    assert [f"{result[side]['run']} {result[side]['rank']}" for side in "ab"] == [a, b]


def test_options_reach_the_comparison():
    both = "diff", "good", "bad", "--record", "runs"
    assert cli_json(*both, "--pattern", "z", code=1)["first"]["step"] == 2
    assert cli_json(*both, "--step", ":1")["compared"] == 3
    assert cli_json(*both, "--tolerance", "0.6")["verdict"] == "rounding"
    assert cli_json(*both, "--step-offset", "1", code=1)["first"]["step"] == 0
    assert cli_json(*both, "--pair", "z = x", code=1)["first"]["name_b"] == "x"


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["goood", "bad", "--record", "runs"], 2, "there is no run 'goood'; try 'good'"),
        (["other@0", "other@5"], 2, "has no rank 5"),
        (["good", "./good"], 2, "are the same side"),
        (["good", "other", "--pair", "x"], 2, "write one = between"),
        (["good", "other", "--step", "9"], 2, "Nothing could be compared"),
        (["good", "empty"], 5, "there is no recording in"),
        (["good", "missing"], 3, "There is no directory 'missing'"),
    ],
)
def test_mistakes_are_not_taken_for_a_difference(arguments, code, message):
    assert message in cli("diff", *arguments, code=code).output


def test_a_live_listener(dbg_listener):
    import dbgstream

    for run, scale in (("before", 1), ("after", 3)):
        with dbgstream.connect_sync(run=run) as dbg:
            dbg.ready()
            dbg.tap("input", np.ones(3))
            dbg.tap("output", np.ones(3) * scale)
    result = cli_json("diff", "before", "after", code=1)
    assert (result["first"]["name"], result["first"]["max_abs"]) == ("output", 2)
