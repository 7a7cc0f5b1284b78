"""Regenerate dbgstream/_wire/generated from protos/. With --check, fail if it is stale."""

import ast
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "dbgstream/_wire/generated"


def generate(out):
    protos = sorted(str(path.relative_to(ROOT)) for path in (ROOT / "protos").rglob("*.proto"))
    # protoc finds the plugin, and the plugin finds ruff, on PATH.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [
            *(sys.executable, "-m", "grpc_tools.protoc", "-I", "protos"),
            f"--python_betterproto2_out={out}",
            # No stubs: dbgstream/_wire/grpc/stream.py makes the calls, with limits that stubs lack.
            "--python_betterproto2_opt=client_generation=none,server_generation=none",
            *protos,
        ],
        cwd=ROOT,
        env={**os.environ, "PATH": path},
        check=True,
    )
    Path(out, "dbgstream/__init__.py").touch()  # the plugin leaves this one out


def meaning(directory):
    """Syntax trees, so that a new release of the formatter does not count as a change."""
    return {
        path.relative_to(directory): ast.dump(ast.parse(path.read_text()))
        for path in directory.rglob("*.py")
    }


def main():
    with tempfile.TemporaryDirectory() as out:
        generate(out)
        if "--check" not in sys.argv:
            shutil.rmtree(TARGET, ignore_errors=True)
            shutil.copytree(out, TARGET)
            TARGET.chmod(0o755)
        elif meaning(Path(out)) != meaning(TARGET):
            sys.exit("The generated code is stale: run python scripts/generate_protos.py")


if __name__ == "__main__":
    main()
