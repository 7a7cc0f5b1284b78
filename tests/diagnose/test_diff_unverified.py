"""`diff` reports agreement only of what it has compared by value."""

import numpy as np
import pytest

from dbgstream._core.events import UNINITIALIZED, Name, Note, TensorEvent
from dbgstream._diagnose.diff import diff
from tests.cli.support import cli_json
from tests.diagnose.test_diff import X, job
from tests.store.builders import record, stats_only, tensor
from tests.web.site import site

WHOLE = np.rint(X * 9)


def on_both(make, *arguments, **fields):
    return [make(*arguments, run=run, **fields) for run in "ab"]


OMISSIONS = {
    "statistics": ("values", [stats_only("w", WHOLE, run="a"), stats_only("w", WHOLE.T, run="b")]),
    "one side's statistics": ("values", [tensor("w", X, run="a"), stats_only("w", X.T, run="b")]),
    "a huge integer": ("values", [stats_only("n", 2**60 + i, run=r) for i, r in enumerate("ab")]),
    "a complex magnitude": (
        "values",
        [stats_only("c", 1j, run="a"), stats_only("c", 1j**3, run="b")],
    ),
    "a debug op": ("values", on_both(tensor, "w", [0], op="DebugNanCount")),
    "a list of tensors": ("values", on_both(TensorEvent, "l", dtype="variant", missing="opaque")),
    "no tensor": ("values", on_both(TensorEvent, "d", missing="unsupported: a dict")),
    "set on one side": (
        "values",
        [TensorEvent("v", missing=UNINITIALIZED, run="a"), tensor("v", 1.0, run="b")],
    ),
    "a name of A": ("names", [tensor("w", X, run="a")]),
    "a name of B": ("names", [tensor("w", X, run="b")]),
    "a call of A": ("events", [tensor("x", X, run="a", step=1)]),
    "a call of B": ("events", [tensor("x", X, run="b", step=1)]),
    "a step of A": ("steps", job("a", [3])),
    "a step of B": ("steps", job("b", [3])),
    "a rank of A": ("ranks", job("a", rank=1)),
    "a rank of B": ("ranks", job("b", rank=1)),
    "a rank with other steps": ("ranks", [*job("a", rank=1), *job("b", [7], rank=1)]),
    "a drop": ("lost", on_both(Note, "gap", {"dropped": 1})),
    "a crash": ("lost", [Note("lost", run="b")]),
}


@pytest.mark.parametrize("case", OMISSIONS)
def test_what_was_not_compared_is_no_agreement_and_hides_no_difference(tmp_path, case):
    kind, extra = OMISSIONS[case]
    result = diff(record(tmp_path / "same", job("a"), job("b"), extra))
    assert (result.verdict, result.unverified) == ("unverified", (kind,))
    assert "not verified" in result.summary and "identical" not in result.summary
    result = diff(record(tmp_path / "other", job("a"), job("b", wrong=(2, "x")), extra))
    assert (result.verdict, result.unverified) == ("diverged", ())


async def test_evicted_values_are_unverified_everywhere(tmp_path):
    later = ([tensor("z", X, run="later", step=step)] * 20 for step in range(12))
    sides = [tensor("w", WHOLE, run="a"), tensor("w", WHOLE.T, run="b")]
    recording = record(tmp_path, sides, *later, max_bytes=1 << 20)
    assert [event.missing for event in recording.events("w")] == ["evicted"] * 2
    result = diff(recording, run_a="a", run_b="b")
    assert [result.verdict, result.layers[0].verdict] == ["unverified"] * 2
    assert cli_json("diff", "a", "b", "--record", tmp_path, code=2) == result.to_json()
    async with site(record=tmp_path) as s:
        assert await s.get("diff", run_a="a", run_b="b") == result.to_json()


def test_one_step_of_statistics_shows_in_the_layer(tmp_path):
    a = [tensor("x", X, run="a"), stats_only("x", X, run="a", step=1)]
    b = [tensor("x", X * np.float32(1 + 1e-7), run="b"), stats_only("x", X, run="b", step=1)]
    (layer,) = diff(record(tmp_path, a, b)).layers
    assert (layer.verdict, layer.step) == ("unverified", 1)


@pytest.mark.parametrize("value", [0.1, np.float16(3), np.nan, -np.inf, 7, True, np.zeros((0, 2))])
def test_the_statistics_of_one_number_are_enough(tmp_path, value):
    sides = [stats_only("loss", value, run="a"), tensor("loss", value, run="b")]
    assert diff(record(tmp_path, sides)).verdict == "identical"


def test_selecting_what_both_have_verifies_that(tmp_path):
    b = [*job("b", range(5)), tensor("w", X, run="b", step=9), *job("b", rank=1)]
    recording = record(tmp_path, job("a"), b)
    assert diff(recording).unverified == ("names", "steps", "ranks")
    assert diff(recording, step=range(3), rank_a=0, rank_b=0).verdict == "identical"
    assert diff(recording, pattern="x", rank_a=0, rank_b=0).unverified == ("steps",)


def test_steps_of_names_outside_the_pattern_are_not_missed(tmp_path):
    losses = [e for run in "ab" for e in job(run, range(4), ["loss"])]
    recording = record(tmp_path, job("a", [0, 2], "w"), job("b", [0, 2], "w"), losses)
    assert diff(recording, pattern="w").verdict == "identical"


def test_handles_hold_nothing_to_verify(tmp_path):
    handles = on_both(TensorEvent, "h", dtype="resource", missing="opaque")
    assert diff(record(tmp_path, job("a"), job("b"), handles)).verdict == "identical"


@pytest.mark.parametrize("runs", [("torch", "onnx"), ("onnx", "torch")])
@pytest.mark.parametrize(
    ("steps", "verdict"), [([0, 1], "identical"), ([0], "unverified"), ([], "unverified")]
)
def test_an_export_is_verified_by_its_outputs(tmp_path, runs, steps, verdict):
    items = [Name(name, run="onnx") for name in ("/act/Relu", "/fc/Add")]
    items += [Name("y", inputs=("/fc/Add",), run="onnx")]
    for step in (0, 1):
        items += [tensor(name, X, run="torch", step=step) for name in ("act", "fc", "dropout")]
        items += [tensor("output", X[0], run="torch", step=step)]
        items += [tensor(name, X, run="onnx", step=step) for name in ("/act/Relu", "/fc/Add")]
    items += [tensor("y", X[0], run="onnx", step=step) for step in steps]
    result = diff(record(tmp_path, items), run_a=runs[0], run_b=runs[1])
    assert result.verdict == verdict and "dropout" in (*result.only_a, *result.only_b)
