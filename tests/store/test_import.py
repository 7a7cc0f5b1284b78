import io
import os
import resource
import zipfile

import ml_dtypes
import numpy as np
import pytest

from dbgstream._core.errors import Error
from dbgstream._core.events import Note
from dbgstream._store import Recording
from dbgstream._store.export import export
from dbgstream._store.imports import import_files
from dbgstream._store.npy import read_npy, read_npy_bytes
from tests.store.builders import described, record, tensor


class Trap:
    """Leaves a directory behind if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def values_in(directory):
    return {event.name: event.value.tolist() for event in Recording(directory).events()}


def npy_declaring(descr, shape):
    stream = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue() + bytes(16)


def test_arrays_however_they_were_saved(tmp_path):
    matrix = np.arange(6000.0).reshape(2, -1)
    saved = {
        "fortran": np.asfortranarray(matrix),
        "big.endian": matrix.astype(">f4"),
        "scalar": np.int8(3),
        "empty": np.zeros((0, 2)),
        "text": np.array(["é", ""]),
    }
    for name, value in saved.items():
        np.save(tmp_path / f"{name}.npy", value)
    np.savez_compressed(tmp_path / "all.npz", **saved)
    expected = {name: value.tolist() for name, value in saved.items()}
    expected["text"] = ["é".encode(), b""]
    counts = []
    files = [tmp_path / f"{name}.npy" for name in saved]
    done = import_files(files, tmp_path / "a", rank=2, step=9, progress=counts.append)
    assert (done.run, done.events, done.left_out, counts) == ("fortran", 5, {}, [5])
    (run,) = Recording(tmp_path / "a").runs()
    assert (run.run, run.ranks, run.first_step) == ("fortran", (2,), 9)
    assert import_files([tmp_path / "all.npz"], tmp_path / "b", run="mine").run == "mine"
    assert values_in(tmp_path / "a") == values_in(tmp_path / "b") == expected


def test_a_directory_is_searched(tmp_path):
    (tmp_path / "saved/layer").mkdir(parents=True)
    np.save(tmp_path / "saved/layer/w.npy", 1)
    np.savez(tmp_path / "saved/opt.npz", m=2)
    (tmp_path / "saved/opt.npz").rename(tmp_path / "saved/opt.NPZ")
    (tmp_path / "saved/cut.npy").write_bytes(npy_declaring("<f8", (9,)))
    done = import_files([tmp_path / "saved"], tmp_path / "r")
    assert (done.run, values_in(tmp_path / "r")) == ("saved", {"layer/w": 1, "opt/m": 2})
    (reason,) = done.left_out
    assert "cut.npy" in reason


def test_bad_members_are_left_out_and_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", pickled=np.array([Trap(tmp_path / "ran")]), rotten=np.full(9, 7.5))
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("huge.npy", npy_declaring("<f8", (1 << 50,)))
        archive.writestr("hollow.npy", npy_declaring("<U0", (1 << 40,)))
        archive.writestr("notes.txt", "hello")
        archive.writestr("good.npy", npy_declaring("<f8", (2,)))
        archive.getinfo("good.npy").comment = b'{"step": "x", "dtype": "bool", "wall_time": NaN}'
    data = (tmp_path / "a.npz").read_bytes()
    (tmp_path / "a.npz").write_bytes(data.replace(np.float64(7.5).tobytes(), bytes(8), 1))
    done = import_files([tmp_path / "a.npz"], tmp_path / "r")
    assert values_in(tmp_path / "r") == {"good": [0.0, 0.0]}
    reasons = {reason.split(".")[0]: reason for reason in done.left_out}
    assert reasons.keys() == {"pickled", "rotten", "huge", "hollow", "notes"}
    assert "never loaded" in reasons["pickled"] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.npy", lambda path: np.save(path, [Trap(path.with_name("ran"))]), "pickled objects"),
        ("a.npy", lambda path: np.save(path, np.ones(2, ml_dtypes.bfloat16)), "as float32"),
        ("a.npy", lambda path: np.save(path, np.zeros(2, "M8[s]")), "dtype datetime64"),
        ("a.npy", lambda path: path.write_bytes(npy_declaring("<f8", (1 << 50,))), "damaged"),
        ("a.npy", lambda path: path.write_bytes(b""), "not a .npy file"),
        ("a.npz", lambda path: path.write_bytes(b"PK"), "cannot be read as a .npz"),
        ("a.pt", lambda path: path.touch(), "only tfdbg dumps, .npy and .npz"),
        ("a.npy", os.mkfifo, "not a regular file"),
        ("a.npy", lambda path: None, "no such file"),
        ("a", os.mkdir, "holds no tfdbg dump"),
    ],
)
def test_a_bad_path_is_named_before_anything_is_written(tmp_path, name, make, message):
    np.save(tmp_path / "good.npy", 1)
    make(tmp_path / name)
    with pytest.raises(Error, match=message) as caught:
        import_files([tmp_path / "good.npy", tmp_path / name], tmp_path / "r")
    assert str(tmp_path / name) in str(caught.value)
    assert not (tmp_path / "r").exists() and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("format", ["npz", "tfdbg"])
def test_our_exports_come_back_with_their_labels(tmp_path, format):
    labels = {"slot": 1, "op": "Op", "device": "/cpu:0", "step": 4, "iteration": 0}
    sent = [
        tensor("../a", np.array([1.5, np.inf], ml_dtypes.bfloat16), **labels, wall_time=1.5),
        tensor("b", [b"x", b"yz"], rank=1, wall_time=2.5),
        tensor("b", np.array([-2], ml_dtypes.int4), run="second", wall_time=3.5),
    ]
    path = export(record(tmp_path / "r", sent), tmp_path / f"out.{format}").path
    import_files([path], tmp_path / "back", run="run")
    sent[2].run = "run/second"
    assert list(map(described, Recording(tmp_path / "back").events())) == list(map(described, sent))


def test_a_dump_that_ends_in_a_cut_file(tmp_path):
    notes = [Note("run", {"global_step": 3}, run="run", rank=2, step=3)]
    sent = [tensor(name, np.ones(50), rank=2, step=3, wall_time=1.0) for name in "ab"]
    dump = export(record(tmp_path / "r", notes, sent), tmp_path / "dump", "tfdbg").path
    (last,) = dump.rglob("b_*")
    os.truncate(last, 100)
    done = import_files([dump], tmp_path / "back")
    assert (done.run, done.events, list(values_in(tmp_path / "back"))) == ("dump", 1, ["a"])
    assert [last.name in reason for reason in done.left_out] == [True]
    (note,) = Recording(tmp_path / "back").notes()
    assert (note.kind, note.run, note.rank, note.step) == ("run", "dump", 2, 3)


def test_what_the_cap_takes_is_reported(tmp_path):
    np.savez(tmp_path / "a.npz", large=np.zeros(1 << 17), small=1)
    done = import_files([tmp_path / "a.npz"], tmp_path / "r", max_bytes=1 << 19)
    assert (done.events, done.evicted) == (2, 1)


@pytest.mark.parametrize("size", [3, 1 << 18])
@pytest.mark.parametrize("tail", [b"", b"\x93NUMPY\x01", npy_declaring("<f8", (9,))])
@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_every_array_of_a_file_that_was_saved_to_again(tmp_path, size, tail, suffix):
    saved = [np.arange(size, dtype=np.int8), np.arange(2.0 * size).reshape(2, -1).T, np.int16(7)]
    stream = io.BytesIO()
    for array in saved:
        np.save(stream, array)
    path = tmp_path / f"log.{suffix}"
    if suffix == "npy":
        path.write_bytes(stream.getvalue() + tail)
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("log.npy", stream.getvalue() + tail)
    done = import_files([path], tmp_path / "r")
    events = list(Recording(tmp_path / "r").events())
    assert [(event.name, event.iteration) for event in events] == [("log", n) for n in range(3)]
    assert all(map(np.array_equal, (event.value for event in events), saved))
    place = f"from byte {stream.tell():,} on"
    assert [place in reason for reason in done.left_out] == [True] * bool(tail)


def test_an_edit_is_never_the_first_of_several_arrays(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        np.save(file, 1)
        np.save(file, 2)
    with pytest.raises(Error, match="several arrays"):
        read_npy(tmp_path / "a.npy")
    with pytest.raises(Error, match="several arrays"):
        read_npy_bytes((tmp_path / "a.npy").read_bytes())


def test_an_archive_that_hides_an_earlier_one_says_so(tmp_path):
    with open(tmp_path / "a.npz", "wb") as file:
        np.savez(file, first=1)
        hidden = file.tell()
        np.savez(file, second=2)
    (reason,) = import_files([tmp_path / "a.npz"], tmp_path / "r").left_out
    assert values_in(tmp_path / "r") == {"second": 2}
    assert reason.startswith(f"the first {hidden} bytes of a.npz")


def test_whatever_is_in_a_directory_is_imported_or_counted(tmp_path):
    saved = tmp_path / "saved"
    export(record(tmp_path / "r", [tensor("dumped", 1)]), saved, "tfdbg")
    (device,) = saved.glob("_tfdbg_device_*")
    (device / "renamed").write_bytes(b"x")
    np.save(saved / "beside.npy", 2)
    for name in ("a.pt", "b.pt", ".DS_Store"):
        (saved / name).touch()
    (saved / "link").symlink_to(tmp_path / "r")
    done = import_files([saved], tmp_path / "back")
    assert values_in(tmp_path / "back") == {"dumped": 1, "beside": 2}
    counts = {reason.split()[0].rpartition("/")[2]: n for reason, n in done.left_out.items()}
    assert counts == {".pt:": 2, "link": 1, "renamed:": 1}


def test_more_files_than_may_be_open_at_once(tmp_path):
    (tmp_path / "saved").mkdir()
    for number in range(200):
        np.save(tmp_path / f"saved/{number}.npy", [number])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, limits[1]))
    try:
        done = import_files([tmp_path / "saved"], tmp_path / "r")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (done.events, done.left_out) == (200, {})
