"""`--request` on recordings: show, ls, why, diff and export."""

import csv

import numpy as np
import pytest

import dbgstream
from tests.cli.support import cli, cli_json, event
from tests.store import builders

ODD = "=1+1\x1b[2J[bold]"


def served(step, request, hidden, run="server"):
    values = {"input": np.ones(3), "hidden": np.full(3, hidden), "output": np.full(3, 2 * hidden)}
    return [event(name, value, step, run, request=request) for name, value in values.items()]


@pytest.fixture
def record(tmp_path):
    requests = [("a", 1.0), ("b", 1.0), ("c", 5.0), ("bad-1", np.nan), ("bad-2", np.nan)]
    requests += [(ODD, 1.0), ("retried", 1.0), ("retried", 3.0)]
    each = [served(step, *request) for step, request in enumerate(requests, 1)]
    interleaved = [event for group in zip(*each, strict=True) for event in group]
    builders.record(tmp_path / "runs", [*served(1, "old", np.nan, "before"), *interleaved]).close()
    return "--record", tmp_path / "runs"


def test_show_and_ls(record):
    shown = cli_json("show", "hidden", ":", "--request", " c ", *record)
    assert (shown["request"], shown["step"], shown["value"]) == ("c", 3, [5, 5, 5])
    assert "Step 1, request 'old'" in cli("show", "hidden", "--request", "old", *record).stdout
    assert "matches 'z'" in cli("show", "hidden", "--request", "z", *record, code=1).stderr
    assert "empty" in cli("show", "hidden", "--request", "", *record, code=2).stderr
    listed = cli_json("ls", "bad-*", "--requests", *record)
    assert [(r["request"], r["events"], r["nonfinite"]) for r in listed] == [
        ("bad-2", 3, 2),
        ("bad-1", 3, 2),
    ]
    table = cli("ls", "--requests", *record).stdout
    assert len(table.splitlines()) == 9 and "=1+1\\x1b[2J[bold]" in table


def test_why_explains_the_request_that_is_asked_about(record):
    for asked, request in [(None, "bad-1"), ("bad-2", "bad-2"), ("bad*", "bad-1"), ("old", "old")]:
        finding = cli_json("why", *record, *(["--request", asked] if asked else []))
        assert (finding["request"], finding["name"], finding["run_up"]) == (request, "hidden", {})
    assert "Step 5, request 'bad-2'" in cli("why", "--request", "bad-2", *record).stdout
    for request, seen in [("a", "3 tensors"), ("typo", "no request has that id")]:
        text = cli("why", "--request", request, *record, code=1).stdout
        assert "no all-clear" in text and seen in text
    assert not dbgstream.verdict(dbgstream.Recording(record[1]), request="a").clear


def test_diff_compares_two_requests(record):
    def diff(*ids, code):
        return cli("diff", *record, "--json", *(f"--request={id}" for id in ids), code=code)

    assert '"verdict": "identical"' in diff("a", "b", code=0).stdout
    result = dbgstream.diff(dbgstream.Recording(record[1]), request_a="c", request_b="a")
    assert (result.first.name, result.compared, result.steps) == ("hidden", 3, 1)
    assert "A: run 'server', rank 0, request 'c'" in result.report()
    assert "'hidden' at step 7" in diff("retried", code=1).stdout
    assert '"run": "before"' in diff("a", "old", code=1).stdout
    assert "both sides" in diff("a", code=2).stderr
    assert "several requests" in diff("a", "bad-*", code=2).stderr
    assert "no tensor of the request 'z'" in diff("a", "z", code=2).stderr
    assert "once or twice" in diff("a", "b", "c", code=2).stderr


def test_export_selects_and_keeps_the_id_as_text(record, tmp_path):
    cli("export", tmp_path / "odd.csv", "--request", "=*", *record)
    with open(tmp_path / "odd.csv", encoding="utf-8-sig", newline="") as file:
        assert [row["request"] for row in csv.DictReader(file)] == [f"'{ODD}"] * 3
    cli("export", tmp_path / "c.npz", "--request", "c", *record)
    with np.load(tmp_path / "c.npz") as arrays:
        assert list(arrays) == ["input", "hidden", "output"] and arrays["output"][0] == 10
    cli("import", tmp_path / "c.npz", "--record", tmp_path / "again")
    assert {e.request for e in dbgstream.Recording(tmp_path / "again").events()} == {"c"}
