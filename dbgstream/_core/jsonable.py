"""Our objects as strict JSON, which has no NaN."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from .events import TensorEvent

_EVENT_FIELDS = (
    *("name", "slot", "op", "device", "run", "rank", "step", "iteration", "seq", "wall_time"),
    *("dtype", "shape", "missing", "stats", "request"),
)


def jsonable(item: Any) -> Any:
    """`item` made of dicts, lists, text, finite numbers and None.

    Other floats become "NaN", "Infinity" and "-Infinity", which Python's `float` and
    JavaScript's `Number` read back. A complex number is `[real, imaginary]`. An event comes
    without its value.
    """
    if isinstance(item, float):
        if math.isfinite(item):
            return item
        return json.dumps(item)  # which spells them so
    if item is None or isinstance(item, str | int):
        return item
    if isinstance(item, Mapping):
        return {str(key): jsonable(value) for key, value in item.items()}
    if isinstance(item, TensorEvent):
        return {name: jsonable(getattr(item, name)) for name in _EVENT_FIELDS}
    if dataclasses.is_dataclass(item):
        return {f.name: jsonable(getattr(item, f.name)) for f in dataclasses.fields(item)}
    if isinstance(item, np.ndarray | np.generic):
        return jsonable(item.tolist())
    if isinstance(item, bytes):
        return item.decode(errors="backslashreplace")
    if isinstance(item, complex):
        return jsonable([item.real, item.imag])
    if isinstance(item, os.PathLike):
        return os.fspath(item)
    return [jsonable(element) for element in item]
