"""What jobs and their traps send, for the tests of `why`."""

import math

import numpy as np

from dbgstream import Name, Note, TensorEvent
from dbgstream._core.finding import Coverage, Finding

NAN, INF = math.nan, math.inf


def event(name, *numbers, step=0, run="r", **fields):
    value = np.array(numbers, np.float32)
    return TensorEvent(
        name, dtype="float32", shape=value.shape, value=value, step=step, run=run, **fields
    )


def node(name, kind, *inputs):
    return Name(name, kind=kind, inputs=inputs, run="r")


def report(rank, step=5, cause="nan", position=0, module="m", run="r", publisher="", **fields):
    finding = Finding(
        module, "forward", module, step, cause, "It broke.", position=position, **fields
    )
    return Note("trap", finding.to_json(), run=run, rank=rank, step=step, publisher=publisher)


def covered(first=0, last=99, rank=0, publisher="", run="r", **fields):
    coverage = Coverage(first, last, **{"trained": True, "final": True, **fields})
    return Note("coverage", coverage.to_json(), run=run, rank=rank, publisher=publisher)


def lost(step, rank=0, publisher=""):
    return Note("lost", run="r", rank=rank, publisher=publisher, step=step)


def blamed(finding):
    return finding.step, finding.module, finding.pass_, finding.cause
