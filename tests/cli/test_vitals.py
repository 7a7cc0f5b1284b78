"""Vitals and names that cannot fire, in `show`, `ls`, `watch` and `export`."""

import csv
import math
import re
import sys

import numpy as np
import pytest

import dbgstream
from dbgstream import Name
from dbgstream._cli.sources import open_source
from tests.cli.support import cli, cli_json, event
from tests.store import builders
from tests.store.builders import vitals

FROZEN = Name("w/grad", unavailable="the parameter is frozen")


def rows(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


def test_show_with_no_gate_ever_open(job):
    job.declare([Name("layer")])
    for step in range(100):
        job.adapter.send_vitals(step, {"loss": math.nan if step == 60 else 100.0 - step})
        if step % 40 == 0:
            job.adapter.send_vitals(step, {"layer/dead": 0.5, "layer/rms": step, "layer2/rms": 1})
    job.flush()
    shown = cli("show", "loss", "--rows", 2).stdout
    assert rows(shown)[2:5] == [
        ["STEP", "MIN", "MAX", "MEAN", "NOT FINITE"],
        ["0-49", "51", "100", "75.5"],
        ["50-99", "1", "50", "25.2", "1 NaN"],
    ]
    assert "First not finite at step 60" in shown
    assert rows(cli("show", "layer").stdout)[2:6] == [
        ["STEP", "RMS", "DEAD"],
        *([str(step), str(step), "0.5"] for step in (0, 40, 80)),
    ]
    (series,) = cli_json("show", "loss", "--step", 60)["vitals"]
    assert (series["steps"], series["values"]) == ([60], ["NaN"])
    assert "no such step" in cli("show", "loss", "--step", 500, code=1).stderr
    assert "Did you mean 'loss'" in cli("show", "los", code=1).stderr
    assert "Vitals: loss\nVitals of 2 layers: dead, rms" in cli("ls").stdout
    assert [each["name"] for each in cli_json("ls", "--vitals", "*rms")] == [
        "layer/rms",
        "layer2/rms",
    ]


def test_show_gaps_and_the_tensor_of_the_same_launch(record):
    notes = vitals({"loss": [5, 4]}, run="train"), vitals({"loss": [1]}, 9, run="train")
    flags = record(*notes, event("loss", np.float32(1), step=9))
    shown = cli("show", "loss", *flags).stdout
    assert "Gaps: 7 values of steps 2-8" in shown
    assert "Step 9: float32[]" in shown
    record(vitals({"loss": [8]}, run="newer"))
    assert "train" not in cli("show", "loss", *flags).stdout
    record(event("loss", np.float32(1), run="newest"))
    assert "vitals" not in cli_json("show", "loss", *flags)


def test_names_that_cannot_fire(job):
    job.declare([Name("w"), FROZEN])
    job.flush()
    assert [name["name"] for name in cli_json("ls")] == ["w"]
    assert "1 name that cannot fire" in cli("ls").stderr
    for arguments in (["--all"], ["w/grad"]):
        assert "frozen" in cli("ls", *arguments).stdout
    assert "frozen" in cli("show", "w/grad", code=1).stderr
    assert "'w/grad' cannot fire: the parameter is frozen" in cli("watch", "*/grad").stderr
    assert not cli("watch", "w*").stderr
    job.declare([Name("w/grad")])
    job.flush()
    assert [name["name"] for name in cli_json("ls")] == ["w", "w/grad"]


def test_ls_folds_a_large_model(record):
    blocks = [f"blocks.{n}.{part}" for n in range(150) for part in ("attn", "fc1")]
    flags = record(*(Name(name, dtype="float32", run="r") for name in ["embed", *blocks]))
    assert rows(cli("ls", *flags).stdout)[1:] == [
        ["embed", "float32"],
        ["blocks.*.attn", "150", "float32"],
        ["blocks.*.fc1", "150", "float32"],
    ]
    assert len(rows(cli("ls", "blocks.*.attn", *flags).stdout)) == 151
    assert len(rows(cli("ls", "--all", *flags).stdout)) == 302
    record(*(Name(f"heads.task{n}x.out", run="r") for n in range(200)))
    assert ["heads.*", "200", "?"] in rows(cli("ls", *flags).stdout)


SERIES = {"loss": [0.1, math.nan, -math.inf], "=a/rms": [1e300], "b/rms": [2.0]}


@pytest.fixture
def flags(record):
    return record(
        vitals(SERIES, every=10, run="../x"), vitals({"loss": [7]}, 2, run="../x", rank=1)
    )


def test_export_tables(flags, tmp_path):
    from pyarrow import parquet

    assert "pass --vitals" in cli("export", tmp_path / "v.csv", *flags, code=1).stderr
    assert "Wrote 6 values" in cli("export", tmp_path / "v.csv", "--vitals", *flags).stdout
    with open(tmp_path / "v.csv", encoding="utf-8-sig", newline="") as file:
        table = [list(row.values())[2:] for row in csv.DictReader(file)]
    assert table == [
        ["0", "0", "loss", "0.1", "0"],
        ["0", "10", "loss", "nan", "0"],
        ["0", "20", "loss", "-inf", "0"],
        ["0", "0", "'=a/rms", "1e+300", "0"],
        ["0", "0", "b/rms", "2.0", "0"],
        ["1", "2", "loss", "7.0", "2"],
    ]
    cli("export", tmp_path / "v.parquet", "*s", "--vitals", "--rank", 0, *flags)
    table = parquet.read_table(tmp_path / "v.parquet").to_pydict()
    assert table["name"] == ["loss"] * 3 + ["=a/rms", "b/rms"]
    np.testing.assert_array_equal(table["value"], np.concatenate(list(SERIES.values())))
    cli("export", tmp_path / "none.csv", "zzz", "--vitals", *flags, code=1)
    assert not (tmp_path / "none.csv").exists()


@pytest.mark.peer("tensorboard")
def test_tensorboard_reads_the_export(flags, tmp_path, spawn):
    board = tmp_path / "board"
    cli("export", board, "--format", "tensorboard", *flags)
    cli("export", board, "--format", "tensorboard", "--overwrite", *flags)
    reader = """
import sys
sys.modules["tensorflow"] = None  # its own reader checks the sums too, and loads faster
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
runs = EventMultiplexer().AddRunsFromDirectory(sys.argv[1]).Reload()
for run, tags in sorted(runs.Runs().items()):
    for tag in tags["scalars"]:
        events = runs.Scalars(run, tag)
        print(run, tag, *(f"{e.step}@{e.wall_time:g}={e.value:.3g}" for e in events))
"""
    child = spawn("-c", reader, board, program=[sys.executable])
    assert child.wait() == 0
    assert child.text.splitlines()[-4:] == [
        "..%2Fx-rank0 loss 0@0=0.1 10@10=nan 20@20=-inf",
        "..%2Fx-rank0 =a/rms 0@0=inf",
        "..%2Fx-rank0 b/rms 0@0=2",
        "..%2Fx-rank1 loss 2@2=7",
    ]
    (board / "events.out.tfevents.123.host").touch()
    refusal = cli("export", board, "--format", "tensorboard", "--overwrite", *flags, code=2)
    assert "is not replaced" in refusal.stderr


def test_live_listeners_tell_of_unreadable_folders(live, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_source(None, None, None) as source:
        assert source.problems() == []
    for broken in (tmp_path / "dbgstream-runs/a", live.recording._trees[0].root / "b"):
        broken.mkdir(parents=True)
        (broken / "index.sqlite").write_text("no database" * 100)
    for healthy in (None, "c"):
        if healthy:
            builders.record(tmp_path / "dbgstream-runs" / healthy, [event("x", 1.0)])
        with open_source(None, None, None) as source:
            assert sorted(re.search(r"/(\w):", p)[1] for p in source.problems()) == ["a", "b"]
            assert "runs/a: file is not" in str(dbgstream.verdict(source).unseen)
