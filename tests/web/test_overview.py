"""The overview, the map, Graph, Why and Requests on made-up runs, in Chromium."""

from dataclasses import replace

import numpy as np

from dbgstream import Name, Note, Recording, Rule
from dbgstream._core.finding import Coverage, Culprit, Exhibit
from dbgstream._core.stats import summarize
from dbgstream._core.symptom import Checkup, Symptom
from dbgstream._store import Recorder
from dbgstream._web import serve_recording
from tests.store.builders import record, stats_only, tensor, vitals
from tests.trapped import finding
from tests.web.browsing import IN_CHROMIUM, click, expect, rules_become, tab, visit
from tests.web.site import MODEL, model_step, site, train

pytestmark = IN_CHROMIUM


def note(kind, report, step=0, run="run", rank=0):
    return Note(kind, report.to_json(), b"", run, rank, f"p{rank}", step)


async def test_curves_with_their_marks_and_other_ranks_and_runs_over_them(browser, tmp_path):
    loss = np.linspace(3, 1, 1000)
    spike = Symptom("spike", (), 300, "<b>leapt</b>", "See `it`.", samples=(1,), batch=("batch/0",))
    recording = record(
        tmp_path,
        [vitals({"loss": loss + 10}, run="before")],
        [vitals({"loss": loss + rank, "reward": -loss}, rank=rank) for rank in range(3)],
        [note("trap", finding(700, summary="First."), 700, rank=2)],
        [note("trap", finding(900, summary="Second."), 900, rank=2)],
        [note("symptom", spike, 300), note("checkup", Checkup(0, 999, 1000, 9, 1))],
        [tensor("batch/0", np.float32([[1, 2], [900, 4]]), op="DebugEvidence", step=300)],
    )
    async with serve_recording(recording, 0) as link, tab(browser, link) as page:
        chart = page.get_by_role("img", name="Loss")
        await expect(chart.locator(".mark.symptom")).to_have_attribute("data-step", "300")
        await expect(page.get_by_role("img", name="reward")).to_be_visible()
        await expect(page.get_by_label("Symptoms")).to_contain_text("<b>leapt</b>")
        await expect(page.get_by_label("Symptoms").locator("code")).to_have_text("it")
        await expect(page.get_by_label("First fault")).to_contain_text("Another fault, at step 900")
        await click(page, "Show the sample")
        await expect(page.locator(".sample.bad .values span")).to_have_text(["900.0", "4.0"])

        faulty = page.locator("button.over", has=page.get_by_label("has a fault"))
        await expect(faulty.locator(".label")).to_have_text("rank 2")
        await expect(page.locator("#pickers option", has_text="fault")).to_have_count(2)
        await click(page, "All ranks")
        await click(page, "before")
        await expect(chart.locator(".line")).to_have_count(4)
        await page.reload()
        await chart.hover(position={"x": 49, "y": 100})
        await expect(page.get_by_role("tooltip").locator("div")).to_have_text(
            [
                "rank 0: 3 at step 0",
                "rank 2: 5 at step 0",
                "rank 1: 4 at step 0",
                "before: 13 at step 0",
            ]
        )

        width = (await chart.bounding_box())["width"]
        ends = {"x": 0.85 * width, "y": 90}, {"x": width - 5, "y": 90}
        await chart.drag_to(chart, source_position=ends[0], target_position=ends[1])
        await expect(chart.locator(".mark")).to_have_count(1)
        await chart.locator(".mark text").click()
        await expect(page.get_by_label("Fault", exact=True)).to_contain_text("Second.")
        await click(page, "Step 700", "link")
        await expect(page.get_by_label("First fault")).to_contain_text("on rank 2")


async def test_a_viewer_follows_a_job_and_is_clear_only_when_all_was_checked(browser, tmp_path):
    checked = Coverage(0, 4, trained=True)
    with Recorder(tmp_path, durable=False) as recorder:
        recorder.write([vitals({"loss": [5, 4, 3]}), note("coverage", checked)])
        async with serve_recording(Recording(tmp_path), 0) as link, tab(browser, link) as page:
            await expect(page.get_by_label("Verdict")).to_contain_text("This is no all-clear")
            ended = Coverage(0, 4, trained=True, final=True)
            recorder.write([vitals({"loss": [2, 1.5]}, first=3), note("coverage", ended)])
            await expect(page.locator("figcaption strong")).to_have_text("1.5")
            await expect(page.get_by_label("Verdict")).to_contain_text("All clear")


async def test_the_maps_controls_show_what_is_applied(browser, tmp_path):
    names = ["h.1.attn.out", "h.1.mlp", "h.2.attn"]
    recording = record(
        tmp_path,
        [vitals({f"{name}/{what}": [1, 2] for name in names for what in ("absmax", "dead")})],
        [stats_only("watched", [1.0])],
    )
    async with serve_recording(recording, 0) as link, tab(browser, link) as page:
        search, scale = page.get_by_label("Filter rows"), page.get_by_label("Colour scale")
        await expect(page.locator(".labels a")).to_have_text(names)
        await visit(page, "search=H.1*attn&scale=row&measure=dead")
        await expect(page.locator(".labels a")).to_have_text(["h.1.attn.out"])
        await expect(search).to_have_value("H.1*attn")
        await expect(scale).to_have_value("row")
        await expect(page.get_by_label("Measure")).to_have_value("dead")
        await page.go_back()
        await expect(search).to_have_value("")
        await expect(scale).to_have_value("shared")
        await expect(page.get_by_label("Measure")).to_have_value("absmax")
        await page.get_by_label("Measure").select_option("tensors")
        await expect(page.locator(".labels a")).to_have_text(["watched"])


async def test_graph_has_a_step_control_and_leaves_a_step_that_cannot_fill_in(browser):
    async with site(rules=[Rule("loss")]) as s, s.job() as publisher:
        await train(publisher, 3, fault=1)
        async with tab(browser, f"{s.link}#view=graph&name=loss") as page:
            step = page.get_by_label("Step", exact=True)
            await expect(step).to_have_value("2")
            await click(page, "Previous step")
            await expect(page.locator(".notice")).to_contain_text("some were not recorded")
            await click(page, "Watch statistics from now on")
            await rules_become(s, ("loss", "stats"), ("*", "stats"))
            await expect(page.locator("#rules li")).to_have_count(2)
            await model_step(publisher, 3, faulty=True)
            await expect(step).to_have_value("3")
            await expect(page.get_by_role("link", name="Walk back to")).to_be_visible()
            await step.fill("1")
            await step.press("Enter")
            await click(page, "Go to the newest step")
            await expect(step).to_have_value("3")


async def test_idle_rules_say_so_and_warnings_can_be_dismissed(browser):
    rules = [Rule("los"), Rule("loss"), Rule("w/grad"), Rule("loss", rank=7), Rule("loss", slot=1)]
    async with site(rules=rules) as s, s.job() as publisher, tab(browser, s.link) as page:
        publisher.declare([*MODEL, Name("w/grad", unavailable="the parameter is frozen")])
        await expect(page.locator("#rules .idle")).to_have_text(
            [
                "No tensor that the job has offered matches it.",
                "w/grad cannot come: the parameter is frozen.",
                "No connected job is under this rule.",
                "No tensor that the job has offered matches it.",
            ]
        )
        # A tensor that a rule names is worth a warning.
        for text in ("Nothing came from loss in step 1.", "Another."):
            publisher.note("notice", {"text": text})
        await expect(page.locator("#warnings p")).to_have_count(2)
        await page.locator("#warnings").get_by_role("button").first.click()
        await page.reload()
        await expect(page.locator("#warnings p > span")).to_have_text(["Another."])


async def test_long_names_and_lines_leave_why_in_view(browser, tmp_path):
    name = "encoder_layer_" * 30
    exhibit = Exhibit(name, "float32", (4, 8), summarize(np.float32([np.nan, np.inf, -3e17, 1])))
    culprit = Culprit("exp", f"/{name}.py", 2, "b", context=("<i>a</i>", "b" * 300), context_line=1)
    found = finding(tensor=exhibit, inputs=(exhibit,), culprit=culprit, path=(name, "loss"))
    finite = [Exhibit(f"w{n}", "float32", (1,), summarize(np.ones(1))) for n in range(40)]
    found = replace(found, parameters=(*finite, exhibit))
    recording = record(tmp_path, [note("trap", found, 5)])
    async with serve_recording(recording, 0) as link, tab(browser, f"{link}#view=why") as page:
        await expect(page.locator(".source code > span").first).to_have_text("1<i>a</i>")
        overflowing = "all => all.filter((one) => one.scrollWidth > one.clientWidth).length"
        assert await page.locator("#view, .card").evaluate_all(overflowing) == 0
        await expect(page.locator("tbody .badge.nan")).to_have_count(3)
        await expect(page.get_by_text("34 more are finite")).to_be_visible()
        await page.set_viewport_size({"width": 400, "height": 700})
        assert await page.locator("html, #view").evaluate_all(overflowing) == 0


async def test_the_map_shares_the_first_screen_and_ticks_are_whole(browser, tmp_path):
    layers = {f"h.{n}.{part}/absmax": [1, 2] for n in range(30) for part in "abc"}
    symptoms = [Symptom("dead_units", (f"h.{n}",), 0, "Dead.", "Look.") for n in range(2)]
    recording = record(
        tmp_path,
        [vitals({"loss": 2.302585 + np.arange(9) * 1e-7}), vitals(layers | {"out/absmax": [1, 1]})],
        [note("symptom", symptom) for symptom in symptoms],
    )
    async with serve_recording(recording, 0) as link, tab(browser, link) as page:
        await expect(page.locator(".legend")).to_be_in_viewport(ratio=1)
        labels = page.get_by_role("img", name="Loss").locator("text[text-anchor=end]")
        texts = await labels.all_text_contents()
        assert len(set(texts)) == len(texts) > 1
        assert await labels.evaluate_all("all => all.every((one) => one.getBBox().x >= 0)")


async def test_requests_are_listed_and_opened(browser):
    async with site(rules=[Rule("*", "values")]) as s, s.job() as publisher:
        for number in range(120):
            with publisher.request(f"<b>order</b>-{number}"):
                await publisher.tap("logits", np.float32([np.nan if number == 7 else number, 1]))
        await publisher.flush()
        async with tab(browser, f"{s.link}#view=requests") as page:
            ids = page.locator("tbody a")
            await expect(ids.first).to_have_text("<b>order</b>-119")
            await click(page, "Older", "link")
            await expect(ids).to_have_count(20)
            await page.get_by_label("Search requests").fill("-11")
            await expect(ids).to_have_count(11)
            await page.get_by_label("Search requests").fill("")
            await page.get_by_label("Only with NaN or infinity").check()
            await expect(ids).to_have_text(["<b>order</b>-7"])
            await ids.click()
            await expect(page.get_by_role("heading", level=1)).to_have_text("<b>order</b>-7")
            await page.get_by_label("Its tensors").get_by_role("link").click()
            await expect(page.locator("#view .badge").first).to_have_text("1 NaN")
            await expect(page.get_by_role("application", name="Heat map")).to_be_visible()
