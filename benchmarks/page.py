"""The page with 10,000 names, 100,000 steps and a 256 MB tensor, and what it costs a job.

The listener is a process of its own. Times in the browser run from the action to the drawing.
"""

import asyncio
import json
import secrets
import signal
import sys
import tempfile
import time
from contextlib import asynccontextmanager

import numpy as np
from playwright.async_api import async_playwright

from dbgstream import Publisher, TensorEvent
from dbgstream._store import Recorder
from tests.web.chromium import launch

from .harness import figure, ratio

ROUNDS = 3
SIDE = 8192  # of a float32 square of 256 MiB


def record(directory):
    random = np.random.default_rng(0)
    healthy = TensorEvent("", value=random.normal(size=8)).stats
    sick = TensorEvent("", value=np.array([np.nan, 1])).stats

    def run(label, names, steps):
        for step in range(steps):
            for name in names:
                stats = sick if step == steps - 3 and name == names[-2] else healthy
                yield TensorEvent(
                    name, dtype="float64", run=label, step=step, stats=stats, missing="stats only"
                )

    value = np.resize(random.normal(size=1 << 20).astype("float32"), (SIDE, SIDE))
    value[5000, 3000] = np.nan
    with Recorder(directory, durable=False) as recorder:
        recorder.write(
            list(run("wide", [f"layers.{i // 100}.unit{i % 100}" for i in range(10_000)], 20))
        )
        recorder.write(list(run("long", ["activation", "gradient", "loss"], 100_000)))
        recorder.write(
            [TensorEvent("big", dtype="float32", shape=value.shape, run="large", value=value)]
        )
        recorder.write(
            [TensorEvent("small", dtype="float32", shape=(), run="large", value=value[0, 0, ...])]
        )


@asynccontextmanager
async def serving(directory):
    """Yields the URL for jobs and the page's link."""
    command, token = "from dbgstream._cli import main; main()", secrets.token_hex()
    options = ["--json", "--port", "0", "--http-port", "0", "--socket", f"{directory}/socket"]
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", command, "serve", "--record", f"{directory}/runs", *options),
        env={"DBGSTREAM_HOME": directory, "DBGSTREAM_TOKEN": token},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    try:
        printed = json.loads(await process.stdout.readline())
        yield printed["urls"][0], f"{printed['page']}?token={token}"
    finally:
        process.send_signal(signal.SIGINT)
        await process.communicate()


async def timed(page, action, condition):
    """Milliseconds from a script's action until `condition` holds at a frame."""
    return await page.evaluate(f"""async () => {{
        const $ = (selector) => document.querySelector(selector), started = performance.now();
        {action};
        do await new Promise(requestAnimationFrame); while (!({condition}));
        return performance.now() - started;
    }}""")


def visit(place):
    return f"location.hash = '{place}'"


def search(text):
    return f"$('#tree input').value = '{text}'; $('#tree input').dispatchEvent(new Event('input'))"


MAPPED = "$('.labels a')?.title.startsWith('{}')"
SLICED = "$('[aria-label=Values] code')?.textContent === '{}'"
# A label, an action, and what it leads to. Those without a label only prepare the next.
TOUR = [
    (
        "10,000 names: open the run, to its tree",
        visit("view=runs&run=wide"),
        "$('#tree .side-head span').textContent === '10,000'",
    ),
    ("10,000 names: overview of 200,000 events", visit("run=wide"), MAPPED.format("layers")),
    (
        "10,000 names: a search that unfolds them all",
        search("unit"),
        "$('.sheet').offsetHeight > 280000",
    ),
    ("10,000 names: scroll to the end", "$('.viewport').scrollTop = 1e6", "$('#row-10099')"),
    ("", search(""), "true"),
    ("100,000 steps: overview of 300,000 events", visit("run=long"), MAPPED.format("activation")),
    (
        "100,000 steps: one name's statistics",
        visit("view=tensor&run=long&name=loss"),
        "$('.chart .line')",
    ),
    ("", visit("view=tensor&run=large&name=small"), SLICED.format("[]")),
    (
        "256 MB tensor: read, histogram and heat map",
        visit("view=tensor&run=large&name=big"),
        SLICED.format(f"[0:{SIDE}, 0:{SIDE}]"),
    ),
    (
        "256 MB tensor: zoom to its NaN",
        "$('.positions button').click()",
        SLICED.format("[4988:5013, 2988:3013]"),
    ),
]


async def tour(page, times):
    for label, action, condition in TOUR:
        times.setdefault(label, []).append(await timed(page, action, condition))


async def round_trips(publisher, until):
    """Milliseconds from publishing a tensor to its acknowledgement, until a task is done."""
    times = []
    while not until.done():
        started = time.perf_counter()
        await publisher.publish("probe", 1.0)
        await publisher.flush()
        times.append(1000 * (time.perf_counter() - started))
        await asyncio.sleep(0.02)
    await until
    return times


async def measure(directory):
    async with (
        serving(directory) as (url, link),
        async_playwright() as playwright,
        await launch(playwright) as browser,
    ):
        page = await browser.new_page(viewport={"width": 1400, "height": 900})
        await page.goto(f"{link}#view=runs&run=large")
        times, idle, busy = {}, [], []
        async with Publisher(url, run="probe") as publisher:
            for _ in range(ROUNDS):
                idle.append(await round_trips(publisher, asyncio.create_task(asyncio.sleep(0.7))))
                busy.append(await round_trips(publisher, asyncio.create_task(tour(page, times))))
    for label, samples in times.items():
        if label:
            figure(label, samples, "ms")
    medians = [[float(np.median(one)) for one in rounds] for rounds in (busy, idle)]
    detail = f"{np.median(medians[1]):.1f} ms when idle"
    ratio("a job's acknowledgement during all that: median", *medians, detail=detail)
    figure("a job's acknowledgement during all that: slowest", [max(one) for one in busy], "ms")


def main():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        record(f"{directory}/runs")
        asyncio.run(measure(directory))


if __name__ == "__main__":
    main()
