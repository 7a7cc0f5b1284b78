"""Finds the op behind a NaN, by evaluating a step's jaxpr one equation at a time."""

from .places import Setting, layer_scope, place_of
from .replay import Given, Replay, record_step
from .tracer import Cell

__all__ = ["Cell", "Given", "Replay", "Setting", "layer_scope", "place_of", "record_step"]
