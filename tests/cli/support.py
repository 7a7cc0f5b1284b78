"""Ways to run the command: in this process, as a child, and on a pseudo-terminal."""

import codecs
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from dbgstream._cli.app import app
from tests.store.builders import tensor

COMMAND = [sys.executable, "-m", "dbgstream"]
DEADLINE = 60
ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def cli(*arguments, code=0, stdin=None):
    """Runs a command in this process. Any exception that escapes it fails the test."""
    result = CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def cli_json(*arguments, code=0):
    return strict_json(cli(*arguments, "--json", code=code).stdout)


def event(name, value, step=0, run="train", **fields):
    return tensor(name, value, run, step=step, **fields)


def eventually(question):
    """The first true answer."""
    deadline = time.monotonic() + DEADLINE
    while not (answer := question()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return answer


class Child:
    """A process whose stdout and stderr can be waited for. `terminal` gives it a pty."""

    def __init__(self, command, *, terminal=False, env=None, cwd=None):
        ours, theirs = pty.openpty() if terminal else os.pipe()
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=theirs if terminal else subprocess.PIPE,
            stdout=theirs,
            stderr=theirs,
            env=os.environ
            | {"TERM": "xterm", "NO_COLOR": "1", "PYTHONUNBUFFERED": ""}
            | (env or {}),
            cwd=cwd,
        )
        os.close(theirs)
        self._output = ours
        self._input = ours if terminal else self.process.stdin.fileno()
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self.text = ""
        self._position = 0

    def _read(self, deadline):
        ready = select.select([self._output], [], [], max(deadline - time.monotonic(), 0))[0]
        assert ready, f"timed out after:\n{self.text[-3000:]}"
        try:
            data = os.read(self._output, 1 << 16)
        except OSError:  # how Linux ends a pty
            data = b""
        self.text += self._decoder.decode(data).replace("\r", "")
        return bool(data)

    def expect(self, pattern):
        """Waits for a match that comes after the previous one."""
        deadline = time.monotonic() + DEADLINE
        while not (found := re.compile(pattern).search(self.text, self._position)):
            assert self._read(deadline), f"ended without {pattern!r}:\n{self.text[-3000:]}"
        self._position = found.end()
        return found

    def send(self, line):
        os.write(self._input, f"{line}\n".encode())

    def hang_up(self):
        """Stops reading for good, as `head` does."""
        os.close(self._output)
        self._output = None

    def wait(self):
        deadline = time.monotonic() + DEADLINE
        while self._output is not None and self._read(deadline):
            pass
        assert "Traceback" not in self.text, self.text
        return self.process.wait(DEADLINE)

    def stop(self, number=signal.SIGINT):
        self.process.send_signal(number)
        return self.wait()

    def close(self):
        self.process.kill()
        self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()
        if self._output is not None:
            self.hang_up()
