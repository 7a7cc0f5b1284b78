"""HTML for notebooks. A plain string is text, and only `Html` is markup.

It has no script and fixes no background, so it survives an export and suits a dark theme.
"""

import html
from collections.abc import Iterable, Sequence

from .wording import safe

ALARM = "#e5484d"
# A notebook's own style would align every cell to the right.
_CELL = "text-align:left;vertical-align:top;padding:1px 12px 1px 0;overflow-wrap:anywhere"


class Html(str):
    __slots__ = ()


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    """An attribute's `_` stands for `-`, and is dropped at the end, as in `class_`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(safe(str(value)))}"'
        for key, value in attributes.items()
    )
    inside = "".join(c if isinstance(c, Html) else html.escape(safe(c)) for c in children)
    return Html(f"<{name}{pairs}>{inside}</{name}>")


def card(headline: str, *body: str, alarm: bool = False) -> Html:
    # The classes keep MathJax from typesetting what stands between two dollar signs.
    return tag(
        "div",
        tag("div", headline, style="font-weight:600"),
        *body,
        class_="tex2jax_ignore mathjax_ignore",
        style=f"border-left:3px solid {ALARM if alarm else '#8888'};padding-left:10px;margin:6px 0",
    )


def lines(texts: Iterable[str]) -> Html:
    return tag("div", *(tag("div", text, style="margin:2px 0") for text in texts))


def folded(title: str, *body: str) -> Html:
    return tag("details", tag("summary", title, style="cursor:pointer;opacity:.7"), *body)


def table(
    rows: Iterable[Sequence[str]], headers: Sequence[str] = (), marked: int | None = None
) -> Html:
    """`marked` is the position of a row that stands out."""
    shown = [tag("tr", *(tag("th", cell, style=_CELL) for cell in headers))] if headers else []
    for position, row in enumerate(rows):
        style = f"color:{ALARM};font-weight:600" if position == marked else ""
        shown.append(tag("tr", *(tag("td", cell, style=_CELL) for cell in row), style=style))
    return tag("table", *shown, style="margin:4px 0;table-layout:auto;width:auto")


def source(code: Sequence[str], first: int, marked: int) -> Html:
    """Numbered lines, which begin at `first`."""
    width = len(str(first + len(code)))
    rows = [
        tag(
            "div",
            f"{number:>{width}}  {line.expandtabs(4)}",
            style=f"background:{ALARM}33;font-weight:600" if number == marked else "opacity:.7",
        )
        for number, line in enumerate(code, first)
    ]
    return tag("pre", *rows, style="margin:4px 0;white-space:pre-wrap")
