"""What is noted of a function while it is traced. Its graph computes what it would without us."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from ..._core.finding import Pass
from ..._core.refs import gradient_of
from .. import _compat
from .._compat import Graph, Operation, Tensor
from .layers import NameOf, Site, Weight, leaves, registry

_ATTRIBUTE = "_dbgstream_notes"


class Label(NamedTuple):
    """What a tensor is to a layer or to a weight. `suffix` follows the owner's name."""

    owner: Site | Weight
    suffix: str
    is_gradient: bool = False

    def name(self, name_of: NameOf | None = None) -> str:
        name = self.owner.name_by(name_of) + self.suffix
        return gradient_of(name) if self.is_gradient else name


@dataclass
class Notes:
    """Of one graph. Ops go by their number, tensors by their name, weights by their handle's."""

    sites: dict[int, Site] = field(default_factory=dict)
    passes: dict[int, Pass] = field(default_factory=dict)
    # For an op of the backward pass, the op whose gradient it helps to compute.
    forward: dict[int, Operation] = field(default_factory=dict)
    labels: dict[str, list[Label]] = field(default_factory=dict)

    losses: list[Tensor] = field(default_factory=list)
    targets: list[Tensor] = field(default_factory=list)  # the same, with any loss scale
    owners: list[int] = field(default_factory=list)  # the first weight that each loss trains
    # None for a weight that the loss does not depend on.
    gradients: list[tuple[int, Tensor | tf.IndexedSlices | None]] = field(default_factory=list)
    last_gradient: int | None = None  # the last op of the backward pass; the update follows
    optimizers: list["weakref.ref[Any]"] = field(default_factory=list)
    learning_rate: Tensor | None = None
    has_replicas: bool = False

    # A tape hands an op's attributes to its gradient function, but not the op.
    recorded: dict[int, tuple[object, Operation]] = field(default_factory=dict)
    unscaled: dict[str, Tensor] = field(default_factory=dict)
    # What others have worked out from the finished graph.
    derived: dict[object, Any] = field(default_factory=dict)


def notes_of(graph: Graph) -> Notes:
    """They refer to the graph's ops, so only the graph itself can hold them without a leak."""
    notes: Notes | None = getattr(graph, _ATTRIBUTE, None)
    if notes is None:
        setattr(graph, _ATTRIBUTE, notes := Notes())
    return notes


def mark(table: dict[int, Any], graph: Graph, since: int, value: object) -> None:
    """The ops made after `graph.version` was `since`. The innermost mark comes first, and stays."""
    for number in range(since + 1, graph.version + 1):
        table.setdefault(number, value)


@contextmanager
def in_pass(graph: Graph, pass_: Pass, forward: Operation | None = None) -> Iterator[None]:
    since = graph.version
    yield
    mark(notes_of(graph).passes, graph, since, pass_)
    if forward is not None:
        mark(notes_of(graph).forward, graph, since, forward)


def add_label(tensor: object, label: Label) -> None:
    if isinstance(tensor, tf.IndexedSlices) or not tf.is_symbolic_tensor(tensor):
        return
    symbol: Tensor = tensor
    notes_of(symbol.graph).labels.setdefault(symbol.name, []).append(label)


def note_outputs(site: Site, output: object) -> None:
    for suffix, tensor in leaves(output):
        add_label(tensor, Label(site, suffix))


def note_output_gradients(op: Operation, gradients: Iterable[object]) -> None:
    for output, gradient in zip(op.outputs, gradients, strict=False):
        for label in list(notes_of(op.graph).labels.get(output.name, ())):
            if not label.is_gradient:
                add_label(gradient, label._replace(is_gradient=True))


def note_training(graph: Graph, losses: list[Tensor], gradients: list[tuple[Any, Any]]) -> None:
    """`gradients` pairs each trainable variable with its gradient."""
    notes = notes_of(graph)
    notes.last_gradient = graph.version
    notes.has_replicas = tf.distribute.get_strategy().num_replicas_in_sync > 1
    first = _compat.plain_variables(gradients[0][0])[0]
    for target in losses:
        is_here = tf.is_symbolic_tensor(target) and target.graph is graph
        if (
            is_here
            and _compat.is_eager(first.handle)
            and not any(target is each for each in notes.targets)
        ):
            notes.targets.append(target)
            notes.owners.append(_compat.number_of(first.handle))
            notes.losses.append(notes.unscaled.get(target.name, target))
    for variable, gradient in gradients:
        registry.add_weight(variable)
        # The copies that a strategy makes have one name to the user: that of the first.
        plain = _compat.plain_variables(variable)[0]
        weight = registry.weight_of(plain.handle)
        if weight is not None and not _compat.is_eager(gradient):
            notes.gradients.append((_compat.number_of(plain.handle), gradient))
            add_label(_dense(gradient, plain.shape), Label(weight, "", is_gradient=True))


def note_optimizer(graph: Graph, optimizer: Any) -> None:
    notes = notes_of(graph)
    if notes.learning_rate is None:
        rate = tf.convert_to_tensor(optimizer.learning_rate)
        notes.learning_rate = rate if tf.is_symbolic_tensor(rate) else None
    notes.optimizers.append(weakref.ref(optimizer))


def values_of(gradient: Any) -> Tensor | None:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _dense(gradient: Any, shape: Any) -> Tensor | None:
    """Only a replay runs the op that this adds for a sparse gradient."""
    if not isinstance(gradient, tf.IndexedSlices) or not shape.is_fully_defined():
        return gradient
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, shape[0])
