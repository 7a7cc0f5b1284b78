"""Exports of values: npz, safetensors and tfdbg's dump directory."""

import heapq
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

from numpy.lib.format import write_array

from .._core import dtypes
from .._core.arrays import byte_view
from .._core.dtypes import Array
from .._core.errors import LimitExceeded, Unsupported
from .._core.events import OPAQUE, UNINITIALIZED, Note, TensorEvent
from .._core.notes import NoteKind
from .._core.refs import label
from .._wire.tfdbg import dump
from .._wire.tfdbg.encoding import can_name
from .export_job import ExportJob
from .npy import storable

LABELS = ("name", "slot", "op", "device", "dtype", "run", "rank", "step", "iteration", "wall_time")

_UNSAFE = re.compile(
    r"""[%\\\x00-\x1f\x7f]
    | (?<![^/]) (/ | \.+(?![^/]))  # an empty or all-dots part could leave an unpacked archive
    | (?<=^.) :(?=/)               # and so could a drive
    | \.(?=npy$)                   # NumPy would answer `x.npy` with the array `x`
    | ^_(?=_metadata__$)           # reserved by safetensors
    """,
    re.VERBOSE,
)
_ZIP_COMMENT_BYTES = 0xFFFF
_SAFETENSORS_HEADER_BYTES = 100_000_000
_SAFETENSORS_DTYPES = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


def _escaped(text: str) -> str:
    return _UNSAFE.sub(lambda found: "".join(f"%{ord(c):02X}" for c in found[0]), text)


def _keyed_values(job: ExportJob) -> Iterator[tuple[str, TensorEvent, Array]]:
    """Each value under a key of its own: its name, with whatever else tells it apart."""
    varying = job.varying("run", "rank", "step")
    uses: dict[str, int] = {}
    for event in job.events(values=True):
        if event.value is None:
            job.leave_out_valueless(event)
            continue
        scopes = {"run": event.run, "rank": f"rank{event.rank}", "step": f"step{event.step}"}
        key = "/".join([*(scopes[scope] for scope in scopes if scope in varying), label(event)])
        key = wanted = _escaped(f"{key}#{event.iteration}" if event.iteration else key)
        while key in uses:
            uses[wanted] += 1
            key = f"{wanted}~{uses[wanted]}"
        uses[key] = 1
        yield key, event, event.value


def _labels(event: TensorEvent) -> str:
    keys = (*LABELS, "request") if event.request else LABELS
    return json.dumps({key: getattr(event, key) for key in keys}, ensure_ascii=False)


def write_npz(job: ExportJob, path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for key, event, value in _keyed_values(job):
            try:
                array = storable(value)
            except (Unsupported, LimitExceeded) as error:
                job.left_out[str(error)] += 1
                continue
            member = zipfile.ZipInfo(f"{key}.npy")
            # In a comment, because NumPy would list a file of labels among the arrays.
            if len(labels := _labels(event).encode()) <= _ZIP_COMMENT_BYTES:
                member.comment = labels
            with archive.open(member, "w", force_zip64=True) as stream:
                write_array(stream, array, allow_pickle=False)


def write_safetensors(job: ExportJob, path: Path) -> None:
    """By hand, because the library wants every tensor in memory at once."""
    entries: list[tuple[str, str, tuple[int, ...], int, int, int]] = []
    labels = {}
    with ExitStack() as stack:
        # The format has no padding, so wider elements go first to keep each tensor aligned.
        spools: dict[int, IO[bytes]] = {
            width: stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
            for width in (8, 4, 2, 1)
        }
        for key, event, value in _keyed_values(job):
            if event.dtype in ("string", "complex128"):
                job.left_out[f"safetensors has no dtype {event.dtype}"] += 1
                continue
            array = value if value.dtype.name in _SAFETENSORS_DTYPES else storable(value)
            spool, dtype = spools[array.itemsize], _SAFETENSORS_DTYPES[array.dtype.name]
            entries.append((key, dtype, array.shape, array.itemsize, spool.tell(), array.nbytes))
            labels[key] = _labels(event)
            spool.write(byte_view(array))
        starts = {width: sum(spools[w].tell() for w in spools if w > width) for width in spools}
        header: dict[str, Any] = {"__metadata__": labels}
        for key, dtype, shape, width, offset, size in entries:
            start = starts[width] + offset
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, start + size]}
        with path.open("wb") as file:
            file.write(_safetensors_header(header))
            for spool in spools.values():
                spool.seek(0)
                shutil.copyfileobj(spool, file)
                spool.close()


def _safetensors_header(header: dict[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _SAFETENSORS_HEADER_BYTES:
        raise LimitExceeded(
            f"{len(header) - 1:,} tensors are past the limit of a safetensors header: "
            "choose fewer, or export npz"
        )
    return len(text).to_bytes(8, "little") + text


def write_tfdbg(job: ExportJob, path: Path) -> None:
    """TensorFlow reads a dump as one process of one run, so several get a directory each."""
    varying = job.varying("run", "rank")
    writers: dict[tuple[str, int], dump.DumpWriter] = {}
    pending: dict[tuple[str, int], list[Note]] = {}
    for event in job.events(values=True):
        if event.value is None and event.missing not in (UNINITIALIZED, OPAQUE):
            job.leave_out_valueless(event)
            continue
        if event.dtype and not dtypes.named(event.dtype).code:
            job.left_out[f"tfdbg has no dtype {event.dtype}"] += 1
            continue
        if not can_name(event):
            job.left_out["tfdbg cannot hold its op or slot"] += 1
            continue
        origin = event.run, event.rank
        if origin not in writers:
            root = path / dump.escape(event.run) if "run" in varying else path
            root = root / f"rank{event.rank}" if "rank" in varying else root
            writers[origin] = dump.DumpWriter(root)
            pending[origin] = _dump_notes(job, *origin)[::-1]
        notes = pending[origin]
        while notes and notes[-1].wall_time <= event.wall_time:
            writers[origin].write(notes.pop())
        writers[origin].write(event)
    for origin, notes in pending.items():
        for note in reversed(notes):
            writers[origin].write(note)


def _dump_notes(job: ExportJob, run: str, rank: int) -> list[Note]:
    """The chosen steps' metadata, and their graphs alone: TensorFlow's reader would take any.

    A graph is sent just once, before the first step with its feeds, fetches and targets.
    """
    graphs, runs = (
        job.source.notes(kind, run=run, rank=rank) for kind in (NoteKind.GRAPH, NoteKind.RUN)
    )
    chosen: dict[int, Note] = {}
    by_call: dict[str, list[Note]] = {}
    latest: list[Note] = []
    fresh: list[Note] = []
    for note in heapq.merge(graphs, runs, key=attrgetter("wall_time")):
        if note.kind == NoteKind.GRAPH:
            fresh.append(note)
            continue
        call = repr([note.data.get(key) for key in ("input_names", "output_names", "target_nodes")])
        if fresh:
            by_call[call] = latest = fresh
            fresh = []
        if note.step in job.selection.steps:
            chosen |= {id(needed): needed for needed in (*by_call.get(call, latest), note)}
    notes = list(chosen.values()) or fresh or latest
    whole = (note for note in notes if note.blob or note.kind == NoteKind.RUN)
    return sorted(whole, key=attrgetter("wall_time"))
