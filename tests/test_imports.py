"""No files of the package import each other in a loop, not even lazily, for types or by name.

import-linter's `acyclic_siblings` is not enough: it misses a loop through an `__init__.py`.
"""

import graphlib
import re
from pathlib import Path

import grimp
import pytest

PACKAGE = Path(__file__).parent.parent / "dbgstream"


def files_of(package):
    """By module name."""
    paths = {path.relative_to(package.parent): path for path in package.rglob("*.py")}
    return {
        ".".join(relative.with_suffix("").parts).removesuffix(".__init__"): path
        for relative, path in paths.items()
    }


def imports_of(package):
    """What each module imports anywhere in its source, or names in a string, for importlib."""
    graph, files = grimp.build_graph(package.name, cache_dir=None), files_of(package)
    imports = {}
    for name in graph.modules:
        quoted = set(re.findall(rf'"({package.name}\.[\w.]+)"', files[name].read_text()))
        imports[name] = graph.find_modules_directly_imported_by(name) | (quoted - {name})
    return imports


def find_loop(imports):
    """Modules that each import the next, where the last is the first again. Empty if none do."""
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_files_import_each_other_in_a_loop():
    imports = imports_of(PACKAGE)
    loop = find_loop(imports)
    assert not loop, " imports ".join(loop)


def test_every_file_is_checked():
    """grimp passes over a folder that lacks an `__init__.py`."""
    unchecked = set(files_of(PACKAGE)) - set(imports_of(PACKAGE))
    # Python runs this one at start-up, and nothing imports it.
    assert unchecked <= {
        f"dbgstream._launch.startup.{name}" for name in ("attach", "sitecustomize")
    }


@pytest.mark.parametrize(
    ("source", "loop"),
    [
        ("import os", set()),
        ("from ..a import x", {"toy.a", "toy.inner.b"}),
        ("def later():\n    import toy.a", {"toy.a", "toy.inner.b"}),
        ("if TYPE_CHECKING:\n    from .. import a", {"toy.a", "toy.inner.b"}),
        ('importlib.import_module("toy.a")', {"toy.a", "toy.inner.b"}),
        ("from .. import x", {"toy", "toy.a", "toy.inner.b"}),
    ],
)
def test_a_loop_is_found_however_it_is_written(tmp_path, monkeypatch, source, loop):
    package = tmp_path / "toy"
    (package / "inner").mkdir(parents=True)
    (package / "__init__.py").write_text("from .a import x\n")
    (package / "a.py").write_text("from .inner.b import y\n")
    (package / "inner/__init__.py").write_text("")
    (package / "inner/b.py").write_text(f"{source}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(find_loop(imports_of(package))) == loop
