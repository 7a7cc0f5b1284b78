"""A finding with the tensors that go with it: making one, and sending its evidence."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._core import frameworks, limits
from .._core.errors import Unsupported
from .._core.events import EVIDENCE
from .._core.finding import Exhibit, Finding, Pass
from .._core.refs import gradient_of
from .._diagnose import outcomes
from .._diagnose.blame import Cause, blame
from .._diagnose.record import Op, Origin, Scope, StepRecord, Value
from .._diagnose.source_text import with_source
from .._diagnose.wording import describe, rows_text
from .._publish.base import BasePublisher
from .batches import is_float, on_host, outlier_remark, size_of

_EVIDENCE_BYTES = limits.GIB
_SENDING_SECONDS = 60
_MOST_WEIGHTS = 16

# The tensors of any framework, by name.
Tensors = Mapping[str, object]


@dataclass
class Case:
    """`tensors` are the job's own, so it must be sent before the update. The most needed first."""

    finding: Finding
    tensors: dict[str, Any] = field(default_factory=dict)

    def keep(self, name: str, tensor: Any) -> Exhibit:
        self.tensors.setdefault(name, tensor)
        return exhibit(name, tensor)

    def change(self, **fields: Any) -> None:
        self.finding = replace(self.finding, **fields)

    def add_details(self, *details: str) -> None:
        new = [detail for detail in details if detail not in self.finding.details]
        self.change(details=(*self.finding.details, *new))

    def add_code(self) -> None:
        """The text of the culprit's line."""
        if culprit := self.finding.culprit:
            self.change(culprit=with_source(culprit))


def exhibit(name: str, tensor: object) -> Exhibit:
    dtype, shape = frameworks.describe(tensor)
    try:
        stats = frameworks.summarize(tensor)
    except Unsupported:
        stats = None
    return Exhibit(name, dtype, shape or (), stats)


def name_value(cause: Cause) -> None:
    """A tensor inside a module has no name of its own, and gets that of the module."""
    value = cause.value
    if value.op is not None and value.op.name and not value.op.prepares_data:
        is_gradient = value.op.pass_ == "backward"
        value.name = gradient_of(cause.scope.module) if is_gradient else cause.scope.module
    value.name = value.name or cause.scope.module
    if value.exhibit is not None:
        value.exhibit = replace(value.exhibit, name=value.name)


def explained(
    record: StepRecord, *, data: Tensors | None = None, weights: Tensors | None = None
) -> Case:
    """The case of a step whose replay showed the fault.

    `data` is its batch. Of `weights`, those are kept whose names begin with the blamed module's.
    """
    case = _case_of(record, data or {}, weights or {})
    case.change(reproduced=True)
    return case


def unexplained(
    step: int,
    pass_: Pass,
    scope: Scope,
    *,
    data: Tensors | None = None,
    obstacle: str = "",
    is_compiled: bool = False,
    drew_random: bool = False,
) -> Case:
    """The case of a step that no replay explains. `scope` is a guess, unless `data` holds NaN.

    `obstacle` ends the sentence "The step could not be replayed, because". Without one, there was
    a replay, and it was finite.
    """
    inputs, batch_rows = [], 0
    for name, tensor in (data or {}).items():
        array = on_host(tensor)
        if array is not None and is_float(array) and array.ndim and np.isnan(array).any():
            rows = np.flatnonzero(np.isnan(array).reshape(len(array), -1).any(1))
            value = Value(nan=True, origin=Origin.DATA, name=name, rows=tuple(rows.tolist()))
            value.exhibit, batch_rows = exhibit(name, array), len(array)
            inputs.append(value)
    harm = Value(nan=True, op=Op("", scope, pass_, inputs=inputs, inputs_seen=False))
    case = _case_of(StepRecord(step, pass_, harm, batch_rows, first_step=-1), data or {}, {})
    case.change(reproduced=None if obstacle else False)
    case.add_details(
        outcomes.replay_text(
            obstacle=obstacle, is_compiled=is_compiled, drew_random=drew_random, probes=False
        )
    )
    return case


def _case_of(record: StepRecord, data: Tensors, weights: Tensors) -> Case:
    cause = blame(record)
    name_value(cause)
    case = Case(replace(describe(record, cause), op=EVIDENCE))
    case.change(evidence=tuple(case.keep(name, tensor) for name, tensor in data.items()))
    prefixes = f"{cause.scope.module}.", f"{cause.scope.module}/"
    own = [name for name in weights if name.startswith(prefixes) or name == cause.value.name]
    case.change(parameters=tuple(case.keep(name, weights[name]) for name in own[:_MOST_WEIGHTS]))
    if cause.samples:
        shapes = {name: frameworks.describe(tensor)[1] for name, tensor in data.items()}
        batch = {
            n: data[n] for n, shape in shapes.items() if shape and shape[0] == record.batch_rows
        }
        case.change(sample_text=rows_text(cause.samples, (), outlier_remark(batch, cause.samples)))
    case.add_code()
    return case


def send_evidence(case: Case, publisher: BasePublisher) -> None:
    """One tensor at a time, so that none is dropped for want of room."""
    deadline, room, saved = time.monotonic() + _SENDING_SECONDS, _EVIDENCE_BYTES, set()
    for name, tensor in case.tensors.items():
        size = size_of(tensor)
        if size <= room and time.monotonic() < deadline and publisher.connected:
            array = on_host(tensor)
            if array is None:
                continue
            room -= size
            if publisher.adapter.save(name, array, case.finding.step):
                saved.add(name)

    def marked(exhibits: tuple[Exhibit, ...]) -> tuple[Exhibit, ...]:
        return tuple(replace(each, saved=each.name in saved) for each in exhibits)

    finding = case.finding
    case.change(
        tensor=marked((finding.tensor,))[0] if finding.tensor else None,
        inputs=marked(finding.inputs),
        parameters=marked(finding.parameters),
        evidence=marked(finding.evidence),
    )
    if case.tensors and not saved:
        case.add_details("No listener confirmed the evidence.")
