"""Runs first in every Python process under `dbgstream run`, which puts it on PYTHONPATH.

It waits for the program's own `import torch`: scripts set variables that torch reads on import,
and launchers never need it.
"""

import importlib
import importlib.util
import logging
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _AfterTorch:
    searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _start()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _start() -> None:
    try:
        importlib.import_module("dbgstream.torch._discover").start()
    except Exception as error:
        logging.getLogger("dbgstream").error("dbgstream cannot attach in %s: %s", sys.prefix, error)


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_hidden_sitecustomize()
