"""An asyncio debugger for tensors in running programs.

Names load on first use: the pytest plugin and the command line import this package too.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import asgi as asgi
    from . import graph as graph
    from . import jax as jax
    from . import keras as keras
    from . import notebook as notebook
    from . import testing as testing
    from . import torch as torch
    from ._core.errors import *  # noqa: F403
    from ._core.events import Name as Name
    from ._core.events import Note as Note
    from ._core.events import RunInfo as RunInfo
    from ._core.events import TensorEvent as TensorEvent
    from ._core.rules import ActiveRule as ActiveRule
    from ._core.rules import Rule as Rule
    from ._core.stats import Stats as Stats
    from ._core.status import *  # noqa: F403
    from ._core.vitals import VitalName as VitalName
    from ._core.vitals import Vitals as Vitals
    from ._diagnose.diff import diff as diff
    from ._diagnose.symptoms.check import Examination as Examination
    from ._diagnose.symptoms.check import Symptom as Symptom
    from ._diagnose.symptoms.check import check as check
    from ._diagnose.symptoms.check import examine as examine
    from ._diagnose.why import Finding as Finding
    from ._diagnose.why import Verdict as Verdict
    from ._diagnose.why import verdict as verdict
    from ._diagnose.why import why as why
    from ._listen import *  # noqa: F403
    from ._publish import *  # noqa: F403
    from ._store import Recording as Recording

_EXPORTS = {
    "_diagnose.diff": ["diff"],
    "_diagnose.symptoms.check": ["Examination", "Symptom", "check", "examine"],
    "_diagnose.why": ["Finding", "Verdict", "verdict", "why"],
    "_core.errors": [
        *("Closed", "ConnectTimeout", "Error", "FlushTimeout", "InvalidArgument", "Lagged"),
        *("LimitExceeded", "NotFound", "OutOfRange", "PauseEnded", "ProtocolError"),
        *("RecordingError", "Stopped", "Unauthorized", "Unavailable", "Undelivered", "Unsupported"),
    ],
    "_core.events": ["Name", "Note", "RunInfo", "TensorEvent"],
    "_core.rules": ["ActiveRule", "Rule"],
    "_core.stats": ["Stats"],
    "_core.status": ["FaultStatus", "JobStatus", "PauseStatus", "Status", "TrapAnswer"],
    "_core.vitals": ["VitalName", "Vitals"],
    "_listen": ["Breakpoints", "Client", "Fault", "Listener", "Pause", "Subscription"],
    "_publish": ["Counters", "Publisher", "Request", "SyncPublisher", "connect_sync"],
    "_store": ["Recording"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
_SUBPACKAGES = ("asgi", "graph", "jax", "keras", "notebook", "testing", "torch")

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
