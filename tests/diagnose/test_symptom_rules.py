"""The rules, on numbers alone."""

import math
import random

import pytest

import dbgstream
from dbgstream._core.symptom import Checksums, Symptom, check_kinds
from dbgstream._diagnose.symptoms.monitor import Batch, Monitor
from dbgstream._diagnose.symptoms.replicas import Report, compare
from dbgstream._diagnose.symptoms.samples import Activation, Layer, Sample, Weight
from dbgstream._diagnose.symptoms.schedule import Schedule

STEPS = (0, 1, 2, 4, 8, 16, 24, 32)


def of_losses(losses, norms=None):
    monitor = Monitor(lambda symptom: None)
    for step, loss in enumerate(losses):
        norm = norms[step] if norms else None
        monitor.see_pass(step, "task", loss, norm, lambda: Batch({2: "x"}, lambda: ["x"]))
        monitor.see_update()
    return [(each.kind, each.step) for each in monitor.told]


def of_samples(layers=lambda step: [], weights=lambda step: []):
    monitor = Monitor(lambda symptom: None)
    for step in STEPS:
        monitor.see_sample(Sample(step, step, layers(step), weights(step)))
    return [(each.kind, each.step, *each.names) for each in monitor.told]


def noise(count, sigma=0.1, seed=0):
    generator = random.Random(seed)
    return [generator.lognormvariate(0, sigma) for _ in range(count)]


@pytest.mark.parametrize("burst", [[20], [20, 22, 19], [1e6] * 30])
def test_a_leap_is_one_spike(burst):
    assert of_losses([*noise(50), *burst, *noise(50)]) == [("spike", 50)]


def test_a_gradient_can_leap_alone():
    assert of_losses(noise(60), [*noise(50), 100, *noise(9)]) == [("spike", 50)]


@pytest.mark.parametrize(
    "losses",
    [
        pytest.param(noise(20_000, sigma=0.5), id="noisy"),
        pytest.param([*noise(50), *(20 * each for each in noise(50))], id="a new stage"),
        pytest.param([*noise(50), *(1 + 20 * 0.8**n for n in range(50))], id="a new task, learned"),
        pytest.param([50 if n % 7 == 6 else 1 + n % 3 for n in range(300)], id="a regular task"),
        pytest.param([*(0.7**n for n in range(200)), 0.01, 0, 0], id="uneven near zero"),
        pytest.param([-300 * (1 - 0.99**n) for n in range(2000)], id="growing returns"),
        pytest.param([*noise(30), math.nan, math.inf, *noise(30)], id="the trap's business"),
    ],
)
def test_an_ordinary_loss_is_silent(losses):
    assert of_losses(losses) == []


@pytest.mark.parametrize("sign", [1, -1])
def test_divergence_is_told_long_before_the_overflow(sign):
    assert of_losses([sign * 2.3**n for n in range(20)]) == [("diverging", 0)]


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({"activation": Activation.RECTIFIER, "flat": 1, "dead": 1}, ["dead_units"]),
        ({"activation": Activation.RECTIFIER, "flat": 0.996, "dead": 0.6}, []),
        ({"activation": Activation.SATURATING, "flat": 0.95}, ["dead_units"]),
        ({"activation": Activation.SATURATING, "flat": 1, "is_last": True}, []),
        ({"limit": 65504, "high": 40_000}, ["near_overflow"]),
        ({"limit": 65504, "low": -40_000, "is_plain": True}, ["near_overflow"]),
        ({"limit": 65504, "low": -40_000}, []),
    ],
)
def test_a_layer(fields, kinds):
    layer = Layer(**{"name": "a", "rms": 1, "low": 0, "high": 1} | fields)
    assert of_samples(layers=lambda step: [layer]) == [(kind, 0, "a") for kind in kinds]


@pytest.mark.parametrize(("start", "found"), [(1, [("diverging", 0, "a")]), (1e-9, [])])
def test_growth_counts_unless_it_is_from_nothing(start, found):
    assert of_samples(layers=lambda step: [Layer("a", start * 2**step, 0, 1)]) == found


@pytest.mark.parametrize(
    ("fields", "found"),
    [
        ({"gradient": 0}, [("no_gradient", 0, "a")]),
        ({"gradient": None, "is_used": True}, [("no_gradient", 0, "a")]),
        ({"gradient": None, "is_used": False}, []),
        ({"gradient": None}, []),
        ({"gradient": None, "is_used": True, "has_moved": True}, []),
        ({"gradient": 0, "has_run": False}, []),
        ({"is_optimized": False}, [("not_optimized", 0, "a.w")]),
        ({"is_optimized": False, "has_moved": True}, []),
        ({"is_optimized": False, "is_set_aside": True}, []),
        ({"stuck": 1, "epsilon": 0.008}, [("updates_vanish", 0, "a.w")]),
        ({"stuck": 1, "epsilon": 0.008, "rate": 0}, []),
        ({"stuck": 1}, []),
    ],
)
def test_a_weight(fields, found):
    weight = Weight(**{"name": "a.w", "layer": "a", "gradient": 1, "rate": 0.1} | fields)
    assert of_samples(weights=lambda step: [weight]) == found


def test_updates_may_vanish_in_a_warm_up():
    def weights(step):
        return [Weight("a.w", "a", 1, epsilon=0.008, rate=1e-7 * (step + 1), stuck=1)]

    assert of_samples(weights=weights) == []


@pytest.mark.parametrize(
    ("norms", "count"), [([1] * 9, 1), ([1, 1, 0] * 3, 0), ([math.inf] * 9, 0)]
)
def test_leftover_gradients(norms, count):
    monitor = Monitor(lambda symptom: None)
    for step, norm in enumerate(norms):
        monitor.see_leftovers(step, {"a": norm})
    assert [each.kind for each in monitor.told] == ["gradients_not_cleared"] * count


@pytest.mark.parametrize(("modes", "steps"), [("tt" + "e" * 30, [2]), ("eeeet" * 9, [])])
def test_eval_mode(modes, steps):
    monitor = Monitor(lambda symptom: None)
    for step, mode in enumerate(modes):
        monitor.see_mode(step, "optimizer", ["dropout"] if mode == "e" else [])
    assert [each.step for each in monitor.told] == steps


def test_a_level_that_lasts_is_skipped_only_a_few_times():
    monitor, skips = Monitor(lambda symptom: None), []
    for step, loss in enumerate([*noise(50), *(20 * each for each in noise(50))]):
        monitor.see_pass(step, "task", loss, None, lambda: Batch({}, list))
        skips += [step] * monitor.wants_skip()
        monitor.see_update()
    assert skips == [50, 51, 52, 53, 54]


@pytest.mark.parametrize(
    ("others", "steps"),
    [([1, 1.1, 1.2], [1]), ([1, 1 + 1e-7, 1 + 1e-7], []), ([1.1, 1.2, 1], []), ([1, 1, 1.1], [])],
)
def test_replicas(others, steps):
    reports = [
        Report(step, rank, Checksums((0, 1), {"w": norm}))
        for step, other in enumerate(others)
        for rank, norm in enumerate([1, other])
    ]
    assert [each.step for each in compare(reports).symptoms] == steps


@pytest.mark.parametrize("is_wanted", [False, True])
def test_sampling_keeps_to_its_budget(is_wanted):
    schedule = Schedule()
    schedule.spent(1)  # a whole step
    assert 300 < sum(schedule.is_due(age, 1, is_wanted) for age in range(1, 100_000)) < 650


def test_kinds_are_read_as_people_type_them():
    assert check_kinds([" Eval-Mode, spike"]) == ("eval_mode", "spike")


async def test_silence_is_not_health(tmp_path):
    async with dbgstream.Listener(0, record=tmp_path) as listener:
        async with dbgstream.Publisher(listener.url, run="job") as dbg:
            dbg.note("symptom", {"kind": "spike"})
            dbg.note("symptom", Symptom("spike", (), 3, "It leapt.", "Look.").to_json())
    with dbgstream.Recording(tmp_path) as recording:
        examination = dbgstream.examine(recording)
        assert [(each.run, each.step) for each in examination.symptoms] == [("job", 3)]
        assert not examination.judged
        assert "A note of kind 'symptom' cannot be read." in examination.unseen
        assert (
            dbgstream.examine(recording, mute="spike").lines()[0] == "There is nothing to judge by."
        )
