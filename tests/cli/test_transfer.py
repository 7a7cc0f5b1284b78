import csv

import numpy as np
import pytest
from pyarrow import parquet
from safetensors.numpy import load_file

from tests.cli.support import cli, cli_json, event

WEIGHTS = np.arange(6, dtype=np.float32).reshape(2, 3)

# Each reads a file with its own library, and gives the largest element of every tensor.
READERS = {
    "npz": lambda path: [array.max() for array in dict(np.load(path)).values()],
    "safetensors": lambda path: [array.max() for array in load_file(path).values()],
    "parquet": lambda path: parquet.read_table(path)["max"].to_pylist(),
    "csv": lambda path: [
        float(row["max"]) for row in csv.DictReader(path.read_text().splitlines())
    ],
}


@pytest.fixture
def training(record):
    return record(*(event("w", WEIGHTS * step, step) for step in range(4)), event("loss", 0.5))


@pytest.mark.parametrize("suffix", READERS)
def test_export(training, tmp_path, suffix):
    path = tmp_path / f"out.{suffix}"
    assert "Wrote 2 tensors" in cli("export", path, "w", "--step", "1:3", *training).stdout
    assert sorted(READERS[suffix](path)) == [5, 10]


def test_a_dump_comes_back_as_it_left(training, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cli("export", "~/dump", "w", "--step", 3, "--format", "TFDBG", *training)
    assert cli_json("import", "~/dump", "--record=~/copy")["events"] == 1
    assert (
        cli_json("show", "w", ":", "--record", tmp_path / "copy")["value"] == (WEIGHTS * 3).tolist()
    )


def test_import_arrays_and_read_two_recordings_as_one(training, tmp_path):
    np.save(tmp_path / "bias.npy", np.ones(3))
    np.savez(tmp_path / "model.npz", a=WEIGHTS, b=WEIGHTS.T)
    files, other = [tmp_path / "bias.npy", tmp_path / "model.npz"], ["--record", tmp_path / "other"]
    assert "3 tensors" in cli("import", *files, "--run", "reference", "--step", 7, *other).stdout
    runs = {run["run"]: run["last_step"] for run in cli_json("status", *training, *other)["runs"]}
    assert runs == {"train": 3, "reference": 7}


def test_export_from_a_live_listener(job, tmp_path):
    for step in range(700):
        job.publish("w", WEIGHTS * step)
        job.step()
    job.flush()
    for suffix in ("csv", "npz"):
        cli("export", tmp_path / f"out.{suffix}")
        assert READERS[suffix](tmp_path / f"out.{suffix}") == list(range(0, 3500, 5))


def test_progress_shows_on_a_terminal(training, tmp_path, spawn):
    child = spawn("export", tmp_path / "out.npz", *training, terminal=True)
    assert child.wait() == 0
    assert "/5 tensors" in child.text


def test_mistakes_lose_nothing(training, tmp_path):
    path = tmp_path / "out.npz"
    assert "Did you mean 'loss'" in cli("export", path, "los", *training, code=1).stderr
    assert "safetensors" in cli("export", tmp_path / "out.xlsx", *training, code=2).stderr
    assert "nowhere" in cli("export", path, "--record", tmp_path / "nowhere", code=5).stderr
    assert "before the pattern" in cli("export", "*", "--format", "npz", *training, code=2).stderr
    assert "standard output" in cli("export", "-", "--format", "csv", *training, code=2).stderr
    assert not path.exists()
    path.write_text("precious")
    assert "--overwrite" in cli("export", path, *training, code=2).stderr
    assert "out.npz" in cli("import", path, *training, code=2).stderr
    assert path.read_text() == "precious"
    assert cli_json("export", path, "--overwrite", *training)["written"] == 5
