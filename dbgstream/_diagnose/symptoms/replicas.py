"""`ranks_differ`: compares the checksums that the ranks have sent, so that they need not talk."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..._core.symptom import Checksums, Symptom
from . import wording

# Ranks with other devices or numbers of threads round a norm differently.
_TOLERANCE = 1e-5


class Report(NamedTuple):
    step: int
    rank: int
    checksums: Checksums


class Comparison(NamedTuple):
    symptoms: list[Symptom]
    steps: int  # at which at least two ranks could be compared


def compare(reports: Iterable[Report]) -> Comparison:
    """Weights must differ at the last two checks: some methods average them only now and then."""
    moments: dict[tuple[int, tuple[int, ...], str], dict[int, float]] = {}
    for step, rank, checksums in reports:
        for name, norm in checksums.norms.items():
            if math.isfinite(norm):
                moments.setdefault((step, checksums.group, name), {})[rank] = norm
    apart: dict[tuple[tuple[int, ...], str], list[tuple[int, dict[int, float]]]] = {}
    steps = set()
    for (step, group, name), norms in sorted(moments.items(), key=lambda item: item[0][0]):
        if len(norms) > 1:
            steps.add(step)
            if _spread(norms) > _TOLERANCE:
                apart.setdefault((group, name), []).append((step, norms))
            elif not _spread(norms):
                apart.pop((group, name), None)
    lasting = {name: checks for (_, name), checks in apart.items() if len(checks) > 1}
    if not lasting:
        return Comparison([], len(steps))
    first = min(checks[0][0] for checks in lasting.values())
    worst = max(lasting, key=lambda name: _spread(lasting[name][-1][1]))
    last, norms = lasting[worst][-1]
    return Comparison([wording.ranks_differ(first, last, list(lasting), worst, norms)], len(steps))


def _spread(norms: dict[int, float]) -> float:
    highest = max(norms.values())
    return (highest - min(norms.values())) / highest if highest else 0.0
