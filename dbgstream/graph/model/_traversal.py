"""Walks over data and control edges alike. Their order depends only on how the graph was built."""

from collections.abc import Callable

from ._builder import Nodes
from ._graph import BaseGraph, builder_of
from ._nodes import Node, predecessors


def depth_first_search(
    graph: BaseGraph,
    enter: Callable[[Node], object] | None = None,
    leave: Callable[[Node], object] | None = None,
    *,
    start: Nodes | None = None,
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
        roots = list(builder_of(graph).own_nodes(start))
    seen: set[Node] = set()
    # The path from a root, and for the roots and each node on it, where to go next.
    path: list[Node] = []
    pending = [iter(roots)]
    while pending:
        reached = next((node for node in pending[-1] if node not in seen), None)
        if reached is None:
            pending.pop()
            if path and leave:
                leave(path[-1])
            del path[-1:]
            continue
        seen.add(reached)
        if enter:
            enter(reached)
        # Left out, a loop's back edge cannot put its Merge after its body.
        edges = [x for x in onward[reached] if (x if reverse else reached).op != "NextIteration"]
        if len(edges) < len(onward[reached]):
            roots += onward[reached]
        path.append(reached)
        pending.append(iter(edges))


def post_order(graph: BaseGraph, *, start: Nodes | None = None) -> list[Node]:
    """Every node after those that use it, but for the back edges of loops."""
    order: list[Node] = []
    depth_first_search(graph, leave=order.append, start=start)
    return order


def reverse_post_order(graph: BaseGraph, *, start: Nodes | None = None) -> list[Node]:
    """Every node after its inputs, but for the back edges of loops."""
    return post_order(graph, start=start)[::-1]
