from contextlib import ExitStack

import pytest

from tests.torch.support import Rig, no_swallowed_errors


@pytest.fixture
def rig(tmp_path):
    with no_swallowed_errors(), ExitStack() as stack:
        yield Rig(stack, tmp_path / "recording")


@pytest.fixture
def run(rig, monkeypatch, tmp_path):
    """Call it to have this process followed as `dbgstream run` would, with these settings."""
    from dbgstream._adapt.sharing import launch
    from dbgstream._launch.settings import Settings
    from dbgstream.tensorflow import _discover
    from dbgstream.tensorflow._notes import hooks, layers

    def start(**settings):
        hooks.install()
        for name, fresh in vars(layers.Registry()).items():
            monkeypatch.setattr(layers.registry, name, fresh)
        monkeypatch.setattr(launch, "publisher", rig.dbg)
        discovery = _discover.Discovery(Settings((rig.url,), directory=str(tmp_path), **settings))
        monkeypatch.setattr(hooks.state, "observer", discovery)

    return start
