"""The fuzzer's targets keep working, on their seeds and on the ends of every range."""

import subprocess
import sys
from pathlib import Path

REPLAY = """
from scripts.fuzz import TARGETS, batches, v1
from tests.faults.raw import batch

for target, seeds in TARGETS.values():
    for data in seeds():
        target(data)
for extreme in (-(1 << 63), -2, (1 << 63) - 1):
    for column in ("seq", "step", "iteration"):
        batches(bytes(batch(**{column: [extreme]})))
    batches(bytes(batch(wall_time=[extreme * 1e289])))
    batches(bytes(v1.Batch(names=[v1.Name("x", shape=[extreme], has_shape=True)])))
"""


def test_whatever_is_accepted_can_be_passed_on_and_recorded():
    command = [sys.executable, "-W", "error", "-c", REPLAY]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
