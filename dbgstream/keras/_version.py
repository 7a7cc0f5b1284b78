"""The versions of Keras whose insides this adapter knows."""

import functools
import re

import keras

from .._adapt import log

TESTED = (3, 16)


@functools.cache
def is_usable() -> bool:
    """Says so, once, if this Keras is not the one tested."""
    version = tuple(map(int, re.findall(r"\d+", keras.__version__)[:2]))
    if version != TESTED:
        outcome = "sees nothing" if version < TESTED else "may miss things"
        log.warning(
            "dbgstream supports Keras %d.%d, and %s in %s.", *TESTED, outcome, keras.__version__
        )
    return version >= TESTED
