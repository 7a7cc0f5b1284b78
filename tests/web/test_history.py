import io
from contextlib import AsyncExitStack

import ml_dtypes
import numpy as np
import pytest

from dbgstream import Name, Rule
from tests.store.builders import record, stats_only, tensor
from tests.web.site import MODEL, site, train

VALUES = [Rule("*", "values")]
ORDER = [name.name for name in MODEL]


async def test_names_include_those_never_opened():
    async with site() as s, s.job() as publisher:
        await train(publisher, 1)
        assert [name["name"] for name in (await s.get("names"))["names"]] == ORDER
        listing = await s.get("names", pattern="block.*", limit=1)
        assert listing["total"] == 3
        assert [(n["dtype"], n["shape"]) for n in listing["names"]] == [("float32", [2, 3, 4])]


async def test_one_run_through_every_view():
    async with site(rules=VALUES) as s:
        async with s.job("good") as publisher:
            await train(publisher, 6, scale=3)
        async with s.job("bad") as publisher:
            await train(publisher, 6, fault=4)
        assert [run["run"] for run in await s.get("runs")] == ["good", "bad"]
        assert await s.get("why", run="good") is None
        finding = await s.get("why", run="bad")
        assert (finding["module"], finding["step"]) == ("block.0.log", 4)

        rows = (await s.get("map", run="bad"))["rows"]
        assert [row["first_name"] for row in rows] == ORDER
        assert rows[0]["values"] == [24, 25, 26, 27, 28, 29]
        assert [row["values"][4] for row in rows] == [28, 28, "NaN", "NaN", "NaN"]

        series = await s.get("series", run="bad", name="block.0.log", columns=3)
        assert (series["nan"], series["first_bad"]) == ([0, 0, 1], [None, None, 4])
        bad = await s.get("events", run="bad", nonfinite=1, reverse=1, limit=2)
        assert [event["name"] for event in bad] == ["loss", "block.1.dense"]

        described = await s.get("tensor", run="bad", name="block.0.log", step=4)
        assert described["nonfinite"] == [{"index": [1, 2, 3], "value": "nan"}]
        assert sum(described["histogram"]["counts"]) == 23
        assert (await s.get("tensor", run="bad", name="loss"))["event"]["step"] == 5

        graph = await s.get("graph", run="bad", name="block.1.dense", step=4)
        assert [(n["level"], n["name"], n["event"]["stats"]["nan"]) for n in graph["nodes"]] == [
            (0, "block.1.dense", 1),
            (-1, "block.0.log", 1),
            (-2, "block.0.dense", 0),
            (1, "loss", 1),
        ]

        result = await s.get("diff", run_a="good", run_b="bad", first_step=0, last_step=3)
        assert (result["verdict"], result["first"]["name"]) == ("diverged", "block.1.dense")


async def test_the_map_hides_no_nan_however_few_its_cells(tmp_path):
    planted = {(7, 13): np.nan, (8, 12): np.inf, (31, 0): -np.inf, (49, 39): -500.0}
    events = [
        stats_only(f"n{name}", [1.0, planted.get((name, step), 0)], step=step)
        for step in range(40)
        for name in range(50)
    ]
    record(tmp_path, events).close()
    async with site(record=tmp_path) as s:
        whole = await s.get("map", rows=2, columns=4)
        top, bottom = whole["rows"]
        assert (whole["first_step"], whole["width"], top["count"]) == (0, 10, 25)
        assert (top["values"], bottom["values"]) == ([1, "NaN", 1, 1], ["Infinity", 1, 1, 500])
        assert (top["names"][top["worst"][1]], top["first_bad"]) == ("n7", [None, 13, None, None])
        assert bottom["names"][bottom["worst"][3]] == "n49"
        part = await s.get("map", first_name="n7", last_name="n8", first_step=12, last_step=13)
        assert [row["values"] for row in part["rows"]] == [[1, "NaN"], ["Infinity", 1]]
        assert (await s.get("map", pattern="absent"))["rows"] == []


async def test_of_many_tensors_at_one_step_the_bad_one_comes_first(tmp_path):
    values = [1.0, np.inf, np.nan, np.nan, 5.0]
    record(tmp_path, [tensor("cell", x, iteration=i) for i, x in enumerate(values)]).close()
    async with site(record=tmp_path) as s:
        found = await s.get("tensor", name="cell", step=0)
        assert (found["event"]["iteration"], found["occurrences"]) == (2, 5)
        assert (await s.get("graph", name="cell", step=0))["nodes"][0]["event"]["iteration"] == 2
        assert (await s.get("tensor/grid", name="cell", step=0, occurrence=4))["values"] == [[5]]


async def test_a_masks_infinities_do_not_crowd_out_the_nan(tmp_path):
    mask = np.triu(np.full((3, 9, 9), -np.inf, ml_dtypes.bfloat16), 1)
    scores = mask.copy()
    scores[2, 8, 7:] = np.nan
    record(tmp_path, [tensor("mask", mask), tensor("scores", scores)]).close()
    async with site(record=tmp_path) as s:
        assert (await s.get("tensor", name="scores"))["nonfinite"] == [
            {"index": [2, 8, 7], "value": "nan"},
            {"index": [2, 8, 8], "value": "nan"},
        ]
        places = [place["index"] for place in (await s.get("tensor", name="mask"))["nonfinite"]]
        assert places == [[0, 0, column] for column in range(1, 9)]


async def test_readers_that_have_stalled_hold_up_neither_the_job_nor_the_page():
    async with site(rules=VALUES) as s, s.job() as publisher, AsyncExitStack() as stalled:
        await publisher.publish("big", np.zeros(1 << 22))  # more than the sockets' buffers
        await publisher.flush()
        for _ in range(5):
            await stalled.enter_async_context(s.http.stream("GET", "/api/tensor/npy?name=big"))
        await train(publisher, 3)
        assert (await s.get("tensor", name="loss"))["event"]["step"] == 2


async def test_a_traps_evidence_is_preferred_to_bare_statistics(tmp_path):
    record(tmp_path, [stats_only("x", [np.nan]), tensor("x", [np.nan], op="DebugEvidence")]).close()
    async with site(record=tmp_path) as s:
        assert (await s.get("tensor/grid", name="x"))["text"] == [["nan"]]


async def test_a_wide_node_keeps_its_bad_input(tmp_path):
    inputs = [tensor(f"in:{i}", np.nan if i == 90 else 0.0) for i in range(100)]
    total = Name("sum", inputs=tuple(event.name for event in inputs), run="run")
    record(tmp_path, [total, *inputs]).close()
    async with site(record=tmp_path) as s:
        graph = await s.get("graph", name="sum", step=0)
    assert (graph["nodes"][1]["name"], len(graph["nodes"]), graph["left_out"]) == ("in:90", 41, 60)


@pytest.mark.parametrize(
    "value",
    [
        np.float16(2),
        np.zeros((0, 3), "int8"),
        np.array([b"a", b"bc"]),
        np.random.default_rng(0).integers(0, 2**32, (700, 500), "uint32").view("float32"),
    ],
    ids=["scalar", "empty", "strings", "any bits"],
)
async def test_a_download_is_bit_for_bit(tmp_path, value):
    name = '../"x"\r\né'
    record(tmp_path, [tensor(name, value)]).close()
    async with site(record=tmp_path) as s:
        assert (await s.get("tensor", name=name))["event"]["shape"] == list(value.shape)
        response = await s.http.get("/api/tensor/npy", params={"name": name})
    assert response.headers["content-disposition"] == 'attachment; filename="x-step0.npy"'
    got = np.load(io.BytesIO(response.content))
    assert (got.dtype, got.shape, got.tobytes()) == (value.dtype, value.shape, value.tobytes())


async def test_bad_queries_say_why(tmp_path):
    record(tmp_path, [stats_only("x", [1.0])]).close()
    cases = [
        ("tensor", 400, "name is missing"),
        ("tensor?name=y", 404, "'y'"),
        ("tensor?name=x&step=9", 404, "step 9"),
        ("tensor?name=x&step=1.5", 400, "whole number"),
        ("tensor?name=x&occurrence=1", 400, "has 1"),
        (f"tensor?name={'x' * 5000}", 413, "name limit"),
        ("tensor/grid?name=x", 404, "stats only"),
        ("tensor/grid?name=x&rows=100000", 400, "to 512"),
        ("map?first_step=3", 400, "together"),
        ("map?pattern=", 400, "pattern is empty"),
        (f"series?name=x&rank={2**40}", 400, "rank"),
        ("graph?name=y", 404, "'y'"),
        ("why?run=other", 404, "'other'"),
    ]
    async with site(record=tmp_path) as s:
        for path, status, words in cases:
            response = await s.http.get(f"/api/{path}")
            assert (response.status_code, words in response.text) == (status, True), response.text


async def test_a_listener_without_history_says_so():
    async with site(history=0) as s:
        assert await s.get("runs") == []
        response = await s.http.get("/api/map")
        assert (response.status_code, "keeps no history" in response.text) == (422, True)


async def test_a_nan_late_in_a_very_long_step_is_found(tmp_path):
    values = {10_500: np.nan}
    events = [tensor("x", [values.get(seq, float(seq))], seq=seq) for seq in range(11_000)]
    record(tmp_path, events).close()
    async with site(record=tmp_path) as s:
        found = await s.get("tensor", name="x")
        assert (found["event"]["seq"], found["nonfinite"][0]["value"]) == (10_500, "nan")
        newest = await s.get("tensor/grid", name="x", occurrence=found["occurrences"] - 1)
        assert newest["values"] == [[10_999]]
