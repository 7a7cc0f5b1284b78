"""From the first bad tensor on a tape to what made it. Runs only after a fault, and may wait."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ._compat import is_freed
from ._leaves import numbers_of
from ._silence import compiler_has_run, listed
from ._sites import GRAD, Call, Site, Slot
from ._tape import INPUT, LOSS, PARAMETER, PARAMETER_GRADIENT, Probe, Tape

_COMPILED = "The trap cannot see inside compiled code: replay it eagerly."


@dataclass
class Verdict:
    """`call` is the call whose inputs reproduce the fault; `others` are further evidence."""

    module: str
    pass_: str
    cause: str
    summary: str
    first: Probe
    position: int
    call: Call | None = None
    site: Site | None = None
    details: list[str] = field(default_factory=list)
    others: list[Probe] = field(default_factory=list)


def who(site: Site) -> str:
    return f"{site.name if site.scope else 'the model'} ({site.kind})"


def input_name(probe: Probe) -> str:
    assert probe.call is not None
    site = probe.call.site
    return f"{site.name}/input/{probe.name}" if site.scope else f"input/{probe.name}"


def has_nan(probe: Probe) -> bool:
    if probe.norm is not None:
        return math.isnan(probe.norm)
    return _readable(probe) and bool(_wide(probe).isnan().any())


def has_infinity(probe: Probe) -> bool:
    if probe.norm is not None and math.isfinite(probe.norm):
        return False
    if not _readable(probe):
        return probe.norm is not None
    return bool(_wide(probe).isinf().any())


def holds_nan(tensor: Any) -> bool:
    numbers = numbers_of(tensor)
    return numbers is not None and has_nan(Probe("", PARAMETER, None, numbers))


def word(probe: Probe) -> str:
    return "NaN" if has_nan(probe) else "an infinity"


def in_a_group() -> bool:
    distributed = torch.distributed
    grouped = distributed.is_available() and distributed.is_initialized()
    return bool(grouped and distributed.get_world_size() > 1)


def first_forward_fault(unusual: list[Probe], tape: Tape, habitual: set[str]) -> Probe | None:
    """The first NaN, or else an infinity that has got as far as the loss or a model's output."""
    results = tape.results()
    for probe in unusual:
        if math.isnan(probe.norm):
            return probe
    for probe in unusual:
        if probe.role == LOSS or (probe in results and probe.shape.numel() == 1):
            if has_infinity(probe):
                return probe
        elif probe in results and _readable(probe) and _has_positive_infinity(probe):
            return probe
    return None


def first_backward_fault(unusual: list[Probe]) -> Probe | None:
    """The first bad gradient, provided that there is a NaN or that a parameter is reached."""
    bad = [probe for probe in unusual if has_nan(probe) or _is_infinite_gradient(probe)]
    harmful = any(has_nan(probe) or probe.role == PARAMETER_GRADIENT for probe in bad)
    return bad[0] if harmful else None


def spoils_weights(probe: Probe, habitual: set[str]) -> bool:
    return has_nan(probe) or (probe.name not in habitual and has_infinity(probe))


def blame_forward(first: Probe, tape: Tape, habitual: set[str], contained: set[str]) -> Verdict:
    call = first.call
    walk = _Walk(tape, habitual, contained, call)
    if call is None:  # the loss, computed outside the model
        call = walk.last_tainted(tape.roots)
        if call is None:
            summary = f"the loss is {word(first)}, though the model's output is not."
            details = ["Unless that output is huge, look at the loss's code and at the targets."]
            if not tape.roots:
                summary = f"the loss is {word(first)}, and no call of the model was seen."
                details = [_COMPILED] if compiler_has_run() else []
            outputs = [probe for root in tape.roots[-1:] for probe in root.outputs]
            cause = "nan" if has_nan(first) else "overflow"
            return Verdict(
                "loss",
                "forward",
                cause,
                summary,
                first,
                first.position,
                None,
                None,
                details,
                outputs,
            )
    call, bad_input, inline_before = walk.origin(call)
    site = call.site
    if bad_input is not None and inline_before is None:
        if bad_input.computed:
            return _blame_code_between(call, bad_input, first, tape)
        return _blame_data(call, bad_input, first)
    made = bad_input or next((p for p in call.outputs if walk.is_tainted(p)), first)
    verdict = Verdict(site.name, "forward", "nan", "", made, first.position, call, site)
    verdict.summary = f"{who(site)} made NaN from inputs that had none."
    if not has_nan(made):
        verdict.cause, verdict.summary = "overflow", f"{who(site)} overflowed to infinity."
    if (spoiled := _spoiled_state(call, habitual)) is not None:
        verdict.cause, verdict.first = "parameter", spoiled
        verdict.summary = f"{spoiled.name} already held {word(spoiled)} when {who(site)} ran."
    elif freed := [input_name(p) for p in call.inputs if _is_gone(p)]:
        verdict.summary = (
            f"{who(site)} made {word(made)}, or got it from {listed(freed)}, "
            "whose memory the job has freed."
        )
    elif inline_before is not None:
        verdict.details.append(f"It is in its own code, before it calls {inline_before.site.name}.")
    elif getattr(site.module(), "_forward_hooks", None):
        verdict.details.append(
            "It is in its own code, or in a forward hook that the job put on it."
        )
    elif call.children:
        verdict.details.append("It is in its own code, not in a module that it calls.")
    elif getattr(site.module(), "_modules", None) and compiler_has_run():
        verdict.details.append(_COMPILED)
    if verdict.cause == "overflow" and made is not first:
        place = "the loss" if first.call is None else first.name
        verdict.details.append(f"It {'became NaN in' if has_nan(first) else 'reached'} {place}.")
    if verdict.cause == "nan":
        for name in _contained_nans(call, contained)[:1]:
            verdict.details.append(f"Or it let through the NaN of {name}, harmless until now.")
        for probe in call.inputs:
            if _readable(probe) and probe.tensor.is_floating_point() and _has_masked_row(probe):
                verdict.details.append(f"A whole row of {input_name(probe)} is -inf.")
            elif probe.dtype is torch.bool and probe.intact and probe.tensor.dim() > 1:
                # Either value may mean "masked". The odd row out is the suspect.
                rows = {
                    value: int((probe.tensor == value).all(-1).sum()) for value in (False, True)
                }
                odd = [value for value in rows if 0 < rows[value] < probe.shape[:-1].numel()]
                if odd:
                    value = min(odd, key=rows.__getitem__)
                    verdict.details.append(f"A whole row of {input_name(probe)} is {value}.")
    return verdict


def blame_update(
    bad: list[Probe], slots: dict[str, Slot], optimizer: Any, seen: Container[str]
) -> Verdict:
    """`seen` names the tensors whose norms were taken in this step."""
    first = bad[0]
    slot = slots[first.name]
    parameter, name = slot.get(), type(optimizer).__name__
    cause = "nan" if has_nan(first) else "overflow"
    summary = f"{name} put {word(first)} into {first.name}, whose gradient was finite."
    verdict = Verdict(slot.site.name, "update", cause, summary, first, first.position)
    verdict.site = slot.site
    tensors = {GRAD: parameter.grad}
    tensors |= {f"/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    for suffix, value in tensors.items():
        if isinstance(value, torch.Tensor) and (numbers := numbers_of(value)) is not None:
            probe = Probe(first.name + suffix, PARAMETER, None, numbers)
            verdict.others.append(probe)
            if not (has_nan(probe) or has_infinity(probe)):
                continue
            if suffix != GRAD:
                verdict.details.append(f"The optimizer's {suffix[1:]} holds {word(probe)}.")
            elif in_a_group() and probe.name not in seen:
                # A module that is sharded itself has its whole parameters only inside its hooks.
                verdict.cause = "received"
                verdict.summary = (
                    f"{probe.name} held {word(probe)} once it was combined with the other ranks. "
                    "Sharding hid this rank's own share, so it may have begun here."
                )
            elif in_a_group():
                verdict.cause = "received"
                verdict.summary = (
                    f"{probe.name} was finite on this rank, and held {word(probe)} once it was "
                    "combined with the other ranks."
                )
            else:
                verdict.cause = "gradient"
                verdict.summary = (
                    f"{probe.name} was finite after the backward pass, and held {word(probe)} by "
                    f"the time {name} used it."
                )
    group = next(g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
    if torch.tensor(eps := group.get("eps") or 1, dtype=parameter.dtype, device="cpu") == 0:
        verdict.details.append(f"In {parameter.dtype}, an eps of {eps} is 0.")
    settings = [f"{key}={value}" for key, value in group.items() if type(value) in (int, float)]
    verdict.details.append(
        f"{len(bad)} of {len(slots)} parameters went bad. {name}: {', '.join(settings)}."
    )
    return verdict


def spoiled_loose_parameters(updaters: Mapping[Any, list[Any]]) -> list[str]:
    """A sentence for the first bad one of each optimizer. The trap takes no norms of these."""
    sentences = []
    for optimizer, parameters in updaters.items():
        held = (numbers for p in parameters if (numbers := numbers_of(p)) is not None)
        probes = (Probe("", PARAMETER, None, numbers) for numbers in held)
        if bad := next((p for p in probes if has_nan(p) or has_infinity(p)), None):
            sentences.append(
                f"{type(optimizer).__name__} also trains a parameter of shape {list(bad.shape)} "
                f"that is in no attached module, and it holds {word(bad)}: the fault may be older."
            )
    return sentences


def _contained_nans(call: Call, contained: set[str]) -> list[str]:
    outputs = (probe for child in call.children for probe in child.outputs)
    return [probe.name for probe in outputs if probe.name in contained and has_nan(probe)]


def _blame_code_between(call: Call, probe: Probe, first: Probe, tape: Tape) -> Verdict:
    """For a bad input that autograd saw being computed, which data is not."""
    roots = [root for root in tape.roots if not root.recomputed]
    before = roots[: roots.index(call)][-1:] if call in roots else []
    after = "".join(f"after {who(root.site)} and " for root in before)
    summary = (
        f"code outside the modules, {after}before {who(call.site)}, "
        f"put {word(probe)} into {input_name(probe)}."
    )
    cause = "nan" if has_nan(probe) else "overflow"
    verdict = Verdict("input", "forward", cause, summary, probe, first.position, call)
    verdict.details.append("That code made it, or passed it on from the data.")
    verdict.details.append(f"It first showed in {first.name}.")
    verdict.others += [output for root in before for output in root.outputs]
    return verdict


def _blame_data(call: Call, probe: Probe, first: Probe) -> Verdict:
    name = input_name(probe)
    # What needs a gradient was computed: in a pipeline, by the stage on another rank.
    cause = "received" if probe.live and in_a_group() else "data"
    summary = f"the input data is to blame: {name} held {word(probe)} before the model ran."
    details = [f"It first showed in {first.name}."]
    if others := [input_name(p) for p in call.inputs if p is not probe and has_nan(p)]:
        details.append(f"There is NaN in {listed(others)} too.")
    return Verdict("input", "forward", cause, summary, probe, first.position, call, None, details)


class _Walk:
    """Follows bad values back through the tree of calls. Each move goes to an earlier moment."""

    def __init__(
        self, tape: Tape, habitual: set[str], contained: set[str], maker: Call | None
    ) -> None:
        self._roots = [root for root in tape.roots if not root.recomputed]
        # With infinities in the data itself, as after the log of silence, no pattern is a mask.
        data = (
            _main_input(maker.outermost()) if maker and "Softmax" not in maker.site.kind else None
        )
        # Nor is it one if it has spoiled the loss.
        self._no_masks = maker is None or (data is not None and has_infinity(data))
        self._habitual = habitual
        excused = {p for p in tape.probes if p.name in contained} - tape.results()
        self._tainted = dict.fromkeys(excused, False)
        self._habitual_memory = {
            probe.tensor.data_ptr()
            for probe in tape.probes
            if probe.name in habitual and probe.tensor is not None
        }

    def origin(self, call: Call) -> tuple[Call, Probe | None, Call | None]:
        """The call to blame; a bad input, and the child that got it, if its own code made that."""
        from_output = True
        child, child_input = None, None
        while True:
            tainted = [probe for probe in call.inputs if self.is_tainted(probe)]
            passed_on = (probe for probe in tainted if _share_memory(probe, child_input))
            bad_input = next(passed_on, tainted[0] if tainted else None)
            if bad_input is None:
                inner = self.last_tainted(call.children) if from_output else None
                if inner is None:
                    return (call, None, None) if from_output else (call, child_input, child)
                call = inner
                continue
            parent = call.outer
            siblings = parent.children if parent else self._roots
            before = siblings[: siblings.index(call)] if call in siblings else []
            if (producer := self.last_tainted(before)) is not None:
                call, from_output = producer, True
            elif parent is None:
                return call, bad_input, None
            else:
                child, child_input = call, bad_input
                call, from_output = parent, False

    def last_tainted(self, calls: list[Call]) -> Call | None:
        return next((c for c in reversed(calls) if any(map(self.is_tainted, c.outputs))), None)

    def is_tainted(self, probe: Probe) -> bool:
        if probe not in self._tainted:
            bad = has_nan(probe) or (has_infinity(probe) and not self._is_mask(probe))
            self._tainted[probe] = bad
        return self._tainted[probe]

    def _is_mask(self, probe: Probe) -> bool:
        """Whether its infinities look deliberate: all negative, and usual there or in a pattern."""
        if not _readable(probe):
            return probe.name in self._habitual
        if _has_positive_infinity(probe) or probe.shape.numel() == 1:
            return False
        if probe.tensor.data_ptr() in self._habitual_memory:
            return True
        beside = probe.role == INPUT and probe.call and probe is not _main_input(probe.call)
        if beside and not probe.live:
            return True
        additive = bool((_wide(probe).nan_to_num(neginf=0.0) == 0).all())
        return not self._no_masks and (additive or _has_masked_row(probe))


def _is_gone(probe: Probe) -> bool:
    return probe.tensor is not None and is_freed(probe.tensor)


def _share_memory(a: Probe, b: Probe | None) -> bool:
    if b is None or a.tensor is None or b.tensor is None:
        return False
    return bool(a.tensor.data_ptr() == b.tensor.data_ptr())


def _main_input(call: Call) -> Probe | None:
    return call.inputs[0] if call.inputs else None


def _spoiled_state(call: Call, habitual: set[str]) -> Probe | None:
    """A bad parameter of the module, or of a child that it uses without calling."""
    called = {child.site.module() for child in call.children}
    for name, tensor in _parameters(call.site.module(), call.site.scope, called):
        if (numbers := numbers_of(tensor)) is not None:
            probe = Probe(name, PARAMETER, None, numbers)
            if has_nan(probe) or (name not in habitual and has_infinity(probe)):
                return probe
    return None


def _parameters(module: Any, scope: str, skipped: set[Any]) -> Iterator[tuple[str, Any]]:
    if module is not None and module not in skipped:
        skipped.add(module)
        yield from module.named_parameters(scope.removesuffix("."), recurse=False)
        if not module.training or not hasattr(module, "running_mean"):  # else it has written them
            buffers = module.named_buffers(scope.removesuffix("."), recurse=False)
            yield from (item for item in buffers if item[1].isnan().any())
        for name, child in module.named_children():
            yield from _parameters(child, f"{scope}{name}.", skipped)


def _is_infinite_gradient(probe: Probe) -> bool:
    if probe.role != PARAMETER_GRADIENT:
        return has_infinity(probe)
    # It was not held, and a norm overflows long before its elements do.
    total = probe.node.variable.grad if hasattr(probe.node, "variable") else None
    numbers = None if total is None else numbers_of(total)
    return numbers is None or not bool(numbers.isfinite().all())


def _readable(probe: Probe) -> bool:
    if probe.tensor is None or not (probe.dtype.is_floating_point or probe.dtype.is_complex):
        return False
    # An in-place activation overwrites its input, and what was bad in it stays bad.
    in_place = probe.norm is None and probe.call is not None
    in_place = in_place and getattr(probe.call.site.module(), "inplace", False)  # type: ignore[union-attr]
    return probe.intact or (in_place and not is_freed(probe.tensor))


def _wide(probe: Probe) -> Any:
    tensor = probe.tensor
    return (
        tensor.abs() if tensor.is_complex() else tensor.float() if tensor.itemsize < 2 else tensor
    )


def _has_positive_infinity(probe: Probe) -> bool:
    return bool(_wide(probe).isposinf().any())


def _has_masked_row(probe: Probe) -> bool:
    return probe.shape.numel() > 1 and bool(_wide(probe).isneginf().all(-1).any())
