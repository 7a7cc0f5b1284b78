"""Sees every op of a replay, and notes for each bad value which op made it, from what, and where.

Values are known by their memory, so views need no rule. The tracer also refuses whatever a replay
must never do: a collective, or a write into memory that the replay has not made itself.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from ..._core.finding import Operand
from ..._diagnose.record import LOSS, Line, Op, Origin, Scope, Value
from .. import _compat
from .._guard import is_the_jobs
from .._tree import is_dense, numbers_of
from . import _values as values
from ._checks import Badness, badness
from ._rows import Rows
from ._values import Index

_COLLECTIVES = re.compile(r"_?c10d\w*|symm_mem|_dtensor")
_UNINITIALIZED = re.compile(r"(new_)?empty\w*|resize_\w*")
# These run many ops that users know better by their own names.
_TOO_COARSE = {"multi_head_attention_forward", "grad", "backward", "apply"}
_CHECKPOINT_FILE = torch.utils.checkpoint.__file__


class Untrusted(BaseException):
    """The step cannot be replayed safely. Not an `Exception`, so that no model swallows it."""


class Focus(NamedTuple):
    """A forward op whose operands are wanted, at an element of a gradient of this shape."""

    position: int
    shape: torch.Size
    element: Index


# For a replay that looks for no bad values at all.
NO_FOCUS = Focus(0, torch.Size(), ())


class _Place(NamedTuple):
    line: Line | None
    is_recomputed: bool
    # The custom autograd function whose forward pass this is in, and the line that applies it.
    applied: str
    applied_at: Line | None

    def function(self, op: Op) -> Op:
        return replace(op, name=f"{self.applied}.apply", line=self.applied_at or op.line)


class Tracer(_compat.DispatchMode):
    """`boundary` is the frame from which the replay calls the job's code."""

    def __init__(self, rows: list[Rows], focus: Focus | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows = rows
        self.scopes: list[Scope] = [Scope(LOSS)]
        self.line: Line | None = None  # of the entry that is being replayed
        self.boundary: FrameType | None = None
        self.name = ""  # of the function that the job's code is in
        self.position = 0
        self.drew_random = False
        self.last_bad: Value | None = None
        # What is known of memory that the replay did not make.
        self.describe_leaf: Callable[[Tensor, Badness], Value] = values.value_of
        self.focus = focus
        self.focused: tuple[Operand, ...] = ()
        self.focus_of: dict[Op, Focus] = {}
        self.other_rows: dict[Value, tuple[int, ...]] = {}
        # Of the job's own memory: when it was first read whole, and the rows that were looked up.
        self.first_read: dict[int, int] = {}
        self.looked_up: dict[int, list[Tensor]] = {}
        self._made: dict[StorageWeakRef, Value | None] = {}
        self._leaves: dict[StorageWeakRef, Value] = {}
        self._own: set[StorageWeakRef] = set()
        self._forward: dict[int, Op] = {}  # by the number of its autograd node
        self._generators: dict[torch.Generator, Tensor] = {}

    def adopt(self, copy: Tensor) -> None:
        """A copy of the job's data, which the replay may write into."""
        self._own.add(_key(copy))

    def owns(self, tensor: Tensor) -> bool:
        return is_dense(tensor) and _key(tensor) in self._own

    def restore_generators(self) -> None:
        for generator, state in reversed(self._generators.items()):
            generator.set_state(state)

    def value_of(self, tensor: Tensor) -> Value | None:
        """None if it is finite."""
        numbers = numbers_of(tensor)
        bad = Badness() if numbers is None else badness(numbers)
        return self._history(numbers, bad) if numbers is not None and bad else None

    def _history(self, tensor: Tensor, bad: Badness) -> Value:
        key = _key(tensor)
        value = self._made.get(key) or self._leaves.get(key)
        if value is None:
            value = self._leaves[key] = self.describe_leaf(tensor, bad)
            if key in self._made:  # finite when it was made, and written by something unseen
                value.origin = Origin.UNSEEN
            self._set_rows(value, tensor, values.bad_elements(tensor, bad.nan))
        # A view may have only the infinities of memory that also holds NaN.
        return value if value.nan == bad.nan else replace(value, nan=bad.nan)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _COLLECTIVES.fullmatch(op.namespace):
            raise Untrusted("it communicates with other ranks")
        with _compat.without_function_modes():
            self.position += 1
            made = self._describe(op)
            if op.is_view or not hasattr(op, "overloadpacket"):
                return op(*args, **kwargs)
            self._note_randomness(op, kwargs)
            targets = self._targets(op, args, kwargs)
            before = {id(each): each.clone() for each in targets if each.is_floating_point()}
            result = op(*args, **kwargs)
            inputs, outputs = _dense((args, kwargs)), _dense(result)
            outputs += [each for each in targets if all(each is not out for out in outputs)]
            for rows in self.rows:
                rows.follow(op, args, inputs, outputs)
            given = [before.get(id(arg), arg) for arg in args]
            if self.focus is None:
                self._trace(op, made, given, inputs, before, outputs)
            elif self.position == self.focus.position and outputs:
                fits = _compat.is_pointwise(op) and outputs[0].shape == self.focus.shape
                index = self.focus.element if fits else None
                self.focused = values.operands_of(given, outputs[0].shape, index)
            self._note_reads(op, args, inputs)
            self._own.update(_key(each) for each in outputs)
            return result

    def _describe(self, op: Any) -> Op:
        """The op as the record has it, less its inputs."""
        node, place = _compat.current_node(), self._place()
        aten = values.op_name(op.__name__.partition(".")[0])
        name = aten if not self.name or self.name in _TOO_COARSE else self.name
        origin = self._forward.get(_compat.node_number(node)) if node else None
        scope = self.scopes[-1]
        if node is None or place.is_recomputed:
            if origin is not None and scope.module == LOSS:
                scope = origin.scope
            made = Op(name, scope, "forward", place.line or self.line, position=self.position)
        elif origin is None:  # such as the sum of two gradients
            made = Op(name, scope, "backward", place.line, position=self.position)
        elif isinstance(node, torch.autograd.function.BackwardCFunction) and origin.name.endswith(
            ".apply"
        ):
            made = Op(origin.name, origin.scope, "backward", origin.line, position=self.position)
        elif place.line is not None:  # in a hook
            scope = origin.scope if scope.module == LOSS else scope
            made = Op(name, scope, "backward", place.line, position=self.position)
        else:
            made = Op(origin.name, origin.scope, "backward", origin.line, position=self.position)
            self.focus_of[made] = Focus(origin.position, torch.Size(), ())
        # Autograd has made this op's node just before, if it needs one.
        self._forward.setdefault(
            _compat.next_node_number() - 1, place.function(made) if place.applied else made
        )
        return made

    def calling_line(self) -> Line | None:
        return self._place().line or self.line

    def _place(self) -> _Place:
        """Looks no further than the start of the backward pass, or of the replay."""
        frame: FrameType | None = sys._getframe(3)
        line, is_recomputed, applied, applied_at = None, False, "", None
        while frame is not None and frame is not self.boundary:
            if frame.f_code.co_name == _compat.RUN_BACKWARD[1]:
                break
            if frame.f_code is _compat.FUNCTION_APPLY and not applied:
                kind = frame.f_locals["cls"]
                applied = "" if kind.__module__.startswith("torch.") else kind.__name__
            if is_the_jobs(frame):
                here = Line(frame.f_code.co_filename, frame.f_lineno)
                line = line or here
                applied_at = applied_at or (here if applied else None)
            is_recomputed |= frame.f_code.co_filename == _CHECKPOINT_FILE
            frame = frame.f_back
        return _Place(line, is_recomputed, applied, applied_at or self.line)

    def _note_reads(self, op: Any, args: Any, inputs: list[Tensor]) -> None:
        for tensor in inputs:
            if _key(tensor) not in self._own:
                memory = _compat.storage_id(tensor)
                if op.overloadpacket.__name__ == "embedding" and tensor is args[0]:
                    self.looked_up.setdefault(memory, []).append(args[1].flatten().unique())
                else:
                    self.first_read.setdefault(memory, self.position)

    def _note_randomness(self, op: Any, kwargs: dict[str, Any]) -> None:
        self.drew_random |= torch.Tag.nondeterministic_seeded in op.tags
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self._generators.setdefault(generator, generator.get_state())

    def _targets(self, op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that the op is about to write into."""
        written = [
            args[at] if at < len(args) else kwargs.get(name)
            for at, name in _compat.written_arguments(op)
        ]
        # Its schema does not say that it updates the running statistics.
        if (
            re.fullmatch(r"(native|cudnn|miopen)_batch_norm", op.overloadpacket.__name__)
            and args[5]
        ):
            written += args[3:5]
        targets = _dense(written)
        if torch.Tag.inplace_view in op.tags:
            return []
        if any(_key(each) not in self._own for each in targets if each.numel()):
            raise Untrusted("it writes into a tensor that outlives the step")
        return targets

    def _trace(
        self,
        op: Any,
        made: Op,
        args: list[Any],
        inputs: list[Tensor],
        before: dict[int, Tensor],
        outputs: list[Tensor],
    ) -> None:
        if _UNINITIALIZED.fullmatch(op.overloadpacket.__name__):
            self._made.update((_key(each), None) for each in outputs)
            return
        if op.overloadpacket.__name__ == "_ctc_loss":  # its table of logarithms is full of -inf
            self._made[_key(outputs.pop())] = None
        found = [(output, badness(output)) for output in outputs]
        sources = []
        for tensor in inputs if any(bad for _, bad in found) else ():
            given = before.get(id(tensor), tensor)
            # What `copy_` overwrites, or `empty` has left there, is no operand.
            is_stale = given is not tensor and (
                self._made.get(_key(tensor), 0) is None or op.overloadpacket.__name__ == "copy_"
            )
            if not is_stale and (bad := badness(given)):
                sources.append((given, self._history(tensor, bad)))
        for output, bad in found:
            if not bad:
                self._made.setdefault(_key(output), None)
                continue
            value = self._explain(op, made, args, sources, output, bad)
            self._made[_key(output)] = self.last_bad = value

    def _explain(
        self,
        op: Any,
        made: Op,
        args: list[Any],
        sources: list[tuple[Tensor, Value]],
        output: Tensor,
        bad: Badness,
    ) -> Value:
        pointwise = _compat.is_pointwise(op)
        where = values.bad_elements(output, bad.nan)
        inputs = [value for tensor, value in sources if not pointwise or _feeds(tensor, output)]
        inputs = [value for value in inputs if bad.nan or value.infinite]
        own = replace(made, inputs=inputs, fills=values.has_bad_constant(args, bad))
        scalars = [value for t, value in sources if not t.dim() and value in inputs]
        own.fills |= any(each.op is not None and each.op.fills for each in scalars)
        own.fills |= any(each.origin is Origin.UNSEEN and not each.op for each in scalars)
        if own.fills:  # a constant that was made into a tensor on its way here
            own.inputs = [value for t, value in sources if t.dim() and value in inputs]
        is_new = not any(each.nan if bad.nan else each.infinite for each in own.inputs)
        turns_sign = bad.pos_inf and not any(each.pos_inf or each.nan for each in own.inputs)
        value = Value(*bad)
        if is_new or turns_sign:
            value = values.value_of(output, bad)
            value.is_mask = False
            index = values.first_index(where)
            own.operands = values.operands_of(args, output.shape, index if pointwise else None)
            if made in self.focus_of:
                self.focus_of[own] = Focus(self.focus_of[made].position, output.shape, index)
        value.op = own
        self._set_rows(value, output, where)
        return value

    def _set_rows(self, value: Value, tensor: Tensor, where: Tensor) -> None:
        found = [rows.of(tensor, where) for rows in self.rows]
        value.rows = found[0] if found else ()
        self.other_rows[value] = found[1] if len(found) > 1 else ()

    def is_time_first(self, module: nn.Module, args: Any) -> bool:
        """Whether a sequence module shows that the batch lies along the second axis of the data."""
        first = args[0] if args else None
        if getattr(module, "batch_first", None) is not False or len(self.rows) < 2:
            return False
        if not isinstance(first, Tensor) or first.dim() != 3 or not is_dense(first):
            return False
        return [rows.axis_of(first) for rows in self.rows] == [(0, 1), (1, 1)]


class Namer(TorchFunctionMode):
    """Tells the tracer which function the job has called. ATen's names are not the users'."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        outer, self._tracer.name = self._tracer.name, values.op_name(function)
        try:
            return function(*args, **_compat.all_keywords(function, kwargs))
        finally:
            self._tracer.name = outer


def _key(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _dense(tree: Any) -> list[Tensor]:
    """A sparse tensor stands in by its values."""
    found = []
    for leaf in _compat.tree_leaves(tree):
        if isinstance(leaf, Tensor):
            tensor = leaf if is_dense(leaf) else numbers_of(leaf)
            if tensor is not None and not _compat.is_zero_tensor(tensor):
                found.append(tensor)
    return found


def _feeds(operand: Tensor, output: Tensor) -> bool:
    """Whether its bad elements lie where the result's do. `where` may have dropped them."""
    bad = [~(each.float() if each.itemsize == 1 else each).isfinite() for each in (operand, output)]
    try:
        return bool((bad[0].to(output.device) & bad[1]).any())
    except RuntimeError:  # the values of sparse tensors have other shapes
        return True
