import sys
from contextlib import ExitStack

import pytest

from tests.torch.support import Rig, Station, no_swallowed_errors, torch


@pytest.fixture
def rig(tmp_path):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # The adapter asks the compiler whether this process has used it, as an earlier test may have.
    if utilities := sys.modules.get("torch._dynamo.utils"):
        utilities.counters.clear()
    with no_swallowed_errors(), ExitStack() as stack:
        yield Rig(stack, tmp_path / "recording")


@pytest.fixture(params=["cpu", "accelerator"])
def reads(request, monkeypatch):
    """As on an accelerator, the checks can also be read only at the update."""
    if request.param == "accelerator":
        monkeypatch.setattr("dbgstream.torch.capture._checks.reads_are_free", lambda scalars: False)


@pytest.fixture
def trapped(rig, reads):
    def attach(model, optimizer=None, **options):
        optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
        rig.attach(model, optimizer=optimizer, trap=True, **options)
        return model, optimizer

    return attach


@pytest.fixture
def station(tmp_path):
    with ExitStack() as stack:
        yield Station(stack, tmp_path / "recording")
