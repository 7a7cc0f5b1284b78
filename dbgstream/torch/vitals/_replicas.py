"""Checksums of the weights that DistributedDataParallel is meant to keep equal."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..._core.symptom import Checksums
from .._sites import ParameterRef
from ._postbox import Postbox
from ._weights import is_measurable, norms_of

_MOST_SEARCHES = 4


class Replicas:
    def __init__(self) -> None:
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._searches = self._searched_for = 0

    def measure(
        self,
        parameters: Sequence[ParameterRef],
        postbox: Postbox,
        tell: Callable[[Checksums], None],
    ) -> None:
        if len(parameters) != self._searched_for and self._searches < _MOST_SEARCHES:
            # A module does not know its wrapper, and a wrapper that is bypassed is never called.
            self._searches, self._searched_for = self._searches + 1, len(parameters)
            everything = gc.get_objects()
            self._wrappers.update(
                e for e in everything if issubclass(type(e), DistributedDataParallel)
            )
        names = {id(each.get()): each.name for each in parameters}
        for wrapper in self._wrappers:
            shared = {
                names[id(weight)]: weight
                for key, weight in wrapper.module.named_parameters()
                if id(weight) in names and key not in wrapper.parameters_to_ignore
                if is_measurable(weight) and weight.requires_grad
            }
            group, keys = tuple(dist.get_process_group_ranks(wrapper.process_group)), list(shared)

            def receive(
                numbers: Iterator[float], group: tuple[int, ...] = group, keys: list[str] = keys
            ) -> None:
                tell(Checksums(group, dict(zip(keys, numbers, strict=True))))

            if shared and len(group) > 1:
                postbox.post(norms_of(list(shared.values())), receive)
