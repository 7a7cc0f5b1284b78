"""Outside the tested versions of JAX, one line says so and the job runs."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.peer("jax")

JOB = """
import jax, jax.interpreters.mlir
{change}
from dbgstream.jax import tap
from dbgstream.testing import BackgroundListener
import dbgstream

with BackgroundListener() as listener, dbgstream.connect_sync(listener.url) as dbg:
    dbg.ready()
    gradient = jax.jit(jax.grad(lambda x: tap("b", tap("a", x, dbg), dbg) ** 2))(3.0)
    dbg.flush()
    print(gradient, len(list(listener.recording.events())))
"""
NEWER = "jax.__version_info__ = 0, 99, 0"


@pytest.mark.parametrize(
    ("change", "events", "says"),
    [
        ("jax.__version_info__ = 0, 5, 3", 0, "does nothing"),
        (NEWER, 4, "trying it"),
        (f"{NEWER}; jax.interpreters.mlir.emit_python_callback = lambda: 0", 0, "does nothing"),
    ],
    ids=["older", "newer", "newer and changed inside"],
)
def test_the_job_runs(change, events, says):
    command = [sys.executable, "-c", JOB.format(change=change)]
    job = subprocess.run(command, capture_output=True, text=True, check=True)
    assert job.stdout == f"6.0 {events}\n"
    (line,) = [line for line in job.stderr.splitlines() if "dbgstream" in line]
    assert "tested with JAX 0.6 to" in line and says in line
