"""Pairs PyTorch's module names with a `dynamo=True` export, which says what modules return."""

import re
from itertools import product

from ..._core.events import TensorEvent
from ..._core.refs import TensorRef
from .distance import error_between
from .keys import ROOT, Catalog, Partners, module_outputs

# Modules that return their input, and so leave no node without having been folded.
_IDLE = re.compile("Drop|Identity")


def by_results(torch: Catalog, onnx: Catalog) -> Partners:
    """Pairs each leaf of a module's output with one of the results of each of its calls."""
    declared = {name.name for name in onnx.declared}
    outputs = module_outputs(torch)
    folded = _folded(torch, onnx, outputs)
    partners: Partners = {}
    for module, leaves in outputs.items():
        calls = [
            [TensorRef(name) for name in call if name in declared]
            for call in onnx.modules.get(_path(module), ())
        ]
        calls = list(filter(None, calls))
        # With a result unwatched, the module could be compared with a wrong one.
        if calls and all(key in onnx.seen for call in calls for key in call):
            sure = [k for k in leaves if k not in folded and torch.calls[k] == len(calls)]
            partners |= _assign(sure, calls, torch, onnx)
    return partners


def keeps_its_name(name: str, onnx: Catalog) -> bool:
    """Whether an ONNX tensor is the PyTorch tensor of that name.

    Only parameters are: `linear` is the first Linear to run, whatever its name. And a module
    that left no node has had something folded into its parameters.
    """
    owner, dot, _ = name.rpartition(".")
    return bool(dot) and owner in onnx.modules


def _path(module: str) -> str:
    return "" if module == ROOT else module


def _folded(torch: Catalog, onnx: Catalog, outputs: dict[str, list[TensorRef]]) -> set[TensorRef]:
    """The outputs that a module without nodes computed, also as its parents hand them on."""
    idle = {name.name for name in torch.declared if _IDLE.search(name.kind)}
    module_of = {leaf: m for m, leaves in outputs.items() if m not in idle for leaf in leaves}
    makers: dict[object, str] = {}
    return {
        key
        for key, event in torch.seen.items()
        if key in module_of
        and _path(makers.setdefault(_fingerprint(event), module_of[key])) not in onnx.modules
    }


def _fingerprint(event: TensorEvent) -> object:
    return event.shape, event.stats


def _assign(
    leaves: list[TensorRef], calls: list[list[TensorRef]], torch: Catalog, onnx: Catalog
) -> Partners:
    """Statistics choose among the first call's results, and later calls follow suit."""
    fitting = sorted(
        (error_between(torch.seen[leaf], onnx.seen[result]), -place, leaf)
        for leaf, (place, result) in product(leaves, enumerate(calls[0]))
        if torch.seen[leaf].shape == onnx.seen[result].shape
    )
    partners: Partners = {}
    taken: dict[int, object] = {}
    for _, place, leaf in fitting:
        ours = _fingerprint(torch.seen[leaf])
        # A module may return one tensor twice.
        if leaf not in partners and taken.setdefault(place, ours) == ours:
            alike = all(len(call) == len(calls[0]) for call in calls)
            partners[leaf] = tuple(call[-place] for call in (calls if alike else calls[:1]))
    return partners
