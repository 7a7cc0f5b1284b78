"""Puts the ops that a thread runs outside any module on its tape: mostly those of the loss.

It is a TorchFunctionMode, and costs microseconds for each call that it sees. So it is off inside
modules, loaders, backward passes and optimizers, and gives up on a job that makes too many calls.
"""

import re
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._adapt.guard import log_failure
from .. import _compat
from ._state import RandomState
from ._tape import MOST_ENTRIES, SMALL_BYTES, Held, Packed, Result, Tape

# Of calls in one step. Past it, only what follows a model's result is recorded.
_MOST_DATA_CALLS = 400
_RANDOM = re.compile(
    r"dropout|rrelu|gumbel|bernoulli|multinomial|normal|poisson|attention|gamma|sample"
)
_IN_PLACE = re.compile(r"[a-z0-9_]*[a-z0-9]_|__i(add|sub|mul|truediv|div|pow|or|and)__|__setitem__")
_TESTS = {"isnan", "isinf", "isfinite", "item", "__float__"}
_KEEPS_ROWS = re.compile(
    r"to|cuda|cpu|float|half|bfloat16|double|long|view|reshape|flatten|clone|"
    r"contiguous|(un)?squeeze|_*(add|sub|mul|div|truediv)_*"
)
# What jobs and PyTorch itself call between a backward pass and the update, and that writes nothing.
_READS = {"item", "__float__", "__format__", "detach", "_record_function_enter_new"}
_is_compiling = torch.compiler.is_compiling


class Tested(NamedTuple):
    result: Result
    value: Tensor


class _Traits:
    """What a function's name says of it."""

    def __init__(self, name: str) -> None:
        self.is_random = bool(_RANDOM.search(name))
        self.is_in_place = bool(_IN_PLACE.fullmatch(name))
        self.is_test = name in _TESTS
        self.keeps_rows = bool(_KEEPS_ROWS.fullmatch(name))
        self.is_getter = name == "__get__"
        # These take no more than a shape from their argument, so their results are data.
        self.makes_data = name.endswith("_like") or name.startswith("new_")


_traits: dict[str, _Traits] = {}


class Recorder(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape
        self.is_wanted = False
        # The scalars that the job has tested, as it does with a loss before giving up on it.
        self.tested: deque[Tested] = deque(maxlen=16)
        self.is_busy_with_data = self.has_given_up = False
        self.has_graph = False  # whether a model's result awaits a backward pass
        # Whether it has seen every call since the last backward pass, and all of them only read.
        self.is_undisturbed = False
        self._is_on = False
        self._suspensions = self._data_calls = 0

    def want(self, wanted: bool) -> None:
        self.is_wanted = wanted and not self.has_given_up
        self._follow()

    def end_backward(self, wanted: bool) -> None:
        """It stays on the stack if it is handling the call of `backward`, as it mostly is."""
        self.has_graph = False
        self.want(wanted)
        self.is_undisturbed = self._is_on

    def suspend(self) -> None:
        self._suspensions += 1
        self.is_undisturbed = False
        self._follow()

    def resume(self) -> None:
        self._suspensions -= 1
        self._follow()

    def begin_step(self) -> None:
        self._data_calls = 0
        self.has_graph = False
        self.tested.clear()

    def _follow(self) -> None:
        """While it handles a call it is off the stack, and PyTorch puts it back afterwards."""
        on = self.is_wanted and not self._suspensions
        if on and not self._is_on:
            _compat.add_function_mode(self)
            self._is_on = True
        elif self._is_on and not on:
            self._is_on = not _compat.remove_function_mode(self)

    @_compat.not_compiled
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = _compat.all_keywords(function, kwargs)
        if _is_compiling():
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        self.is_undisturbed &= name in _READS
        if not self.is_wanted or self._suspensions:
            return function(*args, **kwargs)
        self._data_calls += 1
        if self._data_calls > _MOST_DATA_CALLS and not self.has_graph:
            self.is_busy_with_data, self.is_wanted = True, False
        traits = _traits.get(name) or _traits.setdefault(name, _Traits(name))
        before = None
        if traits.is_in_place or traits.is_random:
            before = self._guarded(self._before, traits, args)
        result = function(*args, **kwargs)
        if traits.is_test or traits.is_in_place or _holds_tensors(result):
            self._guarded(self._record, traits, function, args, kwargs, result, before)
        return result

    def _guarded(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if _compat.dispatch_modes() or _compat.transform() or _compat.in_backward():
            return None
        try:
            with _compat.without_function_modes():
                return method(*arguments)
        except Exception as error:
            log_failure("Recorder", error)
            return None

    def _before(self, traits: _Traits, args: tuple[Any, ...]) -> RandomState | Held | None:
        """What the op is about to overwrite: the generator's state, or data that it writes into."""
        if not any(map(self._is_computed, args)):
            return None
        if traits.is_random:
            return RandomState.now()
        target = args[0]
        if type(target) is not Tensor or self._is_computed(target) or target.is_sparse:
            return None
        return Held(target.clone()) if target.nbytes <= SMALL_BYTES else None

    def _is_computed(self, value: Any) -> bool:
        return self.tape.is_result(value) or (isinstance(value, Tensor) and not value.is_leaf)

    def _record(
        self,
        traits: _Traits,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        before: RandomState | Held | None,
    ) -> None:
        tape, first = self.tape, args[0] if args else None
        if traits.is_test:
            # A detached scalar that is only read is more likely a metric than the loss.
            is_loss = type(first) is Tensor and (first.requires_grad or isinstance(result, Tensor))
            if is_loss and first is not None and first.numel() == 1 and (found := tape.find(first)):
                self.tested.append(Tested(found, first.detach()))
            if not isinstance(result, Tensor):
                return
        if not torch.is_grad_enabled() and tape.enter_function():
            return
        if traits.is_in_place:
            result = first
        uses_results = tape.is_result(args) or tape.is_result(list(kwargs.values()))
        if traits.makes_data or not (uses_results or _has_graph(result)):
            self._record_data(traits, function, args, result)
            return
        if traits.is_in_place and before is None and not tape.is_result(first):
            return  # into a weight or a large store, which stays data
        if tape.entries >= MOST_ENTRIES:
            self.has_given_up, self.is_wanted = True, False
            return
        given = (None, *args[1:]) if isinstance(before, Held) else args
        self._data_calls -= self.has_graph
        entry = tape.begin(function, given, kwargs)
        if isinstance(before, RandomState):
            entry.random = before
        elif before is not None and isinstance(entry.args, Packed):
            entry.args.items[0] = before
            entry.held.append(before)
        if traits.is_in_place and isinstance(first, Tensor):
            entry.is_in_place = True
            tape.remember(first, Result(entry, 0))
            tape.changed_through(first, entry)
        else:
            tape.finish(entry, result)

    def _record_data(self, traits: _Traits, function: Any, args: Any, result: Any) -> None:
        if self._data_calls > _MOST_DATA_CALLS:
            return
        if type(result) is not Tensor or traits.is_getter:
            return
        batches = self.tape.loaders.items
        if traits.keeps_rows and batches and type(args[0]) is Tensor:
            items = batches.get(args[0])
            if items is not None and result.shape[:1] == (len(items),):
                batches[result] = items
        if result.is_floating_point() and not traits.makes_data:
            self.tape.log_data(function, args, result)


def _holds_tensors(result: Any) -> bool:
    if isinstance(result, (tuple, list)):
        return bool(result) and isinstance(result[0], Tensor)
    return isinstance(result, Tensor)


def _has_graph(result: Any) -> bool:
    first = result[0] if isinstance(result, (tuple, list)) and result else result
    return isinstance(first, Tensor) and first.grad_fn is not None
