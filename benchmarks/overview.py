"""`dbgstream view` on a million steps of a thousand layers: from the click to the drawn page."""

import asyncio
import signal
import sys
import tempfile
from pathlib import Path

from playwright.async_api import async_playwright

from tests.web.chromium import launch

from . import vitals
from .harness import figure
from .page import timed, visit

ROUNDS = 7
STEPS = 1_000_000
DRAWN = "$('.curves .line') && $('.labels a')"
# Notes the first frame that has both the curves and the map.
ON_LOAD = f"""window.drawn = new Promise((done) => {{
    const $ = (selector) => document.querySelector(selector);
    const look = () => ({DRAWN} ? done(performance.now()) : requestAnimationFrame(look));
    look();
}})"""


async def measure(link):
    async with async_playwright() as playwright, await launch(playwright) as browser:
        page = await browser.new_page(viewport={"width": 1400, "height": 900})
        await page.add_init_script(ON_LOAD)
        loading, opening = [], []
        for _ in range(ROUNDS):
            await page.goto("about:blank")
            await page.goto(link)
            loading.append(await page.evaluate("drawn"))
            await timed(page, visit("view=runs"), "$('#view table')")
            opening.append(await timed(page, visit("view=overview"), DRAWN))
    figure("1,000,000 steps, 1,000 layers: open the overview", opening, "ms", at_most=200)
    figure("  with loading the page itself", loading, "ms")


async def viewing(directory):
    command = [sys.executable, "-m", "dbgstream", "view", directory, "--http-port", "0"]
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.DEVNULL
    )
    try:
        await measure((await process.stdout.readline()).decode().split()[-1])
    finally:
        process.send_signal(signal.SIGINT)
        await process.communicate()


def main():
    with tempfile.TemporaryDirectory() as directory:
        vitals.record(Path(directory), STEPS)
        asyncio.run(viewing(directory))


if __name__ == "__main__":
    main()
