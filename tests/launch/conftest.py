import pytest

from tests.cli.conftest import serve, spawn  # noqa: F401


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def torchrun(tmp_path, monkeypatch):
    """Python's arguments for two ranks. They meet in a file: a TCP store is not on loopback."""
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    return [
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-id=fixed"),
        f"--rdzv-endpoint={tmp_path}/rendezvous",
    ]
