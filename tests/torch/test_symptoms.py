"""Unmodified scripts under plain `dbgstream run`, against the answers in symptoms/cases.json."""

import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import dbgstream
from tests.torch.support import JOBS, cli

FOLDER = Path(__file__).with_name("symptoms")
CASES = {case["name"]: case for case in json.loads((FOLDER / "cases.json").read_text())}
