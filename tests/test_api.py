"""Pins the public API. A released line may gain optional arguments, but never lose anything.

After adding to the API: python -m tests.test_api > tests/public_api.txt
"""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    "dbgstream",
    "dbgstream.asgi",
    "dbgstream.graph",
    "dbgstream.graph.ops",
    "dbgstream.notebook",
    "dbgstream.testing",
]
ADAPTERS = ["dbgstream.jax", "dbgstream.keras", "dbgstream.tensorflow", "dbgstream.torch"]
# They only group private modules.
FOLDERS = [f"dbgstream.graph.{name}" for name in ("formats", "kernels", "model", "runtime")]
FOLDERS += ["dbgstream.torch.capture", "dbgstream.torch.vitals", "dbgstream.torch.watch"]
PROTOCOLS = ("__aenter__", "__anext__", "__enter__", "__getitem__", "__iter__", "__contains__")


def signature(function):
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    text = str(inspect.Signature(bare))
    assert " at 0x" not in text
    return text + " async" * inspect.iscoroutinefunction(function)


def describe_class(path, kind):
    if issubclass(kind, Exception):
        yield f"{path} < {', '.join(base.__name__ for base in kind.__bases__)}"
        return
    yield path + ("" if kind.__name__ in MADE_BY_DBGSTREAM else signature(kind))
    inherited = {name for base in kind.__mro__ if is_foreign(base) for name in vars(base)}
    assigned = getattr(kind, "__dataclass_fields__", None) or attributes_set_by(kind.__init__)
    for name in sorted({*dir(kind), *assigned} - inherited):
        if name in PROTOCOLS:
            yield f"{path}.{name}"
        elif not name.startswith("_"):
            member = getattr(kind, name, None)
            yield f"{path}.{name}{signature(member) if inspect.isroutine(member) else ''}"


# Their constructors are no part of the API.
MADE_BY_DBGSTREAM = {
    *(
        "Attachment",
        "Breakpoints",
        "Finding",
        "JobStatus",
        "LoopContext",
        "Node",
        "Pause",
        "PauseStatus",
    ),
    *("Request", "RunInfo", "Status", "Subscription", "SyncPublisher", "Tensors", "Verdict"),
}


def attributes_set_by(constructor):
    source = inspect.getsource(constructor) if inspect.isfunction(constructor) else ""
    return re.findall(r"self\.(\w+)(?=[:,]| =)", source)


def is_foreign(kind):
    return not kind.__module__.startswith("dbgstream")


def describe_module(name):
    module = importlib.import_module(name)
    for member in sorted(module.__all__):
        value, path = getattr(module, member), f"{name}.{member}"
        if inspect.isclass(value):
            yield from describe_class(path, value)
        else:
            yield path + (signature(value) if callable(value) else "")


def describe_commands():
    from typer.main import get_command

    from dbgstream._cli.app import app

    for name, command in get_command(app).commands.items():
        words = ("|".join(parameter.opts) for parameter in command.params)
        yield f"command {name} {' '.join(words)}"


def describe_routes():
    import dbgstream
    from dbgstream._web.app import make_app

    for route in make_app(dbgstream.Listener(0), local=True).routes:
        if hasattr(route, "methods"):
            yield f"route {min(route.methods)} {route.path_format}"


def describe_fixtures():
    from dbgstream.testing import plugin

    yield from (f"fixture {name}" for name in sorted(vars(plugin)) if name.startswith("dbg_"))


def describe_core():
    for name in MODULES:
        yield from describe_module(name)
    yield from (*describe_commands(), *describe_routes(), *describe_fixtures())


def pinned(adapters):
    lines = PINNED.read_text().splitlines()
    return [line for line in lines if line.startswith(tuple(ADAPTERS)) == adapters]


def test_names_signatures_flags_and_routes():
    assert list(describe_core()) == pinned(adapters=False)


@pytest.mark.peer("jax", "tensorflow", "torch")
def test_the_adapters():
    assert [line for name in ADAPTERS for line in describe_module(name)] == pinned(adapters=True)


def test_no_other_module_is_public():
    root = PINNED.parent.parent
    parts = (
        path.relative_to(root).with_suffix("").parts for path in root.glob("dbgstream/**/*.py")
    )
    names = {".".join(path).removesuffix(".__init__") for path in parts}
    public = {name for name in names if "._" not in name}
    assert public == {*MODULES, *ADAPTERS, *FOLDERS, "dbgstream.testing.plugin"}


@pytest.mark.peer("torch")
@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_offers_no_name(folder):
    assert not [name for name in vars(importlib.import_module(folder)) if name[0].isalpha()]


def test_using_the_package_loads_no_framework_page_or_command_line():
    heavy = ["jax", "ml_dtypes", "rich", "starlette", "tensorflow", "torch", "typer", "uvicorn"]
    code = (
        "import sys; from dbgstream import Client, Listener, Publisher, connect_sync;"
        f"print([name for name in {heavy} if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


if __name__ == "__main__":
    print(
        *describe_core(), *(line for name in ADAPTERS for line in describe_module(name)), sep="\n"
    )
