"""The text of a culprit's line and of those around it. Only the job reads source files."""

import linecache
import textwrap
from dataclasses import replace

from .._core.finding import Culprit

_BEFORE, _AFTER = 6, 4
_LONGEST_LINE = 300


def with_source(culprit: Culprit) -> Culprit:
    """Fills `code`, `context` and `context_line`, unless the file cannot be read."""
    lines = linecache.getlines(culprit.file)
    if not 0 < culprit.line <= len(lines):
        return culprit
    first = max(culprit.line - _BEFORE, 1)
    around = [line.rstrip().expandtabs(4) for line in lines[first - 1 : culprit.line + _AFTER]]
    context = textwrap.dedent("\n".join(around)).split("\n")
    return replace(
        culprit,
        code=lines[culprit.line - 1].strip()[:_LONGEST_LINE],
        context=tuple(line[:_LONGEST_LINE] for line in context),
        context_line=first,
    )
