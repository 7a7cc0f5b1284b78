"""The system's Chromium, for tests and benchmarks."""

import shutil

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


def find_chromium():
    # The shell is the same engine, and starts no windows or toolbars for each tab.
    programs = ("chromium-headless-shell", "chromium", "chromium-browser")
    return next(filter(None, map(shutil.which, programs)), None)


async def launch(playwright):
    return await playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS)
