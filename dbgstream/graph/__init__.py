"""Dataflow graphs whose every tensor can be watched, paused and edited while they run."""

from . import kernels, ops  # noqa: F401 (the first registers the built-in ops)
from ._graph import Graph
from .model._kernel_def import KernelDef, KernelDefBuilder
from .model._nodes import LoopContext, Node, Output
from .model._registry import Registry, register_kernel, register_op
from .model._traversal import depth_first_search, post_order, reverse_post_order
from .runtime._executor import Executor
from .runtime._feeds import load_feeds
from .runtime._watches import Watch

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
    "load_feeds",
    "ops",
    "post_order",
    "register_kernel",
    "register_op",
    "reverse_post_order",
]
