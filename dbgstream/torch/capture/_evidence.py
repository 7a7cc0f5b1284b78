"""The tensors that go with a finding: choosing them, and loading them again."""

import inspect
import math
from typing import Any

from torch import Tensor

from ..._adapt import cases
from ..._core import limits
from ..._core.errors import NotFound
from ..._core.events import EVIDENCE
from ..._core.finding import Exhibit, Finding
from ..._core.source import Source
from .. import _compat
from .._guard import TORCH_FOLDER
from .._sites import Site
from .._tree import is_dense, parts
from .._values import to_torch
from ._values import dtype_name, exhibit

# The blamed module's own state is saved whole up to this size. It may be the whole model.
_STATE_BYTES = 32 * limits.MIB
_LONGEST_TEXT = 1000


class Case(cases.Case):
    """One whose tensors are PyTorch's, and whose blamed module can be run again."""

    def keep(self, name: str, tensor: Tensor) -> Exhibit:
        if is_dense(_compat.local_shard(tensor)):
            self.tensors.setdefault(name, tensor)
        return exhibit(name, tensor)

    def add_source(self, site: Site | None) -> None:
        """The text of the culprit's line, and where the blamed module is defined."""
        self.add_code()
        forward = inspect.getattr_static(site.module() if site else None, "forward", None)
        function = getattr(inspect.unwrap(forward) if callable(forward) else None, "__code__", None)
        if function is not None and not function.co_filename.startswith(TORCH_FOLDER):
            self.change(source=f"{function.co_filename}:{function.co_firstlineno}")

    def add_call(self, site: Site, args: Any, kwargs: Any) -> None:
        """The arguments and the state of the blamed module, for `load_evidence`."""
        inputs: list[Exhibit] = []

        def written(value: Any, name: str, depth: int = 8) -> Any:
            if isinstance(value, Tensor):
                inputs.append(self.keep(name, value))
                return {"tensor": name}
            if isinstance(value, float) and not math.isfinite(value):
                return {"float": str(value)}
            if value is None or (
                type(value) in (bool, int, float, str) and len(str(value)) <= _LONGEST_TEXT
            ):
                return value
            items = parts(value) if depth else None
            if items is None:
                return {"object": type(value).__name__}
            pairs = [
                [k if isinstance(k, int) else str(k), written(v, f"{name}/{k}", depth - 1)]
                for k, v in items
            ]
            if isinstance(value, list | tuple):
                listed = [item for _, item in pairs]
                return listed if isinstance(value, list) else {"tuple": listed}
            return {"dict": pairs}

        arguments = {
            "args": written(list(args), site.input_name),
            "kwargs": written(kwargs, site.input_name),
        }
        self.change(arguments=arguments, inputs=tuple(inputs))

    def add_state(self, site: Site, before: dict[str, Tensor]) -> None:
        """`before` has the buffers as they were when the step began."""
        module = site.module()
        if module is None:
            return
        # Not `state_dict()`, which runs hooks, and under sharding may start a collective.
        scope = site.scope.removesuffix(".")
        state: dict[str, Tensor] = dict(module.named_parameters(scope, remove_duplicate=False))
        for path, owner in module.named_modules(prefix=scope):
            for name, buffer in owner.named_buffers(path, recurse=False):
                if _compat.is_persistent(owner, name.rpartition(".")[2]):
                    state[name] = before.get(name, buffer)
        state = {name: t for name, t in state.items() if is_dense(_compat.local_shard(t))}
        is_leaf = not any(True for _ in module.children())
        if is_leaf or sum(_compat.local_shard(t).nbytes for t in state.values()) <= _STATE_BYTES:
            self.change(parameters=tuple(self.keep(name, each) for name, each in state.items()))


def unread(name: str, tensor: Tensor) -> Exhibit:
    return Exhibit(name, dtype_name(tensor), tuple(tensor.shape), None)


def load_tensor(source: Source, finding: Finding, name: str) -> Tensor:
    where = {"run": finding.run, "rank": finding.rank, "step": finding.step}
    event = next(iter(list(source.events(name=name, op=EVIDENCE, **where))), None)  # type: ignore[arg-type]
    if event is None or event.value is None:
        reason = "it was not saved" if event is None else event.missing
        raise NotFound(f"the evidence {name} is not there: {reason}")
    tensor: Tensor = to_torch(event.value)
    return tensor


def load_evidence(
    source: Source, finding: Finding
) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
    """The blamed module's positional and keyword arguments, and its state dict, at the fault.

    Tensors are on the CPU. An argument that is neither a tensor, a plain value nor a container
    of those is None. Raises `NotFound` if the source lacks one of the tensors.
    """

    def load(name: str) -> Tensor:
        return load_tensor(source, finding, name)

    def build(item: Any) -> Any:
        if not isinstance(item, dict):
            return [build(part) for part in item] if isinstance(item, list) else item
        ((kind, content),) = item.items()
        if kind == "dict":
            return {key: build(part) for key, part in content}
        if kind == "tuple":
            return tuple(build(content))
        if kind == "float":
            return float(content)
        return load(content) if kind == "tensor" else None

    if not finding.arguments:
        raise NotFound(f"no call was saved for the fault in {finding.module}")
    scope = f"{finding.module}."
    scoped = all(item.name.startswith(scope) for item in finding.parameters)
    state = {item.name[len(scope) * scoped :]: load(item.name) for item in finding.parameters}
    return build(finding.arguments["args"]), build(finding.arguments["kwargs"]), state
