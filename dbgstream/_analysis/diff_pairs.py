"""Which tensor of one run is which of the other."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from .._core.arrays import Shape
from .._core.errors import InvalidArgument
from .._core.events import IDENTITY, Name, TensorEvent
from .._core.patterns import check_pattern, matcher


class Key(NamedTuple):
    name: str
    slot: int
    op: str

    @property
    def label(self) -> str:
        if self.op != IDENTITY:
            return f"{self.name}:{self.slot}:{self.op}"
        return f"{self.name}:{self.slot}" if self.slot else self.name


def key_of(item: TensorEvent | Name) -> Key:
    return Key(item.name, item.slot, item.op)


class Catalog(NamedTuple):
    """One side: the shape of each key with events, in order of execution, and all it declared."""

    shapes: Mapping[Key, Shape]
    declared: Sequence[Name]


# The keys of B whose events, one key after the other, go with those of a key of A. There are
# several, or several keys of A share them, when a module is called more than once.
Partners = dict[Key, tuple[Key, ...]]

_REPEATED_CALL = re.compile(r"_\d+(?=\.|$)")
_ROOT = "output"


def check_renames(renames: Mapping[str, str]) -> None:
    for ours, theirs in renames.items():
        check_pattern(ours)
        check_pattern(theirs)
        if ours.count("*") > 1 or ours.count("*") != theirs.count("*"):
            raise InvalidArgument(
                f"cannot pair {ours!r} with {theirs!r}: give two names, or one * in each"
            )


def pair(a: Catalog, b: Catalog, renames: Mapping[str, str]) -> Partners:
    """By the user's renames, then by equal names, then between PyTorch and ONNX."""
    renamed = {key: key._replace(name=_rename(key.name, renames)) for key in a.shapes}
    claimed = {new for key, new in renamed.items() if new != key}
    partners: Partners = {
        key: (new,)
        for key, new in renamed.items()
        if new in b.shapes and (new != key or new not in claimed)
    }
    taken = {keys[0] for keys in partners.values()}
    original = {new: key for key, new in renamed.items() if key not in partners}
    rest_a = Catalog(
        {new: a.shapes[key] for new, key in original.items()},
        [
            Name(_rename(name.name, renames), name.slot, name.op, kind=name.kind)
            for name in a.declared
        ],
    )
    rest_b = Catalog({k: shape for k, shape in b.shapes.items() if k not in taken}, b.declared)
    for module, nodes in _exported(rest_a, rest_b).items():
        partners[original[module]] = nodes
    # Of the modules that end in one node, the innermost comes last and gets it.
    for module, nodes in _exported(rest_b, rest_a).items():
        partners.update({original[node]: (module,) for node in nodes})
    return partners


def _rename(name: str, renames: Mapping[str, str]) -> str:
    if name in renames:
        return renames[name]
    for ours, theirs in renames.items():
        if matcher(ours)(name):
            head, _, tail = ours.partition("*")
            return theirs.replace("*", name[len(head) : len(name) - len(tail)])
    return name


def _exported(torch: Catalog, onnx: Catalog) -> Partners:
    """Pairs each module's output with the last ONNX node in each of its calls."""
    outputs: dict[str, list[Key]] = {}
    for key in torch.shapes:
        if not key.name.startswith("/") and not key.name.endswith("/grad"):
            outputs.setdefault(key.name.partition("/")[0], []).append(key)
    known = {*outputs, *(name.name.partition("/")[0] for name in torch.declared)}
    calls: dict[str, list[Key]] = {}
    for scope, node in _last_nodes(onnx.declared).items():
        # The second call of `relu` is `relu_1`, unless a module has that name itself.
        spellings = (scope, re.sub(r"_\d+$", "", scope), _REPEATED_CALL.sub("", scope))
        calls.setdefault(next(filter(known.__contains__, spellings), scope), []).append(node)
    _move_folded(calls, outputs, torch.declared, onnx.declared)
    partners: Partners = {}
    for module, nodes in calls.items():
        # With a call unwatched, the rest would be compared with the wrong ones.
        if all(node in onnx.shapes for node in nodes):
            leaves = outputs.get(module, [])
            leaf = next((k for k in leaves if torch.shapes[k] == onnx.shapes[nodes[0]]), None)
            if leaf:
                partners[leaf] = tuple(nodes)
    return partners


def _last_nodes(declared: Iterable[Name]) -> dict[str, Key]:
    """By module path. A declared node counts even if unwatched: an earlier one is no stand-in."""
    last: dict[str, Key] = {}
    for name in declared:
        if name.name.startswith("/") and not name.slot and name.op == IDENTITY:
            *scopes, node = name.name[1:].split("/")
            if not node.startswith("Constant"):
                last.update(dict.fromkeys([_ROOT, *_module_paths(scopes)], key_of(name)))
    return last


def _module_paths(scopes: Sequence[str]) -> list[str]:
    """The exporter spells the child `block.0` of a Sequential as `/block/block.0`."""
    paths: list[str] = []
    for outer, scope in pairwise(["", *scopes]):
        if not paths:
            paths.append(scope)
        elif scope.startswith(f"{(called := _REPEATED_CALL.sub('', outer))}."):
            paths.append(paths[-1] + scope.removeprefix(called))
        else:
            paths.append(f"{paths[-1]}.{scope}")
    return paths


def _move_folded(
    calls: dict[str, list[Key]],
    outputs: Mapping[str, list[Key]],
    modules: Sequence[Name],
    nodes: Sequence[Name],
) -> None:
    """The exporter folds a batch norm into the convolution before it, under the latter's name."""
    kinds = {
        name.name: name.kind
        for name in modules
        if not name.name.endswith(("weight", "bias", "/grad"))
    }
    convolutions = {key_of(name) for name in nodes if name.kind == "Conv"}
    layers = [name for name, kind in kinds.items() if "Conv" in kind or "BatchNorm" in kind]
    # By order of execution where both were watched, and else by order of declaration.
    watched = [name for name in outputs if name in kinds]
    for before, module in [*pairwise(watched), *pairwise(layers)]:
        folded = "BatchNorm" in kinds.get(module, "") and module not in calls
        if folded and before in calls and calls[before][0] in convolutions:
            calls[module] = calls.pop(before)
