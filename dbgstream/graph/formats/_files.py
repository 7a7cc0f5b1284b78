"""Graphs in files."""

import tempfile
from pathlib import Path

from ..._core import limits
from ..._core.errors import (
    Error,
    InvalidArgument,
    LimitExceeded,
    NotFound,
    ProtocolError,
    Unsupported,
)
from ..._core.paths import StrPath, user_path
from ..model._graph import BaseGraph
from ._graphdef_reader import read_graph
from ._graphdef_writer import write_graph

# Both formats are protobuf. An ONNX model starts with its version, a GraphDef with a node.
_ONNX_START = b"\x08"
_OTHER_FORMATS = {
    "saved_model.pb": "a SavedModel: freeze it into a GraphDef",
    ".pbtxt": "a text GraphDef: write it with as_text=False",
}


def read_file(graph: BaseGraph, location: StrPath) -> None:
    """Fills an empty graph."""
    path = user_path(location)
    for ending, what in _OTHER_FORMATS.items():
        if path.name.endswith(ending) or (path / ending).exists():
            raise Unsupported(f"{path} is {what}")
    try:
        with path.open("rb") as file:
            is_onnx = file.read(1) == _ONNX_START or path.suffix.lower() == ".onnx"
        size = path.stat().st_size
        if size > limits.GRAPH_BYTES:
            raise LimitExceeded(f"{size} bytes is past the graph size limit {limits.GRAPH_BYTES}")
        if is_onnx:
            _read_onnx(graph, path)
        else:
            read_graph(graph, path.read_bytes())
    except ProtocolError as error:
        raise ProtocolError(f"{path} is not a whole ONNX model or GraphDef: {error}") from None
    except Error as error:
        raise type(error)(f"{path}: {error}") from None
    except OSError as error:
        kind = NotFound if isinstance(error, FileNotFoundError) else InvalidArgument
        raise kind(f"cannot read {path}: {error.strerror}") from None


def _read_onnx(graph: BaseGraph, path: Path) -> None:
    try:
        from ._onnx_reader import read_model
    except ImportError as error:
        raise Unsupported(f"ONNX needs `pip install 'dbgstream[onnx]'`: {error}") from None
    read_model(graph, path)


def write_file(graph: BaseGraph, location: StrPath) -> None:
    path = user_path(location)
    if path.suffix.lower() in (".onnx", ".pbtxt"):
        raise Unsupported(f"cannot write {path}: the one format is a binary GraphDef (.pb)")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.touch(0o600)
            with draft.open("wb") as file:
                file.writelines(write_graph(graph))
                if file.tell() > limits.GRAPH_BYTES:
                    raise LimitExceeded(f"{path} is past the graph size limit {limits.GRAPH_BYTES}")
            draft.replace(path)
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror}") from None
