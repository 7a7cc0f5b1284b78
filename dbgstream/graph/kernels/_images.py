"""Resizing, and the moves between axes that dilated and sub-pixel convolutions are made of."""

import numpy as np

from ..._core.dtypes import Array
from ._define import ANY, INDEX, REAL, op

_RESIZED = "images: T; size: int32"
_SAMPLING = f"{REAL}; align_corners: bool = false; half_pixel_centers: bool = false"
_BLOCKS = f"{ANY}; block_size: int; data_format: {{'NHWC'}} = 'NHWC'"


def _positions(old: int, new: int, align_corners: bool, centred: bool) -> Array:
    """Where new pixels lie among the old. In float32 like TensorFlow's, which decides ties."""
    ends = align_corners and new > 1
    scale = np.float32(old - ends) / np.float32(new - ends)
    return (np.arange(new, dtype=np.float32) + np.float32(centred / 2)) * scale


@op("ResizeNearestNeighbor", _RESIZED, _SAMPLING, inline=False)
def resize_nearest(
    x: Array, size: Array, *, align_corners: bool, half_pixel_centers: bool
) -> Array:
    for axis, new in zip((1, 2), size.tolist(), strict=True):
        at = _positions(x.shape[axis], new, align_corners, half_pixel_centers)
        x = np.take(x, (at + np.float32(align_corners / 2)).astype(int), axis, mode="clip")
    return x


@op("ResizeBilinear", _RESIZED, _SAMPLING, outputs="output: float32", inline=False)
def resize_bilinear(
    x: Array, size: Array, *, align_corners: bool, half_pixel_centers: bool
) -> Array:
    x = x.astype(np.float32)
    for axis, new in zip((2, 1), size.tolist()[::-1], strict=True):
        at = _positions(x.shape[axis], new, align_corners, half_pixel_centers)
        at -= np.float32(half_pixel_centers / 2)
        low, high = (np.take(x, f(at).astype(int), axis, mode="clip") for f in (np.floor, np.ceil))
        x = low + (high - low) * (at - np.floor(at)).reshape(-1, *[1] * (3 - axis))
    return x


@op(
    "SpaceToBatchND",
    "input: T; block_shape: Tblock_shape; paddings: Tpaddings",
    f"{ANY}; Tblock_shape: {INDEX}; Tpaddings: {INDEX}",
)
def space_to_batch(x: Array, blocks: Array, widths: Array) -> Array:
    count, rest = len(blocks), x.shape[len(blocks) + 1 :]
    x = np.pad(x, [(0, 0), *widths, *[(0, 0)] * len(rest)])
    sides = (x.shape[1 : count + 1] // blocks).tolist()
    split = x.reshape(len(x), *np.column_stack([sides, blocks]).ravel(), *rest)
    moved = np.moveaxis(split, range(2, 2 * count + 1, 2), range(count))
    return moved.reshape(len(x) * blocks.prod(), *sides, *rest)


@op(
    "BatchToSpaceND",
    "input: T; block_shape: Tblock_shape; crops: Tcrops",
    f"{ANY}; Tblock_shape: {INDEX}; Tcrops: {INDEX}",
)
def batch_to_space(x: Array, blocks: Array, crops: Array) -> Array:
    count, batch = len(blocks), len(x) // blocks.prod()
    sides = blocks * x.shape[1 : count + 1]
    if np.any(crops < 0) or np.any(crops.sum(1) > sides):
        raise ValueError(f"crops {crops.tolist()} do not fit sizes {sides.tolist()}")
    split = x.reshape(*blocks, batch, *x.shape[1:])
    moved = np.moveaxis(split, range(count), range(2, 2 * count + 1, 2))
    kept = map(slice, crops[:, 0], sides - crops[:, 1])
    return moved.reshape(batch, *sides, *x.shape[count + 1 :])[:, *kept]


@op("SpaceToDepth", "input: T", _BLOCKS)
def space_to_depth(x: Array, *, block_size: int) -> Array:
    rows, columns = (side // block_size for side in x.shape[1:3])
    split = x.reshape(len(x), rows, block_size, columns, block_size, x.shape[3])
    return split.swapaxes(2, 3).reshape(len(x), rows, columns, x.shape[3] * block_size**2)


@op("DepthToSpace", "input: T", _BLOCKS)
def depth_to_space(x: Array, *, block_size: int) -> Array:
    (batch, rows, columns), depth = x.shape[:3], x.shape[3] // block_size**2
    split = x.reshape(batch, rows, columns, block_size, block_size, depth)
    return split.swapaxes(2, 3).reshape(batch, rows * block_size, columns * block_size, depth)
