"""Where an equation comes from: its layer, its pass, and the call that a user wrote."""

import os
import re
import sysconfig
from contextlib import AbstractContextManager
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import jax

from ..._diagnose.record import Line, Scope
from .. import _compat

_LIBRARIES = "jax|jaxlib|flax|optax|keras|chex|equinox|haiku|wrapt"
_IN_LIBRARY = re.compile(rf"(?:site|dist)-packages/({_LIBRARIES})/")
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
# The functions in these files are the ops that users know by name.
_HAS_OPS = re.compile(r"/jax/_src/(nn|numpy|scipy)/|/optax/losses/|/flax/(linen|nnx/nn)/attention")
_LAYER = re.compile(r"layer:([^:]*):([^:]*):(model)?")


def layer_scope(name: str, kind: str, is_model: bool = False) -> AbstractContextManager[None]:
    """What is traced inside belongs to this layer, whose class is `kind`."""
    label = f"layer:{quote(name)}:{quote(kind)}:{'model' * is_model}"
    scope: AbstractContextManager[None] = jax.named_scope(label)
    return scope


class Setting(NamedTuple):
    """What an equation inherits from the calls and loops around it."""

    layer: Scope | None = None
    is_backward: bool = False
    is_differentiated: bool = False
    is_recomputed: bool = False
    iterations: tuple[int, ...] = ()

    def enter(self, eqn: Any) -> "Setting":
        layer, is_backward, is_differentiated, is_recomputed, _ = self
        for name, is_transformation in _compat.name_stack(eqn):
            if is_transformation and name == "transpose":
                is_backward, is_recomputed = True, False
            elif is_transformation and name == "jvp":
                is_differentiated = True
            elif name == "rematted_computation":  # a checkpoint repeats its forward pass
                is_backward, is_recomputed = False, True
            elif found := _LAYER.fullmatch(name):
                layer = Scope(unquote(found[1]), unquote(found[2]), is_model=bool(found[3]))
        return Setting(layer, is_backward, is_differentiated, is_recomputed, self.iterations)


class Place(NamedTuple):
    """One call of a JAX function. Its equations, and those of its derivative, have equal places.

    `function` is "" where the traceback does not name it. `caller` tells apart the calls on one
    line, and those within a library's layer.
    """

    line: Line | None
    caller: tuple[CodeType, int] | None
    function: str


def place_of(eqn: Any) -> Place:
    caller, function = None, ""
    for code, offset in _compat.frames(eqn):
        file = code.co_filename
        if _HAS_OPS.search(file) and code.co_qualname.isidentifier() and code.co_name[0] != "_":
            caller, function = None, code.co_name
        elif caller is None and _library_of(file) not in ("jax", "jaxlib", "python"):
            caller = code, offset
        if not _library_of(file):
            return Place(Line(file, _compat.line_number(code, offset)), caller, function)
    return Place(None, caller, function)


def is_jax_function(jaxpr: Any) -> bool:
    """Whether this is the body of one of JAX's own functions, such as `softmax`."""
    return bool(_HAS_OPS.search(jaxpr.debug_info.func_src_info or ""))


@lru_cache(4096)
def _library_of(file: str) -> str:
    """Empty for the user's own code."""
    if found := _IN_LIBRARY.search(file):
        return found[1]
    is_standard = file.startswith((_STANDARD, "<frozen")) and "-packages" not in file
    return "python" if is_standard or file.startswith(_OURS) else ""
