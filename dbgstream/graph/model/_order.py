"""Topological order, for plans and for the nodes of a file."""

import graphlib
import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from ..._core.errors import InvalidArgument

T = TypeVar("T", bound=Hashable)


def topological(
    items: Sequence[T], followers: Callable[[T], Iterable[T]], name: Callable[[T], str]
) -> list[T]:
    """Each item before its followers, and otherwise in the given order. A cycle is an error."""
    position = {item: index for index, item in enumerate(items)}
    edges = [(index, position[x]) for index, item in enumerate(items) for x in followers(item)]
    if all(first < second for first, second in edges):  # as nearly always
        return list(items)
    sorter = graphlib.TopologicalSorter(dict.fromkeys(range(len(items)), ()))
    for first, second in edges:
        sorter.add(second, first)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        # From the latest item, since the edge back from it is the likeliest mistake.
        members = error.args[1][1:]
        latest = members.index(max(members))
        cycle = [repr(name(items[index])) for index in members[latest:] + members[:latest]]
        shown = " -> ".join(cycle if len(cycle) <= 10 else [*cycle[:10], "..."])
        raise InvalidArgument(
            f"the graph has a cycle outside a loop: {shown} -> {cycle[0]}"
        ) from None
    order: list[T] = []
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(items[ready[0]])
        sorter.done(heapq.heappop(ready))
    return order
