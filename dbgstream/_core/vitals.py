"""Vitals: a job's cheap history, as named series of numbers.

A series of the whole model has a plain name, such as `loss`. A layer's is `LAYER/MEASURE`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import markup
from .dtypes import Array
from .errors import NotFound
from .patterns import close_names
from .plot import plot
from .wording import counted

LOSS = "loss"
GRADIENT_NORM = "gradient_norm"  # of the model before clipping, and also a layer's measure
LEARNING_RATE = "learning_rate"
LOSS_SCALE = "loss_scale"
STEP_SECONDS = "step_seconds"
SKIPPED_SPIKE = "skipped_spike"  # 1 in each step whose update was dropped as a spike

RMS = "rms"  # of the layer's output
ABSMAX = "absmax"
DEAD = "dead"  # the share of its units, from 0 to 1
UPDATE_RATIO = "update_ratio"  # the norm of the update over that of the weights
ATTENTION_LOGIT = "attention_logit"  # how far a query's top logit is above the mean of its logits
MEASURES = (RMS, ABSMAX, DEAD, GRADIENT_NORM, UPDATE_RATIO, ATTENTION_LOGIT)


def numbered(name: str, position: int) -> str:
    """For a step with several losses, optimizers or rates: `loss`, `loss/1`, `loss/2`."""
    return f"{name}/{position}" if position else name


def layer_series(layer: str, measure: str) -> str:
    return f"{layer}/{measure}"


def split_series(name: str) -> tuple[str | None, str]:
    """The layer and its measure; or None and the name, for a series that is no layer's."""
    layer, slash, measure = name.rpartition("/")
    if slash and measure in MEASURES:
        return layer, measure
    return None, name


def is_loss(name: str) -> bool:
    head, slash, position = name.partition("/")
    return head == LOSS and (not slash or position.isdecimal())


@dataclass(frozen=True, slots=True)
class VitalName:
    """A series that is recorded for one rank of a run."""

    name: str
    run: str
    rank: int


@dataclass(frozen=True, slots=True, eq=False)
class Vitals:
    """One series of one rank, in the order sent. Every value is one that the job sent.

    `skipped` counts the values that are left out just before each. A stretch that was thinned
    keeps its lowest and highest value, and its first NaN and infinities.
    """

    name: str
    run: str
    rank: int
    steps: Array
    values: Array
    wall_times: Array
    skipped: Array

    def __len__(self) -> int:
        return len(self.steps)

    def __repr__(self) -> str:
        span = f", steps {self.steps[0]} to {self.steps[-1]}" if len(self) else ""
        return f"<Vitals {self.name!r}: {len(self)} values{span}>"

    def _repr_html_(self) -> str:
        facts = [f"run {self.run}", f"rank {self.rank}", counted(len(self), "value")]
        if left_out := int(self.skipped.sum()):
            facts.append(f"{left_out:,} more left out")
        if len(self):
            facts.append(f"the last is {self.values[-1]:.6g}")
        return markup.card(
            self.name, markup.lines([", ".join(facts)]), plot("", self.steps, self.values)
        )

    @property
    def gaps(self) -> list[range]:
        """The stretches of steps in which values are left out."""
        gaps = []
        for at in np.flatnonzero(self.skipped).tolist():
            start = int(self.steps[at - 1]) + 1 if at else 0
            stop = int(self.steps[at])
            gaps.append(range(start, stop) if start < stop else range(stop, stop + 1))
        return gaps


def main_job(found: Sequence[Vitals]) -> tuple[str, int]:
    """The newest run among the results of a query, and its lowest rank."""
    run = found[-1].run
    return run, min(series.rank for series in found if series.run == run)


def no_such_series(name: str, known: Sequence[VitalName]) -> NotFound:
    error = NotFound(f"no vitals called {name!r} are recorded")
    close = close_names(name, (series.name for series in known))
    if close:
        error.add_note(f"Did you mean {' or '.join(map(repr, close))}?")
    return error
