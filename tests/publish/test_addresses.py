import os
import stat

import pytest

from dbgstream import InvalidArgument, Publisher
from dbgstream._wire import addresses, places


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


@pytest.mark.parametrize("typed", ["listener.sock", "run/listener", "./listener"])
def test_a_relative_socket_is_not_taken_for_a_host(typed):
    assert addresses.parse_url(typed) == addresses.Address("unix", path=os.path.abspath(typed))


def test_the_default_socket_is_the_same_from_every_shell(monkeypatch, tmp_path):
    monkeypatch.delenv("DBGSTREAM_HOME")
    monkeypatch.setattr(places, "SHARED_TEMPORARY", tmp_path)
    expected = tmp_path / f"dbgstream-{os.getuid()}/listener.sock"
    for directory in (tmp_path, tmp_path / "missing"):
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(directory))
        monkeypatch.setenv("TMPDIR", str(directory))
        assert places.default_socket() == expected


@pytest.mark.parametrize("flaw", ["open to all", "a link"])
def test_a_socket_directory_that_is_not_private_is_passed_over(flaw, monkeypatch, tmp_path):
    monkeypatch.setattr(places, "SHARED_TEMPORARY", tmp_path)
    directory = tmp_path / f"dbgstream-{os.getuid()}"
    if flaw == "a link":
        directory.symlink_to(tmp_path)
    else:
        directory.mkdir()
        directory.chmod(0o777)
    assert places.socket_directory().is_relative_to(os.environ["DBGSTREAM_HOME"])


def test_the_stored_token_is_private_and_stays_on_this_machine():
    assert addresses.stored_token() is None
    token = addresses.stored_token(create=True)
    assert stat.S_IMODE(os.stat(f"{os.environ['DBGSTREAM_HOME']}/token").st_mode) == 0o600
    assert addresses.token_for(addresses.parse_url("localhost:7"), None) == token
    assert addresses.token_for(addresses.parse_url("trainer:7"), None) is None
