"""Dataflow graphs whose every tensor can be watched, paused and edited while they run."""

from . import ops
from ._executor import Executor
from ._graph import Graph
from ._kernel_def import KernelDef, KernelDefBuilder
from ._nodes import LoopContext, Node, Output
from ._registry import PROCESS_WIDE as _PROCESS_WIDE
from ._registry import Registry
from ._traversal import depth_first_search, post_order, reverse_post_order
from ._watches import Watch

register_op = _PROCESS_WIDE.register_op
register_kernel = _PROCESS_WIDE.register_kernel

__all__ = [
    "Executor",
    "Graph",
    "KernelDef",
    "KernelDefBuilder",
    "LoopContext",
    "Node",
    "Output",
    "Registry",
    "Watch",
    "depth_first_search",
    "ops",
    "post_order",
    "register_kernel",
    "register_op",
    "reverse_post_order",
]
