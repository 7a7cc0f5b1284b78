"""file:// URLs, and reading their dumps."""

import os
import shutil
import stat

import numpy as np
import pytest

from dbgstream import Name, Note, NotFound, ProtocolError, Publisher, TensorEvent, Undelivered
from dbgstream._wire.tfdbg.dump import read_dump
from tests.tfdbg import reference, samples
from tests.tfdbg.scripted import soon

HOSTILE = [
    *("../../../escaped", "/etc/escaped", "a/../../../b", "..", ".", "", "/", "a//b/", "~/x"),
    *("..\\..\\x", "nul\0byte", "line\nbreak", "%2E%2E/x", "%", "名前/é", "a", "A"),
    *("_tfdbg_graph_hash1", "x" * 4096, "d/" * 2048, "é" * 2000 + "1", "é" * 2000 + "2"),
]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "a/b/c").mkdir(parents=True)
    return tmp_path / "a/b/c/dump"


def tensors(root, **options):
    return [item for item in read_dump(root, **options) if isinstance(item, TensorEvent)]


async def test_it_is_always_open_and_keeps_everything_in_order(root):
    sent = samples.every_kind()
    async with Publisher(f"file://{root}", run="r", rank=2) as publisher:
        assert publisher.is_open("anything", 3, "Op")
        for step, (name, value) in enumerate(sent.items()):
            await publisher.tap(name, value, step=step, iteration=1, wall_time=100.0 - step)
    assert [(e.name, e.step, e.wall_time, samples.fingerprint(e.value)) for e in tensors(root)] == [
        (name, step, 100.0 - step, samples.fingerprint(value))
        for step, (name, value) in enumerate(sent.items())
    ]
    assert {(e.run, e.rank, e.iteration) for e in tensors(root)} == {("r", 2, 1)}


@pytest.mark.parametrize("field", ["name", "device", "op"])
async def test_hostile_text_stays_inside_private_and_intact(tmp_path, root, field):
    texts = [text if field == "name" else text[:300] for text in HOSTILE]
    before, umask = set(tmp_path.rglob("*")), os.umask(0)
    try:
        async with Publisher(f"file://{root}") as publisher:
            for text in texts:
                await publisher.publish(**{"name": "x", "value": 1, field: text})
    finally:
        os.umask(umask)
    made = set(tmp_path.rglob("*")) - before
    assert all(path.is_relative_to(root) for path in made)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in made}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert [getattr(event, field) for event in tensors(root)] == texts


@pytest.mark.parametrize(
    "device", ["", "/job:my_job/replica:0/task:1/device:XLA_CPU:0", "/gpu:0", "cuda:1", "cpu"]
)
async def test_a_graph_comes_back_with_its_device(root, device):
    graph = reference.graph("x").graph_def.split(b"|", 3)[3]
    async with Publisher(f"file://{root}") as publisher:
        publisher.declare([Name("x", device=device)], graph=graph)
        await publisher.begin_run(fetches=["x:0"])
    note, name, run = read_dump(root)
    assert (note.data, note.blob) == ({"device": device}, graph)
    assert name == Name("x", device=device, kind="Const")
    assert isinstance(run, Note) and run.data["output_names"] == ["x:0"]


async def test_writers_that_share_a_directory_and_a_time_overwrite_nothing(root):
    for value in range(3):
        async with Publisher(f"file://{root}") as publisher:
            await publisher.publish("x", value, wall_time=1.0)
    assert [event.value for event in tensors(root)] == [0, 1, 2]


async def test_an_absurd_time_harms_no_later_tensor(root):
    async with Publisher(f"file://{root}") as publisher:
        for wall_time in (-1.0, 1e300, None):
            await publisher.publish("x", 1, wall_time=wall_time)
    assert len(tensors(root)) == 3


@pytest.mark.parametrize("name", ["x", "{}/a/b/c/d/e/f"])
async def test_the_size_cap_counts_files_and_directories(root, name, caplog):
    async with Publisher(f"file://{root}", max_file_bytes=200_000) as publisher:
        for n in range(100):
            await publisher.tap(name.format(n), np.zeros(1000))
        await soon(publisher.flush())
        await publisher.publish("strict", np.zeros(10_000))
        with pytest.raises(Undelivered, match="size cap of 200000 bytes"):
            await soon(publisher.flush())
    used = sum(4096 if path.is_dir() else path.stat().st_size for path in root.rglob("*"))
    assert 150_000 < used <= 200_000
    counters = publisher.counters()
    assert counters.sent == len(tensors(root)) == 101 - counters.dropped
    assert caplog.text.count("size cap") == 1


async def test_an_unwritable_directory_drops_and_says_why_until_it_is_mended(root, caplog):
    root.write_text("a file is in the way")
    async with Publisher(f"file://{root}/inner") as publisher:
        assert await publisher.tap("x", 1) == 1
        await publisher.publish("x", 2)
        with pytest.raises(Undelivered, match=r"1 for file://.*Not a directory"):
            await soon(publisher.flush())
        root.unlink()
        await publisher.publish("x", 3)
    assert (publisher.counters().dropped, caplog.text.count("Not a directory")) == (2, 1)
    assert [event.value for event in tensors(root / "inner")] == [3]


async def test_a_directory_that_is_removed_is_made_again(root):
    async with Publisher(f"file://{root}") as publisher:
        await publisher.publish("s/x", 1)
        await soon(publisher.flush())
        shutil.rmtree(root)
        await publisher.publish("s/x", 2)
    assert [event.value for event in tensors(root)] == [2]


@pytest.mark.parametrize("size", [0, 9, 30])
async def test_a_cut_file_is_named_and_can_be_skipped(root, size):
    async with Publisher(f"file://{root}") as publisher:
        for name in ("first", "cut", "last"):
            await publisher.publish(name, 1)
    os.truncate(next(root.rglob("cut_*")), size)
    with pytest.raises(ProtocolError, match=r"cut_0_DebugIdentity_\d+: truncated"):
        tensors(root)
    errors = []
    assert [event.name for event in tensors(root, on_error=errors.append)] == ["first", "last"]
    assert len(errors) == 1


def test_another_directory_is_no_dump(tmp_path):
    with pytest.raises(NotFound, match="not a tfdbg dump directory"):
        tensors(tmp_path)
