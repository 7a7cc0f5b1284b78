"""Marks the calls of Flax's modules while a step is traced. Flax is never imported here."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import jax

from .._capture import layer_scope
from . import marks
from .marks import Mark, Role

MODEL = "output"  # the name of the outermost module


class _Trace(threading.local):
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.open: list[str] = []  # the layers that are being called
        self.models: list[type] = []
        self.known: dict[int, tuple[str, Any]] = {}  # nnx modules by id, with their names


_trace = _Trace()


@contextmanager
def marking() -> Iterator[None]:
    """What this thread traces inside gets its marks."""
    thread = marks.thread
    if thread.is_marking:
        yield
        return
    marks.watch_gradients()
    with ExitStack() as stack:
        if linen := sys.modules.get("flax.linen"):
            stack.enter_context(linen.intercept_methods(_linen_call))
        if nnx := sys.modules.get("flax.nnx"):
            _wrap_nnx_classes(nnx.Module)
        stack.callback(_trace.reset)
        stack.callback(setattr, thread, "is_marking", False)
        thread.is_marking, thread.gradients = True, 0
        yield


def _prefix(model: Any) -> str:
    """Empty for the first model of a step. Another's layers begin with its class."""
    if type(model) not in _trace.models:
        _trace.models.append(type(model))
    return type(model).__name__ if _trace.models[0] is not type(model) else ""


def _call(name: str, module: Any, call: Callable[[], Any], given: Any, is_whole: bool) -> Any:
    """`is_whole` is false for a method other than `__call__`, whose result is not the layer's."""
    if _trace.open[-1:] == [name]:  # through `super()`, or inside a transformation of itself
        return call()
    kind, depth = type(module).__name__, len(_trace.open)
    with layer_scope(name, kind, is_model=name == MODEL):
        _trace.open += [name] if is_whole else []
        try:
            result = call()
        finally:
            del _trace.open[depth:]
        # A second name for one tensor would change the order in which its gradients are summed.
        same = {id(leaf): leaf for leaf in jax.tree.leaves(given)}
        return _marked(result, name, kind, same) if is_whole else result


def _marked(value: Any, name: str, kind: str, same: dict[int, Any]) -> Any:
    if type(value) is dict:
        return {key: _marked(each, f"{name}/{key}", kind, same) for key, each in value.items()}
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        parts = [_marked(each, f"{name}/{at}", kind, same) for at, each in enumerate(value)]
        return getattr(value, "_make", type(value))(parts)
    if id(value) not in same:
        same[id(value)] = marks.put(Mark(Role.LAYER, name, kind), value)
    return same[id(value)]


def _linen_call(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module, call = context.module, functools.partial(method, *args, **kwargs)
    if context.method_name == "setup" or module.scope is None or module.is_initializing():
        return call()
    model = module
    while isinstance(model.parent, sys.modules["flax.linen"].Module):
        model = model.parent
    if not model.path and not _trace.open:  # under `nn.scan` and its kin it is not the model
        _trace.known[0] = _prefix(model), model
    prefix = _trace.known.get(0, ("",))[0]
    name = "/".join(filter(None, (prefix, *module.path))) or MODEL
    return _call(name, module, call, (args, kwargs), context.method_name == "__call__")


def _wrap_nnx_classes(base: Any) -> None:
    """nnx has no interceptor. Outside `marking` a wrapper only passes the call on."""
    for kind in base.__subclasses__():
        method = vars(kind).get("__call__")
        if method is not None and callable(method) and not hasattr(method, "_marks_layer"):
            kind.__call__ = _nnx_call(method)
        _wrap_nnx_classes(kind)


def _nnx_call(method: Any) -> Any:
    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(method.__get__(self, type(self)), *args, **kwargs)
        if not marks.thread.is_marking:
            return run()
        if id(self) not in _trace.known:
            _name_nnx_modules(self, sys._getframe(1))
        return _call(_trace.known[id(self)][0], self, run, (args, kwargs), is_whole=True)

    call._marks_layer = True  # type: ignore[attr-defined]
    return call


def _name_nnx_modules(module: Any, frame: FrameType | None) -> None:
    """An nnx module does not know its name or its owner, so its callers are asked."""
    nnx, known = sys.modules["flax.nnx"], _trace.known
    near: list[Any] = []  # the modules that the callers hold, innermost first
    while frame is not None and frame.f_globals.get("__name__") != f"{__package__}.step":
        for value in list(frame.f_locals.values()):
            parts = value[:8] if type(value) in (tuple, list) else [value]
            near += [each for each in parts if issubclass(type(each), nnx.Module)]
        frame = frame.f_back
    owners = (each for each in reversed(near) if id(each) not in known)
    top = next((o for o in owners if any(m is module for _, m in nnx.iter_modules(o))), module)
    # `nnx.scan`, `vmap` and `remat` call a copy, which takes the name of its original.
    inside = (each for name, each in known.values() if _is_inside(name))
    originals = (each for each in (*near, *inside) if id(each) in known and type(each) is type(top))
    original = next(originals, None)
    if original is not None:
        prefix = known[id(original)][0].removesuffix(MODEL)
    elif _trace.open:
        prefix = f"{_trace.open[-1]}.{type(top).__name__}".removeprefix(f"{MODEL}.")
    else:
        prefix = _prefix(top)
    for path, each in nnx.iter_modules(top):
        name = ".".join(filter(None, (prefix, *map(str, path)))) or MODEL
        known.setdefault(id(each), (name, each))


def _is_inside(name: str) -> bool:
    return bool(_trace.open) and (
        _trace.open[-1] == MODEL or name.startswith(f"{_trace.open[-1]}.")
    )
