"""One tensor at length: statistics, histogram, non-finite elements and values."""

import sys
from typing import Any

import numpy as np

from .._core.dtypes import Array
from .._core.stats import Stats
from .._core.wording import counted
from .._query import values
from .._store.npy import storable
from .describe import BAD, element, moments, nonfinite, number
from .terminal import console, print_table, safe, say

_BINS = 12
_POSITIONS = 8
_BAR_CELLS = 40
# Elements printed in full. A larger array shows its corners.
_OVERVIEW_ELEMENTS = 64
_SLICE_ELEMENTS = 10_000


def print_stats(stats: Stats) -> None:
    bad = nonfinite(stats)
    say(
        f"{counted(stats.count, 'element')}, {counted(stats.zeros, 'zero')}, ",
        (bad, BAD) if bad else "no NaN or infinity",
    )
    text = moments(stats)
    if text:
        say("finite: " if bad else "", f"{text}  absmax {number(stats.absmax)}")


def print_histogram(array: Array, stats: Stats) -> None:
    edges, counts = values.histogram(array, stats, _BINS)
    if not counts:
        say("No finite numbers to make a histogram of.")
        return
    block = "#" if console(sys.stdout).options.ascii_only else "\N{FULL BLOCK}"
    # Enough digits to tell neighbouring edges apart.
    digits = next(
        (n for n in range(4, 17) if len({f"{e:.{n}g}" for e in edges}) == len(set(edges))), 17
    )
    print_table(
        [">FROM", ">TO", ">COUNT", "HISTOGRAM"],
        [
            # Rounded up, so that one outlier has a bar.
            [
                f"{low:.{digits}g}",
                f"{high:.{digits}g}",
                f"{count:,}",
                (block * -(-count * _BAR_CELLS // max(counts)), "blue"),
            ]
            for low, high, count in zip(edges, edges[1:], counts, strict=False)
        ],
    )


def print_nonfinite(array: Array, stats: Stats) -> None:
    box = values.nonfinite_box(array)
    if box is None:
        say("Every element is finite.")
        return
    positions = values.nonfinite_positions(array, _POSITIONS)
    within = f", all within {_box_text(box, array.shape)}" if stats.nonfinite > 1 else ""
    say((nonfinite(stats), BAD), f"{within}:")
    for position in positions:
        say(f"  {list(position)} = {element(array.item(position))}")
    if stats.nonfinite > len(positions):
        say(f"  and {stats.nonfinite - len(positions):,} more")


def _box_text(box: list[tuple[int, int]], shape: tuple[int, ...]) -> str:
    axes = []
    for (start, stop), size in zip(box, shape, strict=True):
        if stop == start + 1:
            axes.append(str(start))
        else:
            axes.append(":" if stop - start == size else f"{start}:{stop}")
    return f"[{', '.join(axes)}]"


def print_slice(array: Array, index: values.Index) -> None:
    print_values(values.take(array, index), sliced=True)


def print_values(array: Array, *, sliced: bool = False) -> None:
    """A slice was asked for, so it gets every digit and far more room."""
    limit = _SLICE_ELEMENTS if sliced else _OVERVIEW_ELEMENTS
    # NumPy only shortens long axes: thirty short ones would print a billion elements.
    if np.prod([min(size or 1, 6) for size in array.shape], dtype=float) > max(limit, 6**3):
        say(
            "Too many elements to print. Ask for a slice, such as ["
            + "0, " * (array.ndim - 2)
            + ":8, :8]."
        )
        return
    text = np.array2string(
        # NumPy formats only its own dtypes well.
        array if array.dtype == object else storable(array),
        max_line_width=console(sys.stdout).width,
        precision=None if sliced else 4,
        floatmode="unique" if sliced else "maxprec",
        threshold=limit,
        formatter={"object": lambda item: safe(element(item))},
    )
    for line in text.splitlines():
        say(line)


def as_data(array: Array, stats: Stats) -> dict[str, Any]:
    """What the functions above print, for JSON."""
    edges, counts = values.histogram(array, stats, _BINS)
    return {
        "histogram": {"edges": edges, "counts": counts},
        "nonfinite": {
            "first": values.nonfinite_positions(array, _POSITIONS),
            "within": values.nonfinite_box(array),
        },
    }
