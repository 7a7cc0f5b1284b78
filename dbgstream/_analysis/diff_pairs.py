"""Which tensor of one run is which of the other."""

from collections.abc import Mapping
from dataclasses import replace

from .._core.errors import InvalidArgument
from .._core.patterns import check_pattern, matcher
from .diff_keys import Catalog, Partners
from .diff_onnx import exported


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
    renamed = {key: key._replace(name=_rename(key.name, renames)) for key in a.seen}
    claimed = {new for key, new in renamed.items() if new != key}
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
    )
    rest_b = Catalog({k: event for k, event in b.seen.items() if k not in taken}, b.declared)
    for module, nodes in exported(rest_a, rest_b).items():
        partners[original[module]] = nodes
    # Of the modules that end in one node, the innermost returns first and gets it.
    for module, nodes in exported(rest_b, rest_a).items():
        for node in nodes:
            partners.setdefault(original[node], (module,))
    return partners


def _rename(name: str, renames: Mapping[str, str]) -> str:
    if name in renames:
        return renames[name]
    for ours, theirs in renames.items():
        if matcher(ours)(name):
            head, _, tail = ours.partition("*")
            return theirs.replace("*", name[len(head) : len(name) - len(tail)])
    return name
