"""A test's tensors as an .npz file, to compare later runs with.

The entry `index` is JSON: for each tensor its identity, dtype and shape. Entry `N` holds the
N-th value, as bytes if NumPy's format has no such dtype. Nothing is pickled.
"""

import hashlib
import json
import math
import os
import re
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._core import arrays
from .._core.dtypes import Array
from .._core.errors import Error, InvalidArgument
from .._core.events import TensorEvent
from .._core.refs import label
from .._diagnose.diff.distance import is_float
from .._diagnose.diff.judge import rounding_limit

__tracebackhide__ = True

_FORMAT = 1
_LISTED = 10
# The mildest attention mask in use adds -10,000.
_MASKED = -5000
_UPDATE = "run pytest with --dbgstream-update"
_UNREADABLE = (Error, LookupError, TypeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class _Identity(NamedTuple):
    """Not the run, whose name changes from one day to the next.

    A request counts by its id and not its step, which depends on the order of arrival.
    """

    name: str
    rank: int
    step: int
    call: int
    request: str | None = None

    def __str__(self) -> str:
        rank = f", rank {self.rank}" if self.rank else ""
        call = f", call {self.call}" if self.call else ""
        when = f"in the request {self.request!r}" if self.request else f"at step {self.step}"
        return f"{self.name!r} {when}{rank}{call}"


class Snapshots:
    """The snapshots of one test, numbered in the order in which it checks them."""

    def __init__(
        self, directory: Path, test: str, update: bool, on_write: Callable[[Path], None]
    ) -> None:
        self._directory, self._stem = directory, _file_stem(test)
        self._update, self._on_write = update, on_write
        self._checked = 0

    def check(
        self, events: Callable[[], Iterable[TensorEvent]], rtol: float | None, atol: float | None
    ) -> None:
        for name, tolerance in (("rtol", rtol), ("atol", atol)):
            if tolerance is not None and not 0 <= tolerance < math.inf:
                raise InvalidArgument(f"{name} must be 0 or more, not {tolerance!r}")
        self._checked += 1
        number = f"+{self._checked}" if self._checked > 1 else ""
        path = self._directory / f"{self._stem}{number}.npz"
        problem = _problem(path, events(), rtol, atol)
        if problem and not self._update:
            raise AssertionError(problem)
        if problem:
            _write(path, events())
            self._on_write(path)


def _file_stem(test: str) -> str:
    """Distinct for distinct tests, also where file names ignore case."""
    safe = re.sub(r"[^\w.\[\]-]", "_", test, flags=re.ASCII)[:100]
    if safe == test and test.partition("[")[2] == test.partition("[")[2].lower():
        return safe
    return f"{safe}-{hashlib.sha256(ascii(test).encode()).hexdigest()[:8]}"


def _identified(events: Iterable[TensorEvent]) -> Iterator[tuple[_Identity, str, Array]]:
    calls: Counter[_Identity] = Counter()
    for event in events:
        step = 0 if event.request else event.step
        place = _Identity(label(event), event.rank, step, 0, event.request)
        identity = place._replace(call=calls[place])
        calls[place] += 1
        if event.value is None:
            raise AssertionError(
                f"{identity} has no value to compare ({event.missing}): "
                "watch its values, or leave it out of the pattern"
            )
        yield identity, event.dtype, event.value


def _write(path: Path, events: Iterable[TensorEvent]) -> None:
    path.parent.parent.mkdir(0o700, exist_ok=True)
    path.parent.mkdir(0o700, exist_ok=True)
    index = []
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.touch(0o600)
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:

            def store(entry: str, array: Array) -> None:
                with archive.open(f"{entry}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, array, allow_pickle=False)

            for number, (identity, dtype, value) in enumerate(_identified(events)):
                plain = value.dtype.isbuiltin == 1 and dtype != "string"
                store(str(number), value if plain else np.frombuffer(arrays.to_bytes(value), "u1"))
                fields = {k: v for k, v in identity._asdict().items() if v is not None}
                index.append(fields | {"dtype": dtype, "shape": value.shape})
            store("index", np.array(json.dumps({"format": _FORMAT, "tensors": index}).encode()))
        os.replace(draft, path)


def _problem(
    path: Path, events: Iterable[TensorEvent], rtol: float | None, atol: float | None
) -> str:
    if not path.exists():
        return f"there is no snapshot {path}: {_UPDATE} to write it"
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            index = json.loads(stored["index"].item())
            if index["format"] != _FORMAT:
                return f"{path} has format {index['format']}: upgrade dbgstream, or {_UPDATE}"
            found = list(_differences(index["tensors"], stored, events, rtol, atol))
    except _UNREADABLE as error:
        return f"cannot read the snapshot {path} ({error}): restore it, or {_UPDATE}"
    if not found:
        return ""
    lines = [f"  {line}" for line in found[:_LISTED]]
    if len(found) > _LISTED:
        lines.append(f"  and {len(found) - _LISTED} more")
    title = f"tensors differ from the snapshot {path}, in order of arrival:"
    return "\n".join([title, *lines, f"If that is intended, {_UPDATE}."])


def _differences(
    index: list[dict[str, Any]],
    stored: Mapping[str, Array],
    events: Iterable[TensorEvent],
    rtol: float | None,
    atol: float | None,
) -> Iterator[str]:
    waiting = {
        _Identity(**{field: entry[field] for field in _Identity._fields if field in entry}): number
        for number, entry in enumerate(index)
    }
    for identity, dtype, value in _identified(events):
        number = waiting.pop(identity, None)
        if number is None:
            yield f"{identity} is new"
            continue
        was = f"{index[number]['dtype']}{index[number]['shape']}"
        now = f"{dtype}{list(value.shape)}"
        if now != was:
            yield f"{identity} is {now}, and was {was}"
            continue
        expected = arrays.from_bytes(dtype, value.shape, stored[str(number)].tobytes())
        wrong, allowed = _outside(value, expected, dtype, rtol, atol)
        if wrong.any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            where = f"at {list(at)} " if at else ""
            yield (
                f"{identity}: {np.count_nonzero(wrong)} of {wrong.size} elements differ{allowed}; "
                f"{where}it is {value.item(at)!r}, "
                f"and was {expected.item(at)!r}"
            )
    yield from (f"{identity} did not arrive" for identity in waiting)


def _outside(
    value: Array, expected: Array, dtype: str, rtol: float | None, atol: float | None
) -> tuple[Array, str]:
    """Which elements are out of tolerance, and that tolerance in words."""
    if not is_float(dtype):
        return np.asarray(value != expected), ""
    wide = np.complex128 if "complex" in dtype else np.float64
    with np.errstate(all="ignore"):
        value, expected = value.astype(wide), expected.astype(wide)
        rtol = rounding_limit(dtype) if rtol is None else rtol
        if atol is None:
            # An element near zero carries the error of its larger neighbours, but a mask or
            # a few outliers must not excuse everything else.
            is_unmasked = np.isfinite(expected) & (expected.real > _MASKED)
            sizes = np.abs(expected[is_unmasked & (expected != 0)])
            atol = rtol * float(np.quantile(sizes, 0.25, method="lower")) if sizes.size else 0.0
        close = np.isclose(value, expected, rtol, atol, equal_nan=True)
    return np.asarray(~close), f" by more than rtol={rtol:.2g}, atol={atol:.2g}"
