"""What the page says of an edit or a rule is what the job gets. In Chromium."""

import asyncio
import re

import anyio
import ml_dtypes
import numpy as np
import pytest

from dbgstream._cli import demo, demo_model
from dbgstream._core.edits import is_same
from tests.web.browsing import IN_CHROMIUM, click, expect, rules_become, set_hidden, tab, visit
from tests.web.site import DEADLINE, MODEL, site, until

pytestmark = IN_CHROMIUM


async def pause_at(publisher, pauses, values):
    tap = asyncio.create_task(publisher.tap("x", np.float32(values)))
    return tap, await anext(pauses)


async def test_a_tab_never_sends_an_edit_that_it_has_not_shown(browser):
    async with site() as s, s.job() as publisher, s.listener.breakpoints("x") as pauses:
        tap, pause = await pause_at(publisher, pauses, [np.nan])

        async def edit_elsewhere(value):
            await s.post(f"pauses/{pause.id}/revert")
            await s.post(f"pauses/{pause.id}/edit", where="...", value=value)

        await edit_elsewhere(5)
        async with tab(browser, s.link) as page:
            banner = page.get_by_role("region", name="Paused at x")
            await banner.get_by_role("link").click()
            shown = [banner.get_by_text("5", exact=True), page.locator(".facts dd").first]
            for place in shown:
                await expect(place).to_have_text("5")
            await set_hidden(page, True)
            await edit_elsewhere(9)
            await click(page, "Continue with edit")
            await expect(banner.get_by_role("alert")).to_contain_text("changed elsewhere")
            assert not pause.ended
            await set_hidden(page, False)
            await expect(banner.get_by_text("9", exact=True)).to_be_visible()
            await expect(shown[1]).to_have_text("9")
            await click(page, "Continue with edit")
            assert (await tap).tolist() == [9]


async def test_what_is_typed_is_applied_or_refused_and_no_change_is_no_edit(browser):
    async with site() as s, s.job() as publisher, s.listener.breakpoints("x") as pauses:
        tap, pause = await pause_at(publisher, pauses, [3, 3])
        async with tab(browser, s.link) as page:
            banner = page.get_by_role("region", name="Paused at x")
            value, alert = page.get_by_label("New value"), banner.get_by_role("alert")
            await expect(banner.locator(".badge")).to_have_text("finite")
            for text, action in [("3", "Continue unchanged"), ("4", "Continue with edit")] * 2:
                await value.fill(text)
                await value.press("Enter")
                await expect(page.get_by_role("button", name=action)).to_be_visible()
            await value.press("Enter")
            await expect(alert).to_have_text("That changes nothing.")

            await value.fill("seven")
            await click(page, "Apply and continue")
            await expect(alert).to_contain_text("cannot read 'seven'")
            assert not pause.ended
            await value.fill("7")
            await click(page, "Apply and continue")
            assert (await tap).tolist() == [7, 7]
            await expect(banner).to_have_count(0)
            await expect(page.get_by_text("did not get")).to_have_count(0)


@pytest.mark.parametrize("side", ["job", "listener"])
async def test_the_time_left_is_the_lower_sides(side):
    options = {"job": {"break_timeout": 900}, "listener": {"break_timeout": 900}}
    options[side]["break_timeout"] = 100
    async with (
        site(**options["listener"]) as s,
        s.job(**options["job"]) as publisher,
        s.listener.breakpoints("x") as pauses,
    ):
        tap, pause = await pause_at(publisher, pauses, [1])
        assert 100 - DEADLINE < (await s.get("status"))["pauses"][0]["seconds_left"] <= 100
        await pause.resume()
        await tap


async def test_an_edit_that_the_job_did_not_get_is_reported(browser):
    async with (
        site() as s,
        tab(browser, s.link) as page,
        s.listener.breakpoints("x") as pauses,
    ):
        banner, loss = page.get_by_role("region", name="Paused at x"), page.get_by_text("The pause")
        async with s.job() as publisher:
            tap, pause = await pause_at(publisher, pauses, [np.nan])
            await set_hidden(page, False)
            await expect(banner.get_by_role("timer")).to_have_text(re.compile(r"^2\d\d s until"))
            await click(page, "Apply")
            await expect(banner.locator(".edited")).to_be_visible()
            await pause.resume()  # another client, which knows nothing of the edit
            await tap
            await set_hidden(page, False)
            await expect(loss).to_contain_text("has ended. The job did not get the edit.")
            await click(page, "Dismiss")

        async with s.job(break_timeout=4) as publisher:
            tap, pause = await pause_at(publisher, pauses, [np.nan])
            await s.post(f"pauses/{pause.id}/edit", where="...", value=1)
            await set_hidden(page, False)
            await expect(loss).to_contain_text("ran out of time. The job did not get the edit.")
            assert np.isnan(await tap).all()


@pytest.mark.parametrize("dtype", ["float32", "complex64", ml_dtypes.bfloat16])
async def test_what_counts_as_a_change(dtype):
    def same(one, other):
        return is_same(np.array(one, dtype), np.array(other, dtype))

    assert same([1, np.nan], [1, -np.nan]) and same(2, 2) and same([], [])
    assert not any([same([0.0], [-0.0]), same([np.nan], [np.inf]), same([1, 2], [1, 3])])
    assert not is_same(np.array([b"a"], object), np.array([b"b"], object))


@pytest.mark.parametrize(
    ("name", "sentence"),
    [
        ("layer2/sigmoid", "your edit saved this step"),
        ("loss", "the loss is finite but a gradient is not, so the update is skipped"),
    ],
)
async def test_the_demo_says_whether_an_edit_saved_the_update(name, sentence, capsys):
    async def printed():
        return capsys.readouterr().out

    async with site() as s, s.job() as publisher, anyio.create_task_group() as tasks:
        training = demo_model.Training(publisher)
        await training.run_until(demo_model.FIRST_BAD_STEP)
        async with s.listener.breakpoints(name, when="nan") as pauses:
            tasks.start_soon(demo._keep_training, training)
            pause = await anext(pauses)
            await pause.resume(np.nan_to_num(pause.event.value, nan=1))
        assert sentence in " ".join((await until(printed)).split())
        tasks.cancel_scope.cancel()


async def test_a_double_click_adds_or_removes_one_rule(browser):
    async with (
        site() as s,
        s.job() as publisher,
        tab(browser, f"{s.link}#view=tensor&name=loss") as page,
    ):
        publisher.declare(MODEL)
        rules = [("loss", "values"), ("loss", "break"), ("input", "stats"), ("block.*", "stats")]
        await page.get_by_role("button", name="Watch its values").dblclick()
        await page.get_by_role("button", name="Pause at its next NaN").dblclick()
        for pattern, when in [("input", "absmax > 1"), ("input", "ABSMAX>1"), ("block.*", "")]:
            await click(page, "New rule")
            await page.get_by_label("Pattern").fill(pattern)
            await page.get_by_label("When").fill(when)
            await page.evaluate("""() => {
                const form = document.querySelector("#rules form");
                form.requestSubmit(), form.requestSubmit();
            }""")
            await expect(page.get_by_label("Pattern")).to_be_hidden()
        await rules_become(s, *rules)

        # The list closes up between the clicks, so that the second lands on another rule.
        await expect(page.locator("#rules li")).to_have_count(4)
        await page.get_by_label("Remove the rule input").click()
        await expect(page.locator("#rules li")).to_have_count(3)
        await page.get_by_label("Remove the rule block.*").dispatch_event("click", {"detail": 2})
        await page.get_by_label("Gate of input").select_option("values")
        await rules_become(s, *rules[:2], rules[3], ("input", "values"))


async def test_a_switch_acts_on_all_ranks_and_asks_before_it_removes_a_condition(browser):
    async with site() as s, s.job(rank=0) as first, s.job(rank=1) as second:
        for publisher in (first, second):
            publisher.declare(MODEL)
        await s.listener.watch("block.0.log", mode="values", when="nan", run="run")
        await s.listener.watch("*s", mode="values", run="run", rank=1)
        await s.listener.watch("input", mode="values", every=5, run="run")
        lasting = [("block.0.log", "values"), ("*s", "values")]
        for rank in (0, 1):
            await s.listener.watch("block.*", mode="stats", run="run", rank=rank)
        await s.listener.watch("loss", mode="stats", run="run")
        async with tab(browser, s.link) as page:
            toast = page.locator(".toast")
            await page.get_by_label("Gate of input").select_option("off")  # it showed "values if"
            await page.get_by_label("Gate of loss").select_option("off")
            await expect(toast).to_contain_text("“*s”, for rank 1, keeps this at values.")
            await page.get_by_label("Gate of block.*").select_option("off")
            await expect(toast).to_contain_text("“block.0.log” keeps this at values when nan.")
            await rules_become(s, *lasting)
            await click(page, "Remove that rule")
            await rules_become(s, lasting[1])

            # Neither a switch nor a button counts on what may not be there when it is needed.
            await s.listener.watch("input", mode="break", when="nan", every=100, run="run")
            async with s.listener.breakpoints("in*"):
                await visit(page, "view=tensor&name=input")
                await expect(page.locator("#rules li", has_text="another client")).to_be_visible()
                await expect(page.get_by_text("Pause at its next NaN")).to_be_visible()
                await page.get_by_label("Gate of input").select_option("stats")
                await expect(toast).to_contain_text("“in*”, for every run, keeps this at break.")
            await rules_become(s, lasting[1], ("input", "break"), ("input", "stats"))
