import pytest

from tests.cli.conftest import serve, spawn  # noqa: F401


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
