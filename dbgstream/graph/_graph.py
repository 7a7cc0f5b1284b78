"""The graph that users make: the model's, with the file formats on top."""

from typing import Self

from .._core.paths import StrPath
from .formats._files import read_file, write_file
from .model._graph import BaseGraph
from .model._registry import Registry


class Graph(BaseGraph):
    """Nodes in the order of their making. Whatever fails to build leaves it as it was."""

    @classmethod
    def load(cls, path: StrPath, registry: Registry | None = None) -> Self:
        """Reads an ONNX model or a binary TensorFlow GraphDef."""
        graph = cls(registry)
        read_file(graph, path)
        return graph

    def save(self, path: StrPath) -> None:
        """Writes a binary TensorFlow GraphDef. A failure leaves an earlier file as it was."""
        write_file(self, path)
