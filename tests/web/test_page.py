"""The page in Chromium, against real listeners and jobs."""

import asyncio
import re
import signal
import sys
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import numpy as np
import pytest

from dbgstream import Name, Rule, connect_sync
from dbgstream._core.finding import Culprit, Finding, Operand
from dbgstream.graph import Executor, Graph, ops
from tests.store.builders import record, stats_only, tensor
from tests.trapped import be_held, finding, take_trap_requests
from tests.web.browsing import (
    IN_CHROMIUM,
    click,
    expect,
    nan_mark,
    rules_become,
    set_hidden,
    tab,
    visit,
)
from tests.web.site import DEADLINE, MODEL, model_step, site, train

pytestmark = IN_CHROMIUM

VALUES = [Rule("*", "values")]


async def test_the_demo_is_debugged_from_its_link(browser):
    command = "from dbgstream._cli import main; main()"
    demo = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", command, "demo", "--web"), stdout=asyncio.subprocess.PIPE
    )

    async def printed(pattern):
        async with asyncio.timeout(DEADLINE):
            async for line in demo.stdout:
                if found := re.search(pattern, line.decode()):
                    return found[0]
        pytest.fail(f"the demo ended without printing {pattern}")

    try:
        async with tab(browser, await printed(r"http://\S+")) as page:
            await expect(page.get_by_label("First fault")).to_contain_text("step 40")
            await nan_mark(page, "Health map")
            await click(page, "See why", "link")
            await expect(page.get_by_label("First fault")).to_contain_text("layer2/exp")
            await click(page, "Pause when it happens again")
            banner = page.get_by_role("region", name="Paused at layer2/exp")
            await expect(banner).to_contain_text("infinite")
            await page.get_by_label("New value").fill("100")
            await click(page, "Apply")
            await expect(banner.locator(".badge.finite")).to_be_visible()
            await click(page, "Continue with edit")
            await printed("your edit saved this step")
    finally:
        with suppress(ProcessLookupError):
            demo.send_signal(signal.SIGINT)
        await demo.communicate()


async def test_from_a_cell_to_its_value_and_back_through_the_graph(browser, tmp_path):
    async with site(rules=VALUES) as s, s.job() as publisher:
        await train(publisher, 400, fault=251)
        async with tab(browser, s.link) as page:
            await page.mouse.click(*await nan_mark(page, "Health map"))
            await expect(page.get_by_role("heading", level=1)).to_have_text("block.0.log")
            await expect(page.get_by_label("Step", exact=True)).to_have_value("251")
            await expect(page.get_by_role("img", name="Histogram")).to_be_visible()
            await page.mouse.move(*await nan_mark(page, "Heat map"))
            await expect(page.get_by_role("tooltip")).to_have_text("[1, 2, 3]nan")

            await page.get_by_label("Index on axis 0").fill("0")
            await expect(page.get_by_label("Values").locator("code")).to_have_text("[0, 0:3, 0:4]")
            await page.get_by_label("Heat map").hover(position={"x": 5, "y": 5})
            await expect(page.get_by_role("tooltip")).to_have_text(
                f"[0, 0, 0]{np.log(np.float32(252))!s}"
            )
            async with page.expect_download() as download:
                await click(page, "Download .npy", "link")
            await (await download.value).save_as(tmp_path / "x.npy")
            assert np.argwhere(np.isnan(np.load(tmp_path / "x.npy"))).tolist() == [[1, 2, 3]]

            await page.get_by_role("treeitem", name="loss").click(position={"x": 30, "y": 9})
            await click(page, "Inputs and consumers", "link")
            await click(page, "Walk back to block.1.dense", "link")
            await click(page, "Walk back to block.0.log", "link")
            await expect(page.locator(".notice")).to_contain_text("The NaN starts here")


async def test_gates_and_rules(browser):
    async with site() as s, tab(browser, s.link) as page:
        await expect(page.locator("#view")).to_contain_text("Waiting for a job")
        async with s.job() as publisher:
            await train(publisher, 1)
            await expect(page.locator("#view")).to_contain_text("No statistics yet")
            await expect(page.get_by_role("treeitem", name="log")).to_contain_text("[2, 3, 4]")
            await page.get_by_label("Gate of block.*").select_option("values")
            await rules_become(s, ("block.*", "values"))
            await expect(page.get_by_label("Gate of block.0.log")).to_have_value("values")
            await expect(page.get_by_label("Gate of loss")).to_have_value("off")

            await page.get_by_label("Gate of block.0.log").select_option("off")
            await expect(page.locator(".toast")).to_contain_text("“block.*” keeps this at values")
            await click(page, "Remove that rule")
            await rules_become(s)

            await click(page, "New rule")
            await page.get_by_label("Pattern").fill(" *.dense ")
            await page.get_by_label("When").fill("absmax >= 3")
            await click(page, "Add rule")
            await expect(page.locator("#rules .problem")).to_contain_text("use > or <")
            await page.get_by_label("When").fill("AbsMax>3")
            await click(page, "Add rule")
            await rules_become(s, ("*.dense", "stats"))
            await expect(page.locator("#rules li")).to_contain_text("when absmax > 3")


async def test_a_switch_leaves_the_rules_of_other_runs_and_those_under_a_break(browser):
    async with site(rules=[Rule("block.*")]) as s, s.job() as publisher:
        publisher.declare(MODEL)
        await s.listener.watch("block.0.log", mode="values", when="nan", run="run")
        lasting = [("block.*", "stats"), ("block.0.log", "values")]
        async with tab(browser, s.link) as page:
            await page.get_by_label("Gate of block.*").select_option("values")
            await rules_become(s, *lasting, ("block.*", "values"))
            await expect(page.get_by_label("Gate of block.*")).to_have_value("values")
            await page.get_by_label("Gate of block.*").select_option("break")
            await rules_become(s, *lasting, ("block.*", "values"), ("block.*", "break"))
        await rules_become(s, *lasting, ("block.*", "values"))
        async with tab(browser, s.link) as page:
            await page.get_by_label("Gate of block.*").select_option("off")
            await expect(page.locator(".toast")).to_contain_text(
                "for every run, keeps this at stats"
            )
            await rules_become(s, *lasting)
            await page.get_by_label("Search tensors").fill("dense")
            await expect(page.get_by_role("treeitem").first).to_contain_text("2 of 3")


async def test_a_job_that_never_steps_is_followed(browser):
    async with site(rules=VALUES) as s, s.job() as publisher:
        await publisher.tap("x", np.float32([1, 1]))
        async with tab(browser, f"{s.link}#view=tensor&name=x") as page:
            await expect(page.locator(".facts dd").first).to_have_text("1")
            await publisher.tap("x", np.float32([2, 2]))
            await expect(page.locator(".facts dd").first).to_have_text("2")
            await publisher.tap("x", np.float32([np.nan, np.nan]))
            await expect(page.locator("#view .badge").first).to_have_text("2 NaN")
            await expect(page.locator(".facts dd").first).to_have_text("\N{EN DASH}")


def log_in_a_loop(x):
    def body(i, x):
        return [i + 1, ops.log(x, name="log")]

    return ops.while_loop(lambda i, x: i < 6, body, [0, ops.reduce_min(x * x)], name="loop")[1]


def overflow_in_a_loop(x):
    def body(i, x):
        return [i + 1, ops.mul(x, x, name="square") - x]

    return ops.while_loop(lambda i, x: i < 9, body, [0, x], name="loop")[1]


def root_after_an_earlier_infinity(x):
    def body(i, total):
        return [i + 1, total + ops.sqrt(1 / ops.cast(i, "float32") - 0.3, name="root")]

    return ops.while_loop(lambda i, total: i < 6, body, [0, x], name="loop")[1]


def root_of_the_healthy_half(x):
    halves = x.node.graph.add("Split", [0, ops.concat([x, x * np.nan], 0)], num_split=2)
    return ops.neg(ops.sqrt(halves.output(0), name="root"))


async def test_walking_back_ends_where_the_fault_began(browser):
    cases = [
        (log_in_a_loop, "loop/body/log", "NaN"),
        (overflow_in_a_loop, "loop/body/square", "infinity"),
        (root_after_an_earlier_infinity, "loop/body/root", "NaN"),
        (root_of_the_healthy_half, "root", "NaN"),
    ]
    async with site(rules=VALUES) as s:
        for build, *_ in cases:
            graph = Graph()
            x = graph.placeholder("x", "float32")
            result = ops.identity(build(x), name="result")
            async with s.job(build.__name__) as publisher:
                await Executor(graph, publisher).run(result, {x: np.float32([-4, 9])})
                await publisher.flush()
        async with tab(browser, f"{s.link}#view=runs") as page:
            notice, heading = page.locator(".notice"), page.get_by_role("heading", level=1)
            for build, origin, fault in cases:
                await visit(page, f"view=graph&name=result&run={build.__name__}")
                await expect(heading).to_have_text("result")
                visited = set()
                while "starts here:" not in await notice.inner_text():
                    assert page.url not in visited
                    visited.add(page.url)
                    walk = page.get_by_role("link", name="Walk back to")
                    name = (await walk.inner_text()).removeprefix("Walk back to ")
                    await walk.click()
                    await expect(heading).to_have_text(name)
                await expect(heading).to_have_text(origin)
                await expect(notice).to_contain_text(f"The {fault} starts here")


async def test_by_keyboard_alone_and_closing_the_tab_releases_the_job(browser):
    async with site() as s, s.job() as publisher, tab(browser, s.link) as page:
        publisher.declare(MODEL)
        await expect(page.get_by_role("treeitem", name="loss")).to_be_visible()
        await page.keyboard.type("/0.DEN")
        await expect(page.get_by_role("treeitem")).to_have_count(1)
        await page.keyboard.press("ArrowDown")
        await page.keyboard.press("b")
        await rules_become(s, ("block.0.dense", "break"))
        step = asyncio.create_task(model_step(publisher, 0))
        await expect(page.get_by_role("region", name="Paused at block.0.dense")).to_be_visible()
        await expect(page).to_have_title("Paused · dbgstream")
        await page.keyboard.press("n")
        await expect(page.get_by_role("heading", level=1)).to_have_text("block.0.log")

        await page.get_by_label("Heat map").focus()
        for key in ("ArrowRight", "ArrowRight", "Enter"):
            await page.keyboard.press(key)
        await expect(page.get_by_label("Index", exact=True)).to_have_value("0, 0, 1")
        await page.keyboard.type("1200\n")
        await page.get_by_role("button", name="Continue with edit").press("Enter")
        logs = np.log(np.arange(1, 25))
        assert await step == pytest.approx((logs.sum() - logs[1] + 1200) / 12)

        step = asyncio.create_task(model_step(publisher, 1))
        await expect(page.get_by_role("region", name="Paused at block.0.dense")).to_be_visible()
        await page.keyboard.press("6")
        await expect(page.get_by_label("Jobs", exact=True)).to_contain_text("paused at block.0")
        await page.close()
        async with asyncio.timeout(DEADLINE):
            await step
        await rules_become(s)


async def test_it_reconnects_and_brings_its_break_rules(browser):
    async with asyncio.TaskGroup() as tasks:
        started, stop = asyncio.Queue(), asyncio.Event()

        async def listen(http_port):
            async with site(http_port, token="same") as s, s.job() as publisher:
                publisher.declare(MODEL)
                started.put_nowait(s)
                await stop.wait()

        listening = tasks.create_task(listen(0))
        s = await started.get()
        async with tab(browser, s.link) as page:
            await page.get_by_label("Gate of loss").select_option("break")
            await expect(page.locator("#rules li")).to_contain_text("this tab")
            await page.reload()
            await expect(page.locator("#rules li", has_text="this tab")).to_be_visible()
            stop.set()
            await listening
            await expect(page.locator("#connection")).to_contain_text("Reconnecting")
            stop.clear()
            tasks.create_task(listen(urlsplit(s.link).port))
            await rules_become(await started.get(), ("loss", "break"))
            await expect(page.locator("#connection")).to_contain_text("Live")
        stop.set()


@asynccontextmanager
async def tunnel(port):
    """Forwards another local port, as `ssh -L` does."""

    async def copy(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async with asyncio.TaskGroup() as tasks:

        async def forward(reader, writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            tasks.create_task(copy(reader, far_writer))
            tasks.create_task(copy(far_reader, writer))

        async with await asyncio.start_server(forward, "127.0.0.1", 0) as server:
            yield server.sockets[0].getsockname()[1]


async def test_a_tunnel_the_token_and_a_shared_link(browser):
    async with site(rules=VALUES) as s, s.job() as publisher, tunnel(urlsplit(s.link).port) as port:
        await train(publisher, 3)
        clipboard = ["clipboard-read", "clipboard-write"]
        async with tab(browser, f"http://localhost:{port}/", permissions=clipboard) as page:
            await page.get_by_label("Token or link").fill(f" {s.link} ")
            await click(page, "Open")
            await page.get_by_role("treeitem", name="loss").click(position={"x": 30, "y": 9})
            await expect(page.get_by_label("Step", exact=True)).to_have_value("2")
            await click(page, "Previous step")
            await expect(page.get_by_label("Step", exact=True)).to_have_value("1")
            await click(page, "Copy link")
            await expect(page.locator(".toast")).to_contain_text("Link copied")
            shared = await page.evaluate("navigator.clipboard.readText()")
        async with tab(browser, shared, color_scheme="dark") as page:
            await expect(page.get_by_label("Step", exact=True)).to_have_value("1")
            assert "token" not in page.url
            await expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 24)")
            await click(page, "Theme")
            await expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")


async def test_names_stay_text_in_every_view(browser, tmp_path):
    name, run = '<img src=x onerror="alert(1)">&#? %2F+é', "<b>run</b>&rank=9"
    events = [
        item
        for label, bad in (("other", 1.0), (run, np.nan))
        for item in (
            Name(name, kind="<i>op</i>", inputs=("<u>in</u>",), run=label),
            tensor("<u>in</u>", ["<s>text</s>"], run=label),
            tensor(name, [bad, 2.0], run=label),
        )
    ]
    record(tmp_path, events).close()
    async with site(record=tmp_path) as s, tab(browser, s.link) as page:
        await page.mouse.click(*await nan_mark(page, "Health map"))
        await expect(page.get_by_role("heading", level=1)).to_have_text(name)
        for view, part, text in [
            ("Graph", ".diagram", "<i>op</i>"),
            ("Why", ".finding", name),
            ("Diff", "table", name),
            ("Runs", "table", run),
        ]:
            await click(page, view, "link")
            await expect(page.locator(part).last).to_contain_text(text)
            await expect(page.locator("#workspace :is(img, b, u, s)")).to_have_count(0)


async def test_diff_marks_agreement_that_it_could_not_verify(browser, tmp_path):
    weight = np.arange(9.0).reshape(3, 3)
    record(tmp_path, [stats_only("w", weight, run="a"), stats_only("w", weight.T, run="b")]).close()
    async with site(record=tmp_path) as s, tab(browser, s.link) as page:
        await click(page, "Diff", "link")
        await expect(page.locator(".notice.inf .verdict")).to_have_text("unverified")
        await expect(page.locator("table .verdict")).to_contain_text("unverified")


async def test_ten_thousand_names_and_a_large_value(browser, tmp_path):
    names = [f"layers.{i // 100}.unit{i % 100}" for i in range(10_000)]
    value = np.ones((1500, 1500), "float32")
    value[1234, 777] = np.nan
    events = [tensor(n, value) if n == names[7654] else stats_only(n, [1.0]) for n in names]
    record(tmp_path, events).close()
    async with site(record=tmp_path) as s, tab(browser, s.link) as page:
        await expect(page.locator("#tree .side-head")).to_contain_text("10,000")
        await page.get_by_label("Search tensors").fill("unit")
        await expect(page.get_by_role("treeitem").first).to_be_visible()
        assert await page.get_by_role("treeitem").count() < 60
        await page.get_by_role("tree").press("End")
        await expect(page.get_by_label(f"Gate of {names[-1]}")).to_be_in_viewport()

        await page.mouse.click(*await nan_mark(page, "Health map"))
        await expect(page.get_by_role("heading", level=1)).to_have_text(names[7654])
        await page.mouse.click(*await nan_mark(page, "Heat map"))
        await expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
        await page.mouse.move(*await nan_mark(page, "Heat map"))
        await expect(page.get_by_role("tooltip")).to_have_text("[1234, 777]nan")


async def test_the_listener_searches_when_it_has_more_names_than_one_answer_holds(browser):
    async with site() as s, tab(browser, s.link) as page, s.job() as publisher:
        await page.route("**/api/names?*", lambda r: r.continue_(url=f"{r.request.url}&limit=2"))
        publisher.declare(MODEL)
        await expect(page.locator("#tree .side-head")).to_contain_text("2 of 5")
        await page.get_by_label("Search tensors").fill("LOSS")
        await expect(page.get_by_label("Gate of loss")).to_be_visible()


async def test_ranks_zooming_and_finding_a_spike(browser, tmp_path):
    spike = 1, "b", 1234
    events = [
        stats_only(name, [1e6 if (rank, name, step) == spike else 1.0], rank=rank, step=step)
        for rank in (0, 1)
        for step in range(0, 2000, 2)
        for name in "abc"
    ]
    record(tmp_path, events).close()
    async with site(record=tmp_path) as s, tab(browser, s.link) as page:
        await page.locator("#pickers").get_by_label("Rank", exact=True).select_option("1")
        await expect(page.locator(".legend")).to_contain_text("1e6")
        cells = page.get_by_role("application", name="Health map")
        box = await cells.bounding_box()

        def at(step, row):
            return {"x": box["width"] * step / 2000, "y": box["height"] * (row + 0.5) / 3}

        await cells.drag_to(cells, source_position=at(1000, 1), target_position=at(1500, 2))
        await expect(page.locator(".labels a")).to_have_text(["b", "c"])
        await page.go_back()
        await expect(page.locator(".labels a")).to_have_count(3)
        await page.get_by_label("Filter rows").fill("B")
        await expect(page.locator(".labels a")).to_have_text(["b"])
        await page.get_by_label("Filter rows").fill("")
        await expect(page.locator(".labels a")).to_have_count(3)
        await cells.hover(position=at(1100, 1))
        while "1e6" not in await page.get_by_role("tooltip").inner_text():
            await cells.press("ArrowRight")
        await cells.press("Enter")
        await expect(page.get_by_label("Step", exact=True)).to_have_value("1234")
        await expect(page.locator("#view")).to_contain_text("Only statistics were sent")


async def test_a_tall_map_of_a_diverged_job_keeps_its_scale_and_its_steps(browser, tmp_path):
    events = [
        stats_only(f"t{row}", [level], step=step)
        for step, level in enumerate([1e-30, 1.0, 1.0, 1e30])
        for row in range(48)
    ]
    record(tmp_path, events).close()
    async with site(record=tmp_path) as s, tab(browser, s.link) as page:
        await page.set_viewport_size({"width": 1400, "height": 500})
        await expect(page.locator(".legend .mono")).to_have_text(["1e-4", "1e30"])
        await expect(page.locator(".map .axis")).to_be_in_viewport()
        await expect(page.locator(".labels a").last).not_to_be_in_viewport()


async def test_a_file_replaces_a_paused_value(browser, tmp_path):
    np.save(tmp_path / "short.npy", np.zeros(2))
    np.save(tmp_path / "good.npy", np.arange(3.0))
    async with (
        site() as s,
        s.job() as publisher,
        tab(browser, f"{s.link}#view=tensor&name=x") as page,
    ):
        await click(page, "Pause at its next NaN")
        await expect(page.locator("#view .idle")).to_contain_text("No tensor that the job has")
        await publisher.tap("x", np.ones(3, "float32"))
        await expect(page.get_by_text("Will pause there")).to_be_visible()
        tap = asyncio.create_task(publisher.tap("x", np.full(3, np.nan, "float32")))
        await page.locator("input[type=file]").set_input_files(tmp_path / "short.npy")
        await expect(page.locator(".banner .problem")).to_contain_text("shape (2,)")
        await page.locator("input[type=file]").set_input_files(tmp_path / "good.npy")
        await expect(page.locator("#view .badge")).to_have_text("finite")
        await click(page, "Graph", "link")
        await expect(page.locator(".diagram")).to_be_visible()
        await click(page, "Tensor", "link")
        await expect(page.locator("#view .facts dd").nth(1)).to_have_text("2")
        await click(page, "Continue and stop pausing")
        assert (await tap).tolist() == [0, 1, 2]
        await rules_become(s)


async def test_it_edits_and_continues_the_pause_of_another_client(browser):
    async with site() as s, s.job() as publisher, s.listener.breakpoints("x") as pauses:
        tap = asyncio.create_task(publisher.tap("x", np.float32([1, np.nan])))
        theirs = await anext(pauses)
        async with tab(browser, s.link) as page:
            await expect(page.get_by_role("region", name="Paused at x")).to_contain_text("1 NaN")
            await page.keyboard.press("c")
            await click(page, "Apply")
            await click(page, "Continue with edit")
            assert (await tap).tolist() == [1, 0] and theirs.ended


async def test_a_hidden_tab_asks_for_nothing(browser):
    async with site(rules=VALUES) as s, s.job() as publisher, tab(browser, s.link) as page:
        await train(publisher, 2)
        await expect(page.get_by_role("application", name="Health map")).to_be_visible()
        await page.clock.install()
        # Headless tabs are always visible, so the test says otherwise itself.
        set_hidden = """hidden => {
            Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
            window.asked = 0;
            window.realFetch ??= fetch.bind(window);
            window.fetch = (...args) => (asked++, realFetch(...args));
            document.dispatchEvent(new Event("visibilitychange"));
        }"""
        await page.evaluate(set_hidden, True)
        await page.clock.run_for(60_000)
        assert await page.evaluate("asked") == 0
        await page.evaluate(set_hidden, False)
        assert await page.evaluate("asked") > 0


async def test_choosing_a_policy_and_deciding_at_a_fault(browser):
    async with site() as s, tab(browser, s.link) as page:
        dbg = await asyncio.to_thread(connect_sync, s.listener.url)
        policy = page.get_by_label("At a fault", exact=True)
        dbg.adapter.set_trap_status("continue", 0)
        take_trap_requests(dbg, refusal="it has no optimizer")
        await policy.select_option("skip")
        await expect(page.locator(".toast")).to_contain_text("it has no optimizer")
        await expect(policy).to_have_value("continue")

        def hold(step, **options):
            found = finding(step, summary="<b>exp</b> in `w`")
            return asyncio.create_task(asyncio.to_thread(be_held, dbg, found, **options))

        banner = page.get_by_role("region", name="Held at a fault")
        for step, (button, decision) in enumerate(
            [("Apply the update", "continue"), ("Stop the job", "stop")]
        ):
            held = hold(step)
            await set_hidden(page, False)
            await expect(banner).to_contain_text(
                f"Step {step}, in the backward pass: <b>exp</b> in w"
            )
            await expect(banner).to_contain_text("s left to decide")
            await visit(page, "view=tensor&name=w/grad")
            await expect(page.get_by_label("Step", exact=True)).to_have_value(str(step))
            await page.mouse.move(*await nan_mark(page, "Heat map"))
            await expect(page.get_by_role("tooltip")).to_have_text("[0, 1]nan")
            # The rest of a double click on the banner before this one.
            await banner.get_by_text("Skip the update").dispatch_event("click", {"detail": 2})
            await click(page, button)
            assert await held == decision
            await expect(banner).to_have_count(0)
        await expect(page.get_by_text("The job stops.")).to_be_visible()
        await expect(page.get_by_text("time to decide")).to_have_count(0)

        held = hold(7, seconds=2)
        await set_hidden(page, False)
        await expect(page.get_by_text("The time to decide at step 7")).to_be_visible()
        assert await held == "skip"
        await asyncio.to_thread(dbg.close)


async def test_why_shows_the_culprit_the_sample_and_the_action(browser):
    operand = Operand("float32", (), 262.9)
    finding = Finding(
        *("elu", "forward", "elu", 5, "overflow", "exp overflowed."),
        culprit=Culprit("exp", "train.py", 10, "y = exp(x) < b", (operand,), float("inf")),
        sample_text="row 3 of the batch",
        action="skipped",
        action_text="the update was skipped",
        recipe={"seed": 1},
    )
    async with site() as s, s.job() as publisher:
        publisher.note("trap", finding.to_json(), step=5)
        await publisher.flush()
        assert "recipe" not in await s.get("why", run="run")
        async with tab(browser, s.link) as page:
            await click(page, "Why", "link")
            for row in (
                "y = exp(x) < b",
                "exp(262.9) = inf",
                "Row 3 of the batch.",
                "The batch is not in the recording.",
                "The update was skipped.",
            ):
                await expect(page.get_by_text(row)).to_be_visible()
