"""docs/cli.md against the program."""

import re

import pytest
from typer.main import get_command

from dbgstream._cli import prompt
from dbgstream._cli.app import app
from dbgstream._cli.exits import Code
from tests.cli.support import ROOT, cli

COMMANDS = get_command(app).commands
PAGE = (ROOT / "docs/cli.md").read_text()
SECTIONS = dict(re.findall(r"^## (.*)\n((?s:.*?))(?=^## |\Z)", PAGE, re.M))


def flags(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


def first_column(section):
    return " ".join(re.findall(r"^\| (.*?) \|", section, re.M))


def test_every_command_has_a_section():
    assert [title for title in SECTIONS if title.islower()] == list(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_listed_and_explained(name):
    actual = flags(
        " ".join(
            flag
            for option in COMMANDS[name].params
            for flag in [*option.opts, *option.secondary_opts]
        )
    )
    synopsis = re.search(r"```text\n(.*?)```", SECTIONS[name], re.S)[1]
    assert flags(synopsis) == actual
    own = flags(first_column(SECTIONS[name]))
    assert own <= actual <= own | flags(first_column(SECTIONS["Shared flags"]))
    assert actual <= flags(cli(name, "--help").stdout)


def test_every_exit_code():
    listed = re.findall(r"\d+", first_column(SECTIONS["Exit codes"]))
    assert list(map(int, listed)) == list(Code)


def test_every_prompt_command():
    assert all(f"`{usage}`" in first_column(SECTIONS["break"]) for usage in prompt.HELP)
