"""Every program in examples/, run as its docstring says."""

import itertools
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
from typer.testing import CliRunner

import dbgstream
from dbgstream._cli.app import app
from tests.cli.conftest import serve, short_home, spawn  # noqa: F401 (fixtures)
from tests.cli.support import EXAMPLES, cli, cli_json, eventually

# ruff: noqa: F811 (pytest passes fixtures by name)


@pytest.fixture
def example(spawn):
    def start(name, *arguments, **options):
        return spawn(EXAMPLES / name, *arguments, program=[sys.executable], **options)

    return start


def test_every_example_is_run_here():
    source = Path(__file__).read_text()
    others = [p.name for p in EXAMPLES.glob("*.py") if f'example("{p.name}"' not in source]
    assert others == ["train.py"]  # tests/cli/test_tutorial.py runs it as the README does


def test_async_app_answers_the_same_with_and_without_a_listener(example, serve):
    alone = example("async_app.py")
    assert alone.wait() == 0
    serve("--watch", "scorer/*")
    watched = example("async_app.py")
    assert watched.wait() == 0
    logits = [cli_json("show", "scorer/logits", ":", "--request", n)["value"] for n in range(5)]
    answer = f"classes: {np.argmax(logits, axis=1).tolist()}"
    assert answer in alone.text
    assert answer in watched.text
    assert cli_json("show", "scorer/contributions")["shape"] == [16, 3]


@pytest.mark.peer("huggingface_hub", "onnxruntime")
def test_one_request_of_the_embedding_server_is_debugged_under_load(example, serve, spawn):
    serve()
    server = example("embedding_server.py", "--port", 0)
    url = server.expect(r"running on (http://127\.0\.0\.1:\d+) ")[1]
    tokens, served, done = [101, 7592, 2088, 102], [], threading.Event()
    softmax = "/encoder/layer.3/attention/self/Softmax_output_0"

    def embed(id, **fields):
        body = {"input_ids": tokens, **fields}
        response = http.post("/embed", json=body, headers={"X-Request-ID": id})
        assert response.headers["X-Request-ID"] == id
        return response.json()

    def load(client):
        for number in itertools.takewhile(lambda _: not done.wait(0.05), itertools.count()):
            served.append(embed(f"load-{client}-{number}")["embedding"])

    def others_flow():
        goal = len(served) + 10
        eventually(lambda: len(served) >= goal)

    with (
        httpx.Client(base_url=url, timeout=60, trust_env=False) as http,
        ThreadPoolExecutor(4) as pool,
    ):
        clients = [pool.submit(load, client) for client in range(3)]
        try:
            others_flow()
            assert "error" in embed("poison", attention_mask=[1, 3, 1, 1])
            eventually(lambda: "Saved" in CliRunner().invoke(app, ["why"]).stdout)
            finding = cli_json("why", "--request", "poison")
            assert (finding["module"], finding["request"]) == ("/Mul", "poison")
            assert cli_json("why")["request"] == "poison"
            saved = cli_json("show", "attention_mask", "...", "--request", "poison")
            assert saved["value"] == [[1, 3, 1, 1]]

            tail = spawn("tail", "*Softmax*", "--request", "watched", "--count", 6)
            eventually(lambda: cli_json("status")["rules"])
            others_flow()
            embed("watched")
            assert tail.wait() == 0
            assert tail.text.count("request 'watched' /encoder/layer.") == 6

            prompt = spawn("break", softmax, "--request", "held", "--count", 1)
            prompt.expect("Waiting for")
            held = pool.submit(embed, "held")
            prompt.expect(f"request 'held', at {softmax}")
            others_flow()
            assert not held.done() and "request 'held'" in cli("status").stdout
            prompt.send("set [...] 0")
            prompt.send("continue")
            assert prompt.wait() == 0
            assert not np.allclose(held.result(60)["embedding"], served[0], atol=1e-2)
        finally:
            done.set()
        for client in clients:
            client.result()
    assert all(embedding == served[0] for embedding in served)
    listed = [request["request"] for request in cli_json("ls", "--requests")]
    assert listed == ["held", "watched", "poison"]
    assert server.stop() == 0


def test_the_service_alerts_on_the_plain_loop(example, tmp_path):
    service = example("service.py", tmp_path / "alerts")
    url = service.expect(r"(grpc://\S+)\n")[1]
    loop = example("plain_loop.py", "--steps", 50, "--delay", 0, env={"DBGSTREAM_URL": url})
    assert loop.wait() == 0
    service.expect("alert: NaN in 'loss', run 'regression', step 40")
    assert service.stop() == 0
    with dbgstream.Recording(tmp_path / "alerts") as recording:
        kept = [(event.name, event.step) for event in recording.events()]
    assert kept == [("features", 40), ("logits", 40), ("loss", 40)]


async def test_the_reader_lists_events_inside_and_outside_requests(example, tmp_path):
    async with dbgstream.Listener(port=0, record=tmp_path / "runs") as listener:
        async with dbgstream.Publisher(listener.url) as publisher:
            await publisher.publish("weights", np.float32([[1, 2], [3, 4]]))
            with publisher.request("a"):
                await publisher.publish("ids", np.int8([1, 3]))
    reader = example("read_recording.py", tmp_path / "runs")
    assert reader.wait() == 0
    assert reader.text.splitlines() == [
        "step 0: weights float32[2, 2], mean 2.5, 16 bytes",
        "step 1: ids int8[2], mean 2.0, 2 bytes",
    ]


@pytest.mark.peer("tensorflow")
def test_serve_shows_a_tensorflow_program(example, serve):
    server = serve("--watch", "*")
    program = example("with_tensorflow.py", server.url.removeprefix("grpc://"))
    assert program.wait() == 0
    assert "MatMul" in cli("ls", "prediction").stdout
    assert server.stop() == 0
    losses = re.findall(r"^step \d: loss (\S+)$", program.text, re.M)
    assert len(losses) == 3
    assert re.findall(r"^step \d+ +loss +float32\[\] +(\S+)$", server.text, re.M) == losses
    assert re.search(r"prediction +float32\[3,1\] +\[\[0\], \[0\], \[0\]\]$", server.text, re.M)
