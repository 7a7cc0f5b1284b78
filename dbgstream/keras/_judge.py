"""Reads the numbers of a step, and tells the driver that it was healthy or how it failed."""

import math
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import ml_dtypes
import numpy as np

from .._adapt import Case, Driver, Failure, Readings, unexplained
from .._adapt.batches import is_float, on_host
from .._adapt.cases import exhibit
from .._core.events import EVIDENCE
from .._core.finding import Pass
from .._diagnose import outcomes
from .._diagnose.record import LOSS, Line, Scope
from ._backends.base import Keep, Question, Ran, Runner, Task
from ._names import Weight, data_of, leaves
from ._probe import Numbers

_SUFFIX = ".weights.h5"
_SAFE_NORM = 255  # its square fits in any dtype of a weight


@dataclass
class Step:
    """One that has been dispatched. `batch` counts within a call of `evaluate` or `predict`."""

    runner: Runner
    ran: Ran
    keep: Keep
    number: int
    batch: int
    line: Line | None


class Judge:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        # By the id of a variable that is not finite: whether that is a fault, and not a mask.
        self._nonfinite: dict[int, bool] = {}
        self._bad_moments: set[int] = set()

    def judge(self, step: Step, numbers: Numbers) -> bool:
        """True if the step has been undone."""
        driver, runner, ran = self._driver, step.runner, step.ran
        trains, can_undo = runner.task is Task.FIT, step.keep is Keep.TO_UNDO
        readings = Readings(
            numbers.loss,
            numbers.gradient_norm,
            next(iter(numbers.rates.values()), None),
            numbers.scale,
            task=id(runner.model),
            batch=lambda: data_of(ran.batch),
        )
        spoiled = self._spoiled(step, numbers)
        bad_result = not math.isfinite(numbers.loss or 0) or _has_bad_output(step)
        # The square of a large gradient overflows too. A true infinity shows in the weights.
        norm = numbers.gradient_norm or 0
        bad_gradient = math.isnan(norm) or (math.isinf(norm) and bool(spoiled or numbers.scale))
        is_finite = not (bad_result or bad_gradient or spoiled)
        moments = self._spoiled_moments(step, numbers) if is_finite and norm > _SAFE_NORM else []
        if is_finite and not moments:
            if driver.healthy(step.number, readings, trained=trains) and can_undo:
                runner.undo(ran)
                return True
            return False
        is_dropped = bad_gradient and numbers.scale is not None
        is_the_scalers = is_dropped and not (bad_result or spoiled)
        if is_the_scalers and not driver.scaler_skipped(step.number, numbers.scale, numbers.loss):
            return False
        buffers = {each.name: each.variable for each in spoiled if each.is_buffer}
        pass_: Pass = "backward" if bad_gradient else "update" if not buffers else "forward"
        pass_ = "forward" if bad_result else pass_
        question = Question(step.number, driver.first_step, step.line, pass_, buffers)
        weights = runner.names.weights
        failure = Failure(
            step.number,
            (id(runner.model), runner.task, pass_, tuple(buffers)),
            lambda: _explain(step, question, spoiled or moments, numbers),
            readings,
            has_update=trains,
            can_undo=can_undo,
            undo=lambda: runner.undo(ran),
            had_bad_weights=any(self._nonfinite.get(key) for key in weights),
            spoils_weights=bool(spoiled) or any(self._nonfinite.get(key) for key in weights),
            dropped_by="scaler" if is_dropped and not spoiled else None,
            save=lambda directory: _save(runner, step.number, directory),
            lookup=lambda name: _find(step, name),
        )
        if driver.failed(failure) == "skip":
            return True
        self._nonfinite |= {id(each.variable): True for each in spoiled}
        self._bad_moments |= {id(each.variable) for each in moments}
        return False

    def _spoiled_moments(self, step: Step, numbers: Numbers) -> list[Weight]:
        """The square of a finite gradient can overflow in Adam, which then never learns again."""
        spoiled = []
        for update in step.ran.layout.updates:
            largest = max(update.variables, key=lambda each: numbers.gradients[id(each)])
            weight = step.runner.names.weights.get(id(largest))
            limit = math.sqrt(float(ml_dtypes.finfo(largest.dtype).max))
            if weight is not None and numbers.gradients[id(largest)] > limit:
                spoiled += [
                    Weight(each, each.path, weight.site, is_buffer=False)
                    for each in update.optimizer.variables
                    if id(each) not in self._bad_moments and not _is_finite(step.ran.after(each))
                ]
        return spoiled

    def _spoiled(self, step: Step, numbers: Numbers) -> list[Weight]:
        """The weights that were finite before this step, and are no longer."""
        spoiled = []
        if not self._nonfinite and math.isfinite(sum(numbers.weights.values())):
            return []
        for key, norm in numbers.weights.items():
            weight = step.runner.names.weights.get(key)
            if math.isfinite(norm) or weight is None:
                self._nonfinite.pop(key, None)
            elif key not in self._nonfinite:
                after, before = step.ran.after(weight.variable), step.ran.before(weight.variable)
                if before is not None and _has_harm(before):
                    self._nonfinite[key] = True
                elif _has_harm(after) or (_is_finite(before) and not _is_finite(after)):
                    spoiled.append(weight)
                elif not _is_finite(after):
                    self._nonfinite[key] = False
            elif not self._nonfinite[key] and math.isnan(norm):
                spoiled.append(weight)
        return spoiled


def _floats(tensor: Any) -> Any:
    array = None if tensor is None else on_host(tensor)
    return array if array is not None and is_float(array) else np.zeros(())


def _is_finite(tensor: Any) -> bool:
    return bool(np.isfinite(_floats(tensor)).all())


def _has_harm(tensor: Any) -> bool:
    """NaN or +inf. A mask has only -inf."""
    with np.errstate(invalid="ignore"):
        return not (_floats(tensor) < np.inf).all()


def _has_bad_output(step: Step) -> bool:
    """`predict` copies them to the host anyway."""
    is_predicted = step.runner.task is Task.PREDICT
    return is_predicted and any(map(_has_harm, leaves(step.ran.outputs, "").values()))


def _explain(step: Step, question: Question, spoiled: list[Weight], numbers: Numbers) -> Case:
    runner, ran = step.runner, step.ran
    is_update = question.pass_ == "update"
    case = None if is_update and numbers.gradients else runner.explain(ran, question)
    if is_update and not (case and case.finding.reproduced and case.finding.pass_ != "update"):
        case = _update_case(step, spoiled)
    if case is None:
        scope, data = Scope(LOSS), data_of(ran.batch)
        case = unexplained(
            step.number, question.pass_, scope, data=data, is_compiled=runner.is_compiled
        )
    culprit = case.finding.culprit
    if culprit is not None and not culprit.file and step.line:  # the op is one of Keras's own
        case.change(culprit=replace(culprit, file=step.line.file, line=step.line.number))
        case.add_code()
    if runner.task is not Task.FIT:
        case.add_details(outcomes.batch_text(step.batch, runner.task.name.lower()))
    return case


def _update_case(step: Step, spoiled: list[Weight]) -> Case:
    weight, updates = spoiled[0], step.ran.layout.updates
    users = (
        update.optimizer
        for update in updates
        if any(v is weight.variable for v in (*update.variables, *update.optimizer.variables))
    )
    optimizer = next(users, step.runner.model.optimizer)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    settings = {k: v for k, v in vars(optimizer).items() if type(v) is float and k[0] != "_"}
    if hasattr(optimizer, "epsilon"):
        settings["eps"] = settings.pop("epsilon")
    if isinstance(rate := optimizer._learning_rate, keras.Variable):
        settings["learning_rate"] = float(f"{float(_floats(step.ran.used(rate))):.6g}")
    after, eps = step.ran.after(weight.variable), settings.get("eps", 0)
    record = outcomes.UpdateRecord(
        step=step.number,
        scope=weight.site.blamed(),
        optimizer=type(optimizer).__name__,
        line=step.line,
        weight=exhibit(weight.name, after),
        gradient=None,
        state={},
        settings=settings,
        was_checked=True,
        eps_is_zero=eps > 0 and not np.array(eps).astype(_floats(after).dtype),
        in_group=False,
        spoiled=len(spoiled),
        total=len(step.ran.layout.checked),
    )
    case = Case(replace(outcomes.describe_update(record), op=EVIDENCE), {weight.name: after})
    case.add_code()
    return case


def _find(step: Step, name: str) -> object | None:
    """For whoever looks at a held job. A weight is as the step found it."""
    for weight in step.runner.names.weights.values():
        if weight.name == name:
            return step.ran.used(weight.variable)  # type: ignore[no-any-return]
    return data_of(step.ran.batch).get(name)


def _save(runner: Runner, step: int, directory: str | None) -> str:
    """With the optimizer's state, for `load_weights`. The file gets its name once it is whole."""
    runner.hand_back()
    ending = f".partial{_SUFFIX}"
    descriptor, partial = tempfile.mkstemp(ending, f"stopped-step{step}-", directory or os.getcwd())
    try:
        runner.model.save_weights(partial)
        os.fsync(descriptor)
        return str(Path(partial).rename(partial.removesuffix(ending) + _SUFFIX))
    finally:
        os.close(descriptor)
        Path(partial).unlink(missing_ok=True)
