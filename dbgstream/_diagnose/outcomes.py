"""The words for what became of a fault, and for the faults that no replay explains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from .._core.finding import Culprit, Exhibit, Finding, nonfinite_word
from .._core.refs import gradient_of
from .blame import Kind
from .policy import SKIPS_IN_A_ROW, Hopeless
from .record import INPUT, Line, Scope
from .wording import listed

_DIVERGED = 1000


class Outcome(Enum):
    HELD = "the job is held before the update: choose with `dbgstream break`"
    APPLIED = "the update was applied all the same; `--on-fault skip` would have dropped it"
    APPLIED_BY_CHOICE = "the update was applied all the same"
    APPLIED_BY_RANKS = "the update was applied, since the ranks' gradients were finite"
    SKIPPED = "the update was skipped, and training went on"
    SKIPPED_UNATTENDED = "nobody chose in time, so the update was skipped, and training went on"
    DROPPED_BY_JOB = "the job itself left the update out"
    GIVEN_UP = "the job tested this loss, and did not call backward() on it"
    DROPPED_BY_SCALER = "the loss scaler left the update out"
    NO_UPDATE = ""
    STOPPED = "the job was stopped"


HOPELESS = {
    Hopeless.BAD_WEIGHTS: "Skipping cannot help: the weights are already bad.",
    Hopeless.BAD_UPDATE: "Skipping cannot help: the update itself spoiled the weights.",
    Hopeless.IN_A_ROW: f"Skipping does not help: {SKIPS_IN_A_ROW} steps in a row have failed.",
    Hopeless.TOO_OFTEN: "Skipping does not help: more than half of the recent steps have failed.",
}


def saved_text(path: str | None, problem: str) -> str:
    """What a stopped job has saved. With no path, `problem` says why."""
    if path is None:
        return f"{Outcome.STOPPED.value}, and nothing was saved: {problem}"
    return f"{Outcome.STOPPED.value}; its last good weights and optimizer state are in {path}"


def failed_edit_text(step: int, outcome: str) -> str:
    return f"The edit did not save step {step}: {outcome or 'its gradients are not finite'}."


def refusal_text(policy: str, reason: str) -> str:
    return f"The policy {policy!r} is refused, and faults will only be reported: {reason}."


def scaler_text(skips: int, scale: float | None) -> str:
    down = "" if scale is None else f", and the loss scale is down to {scale:g}"
    return f"{skips} steps in a row have been skipped{down}."


def buffers_text(names: Sequence[str], restored: bool) -> str:
    what = "running statistics" if all("running_" in name for name in names) else "buffers"
    if restored:
        return f"It also reached the {what} {listed(list(names))}, which were put back."
    return (
        f"The {what} {listed(list(names))} are now ruined: they stay so even if the update is "
        "left out, and will spoil the model's results in eval mode."
    )


def raised_text(error: BaseException) -> str:
    """The obstacle to a replay that raised."""
    return f"running it again raised {type(error).__name__}: {error!s:.200}"


def replay_text(
    *, obstacle: str = "", is_compiled: bool = False, drew_random: bool = False, probes: bool = True
) -> str:
    """Why a finding has no op and line. `probes` tells whether the adapter has those."""
    if obstacle:
        return f"The step could not be replayed, because {obstacle}. So the op is not known."
    if is_compiled and drew_random:
        return (
            "An eager replay did not show the fault. Compiled code draws other random numbers, so "
            "it depends on those, or only the compiled code shows it."
        )
    if is_compiled:
        return "Only the compiled code shows this fault: an eager replay of the step was finite."
    text = (
        "A replay of the step did not show the fault, so it depends on state that the trap does "
        "not know, and the blame is a guess."
    )
    return f"{text} The modules are probed as they run from now on." if probes else text


def circumstances(
    *,
    micro_batch: int,
    is_eval: bool,
    is_compiled: bool,
    model_step: int | None,
) -> list[str]:
    """`model_step` is a later model's own count."""
    details = []
    if micro_batch:
        details.append(f"It was backward pass {micro_batch + 1} since the step last advanced.")
    if is_eval:
        details.append("The model was in eval mode.")
    if is_compiled:
        details.append("The code is compiled; an eager replay showed the same fault.")
    if model_step is not None:
        details.append(f"It was step {model_step} of this model.")
    return details


def batch_text(batch: int, call: str) -> str:
    """For a pass that trains nothing, and so has no step of its own."""
    return f"It was batch {batch} of `{call}`."


def unfollowed_text(model: str, obstacle: str) -> str:
    return f"The steps of the model {model} were not checked, because {obstacle}."


def divergence(losses: list[float]) -> list[str]:
    """A sentence if the losses of the steps before a fault show that training was diverging."""
    if not (losses and losses[-1] > _DIVERGED * min(losses) > 0):
        return []
    return [
        f"The loss had already grown from {min(losses):.3g} to {losses[-1]:.3g}: "
        "training was diverging, as it does when the learning rate is too high."
    ]


def device_assert(
    step: int, scope: Scope, line: Line | None, inputs: tuple[Exhibit, ...]
) -> Finding:
    """After one, nothing on the device can be read."""
    return Finding(
        module=scope.module,
        pass_="forward",
        name=scope.module,
        step=step,
        cause=Kind.UNSEEN.value,
        summary="a device-side assert ended the step, as a NaN in binary_cross_entropy does.",
        kind=scope.kind,
        called_from=f"{line.file}:{line.number}" if line else "",
        inputs=inputs,
        details=(
            "An index out of range trips one too. Nothing can be read from the device any more; "
            "run with CUDA_LAUNCH_BLOCKING=1 to see the op.",
        ),
    )


def on_another_rank(step: int) -> Finding:
    summary = "another rank has a fault; this one's own values are finite."
    return Finding(INPUT, "backward", INPUT, step, Kind.RECEIVED.value, summary)


@dataclass(frozen=True)
class UpdateRecord:
    """An optimizer's step after which a weight is not finite."""

    step: int
    scope: Scope
    optimizer: str
    line: Line | None
    weight: Exhibit
    gradient: Exhibit | None
    state: Mapping[str, Exhibit]
    settings: Mapping[str, float]
    # Whether the gradients were found finite after the backward pass.
    was_checked: bool
    eps_is_zero: bool
    in_group: bool
    spoiled: int
    total: int


def describe_update(record: UpdateRecord) -> Finding:
    weight, gradient, optimizer = record.weight, record.gradient, record.optimizer
    word = nonfinite_word(weight.stats)
    kind = Kind.NAN if word == "NaN" else Kind.OVERFLOW
    summary = f"{weight.name} held {word} after {optimizer} updated it with a finite gradient."
    culprit = Culprit(f"{optimizer}.step", *(record.line or ("", 0)))
    is_blamed = not (gradient and gradient.stats and gradient.stats.nonfinite)
    if gradient and not is_blamed:
        kind = Kind.RECEIVED if record.in_group else Kind.GRADIENT
        before = "was finite after the backward pass, and " if record.was_checked else ""
        summary = (
            f"{gradient_of(weight.name)} {before}held {nonfinite_word(gradient.stats)} by the time "
            f"{optimizer} used it."
        )
    details = [
        f"The optimizer's {key} holds {nonfinite_word(each.stats)}."
        for key, each in record.state.items()
        if each.stats and each.stats.nonfinite
    ]
    if record.eps_is_zero:
        details.append(f"In {weight.dtype}, an eps of {record.settings['eps']} is 0.")
    settings = ", ".join(f"{key}={value}" for key, value in record.settings.items())
    details.append(
        f"{record.spoiled} of {record.total} parameters went bad. {optimizer}: {settings}."
    )
    return Finding(
        module=record.scope.module,
        pass_="update",
        name=weight.name,
        step=record.step,
        cause=kind.value,
        summary=summary,
        position=1 << 40,
        kind=record.scope.kind,
        details=tuple(details),
        tensor=weight,
        evidence=(*filter(None, [gradient]), *record.state.values()),
        culprit=culprit if is_blamed else None,
    )
