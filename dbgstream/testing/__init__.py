"""What the pytest fixtures hand out, and matchers for graph nodes. Needs no pytest."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._listener import BackgroundListener
    from ._matchers import (
        AssignedDevice,
        Const,
        ConstantValue,
        CtrlDeps,
        Inputs,
        Name,
        NodeWith,
        Op,
        find_node,
    )
    from ._tensors import Tensors

__all__ = [
    "AssignedDevice",
    "BackgroundListener",
    "Const",
    "ConstantValue",
    "CtrlDeps",
    "Inputs",
    "Name",
    "NodeWith",
    "Op",
    "Tensors",
    "find_node",
]

_MODULES = {"BackgroundListener": "._listener", "Tensors": "._tensors"}


# Every pytest run imports this package for the plugin, whether it uses it or not.
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, "._matchers"), __name__), name)


def __dir__() -> list[str]:
    return __all__
