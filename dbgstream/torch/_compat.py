"""Every private name of PyTorch that dbgstream uses, and how they differ between its versions.

No other module may touch one, so that a new release of PyTorch is a change to this file alone.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch, _pytree
from torch.utils._device import DeviceContext
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ._shared import Shared

F = TypeVar("F", bound=Callable[..., Any])

OLDEST, NEWEST = (2, 6), (2, 13)
VERSION = tuple(map(int, torch.__version__.split(".")[:2]))

_C: Any = torch._C
_torch: Any = torch

# Tensors


def local_shard(tensor: Tensor) -> Tensor:
    """The part of a tensor that this process holds. Anything more would take a collective."""
    return getattr(tensor, "_local_tensor", tensor)


def with_shard(distributed: Any, local: Tensor) -> Tensor:
    """A DTensor that is laid out as `distributed`, and holds `local` in this process."""
    result: Tensor = type(distributed)(local, distributed._spec, requires_grad=False)
    return result


def innermost(tensor: Tensor) -> tuple[Tensor, bool]:
    """What PyTorch's distributed wrappers hold, and whether a collective is still writing it."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    is_pending = False
    while type(tensor) is not Tensor:
        wrapper: Any = tensor
        if isinstance(tensor, getattr(collectives, "AsyncCollectiveTensor", ())):
            tensor, is_pending = wrapper.elem, is_pending or not wrapper.completed
        elif (tensor := local_shard(wrapper)) is wrapper:
            break
    return tensor, is_pending


def wait_for_collective(tensor: Tensor) -> None:
    """Starts none. The wrapper is not told, so the job still makes its own wait."""
    _torch.ops._c10d_functional.wait_tensor(tensor)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides ops from modes, transforms and subclasses. An op on a wrapper would crash in here."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch():
        yield


def is_freed(tensor: Tensor) -> bool:
    """Whether a dense tensor has less memory than its shape, so that a read could crash."""
    if not (tensor.numel() and (tensor.is_cpu or tensor.is_cuda)):
        return False
    last = tensor.numel() - 1
    if not tensor.is_contiguous():
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.itemsize
    return bool(tensor.untyped_storage().nbytes() < needed)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Autograd's stand-in for an all-zero gradient, which has no memory."""
    return tensor._is_zerotensor()


def handles_own_ops(tensor: Tensor) -> bool:
    """True of a subclass that may be a mere wrapper, with no data at its own address."""
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def unreadable(tensor: Tensor) -> str:
    """Why a local tensor has no elements of its own to read, or "" if it has."""
    if type(tensor) not in (Tensor, nn.Parameter):
        if nn.parameter.is_lazy(tensor):
            return "a lazy parameter has no data yet"
        if handles_own_ops(tensor) and not tensor.is_nested:
            return f"a {type(tensor).__name__} wraps its data in a way that is its own"
    if tensor.is_meta:
        return "a meta tensor has no data"
    functorch = _C._functorch
    if functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor):
        return "a tensor inside a torch.func transform has no data of its own"
    if _torch._is_functional_tensor(tensor):
        return "a functionalized tensor has no data of its own"
    if tensor.layout is torch.strided and not tensor.is_nested and is_freed(tensor):
        return "its memory has been freed, as sharding does between uses"
    return ""


def version_of(tensor: Tensor) -> int:
    """Counts the changes made in place. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def storage_id(tensor: Tensor) -> int:
    """The same for all views of one piece of memory, for as long as that lives."""
    return int(tensor.untyped_storage()._cdata)


def sparse_values(tensor: Tensor) -> Tensor:
    """Unlike `values()`, this needs no coalescing."""
    return tensor._values()


foreach_norm: Callable[..., list[Tensor]] = _torch._foreach_norm
foreach_copy: Callable[[list[Tensor], list[Tensor]], object] = _torch._foreach_copy_
tree_leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves

# Modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def first_parameter(module: nn.Module) -> Any:
    """Or None. `parameters()` would set up three generators for it."""
    for parameter in module._parameters.values():
        if parameter is not None:
            return parameter
    for child in module._modules.values():
        if child is not None and (parameter := first_parameter(child)) is not None:
            return parameter
    return None


def is_built(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def forward_hooks(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def backward_hooks(module: nn.Module) -> list[dict[int, Any]]:
    return [module._backward_pre_hooks, module._backward_hooks]


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Any]]:
    return list((tensor._backward_hooks or {}).values())


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def is_sharded(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


# What `nn.Module` itself keeps in a module's `__dict__`.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
# The children in which wrappers hold a module.
COMPILED_CHILD = "_orig_mod"
HIDDEN_CHILDREN = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd


def is_compiled_wrapper(module: nn.Module) -> bool:
    return COMPILED_CHILD in own_children(module)


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


# Autograd

graph_task: Callable[[], int] = _C._current_graph_task_id
current_node: Callable[[], Node | None] = _C._current_autograd_node
# Autograd numbers its nodes in the order in which a thread makes them.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
is_forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
RUN_BACKWARD = torch.autograd, "_engine_run_backward"
FUNCTION_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__


def in_backward() -> bool:
    return graph_task() != -1


def in_function_forward() -> bool:
    """Of a custom autograd function, such as a reentrant checkpoint, and not a plain `no_grad`."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def loss_scale(scaler: Any) -> Tensor:
    """Where it is: `get_scale` would wait for the device."""
    scale: Tensor = scaler._get_scale_async()
    return scale


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


# Modes

DispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
function_modes: Callable[[], int] = _C._len_torch_function_stack
without_dispatch_modes: Callable[[], AbstractContextManager[Any]]
without_dispatch_modes = _python_dispatch._disable_current_modes
without_function_modes: Callable[[], AbstractContextManager[Any]] = _C.DisableTorchFunction


any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
without_autocast: Callable[[], AbstractContextManager[Any]] = _C._DisableAutocast
# A tenth of the cost of `no_grad`.
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled


@contextmanager
def with_function_modes() -> Iterator[None]:
    """Undoes `without_function_modes`, but with none of the job's modes in force."""
    hidden = [_C._pop_torch_function_stack() for _ in range(function_modes())]
    kept = [mode for mode in hidden if isinstance(mode, DeviceContext)]
    try:
        for mode in kept:
            _C._push_on_torch_function_stack(mode)
        with _C._EnableTorchFunction():
            yield
    finally:
        for _ in kept:
            _C._pop_torch_function_stack()
        for mode in reversed(hidden):
            _C._push_on_torch_function_stack(mode)


@contextmanager
def without_modes() -> Iterator[None]:
    """No mode sees the ops inside. Unlike `unobserved`, it leaves subclasses working."""
    with without_function_modes(), without_dispatch_modes():
        yield


def add_function_mode(mode: TorchFunctionMode) -> None:
    """Puts it under the job's own modes, whose `with` blocks pop whatever is on top."""
    above = []
    while function_modes():
        if hasattr(_C._get_function_stack_at(function_modes() - 1), "old_device"):
            break  # that of `set_default_device`, which insists on the bottom
        above.append(_C._pop_torch_function_stack())
    _C._push_on_torch_function_stack(mode)
    while above:
        _C._push_on_torch_function_stack(above.pop())


def remove_function_mode(mode: TorchFunctionMode) -> bool:
    """False if it was not there, as it is not while it handles a call."""
    above, was_there = [], False
    while function_modes() and not was_there:
        if not (was_there := (top := _C._pop_torch_function_stack()) is mode):
            above.append(top)
    while above:
        _C._push_on_torch_function_stack(above.pop())
    return was_there


# The arguments that PyTorch forgets when it hands these functions to a mode.
_FORGOTTEN: dict[Any, str] = {nn.functional.l1_loss: "weight", torch.chain_matmul: "out"}
_FORGOTTEN[Tensor.dim_order] = "ambiguity_check"


def all_keywords(function: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """For a function mode: the keyword arguments as the job gave them."""
    kwargs = kwargs or {}
    if is_tracing_graph() or type(function) is not FunctionType or function not in _FORGOTTEN:
        return kwargs
    key = _FORGOTTEN[function]
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    if frame is None or key not in frame.f_locals:
        return kwargs
    return {key: frame.f_locals[key], **kwargs}


def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The positions and names of the arguments that an ATen op changes in place."""
    arguments = enumerate(op._schema.arguments)
    return [
        (at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write
    ]


def is_pointwise(op: Any) -> bool:
    names = ("_to_copy", "copy_", "masked_fill", "masked_fill_", "where", "threshold_backward")
    return torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in names


def dims_of(op: Any, args: Any, rank: int) -> list[int] | None:
    """The dimensions along which an ATen op works, if it has such an argument."""
    for at, argument in enumerate(op._schema.arguments):
        if argument.name in ("dim", "dims") and not argument.kwarg_only:
            given = args[at] if at < len(args) else argument.default_value
            dims = [given] if isinstance(given, int) else given or range(rank)
            return [dim % max(rank, 1) for dim in dims]
    return None


def transform() -> str:
    """What is recording or transforming the job's ops just now, if anything."""
    if _C._are_functorch_transforms_active():
        return "a torch.func transform"
    if _C._get_tracing_state():
        return "torch.jit.trace"
    if dispatch_modes():
        if _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE):
            return "fake tensors"
        if _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY):
            return "torch.fx"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph"
    return ""


# The compiler


def not_compiled(function: F, *, callees: bool = False) -> F:
    """Keeps torch.compile from starting a graph at this function. It can still be inlined."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        below = actions.SKIP if callees else actions.DEFAULT
        strategy = frames._FrameExecStrategy(actions.SKIP, below)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:  # 2.6 cannot say this of the callees; `set_frame_callback` keeps it from them
        frames.skip_code(function.__code__)
    return function


not_compiled(all_keywords)
# With None it switches the compiler off in this thread. Returns what to call it with afterwards.
set_frame_callback: Callable[[Any], Any] = _C._dynamo.eval_frame.set_eval_frame


def compiler_is_loaded() -> bool:
    return hasattr(sys.modules.get("torch._dynamo"), "callback_handler")


def compiler_has_run() -> bool:
    utilities = sys.modules.get("torch._dynamo.utils")
    return bool(getattr(utilities, "counters", {}).get("stats", {}).get("unique_graphs"))


def has_compilable() -> bool:
    """Whether anything has been given to torch.compile, even if it has not been called yet."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return any(callable(backend) for backend in backends.values())


is_tracing_graph: Callable[[], bool] = torch.compiler.is_dynamo_compiling
wraps_tensors: Callable[[Tensor], bool] = _python_dispatch.is_traceable_wrapper_subclass


def is_reshaped(view: Tensor, base: Tensor) -> bool:
    """Whether a view has all of its base's elements, in order. Adds no guard on their sizes."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    is_whole = statically_known_true(view.numel() == base.numel())
    return is_whole and view.is_contiguous() and base.is_contiguous()


def define_effect(
    library: Any, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    """Defines an op that the compiler neither drops nor moves, though nothing uses its result."""
    from torch._higher_order_ops import effects

    tags = [getattr(torch.Tag, tag, None) for tag in ("flexible_layout", "cudagraph_unsafe")]
    name = library.define(schema, tags=[tag for tag in tags if tag is not None])
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)
    op = getattr(getattr(torch.ops, library.ns), name).default
    effects._register_effectful_op(op, effects._EffectType.ORDERED)


def trace_module_calls() -> bool:
    """Has the compiler trace `Module.__call__` as it is now. False if it cannot.

    It skips straight to `forward` for the `__call__` that it found when it was imported.
    """
    if torch.__version__ < "2.13":  # 2.6 gave a watch only a part of a gradient
        return False
    variables: Any = importlib.import_module("torch._dynamo.variables.nn_module")
    if not hasattr(variables, "unpatched_nn_module_call"):
        return False
    variables.unpatched_nn_module_call = nn.Module._wrapped_call_impl
    return True


def while_tracing() -> Any:
    """A function that, in traced code, has the compiler call its argument with a context."""
    return importlib.import_module("torch._dynamo.comptime").comptime


class TracedModule(NamedTuple):
    module: nn.Module
    root: Any  # the variable of the compiled frame from which the module is reached
    guard_identity: Callable[[], None]


def traced_module(context: Any, local: str) -> TracedModule | None:
    """The module in a local variable of traced code. None where an op with effects may not go."""
    guards = _torch._dynamo.guards
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variable, graph = frame.symbolic_locals[local].realize(), frame.output
    module, source = getattr(variable, "value", None), variable.source
    if graph.export or source is None or not isinstance(module, nn.Module):
        return None
    # The body of `cond`, of a checkpoint or of an autograd function is a graph of its own.
    if graph.current_tracer.parent is not None or _C._are_functorch_transforms_active():
        return None
    start = source
    while hasattr(start, "base"):
        start = start.base
    root = graph.root_tx.f_locals.get(getattr(start, "local_name", None))
    guard = source.make_guard(guards.GuardBuilder.ID_MATCH)
    owner = root.__self__ if isinstance(root, MethodType) else root
    return TracedModule(module, owner, lambda: guards.install_guard(guard))


def set_traced_local(context: Any, local: str, value: int | None) -> None:
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    frame.symbolic_locals[local] = _torch._dynamo.variables.ConstantVariable.create(value)


def after_each_compilation(callback: Callable[..., None]) -> None:
    """The compiler forgets its callbacks when it is reset, so this may be called again."""
    if compiler_is_loaded() and callback not in _torch._dynamo.callback_handler.end_callbacks:
        _torch._dynamo.on_compile_end(callback)


def in_full_graph() -> bool:
    """A `fullgraph=True` call raises if it ends under the default stance having run eagerly."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        is_wrapper = frame.f_code.co_name == "compile_wrapper"
        if is_wrapper and getattr(frame.f_locals.get("self"), "fullgraph", False):
            return True
        frame = frame.f_back
    return False


EAGER_STANCE = Shared(lambda: torch.compiler.set_stance("force_eager"))


def eagerly() -> AbstractContextManager[None]:
    """Compiled code runs as the Python that it was compiled from."""
    return EAGER_STANCE if compiler_is_loaded() else nullcontext()


# Optimizers and loaders

LOADER_NEXT = _BaseDataLoaderIter, "__next__"
LOADER_NEXT_INDEX = _BaseDataLoaderIter, "_next_index"
LOADER_RESET = _BaseDataLoaderIter, "_reset"


HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__
_optimizers: Any = importlib.import_module("torch.optim.optimizer")


def step_hooks(optimizer: Any) -> int:
    """How many functions run before and after its `step`."""
    own = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    shared = _optimizers._global_optimizer_pre_hooks, _optimizers._global_optimizer_post_hooks
    return own + len(shared[0]) + len(shared[1])


def collator_of(iterator: Any) -> Any:
    return iterator._collate_fn


def has_workers(iterator: Any) -> bool:
    return bool(iterator._num_workers)


def dataset_of(iterator: Any) -> Any:
    """None where the batches may not come in the order of their indices."""
    return iterator._dataset if getattr(iterator, "_in_order", True) else None


# Process groups


def world_sequence() -> int:
    """How many collectives the default group has begun: the same on ranks at the same place."""
    return int(_torch.distributed.group.WORLD._get_sequence_number_for_group())


def collectives_begun() -> int:
    """By this process, in all its groups."""
    groups = list(_torch.distributed.distributed_c10d._world.pg_map)
    counted = [group for group in groups if group.name() in ("gloo", "nccl", "undefined")]
    return sum(group._get_sequence_number_for_group() for group in counted)


def group_timeout() -> float:
    """The seconds that a collective of the default group waits for a late rank."""
    group = _torch.distributed.group.WORLD
    backends = map(group._get_backend, group._device_types)
    return float(min(each.options._timeout.total_seconds() for each in backends))


def default_store() -> Any:
    """The key-value store of the default process group."""
    return _torch.distributed.distributed_c10d._get_default_store()
