"""Offers the outputs of layers and the gradients of weights from inside a step."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from .._core.refs import gradient_of
from ._names import Names, Site, leaves, replaced
from ._probe import Onlooker


class Taps(Onlooker):
    """Taps all of them, so that one compiled program serves whichever gates are open."""

    def __init__(self, names: Names, tap: Callable[[str, Any], Any], tapped: set[str]) -> None:
        self._names, self._tap, self._tapped = names, tap, tapped
        self._has_gradients = False  # no output before the first trainable weight has one

    def output(self, site: Site, iteration: int, output: Any) -> Any:
        tensors = {k: v for k, v in leaves(output, site.name).items() if keras.ops.is_tensor(v)}
        self._has_gradients = self._has_gradients or bool(site.layer.trainable_variables)
        if tensors:
            self._tapped.add(site.name)
        if tensors and self._has_gradients:
            self._tapped.add(gradient_of(site.name))
        tapped = {}
        for at, (name, tensor) in enumerate(tensors.items()):
            # The first of several has the layer's own name, so that a watch on that is not silent.
            tapped[name] = self._tap(name if at else site.name, tensor)
            if (mask := get_keras_mask(tensor)) is not None:
                set_keras_mask(tapped[name], mask)
        return replaced(output, site.name, tapped)

    def gradients(self, variables: Sequence[Any], gradients: list[Any]) -> list[Any]:
        if any(id(each) not in self._names.weights for each in variables):
            self._names.scan()
        tapped = list(gradients)
        for at, (variable, gradient) in enumerate(zip(variables, gradients, strict=True)):
            if gradient is not None and (weight := self._names.weights.get(id(variable))):
                self._tapped.add(name := gradient_of(weight.name))
                tapped[at] = self._tap(name, gradient)
        return tapped
