"""The vitals in which a symptom shows."""

from ..._core import vitals as series
from ..._core.selection import Selection
from ..._core.source import Source
from ..._core.symptom import Symptom
from ..._core.vitals import Vitals

_MEASURES = {
    "no_gradient": series.GRADIENT_NORM,
    "gradients_not_cleared": series.GRADIENT_NORM,
    "updates_vanish": series.UPDATE_RATIO,
    "dead_units": series.DEAD,
    "diverging": series.RMS,
    "near_overflow": series.ABSMAX,
}
_POINTS = 600


def curves_of(source: Source, symptom: Symptom) -> list[Vitals]:
    """Its first layer's, if there is one, and the loss. For a spike, the gradient norm too."""
    names = [series.LOSS]
    if symptom.kind == "spike":
        names.append(series.GRADIENT_NORM)
    elif symptom.names and symptom.kind in _MEASURES:
        layer = symptom.names[0]
        if symptom.kind == "updates_vanish":  # it names parameters
            layer = layer[: max(layer.rfind("."), layer.rfind("/"), 0)]
        names.insert(0, series.layer_series(layer, _MEASURES[symptom.kind]))
    wanted = [Selection(name=n, run=symptom.run, rank=symptom.rank, limit=_POINTS) for n in names]
    return [found for selection in wanted for found in source.select_vitals(selection)]
