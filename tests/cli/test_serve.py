import asyncio
import re
import shutil
import signal
import socket
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest
import trustme

import dbgstream
from tests.cli.support import COMMAND, cli, cli_json, strict_json


def publish(name, value, url=None, times=1):
    with dbgstream.connect_sync(url, run="train") as job:
        for _ in range(times):
            job.publish(name, value)
            job.step()
        job.flush(timeout=60)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_addresses_then_a_clean_stop(serve, short_home, tmp_path, number):
    server = serve("--watch", "lo*", web=True, env={"TMPDIR": str(tmp_path)})
    page = server.expect(r"Page at (http://127\.0\.0\.1:\d+/) \(`dbgstream link`.*\n")[1]
    assert re.fullmatch(rf"{page}\?token=\S+\n", cli("link").stdout)
    addresses = re.findall(r"(\w+)://(\S+)", server.text[server.text.index("Listening") :])
    assert [scheme for scheme, _ in addresses] == ["grpc", "unix", "http"]
    publish("other", 1.0)
    publish("loss", np.float32(0.25), server.url)
    assert cli_json("show", "loss")["stats"]["max"] == 0.25
    assert list(tmp_path.iterdir())
    assert server.stop(number) == 0
    assert re.search(r"^step 0 +loss +float32\[\] +0\.25$", server.text, re.M)
    assert "other" not in server.text
    assert not Path(addresses[1][1]).exists()
    assert not list(tmp_path.iterdir())


def test_link_and_status_find_a_launch_that_has_only_vitals(serve, monkeypatch):
    server = serve(web=True)
    for launch, steps in [("first", range(5, 3000)), ("second", [7])]:
        monkeypatch.setenv("DBGSTREAM_LAUNCH", launch)
        with dbgstream.connect_sync(server.url, run="train") as job:
            for step in steps:
                job.step(step)
                job.scalar("loss", 1.0)
            job.flush(timeout=60)
    assert re.search(r"^train@first +0 +5\D+2,?999 ", cli("status").stdout, re.M)
    assert [run["last_vitals_step"] for run in cli_json("status")["runs"]] == [2999, 7]
    page = cli("link").stdout.strip()
    assert cli("link", "--run", "train@first").stdout == f"{page}#run=train%40first\n"
    assert cli("link", "--run", "train").stdout == f"{page}#run=train\n"
    assert "train@third" in cli("link", "--run", "train@third", code=3).output


def test_the_token_outlives_the_listener_and_is_not_logged(serve, short_home):
    tokens = []
    for _ in range(2):
        server = serve("--json", "--log-level", "DEBUG", web=True)
        page = server.expect(r'"page": "(http://[\d.:]+/)"')[1]
        tokens.append(re.fullmatch(rf"{page}\?token=(\w+)", cli_json("link")[0]["page"])[1])
        cli("status", "--url", server.url)
        cli("status", "--url", server.url, "--token", "wrong", code=4)
        assert server.stop() == 0
        assert tokens[-1] not in server.text
    assert tokens[0] == tokens[1]
    files = [path for path in Path(short_home).rglob("*") if path.is_file()]
    (kept,) = [path for path in files if tokens[0] in path.read_text()]
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600


def test_a_second_server_names_what_is_taken_and_leaves_the_first_alone(serve, spawn, tmp_path):
    first = serve(web=True)
    port, page_port = first.url.rpartition(":")[2], first.expect(r"http://[\d.]+:(\d+)/")[1]
    for arguments, taken in [
        (["--port", port, "--no-web"], port),
        (["--port", 0, "--no-web"], first.text.partition("unix://")[2].split()[0]),
        (["--port", 0, "--socket", "second", "--http-port", page_port], page_port),
    ]:
        second = spawn("serve", *arguments, cwd=tmp_path)
        assert second.wait() == 3
        assert taken in second.text
        assert "Listening" not in second.text
    assert first.url in cli_json("status")["urls"]


def test_a_terminal_that_nobody_reads_holds_up_nothing(serve):
    server = serve("--watch", "*", "--json")
    publish("x", np.ones(1 << 12, np.float32), times=6000)
    printed = skipped = 0
    while printed + skipped < 6000:
        line = strict_json(server.expect(r'\{"(name|skipped)".*\n')[0])
        printed, skipped = printed + ("name" in line), skipped + line.get("skipped", 0)
    assert printed + skipped == 6000
    assert skipped
    assert server.stop() == 0


@pytest.mark.parametrize("closed", [False, True])
def test_it_serves_and_stops_with_its_output_stuck_or_closed(serve, closed):
    server = serve("--watch", "*")
    if closed:
        server.hang_up()
    publish("x" * 1000, 1.0, times=500)
    assert cli_json("status")["runs"][0]["events"] == 500
    server.process.terminate()
    assert server.process.wait(60) == 0


def test_what_a_stuck_terminal_never_got_is_counted_at_the_end():
    command = [*COMMAND, "serve", "--port", "0", "--no-web", "--watch", "*"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            publish("x" * 1000, 1.0, times=500)
        finally:
            server.terminate()
        log, lines = server.stderr.read().decode(), server.stdout.read().split(b"\n")[:-1]
    unprinted = int(re.search(r"(\d+) tensors received but not printed", log)[1])
    assert unprinted + sum(b"xxx" in line for line in lines) == 500


def test_ipv6(spawn):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    server = spawn("serve", "--host", "[::1]", "--port", 0, "--no-web")
    address = server.expect(r"grpc://(\[::1\]:\d+)\n")[1]
    assert cli_json("status", "--url", address)["urls"][0] == f"grpc://{address}"


def test_tls(serve, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    server = serve("--tls-cert", pem, "--token", "secret", web=True)
    page = server.expect(r"(https://127\.0\.0\.1:\d+/) ")[1]
    assert cli("link").stdout == f"{page}?token=secret\n"
    assert server.url.startswith("grpcs://")
    flags = ["--url", server.url, "--token", "secret"]
    assert "certificate" in cli("status", *flags, code=3).stderr
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert server.url in cli_json("status", *flags)["urls"]


async def test_the_break_timeout(serve):
    serve("--break-timeout", 0.1)
    async with dbgstream.Client() as client, client.breakpoints("x"), dbgstream.Publisher() as job:
        await job.ready()
        assert job.is_open("x")
        assert await asyncio.wait_for(job.tap("x", 1.0), 60) == 1.0


def test_the_size_cap(serve, tmp_path):
    serve("--record", tmp_path / "runs", "--max-size", "4 MB")
    publish("x", np.ones(1 << 15), times=60)
    assert cli_json("status")["runs"][0]["evicted_values"] >= 45
    assert re.search(r"\d+ values", cli("status", "--record", tmp_path / "runs").stdout)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--max-size", "1,5GB"], 2, "like 500MB or 1.5GiB"),
        (["--max-size", "10"], 2, "at least 262144"),
        (["--port", "70000"], 2, "from 0 to 65535"),
        (["--host", ""], 2, "the host is empty"),
        (["--watch", ""], 2, "the pattern is empty"),
        (["--break-timeout", "-1"], 2, "break_timeout"),
        (["--tls-key", "key.pem"], 2, "needs --tls-cert"),
        (["--tls-cert", "missing.pem"], 2, "missing.pem"),
        (["--tls-cert", __file__], 2, "cannot load a PEM certificate"),
        (["--record", __file__], 5, f"{__file__}: it is a file"),
    ],
)
def test_mistakes(arguments, code, message):
    assert message in cli("serve", "--port", 0, "--no-web", *arguments, code=code).stderr


def test_a_bad_socket_path_is_not_put_down_to_another_listener():
    said = cli("serve", "--port", 0, "--no-web", "--socket", __file__, code=3).stderr
    assert "is not a socket" in said and "running already" not in said


def test_a_killed_listeners_history_is_removed_by_the_next(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def histories():
        return set(tmp_path.glob("dbgstream-history-*"))

    serve("--socket", "alive.sock", cwd=tmp_path)
    alive = histories()
    serve().close()
    (abandoned,) = histories() - alive
    rescued = shutil.copytree(abandoned, f"{abandoned}.bak")
    serve()
    assert len(histories()) == 3 and alive < histories() and not abandoned.exists()
    assert Path(rescued) in histories()


def test_a_history_that_has_become_a_recording_is_kept(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    serve().close()
    (history,) = tmp_path.glob("dbgstream-history-*")
    serve("--record", history).close()
    serve()
    assert (history / "index.sqlite").exists()


def test_status_shows_the_rules_of_a_listener_whose_recording_is_gone(serve, tmp_path):
    serve("--record", tmp_path / "runs", "--watch", "dense/*")
    shutil.rmtree(tmp_path / "runs")
    result = cli("status")
    assert "dense/*" in result.stdout and "no recording" in result.stderr
