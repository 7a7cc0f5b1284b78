"""An all-clear is given only if everything was checked, and a finding says what became of it."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest

import dbgstream
from dbgstream import Note, verdict, why
from dbgstream._cli.why import conclude
from dbgstream._core.events import EVIDENCE
from dbgstream._core.finding import Exhibit, Repeats
from dbgstream._store import Recorder
from tests.cli.support import cli
from tests.diagnose.why_support import NAN, covered, event, lost, report


def test_an_all_clear_states_its_steps_and_ranks(recorded):
    ranks = [covered(rank=rank, publisher=str(rank), world_size=4) for rank in range(4)]
    result = verdict(recorded(covered(None, None, publisher="0", final=False), *ranks))
    assert (result.clear, result.finding, result.unseen) == (True, None, ())
    assert str(result) == (
        "All clear: the trap checked steps 0 to 99 on ranks 0 to 3, and found no fault."
    )


CLEAR = {
    "resumed": ([covered(1000, 1099, start_step=1000)], "steps 1000 to 1099 on rank 0"),
    "inference": ([covered(trained=False)], "outputs only"),
    "a parent whose worker trains": ([covered(None, None), covered(publisher="w")], "0 to 99"),
    "a sweep": ([covered(0, n, publisher=str(n)) for n in range(150)], "steps 0 to 149 on rank 0,"),
    "a scaler at work": ([covered(scaler_skipped=3)], "scaler skipped 3 updates"),
    "a tap after the loop": ([covered(), event("score", 1, step=100)], "0 to 99"),
}


@pytest.mark.parametrize("case", CLEAR)
def test_these_are_clear(recorded, case):
    items, words = CLEAR[case]
    result = verdict(recorded(*items))
    assert result.clear and words in str(result)


NOT_CLEAR = {
    "running": ([covered(final=False)], "so far, in steps 0 to 99", "still running"),
    "crashed": ([covered(final=False), lost(120)], "without a goodbye", "step 120"),
    "a crash after the last report": ([covered(), lost(99)], "without a goodbye"),
    "a worker crashed": ([covered(), lost(7, publisher="w")], "without a goodbye"),
    "a worker runs on": ([covered(publisher="w", final=False), covered()], "still running"),
    "late": ([covered(45, 99)], "set late, so steps 0 to 44 went unchecked"),
    "gaps": ([covered(gaps=("Step 7 ran in a CUDA graph.",))], "Step 7 ran in a CUDA graph."),
    "ranks elsewhere": ([covered(world_size=8)], "Ranks 1 to 7: not in this recording"),
    "a rank with no trap": ([covered(), event("a", 1, rank=1)], "Rank 1: no trap reported"),
    "an idle rank": ([covered(), covered(None, None, 1, "b")], "Rank 1: the trap was set, but"),
    "no step": ([covered(None, None)], "has checked no step"),
    "lifted": ([covered(), event("a", 1, step=500)], "steps 100 to 500 went unchecked"),
    "a report that is gone": ([covered(skipped=1)], "its report is not here"),
    "no trap": ([event("a", 1, step=4)], "No trap has reported", "1 tensor, from step 4"),
    "dropped": ([event("a", 1), Note("gap", {"dropped": 3}, run="r")], "3 were dropped"),
    "nothing": ([], "Nothing has been recorded"),
}


@pytest.mark.parametrize("case", NOT_CLEAR)
def test_these_are_not_clear_and_say_why(recorded, case):
    items, *phrases = NOT_CLEAR[case]
    result = verdict(recorded(*items))
    assert (result.clear, result.finding) == (False, None)
    assert "All clear" not in str(result)
    for phrase in phrases:
        assert phrase in str(result)


def test_a_crashed_job_is_not_said_to_be_running(recorded):
    assert "running" not in str(verdict(recorded(covered(final=False), lost(120))))


def launch(folder, launch_id, *items):
    recorder = Recorder(folder, durable=False)
    recorder.write(items, launch_id)
    recorder.close()


def test_a_damaged_folder_forbids_an_all_clear(tmp_path):
    launch(tmp_path / "a", "a", covered())
    launch(tmp_path / "b", "a", report(1))
    for path in (tmp_path / "b").glob("index*"):
        path.write_bytes(b"not a database" * 100)
    with dbgstream.Recording(tmp_path) as recording:
        assert not verdict(recording).clear
        assert "Part of the recording was not read" in str(verdict(recording))


def test_a_fixed_script_is_not_told_that_it_made_the_old_nan(tmp_path):
    launch(tmp_path / "a", "a", report(0), covered())
    launch(tmp_path / "b", "b", covered())
    with dbgstream.Recording(tmp_path) as recording:
        assert (why(recording), why(recording, run="r")) == (None, None)
        assert (verdict(recording).clear, verdict(recording).other_faults) == (True, ("r@a",))
        assert why(recording, run="r@a").step == 5
        assert verdict(recording, run="r@b").clear
    result = cli("why", "--record", tmp_path, code=1)
    assert result.stdout.startswith("All clear") and "--run r@a" in result.stderr


def test_a_fault_in_any_run_of_a_sweep_is_the_launchs_fault(recorded):
    for items in ([report(0, run="1")], [report(0, run="2")], [covered(run="3")]):
        source = recorded(*items, launch="sweep")
    assert why(source).run == "2"
    assert "about the run '2'. Other runs had a fault: '1'" in str(verdict(source))


def test_a_sweep_is_clear_only_if_each_of_its_runs_is(recorded):
    recorded(covered(run="1", publisher="1", final=False), launch="sweep")
    source = recorded(covered(run="2", publisher="2"), launch="sweep")
    assert (verdict(source).clear, verdict(source, run="2").clear) == (False, True)
    assert "not checked in full: '1'" in str(verdict(source))
    assert verdict(recorded(covered(run="1", publisher="1"), launch="sweep")).clear


def test_a_finding_mentions_a_lost_job_and_a_late_trap(recorded):
    finding = why(recorded(covered(3, 5, final=False), report(0), lost(2, rank=1, publisher="b")))
    assert "Rank 1: the job ended without a goodbye" in str(finding)
    assert "steps 0 to 2 went unchecked" in str(finding)


def test_a_finding_sent_again_replaces_that_of_the_same_publisher_only(recorded):
    finding = why(recorded(report(0), report(0, action="skipped")))
    assert (finding.action, finding.details) == ("skipped", ())
    finding = why(recorded(report(0, publisher="worker", module="other")))
    assert (finding.action, finding.details) == ("skipped", ("Later faults: other at step 5.",))


@pytest.mark.parametrize("cause", ["received", "unseen"])
def test_bad_values_of_unknown_origin_come_last_in_their_step(recorded, cause):
    assert why(recorded(report(0, cause=cause), report(1, position=9))).rank == 1
    assert why(recorded(report(2, step=4, cause=cause))).rank == 2


def test_repeats_and_skips_come_from_the_latest_count_of_the_same_trap(recorded):
    mine = (Repeats(5, 1, 1, (6,)), Repeats(5, 0, 2, (7, 9), fatal_step=9))
    source = recorded(
        report(0),
        covered(repeats=(Repeats(5, 0, 1, (7,)),), final=False),
        covered(repeats=mine, skipped=2),
        covered(repeats=(Repeats(5, 0, 1, (80,)),), publisher="other"),
    )
    assert why(source).repeats == (7, 9)
    assert why(source).details == (
        "The same fault came again in 2 later steps: 7, 9.",
        "At step 9 it was fatal: it spoiled the weights.",
        "The trap skipped 2 updates.",
    )
    source = recorded(covered(repeats=(Repeats(5, 0, 4000, (7, 9, 8000)),), final=False))
    assert "in 4,000 later steps so far, from 7 to 8000." in str(why(source))


def exhibit(name, saved=False):
    return Exhibit(name, "float32", (1,), None, saved)


def test_the_recording_and_not_the_trap_says_what_is_saved(recorded):
    source = recorded(
        event("here", 1, step=5, op=EVIDENCE),
        event("gone", 1, step=4, op=EVIDENCE),
        event("gone", 1, step=5, op=EVIDENCE, publisher="other"),
        report(0, inputs=(exhibit("here"), exhibit("gone", saved=True))),
    )
    assert [item.saved for item in why(source).inputs] == [True, False]
    assert why(source).details == (
        "Saved under the op DebugEvidence: here.",
        "Values not in the recording: gone.",
    )


def test_an_old_report_no_longer_says_saved_of_what_was_evicted(tmp_path):
    names = [f"x{number}" for number in range(40)]
    claim = f"Saved under the op DebugEvidence: {', '.join(names)}."
    recorder = Recorder(tmp_path, max_bytes=8 << 20, durable=False)
    recorder.write([report(0, inputs=tuple(exhibit(n, True) for n in names), details=(claim,))])
    for name in names:
        recorder.write([event(name, *np.ones(1 << 16), step=5, op=EVIDENCE)])
    recorder.close()
    with dbgstream.Recording(tmp_path) as recording:
        held = {each.name for each in recording.events() if each.value is not None}
        finding = why(recording)
    assert 0 < len(held) < len(names)
    assert {item.name for item in finding.inputs if item.saved} == held
    assert claim not in finding.details and "Values evicted: x" in str(finding)


@pytest.mark.parametrize(
    ("before", "edit", "after", "words"),
    [
        (NAN, 0, NAN, "The edit did not save the step."),
        (NAN, 0, 0, "Nothing that was watched after the edit was bad."),
        (1, NAN, NAN, "The edit put NaN or an infinity into h"),
        (1, -1, NAN, "may itself have led to the fault"),
    ],
)
async def test_what_an_edit_had_to_do_with_the_fault(tmp_path, before, edit, after, words):
    async def job(publisher):
        await publisher.tap("h", np.float32([before]))
        await publisher.tap("loss", np.float32([after]))

    rules = [dbgstream.Rule("*", "values")]
    async with asyncio.timeout(30), dbgstream.Listener(0, record=tmp_path, rules=rules) as listener:
        async with listener.breakpoints("h") as pauses:
            async with dbgstream.Publisher([listener.url]) as publisher:
                await publisher.ready()
                running = asyncio.create_task(job(publisher))
                pause = await anext(pauses)
                await pause.resume(np.float32([edit]))
                await running
        finding = why(listener.recording)
    assert "In this step a pause edited h." in finding.details
    assert words in str(finding)


def test_a_traps_finding_after_a_repair_says_that_the_edit_did_not_save_the_step(recorded):
    edit = Note("edit", {"name": "h"}, run="r", step=5, seq=2)
    source = recorded(event("h", NAN, step=5, seq=1), edit, replace(report(0), seq=3))
    assert why(source).details[-1] == "The edit did not save the step."


def test_a_watched_nan_that_the_trap_passed_is_said_to_be_so(recorded):
    assert "reported no harm" in str(why(recorded(event("scores", NAN), covered())))


def test_json_is_the_finding_without_its_recipe_or_null(recorded, tmp_path):
    recorded(covered())
    result = cli("why", "--json", "--record", tmp_path, code=1)
    assert json.loads(result.stdout) is None and "All clear" in result.stderr
    source = recorded(report(0, recipe={"seed": 1}))
    printed = json.loads(cli("why", "--json", "--record", tmp_path).stdout)
    assert "recipe" not in printed
    assert {**printed, "recipe": {"seed": 1}} == why(source).to_json()


def test_only_a_job_with_no_trap_is_told_of_the_trap(recorded, tmp_path):
    recorded(event("a", 1))
    assert "dbgstream run" in cli("why", "--record", tmp_path, code=1).output
    recorded(covered(final=False))
    assert "dbgstream run" not in cli("why", "--record", tmp_path, code=1).output


@pytest.mark.parametrize(
    ("items", "phrases"),
    [
        ([covered()], ["dbgstream: All clear: the trap checked steps 0 to 99 on rank 0"]),
        ([covered(final=False)], ["no all-clear", "last report did not arrive"]),
        ([covered(final=False), lost(99)], ["no all-clear", "without a goodbye"]),
        ([report(0), lost(5)], ["Step 5", "without a goodbye", "`HINT` has the rest"]),
        ([event("a", 1)], ["No trap has reported", "first runs a model"]),
        ([report(0, run="other")], ["nothing was checked"]),
    ],
)
def test_the_verdict_at_the_end_of_a_run(recorded, capsys, items, phrases):
    conclude(recorded(*items), "r", "HINT")
    printed = capsys.readouterr()
    assert printed.out == "" and "running" not in printed.err
    for phrase in phrases:
        assert phrase in printed.err
