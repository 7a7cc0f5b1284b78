"""A trap's states, and when it gives up skipping. No framework is needed."""

import pytest

from dbgstream._diagnose.policy import (
    SCALER_SKIPS_IN_A_ROW,
    SKIPS_IN_A_ROW,
    TRANSITIONS,
    Course,
    Event,
    Hopeless,
    State,
)

FATAL = [Event.BAD_PASS, Event.APPLIED, Event.BAD_WEIGHTS]


def after(events, policy="skip"):
    course = Course(policy)
    for event in events:
        course.see(event)
    return course


@pytest.mark.parametrize(
    ("events", "state"),
    [
        ([Event.APPLIED, Event.GOOD_WEIGHTS], State.HEALTHY),
        ([Event.BAD_PASS, Event.BAD_PASS], State.SUSPECT),
        ([Event.BAD_PASS, Event.REPAIRED, Event.APPLIED], State.HEALTHY),
        ([Event.BAD_PASS, Event.DROPPED], State.HEALTHY),
        ([Event.BAD_PASS, Event.APPLIED], State.HARMED),
        ([Event.BAD_PASS, Event.APPLIED, Event.GOOD_WEIGHTS], State.HEALTHY),
        ([Event.BAD_WEIGHTS], State.RUINED),
        (FATAL, State.RUINED),
        ([*FATAL, Event.BAD_PASS, Event.DROPPED, Event.REPAIRED], State.RUINED),
        ([*FATAL, Event.GOOD_WEIGHTS], State.HEALTHY),
    ],
)
def test_where_events_lead(events, state):
    assert after(events).state is state


def test_no_state_is_a_dead_end():
    assert all(State.HEALTHY in TRANSITIONS[s].values() for s in State if s is not State.HEALTHY)


@pytest.mark.parametrize(
    ("policy", "healthy", "ruined"),
    [
        ("continue", "continue", "continue"),
        ("skip", "skip", "stop"),
        ("stop", "stop", "stop"),
        ("pause", None, None),
    ],
)
def test_what_each_policy_decides(policy, healthy, ruined):
    assert (after([], policy).decide(0), after(FATAL, policy).decide(0)) == (healthy, ruined)


def test_a_pause_that_nobody_answers_skips_unless_the_weights_are_bad():
    assert after([], "pause").unattended(0) == "skip"
    assert after(FATAL, "pause").unattended(0) == "stop"
    assert after(FATAL).hopeless(0) is Hopeless.BAD_WEIGHTS


def train(is_bad, steps=2000):
    """The step at which skipping stops and why, or None."""
    course = Course("skip")
    for step in range(steps):
        if not is_bad(step):
            course.count_good_update()
        elif course.decide(step) == "stop":
            return step, course.hopeless(step)
        else:
            course.count_skip(step)
    return None


def test_a_job_never_spins_while_it_skips():
    assert train(lambda step: step >= 7) == (7 + SKIPS_IN_A_ROW, Hopeless.IN_A_ROW)
    step, reason = train(lambda step: step % 10)
    assert step < 200 and reason is Hopeless.TOO_OFTEN


def test_skips_now_and_then_go_on_for_ever():
    assert train(lambda step: step % 3 == 0) is None
    assert train(lambda step: step % 100 < SKIPS_IN_A_ROW) is None


def test_a_scaler_that_is_finding_its_scale_is_no_fault():
    course = Course("continue")
    for _ in range(3):
        assert not any(course.count_scaler_skip(2.0**power) for power in range(16, 0, -1))
        course.count_good_update()
    assert course.scaler_skipped == 48


def test_a_scaler_that_cannot_help_is_a_fault():
    course = Course("continue")
    answers = [course.count_scaler_skip(2.0**power) for power in range(16, -3, -1)]
    assert answers.index(True) == 17  # the first scale below 1
    course = Course("continue")  # one that starts there has some tries
    assert [course.count_scaler_skip(0.5**power) for power in range(1, 10)] == [False] * 8 + [True]
    course = Course("continue")
    answers = [course.count_scaler_skip(None) for _ in range(SCALER_SKIPS_IN_A_ROW)]
    assert answers.index(True) == SCALER_SKIPS_IN_A_ROW - 1
