"""`why` from ordinary events and from traps' reports, through a real recording."""

import json
import subprocess
import sys

import numpy as np
import pytest

import dbgstream
from dbgstream import Note
from dbgstream._core.finding import Exhibit
from dbgstream._core.stats import summarize
from dbgstream._diagnose.why import Finding, why
from dbgstream.graph import Executor, Graph, ops
from tests.diagnose.why_support import INF, NAN, blamed, event, node, report


@pytest.mark.parametrize("source", ["runs", None, dbgstream.Recording, dbgstream.Client()])
def test_anything_but_an_open_recording_is_refused(source):
    with pytest.raises(dbgstream.InvalidArgument, match="why takes a Recording"):
        why(source)


async def run_graph(tmp_path, build, *feeds, watched="*"):
    graph = Graph()
    x = graph.placeholder("x", "float32")
    result = build(x)
    rules = [dbgstream.Rule(watched)]
    async with dbgstream.Listener(0, record=tmp_path, rules=rules) as listener:
        async with dbgstream.Publisher([listener.url]) as publisher:
            for step, feed in enumerate(feeds):
                publisher.step(step)
                await Executor(graph, publisher).run([result], {x: np.float32(feed)})
        return why(listener.recording)


def log_of_shifted(x):
    return ops.tanh(ops.log(ops.sub(x, 1.0, name="shift"), name="log"), name="out")


async def test_the_executors_node_is_blamed_with_its_inputs_and_run_up(tmp_path):
    finding = await run_graph(tmp_path, log_of_shifted, [4, 3], [3, 2], [2, 0], [0, 0])
    assert blamed(finding) == (2, "log", "forward", "nan")
    assert [(item.name, item.stats.min) for item in finding.inputs] == [("shift", -1)]
    assert finding.run_up["largest |shift|"] == [(0, 3), (1, 2)]


async def test_a_healthy_run_has_no_finding(tmp_path):
    assert await run_graph(tmp_path, log_of_shifted, [4, 3]) is None


async def test_fed_data_is_blamed(tmp_path):
    finding = await run_graph(tmp_path, log_of_shifted, [4, NAN])
    assert blamed(finding) == (0, "x", "forward", "data")


async def test_unwatched_nodes_are_named_as_suspects(tmp_path):
    finding = await run_graph(tmp_path, log_of_shifted, [0, 0], watched="out")
    assert finding.module == "out"
    assert "Not watched, so perhaps to blame: log, shift" in str(finding)


async def test_an_overflow_is_the_origin_of_the_nan_it_leads_to(tmp_path):
    def naive_softmax(x):
        big = ops.exp(x, name="exp")
        return ops.div(big, ops.reduce_sum(big, name="sum"), name="div")

    finding = await run_graph(tmp_path, naive_softmax, [1, 200])
    assert blamed(finding) == (0, "exp", "forward", "overflow")
    assert "became NaN in div" in str(finding)


async def test_a_mask_is_quiet_until_it_covers_a_row(tmp_path):
    def masked(x):
        return ops.softmax(ops.where(ops.greater(x, 0.0), x, -INF, name="mask"), name="weights")

    finding = await run_graph(tmp_path, masked, [[1, -1]], [[-1, -1]])
    assert blamed(finding) == (1, "weights", "forward", "nan")


async def test_the_iteration_of_a_loop_is_named(tmp_path):
    def roots(x):
        def body(i, y):
            return [i + 1, ops.sqrt(ops.sub(y, 1.0, name="less"), name="root")]

        start = ops.cast(ops.sub(x, x), "int32")
        return ops.while_loop(lambda i, y: ops.less(i, 6), body, [start, x], name="loop")[1]

    finding = await run_graph(tmp_path, roots, 5)
    assert (finding.module, finding.iteration) == ("loop/body/root", 3)
    assert finding.inputs[0].stats.min == -1


TENSORFLOW = """
import sys
import tensorflow.compat.v1 as tf
from tensorflow.python.debug.lib import debug_utils

tf.disable_v2_behavior()
x = tf.placeholder(tf.float32, [2], name="x")
big = tf.exp(x, name="big")
out = tf.tanh(tf.divide(big, tf.reduce_sum(big, name="total"), name="share"), name="out")
for op in ("DebugIdentity", "DebugNumericSummary", "DebugNanCount"):
    with tf.Session() as session:
        for step, feed in enumerate([[1, 2], [1, 200]]):
            options = tf.RunOptions()
            debug_utils.watch_graph(options, session.graph, [op], [f"{sys.argv[1]}/{op}"],
                                    global_step=step)
            session.run(out, {x: feed}, options=options)
"""


@pytest.mark.peer("tensorflow")
async def test_tensorflows_tensors_and_summaries_are_traced(tmp_path):
    import asyncio

    async with dbgstream.Listener(0, record=tmp_path) as listener:
        command = [sys.executable, "-c", TENSORFLOW, listener.url]
        await asyncio.to_thread(subprocess.run, command, check=True)
    with dbgstream.Recording(tmp_path) as recording:
        found = {run.run.strip("/"): why(recording, run=run.run) for run in recording.runs()}
    assert {op: blamed(finding) for op, finding in found.items()} == {
        "DebugIdentity": (1, "big", "forward", "overflow"),
        "DebugNumericSummary": (1, "big", "forward", "overflow"),
        "DebugNanCount": (1, "share", "forward", "nan"),
    }


def test_the_graph_decides_when_events_arrive_out_of_order(recorded):
    names = [node("a", "Split"), node("b", "Log", "a:1", "^c"), node("c", "Neg", "b")]
    source = recorded(*names, event("c", NAN), event("b", NAN), event("a", -1, slot=1))
    finding = why(source)
    assert (finding.module, [(e.name, e.slot) for e in finding.inputs]) == ("b", [("a", 1)])


def test_without_a_graph_the_order_of_arrival_decides(recorded):
    finding = why(recorded(event("a", 1), event("b", INF), event("c", NAN), event("d", NAN)))
    assert blamed(finding) == (0, "b", "forward", "overflow")
    assert "first of the watched tensors" in str(finding)


def test_without_a_graph_an_infinity_counts_in_a_loss_but_not_on_the_way(recorded):
    assert why(recorded(event("gate", INF, 1), event("loss", 1))) is None
    source = recorded(event("gate", INF, 1, step=1), event("loss", INF, step=1))
    assert blamed(why(source)) == (1, "gate", "forward", "overflow")


def test_a_bad_gradient_is_blamed_on_the_module_that_computed_it(recorded):
    finding = why(recorded(event("c/grad", 1), event("b/grad", 1), event("a/grad", NAN)))
    assert (finding.module, finding.pass_, finding.name) == ("b", "backward", "a/grad")


def test_a_lone_bad_gradient_points_past_its_tensor(recorded):
    assert "the code after h made" in str(why(recorded(event("h", 0), event("h/grad", NAN))))


def test_an_infinity_counts_only_if_it_reaches_a_result(recorded):
    names = [node("big", "Exp"), node("loss", "Tanh", "big")]
    assert why(recorded(*names, event("big", INF), event("loss", 1))) is None
    source = recorded(event("big", INF, step=1), event("loss", INF, step=1))
    assert blamed(why(source)) == (1, "big", "forward", "overflow")


def test_a_step_that_a_scaler_skipped_is_no_fault(recorded):
    assert why(recorded(event("w/grad", NAN), Note("skipped", {}, run="r"))) is None


def test_ranks_are_ordered_by_the_jobs_progress_not_by_arrival(recorded):
    reports = [report(0, step=6), report(1, cause="received"), report(2, position=9)]
    finding = why(recorded(*reports, report(3, position=4, module="first")))
    assert (finding.rank, finding.module) == (3, "first")
    assert [other["rank"] for other in finding.other_ranks] == [0, 1, 2]


def test_an_older_runs_fault_is_pointed_to_and_not_given_as_the_newest(recorded):
    recorded(event("a", NAN, run="oldest"))
    recorded(event("a", 1, run="healthy"))
    recorded(report(0, run="broken"))
    source = recorded(event("a", 1, run="fixed"))
    assert (why(source), why(source, run="fixed")) == (None, None)
    assert why(source, run="broken").run == "broken"
    assert dbgstream.verdict(source).other_faults == ("broken", "oldest")
    assert "run 'fixed'. Other runs had a fault: 'broken'" in str(dbgstream.verdict(source))
    with pytest.raises(dbgstream.NotFound, match=r"no run 'brokn'.*'broken'"):
        why(source, run="brokn")


def test_a_finding_survives_strict_json():
    stats = summarize(np.array([INF, -INF]))
    exhibit = Exhibit("x", "float32", (2,), stats, saved=True)
    finding = Finding(
        "m", "update", "x", 1, "nan", "s", tensor=exhibit, run_up={"x": [(0, INF)]}, iteration=2
    )
    data = json.loads(json.dumps(finding.to_json(), allow_nan=False))
    again = Finding.from_json({**data, "from a later version": 1})
    assert (again.to_json(), str(again)) == (data, str(finding))


@pytest.mark.parametrize("damage", [{"step": "soon"}, {"pass": "side"}, {"inputs": [{}]}])
def test_a_damaged_report_is_an_error_that_says_so(recorded, damage):
    source = recorded(Note("trap", {**report(0).data, **damage}, run="r"))
    with pytest.raises(dbgstream.ProtocolError, match="report cannot be read"):
        why(source)


def test_an_infinite_gradient_is_the_origin_though_healthy_events_follow_it(recorded):
    events = [event("pre/grad", -INF, iteration=2), event("loss", 1), event("grads/w", NAN)]
    finding = why(recorded(*events))
    assert (finding.name, finding.pass_, finding.cause) == ("pre/grad", "backward", "overflow")
    assert str(finding).startswith("Step 0, iteration 2, in the backward pass")


def test_only_a_traps_word_makes_a_fault_harmless(recorded):
    assert "harmless" not in str(why(recorded(event("loss", NAN))))
    word = Note("contained", {"position": 0}, run="t", rank=1, step=2)
    assert "It looks harmless" in str(why(recorded(report(1, step=2, run="t"), word), run="t"))
    finding = why(recorded(report(0, step=2, run="t", module="real")), run="t")
    assert (finding.module, finding.other_ranks) == ("real", ())
    assert finding.details == ("NaN that looked harmless: m at step 2.",)


def spreading(steps, bad_from=3):
    """Two layers whose weights are NaN from the step `bad_from` on."""
    return [
        event(name, NAN if step >= bad_from else 1, step=step) for step in steps for name in "01"
    ]


@pytest.mark.parametrize(
    ("events", "step", "unseen"),
    [
        (spreading([45, 46]), 45, "in any step before 45"),
        (spreading([0, 10, 20]), 10, "in steps 1 to 9"),
        (spreading([0, 1, 2, 4]), 4, "in step 3"),
        ([event("rate", 0.1, step=44), *spreading([45])], 45, "in any step before 45"),
    ],
    ids=["late gate", "every", "dropped", "something else was watched"],
)
def test_a_late_look_says_that_the_nan_was_already_there(recorded, events, step, unseen):
    finding = why(recorded(node("0", "Linear"), *events))
    assert blamed(finding) == (step, "0", "forward", "unseen")
    assert finding.summary == "0 already held NaN when it was first seen."
    assert f"0 was not seen {unseen}" in str(finding)


def test_finite_inputs_do_not_convict_a_module_whose_weights_were_never_seen(recorded):
    names = [node("x", ""), node("0", "Linear", "x"), node("0.weight", "Parameter")]
    finding = why(recorded(*names, event("x", 1, step=45), event("0", NAN, step=45)))
    assert blamed(finding) == (45, "0", "forward", "unseen")


def test_a_node_seen_late_with_finite_inputs_made_this_nan_but_maybe_not_the_first(recorded):
    names = [node("x", "Sub"), node("log", "Log", "x")]
    finding = why(recorded(*names, event("x", -1, step=45), event("log", NAN, step=45)))
    assert blamed(finding) == (45, "log", "forward", "nan")
    assert "log was not seen in any step before 45" in str(finding)


def test_a_weight_seen_late_was_already_nan(recorded):
    finding = why(recorded(node("w", "Parameter"), event("w", NAN, step=45)))
    assert blamed(finding) == (45, "w", "forward", "parameter")
    assert finding.summary == "w already held NaN when it was first seen."


@pytest.mark.parametrize("start", [0, 2])
def test_a_nan_that_was_seen_to_begin_is_first_only_among_what_was_seen(recorded, start):
    finding = why(recorded(*spreading(range(start, 5))))
    assert blamed(finding) == (3, "0", "forward", "nan")
    assert finding.summary == "0 made the first NaN that was seen."
    assert ("an earlier fault would not show" in str(finding)) == (start > 0)


def test_an_infinity_that_healthy_steps_had_too_is_a_mask(recorded):
    names = [node("scores", "Add"), node("norm", "Sub", "scores")]
    healthy = [event("scores", -INF, 1), event("norm", -INF, 0)]
    source = recorded(*names, *healthy, event("scores", -INF, step=1), event("norm", NAN, step=1))
    assert blamed(why(source)) == (1, "norm", "forward", "nan")


def test_a_loop_in_a_recorded_graph_ends_the_walk(recorded):
    names = [node("a", "Add", "b"), node("b", "Add", "a")]
    assert why(recorded(*names, event("a", NAN), event("b", NAN))).module in ("a", "b")
