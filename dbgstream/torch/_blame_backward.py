"""From the first bad gradient to the op that made it, through autograd's graph.

The suspects are the ops between that gradient and the healthy ones before it. Each belongs to the
innermost call during which its node was made.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ._blame import Verdict, has_nan, who, word
from ._sites import GRAD, Call
from ._tape import GRADIENT, Probe, Tape

# Ops whose derivative is infinite or undefined at some finite input.
_SINGULAR = re.compile(
    r"Sqrt|Rsqrt|Pow|Log(?!Softmax|Sigmoid)|Xlogy|Div|Reciprocal|Exp(?!and)|Linalg|Norm|Std|"
    r"Acos|Asin|Atan[2h]|Tan(?!h)|Cdist|Pdist|Dist|Hypot|Angle|Prod|Cumprod|Erfinv|Lgamma|Digamma"
)
# Ops that only move or add up the gradient that they are given.
_PASSIVE = re.compile(
    r"(Add|Sub|Neg|Sum|Mean|View|UnsafeView|Reshape|ReshapeAlias|T|Transpose|Permute|Expand|Clone|"
    r"Alias|Slice|Select|Split|SplitWithSizes|Unbind|Cat|Stack|Squeeze|Unsqueeze|AsStrided|Relu|"
    r"MaskedFill|Where)Backward"
)
# Functions that PyTorch itself puts around modules.
_PLUMBING = re.compile("CheckpointFunction|RegisterPostBackward|_DDPSink|_FromTorch|_ToTorch")
_PASSIVE_RISK, _USUAL_RISK, _SINGULAR_RISK, _CUSTOM_RISK = range(4)


def blame_gradient(first: Probe, tape: Tape) -> Verdict:
    earlier = [p for p in tape.probes if p.role == GRADIENT and p.position < first.position]
    # An earlier NaN is one that used to be discarded, and the trail leads through it.
    healthy = {probe.node for probe in earlier if not has_nan(probe)}
    suspects = _suspects(first.node, tape.graphs, healthy)
    suspects.sort(key=lambda node: (-_risk(node), -node._sequence_nr()))
    calls = _calls(tape, [first, *earlier])
    cause = "nan" if has_nan(first) else "overflow"
    verdict = Verdict("loss", "backward", cause, "", first, first.position)
    if first.hooked:
        owner = first.name.removesuffix(GRAD)
        verdict.call = first.call or next(
            (c for c in calls if any(slot.name == owner for slot in c.site.slots)), None
        )
        verdict.module = owner
        verdict.details.append(f"It was one of the job's own gradient hooks on {owner}.")
    elif suspects:
        verdict.call = _owner(suspects[0], calls)
        equals = [node for node in suspects if _risk(node) == _risk(suspects[0])]
        ours = [node.name() for node in equals if _owner(node, calls) is verdict.call]
        verdict.details.append(f"The likeliest op is {' or '.join(list(dict.fromkeys(ours))[:3])}.")
        rivals = {_owner(node, calls) for node in equals} - {verdict.call}
        if rivals:
            also = sorted({call.site.name if call else "the loss" for call in rivals})
            verdict.details.append(f"The same gradient also comes from {', '.join(also[:5])}.")
    made = f"made {word(first)} from finite gradients."
    verdict.summary = f"the code after the model, which computes the loss, {made}"
    if verdict.call is not None:
        verdict.site = site = verdict.call.site
        verdict.module, verdict.summary = site.name, f"{who(site)} {made}"
        names = {probe.name + GRAD for probe in verdict.call.outputs} | {site.name + GRAD}
        incoming = {p.name: p for p in earlier if p.name in names and _within(p.call, verdict.call)}
        verdict.others += incoming.values()
    elif verdict.module != "loss":
        verdict.summary = f"a hook on {verdict.module} {made}"
    return verdict


def _suspects(target: Any, graphs: list[Any], healthy: set[Any]) -> list[Any]:
    consumers = defaultdict(list)
    pending, visited = list(graphs), set(graphs)
    while pending:
        node = pending.pop()
        for source, _ in node.next_functions:
            if source is not None:
                consumers[source].append(node)
                if source not in visited:
                    visited.add(source)
                    pending.append(source)
    suspects: dict[Any, None] = {}
    pending = list(consumers[target])
    while pending:
        node = pending.pop()
        if node not in suspects:
            suspects[node] = None
            if node not in healthy:
                pending += consumers[node]
    return list(suspects)


def _risk(node: Any) -> int:
    name = node.name()
    if _PASSIVE.match(name) or _PLUMBING.match(name):
        return _PASSIVE_RISK
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return _CUSTOM_RISK
    return _SINGULAR_RISK if _SINGULAR.match(name) else _USUAL_RISK


def _calls(tape: Tape, probes: list[Probe]) -> list[Call]:
    """Every call that may own a node, parents first. Some are older than the tape."""
    roots = dict.fromkeys(tape.roots)
    roots.update((probe.call.outermost(), None) for probe in probes if probe.call)
    # Recomputation on an accelerator's thread numbers its nodes on its own, so it is asked last.
    inside = next((probe.call.recomputed for probe in reversed(probes) if probe.call), False)
    ordered = sorted(roots, key=lambda root: root.recomputed == inside)
    return [call for root in ordered for call in _tree(root)]


def _tree(call: Call) -> Iterator[Call]:
    yield call
    for child in call.children:
        yield from _tree(child)


def _owner(node: Any, calls: list[Call]) -> Call | None:
    number = node._sequence_nr()
    return next((c for c in reversed(calls) if c.first_node <= number < c.last_node), None)


def _within(call: Call | None, outer: Call) -> bool:
    while call is not None and call is not outer:
        call = call.outer
    return call is not None
