"""Compiles the part of a graph that a run needs into steps, frame by frame.

A frame is the top level or the inside of one loop. In its parent a loop is a single step, which
follows its Enter nodes and precedes its Exit nodes. Iterations run one after another.
"""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._core.errors import InvalidArgument, NotFound
from . import _steps as steps
from ._kernels.control import identity
from ._nodes import LoopContext, Node, Output, frame_after, frame_before
from ._order import topological
from ._registry import Kernel, parse_device

if TYPE_CHECKING:
    from ._watches import Probe

_FORWARDING = ("Enter", "NextIteration", "LoopCond")
_UNWANTED = 0  # the register for tokens that nobody waits for


def _handed_over(regs: steps.Registers) -> bool:
    return True


@dataclass(eq=False, slots=True)
class Step:
    """`run` does the work, or returns True to leave it to `loop`, `call`, or else a thread."""

    rank: int
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    run: steps.Run = _handed_over
    node: Node | None = None
    loop: "Frame | None" = None
    call: Callable[[steps.Registers], Awaitable[None]] | None = None
    # The registers that it uses and its frame frees, and those that it is the last to use.
    holds: Sequence[int] = ()
    frees: Sequence[int] = ()
    followers: "list[Step]" = field(default_factory=list)
    waits: int = 0
    probes: "Sequence[Probe]" = ()
    open: "Sequence[Probe]" = ()  # as of the gates' last change

    @property
    def is_async(self) -> bool:
        return self.call is not None or (self.loop is not None and self.loop.is_async)


@dataclass(eq=False, slots=True)
class Frame:
    steps: list[Step] = field(default_factory=list)
    carried: list[int] = field(default_factory=list)  # by NextIteration nodes
    kept: set[int] = field(default_factory=set)  # registers that outlive an iteration
    holders: Counter[int] = field(default_factory=Counter)
    is_async: bool = False


class Plan:
    """`tensors` maps each tensor that the run feeds or computes to its step and register."""

    def __init__(
        self,
        fetches: Sequence[Output],
        feeds: Collection[Output],
        targets: Sequence[Node],
        soft_placement: bool,
    ) -> None:
        self._feeds, self._soft_placement = feeds, soft_placement
        for node in (*(output.node for output in (*fetches, *feeds)), *targets):
            if (loop := frame_after(node)) is not None:
                raise InvalidArgument(
                    f"{node.name!r} is inside loop {loop.frame_name!r}, so it can be watched, "
                    "but not fed or fetched"
                )
        self.size = _UNWANTED + 1
        self._registers: dict[Output | Node, int] = {}
        self._frames: dict[LoopContext | None, Frame] = defaultdict(Frame)
        self._loop_steps: dict[LoopContext, Step] = {}
        self.tensors: dict[Output, tuple[Step, int]] = {}
        self.nodes = self._needed(fetches, targets)
        self._awaited = {control for node in self.nodes for control in node.control_inputs}
        self.root = self._frames[None]
        self.fetched = [self._register(output) for output in fetches]
        self.root.kept.update(self.fetched)
        self.fed = {output: self._register(output) for output in feeds}
        for output in feeds:
            self._add_feed(output)
        for node in self.nodes:
            self._add_node(node)
        for frame in sorted(self._frames, key=_depth, reverse=True):
            _schedule(self._frames[frame])

    def _needed(self, fetches: Iterable[Output], targets: Iterable[Node]) -> list[Node]:
        needed: set[Node] = set()
        stack: list[Output | Node] = [*fetches, *targets]
        while stack:
            wanted = stack.pop()
            node = wanted.node if isinstance(wanted, Output) else wanted
            if node not in needed and wanted not in self._feeds and not self._replaced(node):
                needed.add(node)
                stack += node.inputs
                stack += node.control_inputs
        nodes = sorted(needed, key=lambda node: node._index)
        if unfed := [Output(node) for node in nodes if node.op == "Placeholder"]:
            listed = (f"{x.node.name!r} ({x.dtype}, shape {x.shape})" for x in unfed)
            raise InvalidArgument(f"a value must be fed for placeholder {', '.join(listed)}")
        return nodes

    def _replaced(self, node: Node) -> bool:
        return bool(node._dtypes) and all(output in self._feeds for output in node.outputs)

    def _fresh(self) -> int:
        self.size += 1
        return self.size - 1

    def _register(self, key: Output | Node) -> int:
        if key not in self._registers:
            self._registers[key] = self._fresh()
        return self._registers[key]

    def _token(self, node: Node) -> int:
        return self._register(node) if node in self._awaited else _UNWANTED

    def _add_feed(self, output: Output) -> None:
        node, register = output.node, self._register(output)
        node.assigned_device = parse_device(node.assigned_device or node.device)[1]
        token = self._token(node) if not output.slot and self._replaced(node) else _UNWANTED
        step = Step(node._index, (), (register, token), steps.signal(token), node)
        self.root.steps.append(step)
        self.tensors[output] = step, register

    def _add_node(self, node: Node) -> None:
        sources = [self._register(output) for output in node.inputs]
        controls = [self._register(control) for control in node.control_inputs]
        outputs = node.outputs
        targets = [self._fresh() if x in self._feeds else self._register(x) for x in outputs]
        token, frame = self._token(node), self._frames[frame_before(node)]
        step = Step(node._index, (*sources, *controls), (*targets, token), node=node)
        device_type, node.assigned_device = parse_device(node.assigned_device or node.device)
        if node.op == "Exit":
            # In two halves, so that its watches fire once, outside the loop.
            leaving = self._fresh()
            run = steps.forward(sources[0], controls, leaving, _UNWANTED)
            frame.steps.append(Step(step.rank, step.reads, (leaving,), run))
            frame.kept.add(leaving)
            self._loop_step(node).writes += (leaving,)
            step.reads, step.run = (leaving,), steps.forward(leaving, (), targets[0], token)
            frame = self._frames[frame_after(node)]
        elif node.op in _FORWARDING:
            step.run = steps.forward(sources[0], controls, targets[0], token)
            if node.op == "Enter":
                self._loop_step(node).reads += step.writes
                if node.attrs["is_constant"]:
                    self._frames[node.loop].kept.update(step.writes)
            elif node.op == "NextIteration":
                frame.carried += targets
        elif node.op == "Const":
            step.run = steps.constant(node, controls, targets[0], token)
        elif node.op == "Switch":
            step.run = steps.switch(node, sources, controls, targets, token)
        elif node.op == "Merge":
            step.run = steps.merge(sources, targets, token)
        elif node._kernel is not None:
            call = steps.KernelCall(node, node._kernel, sources, controls, targets, token)
            step.run = call.blocking(inline=False)
        elif (kernel := self._kernel(node, device_type)).function is identity:
            step.run = steps.forward(sources[0], controls, targets[0], token)
        else:
            call = steps.KernelCall(node, kernel.bind(node), sources, controls, targets, token)
            if kernel.is_async:
                step.call = call.awaitable()
            else:
                step.run = call.blocking(kernel.inline)
        frame.steps.append(step)
        for output, register in zip(outputs, targets, strict=True):
            self.tensors.setdefault(output, (step, register))

    def _kernel(self, node: Node, device_type: str) -> Kernel:
        try:
            return node.graph.registry._select(node, device_type)
        except NotFound:
            if not self._soft_placement or device_type == "CPU":
                raise
        node.assigned_device = parse_device("CPU")[1]
        return node.graph.registry._select(node, "CPU")

    def _loop_step(self, node: Node) -> Step:
        loop = node.loop
        assert loop is not None
        if loop not in self._loop_steps:
            step = self._loop_steps[loop] = Step(node._index, (), (), loop=self._frames[loop])
            self._frames[loop.parent].steps.append(step)
        return self._loop_steps[loop]


def _depth(loop: LoopContext | None) -> int:
    return 0 if loop is None else 1 + _depth(loop.parent)


def _schedule(frame: Frame) -> None:
    """Orders the steps, as near to the order of building as edges allow, and plans the freeing."""
    carried = set(frame.carried)
    writers = {register: step for step in frame.steps for register in step.writes}
    for step in frame.steps:
        for register in step.reads:
            if register != _UNWANTED and (writer := writers.get(register)):
                # A Merge reads the previous iteration's value, so it must come before the next.
                first, second = (step, writer) if register in carried else (writer, step)
                first.followers.append(second)
                second.waits += 1
    order = topological(
        sorted(frame.steps, key=lambda step: step.rank),
        lambda step: step.followers,
        lambda step: step.node.name if step.node else "a loop",
    )
    for rank, step in enumerate(order):
        step.rank = rank
    frame.steps, frame.is_async = order, any(step.is_async for step in order)
    kept = {_UNWANTED, *frame.kept}
    freed: set[int] = set()
    for step in reversed(order):
        step.holds = tuple({*step.reads, *({*step.writes} - carried)} - kept)
        step.frees = tuple(register for register in step.holds if register not in freed)
        freed.update(step.frees)
        frame.holders.update(step.holds)
