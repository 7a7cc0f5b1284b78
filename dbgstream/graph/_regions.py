"""The inside of a loop or of a branch, while it is being built.

A node must run exactly when its region does. So tensors from outside come in through an Enter
or a Switch, and a node with no input that says so gets a control edge from the region's pivot.
"""

from collections.abc import Callable

from .._core.errors import InvalidArgument
from ._nodes import Node, Output


class Region:
    def __init__(self, parent: "Region | None", admit: Callable[[Output], Output]) -> None:
        self.parent = parent
        self.pivot: Node | None = None
        self.guarded: set[Node] = set()  # the nodes that run only if the pivot does
        self._admit = admit
        self._admitted: dict[Output, Output] = {}
        self._signals: dict[Node, Output] = {}

    def guard_with(self, pivot: Node, *guarded: Node) -> None:
        self.pivot, self.guarded = pivot, {pivot, *guarded}

    def admit(self, output: Output) -> Output:
        known = self._admitted.get(output)
        graph = output.node.graph
        # A failed build inside the region may have taken the earlier one away.
        if known is None or not graph._holds(known.node):
            with graph._inside(self.parent):
                known = self._admitted[output] = self._admit(output)
            known.node._region = self
        return known

    def admit_control(self, node: Node) -> Node:
        """A node in this region that runs after `node`. Only tensors can enter a loop."""
        graph = node.graph
        signal = self._signals.get(node)
        if signal is None or not graph._holds(signal.node):
            with graph._inside(self.parent):
                signal = self._signals[node] = graph.constant(True, control_inputs=[node])
        with graph._inside(self):
            return graph.add("Identity", [signal])


def check_visible(node: Node, region: Region | None) -> None:
    while region is not node._region:
        if region is None:
            raise InvalidArgument(
                f"{node.name!r} is inside a loop or a branch: return it from there to use it here"
            )
        region = region.parent
