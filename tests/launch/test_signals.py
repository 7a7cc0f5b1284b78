"""However a signal is addressed, the job gets it once."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.cli.support import COMMAND

# Each delivery is a byte, so two that a Python handler would see as one are still two.
JOB = """
import os, signal, sys
if "apart" in sys.argv:
    os.setpgrp()
reading, writing = os.pipe()
os.set_blocking(writing, False)
signal.set_wakeup_fd(writing)
for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
    signal.signal(number, lambda *_: None)
print(os.getpid(), flush=True)
while True:
    print(signal.Signals(os.read(reading, 1)[0]).name, flush=True)
"""


@pytest.fixture
def start():
    started = []

    def start(*arguments):
        command = [*COMMAND, "run", "--no-trap", "-c", JOB, *arguments]
        run = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
        started.append((run, int(run.stdout.readline())))
        return run

    yield start
    for run, job in started:
        with suppress(ProcessLookupError):
            os.kill(job, signal.SIGKILL)
        run.communicate()


def to_run(run, number):
    run.send_signal(number)


def to_group(run, number):
    os.killpg(run.pid, number)


def to_each_process(run, number):
    """As Slurm and systemd do."""
    for process in [psutil.Process(run.pid), *psutil.Process(run.pid).children()]:
        process.send_signal(number)


def received(run):
    """All up to a last signal, which `run` passes on after any that it got before."""
    names = [run.stdout.readline().strip()]
    to_run(run, signal.SIGUSR2)
    while (name := run.stdout.readline().strip()) != "SIGUSR2":
        assert name, "the job has ended"
        names.append(name)
    return names


def test_each_signal_arrives_once(start):
    run = start()
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
        for send in to_group, to_run, to_each_process:
            send(run, number)
            assert received(run) == [number.name], send.__name__


def test_a_job_that_has_left_the_group_still_gets_it(start):
    run = start("apart")
    to_group(run, signal.SIGTERM)
    assert received(run) == ["SIGTERM"]


def test_nohup_reaches_the_job():
    code = "import signal; print(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)"
    command = ["nohup", *COMMAND, "run", "--no-trap", "-c", code]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "True\n"
