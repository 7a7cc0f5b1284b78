"""All output. Text is escaped here, so a name can carry neither escapes nor markup."""

import functools
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from rich.cells import cell_len
from rich.color import ColorSystem
from rich.console import Console
from rich.style import Style

from .._core.jsonable import jsonable
from .._core.wording import safe as safe

# Plain text, or text and a rich style.
Part = str | tuple[str, str]
Line = Sequence[Part]


@functools.lru_cache(maxsize=2)
def console(stream: TextIO) -> Console:
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    return Console(file=stream, color_system=None if os.environ.get("NO_COLOR") else "auto")


def render(line: Line, stream: TextIO) -> str:
    # Not `Console.print`: it wraps long names, and is too slow for a stream of tensors.
    colors = ColorSystem.STANDARD if console(stream).color_system else None
    return "".join(
        safe(part)
        if isinstance(part, str)
        else Style.parse(part[1]).render(safe(part[0]), color_system=colors)
        for part in line
    ).rstrip(" ")


def say(*parts: Part) -> None:
    """Prints one line."""
    print(render(parts, sys.stdout), flush=True)


def warn(*parts: Part) -> None:
    """Prints one line on stderr. A full log or a terminal that has gone must not end a command."""
    try:
        print(render(parts, sys.stderr), file=sys.stderr, flush=True)
    except OSError:
        # Python would flush the line again at exit, fail, and change the exit code.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def json_line(value: object) -> str:
    return json.dumps(jsonable(value), allow_nan=False)


def print_json(value: object) -> None:
    print(json_line(value), flush=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Part]]) -> None:
    """Aligned columns, never cut. A header that starts with `>` aligns its column right.

    Columns that are empty in every row are left out.
    """
    lines = (render(line, sys.stdout) for line in _table(headers, list(rows)))
    print("\n".join(lines), flush=True)


def _table(headers: Sequence[str], rows: list[Sequence[Part]]) -> Iterator[Line]:
    rows.insert(0, [(header.removeprefix(">"), "bold") for header in headers])
    sizes = [[_width(cell) for cell in row] for row in rows]
    widths = [max(column) if any(column[1:]) else 0 for column in zip(*sizes, strict=True)]
    for row, row_sizes in zip(rows, sizes, strict=True):
        line: list[Part] = []
        for header, width, cell, size in zip(headers, widths, row, row_sizes, strict=True):
            if width:
                padding = " " * (width - size)
                line += [padding, cell, "  "] if header.startswith(">") else [cell, padding + "  "]
        yield line


def _width(part: Part) -> int:
    return cell_len(safe(part if isinstance(part, str) else part[0]))
