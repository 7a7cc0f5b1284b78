"""Walks over data and control edges alike. Their order depends only on how the graph was built."""

from collections.abc import Callable, Iterator

from ._graph import Graph, Nodes
from ._nodes import Node

Starts = Nodes | None


def predecessors(node: Node) -> list[Node]:
    return [*(output.node for output in node.inputs), *node.control_inputs]


def depth_first_search(
    graph: Graph,
    enter: Callable[[Node], object] | None = None,
    leave: Callable[[Node], object] | None = None,
    *,
    start: Starts = None,
    reverse: bool = False,
) -> None:
    """Calls `enter` on reaching a node, and `leave` after all that follow it. Each is seen once.

    It walks from `start`, or over the whole graph; with `reverse`, towards inputs.
    """
    nodes = graph.nodes
    before = {node: predecessors(node) for node in nodes}
    after: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for source in before[node]:
            after[source].append(node)
    onward, backward = (before, after) if reverse else (after, before)
    if start is None:
        # Then the rest, for cycles that no end leads to.
        roots = [*(node for node in nodes if not backward[node]), *nodes]
    else:
        roots = list(graph._own_nodes(start))
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        reached = next((node for node in stack[-1][1] if node not in seen), None)
        if reached is not None:
            seen.add(reached)
            if enter:
                enter(reached)
            # Left out, a loop's back edge cannot put its Merge after its body.
            edges = [
                n for n in onward[reached] if (n if reverse else reached).op != "NextIteration"
            ]
            stack.append((reached, iter(edges)))
            if len(edges) < len(onward[reached]):
                roots += onward[reached]
        elif (left := stack.pop()[0]) is not None and leave:
            leave(left)


def post_order(graph: Graph, *, start: Starts = None) -> list[Node]:
    """Every node after those that use it, but for the back edges of loops."""
    order: list[Node] = []
    depth_first_search(graph, leave=order.append, start=start)
    return order


def reverse_post_order(graph: Graph, *, start: Starts = None) -> list[Node]:
    """Every node after its inputs, but for the back edges of loops."""
    return post_order(graph, start=start)[::-1]
