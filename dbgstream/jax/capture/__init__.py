"""Finds the op behind a NaN, by evaluating a step's jaxpr one equation at a time."""

from ._places import layer_scope
from ._replay import record_step

__all__ = ["layer_scope", "record_step"]
