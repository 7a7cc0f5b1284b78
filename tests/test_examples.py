"""Every program in examples/, run as its docstring says."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import dbgstream
from tests.cli.conftest import serve, short_home, spawn  # noqa: F401 (fixtures)
from tests.cli.support import EXAMPLES, cli, cli_json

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
    logits = [cli_json("show", "scorer/logits", ":", "--step", s)["value"] for s in range(5)]
    answer = f"classes: {np.argmax(logits, axis=1).tolist()}"
    assert answer in alone.text
    assert answer in watched.text
    assert cli_json("show", "scorer/contributions")["shape"] == [16, 3]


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
