"""tfdbg's dump directory: one file per event, named after its tensor."""

import hashlib
import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote

from ..._core.errors import Error, LimitExceeded, NotFound, ProtocolError, RecordingError
from ..._core.events import Item, Note, TensorEvent
from ..._core.notes import NoteKind
from ..native.batch import Message
from . import debug_nodes
from .decoding import Decoder, Tensor
from .encoding import encode_bare_graph, encode_metadata, encode_tensor, micros
from .metadata import core_metadata, step_of, text_field, whole_number

_DEVICE = "_tfdbg_device_"
_GRAPH = "_tfdbg_graph_"
_METADATA = "_tfdbg_core_metadata_"
_TIME = re.compile(r"_([0-9]+)(?:-([0-9]+))?$")
_DEVICE_PART = re.compile(r"(device)_(.+)_([0-9]+)|(.+?)_(.+)")
_BLOCK_BYTES = 4096
_LATEST = 1 << 62


def escape(part: str) -> str:
    """One safe part of a path. The event inside the file keeps the true name."""
    safe = quote(part, safe=" !$&'()+,:;=>@[]^{}")
    if not safe.strip(".") or safe.startswith("_tfdbg_"):
        safe = "%" + safe
    if len(safe) > 150:
        safe = f"{safe[:100]}%{hashlib.sha256(part.encode()).hexdigest()[:32]}"
    return safe


def _device_directory(device: str) -> str:
    return _DEVICE + (escape(device.replace(":", "_").replace("/", ",")) if device else "")


def _tensor_path(event: TensorEvent) -> Path:
    parts = [escape(part) for part in event.name.split("/")]
    if len("/".join(parts)) > 600:  # with the root, within every system's limit on paths
        parts = [escape(event.name)]
    parts[-1] += f"_{event.slot}_{escape(event.op).replace('_', '%5F')[:60]}"
    return Path(_device_directory(event.device), *parts)


class DumpWriter:
    def __init__(self, root: str | os.PathLike[str], max_bytes: int | None = None) -> None:
        self._root = Path(root)
        self._max_bytes = max_bytes
        self._written = self._latest = 0

    def write(self, item: TensorEvent | Note) -> None:
        """Raises OSError, `Unsupported` for what tfdbg cannot hold, or `LimitExceeded`."""
        time = micros(item.wall_time)
        if isinstance(item, TensorEvent):
            origin = {"run": item.run, "rank": item.rank}
            (message,) = encode_tensor(item, time, origin, chunked=False)
            self._create(_tensor_path(item), time, message)
        elif item.kind == NoteKind.GRAPH:
            directory = _device_directory(text_field(item.data, "device"))
            path = Path(directory, f"{_GRAPH}hash{zlib.crc32(item.blob)}")
            self._create(path, time, encode_bare_graph(item.blob, time))
        elif item.kind == NoteKind.RUN:
            metadata = core_metadata(item.step, item.data)
            metadata.pop("grpc_path", None)
            index = whole_number(metadata, "session_run_index", 0)
            path = Path(f"{_METADATA}sessionrun{index:014}")
            self._create(path, time, encode_metadata(metadata, time))

    def _create(self, stem: Path, time: int, message: Message) -> None:
        directories = [self._root / directory for directory in reversed(stem.parents[:-1])]
        absent = list(itertools.takewhile(lambda path: not path.is_dir(), reversed(directories)))
        size = (len(absent) + -(-sum(map(len, message)) // _BLOCK_BYTES)) * _BLOCK_BYTES
        if self._max_bytes is not None and self._written + size > self._max_bytes:
            raise LimitExceeded(f"{self._root} has reached its size cap of {self._max_bytes} bytes")
        if absent or not directories:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for directory in reversed(absent):
            directory.mkdir(mode=0o700, exist_ok=True)
        # Readers put events in order by the times in their file names.
        self._latest = max(min(time, _LATEST), self._latest + 1)
        for attempt in itertools.count():
            path = self._root / f"{stem}_{self._latest}{f'-{attempt}' if attempt else ''}"
            try:
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            except FileExistsError:
                continue
            try:
                with open(descriptor, "wb") as file:
                    file.writelines(message)
            except OSError:
                path.unlink()
                raise
            self._written += size
            return


def read_dump(
    root: str | os.PathLike[str], on_error: Callable[[Error], None] | None = None
) -> Iterator[Item]:
    """Everything in the directory, by time. A bad file is raised, or passed to `on_error`."""
    root = Path(root)
    files = [*root.glob(f"{_METADATA}*"), *root.glob(f"{_DEVICE}*/**/*")]
    timed = [
        (int(found[1]), int(found[2] or 0), path)
        for path in files
        if (found := _TIME.search(path.name)) and path.is_file()
    ]
    if not timed:
        raise NotFound(f"{root} is not a tfdbg dump directory: it has no {_DEVICE}* files")
    for path in files:
        if on_error and not _TIME.search(path.name) and path.is_file():
            on_error(ProtocolError(f"{path}: its name does not end in a time, as a dump's do"))
    step = 0
    for _, _, path in sorted(timed):
        try:
            for item in _read_file(path):
                if not isinstance(item, Note):
                    if not item.has_step:
                        item.event.step = step
                    yield item.event
                elif item.kind == NoteKind.RUN:
                    step = step_of(item.data)
                    yield replace(item, step=step)
                else:
                    device = _device_of(path.relative_to(root).parts[0])
                    yield replace(item, data={"device": device}, step=step)
                    yield from (name for name, _ in debug_nodes.watched(item.blob, device))
        except Error as error:
            if on_error is None:
                raise type(error)(f"{path}: {error}") from None
            on_error(type(error)(f"{path}: {error}"))


def _read_file(path: Path) -> list[Tensor | Note]:
    try:
        items = Decoder(bare_graphs=True).decode(path.read_bytes())
    except OSError as error:
        raise RecordingError(error.strerror) from None
    if not items:  # as the last file of a job that crashed may be
        raise ProtocolError("truncated: the file holds no event")
    return items


def _device_of(directory: str) -> str:
    def with_colons(part: str) -> str:
        found = _DEVICE_PART.fullmatch(part)
        return ":".join(filter(None, found.groups())) if found else part

    return "/".join(map(with_colons, unquote(directory.removeprefix(_DEVICE)).split(",")))
