"""A stand-in for a framework's adapter, with a trap that can hold its job."""

import time

import numpy as np

from dbgstream import Finding
from tests.support import DEADLINE

TENSORS = {"w": np.arange(6.0).reshape(2, 3), "w/grad": np.array([[0, np.nan, 0], [0, 0, 0]])}


def finding(step=5, cause="overflow", summary="exp overflowed.", **fields):
    return Finding("layer", "backward", "w/grad", step, cause, summary, **fields)


def be_held(dbg, found=None, lookup=TENSORS.get, overrule=None, seconds=3 * DEADLINE, until=None):
    """Waits in slices, as ranks do. Returns the decision, which is skip at the deadline."""
    deadline = time.monotonic() + seconds
    with dbg.adapter.hold(found or finding(), seconds, lookup) as hold:
        decision = None
        while not (decision or time.monotonic() > deadline or (until and until.is_set())):
            decision = hold.wait(0.05)
        decision = overrule or decision or "skip"
        hold.end(decision)
    return decision


def take_trap_requests(dbg, refusal=None):
    """Returns the list of the requests that are applied."""
    requests = []

    def apply(request):
        if refusal:
            return refusal
        requests.append(request)
        dbg.adapter.set_trap_status((request.on_fault or "continue") if request.on else None, 3)

    dbg.adapter.on_trap_request(apply)
    return requests
