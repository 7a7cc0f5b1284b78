"""TensorFlow sends each graph once, so a listener that starts later finds it in the recording."""

import logging
from contextlib import closing
from itertools import islice

from ..._core import limits
from ..._core.errors import Error
from ..._core.events import Name
from ..._store.recording import Recording, latest_graphs
from ..._wire.tfdbg import debug_nodes
from ..._wire.tfdbg.service import Key

log = logging.getLogger("dbgstream")

# TensorFlow's run waits while these are read, and a recording may span many programs.
_MOST_GRAPHS = 64
_MOST_BYTES = 64 * limits.MIB


def recorded_keys(recording: Recording, run: str, rank: int) -> dict[Key, tuple[Name, bool]]:
    """The names in the run's latest graphs, and whether each is gated. The newest one decides."""
    keys: dict[Key, tuple[Name, bool]] = {}
    size = 0
    try:
        with closing(latest_graphs(recording, run, rank)) as graphs:
            for graph in islice(graphs, _MOST_GRAPHS):
                for name, gated in debug_nodes.watched(graph.blob, ""):
                    keys.setdefault((name.name, name.slot, name.op), (name, gated))
                size += len(graph.blob)
                if size > _MOST_BYTES:
                    break
    except Error as error:  # raising would fail TensorFlow's run
        log.warning("dbgstream: cannot read a recorded graph, so its gates stay shut: %s", error)
    return keys
