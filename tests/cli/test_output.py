"""What holds for the output of every command."""

import os
import subprocess
import sys

import numpy as np
import pytest

from dbgstream._cli.options import parse_size
from dbgstream._core.events import Name
from tests.cli.support import COMMAND, cli, cli_json, event

HOSTILE = "[red]a[/]\x1b[2J\x9b\r\n\u202e:smile:"
ESCAPED = r"[red]a[/]\x1b[2J\x9b\r\n\u202e:smile:"


@pytest.mark.parametrize("command", [["ls"], ["status"], ["show", "*"], ["ls", "red"]])
def test_names_stay_text(record, command):
    text = np.array([HOSTILE.encode()], object)
    source = record(event(HOSTILE, text, run=HOSTILE, device=HOSTILE))
    output = cli(*command, *source, code=int("red" in command)).output
    assert ESCAPED in output
    assert all(line.isprintable() for line in output.split("\n"))


def test_json_keeps_names_exact_and_harmless(record):
    source = record(event(HOSTILE, 1))
    assert cli_json("ls", *source)[0]["name"] == HOSTILE
    assert cli("ls", "--json", *source).stdout.strip().isprintable()


def test_wide_characters_keep_columns_straight(record):
    lines = cli("ls", *record(event("注意", 1), event("attn", 1))).stdout.splitlines()
    assert lines[1:] == ["注意  int64[]", "attn  int64[]"]


@pytest.mark.parametrize(
    ("terminal", "no_color", "colored"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_color(record, spawn, terminal, no_color, colored):
    child = spawn("ls", *record(event("x", 1)), terminal=terminal, env={"NO_COLOR": no_color})
    assert child.wait() == 0
    assert ("\x1b" in child.text) == colored


def test_a_terminal_without_unicode(record, spawn):
    source = record(event("größe", np.arange(100)))
    child = spawn("show", "größe", *source, env={"PYTHONIOENCODING": "ascii"})
    assert child.wait() == 0
    assert r"gr\xf6\xdfe" in child.text
    assert "####" in child.text


def test_a_closed_pipe_is_quiet(record):
    source = record(Name("x"))
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "ls", *source], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c_while_it_loads_is_quiet(spawn, tmp_path):
    (tmp_path / "typer.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    child = spawn("tail", env={"PYTHONPATH": str(tmp_path)})
    assert (child.wait(), child.text) == (130, "")


def test_a_stray_argument_is_named_and_escaped():
    assert cli("ls", "a", "b\x1b", code=2).stderr.endswith("unexpected argument 'b\\x1b'\n")


def test_starting_loads_nothing_heavy():
    code = "import sys, dbgstream._cli.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"dbgstream.graph", "torch", "jax", "pyarrow", "uvicorn", "starlette", "grpclib"}
    assert not heavy.intersection(loaded)


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("500MB", 500e6), (" 1.5 GiB ", 3 << 29), ("2g", 2e9), ("1e9", 1e9)],
)
def test_sizes(text, size):
    assert parse_size(text) == size
