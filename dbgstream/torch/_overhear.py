"""Overhears a job testing its loss, for one that finds it bad never calls `backward()`.

Nothing leads forward from a model's output to the loss, so the tests themselves have stand-ins.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from ._harmless import not_compiled

_TESTS = ("isnan", "isinf", "isfinite")
_READS = ("item", "__float__")
_is_compiling = torch.compiler.is_compiling


class _StandIn:
    """Equal to the original, since the compiler and tensor subclasses look functions up."""

    def __init__(self, original: Any, heard: Callable[[Any], None]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._heard = original, heard

    @not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _is_compiling() and args and type(args[0]) is torch.Tensor and args[0].requires_grad:
            self._heard(args[0])
        return self._original(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> Any:
        return getattr, (torch._C._VariableFunctionsClass, self._original.__name__)


class _Method(_StandIn):
    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        return self._original if tensor is None else types.MethodType(self, tensor)


@functools.cache  # TorchScript knows them by their ids, so they must never be freed
def stand_ins(heard: Callable[[Any], None]) -> list[tuple[Any, str, Any]]:
    """Each with the owner and the name of what it stands in for."""
    functions = {name: _StandIn(getattr(torch, name), heard) for name in _TESTS}
    for name, function in functions.items():
        torch.jit._builtins._register_builtin(function, f"aten::{name}")
    methods = {name: _Method(getattr(torch.Tensor, name), heard) for name in _TESTS + _READS}
    owners = ((torch, functions), (torch.Tensor, methods))
    return [(owner, name, each) for owner, named in owners for name, each in named.items()]
