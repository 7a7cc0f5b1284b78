import re

import ml_dtypes
import numpy as np
import pytest

from dbgstream._core.events import EVIDENCE, Name
from tests.cli.support import cli, cli_json, event
from tests.store.builders import stats_only

GRID = np.arange(40, dtype=np.float32).reshape(5, 8)


def spoiled():
    grid = GRID.copy()
    grid[3, 2], grid[3, 5] = np.nan, -np.inf
    return grid


@pytest.fixture
def training(record):
    return record(
        Name("never", dtype="int8", shape=(2,), run="train"),
        *(event("dense/out", spoiled() if s == 2 else GRID * s, s) for s in range(4)),
    )


def test_steps_then_the_last_value(training):
    text = cli("show", "dense/out", *training).stdout
    assert re.search(r"^1 +0 +39 +19\.5 +11\.54$", text, re.M)
    assert re.search(r"^2 .* 1 NaN, 1 -inf$", text, re.M)
    assert "First not finite at step 2" in text
    assert "Step 3: float32[5,8]" in text
    counts = re.findall(r"(\d+)  \N{FULL BLOCK}+$", text, re.M)
    assert list(map(int, counts)) == np.histogram(GRID * 3, 12)[0].tolist()


def test_where_the_bad_values_are(training):
    text = cli("show", "dense/out", "--step", 2, *training).stdout
    assert "1 NaN, 1 -inf, all within [3, 2:6]:\n  [3, 2] = nan\n  [3, 5] = -inf\n" in text


def test_only_ranks_and_runs_with_something_kept_are_offered(record):
    flags = record(
        *(Name("x", run=run) for run in ("unwatched", "earlier")),
        event("x", GRID, 0, run="earlier"),
        *(event("x", GRID, 0, rank=rank) for rank in (0, 2)),
        Name("x", run="train", rank=1),
    )
    assert "(also --rank 2 and 1 other with --run)" in cli("show", "x", *flags).stdout


def test_a_nan_among_the_taps_of_one_step_is_shown_and_the_others_can_be(record):
    values = [GRID, spoiled(), GRID * 3]
    flags = record(*(event("x", value, 0, seq=seq) for seq, value in enumerate(values)))
    assert "[3, 2] = nan" in cli("show", "x", *flags).stdout
    assert cli_json("show", "x", "[3, 2]", *flags)["value"] == "NaN"
    assert "nan" in cli("show", "x", "[3, 2]", *flags).stdout
    picked = [cli_json("show", "x", "[3, 2]", "--iteration", n, *flags)["value"] for n in range(3)]
    assert picked == [26, "NaN", 78]


def test_a_pattern_with_a_slot_gets_the_way_to_write_it(record):
    flags = record(event("parts", GRID, 0, slot=1))
    said = cli("ls", "parts:1", *flags, code=1).stderr
    assert "use 'parts'" in said and "--slot 1" in said


def test_json(training):
    data = cli_json("show", "dense/out", "[3, 1:3]", "--step", ":3", *training)
    assert data["value"] == [25, "NaN"]
    assert data["nonfinite"] == {"first": [[3, 2], [3, 5]], "within": [[3, 4], [2, 6]]}
    assert sum(data["histogram"]["counts"]) == 38
    assert [(row["step"], row["stats"]["nan"]) for row in data["history"]] == [
        (0, 0),
        (1, 0),
        (2, 1),
    ]


@pytest.mark.parametrize(
    "typed",
    [
        ("dense/out", "[1, :2]"),
        ("dense/out[1, :2]",),
        (" dense/out ", "1,:2"),
        ("dense/*", "1,0:2"),
        ("dense/out:0", "[-4, :2]"),
    ],
)
def test_slices_as_people_type_them(training, typed):
    assert cli("show", *typed, *training).stdout.endswith("[24. 27.]\n")


def test_folding_many_steps_is_exact_and_hides_no_nan(record):
    series = np.random.default_rng(0).normal(3, 2, (1000, 4))
    series[617, 1] = np.nan
    source = record(*(event("x", row, step) for step, row in enumerate(series)))
    text = cli("show", "x", "--rows", 9, *source).stdout
    rows = re.findall(r"^(\d+)-(\d+) +(\S+) +(\S+) +(\S+) +(\S+) *(.*)$", text, re.M)
    assert 5 <= len(rows) <= 9
    assert [s for row in rows for s in range(int(row[0]), int(row[1]) + 1)] == list(range(1000))
    for first, last, *numbers, bad in rows:
        part = series[int(first) : int(last) + 1]
        expected = [f(part) for f in (np.nanmin, np.nanmax, np.nanmean, np.nanstd)]
        assert list(map(float, numbers)) == pytest.approx(expected, rel=1e-3)
        assert bad == ("1 NaN" if np.isnan(part).any() else "")


def test_choosing_among_runs_ranks_slots_and_iterations(record):
    source = record(
        event("x", 1, run="old", wall_time=1),
        event("x", 3, rank=1, wall_time=2),
        event("x", 2, wall_time=2),
        event("x", 4, slot=1, wall_time=2),
        event("x[0]", 5, wall_time=2),
        *(event("inc", 10 + i, iteration=i, wall_time=2) for i in range(3)),
        event("saved", 6, op=EVIDENCE, wall_time=2),
    )
    for arguments, value in [
        (["x"], 2),
        (["x", "--run", "old"], 1),
        (["x", "--rank", 1], 3),
        (["x:1"], 4),
        (["x[0]"], 5),
        (["inc"], 12),
        (["inc", "--iteration", 1], 11),
        (["saved"], 6),
    ]:
        assert cli_json("show", *arguments, *source)["stats"]["max"] == value, arguments


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (np.array([1.5, np.nan], ml_dtypes.bfloat16), "[1.5 nan]"),
        (np.array([1.5, -2], ml_dtypes.float8_e4m3fn), "[ 1.5 -2. ]"),
        (np.array([-8, 7], ml_dtypes.int4), "[-8  7]"),
        (np.array([True, False] * 10), "10 zeros"),
        (np.array([1j, complex(np.inf, 0)]), "[1] = inf+0j"),
        (np.array([b"a\nb", b"\xff"], object), r'["a\nb" "\xff"]'),
        (np.zeros((0, 3)), "0 elements"),
        (np.float32("nan"), "STEP  VALUE  NOT FINITE\n0         -  1 NaN"),
        (np.array([-1.7e308, 1.7e308] * 10), "1.7e+308"),
        (np.array([1, 1 + 2**-52] * 10), "1.0000000000000002"),
        (np.zeros((2,) * 16), "Too many elements to print"),
    ],
)
def test_every_kind_of_tensor(record, value, shown):
    source = record(event("x", value), event("x", value, 1))
    assert shown in cli("show", "x", *source).stdout
    assert cli_json("show", "x", "...", *source)["shape"] == list(value.shape)


def test_statistics_alone_say_how_to_get_values(record):
    source = record(stats_only("a b", GRID))
    advice = "dbgstream watch 'a b' --mode values"
    assert advice in cli("show", "a b", *source).stdout
    assert advice in cli("show", "a b", "[0]", *source, code=1).stderr


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["dense/otu"], 1, "Did you mean 'dense/out'?"),
        (["never"], 1, "offered, but nothing of it is kept"),
        (["dense/out", "--step", "9"], 1, "its steps are 0-3"),
        (["dense/out", "--run", "trian"], 1, "there is no run 'trian'; there is 'train'"),
        (["dense/out", "--rank", "2"], 1, "there is no rank 2; there is 0"),
        (["dense/out", "--iteration", "2"], 1, "no iteration 2"),
        (["*"], 2, "matches 2 names"),
        (["dense/out", "[9]"], 2, "shape [5, 8]"),
        (["dense/out", "[a]"], 2, "cannot read the slice"),
        (["dense/out", "--step", "1-3"], 2, "like 40, or 10:20"),
        (["dense/out", "--step", "-1"], 2, "count from 0"),
        (["dense/out", "--rank", "1.0"], 2, "not a whole number"),
        (["dense/out", "--url", "localhost:1"], 2, "either --record or --url"),
        ([""], 1, "no tensor matches ''"),
        (["\udcff"], 2, "not valid Unicode"),
    ],
)
def test_mistakes(training, arguments, code, message):
    assert message in cli("show", *arguments, *training, code=code).stderr
