import json
import subprocess
import sys
from pathlib import Path

import pytest

from dbgstream._store import Recording
from dbgstream._store.imports import import_files

pytestmark = pytest.mark.peer("tensorflow")


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tensorflow")
    command = [sys.executable, "-m", "tests.store.tensorflow_suite", directory]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-8000:]
    return directory, done.stderr


def test_tensorflows_own_suite_passes_on_our_exports(outcome):
    directory, log = outcome
    report = json.loads((directory / "report.json").read_text())
    assert report["passed"], log[-8000:]
    # TensorFlow's `test_session` is a helper that unittest takes for a test.
    assert report["run"] == 34 and set(report["skipped"]) <= {"test_session"}
    # The other three tests name a file:// URL themselves, or expect the run to fail.
    assert len(report["left_out"]) == 30 and not any(report["left_out"].values())


def test_a_dump_that_tensorflow_wrote_is_imported(outcome, tmp_path):
    assert import_files([outcome[0] / "dump"], tmp_path).left_out == {}
    recording = Recording(tmp_path)
    got = [(event.run, event.step, event.stats.nan) for event in recording.events("scope/y")]
    assert got == [("dump", 10, 0), ("dump", 11, 1)]
    (name,) = recording.names("scope/y")
    assert (name.kind, name.shape, len(name.inputs)) == ("Log", (2,), 1)
    assert [note.kind for note in recording.notes()] == ["graph", "run", "run"]
