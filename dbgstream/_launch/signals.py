"""Runs the job as a child that gets each signal once.

The child stays in our process group, so that the terminal and job control treat it as they would
without us. A signal to the group, or to every process of a Slurm step or a systemd unit, then
reaches it directly, and one to our pid alone must be passed on. A signal does not say how it was
addressed, so a second, idle child stands beside the job: what that one got, the job got too.
"""

import asyncio
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from subprocess import DEVNULL, PIPE

import anyio

from .._wire import tasks

RELAYED = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGALRM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGXCPU),
)
# Slurm and systemd signal one process after another, and `timeout` us and then the group.
_SPREAD_SECONDS = 0.25
_ANSWER_SECONDS = 5

# Writes the number of each signal, and answers each byte that it reads with a zero. Signals are
# delivered before `read` returns, so the zero comes after all that were sent before the question.
_WITNESS = f"""
import os, signal
for number in {[int(number) for number in RELAYED]}:
    signal.signal(number, lambda *_: None)
os.set_blocking(1, False)
signal.set_wakeup_fd(1)
while os.read(0, 1):
    os.write(1, bytes(1))
"""


class _Witness:
    def __init__(self, process: asyncio.subprocess.Process | None) -> None:
        self._process = process
        self._last_got: dict[int, float] = {}
        self._asked = self._answered = 0
        self._changed = tasks.Signal()

    async def listen(self) -> None:
        while self._process and self._process.stdout:
            numbers = await self._process.stdout.read(256)
            if not numbers:
                self._process = None
            self._answered += numbers.count(0)
            self._last_got |= dict.fromkeys(numbers, time.monotonic())
            self._changed.notify()

    async def catch_up(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.write(b"?")
            self._asked = question = self._asked + 1
            await self._changed.until(
                lambda: self._answered >= question or not self._process, _ANSWER_SECONDS
            )

    async def got(self, number: int, since: float) -> bool:
        await self.catch_up()
        return self._last_got.pop(number, since - 1) >= since


@asynccontextmanager
async def _witness(arguments: Sequence[str]) -> AsyncIterator[_Witness]:
    # It carries the job's arguments, so that what selects the job by them selects it too.
    command = [sys.executable, "-I", "-S", "-c", _WITNESS, *arguments]
    process = None
    with suppress(OSError):  # then every signal is passed on
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
        )
    witness = _Witness(process)
    listening = tasks.spawn(witness.listen(), "watching for signals")
    try:
        await witness.catch_up()
        yield witness
    finally:
        await tasks.stop(listening)
        if process:
            with suppress(ProcessLookupError):
                process.kill()
            with anyio.CancelScope(shield=True):
                await process.communicate()


class Relay:
    """Takes this process's signals from `run_child` on, and for as long as the loop runs.

    After the child has ended they only set `interrupted`, so its last data is still recorded.
    """

    def __init__(self) -> None:
        self.interrupted = False
        self._received: dict[int, float] = {}
        self._changed = tasks.Signal()

    async def run_child(self, arguments: Sequence[str], environment: Mapping[str, str]) -> int:
        """The child's exit code, as a shell would give it."""
        async with _witness(arguments) as witness:
            # The child inherits that a signal is ignored, as under nohup, and not a handler.
            self._take([n for n in RELAYED if signal.getsignal(n) != signal.SIG_IGN])
            child = await asyncio.create_subprocess_exec(
                *arguments, env=environment, close_fds=False
            )
            started = time.monotonic()
            self._take(RELAYED)
            relaying = tasks.spawn(self._relay(child, started, witness), "passing signals on")
            try:
                code = await child.wait()
            finally:
                await tasks.stop(relaying)
        self.interrupted = False
        return code if code >= 0 else 128 - code

    def _take(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)

    def _on_signal(self, number: int) -> None:
        self.interrupted = True
        self._received.setdefault(number, time.monotonic())
        self._changed.notify()

    async def _relay(
        self, child: asyncio.subprocess.Process, started: float, witness: _Witness
    ) -> None:
        while True:
            await self._changed.until(lambda: self._received)
            number, when = next(iter(self._received.items()))
            await asyncio.sleep(when + _SPREAD_SECONDS - time.monotonic())
            sent_to_all = await witness.got(number, since=when - _SPREAD_SECONDS)
            del self._received[number]
            with suppress(ProcessLookupError):
                in_our_group = os.getpgid(child.pid) == os.getpgrp()
                if not (sent_to_all and in_our_group and when > started):
                    child.send_signal(number)
