import asyncio
import logging
import re
import signal
import socket
import ssl
from pathlib import Path

import httpx
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from dbgstream import InvalidArgument, Listener, RecordingError, Rule, Unavailable
from dbgstream._store import Recorder
from dbgstream._web import serve_page
from dbgstream._web.app import make_app
from tests.web.site import site, train, until

OPEN_ROUTES = {"GET /healthz"}


def routes_of(listener):
    return {
        f"{min(route.methods)} {route.path_format}"
        for route in make_app(listener, local=True).routes
        if hasattr(route, "methods")
    }


async def test_every_route_is_documented():
    manual = (Path(__file__).parents[2] / "docs" / "web.md").read_text()
    async with Listener(port=0) as listener:
        assert set(re.findall(r"`((?:GET|POST|DELETE) /[^`?]*)`", manual)) == routes_of(listener)


async def test_every_route_needs_the_token():
    async with site() as s:
        for route in routes_of(s.listener) - OPEN_ROUTES:
            method, path = route.format(id=1).split()
            for token in ("", "wrong", s.listener.token[:-1]):
                headers = {"authorization": f"Bearer {token}".strip()}
                response = await s.http.request(method, path, headers=headers)
                assert response.status_code == 401, route
                assert s.listener.token not in response.text
        del s.http.headers["authorization"]
        assert (await s.http.get("/api/status", params={"token": "é"})).status_code == 401
        assert (await s.http.get("/healthz")).json() == {"status": "ok"}
        page = await s.http.get(s.link)
        assert page.status_code == 200 and "set-cookie" not in page.headers
        assert "default-src 'none'" in page.headers["content-security-policy"]


async def test_host_and_origin_are_checked_but_any_local_port_will_do():
    cases = [
        ({"host": "localhost:9000", "origin": "http://localhost:9000"}, 200),
        ({"host": "[::1]:9000"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "localhost.example"}, 403),
        ({"host": "[::1"}, 403),
        ({"origin": "http://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:9000", "origin": "http://localhost:9001"}, 403),
    ]
    async with site() as s:
        for headers, status in cases:
            assert (await s.http.get("/api/status", headers=headers)).status_code == status, headers


async def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        async with Listener(port=0) as listener:
            with pytest.raises(Unavailable, match=f"port {port}: Address already in use"):
                async with serve_page(listener, port=port):
                    pass


async def test_the_host_program_is_left_alone_and_the_token_is_not_logged(caplog):
    def surroundings():
        access = logging.getLogger("uvicorn.access")
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        return handlers, access.propagate, list(access.handlers), access.level

    caplog.set_level(logging.DEBUG)
    before, tasks = surroundings(), asyncio.all_tasks()
    async with site() as s:
        await s.http.get(s.link)
        assert surroundings() == before
    assert asyncio.all_tasks() == tasks
    ours = [record for record in caplog.records if not record.name.startswith("http")]
    assert ours and not any(s.listener.token in record.getMessage() for record in ours)


async def test_an_error_in_the_block_comes_out_as_itself():
    async with Listener(port=0) as listener:
        with pytest.raises(KeyError):
            async with serve_page(listener, port=0):
                raise KeyError


async def test_tls(tmp_path):
    authority, pem = trustme.CA(), tmp_path / "page.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    async with Listener(port=0) as listener:
        async with (
            serve_page(listener, port=0, certfile=pem) as link,
            httpx.AsyncClient(verify=context, trust_env=False) as http,
        ):
            assert link.startswith("https://") and (await http.get(link)).status_code == 200
        with pytest.raises(InvalidArgument, match=r"absent\.pem"):
            async with serve_page(listener, port=0, certfile=tmp_path / "absent.pem"):
                pass


async def test_health_fails_while_the_recording_cannot_be_written(tmp_path, monkeypatch):
    def full_disk(self, items):
        raise RecordingError("no space left")

    async with site(record=tmp_path) as s, s.job() as publisher:

        async def health_is(status):
            return (await s.http.get("/healthz")).status_code == status

        with monkeypatch.context() as patch:
            patch.setattr(Recorder, "write_batches", full_disk)
            await publisher.publish("x", 1.0)
            await until(lambda: health_is(503))
            assert "dbgstream_recording_failed 1.0" in (await s.http.get("/metrics")).text
        await until(lambda: health_is(200))


async def test_losses_and_symptoms_are_metrics():
    async with site() as s, s.job() as publisher:
        for step in range(3):
            publisher.adapter.send_vitals(step, {"loss": 3.0 - step, "loss/1": 7.0, "other": 1.0})
        publisher.note("symptom", {"kind": "dead_units", "names": ['a"\n', "b"]})
        publisher.note("symptom", {"kind": 3})
        await publisher.flush()
        text = (await s.http.get("/metrics")).text
    found = {family.name: family.samples for family in text_string_to_metric_families(text)}
    losses = {sample.labels["name"]: sample.value for sample in found["dbgstream_loss"]}
    assert losses == {"loss": 1, "loss/1": 7}
    (symptom,) = found["dbgstream_symptom"]
    assert (symptom.labels["kind"], symptom.labels["names"]) == ("dead_units", 'a"\n,b')


async def test_metrics():
    run = 'a "run"\nof\\two lines'
    async with site(rules=[Rule("block.*")]) as s, s.job(run, rank=3) as publisher:
        await train(publisher, 4)
        text = (await s.http.get("/metrics")).text
    samples = [one for family in text_string_to_metric_families(text) for one in family.samples]
    assert {sample.name: sample.value for sample in samples} == {
        "dbgstream_tensors_received_total": 12,
        "dbgstream_tensors_dropped_total": 0,
        "dbgstream_job_connected": 1,
        "dbgstream_job_step": 3,
        "dbgstream_job_pauses": 0,
        "dbgstream_rules": 1,
        "dbgstream_recording_failed": 0,
    }
    assert (samples[0].labels["run"], samples[0].labels["rank"]) == (run, "3")
