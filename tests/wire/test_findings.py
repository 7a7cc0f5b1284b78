"""The fuzzer's targets keep working on their seeds, and on everything that it has found."""

import subprocess
import sys
from pathlib import Path

FINDINGS = {}

REPLAY = f"""
from scripts.fuzz import TARGETS
for name, (target, seeds) in TARGETS.items():
    for data in [*seeds(), *{FINDINGS!r}.get(name, ())]:
        target(data)
"""


def test_seeds_and_findings():
    command = [sys.executable, "-W", "error", "-c", REPLAY]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
