"""Jobs and listeners as real processes. Each runs a function of `tests.faults.programs`."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from tests.faults.accounting import DEADLINE, eventually

TOKEN = "the-token-of-the-tests"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


class Process:
    def __init__(self, process):
        self._process, self.pid = process, process.pid
        self._errors = asyncio.create_task(process.stderr.read())

    async def hear(self):
        """What it next passes to `say`."""
        async with asyncio.timeout(DEADLINE):
            line = await self._process.stdout.readline()
            assert line, f"it ended early:\n{(await self._errors).decode()}"
        return json.loads(line)

    def nudge(self):
        """Ends its next `wait_for_nudge`."""
        self._process.stdin.write(b"\n")

    def signal(self, number):
        os.kill(self.pid, number)

    async def freeze(self):
        self.signal(signal.SIGSTOP)
        await eventually(lambda: "T" in subprocess.getoutput(f"ps -o stat= -p {self.pid}"))

    async def thaw(self):
        self.signal(signal.SIGCONT)

    async def exit(self, code=0):
        """Waits for that exit status, and returns its standard error."""
        async with asyncio.timeout(DEADLINE):
            errors = (await self._errors).decode()
            assert await self._process.wait() == code, errors
        return errors

    async def kill(self):
        self.signal(signal.SIGKILL)
        await self.exit(-signal.SIGKILL)


@asynccontextmanager
async def spawn(program, **arguments):
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-W", "error", "-m", "tests.faults.programs"),
        *(program, json.dumps(arguments, default=str)),
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[2],
        start_new_session=True,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
    )
    process = Process(child)
    try:
        yield process
    finally:
        if not process._errors.done():  # it, or a child of its, is still there
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        child.stdin.close()
        await asyncio.gather(process._errors, child.stdout.read(), child.wait())
        _join_reaper(child.pid)


def _join_reaper(pid):
    """Python 3.11 waits for a child in a thread, which reports the exit just before its own."""
    for thread in threading.enumerate():
        if thread.name.startswith("asyncio-waitpid") and pid in getattr(thread, "_args", ()):
            thread.join(DEADLINE)


@asynccontextmanager
async def listener_process(**options):
    """With `.url`. It opens the values of every name, and leaves cleanly when nudged."""
    async with spawn("listen", **{"port": 0, "token": TOKEN, **options}) as process:
        process.url = await process.hear()
        yield process
