"""Snapshots: what is stored, and what counts as a change."""

import json
import stat

import numpy as np
import pytest

from dbgstream._core.errors import InvalidArgument
from dbgstream.testing._snapshots import Snapshots
from tests.store.builders import stats_only, tensor
from tests.support import PLAIN_DTYPES

X = np.random.default_rng(0).normal(size=(10, 10)).astype(np.float32)


class Store:
    def __init__(self, directory):
        self.directory = directory / "__tensors__" / "module"
        self.path = self.directory / "test.npz"
        self.written = []

    def begin(self, update=False):
        return Snapshots(self.directory, "test", update, self.written.append)

    def check(self, *events, update=False, rtol=None, atol=None):
        self.begin(update).check(lambda: events, rtol, atol)

    def problem(self, *events, **tolerances):
        with pytest.raises(AssertionError) as failure:
            self.check(*events, **tolerances)
        return str(failure.value)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


def test_only_an_update_writes_and_only_what_changed(store):
    assert "--dbgstream-update to write it" in store.problem(tensor("x", X))
    assert not store.directory.exists()
    for value in (X, X * np.float32(1 + 1e-6), 2 * X):
        store.check(tensor("x", value), update=True)
    assert store.written == [store.path] * 2
    assert list(store.directory.iterdir()) == [store.path]
    assert stat.S_IMODE(store.path.stat().st_mode) == 0o600
    with np.load(store.path) as stored:
        assert np.array_equal(stored["0"], 2 * X)
        assert json.loads(stored["index"].item())["tensors"][0]["name"] == "x"


def test_every_dtype_comes_back_exactly(store):
    assert len(PLAIN_DTYPES) == 30

    def events(shift):
        numbers = [tensor(d.name, (np.arange(2) + shift).astype(d)) for d in PLAIN_DTYPES]
        odd = [[b"a\0", b"b" * shift], np.full((), shift), [np.nan, -np.inf, shift]]
        return [*numbers, *(tensor("../odd\n", value) for value in odd), tensor("empty", X[:0])]

    store.check(*events(0), update=True)
    store.check(*events(0), rtol=0, atol=0)
    assert f"and {len(PLAIN_DTYPES) + 3 - 10} more" in store.problem(*events(1))


def test_tolerances(store):
    store.check(tensor("x", X), update=True)
    moved = tensor("x", np.where(X[2, 3] == X, X + np.float32(0.01), X))
    assert "1 of 100 elements differ by more than rtol=1.5e-05" in store.problem(moved)
    assert f"at [2, 3] it is {moved.value[2, 3].item()}, and was" in store.problem(moved)
    store.check(moved, atol=0.02)
    store.check(moved, rtol=0.1, atol=0)
    assert store.problem(tensor("x", np.nextafter(X, 9)), rtol=0)
    assert store.problem(tensor("x", X * np.float32("nan")), atol=1e9)
    with pytest.raises(InvalidArgument, match="rtol must be 0 or more"):
        store.check(moved, rtol=-1)


@pytest.mark.parametrize("value", [X * np.float32(1e-12), np.where(X > 0, X, np.float32(-1e9))])
def test_neither_small_values_nor_a_mask_hide_a_change(store, value):
    store.check(tensor("x", value), update=True)
    assert store.problem(tensor("x", np.where(X > 0, value * np.float32(1.001), value)))


def test_tensors_are_matched_by_what_they_are_and_not_by_order(store):
    events = [tensor("x", 1), tensor("x", 2), tensor("x", 3, rank=1), tensor("x", 4, step=1)]
    store.check(*events, tensor("y", X), update=True)
    store.check(tensor("y", X, run="another"), events[3], events[2], *events[:2])
    assert store.problem(events[0], *events[2:], tensor("y", X[0]), tensor("z", 0)).split("\n")[
        1:-1
    ] == [
        "  'y' at step 0 is float32[10], and was float32[10, 10]",
        "  'z' at step 0 is new",
        "  'x' at step 0, call 1 did not arrive",
    ]


def test_a_test_may_have_several(store):
    for update in (True, False):
        snapshots = store.begin(update)
        snapshots.check(lambda: [tensor("x", 1)], None, None)
        snapshots.check(lambda: [tensor("x", 2)], None, None)
    assert [path.name for path in store.written] == ["test.npz", "test+2.npz"]


def test_a_failed_update_keeps_the_old_snapshot(store):
    store.check(tensor("x", X), update=True)
    with pytest.raises(AssertionError, match=r"no value to compare \(stats only\)"):
        store.check(stats_only("x", X), update=True)
    store.check(tensor("x", X))


def test_a_damaged_or_foreign_file_is_named_and_can_be_replaced(store):
    store.check(tensor("x", X), update=True)
    whole = store.path.read_bytes()
    np.savez(store.path, index=np.array([print], dtype=object))
    pickled = store.path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 255]) + whole[at + 1 :] for at in (62, 80, 300)]
    for content in (b"", b"version https://git-lfs", whole[:200], pickled, *flipped):
        store.path.write_bytes(content)
        assert f"cannot read the snapshot {store.path}" in store.problem(tensor("x", X))
    store.check(tensor("x", X), update=True)
    store.check(tensor("x", X))
    np.savez(store.path, index=np.array(b'{"format": 2}'))
    assert "has format 2: upgrade dbgstream" in store.problem(tensor("x", X))


@pytest.mark.parametrize("level", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_mask_over_most_elements_excuses_nothing(store, level):
    mask = np.where(np.arange(10) < 2, 0, level).astype(np.float32)
    for value in (mask, X + mask):
        store.check(tensor("x", value), update=True)
        assert "elements differ" in store.problem(tensor("x", value + np.float32(0.01)))
