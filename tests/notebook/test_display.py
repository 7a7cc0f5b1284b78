import pickle
import re

import numpy as np
import pytest

import dbgstream
from dbgstream._core.finding import Culprit, Exhibit, Finding
from tests.notebook.support import parse, plots, text_of
from tests.store import builders

ODD = "<img src=x onerror=\"alert('$a$')\">&amp;"
OURS = {"body", "div", "pre", "table", "tr", "td", "th", "details", "summary"}
OURS |= {"svg", "title", "path", "text"}


def vitals(values, name="loss", steps=None):
    values = np.asarray(values, float)
    steps = np.arange(len(values)) if steps is None else np.asarray(steps)
    return dbgstream.Vitals(name, name, 0, steps, values, steps * 0.0, steps * 0)


def path_of(html, kind):
    found = parse(html).find(f".//path[@class='{kind}']")
    return "" if found is None else found.get("d")


def heights(html):
    return [float(y) for y in re.findall(r"[ V]([-\d.]+)", path_of(html, "curve"))]


def diff_of(tmp_path, name, factor):
    x = np.arange(1, 9, dtype=np.float32)
    items = [
        builders.tensor(each, x * scale if each == name else x, run, step=0)
        for run, scale in [(name, 1), ("b", factor)]
        for each in ("input", name, "after")
    ]
    with builders.record(tmp_path / "runs", items) as recording:
        return dbgstream.diff(recording, run_a=name, run_b="b")


def finding_of(text):
    culprit = Culprit(text, text, 2, text, context=("a", text, "b"), context_line=1)
    return Finding(
        *(text, "forward", text, 3, "nan", text),
        run=text,
        details=(text,),
        inputs=(Exhibit(text + "/0", text, (1,), None),),
        culprit=culprit,
        sample_text=text,
        run_up={text: [(1, 0.5), (2, np.inf)]},
    )


DISPLAYS = {
    "finding": lambda text, _: finding_of(text),
    "verdict": lambda text, _: dbgstream.Verdict(text, finding_of("x"), other_faults=("y",)),
    "no fault": lambda text, _: dbgstream.Verdict(text, unseen=(text,)),
    "symptom": lambda text, _: dbgstream.Symptom("spike", (text,), 1, text, text),
    "examination": lambda text, _: dbgstream.Examination((), text, (text,)),
    "vitals": lambda text, _: vitals([1, 2], text),
    "diff": lambda text, tmp_path: diff_of(tmp_path, text, 3),
}


@pytest.mark.parametrize("kind", DISPLAYS)
def test_text_stays_text(kind, tmp_path):
    html = DISPLAYS[kind](ODD + "\x1b\u202e", tmp_path)._repr_html_()
    assert {element.tag for element in parse(html).iter()} <= OURS
    assert '<img src=x onerror="alert(' in text_of(html)
    assert html.isprintable()
    for outermost in parse(html):
        assert "mathjax_ignore" in outermost.get("class")


def test_a_finding_marks_its_line_among_the_others():
    rows = list(parse(finding_of("x.log()")._repr_html_()).find(".//pre"))
    assert [row.text for row in rows] == ["1  a", "2  x.log()", "3  b"]
    assert ["background" in row.get("style") for row in rows] == [False, True, False]


def test_a_long_series_stays_small_and_hides_no_spike_and_no_nan():
    values = np.ones(1_000_000)
    values[[123_457, 700_001]] = 9, np.nan
    html = vitals(values)._repr_html_()
    assert len(html) < 15_000
    assert heights(html).count(min(heights(html))) == 1
    assert len(set(heights(html))) == 2
    assert "first at step 700001" in text_of(html)
    assert path_of(html, "nonfinite").count("M") == 1
    assert path_of(html, "curve").count("M") == 2


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0.5], ["0.5"]),
        ([0, 0], ["0"]),
        ([-1.7e308, 1.7e308], ["1.7e+308", "-1.7e+308"]),
        ([5e-324, 1e308], ["1e+308", "4.94e-324", "log scale"]),
        ([1000.01, 1000.02], ["1000.02", "1000.01"]),
        ([1, 1 + 1e-12], ["+1e-12", "1"]),
    ],
)
def test_any_numbers_fit_the_plot_and_its_axis_tells_them_apart(values, labels):
    html = vitals(values)._repr_html_()
    assert all(24 <= y <= 94 for y in heights(html))
    assert len(set(heights(html))) == len(set(values))
    assert set(labels) <= {text.text for text in parse(html).iter("text")}


def test_series_with_nothing_to_draw():
    assert "0 values" in text_of(vitals([])._repr_html_())
    html = vitals([np.nan, np.inf], steps=[2**62 - 2, 2**62 - 1])._repr_html_()
    assert (path_of(html, "curve"), path_of(html, "nonfinite").count("M")) == ("", 2)


def test_a_diff_marks_where_the_sides_part(tmp_path):
    html = diff_of(tmp_path, "norm", 3)._repr_html_()
    (marked,) = [row for row in parse(html).iter("tr") if row.get("style")]
    assert [cell.text for cell in marked][3:] == ["diverged", "norm"]
    first, second, third = heights(html)
    assert first == third > second
    assert path_of(html, "marks").startswith("M234 ")  # the middle of three layers


def test_equal_sides_need_no_plot(tmp_path):
    html = diff_of(tmp_path, "norm", 1)._repr_html_()
    assert ("They are identical" in text_of(html), plots(html)) == (True, {})


def test_no_symptoms_is_a_plain_list_that_shows_no_all_clear(tmp_path):
    with builders.record(tmp_path / "runs", [builders.tensor("x", np.ones(1))]) as recording:
        found = dbgstream.check(recording)
    assert found == pickle.loads(pickle.dumps(found)) == []
    assert "There is nothing to judge by" in text_of(found._repr_html_())
    found.append("mine")
    assert found._repr_html_() is None
