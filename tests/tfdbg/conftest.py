import pytest

from dbgstream import Listener
from tests.tfdbg.peer import Peer


@pytest.fixture
async def listener():
    listener = await Listener(port=0).__aenter__()
    yield listener
    await listener.__aexit__()


@pytest.fixture(scope="session")
def peers(tmp_path_factory):
    both = [Peer(tmp_path_factory.mktemp("tensorflow") / "stderr") for _ in range(2)]
    yield both
    for peer in both:
        peer.stop()


@pytest.fixture
def two_tensorflows(peers):
    for peer in peers:
        peer.reset()
    return peers


@pytest.fixture
def tensorflow(two_tensorflows):
    return two_tensorflows[0]
