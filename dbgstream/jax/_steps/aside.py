"""Programs that run beside a step, on its arguments, so that the step itself stays as it is."""

from typing import Any

from ..._core.errors import Unsupported
from .. import _compat
from .._capture import Setting
from .walk import rewritten


def without_effects(closed: Any, keeps_taps: bool = False) -> Any:
    """A step's jaxpr, less what it prints and taps. Raises if it has effects that it depends on."""

    def change(eqn: Any, _: Setting) -> Any | None:
        if eqn.primitive.name == "dbgstream_tap":
            return eqn if keeps_taps else _compat.as_copy(eqn)
        if eqn.primitive.name == "pure_callback":  # many are not as pure as they claim
            raise Unsupported("its pure_callback would be called twice")
        if not _compat.has_effects(eqn):
            return eqn
        if eqn.outvars:
            raise Unsupported(f"its {eqn.primitive.name} has effects, which would happen twice")
        return None

    return rewritten(closed, change)
