"""Names for the leaves of a step's arguments, as their users know them."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax.tree_util import GetAttrKey

Path = tuple[str, ...]


def leaves_with_paths(tree: Any) -> list[tuple[Path, Any]]:
    """As `jax.tree.leaves`. Inside `nnx.jit` a module is a flat list, which is named here."""
    nnx = sys.modules.get("flax.nnx")
    is_node = (lambda each: isinstance(each, nnx.NodeStates)) if nnx else None
    found: list[tuple[Path, Any]] = []
    for keys, leaf in jax.tree_util.tree_leaves_with_path(tree, is_leaf=is_node):
        if is_node and is_node(leaf):
            found += [((*_path(keys), name), each) for name, each in _named_in_module(nnx, leaf)]
        elif keys and keys[-1] in (GetAttrKey("value"), GetAttrKey("raw_value")):
            found.append((_path(keys[:1]) + (".".join(_path(keys[1:-1])),) * (len(keys) > 2), leaf))
        else:
            found.append((_path(keys), leaf))
    return found


def _named_in_module(nnx: Any, node: Any) -> list[tuple[str, Any]]:
    pairs = [pair for state in node.states for pair in jax.tree_util.tree_leaves_with_path(state)]
    if not all(isinstance(state, nnx.State) for state in node.states):
        numbered = jax.tree.unflatten(jax.tree.structure(node), range(len(pairs)))
        state = nnx.state(nnx.merge(numbered.graphdef, *numbered.states))
        paths = {number: keys for keys, number in jax.tree_util.tree_leaves_with_path(state)}
        pairs = [(paths.get(number, keys), leaf) for number, (keys, leaf) in enumerate(pairs)]
    return [(".".join(_path(keys)).removesuffix(".value"), leaf) for keys, leaf in pairs]


def _path(keys: Sequence[Any]) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def weight_names(primals: Sequence[Any]) -> list[str]:
    """Such as `Dense_0/kernel` for linen, `head.kernel` for nnx, and `params/0/1` for lists."""
    names = []
    for path, _ in leaves_with_paths(primals):
        path = path[1:] if len(primals) == 1 else path
        path = path[1:] if path[:1] == ("params",) else path
        names.append("/".join(path if path and not path[0].isdecimal() else ("params", *path)))
    return names


def layer_of(weight: str) -> str:
    return weight[: max(weight.rfind("/"), weight.rfind("."))] if {*"/."} & {*weight} else weight
