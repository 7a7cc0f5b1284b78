"""Pairs PyTorch's module names with a `dynamo=False` export, whose nodes bear module paths."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, pairwise

from ..._core.events import IDENTITY, Name, TensorEvent
from ..._core.refs import TensorRef, is_gradient
from .distance import error_between
from .keys import ROOT, Catalog, Partners, module_outputs

_REPEATED_CALL = re.compile(r"_\d+(?=\.|$)")


def by_node_names(torch: Catalog, onnx: Catalog) -> Partners:
    """Pairs each module's output with the last ONNX node in each of its calls."""
    outputs = module_outputs(torch)
    known = {*outputs, *(name.name.partition("/")[0] for name in torch.declared)}
    calls: dict[str, list[TensorRef]] = {}
    for scope, node in _last_nodes(onnx.declared).items():
        # The second call of `relu` is `relu_1`, unless a module has that name itself.
        spellings = (scope, re.sub(r"_\d+$", "", scope), _REPEATED_CALL.sub("", scope))
        calls.setdefault(next(filter(known.__contains__, spellings), scope), []).append(node)
    _move_folded(calls, outputs, torch.declared, onnx.declared)
    ends = _Ends(onnx, [torch.seen[key] for key in outputs.get(ROOT, ())])
    partners: Partners = {}
    for module, leaves in outputs.items():
        nodes = calls.get(module, [])
        for leaf in leaves:
            found = ends.choose(torch.seen[leaf], nodes)
            if found:
                partners[leaf] = found
                # Only one leaf can be the last node, but each may be an output of the graph.
                nodes = []
    return partners


class _Ends:
    """The outputs of an ONNX graph. Their names, which the user chose, hide their modules."""

    def __init__(self, onnx: Catalog, results: Sequence[TensorEvent]) -> None:
        self._seen = onnx.seen
        self._results = [(event.shape, event.stats) for event in results]
        self._after: dict[str, list[TensorRef]] = {}
        for name in onnx.declared:
            for source in name.inputs:
                if source.startswith("/") and not name.name.startswith("/"):
                    self._after.setdefault(source, []).append(TensorRef.of(name))
        self._all = list(dict.fromkeys(chain.from_iterable(self._after.values())))

    def choose(self, output: TensorEvent, calls: Sequence[TensorRef]) -> tuple[TensorRef, ...]:
        """The nodes for a module's output, given the last node that bears each call's path."""
        following = self._after.get(calls[-1].name, []) if calls else []
        # With a node unwatched, the module would be compared with a wrong one.
        if not all(key in self._seen for key in (*calls, *following)):
            return ()
        if len(calls) > 1:
            sure = calls[:-1] if following else calls
            return tuple(sure) if self._seen[sure[0]].shape == output.shape else ()
        returned = (output.shape, output.stats) in self._results
        fitting = [
            key
            for key in (*calls, *(self._all if returned else following))
            if key in self._seen and self._seen[key].shape == output.shape
        ]
        fitting.sort(key=lambda key: error_between(output, self._seen[key]))
        return tuple(fitting[:1])


def _last_nodes(declared: Iterable[Name]) -> dict[str, TensorRef]:
    """By module path. A declared node counts even if unwatched: an earlier one is no stand-in."""
    last: dict[str, TensorRef] = {}
    for name in declared:
        if name.name.startswith("/") and not name.slot and name.op == IDENTITY:
            *scopes, node = name.name[1:].split("/")
            if not node.startswith("Constant"):
                last.update(dict.fromkeys(_module_paths(scopes), TensorRef.of(name)))
    return last


def _module_paths(scopes: Sequence[str]) -> list[str]:
    """The exporter spells the child `block.0` of a Sequential as `/block/block.0`."""
    paths: list[str] = []
    for outer, scope in pairwise(["", *scopes]):
        called = _REPEATED_CALL.sub("", outer)
        if not paths:
            paths.append(scope)
        elif scope.startswith(f"{called}."):
            paths.append(paths[-1] + scope.removeprefix(called))
        else:
            paths.append(f"{paths[-1]}.{scope}")
    return paths


def _move_folded(
    calls: dict[str, list[TensorRef]],
    outputs: Mapping[str, list[TensorRef]],
    modules: Sequence[Name],
    nodes: Sequence[Name],
) -> None:
    """The exporter folds a batch norm into the convolution before it, under the latter's name."""
    kinds = {
        name.name: name.kind
        for name in modules
        if not name.name.endswith(("weight", "bias")) and not is_gradient(name.name)
    }
    convolutions = {TensorRef.of(name) for name in nodes if name.kind == "Conv"}
    layers = [name for name, kind in kinds.items() if "Conv" in kind or "BatchNorm" in kind]
    # By order of execution where both were watched, and else by order of declaration.
    watched = [name for name in outputs if name in kinds]
    for before, module in [*pairwise(watched), *pairwise(layers)]:
        folded = "BatchNorm" in kinds.get(module, "") and module not in calls
        if folded and before in calls and calls[before][0] in convolutions:
            calls[module] = calls[before]
            # The convolution's own result is gone, also for the modules that ended in it.
            for other in [name for name, nodes in calls.items() if nodes == calls[module]]:
                if not f"{module}.".startswith(f"{other}."):
                    del calls[other]
