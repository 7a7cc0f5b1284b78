"""Which sides are compared, what is read, and what is reported."""

import json
import tracemalloc

import numpy as np
import pytest

from dbgstream._core.errors import InvalidArgument, NotFound
from dbgstream._core.events import EVIDENCE, Note, TensorEvent
from dbgstream._diagnose.diff import diff, reading
from dbgstream._store import Recording
from tests.store.builders import record, stats_only, tensor

X = np.random.default_rng(0).normal(size=(40, 40)).astype(np.float32)


def job(run, steps=range(3), names="zyx", wrong=None, **fields):
    """From `wrong`, a step and a name, every tensor is doubled."""
    events, factor = [], 1
    for step in steps:
        for number, name in enumerate(names):
            factor = 2 if (step, name) == wrong else factor
            events.append(tensor(name, (X + number) * factor, run=run, step=step, **fields))
    return events


def test_the_first_tensor_in_order_of_execution_is_blamed(tmp_path):
    result = diff(record(tmp_path, job("good"), job("bad", wrong=(1, "y"))))
    assert (result.a.run, result.b.run, result.verdict) == ("good", "bad", "diverged")
    assert (result.first.name, result.first.step) == ("y", 1)
    assert [(layer.name, layer.step, layer.error) for layer in result.layers] == [
        ("z", 1, 0),
        ("y", 1, 0.5),
        ("x", 1, 0.5),
    ]
    assert (result.steps, result.compared) == (2, 6)
    assert "They part in 'y' at step 1" in str(result)
    assert "B is about A times 2;" in str(result)


def test_equal_runs_are_identical(tmp_path):
    result = diff(record(tmp_path, job("a"), job("b")))
    assert (result.verdict, result.first, result.first_difference) == ("identical", None, None)
    assert result.summary == "They are identical: 9 tensors in 3 steps."
    assert result.caveats == ()


def test_two_directories_may_use_one_run_name(tmp_path):
    a = record(tmp_path / "a", job("old", wrong=(0, "z")), job("run"))
    b = record(tmp_path / "b", job("run", wrong=(2, "x")))
    first = diff(a, b).first
    assert (first.name, first.step) == ("x", 2)
    assert diff(a, b, run_a="old").first.step == 0


def test_one_run_compares_its_ranks(tmp_path):
    ranks = [job("r", rank=0), job("r", rank=1), job("r", rank=2, wrong=(1, "x"))]
    recording = record(tmp_path, *ranks)
    result = diff(recording)
    assert (result.a.rank, result.b.rank, result.first.name) == (0, 2, "x")
    assert diff(recording, rank_a=0, rank_b=1).verdict == "identical"
    assert diff(recording, rank_b=2).verdict == "diverged"


def test_the_rank_that_parts_first_is_named_across_directories(tmp_path):
    record(tmp_path / "0", job("a", rank=0), job("b", rank=0, wrong=(1, "x")))
    record(tmp_path / "1", job("a", rank=1), job("b", rank=1, wrong=(1, "y")))
    result = diff(Recording(tmp_path / "0", tmp_path / "1"), run_a="a", run_b="b")
    assert (result.a.rank, result.b.rank, result.first.name) == (1, 1, "y")
    assert "worst of 2 pairs of ranks" in str(result)


def test_a_pattern_and_steps_narrow_the_comparison(tmp_path):
    recording = record(tmp_path, job("a"), job("b", wrong=(1, "y")))
    assert diff(recording, pattern="z").first.step == 2
    assert diff(recording, step=0).verdict == "identical"
    assert diff(recording, step=range(2, 9)).first.name == "z"
    assert diff(recording, pattern="z").only_b == ()


def test_a_resumed_run_is_lined_up_by_an_offset(tmp_path):
    recording = record(tmp_path, job("a", range(10, 13)), job("b", wrong=(1, "x")))
    apart = diff(recording)
    assert apart.verdict == "incomparable"
    assert "A has steps 10 to 12, and B has steps 0 to 2" in str(apart)
    assert diff(recording, step_offset=-10).first.step == 11
    assert diff(recording, step_offset=-10, step=range(11)).verdict == "identical"


def test_whatever_is_left_out_is_reported(tmp_path):
    opaque = [TensorEvent("h", dtype="resource", missing="opaque", run=run) for run in "ab"]
    a = [*job("a", names="zyxp"), tensor("z", X, run="a"), Note("gap", {"dropped": 7}, run="a")]
    result = diff(record(tmp_path, a, job("b", range(4), names="zyxq"), opaque))
    assert (result.verdict, result.only_a, result.only_b) == ("unverified", ("p",), ("q",))
    for text in (
        "No partner for 1 name of A: 'p'",
        "A lost 7 tensors",
        "Left out 1 step on one side only",
        "Left out 1 tensor that one side sent more often",
        "Left out 1 tensor with neither values nor statistics",
    ):
        assert text in str(result)


def test_statistics_stand_in_for_values(tmp_path):
    a = [tensor(name, X, run="a") for name in "xy"]
    b = [stats_only("x", X, run="b"), stats_only("y", X * 1.01, run="b")]
    recording = record(tmp_path, a, b)
    result = diff(recording)
    assert (result.first.name, result.first.basis) == ("y", "stats")
    assert result.first.error == pytest.approx(1 - 1 / 1.01, rel=1e-3)
    assert "Compared 2 tensors by statistics alone" in str(result)


def test_equal_statistics_are_not_called_equal_values(tmp_path):
    ids = np.arange(9).reshape(3, 3)
    recording = record(tmp_path, [stats_only("x", ids, run="a"), stats_only("x", ids.T, run="b")])
    assert "not verified: some values are missing" in diff(recording).summary


def test_loops_pair_by_iteration_despite_gaps(tmp_path):
    a = [tensor("x", X + i, run="a", iteration=i) for i in (0, 1, 2, 4, 5, 6)]
    b = [tensor("x", X + i + (i == 6), run="b", iteration=i) for i in (0, 3, 4, 6)]
    result = diff(record(tmp_path, a, b))
    assert (result.first.iteration, result.compared) == (6, 3)


def test_slots_are_apart_and_evidence_is_skipped(tmp_path):
    a = [tensor("x", X, run="a", op=EVIDENCE), *(tensor("x", X, run="a", slot=s) for s in (0, 1))]
    b = [tensor("x", -X, run="b", op=EVIDENCE), tensor("x", X, run="b")]
    result = diff(record(tmp_path, a, b, [tensor("x", -X, run="b", slot=1)]))
    assert [(layer.name, layer.verdict) for layer in result.layers] == [
        ("x", "identical"),
        ("x:1", "diverged"),
    ]


@pytest.mark.parametrize("budget", [0, 20_000, 1 << 30])
def test_the_order_of_b_does_not_matter(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(reading, "LOOKAHEAD_BYTES", budget)
    places = [(name, call) for call in range(4) for name in range(5)]
    a = [tensor(str(name), X + 10 * name + call, run="a") for name, call in places]
    places.sort(key=lambda place: -place[0])
    b = [tensor(str(name), X + 10 * name + call, run="b") for name, call in places]
    result = diff(record(tmp_path, a, b))
    assert (result.verdict, result.compared, result.caveats) == ("identical", 20, ())


@pytest.mark.parametrize("order", [1, -1])
def test_memory_does_not_grow_with_the_step(tmp_path, monkeypatch, order):
    monkeypatch.setattr(reading, "LOOKAHEAD_BYTES", 2 << 20)
    value = np.resize(X, 1 << 18)
    a = [tensor(str(name), value, run="a") for name in range(48)]
    b = [tensor(str(name), value * np.float32(1 + 1e-7), run="b") for name in range(48)[::order]]
    recording = record(tmp_path, a, b)
    tracemalloc.start()
    try:
        result = diff(recording)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result.verdict, result.compared) == ("rounding", 48)
    assert peak < 16 * value.nbytes


def test_json_is_strict_and_text_is_inert(tmp_path):
    name = "\x1b[2Jx\n"
    a = [tensor(name, [1.7e308, 1.0], run="a"), tensor("n", [1.0], run="a")]
    b = [tensor(name, [-1.5e308, 1.0], run="b"), tensor("n", [np.nan], run="b")]
    result = diff(record(tmp_path, a, b))
    data = json.loads(json.dumps(result.to_json(), allow_nan=False))
    assert data == result.to_json()
    assert (data["first"]["name"], data["first"]["shape_a"]) == (name, [2])
    assert data["layers"][1]["detail"] == "A has 0 NaN and B has 1"
    assert all(line.isprintable() for line in str(result).split("\n"))
    assert len(str(result).split("\n")) == 7


def test_a_long_report_shows_the_layers_around_the_parting(tmp_path):
    names = [f"layer{number}" for number in range(40)]
    result = diff(record(tmp_path, job("a", [0], names), job("b", [0], names, (0, "layer20"))))
    assert [name for name in names if f" {name}\n" in str(result)] == names[14:26]
    assert all(name in result.report(full=True) for name in names)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"run_a": "baselin"}, NotFound, "no run 'baselin'; try 'baseline'"),
        ({"rank_a": 3}, NotFound, r"has no rank 3; it has \[0\]"),
        ({"pattern": "Z"}, NotFound, "no name of A matches 'Z'; try 'z'"),
        ({"run_a": "new", "run_b": "new"}, InvalidArgument, "both sides are run 'new', rank 0"),
        ({"tolerance": -1}, InvalidArgument, "tolerance must be 0 or more"),
        ({"tolerance": float("nan")}, InvalidArgument, "tolerance must be 0 or more"),
        ({"step": -1}, InvalidArgument, "step must be a whole number"),
        ({"pairs": {"a*": "b"}}, InvalidArgument, r"one \* in each"),
        ({"b": "runs/"}, InvalidArgument, "compares Recordings, not a str"),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        diff(record(tmp_path, job("baseline"), job("new")), **arguments)


def test_an_empty_recording_says_so(tmp_path):
    with pytest.raises(NotFound, match="no tensors are recorded"):
        diff(record(tmp_path))


@pytest.mark.parametrize(("step", "offset"), [(0, -5), (range(1, 2**63 - 1), 5), (None, 2**70)])
def test_an_offset_may_lead_outside_all_steps(tmp_path, step, offset):
    result = diff(record(tmp_path, job("a"), job("b")), step=step, step_offset=offset)
    assert result.verdict == "incomparable"
