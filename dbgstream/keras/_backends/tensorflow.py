"""Keras on TensorFlow, in a graph, under XLA or eagerly.

Reading a variable copies nothing. TensorFlow copies it when it is written while that value is held.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import keras
import tensorflow as tf

from ..._adapt import Case, never_raises
from ...tensorflow import tap
from ...tensorflow._notes.graphs import ancestors, functions_in
from ...tensorflow._replay.tracer import Replayer
from .._hooks import probed
from .._names import data_of
from .._outputs import Outputs
from .._probe import Layout, Probe
from .base import Keep, Question, Ran, Runner, Shift, Task


def obstacle(model: Any) -> str:
    has_strategy = model._distribute_strategy is not None or tf.distribute.has_strategy()
    return "it runs under a tf.distribute strategy" if has_strategy else ""


class _Math:
    def level(self) -> object:
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    def mean(self, value: Any) -> Any:
        value = tf.cast(tf.stop_gradient(value), tf.float32)
        return tf.reshape(value if value.shape.rank == 0 else tf.reduce_mean(value), [1])

    def squares(self, tensors: Sequence[Any]) -> Any:
        dense = [each.values if isinstance(each, tf.IndexedSlices) else each for each in tensors]
        return 2 * tf.stack([tf.nn.l2_loss(tf.cast(each, tf.float32)) for each in dense])

    def join(self, vectors: Sequence[Any]) -> Any:
        return tf.concat(vectors, 0)


class BackendRunner(Runner):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._replayer = Replayer(self.step, self._name_of)
        self._steps: dict[bool, Any] = {}
        self._programs: dict[tuple[Keep, bool], Any] = {}
        # What each tracing has found out. A graph returns only tensors, under their number here.
        self._layouts: list[Layout] = []
        self._held: list[list[Any]] = []
        self._kept: dict[Keep, list[Any]] = {}

    def refresh(self) -> None:
        super().refresh()
        self._kept = {}

    def _name_of(self, layer: Any) -> str | None:
        site = self.names.site_of(layer)
        return None if site is None else site.name

    def function(self, execute: Callable[[Iterable[Any]], Any]) -> Callable[..., Any]:
        def function(given: Any) -> Any:
            return execute(given if self.task is Task.PREDICT else self._batches(given))

        return function

    def _batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        return itertools.islice(iterator, self.model.steps_per_execution)

    def tap(self, name: str, tensor: Any) -> Any:
        if isinstance(tensor, tf.IndexedSlices):
            values = tap(name, tensor.values, self.publisher)
            return tf.IndexedSlices(values, tensor.indices, tensor.dense_shape)
        return tap(name, tensor, self.publisher) if isinstance(tensor, tf.Tensor) else tensor

    def run(self, batch: Any, keep: Keep, is_tapped: bool, sample: Outputs | None) -> Ran:
        batch = keras.tree.map_structure(_plain, batch)
        if self.model.run_eagerly:
            if keep not in self._kept:
                self._kept[keep] = self._to_hold([each.value for each in self.variables()], keep)
            variables = list(self._kept[keep])
            values = [each.read_value() for each in variables]

            def hold(written: list[Any]) -> None:
                known = set(map(id, variables))
                new = [each.value for each in written if id(each.value) not in known]
                variables.extend(new)
                values.extend(each.read_value() for each in new)

            def create(make: Callable[..., Any], **options: Any) -> Any:
                """The first step may build the model and its metrics."""
                variables.append(variable := make(**options))
                with tf.init_scope():
                    values.append(variable.read_value())
                return variable

            onlookers = self.onlookers(is_tapped, sample)
            probe = Probe(
                self.names, _Math(), onlookers, hold if self.holds_updates(keep) else None
            )
            with tf.variable_creator_scope(create) if keep is Keep.TO_UNDO else nullcontext():
                outputs, layout, vector = self._instrumented(probe, batch)
        else:
            program = self._program(keep, is_tapped)
            if sample is not None:
                program.get_concrete_function(batch)  # which builds the model, if need be
                self._take_sample(batch, sample)
            (outputs, numbers), held = program(batch)
            ((key, vector),), ((held_key, values),) = numbers.items(), held.items()
            layout, variables = self._layouts[key], self._held[held_key]
        before = dict(zip(map(id, variables), values, strict=True))
        return Ran(
            batch,
            outputs,
            layout,
            vector,
            before=lambda variable: before.get(id(variable.value)),
            after=lambda variable: variable.value.read_value(),
            held=(variables, values),
        )

    def _to_hold(self, variables: Iterable[Any], keep: Keep) -> list[Any]:
        spared = {id(each.value) for each in self.spared(keep)}
        return [] if keep is Keep.NOTHING else [v for v in variables if id(v) not in spared]

    def _instrumented(self, probe: Probe, batch: Any) -> tuple[Any, Layout, Any]:
        with probed(probe):
            outputs = self.model.distribute_strategy.run(self.step, args=(batch,))
        if not tf.executing_eagerly():  # tracing it may have built the model
            self.refresh()
        loss = None if self.task is Task.PREDICT else probe.loss(outputs)
        return outputs, *probe.finish(loss, self.checked, [each.value for each in self.checked])

    def _program(self, keep: Keep, is_tapped: bool) -> Any:
        """The step, and around it a function that reads the variables which it turns out to use."""
        if is_tapped not in self._steps:
            # XLA cannot call Python.
            self._steps[is_tapped] = _traced(
                functools.partial(self._numbered, is_tapped),
                jit_compile=self.model.jit_compile and not is_tapped,
            )
        if (keep, is_tapped) not in self._programs:
            holding = functools.partial(self._holding, self._steps[is_tapped], keep)
            self._programs[keep, is_tapped] = _traced(holding, jit_compile=False)
        return self._programs[keep, is_tapped]

    def _numbered(self, is_tapped: bool, batch: Any) -> tuple[Any, dict[int, Any]]:
        probe = Probe(self.names, _Math(), self.onlookers(is_tapped))
        outputs, layout, vector = self._instrumented(probe, batch)
        self._layouts.append(layout)
        return outputs, {len(self._layouts) - 1: vector}

    def _holding(self, step: Any, keep: Keep, batch: Any) -> tuple[Any, dict[int, list[Any]]]:
        concrete = step.get_concrete_function(batch)
        self._held.append(variables := self._to_hold(concrete.variables, keep))
        held = {len(self._held) - 1: [each.read_value() for each in variables]}
        return concrete(batch), held

    @never_raises
    def _take_sample(self, batch: Any, sample: Outputs) -> None:
        sites = {s.name + end: s for s in self.names.sites.values() for end in ("", "/0")}
        with sample.timed():
            for name, iteration, tensor in self._replayer.look([batch], sites):
                sample.output(sites[name], iteration, tensor)

    def undo(self, ran: Ran) -> None:
        for variable, value in zip(*ran.held, strict=True):
            variable.assign(value)

    def find_use(self, ran: Ran, layers: Collection[str]) -> dict[str, bool]:
        found = {}

        def trace(batch: Any) -> None:
            shifts = {name: tf.constant(0.0) for name in layers}
            probe = Probe(self.names, _Math(), [Shift(shifts)])
            with probed(probe):
                logs = self.step(batch)
            if (loss := probe.loss(logs)) is None:
                return
            needed = set(ancestors([loss.op], data_only=True))
            for name, shift in shifts.items():
                # What is inside a loop or a branch need not come out of it.
                if shift.consumers() and not any(map(functions_in, shift.consumers())):
                    found[name] = shift.op in needed

        if ran.layout.has_loss and not self.model.run_eagerly:
            _traced(trace, jit_compile=False).get_concrete_function(ran.batch)
        return found

    def explain(self, ran: Ran, question: Question) -> Case | None:
        return self._replayer.explain(
            [ran.batch],
            step=question.step,
            first_step=question.first_step,
            before=zip(*ran.held, strict=True),
            is_compiled=self.is_compiled,
            pass_=question.pass_,
            data=dict(_dense_parts(data_of(ran.batch))),
        )


def _dense_parts(data: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, tensor in data.items():
        if isinstance(tensor, tf.Tensor):
            yield name, tensor
        elif isinstance(tensor, tf.SparseTensor | tf.RaggedTensor):
            yield f"{name}/values", getattr(tensor, "flat_values", tensor.values)


def _plain(leaf: Any) -> Any:
    """A dataset has an empty `Optional` for None, and `train_on_batch` passes NumPy's arrays on."""
    if isinstance(leaf, tf.experimental.Optional):
        return None
    return tf.convert_to_tensor(leaf) if hasattr(leaf, "__array_interface__") else leaf


def _traced(function: Callable[..., Any], jit_compile: bool) -> Any:
    def one_step_on_data(data: Any) -> Any:
        return function(data)

    return tf.function(
        one_step_on_data, autograph=False, reduce_retracing=True, jit_compile=jit_compile
    )
