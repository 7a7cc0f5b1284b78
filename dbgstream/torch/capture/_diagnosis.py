"""From an alarm to a finding: by a replay if it can, else by the probes, else by what is known."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._adapt.batches import outlier_remark
from ..._adapt.cases import name_value
from ..._adapt.guard import log
from ..._core.events import EVIDENCE
from ..._core.finding import Pass
from ..._core.refs import gradient_of
from ..._diagnose import outcomes
from ..._diagnose.blame import Cause, Kind, blame
from ..._diagnose.record import LOSS, Op, Origin, Scope, StepRecord, Value
from ..._diagnose.wording import describe, rows_text
from .. import _compat
from .._guard import calling_line
from .._sites import Model, Site
from .._tree import is_dense, leaves
from . import _values as values
from ._checks import Badness, badness
from ._evidence import Case
from ._probes import GradientProbes
from ._recipe import Writer
from ._replay import Replay
from ._step import Step, describe_data
from ._tape import Entry
from ._thread import Thread
from ._tracer import NO_FOCUS, Untrusted


@dataclass
class Alarm:
    """What was seen to be bad. `result` is the loss or an output, and `name` what to call it."""

    step: int
    result: Badness = field(default_factory=Badness)
    name: str = LOSS
    has_bad_gradients: bool = False
    is_in_other_shards: bool = False  # this rank made them, and only others hold them
    buffers: Sequence[str] = ()
    has_raised: bool = False
    gradient_probes: GradientProbes | None = None

    @property
    def pass_(self) -> Pass:
        return "forward" if self.result or self.buffers or self.has_raised else "backward"

    @property
    def symptoms(self) -> Hashable:
        return self.result, self.name, self.has_bad_gradients, tuple(self.buffers)


def diagnose(alarm: Alarm, step: Step, thread: Thread) -> Case | None:
    """None if a call that raised shows no sign of a NaN."""
    if alarm.pass_ == "forward":
        step = replace(step, gradients=None)
    replay, harm, obstacle = _replay(alarm, step, thread)
    is_replayed = harm is not None
    obstacle = obstacle or next((e.obstacle for e in _calls_behind(step) if e.obstacle), "")
    harm = harm or _probed(alarm, step)
    if harm is None and alarm.has_raised:
        return None
    is_guess = harm is None
    if harm is None:
        is_ruled_out = not obstacle or alarm.gradient_probes is not None
        harm = (
            _received()
            if step.in_group and alarm.pass_ == "backward" and is_ruled_out
            else _guess(alarm, step)
        )
    if alarm.result and not harm.name:
        harm.name = "the loss" if alarm.name == LOSS else alarm.name
    record = StepRecord(alarm.step, alarm.pass_, harm, first_step=step.first_step)
    rows = _rows_of(replay) if replay and is_replayed else 0
    cause = blame(record)
    if not cause.value.rows:
        rows = _rows_in_data(cause, step) or rows
    record = replace(record, batch_rows=rows)
    cause = blame(record)
    name_value(cause)
    case = Case(replace(describe(record, cause), op=EVIDENCE))
    if cause.kind is Kind.RECEIVED:  # the rank where it began has the evidence
        return case
    site = _site_named(step.models, cause.scope.module)
    is_from_probes = cause.op is not None and not cause.op.name
    compiled = any(entry.is_compiled for entry in step.entries)
    if replay is not None and is_replayed and not is_from_probes:
        case.change(reproduced=True)
        _look_closer(case, record, cause, replay, site, thread)
    elif obstacle:
        if case.finding.culprit is None:
            case.add_details(outcomes.replay_text(obstacle=obstacle))
    else:
        case.change(reproduced=False)
        drew_random = replay is not None and replay.tracer.drew_random
        if is_guess:
            case.add_details(outcomes.replay_text(is_compiled=compiled, drew_random=drew_random))
    if case.finding.samples:
        _add_samples(case, step, rows, int(bool(replay and replay.is_time_first)))
    writer = Writer(step, case.tensors)
    data = [(held.name, held.tensor) for held in step.data if held.tensor is not None]
    names = dict.fromkeys(writer.name(t, name) for name, t in data if t.dim() and is_dense(t))
    shown = {each.name for each in case.finding.inputs}
    case.change(evidence=tuple(values.exhibit(n, case.tensors[n]) for n in names if n not in shown))
    if site is not None:
        case.add_state(site, {buffer.name: buffer.copy for buffer in step.buffers})
    if replay is not None and case.finding.reproduced:
        last = cause.nan_op or cause.op
        is_early = last is not None and alarm.pass_ == "forward" and harm.nan and last.position > 0
        recipe = writer.write(replay.tracer, last.position if last and is_early else math.inf)
        case.change(recipe=recipe | {"spoiled": [] if alarm.result else list(alarm.buffers)})
    case.add_source(site)
    return case


def _replay(alarm: Alarm, step: Step, thread: Thread) -> tuple[Replay | None, Value | None, str]:
    """The replay and the harm that it showed, or what stood in its way."""
    if not step.entries and all(held.is_computed and not held.made_by for held in step.data):
        return None, None, "it was computed where the trap could not follow"
    try:
        replay, harm = Replay(step), None
        try:
            thread.run(replay)
            harm = _harm_in(replay, alarm)
        except Exception:
            if not replay.has_left_out_hooks:
                raise
        if harm is None and replay.has_left_out_hooks:
            replay = Replay(step, hooks=True)
            thread.run(replay)
            harm = _harm_in(replay, alarm)
        return replay, harm, ""
    except Untrusted as error:
        return None, None, str(error)
    except Exception as error:  # such as running out of memory
        log.debug("dbgstream: a replay failed", exc_info=True)
        return None, None, outcomes.raised_text(error)


def _harm_in(replay: Replay, alarm: Alarm) -> Value | None:
    if alarm.has_raised:
        last = replay.tracer.last_bad
        return last if replay.raised and last and (last.nan or last.pos_inf) else None
    if alarm.result:
        found = [value for value in replay.roots if value]
    elif alarm.buffers:
        found = [replay.buffers[name] for name in alarm.buffers if name in replay.buffers]
    else:
        found = replay.gradients
    return next((value for value in found if value.nan), found[0] if found else None)


def _calls_behind(step: Step) -> list[Entry]:
    return [*step.entries, *(held.made_by for held in step.data if held.made_by)]


def _probed(alarm: Alarm, step: Step) -> Value | None:
    if alarm.pass_ == "backward":
        return alarm.gradient_probes.first_harmful() if alarm.gradient_probes else None
    probed = (entry.probes for entry in reversed(_calls_behind(step)) if entry.probes)
    found = (probes.last_bad() for probes in probed)
    return next((value for value in found if value and (value.nan or value.pos_inf)), None)


def _received() -> Value:
    return Value(nan=True, origin=Origin.RANK, name="the gradient")


def _guess(alarm: Alarm, step: Step) -> Value:
    """From the data and the gradients alone."""
    bad = (held for held in step.data if held.tensor is not None and not held.is_computed)
    data = [
        describe_data(held, step)
        for held in bad
        if held.tensor is not None and badness(held.tensor).nan
    ]
    sites = [entry.site for entry in _calls_behind(step) if entry.site]
    scope = sites[-1].blamed() if sites and alarm.name != LOSS else Scope(LOSS)
    if alarm.pass_ == "forward":
        found = alarm.result or Badness(nan=True)
        return Value(*found, op=Op("", scope, inputs=data, inputs_seen=False))
    # The backward pass runs from the last module to the first, and spoils all from the fault on.
    for reference in reversed([each for model in step.models for each in model.parameters()]):
        gradient = getattr(reference.get(), "grad", None)
        if gradient is not None and (found := badness(gradient)):
            value = values.value_of(gradient, found, gradient_of(reference.name))
            value.op = Op("", reference.site.blamed(), "backward", inputs=data, inputs_seen=False)
            return value
    return Value(nan=True, op=Op("", scope, "backward", inputs=data, inputs_seen=False))


def _rows_of(replay: Replay) -> int:
    """Settles which axis of the data is the batch, and returns its size."""
    tracer = replay.tracer
    if replay.is_time_first:
        for value, rows in tracer.other_rows.items():
            value.rows = rows
    return tracer.rows[replay.is_time_first].count if tracer.rows else 0


def _look_closer(
    case: Case, record: StepRecord, cause: Cause, replay: Replay, site: Site | None, thread: Thread
) -> None:
    """A second replay, now that it is known which op's operands and which call's are wanted."""
    step, finding = replay.step, case.finding
    focus = replay.tracer.focus_of.get(cause.op) if cause.op else None
    if focus is not None or site is not None:
        # Under checkpointing, the forward op may have run during the backward pass.
        forward = step if focus else replace(step, gradients=None)
        again = Replay(
            forward, hooks=replay.keeps_hooks, focus=focus or NO_FOCUS, wanted=cause.scope
        )
        try:
            thread.run(again)
        except (Exception, Untrusted):
            log.debug("dbgstream: a second replay failed", exc_info=True)
        if focus is not None and cause.op is not None:
            cause.op.operands = again.tracer.focused
            reworded = describe(record, cause)
            case.change(culprit=reworded.culprit, details=reworded.details)
        if site is not None and again.arguments is not None:
            case.add_call(site, *again.arguments)
            if line := again.called_from:
                case.change(called_from=f"{line.file}:{line.number}")
            for name, tensor in leaves(again.output, site.name) if cause.op else ():
                if finding.pass_ == "forward" and badness(tensor):
                    case.change(name=name, tensor=case.keep(name, tensor))
                    break


def _add_samples(case: Case, step: Step, count: int, axis: int) -> None:
    """Says where the rows at fault are in the dataset, and what sets them apart."""
    samples, data, items = case.finding.samples, {}, None
    for held in step.data:
        tensor = held.tensor
        if (
            tensor is None
            or held.is_computed
            or not (is_dense(tensor) and tensor.dim() and tensor.numel())
        ):
            continue
        if tensor.shape[axis if tensor.dim() > 1 else 0] == count:
            data[held.name], items = tensor, items or held.items
    indices = items.at(samples) if items is not None else ()
    remark = outlier_remark(data, samples, axis)
    is_sure = items is None or items.keeps_order
    text = rows_text(samples, indices, remark, "" if is_sure else "if collate_fn keeps the order")
    case.change(dataset_indices=indices if is_sure else (), sample_text=text, batch_axis=axis)


def _rows_in_data(cause: Cause, step: Step) -> int:
    """Without a replay, only bad data shows its rows. Returns the size of the batch."""
    for held in step.data if cause.kind is Kind.DATA else ():
        tensor = held.tensor
        if (
            held.name == cause.value.name
            and tensor is not None
            and is_dense(tensor)
            and tensor.dim()
        ):
            bad = values.bad_elements(tensor, cause.value.nan).reshape(len(tensor), -1)
            cause.value.rows = tuple(bad.any(1).nonzero()[:, 0].tolist())
            cause.value.exhibit = values.exhibit(held.name, tensor)
            return len(tensor)
    return 0


def _site_named(models: Sequence[Model], name: str) -> Site | None:
    return next((s for model in models for s in model.sites.values() if s.name == name), None)


def diagnose_update(
    step: int,
    optimizer: Optimizer,
    bad: list[Tensor],
    models: Sequence[Model],
    *,
    was_checked: bool,
    in_group: bool,
) -> Case:
    parameter = bad[0]
    owner = next((p for model in models for p in model.parameters() if p.get() is parameter), None)
    name = owner.name if owner else f"a parameter of shape {list(parameter.shape)}"
    group = next(g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
    tensors = {name: parameter, gradient_of(name): parameter.grad}
    tensors |= {f"{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    kept = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, Tensor)}
    shown = {key: values.exhibit(key, tensor) for key, tensor in kept.items()}
    eps = group.get("eps")
    record = outcomes.UpdateRecord(
        step=step,
        scope=owner.site.blamed() if owner else Scope(LOSS),
        optimizer=type(optimizer).__name__,
        line=calling_line(),
        weight=shown.pop(name),
        gradient=shown.pop(gradient_of(name), None),
        state={key.rpartition("/")[2]: each for key, each in shown.items()},
        settings={key: value for key, value in group.items() if type(value) in (int, float)},
        was_checked=was_checked,
        eps_is_zero=type(eps) is float
        and eps > 0
        and not torch.tensor(eps, dtype=parameter.dtype, device="cpu"),
        in_group=in_group,
        spoiled=len(bad),
        total=sum(len(each["params"]) for each in optimizer.param_groups),
    )
    case = Case(replace(outcomes.describe_update(record), op=EVIDENCE))
    if case.finding.cause != Kind.RECEIVED:
        case.tensors = {key: t for key, t in kept.items() if is_dense(_compat.local_shard(t))}
    case.add_source(None)
    return case
