"""What is known of an output's shape while the graph is built."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np
from numpy.typing import ArrayLike

from ..._core.dtypes import Array
from ..._core.errors import InvalidArgument
from ..model._nodes import Node, Output
from ..model._registry import BUILT_IN, layers_of
from ..model._values import StaticShape, fully_known


def constant(output: Output) -> Array | None:
    return output.node.attrs["value"] if output.node.op == "Const" else None


def scalar(node: Node) -> StaticShape:
    return ()


def same(node: Node) -> StaticShape:
    return node.inputs[0].shape


def declared(node: Node) -> StaticShape:
    shape: StaticShape = node.attrs["shape"]
    return shape


def broadcast(node: Node) -> StaticShape:
    return _broadcast([source.shape for source in node.inputs])


def _broadcast(shapes: Sequence[StaticShape]) -> StaticShape:
    known = [shape[::-1] for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    result = []
    for sizes in zip_longest(*known, fillvalue=1):
        wide = {*sizes} - {1, None}
        if len(wide) > 1:
            raise InvalidArgument(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        if wide:
            result.append(wide.pop())
        else:
            result.append(None if None in sizes else 1)
    return tuple(result[::-1])


def matmul(node: Node) -> StaticShape:
    a, b = (source.shape for source in node.inputs)
    batched = node.op != "MatMul"
    if any(x is not None and (len(x) < 2 or (len(x) > 2 and not batched)) for x in (a, b)):
        raise InvalidArgument(f"it multiplies matrices, not shapes {a} and {b}")
    if batched and (a is None or b is None):
        return None
    left, right = a or (None, None), b or (None, None)
    flips = ("adj_x", "adj_y") if batched else ("transpose_a", "transpose_b")
    rows, inner = left[-2:][:: -1 if node.attrs[flips[0]] else 1]
    other, columns = right[-2:][:: -1 if node.attrs[flips[1]] else 1]
    if None not in (inner, other) and inner != other:
        raise InvalidArgument(f"shapes {a} and {b} cannot be multiplied")
    return (*(_broadcast([left[:-2], right[:-2]]) or ()), rows, columns)


def axes_of(axes: ArrayLike, rank: int) -> tuple[int, ...]:
    listed = np.ravel(axes).tolist()
    if not all(-rank <= axis < rank for axis in listed):
        raise InvalidArgument(f"axes {listed} do not fit a tensor of rank {rank}")
    return tuple(dict.fromkeys(axis % rank for axis in listed))


def reduced(node: Node) -> StaticShape:
    shape, axes = same(node), constant(node.inputs[1])
    if shape is None or axes is None:
        return None
    gone = axes_of(axes, len(shape))
    if node.attrs.get("keep_dims"):
        return tuple(1 if axis in gone else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in gone)


def listed_in(position: int) -> Callable[[Node], StaticShape]:
    """The shape that an input spells out."""

    def shape(node: Node) -> StaticShape:
        sizes = constant(node.inputs[position])
        return None if sizes is None else tuple(sizes.ravel().tolist())

    return shape


def concatenated(node: Node) -> StaticShape:
    shapes = [source.shape for source in node.inputs[:-1] if source.shape is not None]
    axes = constant(node.inputs[-1])
    if axes is None or not shapes or len(shapes) < len(node.inputs) - 1:
        return None
    if len({*map(len, shapes)}) > 1:
        raise InvalidArgument(f"shapes {shapes} differ in rank")
    axis = axes_of(axes, len(shapes[0]))[0]
    sizes = fully_known(tuple(shape[axis] for shape in shapes))
    return (*shapes[0][:axis], None if sizes is None else sum(sizes), *shapes[0][axis + 1 :])


def transposed(node: Node) -> StaticShape:
    shape, order = same(node), constant(node.inputs[1])
    if shape is None or order is None:
        return None
    return tuple(shape[axis] for axis in axes_of(order, len(shape)))


def by_trial(node: Node) -> StaticShape:
    """For kernels that return a view: runs one on an array of the shape that takes no memory."""
    sizes, rest = fully_known(same(node)), [constant(source) for source in node.inputs[1:]]
    if sizes is None or any(value is None for value in rest):
        return None
    kernel = layers_of(BUILT_IN)[0].kernels[node.op][0].bind(node)
    try:
        return tuple(np.shape(kernel(np.broadcast_to(False, sizes), *rest)))
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidArgument(f"with an input of shape {sizes}: {error}") from None
