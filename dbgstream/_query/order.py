"""The order in which a step computes its tensors, whichever gates were opened first."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from .._core.events import Name
from .._core.refs import is_gradient, parse_input, primal_of


def execution_order(
    wanted: Sequence[str], declared: Sequence[Name], seen: Iterable[Sequence[str]]
) -> list[str]:
    """Each of `seen` has the names of one step, as they came. `declared` settles the rest."""
    rank = _declared_order(declared)

    def priority(name: str) -> tuple[int, int, str]:
        place = rank.get(primal_of(name), len(rank))
        return (1, -place, name) if is_gradient(name) else (0, place, name)

    after: dict[str, set[str]] = defaultdict(set)
    waits: dict[str, int] = dict.fromkeys(wanted, 0)
    for names in seen:
        # A live job may have sent a new name since `wanted` was read.
        for earlier, later in pairwise(name for name in names if name in waits):
            waits[later] += later not in after[earlier]
            after[earlier].add(later)
    ready = sorted(priority(name) for name in wanted if not waits[name])
    others = iter(sorted(wanted, key=priority))
    done: dict[str, None] = {}
    while len(done) < len(waits):
        # With nothing ready, two steps disagree.
        name = heapq.heappop(ready)[-1] if ready else next(others)
        if name not in done:
            done[name] = None
            for later in after[name]:
                waits[later] -= 1
                if not waits[later]:
                    heapq.heappush(ready, priority(later))
    return list(done)


def _declared_order(declared: Sequence[Name]) -> dict[str, int]:
    """As they were declared, but each after its inputs."""
    inputs: dict[str, tuple[str, ...]] = {}
    for name in declared:
        inputs[name.name] = inputs.get(name.name) or name.inputs
    rank: dict[str, int] = {}
    opened: set[str] = set()
    waiting = list(reversed(inputs))
    while waiting:
        top = waiting[-1]
        if top in opened:
            rank.setdefault(waiting.pop(), len(rank))
            continue
        opened.add(top)
        sources = [parse_input(text, inputs)[0].name for text in reversed(inputs[top])]
        waiting += [each for each in sources if each in inputs and each not in opened]
    return rank
