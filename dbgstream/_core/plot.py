"""A small line plot in SVG. However long a series, it keeps every extreme and marks every NaN."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .dtypes import Array
from .markup import ALARM, Html, tag

_LEFT, _WIDTH = 84, 300
_TOP, _HEIGHT = 24, 70
_BOTTOM = _TOP + _HEIGHT
_LINE = "#3b82f6"
# Positive values that span more than this factor get a logarithmic axis.
_LOG_SPAN = 1e3
_TITLE_LENGTH = 40


def plot(
    title: str, xs: ArrayLike, ys: ArrayLike, marks: Sequence[int] = (), unit: str = "step"
) -> Html:
    """`xs` are whole numbers, and `marks` those at which a dashed line is drawn."""
    x, y = np.asarray(xs, np.int64), np.asarray(ys, np.float64)
    if not len(x):
        return Html()
    first, last = min([int(x.min()), *marks]), max([int(x.max()), *marks])

    def column(values: ArrayLike) -> Array:
        share = (np.asarray(values, np.int64) - first) / max(last - first, 1)
        return np.asarray(_LEFT + np.rint(share * _WIDTH), int)

    finite = np.isfinite(y)
    parts = [_path(f"M{_LEFT} {_TOP}V{_BOTTOM}h{_WIDTH}", "currentColor", opacity=0.3)]
    if finite.any():
        low, high = float(y[finite].min()), float(y[finite].max())
        is_log = low > 0 and high > low * _LOG_SPAN
        rows = _rows(np.log10(y[finite]) if is_log else y[finite])
        parts.append(_curve(column(x[finite]), rows, breaks=column(x[~finite])))
        parts += _y_labels(low, high)
        if is_log:
            parts.append(_label("log scale", _LEFT - 4, _TOP + _HEIGHT // 2 + 4, "end"))
    if not finite.all():
        parts.append(_uprights(column(x[~finite]), class_="nonfinite", opacity=0.6))
        warning = f"NaN or infinite, first at {unit} {x[~finite].min()}"
        parts.append(_label(warning, _LEFT + _WIDTH, _BOTTOM + 27, "end", ALARM))
    if marks:
        parts.append(_uprights(column(marks), class_="marks", stroke_dasharray="3 3"))

    short = title if len(title) <= _TITLE_LENGTH else f"…{title[-_TITLE_LENGTH:]}"
    parts.append(_label(short, _LEFT, _TOP - 10))
    parts.append(_label(f"{unit} {first}", _LEFT, _BOTTOM + 14))
    if last > first:
        parts.append(_label(str(last), _LEFT + _WIDTH, _BOTTOM + 14, "end"))
    size = {"width": _LEFT + _WIDTH + 8, "height": _BOTTOM + 32}
    return tag("svg", tag("title", title), *parts, role="img", font_size=11, **size)


def _rows(values: Array) -> Array:
    # Divided first, since the span of two float64 values can overflow.
    scaled = values / (np.abs(values).max() or 1)
    span = np.ptp(scaled)
    share = (scaled - scaled.min()) / span if span else np.full(len(values), 0.5)
    rows: Array = _BOTTOM - share * _HEIGHT
    return rows


def _curve(columns: Array, rows: Array, breaks: Array) -> Html:
    """Through the first, lowest, highest and last value of each column, and not across a break."""
    order = np.argsort(columns, kind="stable")
    used, starts = np.unique(columns[order], return_index=True)
    stretches = np.searchsorted(np.unique(breaks), used)
    moves, stretch_before = [], -1
    for at, stretch, own in zip(used, stretches, np.split(rows[order], starts[1:]), strict=True):
        moves.append(f"{'L' if stretch == stretch_before else 'M'}{at} {own[0]:.1f}")
        if len(own) > 1:
            moves.append(f"V{own.min():.1f}V{own.max():.1f}V{own[-1]:.1f}")
        elif stretch != stretch_before:
            moves.append("h0")  # with round caps, a point that stands alone is a dot
        stretch_before = stretch
    ends = {"stroke_linecap": "round", "stroke_linejoin": "round"}
    return _path("".join(moves), _LINE, class_="curve", stroke_width=2, **ends)


def _y_labels(low: float, high: float) -> list[Html]:
    if low == high:
        return [_label(f"{low:.4g}", _LEFT - 4, _TOP + _HEIGHT // 2 + 4, "end")]
    digits = next(n for n in range(3, 18) if f"{low:.{n}g}" != f"{high:.{n}g}")
    if digits > 7:  # there is no room for them
        texts = f"+{high - low:.2g}", f"{low:.6g}"
    else:
        texts = f"{high:.{digits}g}", f"{low:.{digits}g}"
    return [
        _label(texts[0], _LEFT - 4, _TOP + 6, "end"),
        _label(texts[1], _LEFT - 4, _BOTTOM, "end"),
    ]


def _uprights(columns: Array, **attributes: object) -> Html:
    moves = "".join(f"M{at} {_TOP}V{_BOTTOM}" for at in np.unique(columns))
    return _path(moves, ALARM, **attributes)


def _path(moves: str, color: str, **attributes: object) -> Html:
    return tag("path", d=moves, fill="none", stroke=color, **attributes)


def _label(text: str, x: int, y: int, anchor: str = "start", color: str = "currentColor") -> Html:
    return tag("text", text, x=x, y=y, text_anchor=anchor, fill=color)
