"""What IPython knows, where this process runs under it."""

import sys
from typing import Any


def kernel_shell() -> Any:
    """The shell of the Jupyter kernel that this process is, or was forked from. Else None."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_ipython() if get_ipython else None
    return shell if hasattr(shell, "kernel") else None


def place(file: str, line: int) -> str:
    """As a traceback has it. A cell's file has a name that its author has never seen."""
    shell = kernel_shell()
    cell = shell and shell.compile.format_code_name(file)
    return f"{' '.join(cell)}, line {line}" if cell else f"{file}:{line}"
