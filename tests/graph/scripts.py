import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def report_of(module, *arguments):
    """Runs a module of this directory in a process of its own, away from other frameworks."""
    command = [sys.executable, "-m", f"tests.graph.{module}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)
