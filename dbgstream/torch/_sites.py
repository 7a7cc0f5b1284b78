"""The modules and parameters that have names, and one call of such a module."""

import weakref
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._session import Session
    from ._tape import Probe

GRAD = "/grad"


class Site:
    """A module. Nothing is stored on the module itself, so copies and pickles of it are clean."""

    def __init__(self, module: Any, name: str, scope: str, session: "Session") -> None:
        self.module = weakref.ref(module)
        self.name = name
        self.scope = scope  # what the names of its children begin with
        self.kind = type(module).__name__
        self.session = session
        self.slots: list[Slot] = []
        self.outputs = {name}
        self.described = False  # whether the dtype and shape of its output have been declared
        self.calls = 0  # in the step `counted_step`
        self.counted_step = -1
        self.outermost_calls = 0


class Slot:
    """A parameter, looked up at each use: sharding and loading put other objects in its place."""

    def __init__(self, site: Site, key: str, name: str) -> None:
        self.site = site
        self.key = key
        self.name = name
        self.backwards = 0

    def get(self) -> Any:
        module = self.site.module()
        if module is None or self.key not in module._parameters:  # TorchScript's has no `get`
            return None
        return module._parameters[self.key]


class Call:
    """One call of a module. The fields from `outer` on are set only if a trap has `taped` it."""

    __slots__ = (
        *("site", "parent", "step", "number", "recomputed", "stand_in", "survey", "first_node"),
        *("taped", "outer", "children", "arguments", "inputs", "outputs", "last_node", "caller"),
    )
    outer: "Call | None"  # the parent, if it is on the same tape
    children: list["Call"]
    arguments: Any
    inputs: list["Probe"]
    outputs: list["Probe"]
    last_node: float
    caller: tuple[str, int]

    def __init__(self, site: Site, parent: "Call | None", step: int, recomputed: bool) -> None:
        self.site = site
        self.parent = parent
        self.step = step
        self.recomputed = recomputed  # by activation checkpointing, during the backward pass
        self.number = 0
        self.taped = False
        self.stand_in = False  # the call of torch.compile's wrapper around the module
        self.survey = False  # look for new names even though no gate is open
        self.first_node = 0  # autograd numbers its nodes in the order in which they are made

    def outermost(self) -> "Call":
        return self.outer.outermost() if self.outer else self


class Hook:
    """A gradient hook of ours."""

    __slots__ = ()
    # Keeps torch.save from warning about a tensor that carries one.
    __torch_unserializable__ = True
