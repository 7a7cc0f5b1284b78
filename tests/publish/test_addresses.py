import os
import stat

import pytest

from dbgstream import InvalidArgument, Publisher
from dbgstream._wire import addresses


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("localhost:6064", "grpc://localhost:6064"),
        (" GRPC://LocalHost:7/\r\n", "grpc://localhost:7"),
        ("[::1]:6064", "grpc://[::1]:6064"),
        (":7", "grpc://127.0.0.1:7"),
        ("7", "grpc://127.0.0.1:7"),
        ("grpcs://trainer", "grpcs://trainer:6064"),
        ("grpc://trainer:7/a/b", "grpc://trainer:7/a/b"),
        ("~/my.sock", "unix:///home/me/my.sock"),
        ("unix:/run/my.sock", "unix:///run/my.sock"),
        ("file://~/my dumps/", "file:///home/me/my%20dumps"),
        ("file://localhost/my%20dumps", "file:///my%20dumps"),
    ],
)
def test_urls_as_people_type_them(typed, clean, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert Publisher([typed, clean]).urls == (clean,)


@pytest.mark.parametrize(
    "url",
    [
        *("", "grpc://", "grpc://:7", "host:port", "host:70000", "host:0", "::1:6064", "[::1"),
        *("tcp://host:7", "file://", "two words:7", "me@host:7", "host:7?token=x"),
    ],
)
def test_a_malformed_url_is_named(url):
    with pytest.raises(InvalidArgument, match="URL") as raised:
        Publisher(url)
    assert repr(url) in str(raised.value)


def test_the_default_socket_is_the_same_from_every_shell(monkeypatch, tmp_path):
    monkeypatch.delenv("DBGSTREAM_HOME")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    assert addresses.default_socket() == tmp_path / "dbgstream/listener.sock"
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "missing"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert str(addresses.default_socket()) == f"/tmp/dbgstream-{os.getuid()}/listener.sock"


def test_the_stored_token_is_private_and_stays_on_this_machine():
    assert addresses.stored_token() is None
    token = addresses.stored_token(create=True)
    assert stat.S_IMODE(os.stat(f"{os.environ['DBGSTREAM_HOME']}/token").st_mode) == 0o600
    assert addresses.token_for(addresses.parse_url("localhost:7"), None) == token
    assert addresses.token_for(addresses.parse_url("trainer:7"), None) is None
