"""Follows the rows of the batch through a replay, so that a bad element can be given its sample.

What is remembered of a piece of memory is how far apart the rows lie in it. Views then need no
rule at all, however they permute or flatten. An op that mixes or reorders the rows loses them.
"""

import re
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .. import _compat

_PRODUCTS = re.compile(r"(add)?mm|(badd)?bmm|(add)?mv")
_REORDERS = re.compile(r"sort|topk|gather|index_\w+|scatter\w*|flip|roll|cumsum|masked_select")
_MIXES = re.compile(r"embedding_dense_backward|nonzero|unique\w*")


class Rows:
    """For one guess at the batch: `count` rows, along `axis` of the data."""

    def __init__(self, count: int, axis: int) -> None:
        self.count, self._axis = count, axis
        self._strides: dict[StorageWeakRef, int] = {}

    def seed(self, data: Tensor) -> None:
        axis = self._axis if data.dim() > 1 else 0
        if self.count > 1 and data.dim() and data.shape[axis] == self.count:
            self._strides[StorageWeakRef(data.untyped_storage())] = data.stride(axis)

    def axis_of(self, tensor: Tensor) -> tuple[int, int] | None:
        """The axis along which the rows lie, and how many of its indices one row takes."""
        stride = self._strides.get(StorageWeakRef(tensor.untyped_storage()))
        if not stride:
            return None
        for axis, (size, step) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            if size > 1 and step and not stride % step and not size * step % (stride * self.count):
                return axis, stride // step
        return None

    def of(self, tensor: Tensor, bad: Tensor) -> tuple[int, ...]:
        """The rows in which the mask `bad` of the tensor's elements has any."""
        found = self.axis_of(tensor)
        if found is None or bad.shape != tensor.shape:
            return ()
        axis, width = found
        hit = bad.movedim(axis, 0).reshape(tensor.shape[axis], -1).any(1).nonzero()[:, 0]
        return tuple(sorted(set((hit // width % self.count).tolist())))

    def follow(self, op: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name = op.overloadpacket.__name__
        if _MIXES.fullmatch(name):
            return
        for output in outputs:
            key = StorageWeakRef(output.untyped_storage())
            for tensor in inputs if key not in self._strides else ():
                found = self.axis_of(tensor)
                axis = found and _output_axis(op, name, args, tensor, found[0], output)
                if found and axis is not None:
                    self._strides[key] = output.stride(axis) * found[1]
                    break


def _output_axis(
    op: Any, name: str, args: Any, tensor: Tensor, axis: int, output: Tensor
) -> int | None:
    from_right = axis + output.dim() - tensor.dim()
    candidates = [axis, from_right]
    if _compat.is_pointwise(op):
        candidates = [from_right]
    elif _PRODUCTS.fullmatch(name):
        operands = [each for each in args if isinstance(each, Tensor)]
        if tensor is operands[-2] and axis == tensor.dim() - 1:
            return None
        if tensor is operands[-1] and axis == max(tensor.dim() - 2, 0):
            return None
        candidates = [axis if tensor is operands[-2] else from_right]
    elif name == "index" and tensor is args[0]:
        if axis < len(args[1]) and args[1][axis] is not None:
            return None
        candidates = [axis if axis < len(args[1]) else from_right]
    elif name == "stack":
        where = (args[1] if len(args) > 1 else 0) % output.dim()
        candidates = [axis + (where <= axis)]
    elif tensor is args[0] and (dims := _compat.dims_of(op, args, tensor.dim())) is not None:
        if axis in dims and (output.dim() < tensor.dim() or _REORDERS.fullmatch(name)):
            return None
        if output.dim() < tensor.dim():
            candidates = [axis - sum(dim < axis for dim in dims)]
    elif list(output.shape).count(tensor.shape[axis]) == 1:
        candidates.append(list(output.shape).index(tensor.shape[axis]))
    fits = (
        c for c in candidates if 0 <= c < output.dim() and output.shape[c] == tensor.shape[axis]
    )
    return next(fits, None)
