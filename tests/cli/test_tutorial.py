"""The commands of docs/tutorial.md, typed in order at real processes."""

import re
import shlex
import sys

import numpy as np

from tests.cli.support import ROOT, cli_json, eventually


def test_from_a_running_job_to_the_next_days_export(serve, spawn, tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    commands = [shlex.split(line) for line in re.findall(r"^\$ dbgstream (.*)", page, re.M)]
    typed = iter(commands)

    def run(*expected):
        child = spawn(*next(typed), cwd=tmp_path)
        assert child.wait() == 0, child.text
        assert all(re.search(text, child.text, re.M) for text in expected), child.text

    # The job first: it is already running when someone comes to look.
    job = spawn(ROOT / "examples/plain_loop.py", "--delay", 0.005, program=[sys.executable])
    job.expect("step 40: loss nan")
    server = serve(*next(typed)[1:], cwd=tmp_path)
    eventually(lambda: len(cli_json("ls")) == 5)

    run(r"^features +float32\[16,4\]$")
    run("Added rule")
    run(r"features +float32\[16,4\] +1 NaN")
    eventually(lambda: cli_json("status")["runs"][0]["events"] >= 50 * 5)
    run("features (made the first NaN|already held NaN)")  # the watch may begin in a bad step
    run(r"^\d+-\d+ .* \d+ NaN$")

    prompt = spawn(*next(typed), terminal=True, cwd=tmp_path)
    step = int(prompt.expect(r"Paused run regression, rank 0, step (\d+), at features")[1])
    assert step % 50 == 40
    for line in re.findall(r"^\(dbgstream\) (.*)", page, re.M):
        prompt.expect(r"\(dbgstream\) ")
        prompt.send(line)
    assert np.isfinite(float(job.expect(rf"step {step}: loss (\S+)\n")[1]))
    prompt.expect("goes on with your value")
    assert prompt.stop() == 130
    assert "[5, 2] = nan" in prompt.text
    run("Removed rule")

    assert server.stop() == 0
    for command in commands:
        command[:] = [str(step) if word == "340" else word for word in command]
    run(r"^regression +0 +\d+-\d+")
    run(r"^-1\.$")
    run("Wrote")
    assert next(typed, None) is None
    assert any(np.isnan(array).any() for array in dict(np.load(tmp_path / "nan.npz")).values())
