"""The ops that run under an eager tape, kept so that a fault can be traced afterwards.

An eager loop has no function to call again. So each op is noted, with only those tensors that
no noted op can make again: the batch, the values of variables, random numbers.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import tensorflow as tf

from ..._adapt import Case, explained, unexplained
from ..._core.finding import Pass
from ..._diagnose.record import LOSS, Line, Origin, Scope, StepRecord
from .. import _compat
from .._compat import Function, Handle, Tensor
from .._notes import graphs, hooks
from .._notes.layers import Site, scope_of
from .._notes.lines import current_line
from .._notes.traced import notes_of
from .flow import Flow, Place, count_bad
from .interpreter import Frame, Interpreter
from .tracer import Follower, weights_by_name

_MOST_OPS = 500_000
_FUNCTION = "TfFunction"


class Entry(NamedTuple):
    """An input is a tensor, or the number of an earlier output."""

    type: str
    attributes: Any  # for a call, the function
    inputs: list[Any]
    outputs: list[int]
    results: Sequence[Tensor] | None  # if running it again would not give them
    site: Site | None
    line: tuple[str, int] | None
    pass_: Pass
    forward: int | None  # the id of the attributes of the op whose gradient this is part of


class Journal:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.is_muted = False
        self.pass_: Pass = "forward"
        self.forward: int | None = None
        self._made: set[int] = set()
        self._is_whole = True
        self._starts = 0  # a fault may be explained while its tape is still open

    def start(self) -> None:
        self._starts += 1
        _compat.add_op_callback(self._see_op)

    def stop(self) -> None:
        self._starts -= 1
        if not self._starts:
            _compat.remove_op_callback(self._see_op)

    @contextmanager
    def muted(self) -> Iterator[None]:
        before, self.is_muted = self.is_muted, True
        try:
            yield
        finally:
            self.is_muted = before

    def _see_op(
        self,
        kind: str | bytes,
        inputs: Any,
        attributes: Any,
        outputs: Any,
        op_name: Any = None,
        graph: Any = None,
    ) -> None:
        if graph is None and not self.is_muted:
            try:
                kind = kind if isinstance(kind, str) else kind.decode()
                self._add(kind, attributes, inputs, outputs or (), _compat.is_stateful(kind))
            except Exception:  # it would surface in the job's own op
                self._is_whole = False

    def add_call(self, function: Function, args: Sequence[Tensor], outputs: Any) -> None:
        self._add(_FUNCTION, function, args, outputs or (), True)

    def _add(self, kind: str, attributes: Any, inputs: Any, outputs: Any, keeps: bool) -> None:
        if len(self.entries) >= _MOST_OPS:
            self._is_whole = False
            return
        made, number_of = self._made, _compat.number_of
        given = [number if (number := number_of(each)) in made else each for each in inputs]
        numbers = [number_of(each) for each in outputs]
        made.update(numbers)
        results = list(outputs) if keeps else None
        place = hooks.thread.site, current_line(), self.pass_, self.forward
        self.entries.append(Entry(kind, attributes, given, numbers, results, *place))

    def maker_of(self, tensor: Tensor) -> Entry | None:
        number = _compat.number_of(tensor)
        if number not in self._made:
            return None
        return next((entry for entry in reversed(self.entries) if number in entry.outputs), None)

    def batch(self) -> dict[str, Tensor]:
        """What came from outside the tape, and has as many rows as the first such tensor."""
        given = {
            _compat.number_of(each): each
            for entry in self.entries
            for each in entry.inputs
            if entry.pass_ == "forward" and not isinstance(each, int) and each.shape.rank
        }
        likely = (each for each in given.values() if each.shape.rank > 1 or each.dtype.is_floating)
        rows = next((each.shape[0] for each in likely), None)
        batch = [each for each in given.values() if each.shape[0] == rows]
        return {f"input/{index}": each for index, each in enumerate(batch[:16])}

    def uses_float16(self) -> bool:
        half = tf.float16.as_datatype_enum
        casts = (entry.attributes for entry in self.entries if entry.type == "Cast")
        return any(each[each.index("DstT") + 1] == half for each in casts)

    def sites_behind(self, tensors: Sequence[Tensor]) -> set[Site]:
        """The layers whose ops these tensors are computed from."""
        needed, sites = set(map(_compat.number_of, tensors)), set()
        for entry in reversed(self.entries):
            if not needed.isdisjoint(entry.outputs):
                needed.update(each for each in entry.inputs if isinstance(each, int))
                sites.add(entry.site)
        return {site for site in sites if site is not None}

    def explain(
        self,
        step: int,
        first_step: int,
        harms: Callable[[], Mapping[str, tuple[Pass, Tensor]]],
        weights: Sequence[Handle],
        before: Mapping[int, Tensor],
    ) -> Case:
        """`harms` names the tensors or variables that may be bad, the likeliest cause first.

        What it computes is added to the journal.
        """
        data = self.batch()
        self.start()
        try:
            suspects = harms()
        finally:
            self.stop()
        guess: Pass = next((pass_ for pass_, _ in suspects.values()), "backward")
        if not self._is_whole:
            obstacle = f"not all of its ops were noted (the limit is {_MOST_OPS:,})"
            return unexplained(step, guess, Scope(LOSS), data=data, obstacle=obstacle)
        rerun = _Rerun(self.entries, data, before)
        with self.muted():
            rerun.run(keep={_compat.number_of(tensor) for _, tensor in suspects.values()})
        for name, (pass_, tensor) in suspects.items():
            if harm := rerun.flow.value_of(rerun.values.get(_compat.number_of(tensor), tensor)):
                harm.name = harm.name or name
                record = StepRecord(step, pass_, harm, rerun.flow.batch_rows, first_step)
                return explained(record, data=data, weights=weights_by_name(weights, before))
        return unexplained(step, guess, Scope(LOSS), data=data)


class _Rerun:
    """Runs the entries again for a `Flow`. `values` go by the number of the original tensor."""

    def __init__(
        self, entries: list[Entry], data: Mapping[str, Tensor], before: Mapping[int, Tensor]
    ) -> None:
        self.flow = Flow()
        self.values: dict[int, Tensor] = {}
        self._entries = entries
        self._by_attributes = {id(entry.attributes): entry for entry in entries}
        self._interpreter = Interpreter(before, {}, Follower(self.flow).visit)
        for name, tensor in data.items():
            self.flow.add_data(name, tensor)

    def run(self, keep: set[int]) -> None:
        last_use = {number: entry for entry in self._entries for number in self._needs(entry)}
        for entry in self._entries:
            inputs = self._inputs(entry)
            for given in entry.inputs:
                if not isinstance(given, int) and given.shape.rank:
                    self.flow.add_source("a tensor from outside the tape", given, Origin.DATA)
            outputs = entry.results
            if outputs is None:
                outputs = _compat.run_op(
                    entry.type, inputs, _given(entry.attributes), len(entry.outputs)
                )
            if entry.type == _FUNCTION:
                self._follow_call(entry, inputs, outputs)
            self.flow.see(entry.type, inputs, outputs, lambda: self._place(entry))  # noqa: B023
            self.values.update(zip(entry.outputs, outputs, strict=True))
            for number in self._needs(entry):
                if last_use[number] is entry and number not in keep:
                    self.values.pop(number, None)

    def _forward(self, entry: Entry) -> Entry:
        while entry.forward is not None and entry.forward in self._by_attributes:
            earlier = self._by_attributes[entry.forward]
            if earlier is entry:
                break
            entry = earlier
        return entry

    def _needs(self, entry: Entry) -> list[int]:
        return [e for e in (*entry.inputs, *self._forward(entry).inputs) if isinstance(e, int)]

    def _inputs(self, entry: Entry) -> list[Tensor]:
        return [self.values[each] if isinstance(each, int) else each for each in entry.inputs]

    def _place(self, entry: Entry) -> Place:
        forward = self._forward(entry)
        line = Line(*forward.line) if forward.line else None
        return Place(forward.type, scope_of(forward.site), entry.pass_, line, self._inputs(forward))

    def _follow_call(self, entry: Entry, inputs: list[Tensor], outputs: Sequence[Tensor]) -> None:
        """A bad output that the replay does not show is left to be blamed on the whole call."""
        function = entry.attributes
        is_xla = graphs.asks_for_xla(function.cached_definition)
        frame = Frame(notes_of(function.graph), ">", entry.site, entry.pass_, is_xla)
        again = self._interpreter.run(function.graph, inputs, frame)
        for output, copy in zip(outputs, again, strict=False):
            if _compat.is_eager(copy) and (output.dtype == tf.variant or count_bad(output)):
                self.flow.alias(_compat.number_of(output), copy)


def _given(attributes: Any) -> tuple[Any, ...] | None:
    """An attribute that was left at its default is noted as None."""
    pairs = zip((attributes or ())[::2], (attributes or ())[1::2], strict=True)
    return tuple(item for pair in pairs if pair[1] is not None for item in pair) or None
