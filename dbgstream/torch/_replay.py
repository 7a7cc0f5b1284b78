"""`replay`: the failed step of a recording again, in this process."""

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from .._core.errors import InvalidArgument, NotFound, ProtocolError
from .._core.finding import Finding
from .._core.source import Source
from .._diagnose.wording import listed
from . import _hooks
from ._runtime import runtime
from ._sites import Model, unwrapped
from .capture._checks import Badness
from .capture._diagnosis import Alarm, diagnose
from .capture._evidence import load_tensor
from .capture._recipe import Reader
from .capture._state import Buffers
from .capture._tape import Result


def replay(model: nn.Module | Mapping[str, nn.Module], source: Source, finding: Finding) -> Finding:
    """Runs the step of a finding again, with its batch, random state, autocast and modes.

    `model` is built as the job built it; several are given by their prefixes, "" for the first.
    It is given the weights and buffers that the step depends on, and keeps them. Frozen weights
    are not saved, and must be the job's. Returns what the replay shows: `reproduced` tells whether
    it failed again. Raises `NotFound` if the step was not saved, or the model does not fit.
    """
    roots = model if isinstance(model, Mapping) else {"": model}
    if not all(isinstance(each, nn.Module) for each in roots.values()):
        raise InvalidArgument("replay takes a torch.nn.Module, or a dict of them by prefix")
    if not finding.recipe:
        reason = (
            "it is a fault of the update"
            if finding.pass_ == "update"
            else "the trap had no replay of it"
        )
        raise NotFound(f"step {finding.step} was not saved for replay: {reason}")
    models = [Model(unwrapped(root), prefix, {}, 0) for prefix, root in roots.items()]
    for each in models:
        each.scan()
    reader = Reader(models, lambda name: load_tensor(source, finding, name))
    try:
        if differing := reader.differing(finding.recipe):
            raise NotFound(f"the frozen weights {listed(differing)} are not those that the job had")
        step = reader.read(finding.recipe)
    except (KeyError, TypeError, ValueError) as error:
        raise ProtocolError(f"the saved step cannot be read: {error!r}") from None
    cut = finding.recipe.get("cut")
    if cut and (finding.pass_ != "forward" or not step.entries):
        raise NotFound(f"step {finding.step} was not saved whole, because {cut}")
    if cut:  # the fault may lie before the cut
        step.roots = [Result(step.entries[-1], 0)]
    for each in models:
        buffers = Buffers()
        buffers.save(each, every_one=True)
        step.buffers = [*step.buffers, *buffers.saved]
    alarm = Alarm(finding.step, has_bad_gradients=step.gradients is not None)
    alarm.has_raised = any(not entry.is_finished for entry in step.entries)
    alarm.buffers = finding.recipe.get("spoiled", ())
    if step.gradients is None and not alarm.has_raised and not alarm.buffers:
        alarm.result = Badness(nan=True)
    _hooks.install()
    try:
        case = diagnose(alarm, step, runtime.thread())
    finally:
        _hooks.uninstall_if_idle()
    if case is None or not case.finding.reproduced:
        why = f" It was saved only in part, because {cut}." if cut else ""
        return replace(
            finding, reproduced=False, details=(f"This replay did not show the fault.{why}",)
        )
    return replace(case.finding, run=finding.run, rank=finding.rank, recipe={})
