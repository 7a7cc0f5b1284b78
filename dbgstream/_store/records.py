"""The statistics of very many events, as arrays of the index's records."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from .._core.dtypes import Array
from .._core.events import EVIDENCE
from .._core.selection import Selection
from . import reader
from .recording import Recording, parts_of, read_part


class Records:
    """The selected events of the names to `keep`. A trap's evidence is left out."""

    def __init__(
        self,
        recording: Recording,
        selection: Selection,
        keep: Callable[[str], bool] = lambda name: True,
    ) -> None:
        self._recording = recording
        self._selection = selection
        self._parts = parts_of(recording, selection)
        self._names_by_id = [
            {
                known.id: known.name
                for known in read_part(recording, part, reader.name_ids, selection)
                if known.op != EVIDENCE and keep(known.name)
            }
            for part in self._parts
        ]
        names = (name for known in self._names_by_id for name in known.values())
        self.names = list(dict.fromkeys(names))

    def pages(self, steps: range, fields: tuple[str, ...]) -> Iterator[tuple[Array, Array]]:
        """Records in no particular order, each with the place of its name in `names`."""
        place_of = {name: place for place, name in enumerate(self.names)}
        for part, known in zip(self._parts, self._names_by_id, strict=True):
            if not known:
                continue
            ids = np.array(list(known))
            places = np.zeros(ids[-1] - ids[0] + 1, np.int64)
            places[ids - ids[0]] = [place_of[name] for name in known.values()]
            query = partial(reader.records, fields=("name", *fields), names=ids)
            for records in read_part(self._recording, part, query, self._selection.at(steps)):
                yield places[records["name"] - ids[0]], records
