"""What the tests in Chromium have in common. They share one browser, and so one event loop."""

from contextlib import asynccontextmanager

import pytest

from tests.web.site import DEADLINE, until

IN_CHROMIUM = [pytest.mark.peer("playwright"), pytest.mark.asyncio(loop_scope="session")]


def expect(locator):
    from playwright.async_api import expect

    return expect(locator)


@asynccontextmanager
async def tab(browser, link, **options):
    """A new profile's tab. A script error, a status of 500 or a policy violation fails the test.

    The page's policy makes any request to another address a violation.
    """
    problems = []

    def on_console(message):
        is_refusal = "Failed to load resource" in message.text and "of 500" not in message.text
        if message.type == "error" and not is_refusal:
            problems.append((message.text, message.location["url"]))

    size = {"width": 1400, "height": 900}
    async with await browser.new_context(viewport=size, **options) as context:
        context.set_default_timeout(DEADLINE * 1000)
        page = await context.new_page()
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", on_console)
        await page.goto(link)
        try:
            yield page
        finally:
            assert not problems


async def visit(page, place):
    await page.evaluate("to => location.hash = to", place)


async def click(page, name, role="button"):
    await page.get_by_role(role, name=name, exact=True).click()


async def nan_mark(page, label):
    """Where on the screen the first NaN is drawn, found by its colour as a user would."""
    canvas = page.get_by_role("application", name=label).locator("canvas")
    await expect(canvas).to_be_visible()
    return await until(
        lambda: canvas.evaluate("""canvas => {
            const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            const { left, top } = canvas.getBoundingClientRect();
            for (let i = 0; i < data.length; i += 4)
              if (data[i] > 200 && data[i + 1] < 70)
                return [left + (i / 4) % width + 2, top + Math.floor(i / 4 / width) + 3];
        }""")  # noqa: E501
    )


async def rules_become(s, *expected):
    async def same():
        return [(r.pattern, r.mode) for r in (await s.listener.status()).rules] == list(expected)

    await until(same)


async def set_hidden(page, hidden):
    """A hidden tab stops asking, and one that comes back asks at once."""
    await page.evaluate(
        """hidden => {
            Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
            document.dispatchEvent(new Event("visibilitychange"));
        }""",
        hidden,
    )
