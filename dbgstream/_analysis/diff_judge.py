"""Tells rounding from a bug.

Rounding error builds up gradually, so a tensor is blamed when its error jumps well above both
the precision in use and every error before it. docs/diff.md gives the rules and their reasons.
"""

import math
import re
from collections.abc import Iterable, Mapping

from .._core.events import Name, TensorEvent
from .diff_distance import Distance, float_info, is_float
from .diff_keys import Key, key_of
from .diff_result import Layer, LayerVerdict

# In MiniLM and distilgpt2 a healthy layer has under 3 times the largest error before it.
_JUMP = 8
_RESCALED_JUMP = 2
# float32 and float64 add up long sums in their own precision; narrower types borrow float32.
_ACCUMULATION = 32
_FLIPS = 0.05
_DRIFT = 0.25
_GRADIENT = "/grad"
_CANCELLING = re.compile("sub|add|sum|mean", re.IGNORECASE)


def _roundoff(dtype: str) -> float:
    """The relative error that one layer computed in `dtype` can make by itself."""
    if not is_float(dtype):
        return 0.0
    info = float_info(dtype)
    unit = float(info.eps) / 2 * (_ACCUMULATION if info.bits >= 32 else 1)
    # Types of 8 bits and fewer would excuse anything.
    return min(unit, _DRIFT / _JUMP)


def rounding_limit(dtype: str) -> float:
    """The most that rounding explains in `dtype`, with no earlier errors to go by."""
    return _JUMP * _roundoff(dtype)


def _family(name: str) -> tuple[str, bool]:
    """The module of a parameter or of its gradient, and which of the two it is."""
    return name.removesuffix(_GRADIENT).rpartition(".")[0], name.endswith(_GRADIENT)


class Judge:
    """Must see the pairs in A's order of execution."""

    def __init__(self, names: Iterable[Name], tolerance: float | None) -> None:
        self._tolerance = tolerance
        self._ceiling = _DRIFT if tolerance is None else math.inf
        self._terms = {
            name.name: [text.removesuffix(":0") for text in name.inputs if not text.startswith("^")]
            for name in names
            if _CANCELLING.search(name.kind)
        }
        self._unit = self._inherited = 0.0
        self._parted = self._trained = False
        self._sizes: Mapping[str, float] = {}
        self._earlier_sizes: Mapping[str, float] = {}
        self._weight_sizes: dict[tuple[str, bool], float] = {}

    def begin_step(self, sizes: Mapping[Key, float]) -> None:
        """`sizes` is the root mean square of each of A's tensors at this step."""
        self._trained = self._inherited > 0
        self._earlier_sizes = self._sizes
        self._sizes = {key.label: size for key, size in sizes.items()}
        self._weight_sizes = {
            _family(name): size
            for name, size in self._sizes.items()
            if name.removesuffix(_GRADIENT).endswith("weight")
        }

    def layer(self, a: TensorEvent, b: TensorEvent, distance: Distance) -> Layer:
        error, name = distance.error, key_of(a).label
        # A tensor that both sides rounded alike adds nothing to the difference.
        if error or a.dtype != b.dtype:
            self._unit = max(self._unit, _roundoff(a.dtype), _roundoff(b.dtype))
        limit = self._limit(name, distance)
        detail = distance.detail
        verdict: LayerVerdict
        if distance.mismatch:
            verdict = "diverged"
        elif not error:
            verdict = "identical"
        elif error <= min(limit, self._ceiling):
            verdict = "rounding"
        elif self._tolerance is None and self._is_noise(name, distance):
            verdict, detail = "noise", "too small beside what it is computed from to compare"
        elif error <= limit:
            verdict = "drift"
        else:
            verdict = "diverged"
            detail = self._accusation(distance, limit)
        self._parted |= verdict in ("drift", "diverged")
        if verdict == "rounding" and not self._parted:
            self._inherited = max(self._inherited, error)
        return Layer(
            *(name, key_of(b).label, a.step, a.iteration, verdict, distance.basis, error),
            *(min(limit, self._ceiling), distance.max_abs, a.dtype, b.dtype, a.shape, b.shape),
            detail,
        )

    def _limit(self, name: str, distance: Distance) -> float:
        if self._tolerance is not None:
            return self._tolerance
        gradient = name.endswith(_GRADIENT)
        base = max(self._unit, self._inherited)
        if distance.rescaled:
            # All gradients share the error of the loss, which does rescale them.
            return base * (_JUMP if gradient else _RESCALED_JUMP)
        if self._inherited and (gradient or distance.discrete):
            # Rounding moves a few elements across the kink of a ReLU or a tie of an argmax, and
            # those change outright. Their share grows with the error, and the norm with its root.
            return max(_JUMP * base, _FLIPS, 2 * math.sqrt(base))
        return 0.0 if distance.discrete else _JUMP * base

    def _is_noise(self, name: str, distance: Distance) -> bool:
        """Whether this is what is left when larger numbers cancel, so that only error remains."""
        if distance.discrete:
            return False
        apart = distance.error * distance.size
        terms = [self._sizes.get(term, 0.0) for term in self._terms.get(name, ())]
        related = max(min(terms, default=0.0), self._earlier_sizes.get(name, 0.0))
        if name.removesuffix(_GRADIENT).endswith("bias"):
            # A bias ahead of a softmax or a norm has a true gradient of zero, and Adam
            # turns the noise in its place into steps of full size.
            weight = self._weight_sizes.get(_family(name), 0.0)
            if self._trained and name.endswith("bias") and apart <= _FLIPS * weight:
                return True
            if name.endswith(_GRADIENT):
                related = max(related, weight)
        allowed = max(_JUMP * self._unit, self._inherited)
        return related > 4 * distance.size and apart <= allowed * related

    def _accusation(self, distance: Distance, limit: float) -> str:
        if distance.discrete:
            return distance.detail
        bound = "at least " * (distance.basis == "stats")
        allowed = "rounding explains" if self._tolerance is None else "the tolerance is"
        return (
            f"the error is {bound}{distance.error:.2g} where {allowed} {limit:.2g}; "
            f"{distance.detail}"
        )
