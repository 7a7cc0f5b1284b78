"""A view, its links and its numbers all mean the same event. In Chromium."""

import asyncio
from itertools import pairwise

import numpy as np

from dbgstream import Name, Rule
from dbgstream._web.grid import exact
from tests.store.builders import record, tensor
from tests.web.browsing import IN_CHROMIUM, click, expect, set_hidden, tab, visit
from tests.web.site import site

pytestmark = IN_CHROMIUM

VALUES = [Rule("*", "values")]
CLIPBOARD = {"permissions": ["clipboard-read", "clipboard-write"]}


async def copy_link(page):
    await click(page, "Copy link")
    await expect(page.locator(".toast")).to_contain_text("Link copied")
    return await page.evaluate("navigator.clipboard.readText()")


async def first_cell(page):
    await page.get_by_label("Heat map").hover(position={"x": 3, "y": 3})
    return await page.get_by_role("tooltip").locator("strong").inner_text()


async def test_panels_and_links_keep_to_the_micro_batch_in_the_header(
    browser, tmp_path, monkeypatch
):
    async with site(rules=VALUES) as s, s.job() as publisher:
        sent = []

        async def micro_batch(route=None):
            sent.append(len(sent) + 1)
            await publisher.tap("x", np.full((4, 4), sent[-1], "float32"))
            await publisher.flush()
            if route:
                await route.continue_()

        await micro_batch()
        async with tab(browser, s.link, **CLIPBOARD) as page:
            # Another arrives between the header's request and the heat map's.
            await page.route("**/api/tensor/grid?*", micro_batch)
            await page.goto(f"{page.url.partition('#')[0]}#view=tensor&name=x")
            await expect(page.get_by_label("Heat map")).to_be_visible()
            await set_hidden(page, True)
            cell = await first_cell(page)
            header = page.locator(".facts dd").first
            shown = await header.inner_text()
            assert float(cell) == float(shown) < sent[-1]

            async with page.expect_download() as download:
                await click(page, "Download .npy", "link")
            await (await download.value).save_as(tmp_path / "x.npy")
            assert (np.load(tmp_path / "x.npy") == float(shown)).all()
            link = await copy_link(page)

            cells = page.get_by_label("Heat map")
            corners = {"source_position": {"x": 3, "y": 3}, "target_position": {"x": 150, "y": 40}}
            await cells.drag_to(cells, **corners)
            await set_hidden(page, False)
            await expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
            assert (await header.inner_text(), await first_cell(page)) == (shown, cell)
            await page.unroute_all(behavior="wait")

        # The reader comes later still, when another launch has taken the name.
        monkeypatch.setenv("DBGSTREAM_LAUNCH", "second")
        async with s.job() as successor, tab(browser, link) as page:
            await successor.tap("x", np.zeros((4, 4), "float32"))
            await successor.flush()
            await page.reload()
            await expect(page.locator(".facts dd").first).to_have_text(shown)


async def test_a_diff_keeps_its_sides_opens_the_call_that_differs_and_says_when_it_is_old(browser):
    async def calls(publisher, step, values):
        publisher.step(step)
        for value in values:
            await publisher.tap("x", np.float32([value, 1]))
        await publisher.flush()

    async with site(rules=VALUES) as s, s.job("good") as good, s.job("bad") as bad:
        await calls(good, 0, [1, 2, 3])
        await calls(bad, 0, [1, 50, 3])
        async with tab(browser, f"{s.link}#view=diff", **CLIPBOARD) as page:
            verdict = page.locator("strong.verdict")
            await expect(verdict).to_have_text("diverged")
            link = await copy_link(page)
            await calls(bad, 7, [1, 2, 3])
            await set_hidden(page, False)
            await expect(page.get_by_role("status").filter(has_text="Out of date")).to_be_visible()
            await click(page, "Compare again")
            await expect(page.get_by_text("Out of date")).to_have_count(0)
            await click(page, "in B", "link")
            await expect(page.locator(".facts dd").nth(1)).to_have_text("50")

        async with s.job("later") as later:
            await calls(later, 0, [1, 50, 3])
        async with tab(browser, link) as page:
            verdict = page.locator("strong.verdict")
            await expect(verdict).to_have_text("diverged")
            await page.get_by_label("Step offset").fill("7")
            await page.keyboard.press("Enter")
            await expect(verdict).to_have_text("unverified")  # B's step 0 has no partner
            await expect(page.locator("table .verdict")).to_have_text("identical")
            await click(page, "in B", "link")
            await expect(page.get_by_label("Step", exact=True)).to_have_value("7")


async def test_a_pause_link_outlives_its_listener_without_opening_another_tensor(browser, tmp_path):
    address = None
    for name, value in [("before", 1), ("after", 2)]:
        async with (
            site(record=tmp_path) as s,
            s.job() as publisher,
            s.listener.breakpoints("*") as pauses,
        ):
            tap = asyncio.create_task(publisher.tap(name, np.float32([value])))
            pause = await anext(pauses)
            assert pause.id == 1
            async with tab(browser, s.link) as page:
                own = page.get_by_role("region", name=f"Paused at {name}").get_by_role("link")
                current = await own.get_attribute("href")
                address = address or current
                await visit(page, address)
                await expect(page.get_by_role("heading", level=1)).to_have_text("before")
                await expect(page.locator(".facts dd").first).to_have_text("1")
            await pause.resume()
            await tap
            await publisher.flush()


async def test_a_cut_off_token_signs_nobody_out(browser):
    async with site(rules=VALUES) as s, s.job(), tab(browser, s.link) as page:
        await expect(page.locator("#connection")).to_contain_text("Live")
        other = await page.context.new_page()
        for link in (s.link[:-5], s.link[:-5] + "\N{HORIZONTAL ELLIPSIS}"):
            await other.goto(link)
            await expect(other.locator("#connection")).to_contain_text("Live")
        await page.reload()
        await expect(page.locator("#connection")).to_contain_text("Live")


CLIPPED = """elements => elements.filter(element => {
    const [inner, outer] = [element, element.closest("svg, .node")].map(e => e.getBoundingClientRect());
    return inner.left < outer.left || inner.right > outer.right || element.scrollWidth > element.clientWidth + 1 && !element.getBBox;
}).map(element => element.textContent)"""  # noqa: E501


async def test_numbers_are_whole_and_images_open_as_images(browser, tmp_path):
    shapes = {
        (8, 32, 32, 3): "[0, 0:32, 0:32, 0]",
        (8, 3, 32, 32): "[0, 0, 0:32, 0:32]",
        (28, 28, 1): "[0:28, 0:28, 0]",
        (2, 16, 64): "[0, 0:16, 0:64]",
    }
    events = [
        Name("huge", kind="Exp", inputs=("ids",), run="run"),
        tensor("ids", np.int64([151643, 7, 1 << 40]), run="run"),
        tensor("huge", np.float32([-3.46e17, -1.23e-17, np.nan, np.inf]), run="run"),
        tensor("half", np.float16([65504]), run="run"),
        *(tensor("narrow", 1 + np.arange(9) * 1e-9, step=n, run="run") for n in (0, 1)),
        *(tensor(str(shape), np.ones(shape, "uint8"), run="run") for shape in shapes),
    ]
    record(tmp_path, events).close()
    async with site(record=tmp_path) as s, tab(browser, s.link) as page:

        async def show(name, view="tensor"):
            await visit(page, f"view={view}&name={name}")
            await expect(page.get_by_role("heading", level=1)).to_have_text(name)

        await show("ids")
        await expect(page.locator(".facts dd").nth(1)).to_have_text(str(1 << 40))
        assert await first_cell(page) == "151643"
        await show("half")
        assert await first_cell(page) == "65504.0"

        await show("narrow")
        await expect(page.locator(".legend .mono")).to_have_text(["1", "1.000000008"])
        for chart, anchor in [("Histogram", "middle"), ("Statistics over steps", "end")]:
            labels = page.get_by_role("img", name=chart).locator(f"text[text-anchor={anchor}]")
            await expect(labels.nth(1)).to_be_visible()
            values = [float(text) for text in await labels.all_text_contents()]
            assert all(1 <= low < high <= 1 + 9e-9 for low, high in pairwise(values))
            assert await labels.evaluate_all(CLIPPED) == []

        for shape, box in shapes.items():
            await show(str(shape))
            await expect(page.get_by_label("Values").locator("code")).to_have_text(box)

        await page.set_viewport_size({"width": 900, "height": 700})
        await show("huge", "graph")
        await expect(page.locator(".node.centre")).to_contain_text("-3.46e17 to -1.23e-17")
        assert await page.locator(".node .range").evaluate_all(CLIPPED) == []


async def test_an_exact_half_reads_back_as_itself_in_any_wider_type():
    halves = np.arange(1 << 16, dtype="uint16").view("float16")[::7]
    assert all(float(exact(half)) == float(half) for half in halves[np.isfinite(halves)])
