"""Measures attention logits in a sampled step. No module returns them, and they can explode alone.

A function mode sees them. It is on only inside modules that look like attention, since it slows
every op, and never where it could change what runs.
"""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._guard import never_raises
from .._sites import Call, Site
from .._tree import is_dense

# The last queries of the batch's first row, and its first keys: a causal mask allows these pairs.
_QUERIES, _KEYS = 8, 64
_MASKED = -9000  # the mildest fill in use is -10,000, which is added to a logit


@functools.lru_cache(maxsize=1024)
def _attends(kind: type) -> bool:
    names = getattr(getattr(getattr(kind, "forward", None), "__code__", None), "co_names", ())
    is_named = re.search("(?i)attention|attn", kind.__name__)
    return bool(is_named or "scaled_dot_product_attention" in names)


class Attention(TorchFunctionMode):
    """`gaps` has, for each module's first call, how far its top logit is above their mean."""

    def __init__(self) -> None:
        super().__init__()
        self.gaps: dict[Site, Tensor] = {}
        self._calls: list[Call] = []

    def enter(self, call: Call) -> None:
        module = call.site.module()
        kind: type = type(module)
        if module is None or call.site in self.gaps or not _attends(kind):
            return
        # Under a mode, compiled code compiles again, and PyTorch's own layer gives up its kernel.
        if _compat.compiler_has_run() or not torch.is_grad_enabled():
            return
        if any(isinstance(each, nn.MultiheadAttention) for each in module.modules()):
            return
        if not self._calls:
            _compat.add_function_mode(self)
        self._calls.append(call)

    def leave(self, call: Call) -> None:
        if self._calls and self._calls[-1] is call:
            self._calls.pop()
            if not self._calls:
                _compat.remove_function_mode(self)

    @_compat.not_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = _compat.all_keywords(func, kwargs)
        result = func(*args, **kwargs)
        if getattr(func, "__name__", "") in _MEASURES and not _compat.is_tracing_graph():
            self._see(func.__name__, args, kwargs)
        return result

    @never_raises
    def _see(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if self._calls and (site := self._calls[-1].site) not in self.gaps:
            gap = None if _compat.transform() else _MEASURES[name](*args, **kwargs)
            if gap is not None:
                self.gaps[site] = gap


def _is_readable(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and is_dense(tensor) and tensor.dim() > 2 and tensor.numel() > 0


def _of_fused(
    query: Tensor, key: Tensor, *_: Any, scale: float | None = None, **__: Any
) -> Tensor | None:
    if not (_is_readable(query) and _is_readable(key)) or query.dim() != key.dim():
        return None
    queries = query.detach()[0, ..., -_QUERIES:, :].float()
    keys = key.detach()[0, ..., :_KEYS, :].float()
    width, heads = keys.size(-1), keys.shape[:-2].numel()
    if queries.shape[:-2].numel() % heads:
        return None
    # Heads that share their keys lie next to each other.
    queries, keys = queries.reshape(heads, -1, width), keys.reshape(heads, -1, width)
    with _compat.without_autocast():
        logits = queries.bmm(keys.mT)
    return (logits.amax(-1) - logits.mean(-1)).amax() * (width**-0.5 if scale is None else scale)


def _of_softmax(input: Tensor, dim: int | None = None, *_: Any, **__: Any) -> Tensor | None:
    if not _is_readable(input) or dim not in (-1, input.dim() - 1):
        return None
    logits = input.detach()[0, ..., -_QUERIES:, :].float()
    mean = logits.masked_fill(logits <= _MASKED, torch.nan).nanmean(-1)
    return (logits.amax(-1) - mean).nan_to_num(0, 0, 0).amax()


_MEASURES: dict[str, Any] = {"scaled_dot_product_attention": _of_fused, "softmax": _of_softmax}
