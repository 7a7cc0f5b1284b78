"""What `dbgstream attach` has a running job execute, followed by one call of `answer`.

It runs on the job's main thread, between any two of its instructions, and may find no dbgstream.
It changes nothing unless it is given settings, and raises nothing.
"""

import importlib
import json
import os
import sys
import traceback
from typing import Any


def answer(request_json: str, reply_path: str) -> None:
    try:
        reply = _handle(json.loads(request_json))
    except ImportError as error:
        reply = {"missing": str(error), "python": sys.executable}
    except Exception as error:
        reply = {"failed": f"{type(error).__name__}: {error}"}
    try:
        with open(f"{reply_path}.part", "w") as file:
            json.dump(reply, file)
        os.rename(f"{reply_path}.part", reply_path)
    except OSError:
        pass  # the command has given up


def _handle(request: dict[str, Any]) -> dict[str, Any]:
    if _is_busy():
        return {"busy": True}
    work = _attach
    if "torch._dynamo" in sys.modules:  # the job may be inside a compiled function
        work = sys.modules["torch"].compiler.disable(_attach)
    return work(request)


def _is_busy() -> bool:
    """Whether the job is half way through importing what we need, or through compiling."""
    needed = {"torch", "numpy", "dbgstream", *sys.stdlib_module_names}
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        is_importing = frame.f_code.co_name == "<module>" and module.partition(".")[0] in needed
        if is_importing or module == "torch._dynamo.convert_frame":
            return True
    return False


def _attach(request: dict[str, Any]) -> dict[str, Any]:
    importlib.invalidate_caches()  # dbgstream may have been installed since the job began
    from dbgstream._launch import hooks, identity
    from dbgstream._launch.settings import Settings

    if hooks.installed is None and "settings" in request:
        identity.adopt(request["run"], request["launch"])
        hooks.install(Settings.from_json(request["settings"]))
    if hooks.failures:
        return {"failed": hooks.failures[0]}
    reply: dict[str, Any] = {"has_framework": any(name in sys.modules for name in hooks.ADAPTERS)}
    if hooks.installed is None:
        return reply | {"urls": None}
    return reply | {"urls": hooks.installed.urls} | identity.given()
