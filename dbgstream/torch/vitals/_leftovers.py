"""Looks at what is left of one update's gradients when the next update's are computed."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from .._sites import ParameterRef
from ._postbox import Postbox
from ._weights import is_measurable, norms_of


class Leftovers:
    """From one update of an optimizer to its next.

    Another network's backward pass may come between, so any clearing in that time counts.
    """

    def __init__(self, parameters: Iterable[ParameterRef], postbox: Postbox) -> None:
        self._postbox = postbox
        self._gradients: list[tuple[ParameterRef, weakref.ref[Tensor]]] = []
        for each in parameters:
            if is_measurable(weight := each.get()) and weight.grad is not None:
                self._gradients.append((each, weakref.ref(weight.grad)))
        self._least = {each.name: math.inf for each, _ in self._gradients}
        self._layers = {each.name: each.site.name for each, _ in self._gradients}

    def before_backward(self) -> None:
        self._drop_replaced()
        names = [each.name for each, _ in self._gradients]

        def receive(numbers: Iterator[float]) -> None:
            for name, norm in zip(names, numbers, strict=True):
                self._least[name] = min(self._least[name], norm)

        if names:
            self._postbox.post(norms_of([e.get().grad for e, _ in self._gradients]), receive)

    def before_update(self, tell: Callable[[dict[str, float]], None]) -> None:
        """Calls `tell` with a norm for each layer, once they have all been read."""
        self._drop_replaced()

        def receive(_: Iterator[float]) -> None:
            norms: dict[str, float] = {}
            for name, layer in self._layers.items():
                norms[layer] = math.hypot(norms.get(layer, 0), self._least[name])
            tell(norms)

        self._postbox.post([], receive)

    def _drop_replaced(self) -> None:
        kept = []
        for each, reference in self._gradients:
            gradient = reference()
            if gradient is not None and getattr(each.get(), "grad", None) is gradient:
                kept.append((each, reference))
            else:
                self._least[each.name] = 0
        self._gradients = kept
