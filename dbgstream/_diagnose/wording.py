"""A cause, in the words of a finding."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from .._core.finding import Culprit, Finding, Pass
from .blame import Cause, Kind
from .record import INPUT, LOSS, Op, Scope, StepRecord, Value

_FLOAT16_MAX = 65504
# These give an infinity from ordinary numbers, without any overflow.
_HAS_POLE = re.compile(
    r"(?i)log(2|10|1p|it)?|(real)?div|ctc_loss|rsqrt|atanh|reciprocal|erfinv|xlogy|lgamma|digamma|s?logdet"
)
_LONGEST_PATH = 200


def describe(record: StepRecord, cause: Cause) -> Finding:
    """The finding, as far as the record tells it. An adapter adds evidence and the line's text."""
    op, value, scope = cause.op, cause.value, cause.scope
    first = value.op or (cause.path[0] if cause.path else None)
    finding = Finding(
        module=scope.module,
        pass_=_pass_of(record, cause),
        name=value.name or scope.module,
        step=record.step,
        cause=cause.kind.value,
        summary=_summary(cause),
        iteration=scope.iteration,
        position=first.position if first else 0,
        kind=scope.kind,
        details=tuple(_details(record, cause)),
        tensor=value.exhibit,
        samples=cause.samples,
        batch_rows=record.batch_rows,
        path=() if record.guessed_inputs else _path(cause),
    )
    if op is None or not op.name:
        return finding
    file, line = op.line or ("", 0)
    in_gradient = op.pass_ == "backward"
    culprit = Culprit(op.name, file, line, "", op.operands, value.first, in_gradient)
    return replace(finding, culprit=culprit)


def _path(cause: Cause) -> tuple[str, ...]:
    modules = [cause.scope.module, *(op.scope.module for op in cause.path if not op.prepares_data)]
    return tuple(dict.fromkeys(modules))[:_LONGEST_PATH]


def _pass_of(record: StepRecord, cause: Cause) -> Pass:
    """A NaN of the forward pass is its fault, even if only the gradients then show it."""
    if record.guessed_inputs:
        return record.pass_
    is_forward_nan = cause.value.nan and cause.op is not None and cause.op.pass_ == "forward"
    is_forward_nan |= cause.nan_op is not None and cause.nan_op.pass_ == "forward"
    return "forward" if is_forward_nan else record.pass_


def who(scope: Scope) -> str:
    if scope.is_model:
        return f"the model ({scope.kind})"
    if scope.is_after:
        return f"the code after {scope.module}"
    if scope.kind:
        return f"{scope.module} ({scope.kind})"
    names = {LOSS: "the code that computes the loss", INPUT: "the code that prepares the input"}
    return names.get(scope.module, scope.module)


def _op_in(op: Op, scope: Scope) -> str:
    """A graph's node is an op and its own scope at once."""
    return who(scope) if op.name in ("", scope.kind) else f"{op.name} in {who(scope)}"


def _summary(cause: Cause) -> str:
    op, value = cause.op, cause.value
    name = value.name or "a tensor"
    if cause.kind is Kind.DATA:
        return f"the input data is to blame: {name} held {value.word} before it was used."
    if cause.kind is Kind.RECEIVED:
        return f"{name} held {value.word} when it came from another rank."
    if cause.kind is Kind.PARAMETER and value.scope is None:
        return f"{name} already held {value.word} when {who(cause.scope)} ran."
    if cause.kind is Kind.PARAMETER and not value.unseen_before:
        return f"{who(cause.scope)} already held {value.word}."
    if op is None:
        return f"{name} already held {value.word} when it was first seen."
    subject = _op_in(op, cause.scope)
    if not (op.inputs_seen or op.name or cause.scope.kind or cause.scope.is_after):
        subject = cause.scope.module  # a plain tap, though it be named "loss"
    if value.nan and not op.inputs_seen:
        return f"{subject} made the first NaN that was seen."
    if op.fills and op.name and op.pass_ == "forward" and op.operands:
        return f"{subject} was given {value.word} as a plain number."
    if op.pass_ == "backward" and op.inputs_seen:
        subject = f"the gradient of {subject}" if op.name else subject
        return f"{subject} made {value.word} from finite gradients."
    if value.nan:
        return f"{subject} made NaN from inputs that had none."
    if cause.mask or _has_pole(op, op.name or op.scope.kind):
        return f"{subject} gave an infinity."
    return f"{subject} overflowed to infinity."


def _has_pole(op: Op, name: str) -> bool:
    is_power_of_zero = name.lower() == "pow" and bool(op.operands) and op.operands[0].value == 0
    return is_power_of_zero or bool(_HAS_POLE.fullmatch(name))


def _details(record: StepRecord, cause: Cause) -> list[str]:
    details = [_well_known(cause)]
    infinity = "The infinity probably" if record.guessed_inputs else "The infinity"
    if cause.nan_op is not None:
        details.append(f"{infinity} became NaN in {_place(cause.nan_op, cause.op)}.")
    elif cause.op is not None and cause.path and not record.harm.nan:
        details.append(f"{infinity} reached {record.harm.name or 'the result'}.")
    elif cause.value.op is None and cause.path and not record.guessed_inputs:
        details.append(f"It first showed in {_place(cause.path[0], None)}.")
    began_forward = cause.op is None or cause.op.pass_ == "forward"
    if record.pass_ == "backward" and began_forward and cause.kind is not Kind.RECEIVED:
        details.append(
            "The forward pass then dropped or masked that value, so the loss is finite. But the "
            f"backward pass still multiplies by it, and 0 * {'NaN' if cause.value.nan else 'inf'} "
            "is NaN: mask the op's input, not its result."
        )
    if cause.kind is Kind.PARAMETER and record.step == record.first_step:
        details.append(
            "It was bad from the start of what the trap saw: look at how it is initialized or "
            "loaded, or at the steps before the trap was set."
        )
    return [detail for detail in details if detail]


def _place(op: Op, culprit: Op | None) -> str:
    text = _op_in(op, op.scope)
    text = f"the backward pass of {text}" if op.pass_ == "backward" else text
    if op.line is None:
        return text
    is_beside = culprit and culprit.line and culprit.line.file == op.line.file
    where = "" if is_beside else f" of {os.path.basename(op.line.file)}"
    return f"{text}, line {op.line.number}{where}"


def _well_known(cause: Cause) -> str:
    """The plain reason, for the faults that everybody meets."""
    op, value = cause.op, cause.value
    if op is None or cause.kind is Kind.DATA:
        return ""
    tensors = [operand for operand in op.operands if operand.dtype]
    dtype = value.exhibit.dtype if value.exhibit else ""
    if op.pass_ == "backward":
        if op.name in ("sqrt", "pow", "norm", "std") and any(each.value == 0 for each in tensors):
            return f"The derivative of {op.name} is infinite at 0: add a small epsilon under it."
        return ""
    if cause.mask and value.nan and re.search(r"(?i)softmax|attention", op.name or op.scope.kind):
        return "A row is masked whole: all its scores are -inf, so it has nothing to attend to."
    if cause.mask and re.search("cross_entropy|nll_loss", op.name):
        return "A label, or label smoothing, gives weight to a class whose logit is masked."
    if cause.mask:
        return "It was given infinities that look deliberate, such as a mask, and cannot take them."
    if re.search("cross_entropy|nll_loss", op.name) and value.nan and "binary" not in op.name:
        labels = [each for each in tensors if "int" in each.dtype]
        low = labels[0].min if labels else None
        if low is not None and low == labels[0].max and low < 0:
            return f"Every label is ignored ({low:g}), so the mean is 0/0."
        return "Every label is ignored or has a weight of 0, so the mean is 0/0."
    if op.name == "ctc_loss" and not value.nan:
        return "No CTC alignment exists: an input has fewer frames than its target needs."
    if tensors and 0 in tensors[0].shape and value.nan:
        return f"It is the {op.name} of an empty tensor."
    if re.fullmatch(r"(std|var)(_mean)?", op.name) and value.nan:
        return f"The {op.name} of a single element is NaN: it divides by n - 1."
    if dtype == "float16" and not value.nan and not _has_pole(op, op.name or op.scope.kind):
        return f"The result is past {_FLOAT16_MAX:,}, the largest value of float16."
    return ""


def rows_text(
    samples: tuple[int, ...], indices: tuple[int, ...], remark: str, doubt: str = ""
) -> str:
    """`indices` are those of the samples in the dataset, and `remark` what sets them apart."""
    if not samples:
        return ""
    plural = "s" if len(samples) > 1 else ""
    text = f"row{plural} {listed(samples)} of the batch"
    if indices:
        text += f", item{plural} {listed(indices)} of the dataset {doubt}".rstrip()
    return f"{text}: {remark}" if remark else text


def listed(items: Sequence[object], most: int = 8) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def steps_text(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"


def ranks_text(ranks: Iterable[int]) -> str:
    """Such as `rank 2`, `ranks 0 to 7` or `ranks 1, 3`."""
    ordered = sorted(set(ranks))
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    if ordered[-1] - ordered[0] + 1 == len(ordered) > 2:
        return f"ranks {ordered[0]} to {ordered[-1]}"
    return f"ranks {listed(ordered)}"


def unseen_steps_text(value: Value, step: int, first: int | None, last: int | None) -> str:
    """What is not known of `value` before `step`. It was seen in the steps `first` and `last`."""
    doubt = "the fault may have begun there, and in another place"
    if not value.unseen_before:
        if first is None or first <= 0:
            return ""
        return f"{value.name} was first seen at step {first}: an earlier fault would not show."
    if last is None:
        return f"{value.name} was not seen in any step before {step}: {doubt}."
    return f"{value.name} was not seen in {steps_text(last + 1, step - 1)}: {doubt}."
