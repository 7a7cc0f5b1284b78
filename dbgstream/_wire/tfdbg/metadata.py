"""tfdbg's JSON. It comes from a peer, so any field may be absent or of the wrong type."""

from collections.abc import Mapping
from typing import Any

from .. import proto


def core_metadata(step: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with every key that TensorFlow's readers insist on."""
    indexes = {"global_step": step, "session_run_index": step, "executor_step_index": step}
    return {**indexes, "input_names": [], "output_names": [], "target_nodes": [], **given}


def whole_number(data: Mapping[str, Any], key: str, default: int, bits: int = 63) -> int:
    """A number of JSON from a peer, where it is one and fits."""
    number = data.get(key)
    return number if type(number) is int and 0 <= number < 1 << bits else default


def text_field(data: Mapping[str, Any], key: str) -> str:
    text = data.get(key)
    return proto.text(text.encode(errors="replace"), key) if isinstance(text, str) else ""


def step_of(metadata: Mapping[str, Any]) -> int:
    return whole_number(metadata, "global_step", whole_number(metadata, "session_run_index", 0))
