"""The weights that an ONNX model keeps in files beside it.

onnx's own loader refuses links, which model caches are made of. The rule here is ONNX Runtime's:
a file must lie under the model's directory, or under that of the file that the model links to.
"""

from collections.abc import Iterator
from pathlib import Path

import onnx

from ..._core.errors import InvalidArgument
from ..model._onnx_bodies import nested_bodies


def load_external_data(model: onnx.ModelProto, path: Path) -> None:
    for tensor in _tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            try:
                tensor.raw_data = _read({e.key: e.value for e in tensor.external_data}, path)
            except (OSError, RuntimeError, ValueError) as error:  # the second: a loop of links
                raise InvalidArgument(f"its external data cannot be read: {error}") from None
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")


def _read(where: dict[str, str], model: Path) -> bytes:
    location = where.get("location", "")
    file = (model.parent / location).resolve(strict=True)
    homes = model.parent.resolve(), model.resolve().parent
    if not (any(map(file.is_relative_to, homes)) and file.is_file()):
        raise ValueError(f"{location!r} is not a file in the model's directory")
    size, offset = file.stat().st_size, int(where.get("offset", 0))
    length = int(where.get("length", size - offset))
    if offset < 0 or length < 0 or offset + length > size:
        raise ValueError(f"{location!r} has {size} bytes, and so not {length} from {offset} on")
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read(length)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for body in nested_bodies([model.graph, *model.functions]):
        yield from getattr(body, "initializer", ())
        for sparse in getattr(body, "sparse_initializer", ()):
            yield from (sparse.values, sparse.indices)
        for node in body.node:
            for attribute in node.attribute:
                yield from (attribute.t, *attribute.tensors)
