"""The page on real PyTorch jobs, in Chromium."""

import asyncio
import os
import re
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

import dbgstream
from dbgstream import Rule
from tests.web.browsing import IN_CHROMIUM, click, expect, nan_mark, tab, visit
from tests.web.site import DEADLINE, site

pytestmark = [*IN_CHROMIUM, pytest.mark.peer("torch")]

SCRIPT = Path(__file__).with_name("finetune.py")
BLAMED = "transformer.h.1.mlp"


@asynccontextmanager
async def command(*arguments, cwd, home):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "dbgstream", *arguments),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        cwd=cwd,
        env=os.environ | {"DBGSTREAM_HOME": home},
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.send_signal(signal.SIGTERM)
        await process.communicate()


async def printed(process, pattern):
    async with asyncio.timeout(2 * DEADLINE):
        async for line in process.stdout:
            if found := re.search(pattern, line.decode()):
                return found[0]
    pytest.fail(f"it ended without printing {pattern}")


async def tells_the_story(page):
    """From the first screen to the line, the sample, and back through the graph."""
    await expect(page.get_by_label("First fault")).to_contain_text("step 3")
    for title in ("Loss", "Gradient norm", "Learning rate"):
        chart = page.get_by_role("img", name=title, exact=True)
        await expect(chart).to_be_in_viewport()
        await expect(chart.locator(".mark.skip[data-step='3']")).to_be_attached()
    await expect(page.locator(".labels a").last).to_be_in_viewport()
    await page.mouse.click(*await nan_mark(page, "Health map"))

    await expect(page.locator(".source .blamed")).to_contain_text("torch.log(self.lengths - 1)")
    await expect(page.locator(".source")).to_contain_text("# A row without tokens")
    await expect(page.locator(".call")).to_have_text("log(-1) = NaN")
    mask = page.locator(".samples", has_text="attention_mask")
    await expect(mask.locator("figure")).to_have_text(
        ["Row 2" + "0" * 8, "Row 0, to compare" + "1" * 8]
    )
    await page.locator(".path a").last.click()
    for name in ("lm_head", "transformer.ln_f", "transformer.h.2", "transformer.h.1", BLAMED):
        await click(page, f"Walk back to {name}", "link")
    await expect(page.locator(".notice")).to_contain_text("The fault starts here")


@pytest.mark.peer("transformers")
async def test_a_hugging_face_model_from_run_to_view(browser, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        place = {"cwd": tmp_path, "home": home}
        async with command("run", SCRIPT, **place) as job:
            job.stdin.write(b"3\n")
            await printed(job, "page at")
            async with command("link", **place) as asked:
                link = await printed(asked, r"http://\S+")
            async with tab(browser, link) as page:
                await page.get_by_label("At a fault", exact=True).select_option("skip")
                await expect(page.locator(".toast")).to_contain_text("will skip")
                job.stdin.write(b"bad 2\n2\n")
                await tells_the_story(page)
                await has_one_row_for_a_module(page)
                await visit(page, "")
                await click(page, "Pause when it happens again")
                await expect(page.get_by_text("Will pause at its next fault")).to_be_visible()
                await click(page, "New rule")
                await page.get_by_label("Pattern").fill("*")
                await click(page, "Add rule")
                await expect(page.locator("#rules li")).to_contain_text("*")

                job.stdin.write(b"3\nbad 1\n1\n")
                banner = page.get_by_role("region", name="Held at a fault")
                await banner.get_by_role("link", name="See why").click()
                await expect(page.get_by_label("Fault", exact=True)).to_contain_text("step 9")
                await expect(page.locator(".sample.bad").first).to_contain_text("Row 1")
                # Fused attention never calls its dropout, which is no cause for a warning.
                await expect(page.locator("#silent")).to_contain_text("attn_dropout")
                await expect(page.locator("#warnings p")).to_have_count(0)
                # Of a repeat, the recording has neither the path nor the gradients.
                await page.locator(".path a").last.click()
                await expect(page.get_by_role("link", name="Walk back to")).to_be_visible()
                await page.get_by_label("Search tensors").fill("ln_f.weight/grad")
                await page.keyboard.press("Enter")
                await expect(page.locator("#view .badge").first).to_have_text("8 NaN")
                await click(page, "Skip the update")
                await click(page, "Why", "link")
                await expect(page.locator(".source")).to_be_visible()

                job.stdin.close()
                await printed(job, "`dbgstream view` shows the page again")
                again = f"dbgstream view {tmp_path / 'dbgstream-runs'}"
                await expect(page.locator(".ended code")).to_have_text(again)
                await expect(page.locator(".source")).to_be_visible()

        async with (
            command("view", "--http-port", "0", **place) as viewer,
            tab(browser, await printed(viewer, r"http://\S+")) as page,
        ):
            await tells_the_story(page)
            await expect(page.locator("#connection")).to_have_text("Recording, read-only")


async def has_one_row_for_a_module(page):
    labels = page.locator(".tree-row .label")
    await click(page, "Overview", "link")
    await page.get_by_label("Search tensors").fill("h.1*attn")
    await expect(labels.first).to_have_text("transformer")
    await expect(labels.filter(has_text="transformer")).to_have_count(1)
    shown = await labels.all_text_contents()
    # The attention returns a tuple, and so has no value of its own.
    first = shown.index("attn")
    assert shown[first + 1 : first + 10] == [
        *("output/0", "output/0/grad", "c_attn", "output", "output/grad"),
        *("weight", "weight/grad", "bias", "bias/grad"),
    ]
    await page.get_by_label("Search tensors").fill(BLAMED)
    await page.get_by_role("treeitem").filter(has_text="saved").first.click()
    await expect(page.get_by_role("heading", level=1)).to_have_text(f"{BLAMED} (saved)")
    await expect(page.locator("#view .badge").first).to_have_text("64 NaN")
    await expect(page.get_by_role("application", name="Heat map")).to_be_visible()
    await page.get_by_label("Search tensors").fill("")
    await labels.get_by_text("ln_f", exact=True).click()
    await expect(page.get_by_role("img", name="Output RMS")).to_be_visible()
    await expect(page.get_by_label("Tensors").last).to_contain_text("transformer.ln_f.weight/grad")


class Trainee:
    """A convolution whose NaN can be put in the data, the loss, or the model's own code."""

    def __init__(self, url, policy):
        import torch

        from dbgstream.torch import attach

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.convolution = torch.nn.Conv2d(3, 2, 3)

            def forward(self, pictures, sign):
                return (self.convolution(pictures).abs() * sign).sqrt()

        self.torch, self.model = torch, Model()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)
        self.dbg = dbgstream.connect_sync(url)
        self.dbg.ready()
        self.attached = attach(
            self.model, self.dbg, optimizer=self.optimizer, trap=True, vitals=True, on_fault=policy
        )

    def train(self, *faults):
        for fault in faults:
            pictures = self.torch.rand(4, 3, 16, 12)
            if fault == "data":
                pictures[3, 1, 5, 7] = float("nan")
            result = self.model(pictures, -1.0 if fault == "parent" else 1.0)
            (result * (-1 if fault == "loss" else 1) + 1e-3).log().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.dbg.flush()

    def close(self):
        self.attached.detach()
        self.dbg.close()


@asynccontextmanager
async def trainee(url, policy):
    """Yields a function that trains, always in the same thread."""
    loop = asyncio.get_running_loop()
    with ThreadPoolExecutor(1) as thread:
        job = await loop.run_in_executor(thread, Trainee, url, policy)
        try:
            yield lambda *faults: loop.run_in_executor(thread, job.train, *faults)
        finally:
            await loop.run_in_executor(thread, job.close)


@pytest.mark.parametrize("fault", ["data", "loss", "parent"])
async def test_it_pauses_when_the_fault_comes_again(browser, fault):
    async with site() as s, trainee(s.listener.url, "skip") as train:
        await train(None, fault, None)
        async with tab(browser, f"{s.link}#view=why") as page:
            await click(page, "Pause when it happens again")
            await expect(page.get_by_text("Will pause at its next fault")).to_be_visible()
            if fault == "data":
                picture = page.get_by_role("img", name="Row 3 of input/0")
                pixel = (
                    "c => [c.width, c.height, ...c.getContext('2d').getImageData(7, 5, 1, 1).data]"
                )
                assert await picture.evaluate(pixel) == [12, 16, 217, 45, 18, 255]
                assert (await s.get("why"))["path_names"][0] == "input/0"
            training = train(None, fault)
            await expect(page.get_by_role("region", name="Held")).to_contain_text("step 4")
            await click(page, "Skip the update")
            await training
            await visit(page, "view=graph&name=convolution&step=4")
            await click(page, "Go to step 1")
            await click(page, "Why", "link")
            await page.get_by_label("At a fault", exact=True).select_option("skip")
            await expect(page.get_by_text("Pause when it happens again")).to_be_visible()
            await train(fault)


async def test_it_promises_no_pause_once_the_weights_are_spoiled(browser):
    async with site() as s, trainee(s.listener.url, "continue") as train:
        await s.listener.watch("*")
        await train(None, "parent", None, None, None, None)
        blamed = await s.get("why")
        rows = (await s.get("map", step=1, run=blamed["run"]))["rows"]
        # The tensor was watched, and the trap has saved it too.
        (row,) = [row for row in rows if row["name"] == blamed["name"]]
        assert row["nan"] == [4 * 2 * 14 * 10]
        async with tab(browser, s.link) as page:
            await expect(page.get_by_label("First fault")).to_contain_text("cannot pause again")
            await expect(page.get_by_text("Pause when it happens again")).to_have_count(0)


async def test_a_module_that_returns_a_tuple_opens_with_its_parts(browser):
    import torch

    from dbgstream.torch import attach

    def run(url):
        model = torch.nn.Sequential(torch.nn.GRU(2, 3))
        with dbgstream.connect_sync(url) as dbg, attach(model, dbg, prefix="net"):
            dbg.ready()
            model(torch.ones(5, 2))

    # The GRU is watched through its parts, and the whole by its own name.
    async with site(rules=[Rule("net.*", "values"), Rule("net", "values")]) as s:
        await asyncio.to_thread(run, s.listener.url)
        async with tab(browser, f"{s.link}#view=tensor&name=net.0") as page:
            await expect(page.locator("tbody a").first).to_have_text("net.0/0")
            await page.locator("tbody a").first.click()
            await expect(page.get_by_role("application", name="Heat map")).to_be_visible()
            await page.locator(".tree-row .label").get_by_text("output:1", exact=True).click()
            await expect(page.locator("#view")).to_contain_text("net:1float32[1, 3]")
            await page.locator(".tree-row .label").get_by_text("output", exact=True).click()
            await expect(page.locator("#view")).to_contain_text("netfloat32[5, 3]")
