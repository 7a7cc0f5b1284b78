"""Tells rounding from a bug.

Rounding error builds up gradually, so a tensor is blamed when its error jumps well above both
the precision in use and every error before it. Rounding also scatters, so the jump may be
smaller where every element moved one way, as with a wrong scale. Integers must be equal until
something has been rounded. Tensors that the user did not select are judged too, for the rounding
that built up in them.
"""

import math
import re
from collections.abc import Mapping, Sequence

from ..._core.events import Name
from ..._core.refs import TensorRef, gradient_of, is_gradient, label, parse_input
from .distance import Distance, float_info, is_float
from .reading import Occurrence
from .result import Layer, LayerVerdict

# In MiniLM and distilgpt2 a healthy layer has under 3 times the largest error before it.
_JUMP = 8
_RESCALED_JUMP = 2
# float32 and float64 add up long sums in their own precision; narrower types borrow float32.
_ACCUMULATION = 32
# What a few elements may add by crossing a kink or a tie.
_FLIPS = 0.05
# No rounding explains more than this, however gradually it has built up.
_DRIFT = 0.25
# The gradients of T5, which has ReLUs, reach 0.18 in bfloat16.
_GRADIENT_DRIFT = 0.5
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


class Judge:
    """Must see the pairs in A's order of execution."""

    def __init__(self, names: Sequence[Name], tolerance: float | None) -> None:
        self._tolerance = tolerance
        # The inputs of each op in which large numbers can cancel.
        self._terms: dict[str, list[str]] = {}
        known = {name.name for name in names}
        for name in names:
            if _CANCELLING.search(name.kind):
                inputs = (parse_input(text, known) for text in name.inputs)
                self._terms[name.name] = [
                    label(ref) for ref, is_control in inputs if not is_control
                ]
        self._unit = 0.0  # the roundoff of the narrowest dtype that has differed
        self._inherited = 0.0  # the largest error that was put down to rounding
        self._parted = False
        self._trained = False  # an earlier step was rounded, so the weights may differ by now
        self._sizes: Mapping[str, float] = {}
        self._earlier_sizes: Mapping[str, float] = {}
        self._gradient_size = self._last_size = 0.0

    @property
    def parted_without_rounding(self) -> bool:
        """Whether the sides have parted with no rounding before that."""
        return self._parted and not self._unit

    def begin_step(self, sizes: Mapping[TensorRef, float]) -> None:
        """`sizes` is the root mean square of each of A's tensors at this step."""
        self._trained = self._inherited > 0
        self._earlier_sizes = self._sizes
        self._sizes = {label(key): size for key, size in sizes.items()}
        endings = gradient_of("bias"), gradient_of("weight")
        self._gradient_size = max(
            (size for name, size in self._sizes.items() if name.endswith(endings)), default=0.0
        )

    def layer(self, in_a: Occurrence, in_b: Occurrence, distance: Distance) -> Layer:
        a, b = in_a.event, in_b.event
        error, name = distance.error, label(a)
        unit = self._unit
        # A tensor that both sides rounded alike adds nothing to the difference.
        if error or a.dtype != b.dtype:
            self._unit = max(self._unit, _roundoff(a.dtype), _roundoff(b.dtype))
        jump = limit = self._tolerance or 0.0
        if self._tolerance is None:
            ceiling = _GRADIENT_DRIFT if is_gradient(name) else _DRIFT
            jump = min(self._jump(name, distance), self._inherited + 2 * _DRIFT)
            limit = min(jump, ceiling)
        detail = distance.detail
        verdict: LayerVerdict
        if distance.mismatch:
            verdict = "diverged"
        elif not error:
            verdict = "identical"
        elif error <= limit:
            verdict = "rounding"
        elif self._tolerance is None and self._is_noise(name, distance, math.prod(a.shape)):
            verdict, detail = "noise", "too small beside what it is computed from to compare"
        elif error <= jump:
            verdict = "drift"
        else:
            verdict = "diverged"
            detail = self._explanation(distance, limit)
        self._last_size = distance.size or self._last_size
        self._parted |= verdict in ("drift", "diverged")
        if self._parted:  # nothing from here on excuses what follows
            self._unit = unit
        elif verdict == "rounding":
            self._inherited = max(self._inherited, error)
        if distance.basis == "stats" and verdict not in ("drift", "diverged"):
            verdict = "unverified"  # a transposed weight has the same statistics
        return Layer(
            name=name,
            name_b=label(b),
            step=a.step,
            iteration=a.iteration,
            verdict=verdict,
            basis=distance.basis,
            error=error,
            limit=limit,
            max_abs=distance.max_abs,
            dtype_a=a.dtype,
            dtype_b=b.dtype,
            shape_a=a.shape,
            shape_b=b.shape,
            detail=detail,
            key=a.key,
            key_b=b.key,
            occurrence=in_a.number,
            occurrence_b=in_b.number,
        )

    def _jump(self, name: str, distance: Distance) -> float:
        """The error that the rounding so far could grow to in one layer."""
        gradient = is_gradient(name)
        base = max(self._unit, self._inherited)
        if distance.rescaled:
            # All gradients share the error of the loss, which does rescale them.
            return base * (_JUMP if gradient else _RESCALED_JUMP)
        if self._inherited and (gradient or distance.discrete):
            # Rounding moves a few elements across the kink of a ReLU or a tie of an argmax, and
            # those change outright. Their share grows with the error, and the norm with its root.
            return max(_JUMP * base, _FLIPS, 2 * math.sqrt(base))
        return 0.0 if distance.discrete else _JUMP * base

    def _is_noise(self, name: str, distance: Distance, elements: int) -> bool:
        """Whether this is what is left when larger numbers cancel, so that only error remains."""
        if distance.discrete:
            return False
        apart = distance.error * distance.size
        # A loss is a small difference of logits.
        if elements == 1 and self._inherited and apart <= self._unit * self._last_size:
            return True
        # A bias ahead of a softmax or a norm has a true gradient of zero, and Adam turns the
        # noise in its place into steps of full size.
        if name.endswith("bias") and self._trained:
            return apart <= _FLIPS * self._sizes.get(f"{name.removesuffix('bias')}weight", 0.0)
        terms = [self._sizes.get(term, 0.0) for term in self._terms.get(name, ())]
        related = max(min(terms, default=0.0), self._earlier_sizes.get(name, 0.0))
        if name.endswith(gradient_of("bias")):
            related = max(related, self._gradient_size)
        allowed = max(_JUMP * self._unit, self._inherited)
        return related > 4 * distance.size and apart <= allowed * related

    def _explanation(self, distance: Distance, limit: float) -> str:
        if distance.discrete:
            return distance.detail
        bound = "at least " if distance.basis == "stats" else ""
        allowed = "rounding explains" if self._tolerance is None else "the tolerance is"
        return (
            f"the error is {bound}{distance.error:.2g} where {allowed} {limit:.2g}; "
            f"{distance.detail}"
        )
