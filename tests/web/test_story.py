"""The routes behind the overview and Why, and `dbgstream view`."""

import base64
from contextlib import asynccontextmanager

import httpx
import ml_dtypes
import numpy as np
import pytest

from dbgstream import Name, Note, OutOfRange
from dbgstream._core.finding import Coverage, Culprit, Repeats, Skipped
from dbgstream._diagnose.source_text import with_source
from dbgstream._web import serve_recording
from dbgstream._web.sample import sample
from tests.cli.support import cli, cli_json
from tests.store.builders import record, stats_only, vitals
from tests.trapped import finding
from tests.web.site import Site


def note(kind, report, step=0, rank=0):
    return Note(kind, report.to_json(), b"", "run", rank, f"p{rank}", step)


@asynccontextmanager
async def viewing(directory, *batches):
    async with serve_recording(record(directory, *batches), 0) as link:
        address, _, token = link.partition("?token=")
        headers = {"authorization": f"Bearer {token}"}
        options = {"headers": headers, "trust_env": False, "verify": False}
        async with httpx.AsyncClient(base_url=address, **options) as http:
            yield Site(None, link, http)


async def test_a_viewer_changes_nothing(tmp_path):
    async with viewing(tmp_path, [stats_only("x", [1.0])]) as s:
        before = (tmp_path / "index.sqlite").read_bytes()
        assert (await s.get("about"))["read_only"]
        assert (await s.get("status"))["urls"] == []
        for path in ("rules", "trap", "faults/1", "pauses/1/resume"):
            response = await s.http.post(f"/api/{path}", json={"pattern": "*"})
            assert response.status_code == 422 and "can change nothing" in response.text
        assert len(await s.get("events")) == 1
        assert (tmp_path / "index.sqlite").read_bytes() == before


def test_view_refuses_what_is_no_recording(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").touch()
    for path, reason in [(".", "it has no index"), ("notes.txt", "a file"), ("no", "no such dir")]:
        assert reason in cli("view", tmp_path / path, code=5).stderr
    monkeypatch.chdir(tmp_path)
    advice = cli("view", code=3).stderr
    assert "dbgstream view DIR" in advice and "--" not in advice
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


async def test_the_story_is_that_of_the_commands(tmp_path):
    counts = Coverage(0, 99, repeats=(Repeats(5, 0, 2, (20, 30)),))
    notes = [note("trap", finding(5), 5, rank=1), note("trap", finding(5, "received"), 5)]
    notes += [note("trap", finding(25, summary="Other."), 25, 1), note("coverage", counts, rank=1)]
    notes += [note("skipped", Skipped(1), step, rank) for step in range(900) for rank in (0, 1)]
    async with viewing(tmp_path, notes) as s:
        story, printed = await s.get("story", run="run"), cli_json("why", "--record", tmp_path)
        assert {key: story["finding"][key] for key in printed} == printed
        marks = {
            kind: [m for m in story["marks"] if m["kind"] == kind] for kind in ("fault", "skip")
        }
        assert [mark["step"] for mark in marks["fault"]] == [5, 20, 25, 30]
        assert len(marks["skip"]) <= 300 and sum(mark["count"] for mark in marks["skip"]) == 900
        assert await s.get("faulty") == {"run@none": [1]}
        for step, rank, expected in [(30, 1, (5, 1)), (25, 0, (25, 1)), (5, 0, (5, 0))]:
            found = await s.get("why", run="run", step=step, rank=rank)
            assert (found["step"], found["rank"]) == expected
        assert await s.get("why", run="run", step=4) is None


@pytest.mark.parametrize("samples", [9, 5000])
async def test_curves_and_the_map_of_layers_hide_no_extreme(tmp_path, samples):
    level = np.random.default_rng(0).uniform(1, 2, samples)
    peak, bad = level.copy(), level.copy()
    peak[samples // 3], bad[samples // 2] = 1e6, np.nan
    series = {
        "loss": peak,
        "z/absmax": peak,
        "a/absmax": bad,
        "layer/absmax": level,
        "a/rms": level,
    }
    async with viewing(tmp_path, [vitals(series, every=10), note("trap", finding(35), 35)]) as s:
        (loss,) = (await s.get("vitals", points=100))["series"]
        assert loss["steps"][loss["values"].index(1e6)] == samples // 3 * 10
        assert len(loss["steps"]) <= 100 and loss["thinned"] == (samples > 100)
        found = await s.get("map", measure="auto", run="run")
        assert found["measures"] == ["absmax", "rms", "tensors"]
        rows = {row["name"]: row for row in found["rows"]}
        assert list(rows) == ["z", "a", "layer"]
        column = rows["z"]["values"].index(1e6)
        assert found["first_steps"][column] <= samples // 3 * 10 <= found["last_steps"][column]
        assert set(rows["a"]["first_bad"]) == {None, samples // 2 * 10}
        assert set(rows["layer"]["first_bad"]) == {None, 35}
        # Only the step of the fault, which was not sampled, may be blank.
        assert rows["z"]["values"].count(None) == (samples == 9)


async def test_a_watched_loss_is_a_curve_too(tmp_path):
    values = [3.0, 2.0, np.nan, 1.0]
    events = [stats_only("loss", value, step=step) for step, value in enumerate(values)]
    async with viewing(tmp_path, events) as s:
        (loss,) = (await s.get("vitals"))["series"]
        assert (loss["steps"], loss["values"]) == ([0, 1, 2, 3], [3, 2, "NaN", 1])


@pytest.mark.parametrize(
    "steps",
    [
        ["c", "bc", "abc"],
        ["ac", "bc", "ab"],
        ["c", "a", "b"],
        ["Ab", "aB", "cC"],
        ["c", "b", "cba"],
    ],
)
async def test_rows_follow_execution_whichever_gate_opened_first(tmp_path, steps):
    """Capitals are gradients. The last case arrives in another order than it was made."""

    def full(letter):
        return letter if letter.islower() else f"{letter.lower()}/grad"

    graph = [Name(name, inputs=tuple(before), run="run") for name, *before in ("cb", "a", "ba")]
    steps = [sorted(step, key="abcCBA".index) if step != "cba" else step for step in steps]
    events = [
        stats_only(full(letter), [1.0], step=at, seq=10 * at + "abcCBA".index(letter))
        for at, step in enumerate(steps)
        for letter in step
    ]
    async with viewing(tmp_path, graph, events) as s:
        names = [row["name"] for row in (await s.get("map"))["rows"]]
    assert names == [full(each) for each in "abcCBA" if any(each in step for step in steps)]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({(1, 2): np.nan, (2, 1): np.nan, (0, 0): np.inf}, "t2"),
        ({(1, 2): np.inf, (2, 1): 1e30}, "t1"),
        ({(3, 0): 7.0}, "t3"),
    ],
)
async def test_a_folded_row_is_named_for_its_worst(tmp_path, values, expected):
    events = [
        stats_only(f"t{row}", [values.get((row, step), 1.0)], step=step)
        for step in range(3)
        for row in range(4)
    ]
    async with viewing(tmp_path, events) as s:
        assert [row["name"] for row in (await s.get("map", rows=1))["rows"]] == [expected]


BLOCKS = [f"net.h.{n}{part}" for n in range(6) for part in (".attn.q", ".attn", ".mlp", "")]


@pytest.mark.parametrize(
    ("most", "expected"),
    [
        (10, {"embed": 1, **{f"net.h.{n}": 4 for n in range(6)}, "head": 1}),
        (4, {"net.h.0": 5, "net.h.2": 8, "net.h.4": 8, "head": 5}),  # each named for its largest
    ],
)
async def test_layers_fold_between_blocks(tmp_path, most, expected):
    series = {f"{name}/absmax": [size] for size, name in enumerate(["embed", *BLOCKS, "head"])}
    # The largest is inside its block, which gives the row its name all the same.
    series["net.h.1.mlp/absmax"] = [7.5 if most == 4 else 100]
    async with viewing(tmp_path, [vitals(series)]) as s:
        rows = (await s.get("map", measure="absmax", rows=most))["rows"]
    assert {row["name"]: row["count"] for row in rows} == expected


async def test_a_folded_row_names_the_blamed_layer_and_not_those_that_it_spoiled(tmp_path):
    series = {f"{name}/gradient_norm": [1, np.nan] for name in ("first", "layer", "last")}
    fault = Note("trap", finding(1).to_json(), b"", "run", 0, "p0", 1)
    async with viewing(tmp_path, [vitals(series), fault]) as s:
        (row,) = (await s.get("map", measure="gradient_norm", rows=1))["rows"]
    assert (row["name"], row["count"]) == ("layer", 3)


def pixels_of(found):
    image = found["image"]
    flat = np.frombuffer(base64.b64decode(image["rgba"]), np.uint8)
    return flat.reshape(image["height"], image["width"], 4)[..., :3]


@pytest.mark.parametrize("dtype", ["uint8", "float16", ml_dtypes.bfloat16])
def test_a_sample_is_the_same_picture_in_any_layout(dtype):
    picture = np.random.default_rng(0).integers(0, 2, (16, 12, 3)) * 255
    batch = np.stack([0 * picture, picture]).astype(dtype)
    for layout, axis in [(batch, 0), (batch.transpose(0, 3, 1, 2), 0), (batch.swapaxes(0, 1), 1)]:
        np.testing.assert_array_equal(pixels_of(sample(layout, 1, axis)), picture)
    assert (pixels_of(sample(batch, 0, 0)) == 0).all()
    with pytest.raises(OutOfRange, match="no row 2"):
        sample(batch, 2, 0)


def test_a_large_or_long_sample_keeps_its_nan():
    batch = np.ones((1, 1, 1000, 700), "float32")
    batch[0, 0, 501, 303] = np.nan
    shown = pixels_of(sample(batch, 0, 0))
    assert shown.shape == (250, 175, 3)
    assert np.argwhere(shown[..., 1] < 100).tolist() == [[125, 75]]
    long = sample(batch.reshape(1, -1), 0, 0)
    assert long["start"] + long["values"].index("nan") == 501 * 700 + 303
    assert sample(np.array([[151643, 0]]), 0, 0)["values"] == ["151643", "0"]
    assert sample(np.array([0.5, np.inf]), 1, 1)["values"] == ["inf"]


def test_the_source_around_a_line(tmp_path):
    path = tmp_path / "train.py"
    path.write_text("".join(f"\tline{number}\n" for number in range(1, 13)))
    for line, first, last in [(1, 1, 5), (8, 2, 12), (12, 6, 12)]:
        found = with_source(Culprit("exp", str(path), line))
        assert (found.code, found.context_line) == (f"line{line}", first)
        assert found.context == tuple(f"line{number}" for number in range(first, last + 1))
    for unknown in (Culprit("exp"), Culprit("exp", str(path), 13), Culprit("exp", "<stdin>", 1)):
        assert with_source(unknown) == unknown
