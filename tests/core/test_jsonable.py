import json
from pathlib import Path

import ml_dtypes
import numpy as np

from dbgstream._core.events import TensorEvent
from dbgstream._core.jsonable import jsonable


def strict(item):
    return json.loads(json.dumps(jsonable(item), allow_nan=False))


def test_every_kind_of_element():
    assert strict(np.array([np.nan, np.inf, -np.inf, 0.5], ml_dtypes.bfloat16)) == [
        *("NaN", "Infinity", "-Infinity", 0.5)
    ]
    assert strict(np.array([complex(1, np.nan)])) == [[1, "NaN"]]
    assert strict(np.array([b"a\xff"], object)) == ["a\\xff"]
    assert strict({1: (np.int64(2), np.True_, None, Path("x"))}) == {"1": [2, True, None, "x"]}


def test_an_event_has_statistics_and_no_value():
    data = strict(TensorEvent("x", dtype="float64", shape=(1,), value=np.array([np.nan])))
    assert (data["shape"], data["stats"]["nan"], data["stats"]["max"]) == ([1], 1, "NaN")
    assert "value" not in data
