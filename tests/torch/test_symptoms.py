"""Unmodified scripts under plain `dbgstream run`, against the answers in symptoms/cases.json."""

import json
from pathlib import Path

FOLDER = Path(__file__).with_name("symptoms")
CASES = {case["name"]: case for case in json.loads((FOLDER / "cases.json").read_text())}
