"""The commands of the README and the tutorial, typed in order at real processes.

Each must print the lines that the page shows, in which `...` stands for anything.
"""

import re
import shlex
import shutil
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import dbgstream
from tests.cli.support import EXAMPLES, ROOT, cli, cli_json, eventually
from tests.torch.support import torch


@dataclass
class Typed:
    command: str
    shown: list[str]

    def check(self, child):
        for line in self.shown:
            pattern = ".*".join(re.escape(part) for part in re.sub(" +", " ", line).split("..."))
            # The last digits of a loss depend on the platform.
            pattern = re.sub(r"(loss\\ 0\\\.0)\d+", r"\1\\d+", pattern)
            child.expect(pattern.replace(r"\ ", " +"))


def transcript(page):
    blocks = re.findall(r"^```console\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    entries = re.split(r"^(?:\$|\(dbgstream\)) ", "".join(blocks), flags=re.M)[1:]
    for command, *shown in map(str.splitlines, entries):
        yield Typed(command, [line for line in shown if line != "..."])


@pytest.fixture
def start(spawn, tmp_path, monkeypatch):
    """Starts a command in a directory like a clone, and waits for what the page shows of it."""
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def start(typed, **options):
        program, *arguments = shlex.split(typed.command)
        if program == "python":
            options["program"] = [sys.executable]
        child = spawn(*arguments, **options)
        typed.check(child)
        return child

    return start


def test_the_readme_and_the_tutorial_show_the_same_job_and_commands():
    readme = (ROOT / "README.md").read_text()
    tutorial = list(transcript("docs/tutorial.md"))
    assert next(transcript("README.md")) == tutorial[0]
    for command in re.findall(r"^(dbgstream (?!attach).*?) +#", readme, re.M):
        assert any(typed.command.startswith(command) for typed in tutorial), command


@pytest.mark.peer("torch")
def test_the_readme_saves_a_run_that_is_otherwise_lost(start):
    plain, saved, why = transcript("README.md")
    for typed in (plain, saved, why):
        assert start(typed).wait() == 0
    assert re.search(r"^0\b", cli("show", "loss").stdout, re.M)
    assert "No symptom" in cli("check").stdout


@pytest.mark.peer("torch")
def test_the_tutorial_from_a_running_job_to_the_next_days_export(start, tmp_path):
    _, *rest = transcript("docs/tutorial.md")
    typed = iter(rest)

    def run():
        child = start(next(typed))
        assert child.wait() == 0, child.text

    def converse(lines):
        prompt = start(next(typed), terminal=True)
        for _ in range(lines):
            prompt.expect(r"\(dbgstream\) ")
            answer = next(typed)
            prompt.send(answer.command)
            answer.check(prompt)
        assert prompt.wait() == 0, prompt.text
        return int(re.search(r"step (\d+)", prompt.text)[1])

    job = start(next(typed))
    eventually(lambda: "skipped" in cli("status").stdout)
    for _ in ("why", "ls", "tail"):
        run()
    repaired = {converse(3), converse(2)}
    run()
    stopped = converse(3)
    job.expect(r"Stopped: ")
    assert job.process.wait(60) == 1

    (path,) = tmp_path.rglob("*.pt")
    assert path.name in job.text
    saved = torch.load(path, weights_only=True)
    assert saved["step"] == stopped
    torch.testing.assert_close(saved["model"]["head.weight"], torch.ones(1, 4), rtol=0, atol=0.3)
    with dbgstream.Recording("dbgstream-runs") as recording:
        skipped = {note.step for note in recording.notes("skipped")}
    assert [step % 50 for step in repaired] == [40, 40]
    assert (40 in skipped, repaired & skipped) == (True, set())

    for _ in ("show", "export"):
        run()
    assert next(typed, None) is None
    assert any((array == -1).any() for array in dict(np.load("step40.npz")).values())


def test_a_job_with_taps_is_found_by_a_later_listener_and_repaired(serve, spawn):
    job = spawn(EXAMPLES / "plain_loop.py", "--delay", 0.005, program=[sys.executable])
    job.expect("step 40: loss nan")
    serve("--watch", "*")
    eventually(lambda: len(cli_json("ls")) == 5)
    assert re.search(
        r"features +float32\[16,4\] +1 NaN", cli("tail", "--when", "nan", "-n", 3).stdout
    )
    # The watch may begin in a bad step.
    assert re.search("features (made the first NaN|already held NaN)", cli("why").stdout)

    prompt = spawn("break", "features", "--when", "nan", terminal=True)
    step = int(prompt.expect(r"Paused run regression, rank 0, step (\d+), at features")[1])
    for line in ("fix 0", "continue"):
        prompt.expect(r"\(dbgstream\) ")
        prompt.send(line)
    assert np.isfinite(float(job.expect(rf"step {step}: loss (\S+)\n")[1]))
    prompt.expect("goes on with your value")
    assert prompt.stop() == 130
