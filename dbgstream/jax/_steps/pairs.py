"""Finds a step's state: the results that are new versions of its arguments."""

from collections.abc import Sequence
from typing import Any

from .. import _compat
from .names import Path
from .survey import Facts


def pair_up(
    jaxpr: Any, facts: Sequence[Facts], arguments: Sequence[Path], results: Sequence[Path]
) -> dict[int, int]:
    """By the position of a result, that of its argument."""
    behind_loss = _behind_first_gradient(jaxpr)

    def fits(result: int, argument: int) -> bool:
        new, old = jaxpr.outvars[result].aval, jaxpr.invars[argument].aval
        return bool(new.shape == old.shape)

    candidates = []
    for result, each in enumerate(facts):
        for argument, distance in each.near.items():
            alike = _common_ending(results[result][1:], arguments[argument][1:])
            # A prediction may be computed from a batch of its own shape, and is no state.
            is_state = each.from_gradient or alike or not distance or argument not in behind_loss
            if is_state and fits(result, argument):
                candidates.append((-alike, distance, result, argument))
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    containers: dict[Path, Path] = {}
    for alike, _, result, argument in sorted(candidates):
        if result not in pairs and argument not in taken:
            pairs[result] = argument
            taken.add(argument)
            if alike:
                containers[results[result][:alike]] = arguments[argument][:alike]
    # What is replaced whole, such as a recurrent state, has its place beside the rest.
    by_path = {path: at for at, path in enumerate(arguments) if at not in taken}
    for result, path in enumerate(results):
        places = (
            (*containers[path[:n]], *path[n:]) for n in range(len(path)) if path[:n] in containers
        )
        place = next((each for each in places if each in by_path), None)
        if result not in pairs and place is not None and fits(result, by_path[place]):
            pairs[result] = by_path.pop(place)
    return pairs


def _common_ending(first: Path, second: Path) -> int:
    same = [a == b for a, b in zip(reversed(first), reversed(second), strict=False)]
    return [*same, False].index(False)


def _behind_first_gradient(jaxpr: Any) -> set[int]:
    """The arguments that a backward pass reads, however indirectly."""
    needed: set[Any] = set()
    for eqn in reversed(jaxpr.eqns):
        if ("transpose", True) in _compat.name_stack(eqn) or needed.intersection(eqn.outvars):
            needed.update(atom for atom in eqn.invars if not _compat.is_literal(atom))
    return {at for at, var in enumerate(jaxpr.invars) if var in needed}
