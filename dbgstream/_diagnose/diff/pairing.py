"""Which tensor of one run is which of the other.

Between PyTorch and ONNX, shapes must agree, and where several tensors fit, statistics decide. If
that leaves one output of the graph and one of the model, not counting a scalar such as the loss,
they are paired whatever their shapes. A module that is called again takes the nodes of its later
calls in turn, and a batch norm takes the convolution that it was folded into.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from ..._core.errors import InvalidArgument
from ..._core.patterns import check_pattern, matcher
from ..._core.refs import TensorRef, is_gradient
from .keys import ROOT, Catalog, Pairing, Partners, module_outputs
from .onnx_dynamo import by_results, keeps_its_name
from .onnx_torchscript import by_node_names


def check_renames(renames: Mapping[str, str]) -> None:
    for ours, theirs in renames.items():
        check_pattern(ours)
        check_pattern(theirs)
        if ours.count("*") > 1 or ours.count("*") != theirs.count("*"):
            raise InvalidArgument(
                f"cannot pair {ours!r} with {theirs!r}: give two names, or one * in each"
            )


def pair(a: Catalog, b: Catalog, renames: Mapping[str, str]) -> Pairing:
    """By the user's renames, then by equal names, then between PyTorch and ONNX."""
    renamed = {key: key._replace(name=_rename(key.name, renames)) for key in a.seen}
    claimed = {new for key, new in renamed.items() if new != key}
    claimed |= _false_matches(a, b) | _false_matches(b, a)
    partners: Partners = {
        key: (new,)
        for key, new in renamed.items()
        if new in b.seen and (new != key or new not in claimed)
    }
    taken = {keys[0] for keys in partners.values()}
    original = {new: key for key, new in renamed.items() if key not in partners}
    rest_a = Catalog(
        {new: a.seen[key] for new, key in original.items()},
        [replace(name, name=_rename(name.name, renames)) for name in a.declared],
        Counter({new: a.calls[key] for new, key in original.items()}),
        a.modules,
    )
    rest_b = b._replace(seen={k: event for k, event in b.seen.items() if k not in taken})
    into_b, into_a = _exported(rest_a, rest_b), _exported(rest_b, rest_a)
    for module, nodes in into_b.items():
        partners[original[module]] = nodes
    # Of the modules that end in one node, the innermost returns first and gets it.
    in_turn: Partners = {}
    for module, nodes in into_a.items():
        for node in nodes:
            in_turn.setdefault(original[node], (module,))
    everything = in_turn | partners
    outputs: set[TensorRef] = set()
    if into_b and _graph_outputs(b) <= set(chain.from_iterable(everything.values())):
        ends = _graph_outputs(b)
        outputs = {key for key, nodes in everything.items() if ends.intersection(nodes)}
    elif into_a and _graph_outputs(a) <= everything.keys():
        outputs = _graph_outputs(a)
    return Pairing(everything, in_turn.keys() - partners.keys(), outputs)


def _exported(torch: Catalog, onnx: Catalog) -> Partners:
    if torch.modules:  # both are exports
        return {}
    partners = by_results(torch, onnx) if onnx.modules else by_node_names(torch, onnx)
    return partners | _last_result(torch, onnx, partners) if partners else partners


def _graph_outputs(onnx: Catalog) -> set[TensorRef]:
    if onnx.modules:
        return {TensorRef(name) for call in onnx.modules.get("", [])[:1] for name in call}
    consumed = {source for name in onnx.declared for source in name.inputs}
    computed = (name.name for name in onnx.declared if name.inputs)
    return {
        TensorRef(name) for name in computed if name not in consumed and not name.startswith("/")
    }


def _last_result(torch: Catalog, onnx: Catalog, partners: Partners) -> Partners:
    """Pairing goes by shape, which would let an export with a wrongly shaped output pass."""
    leaves = module_outputs(torch).get(ROOT, [])
    taken = {key for leaf in leaves for key in partners.get(leaf, ())}
    # A scalar is a loss, which exports usually leave out.
    ours = [leaf for leaf in leaves if leaf not in partners and torch.seen[leaf].shape]
    theirs = _graph_outputs(onnx) - taken
    if len(ours) == len(theirs) == 1 and theirs <= onnx.seen.keys():
        return {ours[0]: tuple(theirs)}
    return {}


def _false_matches(torch: Catalog, onnx: Catalog) -> set[TensorRef]:
    """The keys that mean one tensor in PyTorch and another in its export."""
    # Any other side, such as an optimized copy of the export, declares no gradients.
    if onnx.modules and any(is_gradient(name.name) for name in torch.declared):
        return {key for key in onnx.seen if not keeps_its_name(key.name, onnx)}
    return set()


def _rename(name: str, renames: Mapping[str, str]) -> str:
    if name in renames:
        return renames[name]
    for ours, theirs in renames.items():
        if matcher(ours)(name):
            head, _, tail = ours.partition("*")
            return theirs.replace("*", name[len(head) : len(name) - len(tail)])
    return name
