import os

import pytest
import pytest_asyncio

from tests.web.chromium import find_chromium, launch
from tests.web.site import DEADLINE


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    from playwright.async_api import async_playwright, expect

    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=DEADLINE * 1000)
    async with async_playwright() as playwright, await launch(playwright) as launched:
        yield launched
