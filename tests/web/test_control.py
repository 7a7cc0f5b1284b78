import asyncio
import io
from contextlib import AsyncExitStack, asynccontextmanager

import ml_dtypes
import numpy as np
import pytest

from dbgstream import connect_sync
from dbgstream._web import serve_page
from tests.trapped import be_held
from tests.web.site import site, until

BAD = np.array([[1, np.nan], [np.inf, 4]], "float32")


@asynccontextmanager
async def paused(value=BAD):
    """Yields the site, the pause's id, and the task of the tap that it holds."""
    async with site() as s, s.job() as publisher, s.session() as (session, next_pause):
        await s.post("rules", pattern="x", mode="break", session=session)
        tap = asyncio.create_task(publisher.tap("x", value))
        yield s, await next_pause(), tap


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


async def test_a_rule_opens_a_gate_and_its_removal_closes_it():
    async with site() as s, s.job() as publisher:
        rule = await s.post("rules", pattern="a*", mode="values", when=" AbsMax>1e4 ")
        assert publisher.is_open("ab") and not publisher.is_open("b")
        assert [r["when"] for r in (await s.get("status"))["rules"]] == ["absmax > 10000"]
        assert (await s.http.delete(f"/api/rules/{rule['id']}")).status_code == 200
        assert not publisher.is_open("ab")
        assert (await s.http.delete(f"/api/rules/{rule['id']}")).status_code == 404


async def test_bad_rules_are_refused_by_name():
    cases = [
        (b"{", 400, "not JSON"),
        (b"\xff", 400, "not JSON"),
        (b"[" * 60_000, 400, "not JSON"),
        (b"[]", 400, "object"),
        (b'{"patern": "x"}', 400, "pattern, mode"),
        (b"{}", 400, "pattern is empty"),
        (b'{"pattern": 3}', 400, "must be text"),
        (b'{"pattern": "x", "mode": []}', 400, "unknown mode"),
        (b'{"pattern": "x", "when": "huge"}', 400, "nan, nonfinite"),
        (b'{"pattern": "x", "every": 0.5}', 400, "every"),
        (b'{"pattern": "x", "mode": "break"}', 404, "session"),
        (b" " * 70_000, 413, "65536 bytes"),
    ]
    async with site() as s:
        for body, status, words in cases:
            response = await s.http.post("/api/rules", content=body)
            assert (response.status_code, words in response.json()["message"]) == (status, True)
        assert not (await s.listener.status()).rules


async def test_a_fault_is_read_and_decided():
    async with site() as s:
        dbg = await asyncio.to_thread(connect_sync, s.listener.url)
        held = asyncio.create_task(asyncio.to_thread(be_held, dbg))

        async def faults():
            return (await s.get("status"))["faults"]

        (fault,) = await until(faults)
        path = f"faults/{fault['id']}"
        assert "exp overflowed" in (await s.get(path))["report"][0]
        grid = await s.get("tensor/grid", fault=fault["id"], name="w")
        assert grid["values"] == [[0, 1, 2], [3, 4, 5]]
        assert (await s.http.post(f"/api/{path}", json={"decision": []})).status_code == 400
        await s.post(path, decision="stop")
        assert await held == "stop"
        assert (await s.http.post(f"/api/{path}", json={"decision": "skip"})).status_code == 410
        await asyncio.to_thread(dbg.close)


async def test_edits_add_up_show_in_the_tensor_and_reach_the_job():
    async with paused() as (s, pause, tap):
        await s.post(f"pauses/{pause}/edit", where="...", value=9)
        await s.post(f"pauses/{pause}/revert")
        await s.post(f"pauses/{pause}/edit", where="nonfinite", value="\N{MINUS SIGN}1")
        await s.post(f"pauses/{pause}/edit", where="[1, :]", value="[7, 8]")
        assert (await s.get("tensor/grid", pause=pause))["values"] == [[1, -1], [7, 8]]
        (listed,) = (await s.get("status"))["pauses"]
        assert (listed["id"], listed["editable"], listed["edits"]) == (pause, True, 2)
        await s.post(f"pauses/{pause}/resume")
        assert (await tap).tolist() == [[1, -1], [7, 8]]
        assert (await s.http.post(f"/api/pauses/{pause}/resume")).status_code == 410


async def test_a_bad_edit_keeps_the_pause_and_the_value():
    cases = [
        ("edit", {"json": {"where": "5", "value": "0"}}, "shape [2, 2]"),
        ("edit", {"json": {"where": "0", "value": "[1, 2, 3]"}}, "shape (3,)"),
        ("edit", {"json": {"where": "nonfinite", "value": "[1, 2]"}}, "one number"),
        ("edit", {"json": {"where": "...", "value": "print(1)"}}, "cannot read"),
        ("edit", {"json": {"where": "...", "value": "1e99"}}, "float32 cannot hold"),
        ("edit", {"json": {"value": "0"}}, "where"),
        ("replace", {"content": npy(np.zeros(3, "float32"))}, "shape (3,)"),
        ("replace", {"content": npy(np.array([[{}, {}], [{}, {}]]))}, "pickled"),
        ("replace", {"content": b"text"}, "not a .npy"),
        ("replace", {"content": bytes(1 << 17)}, "limit"),
    ]
    async with paused() as (s, pause, tap):
        for route, body, words in cases:
            response = await s.http.post(f"/api/pauses/{pause}/{route}", **body)
            assert response.is_client_error and words in response.json()["message"], response.text
        await s.post(f"pauses/{pause}/resume")
        assert await tap is BAD


async def test_a_download_edited_elsewhere_goes_back_in_the_tensors_own_dtype():
    async with paused(BAD.astype(ml_dtypes.bfloat16)) as (s, pause, tap):
        download = await s.http.get("/api/tensor/npy", params={"pause": pause})
        edited = np.nan_to_num(np.load(io.BytesIO(download.content)), nan=2, posinf=3)
        response = await s.http.post(f"/api/pauses/{pause}/replace", content=npy(edited))
        assert response.status_code == 200, response.text
        await s.post(f"pauses/{pause}/resume")
        value = await tap
        assert (value.dtype, value.tolist()) == (ml_dtypes.bfloat16, [[1, 2], [3, 4]])


async def test_step_pauses_at_the_next_tensor():
    async with site() as s, s.job() as publisher, s.session() as (session, next_pause):
        await s.post("rules", pattern="x", mode="break", session=session)

        async def job():
            return await publisher.tap("y", await publisher.tap("x", 1.0) + 1)

        task = asyncio.create_task(job())
        first = await next_pause()
        await s.post(f"pauses/{first}/edit", where="...", value=10)
        await s.post(f"pauses/{first}/step")
        second = await next_pause()
        assert (await s.get("tensor", pause=second))["event"]["name"] == "y"
        await s.post(f"pauses/{second}/resume")
        assert await task == 11


@pytest.mark.parametrize("how", ["the connection ends", "the rule is removed"])
async def test_the_job_goes_on_unedited_when(how):
    async with site() as s, s.job() as publisher:
        async with s.session() as (session, next_pause):
            rule = await s.post("rules", pattern="x", mode="break", session=session)
            tap = asyncio.create_task(publisher.tap("x", BAD))
            await s.post(f"pauses/{await next_pause()}/edit", where="...", value=0)
            if how == "the rule is removed":
                await s.http.delete(f"/api/rules/{rule['id']}")
                assert await tap is BAD
        assert await tap is BAD

        async def nothing_is_left():
            status = await s.get("status")
            return not (status["rules"] or status["pauses"])

        await until(nothing_is_left)


async def test_a_pause_of_two_rules_outlives_either():
    async with site() as s, s.job() as publisher, s.session() as (session, next_pause):
        first = await s.post("rules", pattern="x", mode="break", session=session)
        await s.post("rules", pattern="*", mode="break", when="nan", session=session)
        tap = asyncio.create_task(publisher.tap("x", BAD))
        pause = await next_pause()
        await s.post(f"pauses/{pause}/edit", where="nonfinite", value=0)
        await s.http.delete(f"/api/rules/{first['id']}")
        await s.post(f"pauses/{pause}/resume")
        assert (await tap).tolist() == [[1, 0], [0, 4]]


async def test_stopping_the_page_releases_the_job():
    async with site() as s, s.job() as publisher, AsyncExitStack() as outliving:
        async with serve_page(s.listener, port=0) as link:
            s.http.base_url = link.partition("?")[0]
            session, next_pause = await outliving.enter_async_context(s.session())
            await s.post("rules", pattern="x", mode="break", session=session)
            tap = asyncio.create_task(publisher.tap("x", BAD))
            await next_pause()
        assert not (await s.listener.status()).rules
        assert await tap is BAD


async def test_another_clients_pause_can_be_edited_and_stepped():
    async with site() as s, s.job() as publisher, s.listener.breakpoints("x") as pauses:
        tap = asyncio.create_task(publisher.tap("x", BAD))
        pause = await anext(pauses)
        await s.post(f"pauses/{pause.id}/edit", where="nonfinite", value=0)
        await s.post(f"pauses/{pause.id}/step")
        assert (await tap).tolist() == [[1, 0], [0, 4]] and pause.ended

        tap = asyncio.create_task(publisher.tap("next", BAD))
        pause = await anext(pauses)
        await s.post(f"pauses/{pause.id}/edit", where="...", value=0)
        await pause.resume()
        assert await tap is BAD
        assert (await s.http.post(f"/api/pauses/{pause.id}/resume")).status_code == 410


async def test_a_pause_that_nobody_owns_can_be_resumed():
    async with site() as s, s.job() as publisher:
        await s.listener.watch("x", mode="break")
        tap = asyncio.create_task(publisher.tap("x", BAD))

        async def pauses():
            return (await s.get("status"))["pauses"]

        await s.post(f"pauses/{(await until(pauses))[0]['id']}/resume")
        assert await tap is BAD
