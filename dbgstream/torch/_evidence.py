"""A verdict as a report with tensors: writing it up, sending it, and loading it to replay."""

import bisect
import inspect
import itertools
import math
import os
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from .._core import limits
from .._core.errors import Error, NotFound, Unsupported
from .._core.events import EVIDENCE
from .._core.finding import Exhibit, Finding
from .._core.frameworks import to_array
from .._core.source import Source
from .._core.stats import summarize
from ._blame import Verdict, input_name
from ._harmless import log
from ._leaves import numbers_of
from ._silence import listed
from ._sites import GRAD, Site
from ._tape import INPUT, PARAMETER, Probe, Tape
from ._values import to_torch

if TYPE_CHECKING:
    from .._publish import SyncPublisher

History = deque[tuple[int, dict[str, float]]]

EVIDENCE_BYTES = limits.GIB
SENDING_SECONDS = 60
STALL_SECONDS = 10
_PARAMETERS = 1000
_EXAMINED_BYTES = 4 * limits.GIB  # a whole model can be to blame, and the job waits
_TEXT = 1000
_DIVERGED = 1000
_TORCH = os.path.dirname(torch.__file__)


@dataclass(frozen=True)
class Case:
    finding: Finding
    values: dict[str, Any]  # host copies, the most needed first

    def with_detail(self, detail: str) -> "Case":
        details = (*self.finding.details, detail)
        return Case(replace(self.finding, details=details), self.values)


def build_case(verdict: Verdict, step: int, tape: Tape, history: History) -> Case:
    values: dict[str, Any] = {}
    details = list(verdict.details)
    # The rank where the fault began has the evidence; a thousand others need send none.
    room = 0 if verdict.cause == "received" else EVIDENCE_BYTES

    def exhibit(probe: Probe) -> Exhibit:
        nonlocal room
        name = _name(probe)
        dtype, stats = str(probe.dtype).removeprefix("torch."), None
        if probe.tensor is not None:
            try:
                array = to_array(probe.tensor)[1]
            except Unsupported:
                return Exhibit(name, dtype, tuple(probe.shape), None)
            stats = summarize(array)
            if name not in values and array.nbytes <= room:
                values[name] = array.copy()
                room -= array.nbytes
                if not probe.intact:
                    details.append(f"{name} had been changed in place by the time it was saved.")
        return Exhibit(name, dtype, tuple(probe.shape), stats)

    call, site, first = verdict.call, verdict.site, verdict.first
    if first.tensor is None and hasattr(first.node, "variable"):
        _hold_accumulated(first)
    inputs = tuple(map(exhibit, call.inputs if call else ()))
    others = list(verdict.others)
    root = call.outermost() if call else None
    if root is None or root.recomputed:
        root = next((root for root in reversed(tape.roots) if not root.recomputed), None)
    if root is not None and root is not call:
        others += root.inputs
    evidence = tuple(map(exhibit, others))
    tensor = exhibit(first)
    parameters = tuple(map(exhibit, _state_of(site)))
    if call and any(probe.tensor is None for probe in call.inputs):
        details.append("Inputs that were not kept need a larger keep_bytes.")
    if root is not None and root.number:
        details.append(f"It was call {root.number + 1} of the model since the step last advanced.")
    if root is not None and not getattr(root.site.module(), "training", True):
        details.append("The model was in eval mode.")
    losses = [norms["loss"] for number, norms in history if number != step and "loss" in norms]
    if losses and losses[-1] > _DIVERGED * min(losses) > 0:
        details.append(
            f"The loss had already grown from {min(losses):.3g} to {losses[-1]:.3g}: "
            "training was diverging, as it does when the learning rate is too high."
        )
    elsewhere = call is None or call.caller[0].startswith(_TORCH)
    finding = Finding(
        *(verdict.module, verdict.pass_, _name(first), step, verdict.cause, verdict.summary),
        iteration=call.number if call else None,
        position=verdict.position,
        kind=site.kind if site else "",
        source="" if verdict.pass_ == "update" else _source(site),
        called_from="" if elsewhere or call is None else "{}:{}".format(*call.caller),
        op=EVIDENCE,
        details=tuple(details),
        tensor=tensor,
        inputs=inputs,
        parameters=parameters,
        evidence=evidence,
        arguments=_arguments(call.arguments) if call else {},
        run_up=_run_up(verdict, step, history),
    )
    return Case(finding, values)


def send_case(case: Case, publisher: "SyncPublisher") -> None:
    """Sends one tensor at a time, so that none is dropped for want of room, and the report last."""
    finding = replace(case.finding, run=publisher.run, rank=publisher.rank)
    saved = []
    deadline = time.monotonic() + SENDING_SECONDS
    listening = _drained(publisher, list(publisher.urls))
    for name, array in case.values.items():
        dropped = {url: publisher.counters(url).dropped for url in listening}
        publisher.tap(name, array, op=EVIDENCE, step=finding.step, gated=False)
        listening = _drained(publisher, listening) if time.monotonic() < deadline else []
        if any(publisher.counters(url).dropped == dropped[url] for url in listening):
            saved.append(name)

    def marked(exhibits: tuple[Exhibit, ...]) -> tuple[Exhibit, ...]:
        return tuple(replace(item, saved=item.name in saved) for item in exhibits)

    everything = (*finding.inputs, *finding.evidence, *finding.parameters)
    unsaved = [item.name for item in everything if item.name not in saved]
    details = [f"Saved under the op {EVIDENCE}: {listed(saved)}."] if saved else []
    if unsaved and case.values:
        reason = "Too large to save, or lost" if listening else "No listener confirmed"
        details.append(f"{reason}: {listed(unsaved)}.")
    finding = replace(
        finding,
        details=(*finding.details, *details),
        tensor=marked((finding.tensor,))[0] if finding.tensor else None,
        inputs=marked(finding.inputs),
        parameters=marked(finding.parameters),
        evidence=marked(finding.evidence),
    )
    log.error("dbgstream trap: %s", finding)
    publisher.note("trap", finding.to_json(), step=finding.step)
    _drained(publisher, listening)  # the job may well be about to die


def load_evidence(
    source: Source, finding: Finding
) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
    """The blamed module's positional and keyword arguments, and its state dict, at the fault.

    Tensors are on the CPU. An argument that is neither a tensor, a plain value nor a container
    of those is None. Raises `NotFound` if the source lacks one of the tensors.
    """

    def load(name: str) -> Any:
        found = source.events(
            name=name, run=finding.run, rank=finding.rank, step=finding.step, op=finding.op
        )
        event = next(iter(list(found)), None)
        if event is None or event.value is None:
            reason = "it was not saved" if event is None else event.missing
            raise NotFound(f"the evidence {name} is not there: {reason}")
        return to_torch(event.value)

    def build(item: Any) -> Any:
        if not isinstance(item, dict):
            return [build(part) for part in item] if isinstance(item, list) else item
        ((kind, content),) = item.items()
        if kind == "dict":
            return {key: build(part) for key, part in content}
        builders = {"tensor": load, "tuple": lambda parts: tuple(build(parts)), "float": float}
        return builders[kind](content) if kind in builders else None

    if not finding.arguments:
        raise NotFound(f"no call was saved for the fault in {finding.module}")
    scope = f"{finding.module}."
    scoped = all(item.name.startswith(scope) for item in finding.parameters)
    state = {item.name[len(scope) * scoped :]: load(item.name) for item in finding.parameters}
    return build(finding.arguments["args"]), build(finding.arguments["kwargs"]), state


def _drained(publisher: "SyncPublisher", urls: list[str]) -> list[str]:
    """Waits for these URLs to take what is queued for them, and returns those that did."""
    deadline = time.monotonic() + STALL_SECONDS
    while urls and publisher.connected:
        done = [url for url in urls if not publisher.counters(url).queued_bytes]
        if done == urls or time.monotonic() > deadline:
            return done
        with suppress(Error):  # briefly, for it also waits for URLs that we have given up on
            publisher.flush(timeout=0.02)
    return []


def _name(probe: Probe) -> str:
    return input_name(probe) if probe.role == INPUT else probe.name


def _hold_accumulated(probe: Probe) -> None:
    gradient = probe.node.variable.grad
    if gradient is not None and (numbers := numbers_of(gradient)) is not None:
        probe.tensor, probe.shape, probe.version = numbers, numbers.shape, numbers._version


def _state_of(site: Site | None) -> list[Probe]:
    """Not `state_dict()`, which runs hooks, and under sharding may start a collective."""
    module = site.module() if site else None
    if site is None or module is None:
        return []
    scope = site.scope.removesuffix(".")
    tensors = dict(module.named_parameters(scope, remove_duplicate=False))
    for path, owner in module.named_modules(prefix=scope):
        for name, buffer in owner.named_buffers(path, recurse=False):
            if name.rpartition(".")[2] not in owner._non_persistent_buffers_set:
                tensors[name] = buffer
    numbers = ((name, numbers_of(tensor)) for name, tensor in list(tensors.items())[:_PARAMETERS])
    probes = [
        Probe(name, PARAMETER, None, tensor) for name, tensor in numbers if tensor is not None
    ]
    sizes = list(itertools.accumulate(probe.tensor.nbytes for probe in probes))
    for probe in probes[bisect.bisect(sizes, _EXAMINED_BYTES) + 1 :]:
        probe.tensor = None
    return probes


def _source(site: Site | None) -> str:
    module = site.module() if site else None
    forward = inspect.getattr_static(module, "forward", None)
    code = getattr(inspect.unwrap(forward) if callable(forward) else None, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""


def _arguments(arguments: Any) -> dict[str, Any]:
    def plain(item: Any) -> Any:
        if isinstance(item, Probe):
            return {"tensor": _name(item)}
        if isinstance(item, dict):
            keys = [key if isinstance(key, int | str) else str(key) for key in item]
            return {"dict": [[key, plain(v)] for key, v in zip(keys, item.values(), strict=True)]}
        if isinstance(item, tuple):
            return {"tuple": plain(list(item))}
        if isinstance(item, list):
            return [plain(part) for part in item]
        if isinstance(item, float) and not math.isfinite(item):
            return {"float": str(item)}
        if isinstance(item, type) or (isinstance(item, str) and len(item) > _TEXT):
            return {"object": getattr(item, "__name__", "str")}
        return item

    args, kwargs = arguments
    return {"args": plain(args), "kwargs": plain(kwargs)}


def _run_up(verdict: Verdict, step: int, history: History) -> dict[str, list[tuple[int, float]]]:
    """The norms, in earlier steps, of the tensors nearest the fault and of what grew most."""
    earlier = [(number, norms) for number, norms in history if number != step]
    if not earlier:
        return {}
    call, first = verdict.call, verdict.first
    names = ["loss"] if first.role == INPUT else ["loss", first.name]
    names += [probe.name for probe in call.outputs[:1]] if call else []
    if verdict.pass_ == "update":
        names.append(first.name + GRAD)
    elif verdict.pass_ == "backward" and verdict.site:
        names += [slot.name + GRAD for slot in verdict.site.slots[:1]]
    oldest, newest = earlier[0][1], earlier[-1][1]
    growth = {
        name: norm / oldest[name]
        for name, norm in newest.items()
        if 0 < oldest.get(name, 0) < math.inf and not math.isnan(norm)
    }
    names += [name for name in sorted(growth, key=growth.__getitem__)[-1:] if growth[name] > 10]
    series = {name: [(n, norms[name]) for n, norms in earlier if name in norms] for name in names}
    return {f"norm of {name}": points for name, points in series.items() if points}
