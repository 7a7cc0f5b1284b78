"""Queries of a name that was launched more than once."""

import re

import pytest

from dbgstream import Recording, diff
from dbgstream._store import Recorder
from tests.cli.support import cli, cli_json
from tests.store.builders import tensor


@pytest.fixture
def launches(tmp_path):
    for launch, value in (("old", 1.0), ("new", 2.0)):
        with Recorder(tmp_path / launch, durable=False) as recorder:
            recorder.write([tensor("x", value, "train", step=step) for step in range(40)], launch)
    return "--record", tmp_path


@pytest.mark.parametrize(("run", "value"), [("train", 2), ("train@new", 2), ("train@old", 1)])
def test_show_reads_one_launch(launches, run, value):
    text = cli("show", "x", "--run", run, "--rows", 2, *launches).stdout
    assert re.search(rf"^20-39 +{value} +{value} +{value} +0$", text, re.M)
    assert "no tensor matches 'y'" in cli("show", "y", "--run", run, *launches, code=1).stderr


@pytest.mark.parametrize("sides", [(), ("train@old", "train"), ("train@old@0", "train@new")])
def test_diff_compares_two_launches_of_one_name(launches, sides):
    result = cli_json("diff", *sides, *launches, code=1)
    assert (result["a"]["run"], result["b"]["run"]) == ("train@old", "train")


def test_two_names_of_one_launch_are_no_agreement(launches):
    assert "both sides are" in cli("diff", "train", "train@new", *launches, code=2).stderr


def test_a_folder_that_cannot_be_read_may_hold_another_rank(launches, tmp_path):
    assert diff(Recording(tmp_path), tolerance=1).verdict == "rounding"
    (tmp_path / "node1").mkdir()
    (tmp_path / "node1" / "index.sqlite").write_bytes(b"not an index" * 100)
    result = diff(Recording(tmp_path), tolerance=1)
    assert result.unverified == ("lost",) and "node1" in str(result)


def test_ls_knows_the_newest_launch_by_its_full_name(launches):
    said = cli("ls", "y", "--run", "train@new", *launches, code=1).stderr
    assert "no tensor matches 'y'" in said
