"""Reads a recording with SQLite and NumPy alone, as docs/format.md describes it.

python examples/read_recording.py runs/      # the folder that holds index.sqlite
"""

import json
import sqlite3
import sys
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np

RECORD = np.dtype(
    [(field, "<i8") for field in ("id", "run", "publisher", "name", "layout")]
    + [(field, "<i8") for field in ("step", "iteration", "seq")]
    + [("wall_time", "<f8")]
    + [(field, "<i8") for field in ("priority", "segment", "offset", "size", "crc", "has_stats")]
    + [(field, "<u8") for field in ("count", "nan", "neg_inf", "pos_inf", "zeros")]
    + [(field, "<f8") for field in ("min", "max", "mean", "std", "absmax")]
)


def read(directory):
    """Yields each event's name, layout, record and payload (None if it has none)."""
    index = Path(directory, "index.sqlite").resolve(strict=True)
    with closing(sqlite3.connect(index)) as db:
        names = dict(db.execute("SELECT id, name FROM names"))
        segments = dict(db.execute("SELECT id, size FROM segments"))
        query = "SELECT events, varying, template, layouts, records FROM blocks ORDER BY id"
        for count, varying, template, layouts, stored in db.execute(query):
            mask = np.unpackbits(np.frombuffer(varying, np.uint8)).astype(bool)
            whole = np.tile(np.frombuffer(template, np.uint8), (count, 1))
            whole[:, mask] = np.frombuffer(stored, np.uint8).reshape(count, mask.sum())
            layouts = json.loads(layouts)
            for record in np.sort(whole.view(RECORD).ravel(), order="id"):
                payload = None
                if record["segment"] in segments:
                    with open(f"{directory}/{record['segment']:016d}.seg", "rb") as file:
                        file.seek(record["offset"])
                        payload = file.read(record["size"])
                    assert zlib.crc32(payload) == record["crc"]
                yield names[record["name"]], layouts[record["layout"]], record, payload


if __name__ == "__main__":
    for name, (_, dtype, shape, *_), record, payload in read(sys.argv[1]):
        size = len(payload or b"")
        print(f"step {record['step']}: {name} {dtype}{shape}, mean {record['mean']}, {size} bytes")
