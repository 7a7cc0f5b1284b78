"""Contenders take turns within one run, and are reported as ratios with their spread."""

import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import dbgstream


def interleave(contenders, rounds=7):
    """Calls each function once to warm up, then `rounds` times in turn; keeps what it returns."""
    samples = {label: [] for label in contenders}
    for measure in contenders.values():
        measure()
    for number in range(rounds):
        # Alternating the order keeps drift in the machine from favouring one contender.
        for label in list(contenders)[:: -1 if number % 2 else 1]:
            samples[label].append(contenders[label]())
    return samples


def ratio(title, top, bottom, *, at_least=None, at_most=None, detail=""):
    """Reports `top / bottom`, round by round."""
    ratios = [a / b for a, b in zip(top, bottom, strict=True)]
    figure(title, ratios, "x", at_least=at_least, at_most=at_most, detail=detail)


def figure(title, samples, unit, *, at_least=None, at_most=None, detail=""):
    """Prints the median, the range, and whether the median reaches the target."""
    median = statistics.median(samples)
    verdict = ""
    if at_least is not None:
        verdict = f"{'ok' if median >= at_least else 'MISSED'}: at least {at_least:g}"
    if at_most is not None:
        verdict = f"{'ok' if median <= at_most else 'MISSED'}: at most {at_most:g}"
    result = f"{_short(median)} {unit} ({_short(min(samples))} to {_short(max(samples))})"
    print(f"{title:<58} {result:<34} {verdict:<24} {detail}".rstrip(), flush=True)


@contextmanager
def listener_process(home, *arguments):
    command = [sys.executable, "-c", "from dbgstream._cli import main; main()", "serve"]
    command += ["--port", "0", "--no-web", "--log-level", "error", *arguments]
    environment = os.environ | {"DBGSTREAM_HOME": home}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            process.stdout.readline()
            yield f"unix://{home}/listener.sock"
        finally:
            process.terminate()


@contextmanager
def two_publishers():
    """Of one listener in another process. A publisher has one policy, so contenders need two."""
    with (
        tempfile.TemporaryDirectory() as home,
        listener_process(home) as url,
        dbgstream.connect_sync(url) as first,
        dbgstream.connect_sync(url) as second,
    ):
        yield first, second


def _short(number):
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
