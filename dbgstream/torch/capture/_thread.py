"""Puts one thread's outermost calls on its tape, each with what a replay of it will need.

A module's first calls, and one in many after them, are surveys. These find out whether its forward
pass changes Python state, which is then copied before each call, and whether it communicates or
writes into tensors of its own, in which case it cannot be replayed and is probed as it runs.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..._diagnose.record import Origin
from .. import _compat
from .._sites import Call, Site
from ._loaders import Loaders
from ._probes import GradientProbes, Probes
from ._ranks import world_size
from ._recorder import Recorder
from ._replay import Replay
from ._state import Attributes, RandomState
from ._tape import MOST_ENTRIES, Entry, Result, Tape

_FIRST_SURVEYS = 2
_SURVEY_EVERY = 512


@dataclass
class Habits:
    """What is known of the calls of one module, or of one compiled function."""

    calls: int = 0
    obstacle: str = ""
    is_probed: bool = False
    uses_other_generators: bool = False
    stateful: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)
    # The outputs that need no gradient in training, where others do.
    metrics: set[str] = field(default_factory=set)


class Thread:
    def __init__(self, loaders: Loaders) -> None:
        self.tape = Tape(loaders)
        self.recorder = Recorder(self.tape)
        self.entry: Entry | None = None  # of the outermost call that is running
        self.probes: Probes | None = None
        self.replay: Replay | None = None
        # Those of the calls since the last backward pass, and of the one that is running.
        self.probed: list[Probes] = []
        self.gradient_probes: GradientProbes | None = None
        # The modules that have been called without gradients since the tape was cleared.
        self._evaluated: weakref.WeakSet[Any] = weakref.WeakSet()
        self.last_results: list[Result | None] = []
        self._backward_passes = self._passes_last_step = 0
        self._owner = threading.current_thread()
        self._habits = Habits()
        self._survey: dict[int, Attributes] | None = None
        self._collectives = 0

    @property
    def has_ended(self) -> bool:
        return not self._owner.is_alive()

    @property
    def looks_inside(self) -> bool:
        """Whether the inner calls of the running one are of interest."""
        return self.probes is not None or self._survey is not None

    def begin(
        self,
        function: Callable[..., Any],
        site: Site | None,
        habits: Habits,
        args: Any,
        kwargs: Any,
    ) -> Entry:
        if self.tape.entries >= MOST_ENTRIES:
            self.tape.clear()
        self.tape.prune(function)
        entry = self.tape.begin(function, args, kwargs, site.input_name if site else "input")
        entry.site, entry.is_finished = site, False
        entry.training = getattr(function, "training", True)
        is_survey = habits.calls < _FIRST_SURVEYS or not habits.calls % _SURVEY_EVERY
        habits.calls += 1
        obstacle = "its model is sharded" if site and site.model.is_sharded else habits.obstacle
        weight = _compat.first_parameter(function) if isinstance(function, nn.Module) else None
        if type(weight) is Tensor and not isinstance(function, torch.jit.ScriptModule):
            obstacle = "it was called with other weights than its own"
        if obstacle:
            self.tape.give_up(entry, obstacle)
        in_group = world_size() > 1
        if not entry.obstacle:
            entry.random = RandomState.now(others=is_survey or habits.uses_other_generators)
            for module in habits.stateful or ():
                entry.states.append(Attributes(module))
                entry.states[-1].let_go_of_graphs()
            if is_survey:
                self._survey = {}
                self._collectives = _compat.collectives_begun() if in_group else 0
        # Until a first call has ended, nobody knows whether it communicates.
        if site and (entry.obstacle or habits.is_probed or (in_group and habits.calls == 1)):
            is_received = in_group and any(held.requires_grad for held in entry.held)
            self.probes = entry.probes = Probes(Origin.RANK if is_received else Origin.DATA)
        self.entry, self._habits = entry, habits
        self.recorder.suspend()
        return entry

    def enter(self, module: nn.Module, call: Call | None, args: Any, kwargs: Any) -> None:
        """Of any module during the outermost call, that one included."""
        if self._survey is not None and id(module) not in self._survey:
            self._survey[id(module)] = Attributes(module)
        if self.probes is not None and call is not None:
            self.probes.enter(call, args, kwargs)

    def enter_compiled(self, modules: Iterable[nn.Module]) -> None:
        """The outermost call is compiled, so Python will see no call of these."""
        assert self.entry is not None
        self.entry.is_compiled = True
        for module in modules if self.looks_inside else ():
            self.enter(module, None, (), {})

    def end(self, output: Any, is_finished: bool) -> list[Tensor]:
        """Returns the call's results."""
        entry, survey = self.entry, self._survey
        self.entry = self.probes = self._survey = None
        self.recorder.resume()
        assert entry is not None
        entry.is_finished = is_finished
        for held in entry.held:
            held.accept_changes()
        if survey is not None:
            self._learn(entry, list(survey.values()))
        if entry.probes is not None and entry.modes.grad:
            self.probed = [*self.probed[-MOST_ENTRIES:], entry.probes]
        return self.tape.finish(entry, output)

    def _learn(self, entry: Entry, before: list[Attributes]) -> None:
        habits = self._habits
        assert entry.random is not None
        habits.uses_other_generators |= entry.random.others_have_moved()
        if not habits.uses_other_generators:
            entry.random = replace(entry.random, python=None, numpy=None)
        if world_size() > 1 and _compat.collectives_begun() != self._collectives:
            habits.obstacle = "its forward pass communicates with other ranks"
        # A first call may fill a table once and for all.
        if habits.calls > 1 and any(state.was_written_in_place() for state in before):
            habits.obstacle = "its forward pass writes into a cache of its own"
        if habits.obstacle:
            self.tape.give_up(entry, habits.obstacle)
            return
        known = {state.module for state in entry.states}
        for state in before:
            if state.module not in known and state.has_changed():
                habits.stateful.add(state.module)
                state.let_go_of_graphs()
                entry.states.append(state)

    def begin_evaluation(self, function: Any) -> None:
        """Of a call without gradients. A second of the same module begins another batch."""
        if function in self._evaluated:
            self.tape.clear()
            self._evaluated.clear()
        self._evaluated.add(function)

    def end_backward(self) -> None:
        """Clipping comes next, which is not worth recording, unless another batch does."""
        self.probed, self.gradient_probes, self.last_results = [], None, []
        self._backward_passes += 1
        is_accumulating = self._backward_passes < self._passes_last_step
        self.recorder.end_backward(is_accumulating and not self.recorder.is_busy_with_data)

    def end_step(self, will_train: bool) -> None:
        """The code that prepares the next batch is recorded too, unless there is much of it."""
        self.tape.clear()
        self.probed, self.last_results = [], []
        self._passes_last_step, self._backward_passes = self._backward_passes, 0
        self.recorder.begin_step()
        self.recorder.want(will_train and not self.recorder.is_busy_with_data)

    def forget(self) -> None:
        self.end_step(will_train=False)

    def run(self, replay: Replay) -> None:
        self.replay = replay
        self.recorder.suspend()
        try:
            with _compat.with_function_modes():
                replay.run()
        finally:
            self.replay = None
            self.recorder.resume()
