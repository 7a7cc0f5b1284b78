"""The statistics of very many events, as arrays of the index's records."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from .._core.dtypes import Array
from .._core.events import EVIDENCE
from .._core.selection import Selection
from . import reader
from .recording import Recording, directories_of


class Records:
    """The selected events of the names to `keep`. A trap's evidence is left out."""

    def __init__(
        self,
        recording: Recording,
        selection: Selection,
        keep: Callable[[str], bool] = lambda name: True,
    ) -> None:
        self._selection = selection
        self._names_by_id = {}
        for path in directories_of(recording):
            evidence = dict(reader.name_ids(path, replace(selection, op=EVIDENCE)))
            self._names_by_id[path] = {
                number: name
                for number, name in reader.name_ids(path, selection)
                if number not in evidence and keep(name)
            }
        names = (name for known in self._names_by_id.values() for name in known.values())
        self.names = list(dict.fromkeys(names))

    def pages(self, steps: range, fields: tuple[str, ...]) -> Iterator[tuple[Array, Array]]:
        """Records in no particular order, each with the place of its name in `names`."""
        place_of = {name: place for place, name in enumerate(self.names)}
        for path, known in self._names_by_id.items():
            if not known:
                continue
            ids = np.array(list(known))
            places = np.zeros(ids[-1] - ids[0] + 1, np.int64)
            places[ids - ids[0]] = [place_of[name] for name in known.values()]
            for records in reader.records(path, self._selection.at(steps), ("name", *fields), ids):
                yield places[records["name"] - ids[0]], records
