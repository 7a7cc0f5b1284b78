import csv
import json
import os
import stat
import sys
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pyarrow.parquet
import pytest
import safetensors
import safetensors.numpy

from dbgstream._core.errors import InvalidArgument, NotFound, RecordingError, Unsupported
from dbgstream._core.events import Note, TensorEvent
from dbgstream._core.selection import Selection
from dbgstream._store.export import FORMATS, export
from dbgstream._wire.tfdbg.dump import read_dump
from tests.store.builders import record, stats_only, tensor

HOSTILE = ["../../up", "/abs", "a//b", "a/../../..", "..", ".", "", "C:/x", "a\\..\\b", "nul\0x"]
HOSTILE += ["%2E%2E", "__metadata__", "x", "x", "x~2", "x.npy", "x/y", "é" * 1000]


def load(path):
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def simple(tmp_path):
    return record(tmp_path / "r", [tensor(n, [float(s)], step=s) for s in (0, 1) for n in "ab"])


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_keys_hold_only_what_tells_tensors_apart(tmp_path, suffix):
    sent = [
        tensor("dense/out", 0),
        tensor("dense/out", 1, slot=1),
        tensor("dense/out", 2, op="DebugNanCount"),
        tensor("cell", 3, iteration=0),
        tensor("cell", 4, iteration=1),
        tensor("cell", 5, iteration=1),
        tensor("loss", 6, step=1),
        tensor("loss", 7, step=1, rank=1, run="other"),
    ]
    recording, path = record(tmp_path / "r", sent), tmp_path / f"out.{suffix}"

    def exported(**filters):
        export(recording, path, None, Selection(**filters), overwrite=True)
        return {key: int(value) for key, value in load(path).items()}

    dense = {"dense/out": 0, "dense/out:1": 1, "dense/out:0:DebugNanCount": 2}
    assert exported(steps=range(1)) == dense | {"cell": 3, "cell#1": 4, "cell#1~2": 5}
    assert exported(run="run")["step1/loss"] == 6
    assert exported(pattern="lo*") == {"run/rank0/loss": 6, "other/rank1/loss": 7}


def test_npz_needs_no_pickle_and_says_what_it_left_out(tmp_path):
    sent = [
        tensor("bf16", np.array([1.5, np.nan, -np.inf], ml_dtypes.bfloat16)),
        tensor("int4", np.array([-8, 7], ml_dtypes.int4)),
        tensor("text", [b"a", b"\0b"]),
        tensor("empty", np.zeros((0, 2), np.complex64)),
        tensor("padded", np.array([b"a\0"], object)),
        stats_only("summary", [1.0]),
    ]
    done = export(record(tmp_path / "r", sent), tmp_path / "out.NPZ")
    assert (done.format, done.written) == ("npz", 4)
    assert done.left_out == {
        "NumPy's files cannot hold strings that end in a zero byte": 1,
        "no value (stats only)": 1,
    }
    got = load(done.path)
    np.testing.assert_array_equal(got["bf16"], np.float32([1.5, np.nan, -np.inf]), strict=True)
    assert (got["int4"].tolist(), got["text"].tolist()) == ([-8, 7], [b"a", b"\0b"])
    assert (got["empty"].shape, got["empty"].dtype) == ((0, 2), np.complex64)


def test_safetensors_keeps_true_dtypes_aligned(tmp_path):
    codes = {"uint8": "U8", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float64": "F64"}
    codes |= {"bool": "BOOL", "float8_e5m2": "F8_E5M2", "int32": "I32", "complex64": "C64"}
    sent = [tensor(name, np.arange(3).astype(name)) for name in codes]
    others = [tensor("fp4", np.ones(1, ml_dtypes.float4_e2m1fn)), tensor("text", "a")]
    done = export(record(tmp_path / "r", sent, others), tmp_path / "out.safetensors")
    assert (done.written, done.left_out) == (9, {"safetensors has no dtype string": 1})
    data = done.path.read_bytes()
    got = dict(safetensors.deserialize(data))
    assert bytes(got["fp4"]["data"]) == np.float32(1).tobytes()
    size = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + size])
    for event in sent:
        assert got[event.name]["dtype"] == codes[event.name]
        assert bytes(got[event.name]["data"]) == event.value.tobytes()
        assert (size + header[event.name]["data_offsets"][0]) % event.value.itemsize == 0
    assert json.loads(header["__metadata__"]["fp4"])["dtype"] == "float4_e2m1fn"


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_hostile_names_stay_apart_and_inside_the_archive(tmp_path, suffix):
    recording = record(tmp_path / "r", [tensor(name, n) for n, name in enumerate(HOSTILE)])
    path = export(recording, tmp_path / f"out.{suffix}").path
    assert sorted(map(int, load(path).values())) == list(range(len(HOSTILE)))
    if suffix == "npz":
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                assert not {"", ".", "..", "C:"} & set(member.split("/")) and "\\" not in member


def test_hostile_names_stay_inside_a_dump(tmp_path):
    labels = [("name", "run"), ("device", "op")]
    sent = [
        tensor(**{"name": "x", "value": 1, **dict.fromkeys(pair, text)})
        for text in HOSTILE
        for pair in labels
    ]
    parent = tmp_path / "a/b/c/d"
    done = export(record(tmp_path / "r", sent), parent / "dump", "tfdbg")
    files = [path for path in (tmp_path / "a").rglob("*") if path.is_file()]
    unreadable = sum(":" in event.op for event in sent)
    assert done.left_out == {"tfdbg cannot hold its op or slot": unreadable}
    assert len(files) == done.written == len(sent) - unreadable
    assert all(path.is_relative_to(parent / "dump") for path in files)
    assert sorted(os.listdir(tmp_path)) == ["a", "r"] and os.listdir(parent) == ["dump"]


def test_a_dump_has_the_graph_and_metadata_of_the_chosen_steps(tmp_path):
    job = {"run": "run"}
    sent = [Note("graph", {"device": "/cpu:0"}, b"\x0a\x03\x0a\x01a", **job, wall_time=1.0)]
    for step in (0, 1):
        sent += [Note("run", {"global_step": step}, **job, step=step, wall_time=2.0 + step)]
        sent += [tensor("a", [step], step=step, wall_time=2.5 + step)]
    unset = {"dtype": "float32", "shape": (2,), "missing": "uninitialized"}
    sent += [TensorEvent("v", **unset, **job, step=1), stats_only("s", [1], step=1)]
    sent += [tensor("fp8", np.ones(1, ml_dtypes.float8_e3m4), step=1)]
    done = export(record(tmp_path / "r", sent), tmp_path / "dump", "tfdbg", Selection().at(1))
    assert done.left_out == {"no value (stats only)": 1, "tfdbg has no dtype float8_e3m4": 1}
    graph, run, value, variable = read_dump(done.path)
    assert (graph.blob, run.data["global_step"]) == (sent[0].blob, 1)
    assert (value.value.tolist(), variable.missing) == ([1], "uninitialized")


@pytest.mark.parametrize(
    ("step", "expected"), [(0, "a"), (1, "b"), (2, "a"), (3, "b"), (4, "b"), (None, "ab")]
)
def test_a_dump_has_only_the_graphs_that_its_steps_ran(tmp_path, step, expected):
    sent = []
    for number, fetch in enumerate("ababc"):
        when = {"run": "run", "step": number, "wall_time": float(number)}
        if number < 2:
            sent.append(Note("graph", {}, b"\x0a\x03\x0a\x01" + fetch.encode(), **when))
        sent += [Note("run", {"output_names": [fetch]}, **when), tensor(fetch, 1, **when)]
    dump = export(
        record(tmp_path / "r", sent), tmp_path / "dump", "tfdbg", Selection().at(step)
    ).path
    graphs = [item.blob for item in read_dump(dump) if getattr(item, "kind", "") == "graph"]
    assert "".join(chr(graph[-1]) for graph in graphs) == expected


def test_tables_hold_every_event(tmp_path):
    sent = [
        tensor("a", [[-1.0, np.nan, 3.0]], step=2, iteration=0, wall_time=0.1, device="/cpu:0"),
        stats_only("b", [np.inf]),
        TensorEvent("c", dtype="resource", missing="opaque", run="run"),
    ]
    recording = record(tmp_path / "r", sent)
    rows = pyarrow.parquet.read_table(export(recording, tmp_path / "t.parquet").path).to_pylist()
    labels = {"wall_time": 0.1, "run": "run", "rank": 0, "step": 2, "iteration": 0, "name": "a"}
    labels |= {"slot": 0, "op": "DebugIdentity", "device": "/cpu:0", "dtype": "float64"}
    counts = {"shape": [1, 3], "count": 3, "nan": 1, "neg_inf": 0, "pos_inf": 0, "zeros": 0}
    moments = {"min": -1, "max": 3, "mean": 1, "std": 2, "absmax": 3, "missing": None}
    assert rows[0] == labels | counts | moments | {"request": None}
    others = [(row["missing"], row["iteration"], row["pos_inf"]) for row in rows[1:]]
    assert others == [("stats only", None, 1), ("opaque", None, None)]
    lines = read_csv(export(recording, tmp_path / "t.csv").path)
    assert lines[0] == {key: "" if x is None else str(x) for key, x in rows[0].items()}
    assert [(line["pos_inf"], line["max"]) for line in lines[1:]] == [("1", ""), ("", "")]


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    misread = ["=1+1", "+a", "-a", "@a", "\t=a", " =a", "\r=a", "'a", "0.10", "1e5", "3/4"]
    misread += ["TRUE", "dec1", "Mar-3", "#N/A", "\N{FULLWIDTH EQUALS SIGN}a"]
    plain = ["dense/out", 'a,"b"\n=c', "_x", "/encoder/Add", "décodeur", "decoder.1.norm"]
    plain += ["decoder.1", "margin1"]
    sent = [tensor(name, 1, run=name, device=name) for name in misread + plain]
    lines = read_csv(export(record(tmp_path / "r", sent), tmp_path / "t.csv").path)
    for column in ("name", "run", "device"):
        assert [line[column] for line in lines] == [f"'{name}" for name in misread] + plain


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_is_private_and_reports_progress(simple, tmp_path, format):
    counts = []
    previous = os.umask(0)
    try:
        export(simple, tmp_path / "new/out", format, progress=counts.append)
    finally:
        os.umask(previous)
    assert counts == [1, 2, 3, 4] and os.listdir(tmp_path / "new") == ["out"]
    for path in (tmp_path / "new").rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_an_interrupted_export_leaves_the_earlier_one(simple, tmp_path, format, failure):
    def contents():
        return {p: p.is_file() and p.read_bytes() for p in (tmp_path / "new").rglob("*")}

    def interrupt(done):
        if done == 3:
            raise failure

    path = export(simple, tmp_path / "new/out", format, Selection().at(0)).path
    before = contents()
    with pytest.raises(InvalidArgument, match="exists"):
        export(simple, path, format)
    with pytest.raises(RecordingError if failure is OSError else failure):
        export(simple, path, format, overwrite=True, progress=interrupt)
    assert contents() == before
    assert export(simple, path, format, overwrite=True).written == 4 and contents() != before


def test_overwriting_never_takes_other_files(simple, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, format in [("r", "tfdbg"), ("r", "csv"), ("pipe", "csv"), ("pipe", "tfdbg")]:
        with pytest.raises(InvalidArgument, match="is not"):
            export(simple, tmp_path / path, format, overwrite=True)
    assert len(list(simple.events())) == 4


@pytest.mark.parametrize("format", ["npz", "safetensors", "tfdbg"])
def test_values_are_streamed(tmp_path, format):
    recording = record(tmp_path / "r", [tensor("x", np.zeros(1 << 20, np.uint8))] * 32)
    tracemalloc.start()
    assert export(recording, tmp_path / "out", format).written == 32
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def test_mistakes_are_named_and_write_nothing(tmp_path, monkeypatch):
    recording = record(tmp_path / "r", [stats_only("x", [1.0])])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for path, filters, error, message in [
        ("out.xlsx", {}, InvalidArgument, "'xlsx'.*npz, safetensors"),
        ("out", {}, InvalidArgument, "no suffix"),
        ("out.csv", {"steps": range(9, 10)}, NotFound, "no recorded event matches"),
        ("out.npz", {}, Unsupported, r"1 left out: no value \(stats only\)"),
        ("out.parquet", {}, Unsupported, r"dbgstream\[export\]"),
    ]:
        with pytest.raises(error, match=message):
            export(recording, tmp_path / path, None, Selection(**filters))
    assert os.listdir(tmp_path) == ["r"]
