"""status, ls, watch, unwatch and tail, on a listener and a job in this process."""

import re

import numpy as np
import pytest

import dbgstream
from tests.cli.support import cli, cli_json, event, eventually, strict_json
from tests.store import builders


def one_step(job):
    job.tap("dense/out", np.full((2, 3), job.current_step, np.float32))
    job.tap("loss", np.float64("nan"))
    job.step()
    job.flush()


def test_ls_lists_names_that_were_never_opened(job):
    assert "No job has offered" in cli("ls").stderr
    one_step(job)
    cli("watch", "loss")
    assert [line.split() for line in cli("ls").stdout.splitlines()] == [
        ["NAME", "TYPE", "WATCHED"],
        ["dense/out", "float32[2,3]"],
        ["loss", "float64[]", "stats"],
    ]
    (name,) = cli_json("ls", " dense* \r")
    assert (name["name"], name["shape"], name["run"]) == ("dense/out", [2, 3], "train")


def test_ranks_share_a_row(live):
    for rank in (0, 1, 2, 5):
        with dbgstream.connect_sync(run="ddp", rank=rank) as job:
            job.publish("w", np.zeros(2))
    assert cli("ls").stdout.splitlines()[1].split() == ["w", "float64[2]", "0-2,5"]


def test_the_connected_run_comes_first_and_is_the_one_that_rules_are_checked_against(job):
    for run in ("early", "late"):
        with dbgstream.connect_sync(run=run) as ended:
            ended.publish("old", 1.0)
            ended.publish("loss", 1.0)
    one_step(job)
    assert [line.split(maxsplit=2)[::2] for line in cli("ls").stdout.splitlines()[1:]] == [
        ["dense/out", "train"],
        ["loss", "train and 2 more"],
        ["old", "late and 1 more"],
    ]
    eventually(lambda: sum(job["connected"] for job in cli_json("status")["jobs"]) == 1)
    assert "only runs that have ended" in cli("watch", "old").stderr
    assert not cli("watch", "loss").stderr


@pytest.mark.parametrize("command", ["tail", "break"])
def test_a_command_that_waits_says_why_nothing_comes(job, spawn, command):
    child = spawn(command, "loss")
    eventually(lambda: job.is_open("loss"))
    job.note("notice", {"text": "compiled code skips hooks"})
    child.expect("run train, rank 0: compiled code skips hooks")
    assert child.stop() == 130


def test_with_no_listener_it_reads_what_run_recorded_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    builders.record(tmp_path / "dbgstream-runs", [event("loss", 0.5)])
    result = cli("show", "loss")
    assert "0.5" in result.stdout and "reading dbgstream-runs" in result.stderr
    assert [run["run"] for run in cli_json("status")["runs"]] == ["train"]
    monkeypatch.setenv("DBGSTREAM_URL", str(tmp_path / "none"))
    cli("show", "loss", code=3)


def test_a_pattern_that_matches_nothing_suggests_names(job):
    one_step(job)
    result = cli("ls", "dense", "--json", code=1)
    assert strict_json(result.stdout) == []
    assert "no tensor matches 'dense'\nDid you mean 'dense/out'?" in result.stderr
    assert "Did you mean 'loss'?" in cli("watch", "Loss").stderr
    assert [rule["pattern"] for rule in cli_json("status")["rules"]] == ["Loss"]


def test_watch_opens_a_gate_and_unwatch_closes_it(job):
    one_step(job)
    rule = cli_json("watch", "dense/*", "--mode", " Values")
    assert (rule["mode"], rule["matches"]) == ("values", 1)
    one_step(job)
    assert "Removed rule" in cli("unwatch", rule["id"]).stdout
    eventually(lambda: not job.is_open("dense/out"))
    one_step(job)
    shown = cli_json("show", "dense/out", "[0]")
    assert ([row["step"] for row in shown["history"]], shown["value"]) == ([1], [1, 1, 1])


def test_unwatch_never_guesses(live):
    first = cli_json("watch", "a")["id"]
    second = cli_json("watch", first)["id"]
    assert f"--id {first} or --id {second}" in cli("unwatch", first, code=2).stderr
    assert f"{first} ('a')" in cli("unwatch", "b", code=1).stderr
    cli("unwatch", code=2)
    assert [rule["id"] for rule in cli_json("unwatch", "--id", second)] == [second]
    assert [rule["id"] for rule in cli_json("unwatch", "a")] == [first]
    cli("watch", "c")
    assert len(cli_json("unwatch", "--all")) == 1
    assert cli_json("status")["rules"] == []


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("NaN", "nan"), (" Non-Finite ", "nonfinite"), ("absmax>1e4", "absmax > 10000")],
)
def test_conditions_as_people_type_them(live, typed, meant):
    assert cli_json("watch", "*", "--when", typed)["when"] == meant


@pytest.mark.parametrize("form", ["localhost:{}", " 127.0.0.1:{} ", "grpc://localhost:{}/"])
def test_addresses_as_people_type_them(live, form):
    status = cli_json("status", "--url", form.format(live.port), "--token", live.token)
    assert status["urls"] == list(live.urls)


def test_the_token(live, monkeypatch):
    assert "DBGSTREAM_TOKEN" in cli("status", "--url", live.url, code=4).stderr
    assert "guess" not in cli("ls", "--url", live.url, "--token", "guess", code=4).output
    monkeypatch.setenv("DBGSTREAM_TOKEN", live.token)
    cli("status", "--url", live.url)


def test_status(job):
    cli("watch", "*", "--every", 2)
    for _ in range(3):
        one_step(job)
    job.note("notice", {"text": "compiled code skips hooks"})
    job.flush()
    text = cli("status").stdout
    assert re.search(r"^train +0 +running +[23] +4 ", text, re.M)
    assert re.search(r"\* +stats +every 2$", text, re.M)
    assert "run train, rank 0: compiled code skips hooks" in text
    data = cli_json("status")
    assert (data["jobs"][0]["received"], data["runs"][0]["events"]) == (4, 4)


def test_tail_opens_gates_while_it_runs(job, spawn):
    one_step(job)
    tail = spawn("tail", "--count", 2)
    eventually(lambda: job.is_open("loss"))
    one_step(job)
    assert tail.wait() == 0
    assert [line.split() for line in tail.text.splitlines()] == [
        ["run", "train"],
        ["step", "1", "dense/out", "float32[2,3]", "min", "1", "max", "1", "mean", "1", "std", "0"],
        ["step", "1", "loss", "float64[]", "1", "NaN"],
    ]
    eventually(lambda: not job.is_open("loss"))


def test_tail_as_json_lines_until_the_pipe_closes(job, spawn):
    one_step(job)
    tail = spawn("tail", "--when", "nan", "--mode", "values", "--json")
    eventually(lambda: job.is_open("loss"))
    one_step(job)
    line = strict_json(tail.expect(r".*\n")[0])
    assert (line["name"], line["value"], line["stats"]["nan"]) == ("loss", "NaN", 1)
    tail.hang_up()
    one_step(job)
    assert tail.wait() == 141


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["watch", ""], "the pattern is empty"),
        (["watch", "x", "--when", "absmax"], "cannot read the condition"),
        (["tail", "--when", "max > 1,5"], "is not a number"),
        (["break", "x", "--every", "0"], "not a whole number from 1"),
        (["watch", "x", "--mode", "break"], "dbgstream break"),
        (["watch", "x", "--mode", "all"], "use stats or values"),
        (["status", "--url", "localhost:port"], "port"),
        (["status", "--url", "file:///tmp/dump"], "file"),
    ],
)
def test_mistakes_are_found_before_connecting(arguments, message):
    assert message in cli(*arguments, code=2).stderr


@pytest.mark.parametrize(
    "command",
    ["status", "ls", "watch x", "unwatch 1", "tail", "break x", "show x", "export x.npz"],
)
def test_with_no_listener_the_message_says_how_to_start_one(command, short_home):
    result = cli(*command.split(), code=3)
    assert "dbgstream serve" in result.stderr
    assert short_home in result.stderr
    assert not result.stdout
