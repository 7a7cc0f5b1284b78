"""Sets up a virtual environment in this checkout, and then does one job in it.

demo [ARGUMENTS]             install dbgstream and run `dbgstream demo`
test [--peers] [ARGUMENTS]   run pytest; --peers first installs the frameworks and Playwright
lint                         ruff, mypy, import-linter, and whether generated code is stale
bench [GROUPS]               run the benchmarks, with the peers

VENV names another environment than .venv, and UV a uv program to install with in place of pip.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / os.environ.get("VENV", ".venv")


def run(program, *arguments):
    try:
        code = subprocess.run([ENVIRONMENT / "bin" / program, *arguments], cwd=ROOT).returncode
    except KeyboardInterrupt:
        code = 130
    if code:
        sys.exit(code)


def install(extras=""):
    print(f"Installing into {ENVIRONMENT}", file=sys.stderr)
    if not (ENVIRONMENT / "bin/pip").exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
    pip = "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"
    if any(extra in extras for extra in ("peers", "bench", "lint")):  # mypy reads its types
        # First, or another package picks the version. By pip, whose settings may name a CPU build.
        run(*pip, "torch==2.13.0")
    if uv := os.environ.get("UV"):
        pip = Path(uv).absolute(), "pip", "install", "--quiet", "--python", ENVIRONMENT
    run(*pip, "--editable", f".{extras}")


def demo(*arguments):
    install()
    run("dbgstream", "demo", *arguments)


def test(*arguments):
    install("[test,peers]" if "--peers" in arguments else "[test]")
    rest = [argument for argument in arguments if argument != "--peers"]
    # One more than the cores, since many tests only wait for a process or a deadline.
    count = min((os.cpu_count() or 1) + 1, 4)
    workers = f"--numprocesses={count}", "--dist=loadfile", "--no-loadscope-reorder"
    run("python", "-m", "pytest", *workers, *rest)


def lint():
    install("[test,lint]")
    run("ruff", "check")
    run("ruff", "format", "--check")
    run("mypy")
    run("lint-imports")
    run("python", "scripts/generate_protos.py", "--check")


def bench(*groups):
    install("[bench]")
    run("python", "-m", "benchmarks", *groups)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (demo, test, lint, bench)}
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("dbgstream needs Python 3.11 or later")
    if len(sys.argv) < 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    jobs[sys.argv[1]](*sys.argv[2:])
