import gc
import importlib.util
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import dbgstream

pytest_plugins = ["pytester"]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# `&` in a script and nohup leave these ignored, which the processes that tests signal would
# inherit. A handler is not inherited.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_collection_modifyitems(items):
    """Files that load a framework or start many processes go first, so workers end together."""
    slow = {
        item.path
        for item in items
        if item.get_closest_marker("peer") or item.path.parent.name in ("cli", "faults", "launch")
    }
    items.sort(key=lambda item: item.path not in slow)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("peer"):
        for module in marker.args:
            if importlib.util.find_spec(module) is None:
                (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{module} is not installed")


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """With the frameworks of earlier files in it, each full collection would take a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path_factory):
    """Keeps every test, and the processes it starts, away from the user's own listener."""
    home = tmp_path_factory.mktemp("xdg")
    for name in [name for name in os.environ if name.startswith("DBGSTREAM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DBGSTREAM_HOME", str(home))


@pytest.fixture
async def listener():
    async with dbgstream.Listener(port=0) as listening:
        yield listening


@pytest.fixture
async def events(listener):
    async with listener.subscribe("*") as subscription:
        yield subscription


@pytest.fixture(params=["native", "tfdbg"])
def protocol(request):
    return request.param


@pytest.fixture(params=["listener", "client"])
async def control(request, listener):
    """The listener itself, and a client of it: they must behave alike."""
    if request.param == "listener":
        yield listener
    else:
        async with dbgstream.Client(listener.url, token=listener.token) as client:
            yield client
