"""Compiles the part of a graph that a run needs into steps, frame by frame.

A frame is the top level or the inside of one loop. In its parent a loop is a single step, which
follows its Enter nodes and precedes its Exit nodes. Iterations run one after another.

Invariants:
- Each register has one step that writes it. A fed tensor's node, if it runs, writes elsewhere.
- A step comes after the writers of what it reads, except that a Merge precedes its NextIteration.
- A register is freed by the last step of its frame that uses it, unless the frame keeps it. So an
  iteration starts with nothing alive but the loop's constants and carried values.
"""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._core.errors import InvalidArgument, NotFound
from ..kernels._control import identity
from ..model._graph import BaseGraph, builder_of
from ..model._nodes import LoopContext, Node, Output, frame_after, frame_before
from ..model._order import topological
from ..model._registry import Kernel, select_kernel
from ..model._sharing import sharing_gil
from ..model._values import parse_device
from . import _steps as steps
from ._cuts import Piece

PieceRunner = Callable[[Piece, Sequence[Any]], Awaitable[Sequence[Any]]]

_FORWARDING = ("Enter", "NextIteration", "LoopCond")
_UNWANTED = 0  # the register for tokens that nobody waits for


def _handed_over(regs: steps.Registers) -> bool:
    return True


@dataclass(eq=False, slots=True)
class Step:
    """`run` does the work, or returns True to leave it to `loop`, `call`, or else a thread."""

    rank: int  # its place in the frame; until that is scheduled, its node's in the graph
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    run: steps.Work = _handed_over
    node: Node | None = None
    loop: "Frame | None" = None
    call: Callable[[steps.Registers], Awaitable[None]] | None = None
    # The registers that it uses and its frame frees, and those that it is the last to use.
    holds: Sequence[int] = ()
    frees: Sequence[int] = ()
    followers: "list[Step]" = field(default_factory=list)
    waits: int = 0  # how many steps it follows
    piece: Piece | None = None  # what `call` runs, if it is no kernel

    @property
    def is_async(self) -> bool:
        """Whether it overlaps with other steps."""
        if self.loop:
            return self.loop.is_async
        return self.call is not None and self.piece is None


@dataclass(eq=False, slots=True)
class Frame:
    steps: list[Step] = field(default_factory=list)
    carried: list[int] = field(default_factory=list)  # by NextIteration nodes
    kept: set[int] = field(default_factory=set)  # registers that outlive an iteration
    holders: Counter[int] = field(default_factory=Counter)
    is_async: bool = False


class Task(NamedTuple):
    """What a run is asked for."""

    fetches: tuple[Output, ...]
    feeds: frozenset[Output]
    targets: tuple[Node, ...]


class Place(NamedTuple):
    step: Step
    register: int


class Effect(NamedTuple):
    """A kernel that must not run twice, and the registers of its results."""

    step: Step
    node: Node
    registers: Sequence[int]


class Plan:
    """`tensors` has the place of each tensor that the run feeds, or computes outside a piece.

    `pieces` run in place of their nodes.
    """

    def __init__(
        self,
        graph: BaseGraph,
        task: Task,
        soft_placement: bool = False,
        *,
        pieces: Mapping[Piece, PieceRunner] | None = None,
    ) -> None:
        fetches, feeds, targets = self.task = task
        self.graph, self._feeds, self._soft_placement = graph, feeds, soft_placement
        for node in (*(output.node for output in (*fetches, *feeds)), *targets):
            loop = frame_after(node)
            if loop:
                raise InvalidArgument(
                    f"{node.name!r} is inside loop {loop.frame_name!r}, so it can be watched, "
                    "but not fed or fetched"
                )
        self.size = _UNWANTED + 1
        # A node's register is its token.
        self._registers: dict[Output | Node, int] = defaultdict(self._fresh)
        self._frames: dict[LoopContext | None, Frame] = defaultdict(Frame)
        self._loop_steps: dict[LoopContext, Step] = {}
        self.tensors: dict[Output, Place] = {}
        self.effects: list[Effect] = []
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        pieces = pieces or {}
        nodes = needed_nodes(graph, task, pieces)
        self.hidden = frozenset[Output]().union(*(piece.hidden for piece in pieces))
        self._awaited = {control for node in nodes for control in node.control_inputs}
        self.root = self._frames[None]
        self.fetched = [self._registers[output] for output in fetches]
        self.root.kept.update(self.fetched)
        for output in feeds:
            self._add_feed(output)
        for node in sharing_gil(nodes):
            self._add_node(node)
        for piece, runner in pieces.items():
            self._add_piece(piece, runner)
        for frame in sorted(self._frames, key=_depth, reverse=True):
            _schedule(self._frames[frame])
        # It refers to this plan, which would then wait for a full collection, a long stall.
        del self._registers

    def _fresh(self) -> int:
        self.size += 1
        return self.size - 1

    def _token(self, node: Node) -> int:
        return self._registers[node] if node in self._awaited else _UNWANTED

    def _add_feed(self, output: Output) -> None:
        node, register = output.node, self._registers[output]
        node.assigned_device = parse_device(node.assigned_device or node.device).name
        token = (
            self._token(node) if not output.slot and _is_replaced(node, self._feeds) else _UNWANTED
        )
        step = Step(self.positions[node], (), (register, token), steps.signal(token), node)
        self.root.steps.append(step)
        self.tensors[output] = Place(step, register)

    def _add_piece(self, piece: Piece, runner: PieceRunner) -> None:
        reads = tuple(self._registers[output] for output in piece.inputs)
        writes = tuple(self._registers[output] for output in piece.outputs)
        step = Step(self.positions[piece.nodes[-1]], reads, writes, piece=piece)

        async def call(regs: steps.Registers) -> None:
            results = await runner(piece, [steps.unwrapped(regs[register]) for register in reads])
            for output, register, value in zip(piece.outputs, writes, results, strict=True):
                regs[register] = steps.conformed(value, output.dtype)

        step.call = call
        self.root.steps.append(step)
        for output, register in zip(piece.outputs, writes, strict=True):
            self.tensors[output] = Place(step, register)

    def _add_node(self, node: Node) -> None:
        sources = [self._registers[output] for output in node.inputs]
        controls = [self._registers[control] for control in node.control_inputs]
        outputs = node.outputs
        targets = [self._fresh() if x in self._feeds else self._registers[x] for x in outputs]
        token, frame = self._token(node), self._frames[frame_before(node)]
        wires = steps.Wires(sources, controls, targets, token)
        step = Step(self.positions[node], (*sources, *controls), (*targets, token), node=node)
        device_type, node.assigned_device = parse_device(node.assigned_device or node.device)
        if node.op == "Exit":
            # In two halves, so that its watches fire once, outside the loop.
            leaving = self._fresh()
            run = steps.forward(steps.Wires(sources, controls, [leaving], _UNWANTED))
            frame.steps.append(Step(step.rank, step.reads, (leaving,), run))
            frame.kept.add(leaving)
            self._loop_step(node).writes += (leaving,)
            step.reads = (leaving,)
            step.run = steps.forward(steps.Wires([leaving], [], targets, token))
            frame = self._frames[frame_after(node)]
        elif node.op in _FORWARDING:
            step.run = steps.forward(wires)
            if node.op == "Enter":
                self._loop_step(node).reads += step.writes
                if node.attrs["is_constant"]:
                    self._frames[node.loop].kept.update(step.writes)
            elif node.op == "NextIteration":
                frame.carried += targets
        elif node.op == "Const":
            step.run = steps.constant(node, wires)
        elif node.op == "Switch":
            step.run = steps.switch(node, wires)
        elif node.op == "Merge":
            step.run = steps.merge(wires)
        else:
            kernel = self._kernel(node, device_type)
            # An async kernel needs the event loop, which a replay has not.
            if kernel.function is not identity and (kernel.is_async or not kernel.pure):
                self.effects.append(Effect(step, node, targets))
            if kernel.function is identity:
                step.run = steps.forward(wires)
            elif kernel.is_async:
                step.call = steps.KernelCall(node, kernel.bind(node), wires).awaitable()
            else:
                step.run = steps.KernelCall(node, kernel.bind(node), wires).blocking(kernel.inline)
        frame.steps.append(step)
        for output, register in zip(outputs, targets, strict=True):
            self.tensors.setdefault(output, Place(step, register))

    def _kernel(self, node: Node, device_type: str) -> Kernel:
        onnx = builder_of(self.graph).onnx
        if node in onnx.kernels:
            return Kernel(onnx.kernels[node], pure=node not in onnx.random)
        try:
            return select_kernel(self.graph.registry, node, device_type)
        except NotFound:
            if not self._soft_placement or device_type == "CPU":
                raise
        node.assigned_device = parse_device("CPU").name
        return select_kernel(self.graph.registry, node, "CPU")

    def _loop_step(self, node: Node) -> Step:
        loop = node.loop
        assert loop is not None
        if loop not in self._loop_steps:
            step = self._loop_steps[loop] = Step(
                self.positions[node], (), (), loop=self._frames[loop]
            )
            self._frames[loop.parent].steps.append(step)
        return self._loop_steps[loop]


def needed_nodes(graph: BaseGraph, task: Task, pieces: Collection[Piece] = ()) -> list[Node]:
    """Those that a run must compute outside its pieces, in the graph's order."""
    fetches, feeds, targets = task
    fused = {node for piece in pieces for node in piece.nodes}
    needed: set[Node] = set()
    # It grows while it is walked.
    queue: list[Output | Node] = [*fetches, *targets, *(x for p in pieces for x in p.inputs)]
    for wanted in sharing_gil(queue):
        node = wanted.node if isinstance(wanted, Output) else wanted
        if node in needed or node in fused or wanted in feeds or _is_replaced(node, feeds):
            continue
        needed.add(node)
        queue += node.inputs
        queue += node.control_inputs
    nodes = [node for node in graph.nodes if node in needed]
    unfed = [Output(node) for node in nodes if node.op == "Placeholder"]
    if unfed:
        listed = (f"{x.node.name!r} ({x.dtype}, shape {x.shape})" for x in unfed)
        raise InvalidArgument(f"a value must be fed for placeholder {', '.join(listed)}")
    return nodes


def _is_replaced(node: Node, feeds: Collection[Output]) -> bool:
    """Whether feeds stand for all its outputs, so that it need not run."""
    return bool(node.outputs) and all(output in feeds for output in node.outputs)


def _depth(loop: LoopContext | None) -> int:
    return 0 if loop is None else 1 + _depth(loop.parent)


def _schedule(frame: Frame) -> None:
    """Orders the steps, as near to the order of building as edges allow, and plans the freeing."""
    carried = set(frame.carried)
    writers = {register: step for step in frame.steps for register in step.writes}
    for step in sharing_gil(frame.steps):
        for register in step.reads:
            if register != _UNWANTED and register in writers:
                writer = writers[register]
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
    for step in sharing_gil(reversed(order)):
        step.holds = tuple({*step.reads, *({*step.writes} - carried)} - kept)
        step.frees = tuple(register for register in step.holds if register not in freed)
        freed.update(step.frees)
        frame.holders.update(step.holds)
