"""Keras on JAX, whose step takes the model's state and returns the next.

The state that must outlive a step is simply not donated to it, so the arithmetic is the job's own.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.interpreters.partial_eval import dce_jaxpr
from keras.src.trainers.data_adapters.data_adapter_utils import PartialBatchList

from ..._adapt import Case, explained, never_raises
from ..._adapt.cases import Tensors
from ..._core.refs import gradient_of
from ...jax import tap
from ...jax._capture import layer_scope, record_step
from ...jax._steps.aside import without_effects
from .._hooks import probed
from .._names import Names, Site, data_of, leaves, with_data
from .._outputs import Outputs, reduce
from .._probe import Layout, Onlooker, Probe
from .base import Keep, Question, Ran, Runner, Shift, Task

jax.tree_util.register_static(Layout)

# Running ahead holds the weights once more, and gains little in a large model's long step.
_MOST_BYTES_AHEAD = 64 << 20
_GROUPS = {
    Task.FIT: ("trainable", "non_trainable", "optimizer", "metrics"),
    Task.EVALUATE: ("trainable", "non_trainable", "metrics"),
    Task.PREDICT: ("trainable", "non_trainable"),
}


def obstacle(model: Any) -> str:
    if keras.config.is_nnx_enabled():
        return "it runs in Keras's NNX mode"
    return "it runs on several hosts" if jax.process_count() > 1 else ""


class _Math:
    def level(self) -> object:
        return get_opaque_trace_state()

    def mean(self, value: Any) -> Any:
        return jnp.mean(jnp.asarray(value, jnp.float32)).reshape(1)

    def squares(self, tensors: Sequence[Any]) -> Any:
        return jnp.stack([jnp.sum(jnp.square(each.astype(jnp.float32))) for each in tensors])

    def join(self, vectors: Sequence[Any]) -> Any:
        return jnp.concatenate(vectors)


class BackendRunner(Runner):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # During an execution: the state, flat, and its structure.
        self._state: list[Any] = []
        self._tree = jax.tree.structure(())
        self._places: dict[int, int] = {}  # by the id of the variable
        self._donated: dict[Keep, frozenset[int]] = {}
        self._programs: dict[tuple[Any, ...], Any] = {}
        self._measure = jax.jit(self._measured, static_argnums=0)
        self._sample = Outputs()

    def refresh(self) -> None:
        super().refresh()
        variables = [each for group in _GROUPS[self.task] for each in self._variables_of(group)]
        self._places = {id(each): at for at, each in enumerate(variables)}
        self._donated = {
            keep: frozenset(self._places[id(each)] for each in self.moments(keep)) for keep in Keep
        }
        if self.task is Task.FIT:
            self._donated[Keep.NOTHING] = frozenset(range(len(variables)))
            held = set(range(len(self._state))) - self._donated[Keep.TO_REPLAY]
            size = sum(self._state[at].nbytes for at in held)
            self.can_run_ahead = self.is_compiled and size <= _MOST_BYTES_AHEAD

    def _variables_of(self, group: str) -> Any:
        if group == "optimizer":
            return self.model.optimizer.variables
        return getattr(self.model, f"{group}_variables")

    def function(self, execute: Callable[[Iterable[Any]], Any]) -> Callable[..., Any]:
        def function(state: Any, iterator: Iterator[Any]) -> Any:
            batches = self._batches(iterator)
            self._state, tree = jax.tree.flatten(state)
            if tree != self._tree:  # a layer has been frozen or thawed
                self._tree = tree
                self.refresh()
            try:
                return execute(batches), self._tree.unflatten(self._state)
            finally:
                self._state = []

        return function

    def _batches(self, iterator: Iterator[Any]) -> Sequence[Any]:
        given = next(iterator)
        if self.model.steps_per_execution == 1:
            return [given]
        if isinstance(given, PartialBatchList):
            return list(given)
        return _unstacked(given)  # type: ignore[no-any-return]

    def value(self, variable: Any) -> Any:
        return self._state[self._places[id(variable)]]

    def assign(self, variable: Any, value: Any) -> None:
        self._state[self._places[id(variable)]] = value

    def pass_on(self, earlier: Ran, later: Ran) -> None:
        _, kept, new = later.held
        for at, each in enumerate(kept):
            if each is None:
                earlier.held[2][at] = new[at]

    def hand_back(self) -> None:
        keys = [f"{group}_variables" for group in _GROUPS[self.task]]
        self.model._jax_state = dict(zip(keys, self._tree.unflatten(self._state), strict=True))
        self.model._jax_state_synced = False
        self.model.state_sync()

    def tap(self, name: str, tensor: Any) -> Any:
        return tap(name, tensor, self.publisher)

    def run(self, batch: Any, keep: Keep, is_tapped: bool, sample: Outputs | None) -> Ran:
        old, places, tree = self._state, self._places, self._tree
        if sample is not None:
            self._sample = sample
        if self.is_compiled:
            if sample is not None:
                self._take_sample(batch)
            donated = self._donated[keep]
            kept = [None if at in donated else each for at, each in enumerate(old)]
            given = [each if at in donated else None for at, each in enumerate(old)]
            program = self._program(is_tapped)
        else:
            kept, given = old, [None] * len(old)
            onlookers = self.onlookers(is_tapped, sample and _Sampler(self._add_output))
            program = functools.partial(self._instrumented, tree, onlookers)
        outputs, changed, layout, vector = program(kept, given, batch)
        new = self._state = _filled(changed, old)

        def finder(state: list[Any]) -> Callable[[Any], Any]:
            return lambda variable: state[places[id(variable)]] if id(variable) in places else None

        return Ran(batch, outputs, layout, vector, finder(kept), finder(new), (tree, kept, new))

    def _program(self, is_tapped: bool) -> Any:
        key = self._tree, is_tapped
        if key not in self._programs:
            tree = self._tree

            def step(kept: list[Any], given: list[Any], batch: Any) -> Any:
                return self._instrumented(tree, self.onlookers(is_tapped), kept, given, batch)

            is_sharded = keras.distribution.distribution() is not None
            shardings = [each.sharding for each in self._state] if is_sharded else None
            self._programs[key] = jax.jit(
                step, donate_argnums=1, out_shardings=(None, shardings, None, None)
            )
        return self._programs[key]

    def _call(self, tree: Any, state: list[Any], batch: Any, probe: Probe) -> tuple[Any, list[Any]]:
        groups = tree.unflatten(state)
        with probed(probe):
            outputs, new = self.step(groups, batch)
        return outputs, jax.tree.leaves((groups[0], new) if self.task is Task.PREDICT else new)

    def _instrumented(
        self, tree: Any, onlookers: list[Onlooker], kept: list[Any], given: list[Any], batch: Any
    ) -> tuple[Any, list[Any], Layout, Any]:
        probe = Probe(self.names, _Math(), onlookers)
        outputs, new = self._call(tree, _filled(kept, given), batch, probe)
        loss = None if self.task is Task.PREDICT else probe.loss(outputs)
        values = [new[self._places[id(each)]] for each in self.checked]
        # XLA would copy a frozen weight only to return it.
        changed = [
            None if after is before else after for before, after in zip(kept, new, strict=True)
        ]
        return outputs, changed, *probe.finish(loss, self.checked, values)

    @never_raises
    def _take_sample(self, batch: Any) -> None:
        """In a program of its own, of which XLA keeps only the forward pass."""
        jax.block_until_ready(self._state)
        with self._sample.timed():
            self._measure(self._tree, self._state, batch)
            jax.effects_barrier()

    def _measured(self, tree: Any, state: list[Any], batch: Any) -> None:
        self._call(tree, state, batch, Probe(self.names, _Math(), [_Sampler(self._add_output)]))

    def _add_output(self, position: int, site: Site, dtype: str, vector: Any) -> None:
        self._sample.add(position, site, dtype, np.asarray(vector))

    def undo(self, ran: Ran) -> None:
        _, kept, new = ran.held
        self._state = _filled(kept, new)

    def find_use(self, ran: Ran, layers: Collection[str]) -> dict[str, bool]:
        tree, kept, new = ran.held
        shifted: set[str] = set()

        def loss(shifts: list[Any]) -> Any:
            shift = Shift(dict(zip(layers, shifts, strict=True)))
            probe = Probe(self.names, _Math(), [shift])
            logs, _ = self._call(tree, _filled(kept, new), ran.batch, probe)
            shifted.update(shift.shifted)
            return probe.loss(logs)

        if not (self.is_compiled and ran.layout.has_loss):
            return {}
        # What is only printed does not reach the loss.
        jaxpr = without_effects(jax.make_jaxpr(loss)([0.0] * len(layers))).jaxpr
        uses = zip(layers, dce_jaxpr(jaxpr, [True])[1], strict=True)
        return {name: is_used for name, is_used in uses if name in shifted}

    def explain(self, ran: Ran, question: Question) -> Case | None:
        tree, kept, new = ran.held
        state, named = _filled(kept, new), self.names.weights
        places = {named[key].name: at for key, at in self._places.items() if key in named}

        def replay(weights: Tensors, data: Tensors) -> dict[str, Any]:
            given = list(state)
            for name, at in places.items():
                given[at] = weights[name]
            witness = _Witness(self.names)
            probe = Probe(self.names, _Math(), [witness])
            whole = {
                name: type(each)((data[f"{name}/values"], each.indices), shape=each.shape)
                for name, each in sparse.items()
            }
            outputs, after = self._call(tree, given, with_data(ran.batch, {**data, **whole}), probe)
            if self.task is Task.PREDICT:
                return leaves(outputs, self.names.sites[id(self.model)].name)
            buffers = {name: after[places[name]] for name in question.buffers}
            return probe.losses(outputs) | witness.found | buffers

        weights, data = {name: state[at] for name, at in places.items()}, data_of(ran.batch)
        sparse = {name: data.pop(name) for name in list(data) if hasattr(data[name], "indices")}
        data |= {f"{name}/values": each.data for name, each in sparse.items()}
        record = record_step(
            replay, weights, data, step=question.step, first_step=question.first_step
        )
        return None if record is None else explained(record, data=data, weights=weights)


class _Sampler(Onlooker):
    """A callback gets the numbers out of `grad` and of loops, which nothing else can leave."""

    def __init__(self, receive: Callable[[int, Site, str, Any], None]) -> None:
        self._receive, self._count = receive, 0

    def output(self, site: Site, iteration: int, output: Any) -> Any:
        if (reduced := reduce(site, iteration, output)) is not None:
            dtype, vector = reduced
            jax.debug.callback(functools.partial(self._receive, self._count, site, dtype), vector)
            self._count += 1
        return output


class _Witness(Onlooker):
    """Marks the layers of a replay, and collects its gradients by name."""

    def __init__(self, names: Names) -> None:
        self.found: dict[str, Any] = {}
        self._names = names

    def around(self, site: Site, iteration: int) -> AbstractContextManager[object]:
        return layer_scope(site.name, type(site.layer).__name__, is_model=site.is_model)

    def gradients(self, variables: Sequence[Any], gradients: list[Any]) -> list[Any]:
        for variable, gradient in zip(variables, gradients, strict=True):
            if gradient is not None and (weight := self._names.weights.get(id(variable))):
                self.found.setdefault(gradient_of(weight.name), gradient)
        return gradients


def _filled(some: list[Any], others: list[Any]) -> list[Any]:
    return [other if each is None else each for each, other in zip(some, others, strict=True)]


@jax.jit  # type: ignore[untyped-decorator]
def _unstacked(stack: Any) -> list[Any]:
    count = len(jax.tree.leaves(stack)[0])
    return [jax.tree.map(lambda each, at=at: each[at], stack) for at in range(count)]
