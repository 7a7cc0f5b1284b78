"""Calls of `tf.function`s. One that takes a gradient of variables is a step."""

import math
import time
from collections.abc import Sequence
from typing import Any

from ..._adapt import Case, Driver, never_raises
from ..._core.finding import Pass
from .. import _compat
from .._compat import Function, Graph, Handle, Tensor
from .._notes import graphs
from .._notes.layers import Site, Weight, registry
from .._notes.traced import Label, notes_of
from .._replay.tracer import Call, explain, labels_of, recompute
from .._state import Meter, Reader, Snapshot, handles_of, is_float_variable
from .judge import Judge, Step
from .sampler import Sampler
from .variant import Role, Variant
from .watches import Watches


class Program:
    """What is known of one traced function. Inputs go by their position."""

    def __init__(self, function: Function, args: Sequence[Tensor]) -> None:
        graph = function.graph
        self.name = str(graph.name)
        self.is_xla = graphs.asks_for_xla(function.cached_definition)
        all_notes = [notes_of(each) for each in graphs.graphs_used_by(graph)]
        trained = [number for notes in all_notes for number, _ in notes.gradients]
        self.trained, self.owner = set(trained), next(iter(trained), None)
        self.has_replicas = any(notes.has_replicas for notes in all_notes)
        self._optimizers = [each for notes in all_notes for each in notes.optimizers]
        self.has_labels = any(notes.labels for notes in all_notes)
        self.variables = [at for at, arg in enumerate(args) if _compat.variable_dtype(arg)]
        read_only = _compat.read_only_inputs(graph)
        self.written = [at for at in self.variables if at not in read_only]
        # A step that is tried again with the same noise may well fail again.
        generators = set(
            map(_compat.number_of, handles_of(filter(_compat.is_random_state, graph.variables)))
        )
        self.random = [at for at in self.written if _compat.number_of(args[at]) in generators]
        self.names: set[str] | None = None
        self.trainer: Trainer | None = None
        self.was_tried = False

    @property
    def optimizers(self) -> list[Any]:
        return [optimizer for each in self._optimizers if (optimizer := each()) is not None]

    def save(self, snapshot: Snapshot, args: Sequence[Tensor]) -> None:
        snapshot.add([args[at] for at in self.written])
        snapshot.leave_out_of_undo(args[at] for at in self.random)

    def offer(self, watches: Watches, graph: Graph) -> set[str]:
        """The names that a replay can give."""
        if self.names is None:
            self.names = {watches.offer(label, tensor) for label, tensor in labels_of(graph)}
        return self.names


@never_raises
def program_of(function: Function, args: Sequence[Tensor]) -> Program | None:
    graph = _compat.graph_of(function)
    if graph is None:
        return None
    derived = notes_of(graph).derived
    if function.name not in derived:
        derived[function.name] = None  # if it cannot be read, once is enough
        derived[function.name] = Program(function, args)
    program: Program | None = derived[function.name]
    return program


class Trainer:
    """Runs a function that trains, and reads its numbers."""

    def __init__(
        self, function: Function, program: Program, args: Sequence[Tensor], driver: Driver
    ) -> None:
        self.variant = variant = Variant(function)
        self.results = len(function.cached_definition.signature.output_arg)
        self._program = program
        self._extras = {
            role: [at for at, extra in enumerate(variant.extras) if extra.role is role]
            for role in Role
        }
        self._extras[Role.LEARNING_RATE] = self._extras[Role.LEARNING_RATE][:1]
        self._losses: dict[int, list[int]] = {}  # by their owner
        for at in self._extras[Role.LOSS]:
            self._losses.setdefault(variant.extras[at].owner, []).append(at)
        self._sort_variables(args)
        self._readers: dict[bool, Reader] = {}
        self._meter: Meter | None = None
        self._can_sample = True
        if _trains_in_a_loop(function.graph):
            self._can_sample = False
            text = (
                f"{program.name} trains inside a loop or a branch of its graph, so each call "
                "counts as one step, with no loss, and a skip undoes the whole call. To see each "
                "update, call the step from Python."
            )
            driver.notice(text)
            driver.unseen(text)

    def _sort_variables(self, args: Sequence[Tensor]) -> None:
        program, number_of = self._program, _compat.number_of
        slots = {number_of(h) for each in program.optimizers for h in handles_of(each.variables)}
        scalers = (each for each in program.optimizers if hasattr(each, "dynamic_scale"))
        self._scale = handles_of(each.dynamic_scale for each in scalers)[:1]
        # An optimizer's state plays no part before the update, so a replay can do without it.
        self._replayed = [at for at in program.written if number_of(args[at]) not in slots]
        floats = [at for at in program.variables if is_float_variable(args[at])]
        self._trained = [at for at in floats if number_of(args[at]) in program.trained]
        shapes = {str(_compat.variable_shape(args[at])) for at in self._trained}

        def is_buffer(handle: Handle) -> bool:
            """A metric may be NaN and harm nothing. A sum of gradients has a weight's shape."""
            shape = _compat.variable_shape(handle)
            return bool(registry.weight_of(handle) or (shape.rank and str(shape) in shapes))

        others = set(floats) & set(self._replayed) - set(self._trained)
        self._buffers = [at for at in sorted(others) if is_buffer(args[at])]
        self.updates = bool(set(self._trained) & set(program.written)) or not self._trained
        self._optimized = {number_of(args[at]) for at in program.written}

    def before_call(self, step: Step, args: Sequence[Tensor]) -> None:
        positions = self._program.written if step.can_undo else self._replayed
        handles = [args[at] for at in positions]
        if step.can_undo not in self._readers:
            self._readers[step.can_undo] = Reader(handles)
        step.before.add(handles, self._readers[step.can_undo](handles))
        step.before.leave_out_of_undo(args[at] for at in self._program.random)

    def after_call(
        self, judge: Judge, step: Step, graph: Graph, args: Sequence[Tensor], extras: list[Tensor]
    ) -> None:
        self._measure(judge, step, args, extras)
        saved = {self.variant.extras[at].name: extras[at] for at in self._extras[Role.SAVED]}
        call = Call(graph, args, step.before.values, saved, self._program.is_xla)
        step.readings.task, step.readings.batch = self._program.name, call.batch
        step.uses_float16 = lambda: graphs.uses_float16(graph)
        driver, number = judge.driver, step.number
        pass_: Pass = "forward" if step.has_bad_loss else "backward"
        if self.updates or step.is_suspect:
            step.explain = lambda: self._explain(call, number, driver.first_step, pass_)
        if step.sampler is not None and not self._can_sample:
            step.sampler = None
        if step.sampler is not None:
            self._prepare_sample(step, step.sampler, graph)
        obstacle = look(judge.watches, step.sampler, self._program, call)
        if obstacle and step.sampler is not None:
            step.sampler, self._can_sample = None, False
            driver.unseen(f"The layers of {self._program.name} were not sampled: {obstacle}.")
        if self.updates:
            step.is_updated = True
            judge.settle()
        else:
            judge.await_update(step)

    def _explain(self, call: Call, number: int, first_step: int, pass_: Pass) -> Case:
        case = explain(call, number, first_step, pass_)
        if self._program.has_replicas and case.finding.samples:
            case.add_details("Rows are counted within one replica's share of the batch.")
        return case

    def _measure(
        self, judge: Judge, step: Step, args: Sequence[Tensor], extras: list[Tensor]
    ) -> None:
        number_of = _compat.number_of
        positions = [judge.position_of(step, owner) for owner in self._losses]
        step.trained |= {number_of(args[at]): args[at] for at in self._trained}
        step.buffers |= {number_of(args[at]): args[at] for at in self._buffers}
        roles = Role.SCALED_LOSS, Role.GRADIENT_SQUARES, Role.LEARNING_RATE
        groups = *self._losses.values(), *(self._extras[role] for role in roles)
        sums = [*([extras[at] for at in group] for group in groups), self._scale]
        weights = [args[at] for at in self._trained] if self.updates else []
        squares = [weights, [args[at] for at in self._buffers]]
        self._meter = self._meter or Meter(sums, squares)
        *totals, in_weights, in_buffers = self._meter([t for g in (*sums, *squares) for t in g])
        *_, scaled, half_squares, rate, scale = (
            total if group else None for total, group in zip(totals, sums, strict=True)
        )
        for position, loss in zip(positions, totals, strict=False):
            step.add_loss(position, loss)
        in_gradients = None if half_squares is None else 2 * half_squares
        step.add_numbers(sum(step.losses.values()), scaled, in_gradients)
        if self._program.has_replicas:  # their norms do not tell that of their sum
            step.readings.gradient_norm = None
        step.readings.learning_rate, step.next_loss_scale = rate, scale
        step.has_bad_buffer = not math.isfinite(in_buffers)
        if self.updates:
            step.weights_are_finite = math.isfinite(in_weights + in_buffers)

    def _prepare_sample(self, step: Step, sampler: Sampler, graph: Graph) -> None:
        sampler.rate, sampler.scale = step.readings.learning_rate, step.readings.loss_scale or 1
        sampler.optimized = self._optimized if self.updates else None
        if notes_of(graph).losses:
            ops = graphs.ancestors((loss.op for loss in notes_of(graph).losses), data_only=True)
            sites = notes_of(graph).sites
            sampler.used = {site for op in ops if (site := sites.get(_compat.place_of(op)))}


def look(watches: Watches, sampler: Sampler | None, program: Program, call: Call) -> str:
    """Computes again what watches and vitals want of a call. Returns why it could not."""
    names = watches.open & program.offer(watches, call.graph)
    if not names and sampler is None:
        return ""
    numbers = {weight: number for number, weight in list(registry.weights.items())}
    sums: dict[int, Tensor] = {}  # of the replicas' gradients

    def is_sampled(label: Label) -> bool:
        return sampler is not None and isinstance(label.owner, Weight) == label.is_gradient

    def take(label: Label, tensor: Tensor) -> None:
        if sampler is not None and is_sampled(label):
            if isinstance(label.owner, Site):
                sampler.see_layer(label.owner, label.suffix, tensor)
            elif label.owner in numbers and program.has_replicas:
                sums[numbers[label.owner]] = sums.get(numbers[label.owner], 0) + tensor
            elif label.owner in numbers:
                sampler.see_gradient(numbers[label.owner], tensor)
        if label.name() in names:
            watches.send(label.name(), tensor, is_copy=True)

    began = time.perf_counter()
    obstacle = recompute(call, lambda label: is_sampled(label) or label.name() in names, take)
    if sampler is not None:
        for number, gradient in sums.items():
            sampler.see_gradient(number, gradient)
        sampler.seconds = time.perf_counter() - began
    if obstacle:
        watches.cannot_fire(names, obstacle)
    return obstacle


def _trains_in_a_loop(graph: Graph) -> bool:
    def called(outer: Graph) -> list[Graph]:
        calls = [op for op in outer.get_operations() if op.type in graphs.CALLS]
        return [outer, *(each for op in calls for each in called(graphs.graphs_in(op)[0]))]

    reached = called(graph)
    return any(
        notes_of(each).gradients and not any(each is other for other in reached)
        for each in graphs.graphs_used_by(graph)
    )
