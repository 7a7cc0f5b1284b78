"""Finds whether the output of a module without gradients is used, or only computed and dropped.

Autograd cannot tell, since a cut graph looks like an unused one. So, in one step, the values are
followed from the module to the loss, whatever detaches or rounds them on the way.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .. import _compat
from .._sites import Model
from .._tree import leaves

_EXPORTS = frozenset(("numpy", "tolist", "__array__"))
# These take only a shape, a dtype or a device from their further arguments.
_OF_FIRST = frozenset(("to", "type_as", "view_as", "expand_as", "reshape_as"))


def can_trace(models: Iterable[Model]) -> bool:
    """A mode would make compiled code compile again, and turn off attention's inference kernel."""
    modules = (site.module() for model in models for site in model.sites.values())
    is_fused = any(
        isinstance(each, nn.MultiheadAttention) and not each.training for each in modules
    )
    return not is_fused and not _compat.compiler_has_run()


class Usage(TorchFunctionMode):
    """`in_model` tells whether a model's forward pass is running."""

    def __init__(self, layers: Collection[str], in_model: Callable[[], bool]) -> None:
        self.layers = frozenset(layers)
        self.used: set[str] = set()
        self._in_model = in_model
        self._sources: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._is_on = False

    def follow(self, layer: str, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._sources[tensor] = self._sources.get(tensor, frozenset()) | {layer}
        if not self._is_on:
            self._is_on = True
            _compat.add_function_mode(self)

    def stop(self, losses: Iterable[Any] = ()) -> None:
        for loss in losses:
            if isinstance(loss, Tensor):
                self.used |= self._sources.get(loss, frozenset())
        if self._is_on:
            self._is_on = False
            _compat.remove_function_mode(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **_compat.all_keywords(func, kwargs))
        name = getattr(func, "__name__", "")
        if not self._is_on or name.endswith("_like") or name.startswith("new_"):
            return result
        given = args[:1] if name in _OF_FIRST else (args, kwargs)
        sources = frozenset().union(*(self._sources.get(t, ()) for _, t in leaves(given, "", 3)))
        if sources and name in _EXPORTS and self._in_model():
            self.used |= sources  # outside a model it is for a log or a metric
        elif sources:
            for _, tensor in leaves(args[0] if name == "__setitem__" else result, "", 2):
                self._sources[tensor] = self._sources.get(tensor, frozenset()) | sources
        return result
