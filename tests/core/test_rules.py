import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbgstream import InvalidArgument
from dbgstream._core.conditions import Condition
from dbgstream._core.patterns import PatternIndex, close_names, matcher
from dbgstream._core.stats import summarize

texts = st.text("ab/.[]?*\n", max_size=6)


def by_regular_expression(pattern, name):
    return bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name, re.DOTALL))


@given(st.lists(texts, max_size=8), texts)
def test_patterns_agree_with_regular_expressions(patterns, name):
    expected = [pattern for pattern in patterns if by_regular_expression(pattern, name)]
    assert [pattern for pattern in patterns if matcher(pattern)(name)] == expected
    assert sorted(PatternIndex((p, p) for p in patterns).find(name)) == sorted(expected)


def test_a_pattern_of_many_stars_does_not_backtrack():
    assert not matcher("*a" * 500 + "*b*")("a" * 4000)


def test_close_names():
    names = ["dense/out", "dense/kernel", "loss"]
    assert close_names("dnese/out", names)[0] == "dense/out"
    assert close_names("Kernel", names) == ["dense/kernel"]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("NaN", "nan"),
        (" non-finite\n", "nonfinite"),
        ("absmax>1e4", "absmax > 10000"),
        ("MIN\N{NO-BREAK SPACE}< \N{MINUS SIGN}0.5", "min < -0.5"),
        ("max > 1_000", "max > 1000"),
    ],
)
def test_conditions_as_people_type_them(typed, clean):
    assert str(Condition.parse(typed)) == clean
    assert Condition.parse(clean) == Condition.parse(typed)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "cannot read"),
        ("max >= 1", "use > or <"),
        ("max > 1,5", "not a number"),
        ("max > nan", "not a number"),
        ("max > 1 and nan", "not a number"),
        ("median > 1", "unknown statistic"),
        ("zeros > 90", "share from 0 to 1"),
    ],
)
def test_a_bad_condition_names_its_fault(text, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Condition.parse(text)


@pytest.mark.parametrize(
    ("text", "values", "holds"),
    [
        ("absmax > 1e4", [1, -np.inf], True),
        ("max > 5", [1, -np.inf], False),
        ("max < 0", [-np.inf], True),
        ("min < 0", [1, -np.inf], True),
        ("mean > 5", [1, np.inf], True),
        ("std < 1", [1, np.inf], False),
        ("absmax > 0", [np.nan], False),
        ("nan", [np.inf], False),
        ("min < 1", [], False),
    ],
)
def test_infinities_count_in_conditions(text, values, holds):
    assert Condition.parse(text).holds(summarize(np.array(values, "f"))) == holds


@pytest.mark.parametrize(
    ("values", "holding", "failing"),
    [
        ([3, -4, 0, 0], ["norm > 4.999", "norm < 5.001"], ["norm > 5.001", "norm < 4.999"]),
        ([3, 0, 0, 0], ["zeros > 0.7", "zeros > 74 %", "zeros < 1"], ["zeros > 75%"]),
        ([3, 4, np.nan], ["norm > 4.999", "norm < 5.001", "zeros < 0.1"], []),
        ([1, -np.inf], ["norm > 1e300"], ["norm < 1e300"]),
        ([1e200, 1e200], ["norm > 1.41e200", "norm < 1.42e200"], []),
        ([np.nan], [], ["norm < 1", "norm > 1"]),
        ([], [], ["zeros < 0.5", "zeros > 0.5"]),
    ],
)
def test_norm_and_the_share_of_zeros(values, holding, failing):
    stats = summarize(np.float64(values))
    assert [text for text in holding + failing if Condition.parse(text).holds(stats)] == holding
