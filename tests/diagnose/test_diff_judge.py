"""The size of an error, and whether rounding explains it."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dbgstream._core.events import Name
from dbgstream._diagnose.diff import diff
from dbgstream._diagnose.diff.distance import distance
from tests.store.builders import record, stats_only, tensor
from tests.support import PLAIN_DTYPES

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, 64, 64)).astype(np.float32)
BF16 = ml_dtypes.bfloat16


def apart(a, b):
    return distance(tensor("x", a), tensor("x", b))


def noisy(error, value=X):
    return value + np.float32(error) * NOISE


@pytest.fixture
def compare(tmp_path_factory):
    def compare(*steps, names=(), make=tensor, **arguments):
        """Each step maps a name to its value in A and in B."""
        events = [
            make(name, values[side], run=run, step=number)
            for side, run in enumerate("ab")
            for number, step in enumerate(steps)
            for name, values in step.items()
        ]
        return diff(record(tmp_path_factory.mktemp("diff"), [*names, *events]), **arguments)

    return compare


@given(arrays(np.float32, (2, 30), elements=st.floats(-1e6, 1e6, width=32)))
def test_the_error_is_numpys_and_statistics_bound_it_from_below(both):
    a, b = both.astype(np.float64)
    expected = np.linalg.norm(a - b) / (max(np.linalg.norm(a), np.linalg.norm(b)) or 1)
    found = apart(*both)
    assert found.error == pytest.approx(expected, rel=1e-12)
    assert found.max_abs == np.abs(a - b).max()
    assert distance(stats_only("x", both[0]), stats_only("x", both[1])).error <= expected + 1e-12


@pytest.mark.parametrize("scale", [1e-300, 1.0, 1e300])
def test_large_tensors_of_any_magnitude(scale):
    a = RNG.normal(size=200_000) * np.linspace(1e-3, 1e3, 200_000)
    b = a + RNG.normal(size=a.size)
    b[150_000] += 100
    expected = np.linalg.norm(a - b) / max(np.linalg.norm(a), np.linalg.norm(b))
    found = apart(a * scale, b * scale)
    assert found.error == pytest.approx(expected, rel=1e-9)
    assert "at [150000]" in found.detail


@pytest.mark.parametrize("dtype", PLAIN_DTYPES, ids=str)
def test_every_dtype(compare, dtype):
    a = np.ones(8).astype(dtype)
    b = np.full(8, 4 if "float" in dtype.name else 0).astype(dtype)
    result = compare({"same": (a, a), "empty": (a[:0], a[:0]), "other": (a, b)})
    assert [layer.verdict for layer in result.layers] == ["identical", "identical", "diverged"]


@pytest.mark.parametrize(
    ("a", "b", "detail"),
    [
        (X, X.T, "B is A transposed"),
        (X, X[::-1], "as if the elements were in another order"),
        (X, X / 8, "B is about A times 0.125;"),
        (X, X + 1, "B is about A plus 1;"),
        (X, 2 * NOISE, "the values are unrelated"),
        (X, 0 * X, "B is all zeros"),
        (X, np.where(X[3, 5] == X, 9, X), "1 of 4,096 elements differ; at [3, 5]"),
        (X, X[:3], "the shape is [64, 64] in A and [3, 64] in B"),
        ([1, 2**62], [1, 2**62 + 1], "1 of 2 elements differ; at [1]"),
        (["a", "b"], ["a", "c"], "at [1] A has b'b' and B has b'c'"),
        (["a"], [1.0], "the dtype is string in A and float64 in B"),
        ([1j, 1], [-1j, 1], "at [0] A has 0+1j and B has -0-1j"),
        ([np.nan, 1], [1, np.nan], "non-finite values differ; at [0]"),
        ([-np.inf, 1], [-5.0, 1], "non-finite values differ; at [0]"),
        ([1.0, 1], [np.inf, 1], "A has 0 +inf and B has 1"),
        (1.5, 2.5, "; A has 1.5 and B has 2.5"),
    ],
)
def test_the_kind_of_difference_is_named(compare, a, b, detail):
    assert detail in compare({"x": (a, b)}).first.detail


def test_matching_nans_are_equal_and_hide_nothing():
    a = np.array([np.nan, np.inf, 3.0, 0.0])
    assert apart(a, a.astype(np.float32)).error == 0
    assert apart(a, np.array([np.nan, np.inf, 4.0, -0.0])).error == 0.25


@pytest.mark.parametrize("make", [tensor, stats_only])
def test_masks_agree_however_they_are_written(compare, make):
    def masked(value, dtype, fill):
        return np.where(np.tri(64, dtype=bool), value.astype(dtype), dtype(fill))

    lowest = masked(X, np.float32, np.finfo(np.float32).min)
    result = compare(
        {
            "half": (lowest, masked(X, np.float16, -65504)),
            "infinite": (lowest, masked(X, np.float32, -np.inf)),
            "wrong": (lowest, masked(2 * X, np.float32, np.finfo(np.float32).min)),
        },
        make=make,
    )
    assert result.first.name == "wrong"


def test_the_limit_follows_the_precision(compare):
    assert compare({"x": (X, noisy(1e-6))}).verdict == "rounding"
    assert compare({"x": (X, noisy(1e-3))}).verdict == "diverged"
    assert compare({"x": (X, noisy(1e-2).astype(BF16))}).verdict == "rounding"
    assert compare({"x": (X, noisy(1e-2).astype(np.float16))}).verdict == "diverged"
    assert compare({"x": (X, noisy(1e-1).astype(BF16))}).verdict == "diverged"


def test_float32_after_a_narrow_layer_inherits_its_rounding(compare):
    narrow = X.astype(BF16)
    assert compare({"x": (X, narrow), "norm": (X, noisy(1e-2))}).verdict == "rounding"
    assert compare({"x": (narrow, narrow), "norm": (X, noisy(1e-2))}).first.name == "norm"


def test_a_change_of_scale_is_blamed_sooner_than_scatter(compare):
    assert compare({"x": (X, noisy(0.015).astype(BF16))}).verdict == "rounding"
    assert compare({"x": (X, (X * 0.985).astype(BF16))}).verdict == "diverged"


def test_gradual_growth_is_drift_and_a_jump_is_a_fault(compare):
    steps = [{"x": (X, noisy(1e-6 * 3**step))} for step in range(14)]
    assert compare(*steps[:10]).verdict == "rounding"
    drift = compare(*steps)
    assert (drift.verdict, drift.first.step, drift.first_difference.step) == ("drift", 12, 0)
    jump = compare(*steps[:4], steps[8])
    assert (jump.verdict, jump.first.step) == ("diverged", 4)


def test_a_few_flips_are_rounding_only_after_some_rounding(compare):
    choices = np.arange(1000)
    flipped = np.where(choices == 7, 8, choices)
    rounded = {"x": (X, noisy(1e-6))}
    assert compare(rounded | {"argmax": (choices, flipped)}).verdict == "rounding"
    assert compare(rounded | {"ids": (choices, choices[::-1])}).first.name == "ids"
    assert compare({"argmax": (choices, flipped)}).verdict == "diverged"
    gradient = {"x/grad": (X, np.where(X[0, 1] == X, 0, X))}
    assert compare(rounded | gradient).verdict == "rounding"
    assert compare(gradient).verdict == "diverged"
    assert compare(rounded | {"x/grad": (X, X * 1.001)}).verdict == "diverged"


def test_what_is_left_of_a_cancellation_is_noise(compare):
    residue = (1e-8 * X, 1e-8 * NOISE)
    weight = {"key.weight/grad": (X, X)}
    result = compare({"key.bias/grad": residue} | weight)
    assert (result.verdict, result.layers[0].verdict) == ("rounding", "noise")
    assert compare({"key.bias/grad": (X / 100, NOISE / 100)} | weight).verdict == "diverged"
    step = {"p": (X, X), "q": (X, X), "r": residue}
    for kind, verdict in (("Sub", "rounding"), ("Mul", "diverged")):
        names = [Name("r", kind=kind, inputs=("p", "q:0"), run="a")]
        assert compare(step, names=names).verdict == verdict


def test_a_tolerance_replaces_the_judgement(compare):
    step = {"x": (X, noisy(1e-6)), "y": (X, noisy(0.5))}
    assert compare(step, tolerance=0).first.name == "x"
    assert "the tolerance is 0.1" in compare(step, tolerance=0.1).first.detail
    assert compare(step, tolerance=0.6).verdict == "rounding"
    assert compare({"x": (X, X[:2])}, tolerance=5).verdict == "diverged"


def test_a_small_loss_carries_the_error_of_its_logits(compare):
    logits = {"logits": (30 * X, 30 * noisy(1e-6))}
    assert compare(logits | {"loss": (0.01, 0.01002)}).layers[1].verdict == "noise"
    assert compare(logits | {"loss": (0.01, 0.011)}).first.name == "loss"


def test_a_fault_after_much_rounding_is_still_no_drift(compare):
    step = {f"{n}/grad": (X, noisy(0.01 * 4**n).astype(BF16)) for n in range(3)}
    assert compare(step).verdict == "rounding"
    assert compare(step | {"wrong/grad": (X, NOISE)}).verdict == "diverged"


def test_rounding_outside_the_selection_excuses_what_is_selected(compare):
    early = {"half": (X, X.astype(BF16)), "deep": (X, noisy(0.01))}
    for arguments, step in [({"pattern": "deep"}, 0), ({"step": 1}, 1)]:
        result = compare(early, {"deep": early["deep"]}, **arguments)
        assert (result.verdict, result.first_difference.step) == ("rounding", step)
        assert [layer.name for layer in result.layers] == ["deep"]
    assert compare(early | {"deep": (X, X.T)}, pattern="deep").first.name == "deep"


def test_parting_outside_the_selection_excuses_nothing(compare):
    """As with data-parallel ranks under autocast, whose activations have nothing in common."""
    batches = {"hidden": (X.astype(BF16), NOISE.astype(BF16))}
    for steps in [[], [batches | {"weight": (X, X)}]]:
        result = compare(*steps, batches | {"weight": (X, noisy(1e-3))}, pattern="weight")
        assert (result.first.name, result.first.step) == ("weight", len(steps))
        assert result.caveats == (
            "Outside the selection they part earlier, in 'hidden' at step 0.",
        )
