"""Describe a node, and compare: `assert node == NodeWith(Op("Add"), Inputs(Const(1), x))`."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._core.errors import InvalidArgument
from ..graph import Graph, Node, Output
from ..graph.model._graph import builder_of
from ..graph.model._values import as_tensor, family


class Property:
    """One demand on a node. On its own it compares as `NodeWith` of itself."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def _problems(self, node: Node) -> list[str]:
        raise NotImplementedError

    def explain(self, found: object) -> list[str]:
        """Lines that say why `found`, a node or an output of one, does not match; or none."""
        node = found.node if isinstance(found, Output) else found
        if not isinstance(node, Node):
            return [f"{node!r} is not a node"]
        problems = self._problems(node)
        return _under(f"node {node.name!r} ({node.op}):", problems)

    def __eq__(self, found: object) -> bool:
        return not self.explain(found)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._arguments))})"


class _Text(Property):
    _field: str

    def __init__(self, expected: str) -> None:
        super().__init__(expected)

    def _problems(self, node: Node) -> list[str]:
        found, (expected,) = getattr(node, self._field), self._arguments
        what = self._field.replace("_", " ")
        return [] if found == expected else [f"{what} is {found!r}, expected {expected!r}"]


class Name(_Text):
    _field = "name"


class Op(_Text):
    _field = "op"


class AssignedDevice(_Text):
    _field = "assigned_device"


class Inputs(Property):
    """All the data inputs, in order. Each is a matcher, a node, or an `Output` to fix the slot."""

    def __init__(self, *inputs: Property | Node | Output) -> None:
        super().__init__(*_patterns(inputs))

    def _problems(self, node: Node) -> list[str]:
        if len(node.inputs) != len(self._arguments):
            names = [source.name for source in node.inputs]
            return [f"has {len(names)} input(s) {names}, expected {len(self._arguments)}"]
        pairs = enumerate(zip(self._arguments, node.inputs, strict=True))
        return [line for n, pair in pairs for line in _under(f"input {n}:", _explain(*pair))]


class CtrlDeps(Property):
    """All the control inputs, in any order. Each is a matcher or a node."""

    def __init__(self, *controls: Property | Node | Output) -> None:
        super().__init__(*(x.node if isinstance(x, Output) else x for x in _patterns(controls)))

    def _problems(self, node: Node) -> list[str]:
        controls = node.control_inputs
        names = [control.name for control in controls]
        if len(controls) != len(self._arguments):
            return [f"has {len(names)} control input(s) {names}, expected {len(self._arguments)}"]
        fits = [
            [index for index, control in enumerate(controls) if not _explain(pattern, control)]
            for pattern in self._arguments
        ]
        return [
            f"none of the control inputs {names} is left to match {self._arguments[index]!r}"
            for index in _unpaired(fits)
        ]


class ConstantValue(Property):
    """A Const with this dtype, shape and values. Python's ints and floats are of any width."""

    def __init__(self, value: Any) -> None:
        as_tensor(value)
        super().__init__(value)

    def _problems(self, node: Node) -> list[str]:
        if node.op != "Const":
            return [f"op is {node.op!r}, expected 'Const'"]
        (wanted,), found, dtype = self._arguments, node.attrs["value"], node.output().dtype
        kind, expected = as_tensor(wanted)
        if not hasattr(wanted, "dtype") and family(kind) == family(dtype):
            with contextlib.suppress(InvalidArgument):
                kind, expected = as_tensor(wanted, dtype)
        if kind != dtype:
            return [f"the value is {dtype}, expected {kind}"]
        if expected.shape != found.shape:
            return [f"the value has shape {found.shape}, expected {expected.shape}"]
        both_nan = (found != found) & (expected != expected)
        differing = np.argwhere(np.asarray((found != expected) & ~both_nan, bool))
        if not len(differing):
            return []
        at = tuple(differing[0].tolist())
        return [f"the value{list(at) if at else ''} is {found[at]}, expected {expected[at]}"]


class NodeWith(Property):
    """A node that has all these properties, each of which may be given once."""

    def __init__(self, *properties: Property) -> None:
        super().__init__(*properties)
        kinds = [type(given) for given in properties]
        for given in properties:
            if not isinstance(given, Property) or isinstance(given, NodeWith):
                raise InvalidArgument(f"{given!r} is not a property, such as Name or Op")
            if kinds.count(type(given)) > 1:
                raise InvalidArgument(f"the property {type(given).__name__} is repeated")
        if ConstantValue in kinds and Op in kinds:
            raise InvalidArgument("ConstantValue cannot go with Op: it implies Op('Const')")

    def _problems(self, node: Node) -> list[str]:
        return [line for given in self._arguments for line in given._problems(node)]


def Const(value: Any) -> NodeWith:
    """Short for `NodeWith(ConstantValue(value))`."""
    return NodeWith(ConstantValue(value))


def find_node(graph: Graph, name: str) -> Node | None:
    return builder_of(graph).nodes.get(name)


def explain_comparison(op: str, left: object, right: object) -> list[str] | None:
    """For pytest: the part of a match that failed. None if no matcher is involved."""
    for pattern, found in ((right, left), (left, right)):
        if isinstance(pattern, Property) and op == "==":
            return [f"{found!r} does not match {pattern!r}", *pattern.explain(found)]
    return None


def _patterns(given: Iterable[Any]) -> list[Any]:
    patterns = list(given)
    for pattern in patterns:
        if not isinstance(pattern, Property | Node | Output):
            raise InvalidArgument(f"{pattern!r} is not a matcher, a node or an output")
    return patterns


def _explain(pattern: Property | Node | Output, found: Node | Output) -> list[str]:
    if isinstance(pattern, Property):
        return pattern.explain(found)
    same = pattern == found or (isinstance(found, Output) and pattern is found.node)
    return [] if same else [f"is {found.name!r}, expected {pattern.name!r}"]


def _under(heading: str, lines: list[str]) -> list[str]:
    return [heading, *(f"  {line}" for line in lines)] if lines else []


def _unpaired(fits: Sequence[Sequence[int]]) -> list[int]:
    """The patterns left over by the best pairing. Taking the first fit could strand a later one."""
    owners: dict[int, int] = {}

    def pair(pattern: int, tried: set[int]) -> bool:
        for candidate in fits[pattern]:
            if candidate not in tried:
                tried.add(candidate)
                if candidate not in owners or pair(owners[candidate], tried):
                    owners[candidate] = pattern
                    return True
        return False

    return [pattern for pattern in range(len(fits)) if not pair(pattern, set())]
