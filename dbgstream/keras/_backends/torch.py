"""Keras on PyTorch. A replay runs the step itself under the op tracer, and then takes it back."""

import math
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ..._adapt import Case, explained, unexplained
from ..._core.finding import Pass
from ..._core.refs import gradient_of, is_gradient
from ..._diagnose.blame import blame
from ..._diagnose.record import LOSS, Origin, Scope, StepRecord, Value
from ...torch import _compat
from ...torch._tree import numbers_of
from ...torch.capture import _values as values
from ...torch.capture._checks import Badness
from ...torch.capture._rows import Rows
from ...torch.capture._state import Attributes, RandomState
from ...torch.capture._tracer import Focus, Namer, Tracer, Untrusted
from .._hooks import probed
from .._names import Names, Site, data_of, leaves, with_data
from .._outputs import Outputs
from .._probe import Onlooker, Probe
from .base import Keep, Question, Ran, Runner, Shift, Task


def obstacle(model: Any) -> str:
    is_shared = torch.distributed.is_initialized()
    return "it runs under torch.distributed" if is_shared else ""


class _Math:
    def level(self) -> object:
        return None

    def mean(self, value: Any) -> Any:
        return torch.as_tensor(value).detach().float().mean().reshape(1)

    @torch.no_grad()
    def squares(self, tensors: Sequence[Any]) -> Any:
        dense = [numbers_of(each) if each.is_sparse else each for each in tensors]
        wide = [each if each.dtype is torch.float32 else each.float() for each in dense]  # type: ignore[union-attr]
        return torch.stack(_compat.foreach_norm(wide)).square()

    def join(self, vectors: Sequence[Any]) -> Any:
        return torch.cat([each.to(vectors[-1].device) for each in vectors])


class BackendRunner(Runner):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._kept: dict[Keep, list[Tensor]] = {}
        self._checked_values: list[Tensor] = []

    def refresh(self) -> None:
        super().refresh()
        self._kept, self._checked_values = {Keep.NOTHING: []}, [v.value for v in self.checked]
        for keep in Keep.TO_REPLAY, Keep.TO_UNDO:
            spared = set(map(id, self.spared(keep)))
            own = [each.value for each in self.variables() if id(each) not in spared]
            own += self.model.buffers()  # of PyTorch's modules inside it
            self._kept[keep] = list({id(each): each for each in own}.values())

    def function(self, execute: Callable[[Iterable[Any]], Any]) -> Callable[..., Any]:
        return execute

    def tap(self, name: str, tensor: Any) -> Any:
        tap = self.publisher.tap
        tensor = tap(name, tensor)
        if tensor.requires_grad and not is_gradient(name):
            if tensor.grad_fn is None:  # it outlives the step, and would collect hooks
                tensor = tensor.view_as(tensor)
            tensor.register_hook(lambda g: None if g is None else tap(gradient_of(name), g))
        return tensor

    def run(self, batch: Any, keep: Keep, is_tapped: bool, sample: Outputs | None) -> Ran:
        tensors, random = list(self._kept[keep]), RandomState.now()
        copies = {id(each): each.detach().clone() for each in tensors}

        def hold(written: list[Any]) -> None:
            for tensor in (each.value for each in written):
                if id(tensor) not in copies:
                    tensors.append(tensor)
                    copies[id(tensor)] = tensor.detach().clone()

        if self.is_compiled and not is_tapped:
            # Our hooks would end up in the graph, so only what the step leaves behind is seen.
            probe, tracker = Probe(self.names, _Math()), self._tracked()
            outputs = self.original([batch])
            loss = _mean_between(tracker, self._tracked())
        else:
            onlookers = self.onlookers(is_tapped, sample)
            probe = Probe(
                self.names, _Math(), onlookers, hold if self.holds_updates(keep) else None
            )
            outputs = self._call(batch, probe)
            loss = None if self.task is Task.PREDICT else probe.loss(outputs)
        return Ran(
            batch,
            outputs,
            *probe.finish(loss, self.checked, self._checked_values),
            before=lambda variable: copies.get(id(variable.value)),
            after=lambda variable: variable.value,
            held=(tensors, list(copies.values()), random),
        )

    def _call(self, batch: Any, probe: Probe) -> Any:
        with probed(probe), torch.set_grad_enabled(self.task is Task.FIT):
            return self.step(batch)

    def _tracked(self) -> Tensor | None:
        """The sum and the count of the epoch's losses."""
        tracker = getattr(self.model, "_loss_tracker", None)
        if tracker is None or self.task is Task.PREDICT:
            return None
        return torch.stack([tracker.total.value, tracker.count.value]).detach()

    def undo(self, ran: Ran) -> None:
        tensors, copies, _ = ran.held
        _overwrite(tensors, copies)

    def find_use(self, ran: Ran, layers: Collection[str]) -> dict[str, bool]:
        """Runs the forward pass again, with NaN for the output of one layer at a time."""
        found, loss = {}, ran.read().loss
        for name in layers if self.is_stock and ran.held[0] else ():
            shift = Shift({name: math.nan})
            probe = Probe(self.names, _Math(), [shift, _UpToTheLoss()])
            with self._as_before(ran), suppress(_Finished):
                self._call(ran.batch, probe)
            if not shift.shifted or (shifted := probe.loss(None)) is None:
                continue
            if math.isnan(shifted) or float(shifted) == loss:
                found[name] = math.isnan(shifted)
        return found

    def explain(self, ran: Ran, question: Question) -> Case | None:
        try:
            tracer, harm, pass_ = self._replay(ran, question, None)
        except Untrusted as error:
            data = data_of(ran.batch)
            return unexplained(
                question.step, question.pass_, Scope(LOSS), data=data, obstacle=str(error)
            )
        if harm is None:
            return None
        rows = tracer.rows[0].count if tracer.rows else 0
        record = StepRecord(question.step, pass_, harm, rows, question.first_step)
        cause = blame(record)
        if cause.op in tracer.focus_of:  # a backward op is shown with its forward op's operands
            cause.op.operands = self._replay(ran, question, tracer.focus_of[cause.op])[0].focused
        weights = {each.name: ran.used(each.variable) for each in self.names.weights.values()}
        return explained(record, data=data_of(ran.batch), weights=weights)

    def _replay(
        self, ran: Ran, question: Question, focus: Focus | None
    ) -> tuple[Tracer, Value | None, Pass]:
        data = {k: v.detach().clone() for k, v in data_of(ran.batch).items() if torch.is_tensor(v)}
        first = next(iter(data.values()), None)
        tracer = Tracer([Rows(len(first), 0)] if first is not None and first.dim() else [], focus)
        tracer.line, tracer.boundary = question.line, sys._getframe()
        known = {
            _compat.storage_id(each.variable.value): (each.name, Origin.PARAMETER)
            for each in self.names.weights.values()
        }
        known |= {_compat.storage_id(each): (name, Origin.DATA) for name, each in data.items()}

        def describe(tensor: Tensor, bad: Badness) -> Value:
            name, origin = known.get(_compat.storage_id(tensor), ("", Origin.UNSEEN))
            value = values.value_of(tensor, bad, name)
            value.origin = origin
            return value

        tracer.describe_leaf = describe
        for tensor in (*ran.held[0], *data.values()):
            tracer.adopt(tensor)
        for tensor in data.values():
            for rows in tracer.rows:
                rows.seed(tensor)
        witness = _Witness(self.names, tracer, stops_at_update=self.is_stock)
        probe, batch = Probe(self.names, _Math(), [witness]), with_data(ran.batch, data)
        with self._as_before(ran):
            try:
                with suppress(_Finished), tracer, Namer(tracer):
                    outputs = self._call(batch, probe)
                    if self.task is Task.PREDICT:
                        witness.look(leaves(outputs, self.names.sites[id(self.model)].name))
                    else:
                        witness.look(probe.losses(outputs))
            finally:
                tracer.restore_generators()
            if witness.harm()[0] is None:
                witness.look({name: each.value for name, each in question.buffers.items()})
        return tracer, *witness.harm()

    @contextmanager
    def _as_before(self, ran: Ran) -> Iterator[None]:
        tensors, copies, random = ran.held
        now, random_now = [each.detach().clone() for each in tensors], RandomState.now(True)
        gradients = [(each, each.grad) for each in self.model.parameters()]
        # Keras does not register every layer as a PyTorch module of its parent.
        modules = {id(m): m for site in self.names.sites.values() for m in site.layer.modules()}
        attributes = list(map(Attributes, modules.values()))
        try:
            for parameter, _ in gradients:
                parameter.grad = None
            _overwrite(tensors, copies)
            random.restore()
            with warnings.catch_warnings(action="ignore"):
                yield
        finally:
            _overwrite(tensors, now)
            random_now.restore()
            for each in attributes:
                each.restore()
            for parameter, gradient in gradients:
                parameter.grad = gradient


class _Finished(BaseException):
    """The replay has shown the harm. Not an `Exception`, so that no model swallows it."""


class _UpToTheLoss(Onlooker):
    def loss(self, loss: Any) -> None:
        raise _Finished


class _Witness(Onlooker):
    """Tells the tracer which layer runs, and finds the values that did harm."""

    def __init__(self, names: Names, tracer: Tracer, stops_at_update: bool) -> None:
        self.result: Value | None = None
        self._gradient: Value | None = None
        self._names, self._tracer, self._stops_at_update = names, tracer, stops_at_update

    @contextmanager
    def around(self, site: Site, iteration: int) -> Iterator[None]:
        self._tracer.scopes.append(site.blamed(iteration))
        try:
            yield
        finally:
            self._tracer.scopes.pop()

    def loss(self, loss: Any) -> None:
        self.look({"the loss": loss})
        if self.result:
            raise _Finished

    def gradients(self, variables: Sequence[Any], gradients: list[Any]) -> list[Any]:
        weights = [self._names.weights.get(id(each)) for each in variables]
        named = {gradient_of(w.name): g for w, g in zip(weights, gradients, strict=True) if w}
        self._gradient = self._gradient or self._first_bad(named)
        if self._stops_at_update:  # a step of the job's own may show its loss only later
            raise _Finished
        return gradients

    def look(self, results: dict[str, Any]) -> None:
        self.result = self.result or self._first_bad(results)

    def _first_bad(self, tensors: dict[str, Any]) -> Value | None:
        for name, tensor in tensors.items():
            with _compat.without_modes():
                value = self._tracer.value_of(tensor) if torch.is_tensor(tensor) else None
            if value is not None:
                value.name = value.name or name
                return value
        return None

    def harm(self) -> tuple[Value | None, Pass]:
        """A bad loss may come of an earlier update in the same step, as a GAN's can."""
        op = blame(StepRecord(0, "forward", self.result)).op if self.result else None
        if self._gradient and (not self.result or (op and op.pass_ == "backward")):
            return self._gradient, "backward"
        return self.result, "forward"


@torch.no_grad()
def _overwrite(tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.copy_(copy)


def _mean_between(before: Tensor | None, after: Tensor | None) -> Tensor | None:
    """None if no loss was added, or the sum was lost already."""
    if before is None or after is None or not (before.isfinite().all() and after[1] > before[1]):
        return None
    added = after - before
    return (added[:1] / added[1:]).float()
