import signal
import stat

import ml_dtypes
import numpy as np
import pytest

import dbgstream
from tests.cli.support import DEADLINE, cli, cli_json, eventually

BAD = np.array([[1, np.nan, 3], [4, 5, -np.inf]], np.float32)
PROMPT = r"\(dbgstream\) "


@pytest.fixture
def scripted(job, in_thread):
    """Pauses the job at `value` and pipes in `lines`. Gives the output and what the job got."""

    def tap(value):
        eventually(lambda: job.is_open("x"))
        return job.tap("x", value)

    def run(*lines, value=BAD, code=0):
        tapped = in_thread(tap, value)
        result = cli("break", "x", "--count", 1, stdin="\n".join(lines), code=code)
        return result.output, tapped.result(DEADLINE)

    return run


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["fix"], [[1, 0, 3], [4, 5, 0]]),
        (["  FIX  -1e2 \r", ""], [[1, -100, 3], [4, 5, -100]]),
        (["\ufeffset 1\rset 7"], [[7] * 3] * 2),
        (["set [0,1] 2", "set[1, -1] = 6"], [[1, 2, 3], [4, 5, 6]]),
        (["set [:, 1:] [[0, 1], [2, 3]]"], [[1, 0, 1], [4, 2, 3]]),
        (["set [[1, 2, 3], [4, 5, NaN]]"], [[1, 2, 3], [4, 5, np.nan]]),
        (["fix", "undo"], BAD),
    ],
)
def test_edits_reach_the_job(scripted, lines, expected):
    _, got = scripted(*lines, "c")
    np.testing.assert_array_equal(got, np.array(expected, np.float32), strict=True)


def test_looking(scripted):
    text, got = scripted("stats", "where", "p [1, :2]", "[0, 0]", "hist", "help", "continue")
    assert got is BAD
    assert "Paused run train, rank 0, step 0, at x  float32[2,3]" in text
    assert "finite: min 1  max 5  mean 3.25" in text
    assert "[0, 1] = nan\n  [1, 2] = -inf" in text
    assert "\n[4. 5.]\n" in text
    assert "[0, 0]\n1.\n" in text


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_save_and_set_from_files(scripted, tmp_path, monkeypatch, dtype):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.save(tmp_path / "good row.npy", [7.0, 8.0, 9.0])
    lines = ["save ~/bad", "set 0", "set ~/bad.npy", "set [1] '~/good row.npy'", "c"]
    text, got = scripted(*lines, value=BAD.astype(dtype))
    assert "Converted float64 to" in text
    assert got.dtype == dtype
    np.testing.assert_array_equal(got.astype(float), [[1, np.nan, 3], [7, 8, 9]])
    np.testing.assert_array_equal(np.load(tmp_path / "bad.npy"), BAD)
    assert stat.S_IMODE((tmp_path / "bad.npy").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("contine", "try continue"),
        ("set [1, 2]", "has shape [2]; the tensor has [2, 3]"),
        ("set 1e99", "float32 cannot hold 1e+99"),
        ("set 0,5", "cannot read '0,5'"),
        ("set", "needs a value"),
        ("set missing.npy", "missing.npy"),
        ("set pickled.npy", "pickled.npy"),
        ("save pickled.npy", "File exists"),
        ("step 3", "takes nothing"),
    ],
)
def test_a_script_stops_at_its_first_mistake(scripted, tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    np.save("pickled.npy", np.array([{}]))
    text, got = scripted("fix", line, "c", code=2)
    assert message in text
    assert got is BAD


def test_the_end_of_input_sends_no_edit(scripted):
    text, got = scripted("fix")
    assert got is BAD
    assert "your edit was not sent" in text


def test_a_session_on_a_terminal(job, spawn, in_thread):
    terminal = spawn("break", "first", "--when", "NaN", terminal=True)
    terminal.expect("Waiting for first")
    tapped = in_thread(lambda: job.tap("second", job.tap("first", BAD) + 1))
    terminal.expect(rf"1 NaN, 1 -inf(?s:.*){PROMPT}")
    terminal.send("p [5]")
    terminal.expect(rf"error: cannot slice(?s:.*){PROMPT}")
    terminal.send("fix 9")
    terminal.expect(rf"Replaced 2 elements(?s:.*){PROMPT}")
    terminal.send("step")
    terminal.expect(rf"at second(?s:.*)max 10(?s:.*){PROMPT}")
    terminal.send("set [0] 0")
    terminal.expect(PROMPT)
    terminal.send("c")
    assert tapped.result(DEADLINE).tolist() == [[0, 0, 0], [5, 6, 10]]
    terminal.expect("Waiting for first")
    assert terminal.stop() == 130
    assert cli_json("status")["rules"] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_client_releases_the_rank_that_it_held(job, spawn, in_thread, number):
    terminal = spawn("break", "x", "--rank", 0, terminal=True)
    terminal.expect("Waiting for x")
    with dbgstream.connect_sync(run="train", rank=1) as other:
        other.ready()
        held = in_thread(job.tap, "x", BAD)
        terminal.expect(rf"Paused run train, rank 0(?s:.*){PROMPT}")
        assert other.tap("x", BAD) is BAD
        rows = [line.split()[:3] for line in cli("status").stdout.splitlines()]
        assert ["train", "0", "paused"] in rows
        assert ["train", "1", "running"] in rows
    terminal.send("fix")
    terminal.expect(PROMPT)
    assert not held.done()
    assert terminal.stop(number) == (130 if number == signal.SIGINT else -number)
    assert held.result(DEADLINE) is BAD


def test_the_prompt_says_when_someone_else_ends_the_pause(job, spawn, in_thread):
    terminal = spawn("break", "x", terminal=True)
    terminal.expect("Waiting for x")
    held = in_thread(job.tap, "x", BAD)
    terminal.expect(PROMPT)
    cli("unwatch", cli_json("status")["rules"][0]["id"])
    assert held.result(DEADLINE) is BAD
    terminal.expect("this pause has ended")
    terminal.send("fix")
    terminal.expect("rule was removed")
    assert terminal.wait() == 3
    assert "Replaced" not in terminal.text


@pytest.mark.parametrize("paused", [False, True])
def test_the_listener_going_away_ends_the_session(serve, spawn, in_thread, paused):
    server = serve()
    terminal = spawn("break", "x", terminal=True)
    terminal.expect("Waiting for x")
    with dbgstream.connect_sync() as job:
        job.ready()
        tapped = in_thread(job.tap, "x" if paused else "y", BAD)
        if paused:
            terminal.expect(PROMPT)
        server.stop(signal.SIGKILL)
        assert tapped.result(DEADLINE) is BAD
    if paused:
        terminal.expect("this pause has ended")
        terminal.send("c")
    assert terminal.wait() == 3


def test_ranks_come_to_the_prompt_in_turn(live, spawn, in_thread):
    def rank(number):
        with dbgstream.connect_sync(run="ddp", rank=number) as job:
            job.ready()
            return job.tap("x", np.float32(-1))

    terminal = spawn("break", "x", "--count", 3, terminal=True)
    terminal.expect("Waiting for x")
    ranks = [in_thread(rank, number) for number in range(3)]
    eventually(lambda: len(cli_json("status")["pauses"]) == 3)
    for _ in ranks:
        number = terminal.expect(r"Paused run ddp, rank (\d)")[1]
        for line in (f"set {number}", "c"):
            terminal.expect(PROMPT)
            terminal.send(line)
    assert terminal.wait() == 0
    assert [future.result(DEADLINE) for future in ranks] == [0, 1, 2]
    assert f"Also held: run ddp, rank {number}" in terminal.text


def test_step_goes_past_the_count(live, spawn, in_thread):
    def job():
        with dbgstream.connect_sync() as dbg:
            dbg.ready()
            return dbg.tap("x", 1), dbg.tap("y", 2)

    terminal = spawn("break", "x", "--count", 1, terminal=True)
    terminal.expect("Waiting for x")
    running = in_thread(job)
    for line in ("step", "set 5", "c"):
        terminal.expect(PROMPT)
        terminal.send(line)
    assert (terminal.wait(), running.result(DEADLINE)) == (0, (1, 5))
