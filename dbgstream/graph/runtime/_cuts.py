"""Cuts an ONNX model into pieces for ONNX Runtime, so that given tensors lie between them.

Invariants:
- A piece reads only feeds, constants, and what earlier pieces and lone nodes have made.
- A node is in the first piece that needs it, and no earlier. So what is computed from weights
  alone stays beside its user, where ONNX Runtime can fold it.
- A constant that nobody watches is a part of each piece that reads it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..model._nodes import Node, Output
from ..model._sharing import sharing_gil


@dataclass(frozen=True, eq=False, slots=True)
class Piece:
    nodes: tuple[Node, ...]
    constants: tuple[Output, ...]
    inputs: tuple[Output, ...]
    outputs: tuple[Output, ...]
    hidden: frozenset[Output]  # the tensors that cannot be watched while it is one piece
    key: str  # equal for pieces that can share a session
    weight_bytes: int


def is_constant(node: Node) -> bool:
    return node.op in ("Const", "Constant") and "value" in node.attrs


def cut(
    nodes: Sequence[Node],
    fetches: Collection[Output],
    feeds: Collection[Output],
    watched: Collection[Output],
    lone: Collection[Node],
) -> list[Piece]:
    """`nodes` are those that the run needs, inputs first. The `lone` ones join no piece."""
    computed = [node for node in nodes if not is_constant(node)]
    # A model cannot have a tensor both as an input and as a node's output.
    lone = {*lone, *(output.node for output in feeds)}
    ends = {output.node for output in watched} | lone
    left = {node: position for position, node in enumerate(computed) if node not in lone}
    groups = []
    for node in sharing_gil(computed):
        if node in ends:
            groups.append(_take_ancestors(node, left))
    groups.append(list(left))

    group_of = {node: index for index, group in enumerate(groups) for node in group}
    shown = {*fetches, *watched}
    for node in sharing_gil(computed):
        shown.update(x for x in node.inputs if group_of.get(x.node) != group_of.get(node))
    given = {*feeds, *watched}
    return [_piece(group, shown, given) for group in sharing_gil(groups) if group]


def _take_ancestors(end: Node, left: dict[Node, int]) -> list[Node]:
    """Moves `end` and all that it needs out of `left`."""
    taken: dict[Node, int] = {}
    stack = [end, *(output.node for output in end.inputs)]
    while stack:
        node = stack.pop()
        if node in left:
            taken[node] = left.pop(node)
            stack += [output.node for output in node.inputs]
    return sorted(taken, key=taken.__getitem__)


def _piece(nodes: list[Node], shown: set[Output], given: set[Output]) -> Piece:
    made = dict.fromkeys(output for node in sharing_gil(nodes) for output in node.outputs)
    read = dict.fromkeys(x for node in sharing_gil(nodes) for x in node.inputs if x not in made)
    constants = dict.fromkeys(x for x in read if is_constant(x.node) and x not in given)
    inputs = tuple(x for x in read if x not in constants)
    outputs = tuple(x for x in made if x in shown)
    return Piece(
        tuple(nodes),
        tuple(constants),
        inputs,
        outputs,
        hidden=frozenset({*made, *constants}).difference(outputs),
        key=repr([[x.name for x in part] for part in (nodes, inputs, outputs)]),
        weight_bytes=sum(x.node.attrs["value"].nbytes for x in constants),
    )
