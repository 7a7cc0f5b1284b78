"""A real Jupyter kernel, with no listener but its own."""

import ast
import re
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import dbgstream
from dbgstream._wire.places import default_socket
from tests.cli.support import ROOT, cli, cli_json
from tests.notebook.support import parse, plots, text_of
from tests.torch.support import Station

pytestmark = pytest.mark.peer("ipykernel", "jupyter_client")
DEADLINE = 90
TAPS = """
import numpy as np, dbgstream
dbg = dbgstream.notebook.connect()
dbg.publish("x", np.float32([1, np.nan]))
"""
# `attach` was told of neither optimizer, and a step has two micro-batches.
PLAIN_LOOPS = """
for make in (torch.optim.SGD, torch.optim.Adam):
    own = make(plain.parameters(), lr=0.01)
    for _ in range(3):
        for _ in range(2):
            plain(torch.ones(2, 1)).sum().backward()
        own.step(), optimizer.step(), own.zero_grad()
plain(-torch.ones(2, 1)).sum().backward()
"""
COUNTED_BY_HAND = """
counted = Model(1, 1)
own = torch.optim.SGD(counted.parameters(), lr=0.01)
with dbgstream.torch.attach(counted) as attached:
    for _ in range(4):
        counted(torch.ones(2, 1)).sum().backward()
        own.step()
        with torch.no_grad():
            counted(torch.ones(2, 1))
        attached.publisher.step()
    assert attached.publisher.current_step == 4
with dbgstream.torch.attach(counted) as attached:
    for _ in range(4):
        counted(torch.ones(2, 1)).sum().backward()
        torch.optim.SGD(counted.parameters(), lr=0.01).step()
    counted(torch.ones(2, 1))
    assert attached.publisher.current_step == 4
"""


class Kernel:
    def __init__(self, stack, directory):
        from jupyter_client import KernelManager
        from jupyter_client.kernelspec import KernelSpec

        self.manager = KernelManager(ip="127.0.0.1")
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=argv, language="python")
        self.manager.start_kernel(cwd=directory)
        stack.callback(lambda: self.manager.has_kernel and self.manager.shutdown_kernel(now=True))
        self.client = self.manager.client()
        self.client.start_channels()
        stack.callback(self.client.stop_channels)
        self.client.wait_for_ready(DEADLINE)

    def run(self, code, raises=None):
        cell = SimpleNamespace(html="", plain="", printed="")

        def see(message):
            content = message["content"]
            cell.printed += content.get("text", "")
            cell.html += content.get("data", {}).get("text/html", "")
            cell.plain += content.get("data", {}).get("text/plain", "")

        reply = self.client.execute_interactive(code, output_hook=see, timeout=DEADLINE)["content"]
        assert reply.get("ename") == raises, "\n".join(reply.get("traceback", ()))
        assert "Traceback" not in cell.printed, cell.printed
        cell.number, cell.error = reply["execution_count"], reply.get("evalue")
        return cell

    def value(self, code):
        return ast.literal_eval(self.run(code).plain)

    def end(self):
        self.manager.shutdown_wait_time = DEADLINE
        self.manager.shutdown_kernel()


@pytest.fixture
def start(private_environment, tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as home, ExitStack() as stack:
        for name in ("DBGSTREAM_HOME", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
            monkeypatch.setenv(name, home)
        monkeypatch.setenv("JUPYTER_PLATFORM_DIRS", "1")
        monkeypatch.chdir(tmp_path)
        yield lambda: Kernel(stack, tmp_path)


def get(link, path):
    with httpx.Client(follow_redirects=True, trust_env=False) as browser:
        assert "<script" in browser.get(link).text
        address, _, token = link.partition("/?token=")
        answer = browser.get(address + path, headers={"Authorization": f"Bearer {token}"})
        return answer.raise_for_status().text


@pytest.mark.peer("torch")
def test_a_fault_from_its_cell_to_the_next_kernel(start):
    kernel = start()
    setup, *looks = re.findall(
        r"```i?python\n(.*?)```", (ROOT / "docs/notebook.md").read_text(), re.S
    )
    failed = kernel.run(setup)
    finding, symptoms, loss, page = map(kernel.run, looks[0].splitlines())

    line = 1 + next(n for n, text in enumerate(setup.splitlines()) if ".log()" in text)
    for words in ("Step 30", f"Cell In[{failed.number}], line {line}", "log(-1) = NaN", "row 5"):
        assert words in text_of(finding.html)
    assert set(plots(finding.html)) == {"loss", "gradient norm"}
    assert "No symptom in steps 0 to 49" in text_of(symptoms.html)
    assert "50 values" in text_of(loss.html)
    link = parse(page.html).find("a").get("href")
    assert link.startswith("http://127.0.0.1:")
    assert '"log"' in get(link, "/api/why")
    assert kernel.value("str(dbgstream.notebook.page())") == link
    assert [each["page"] for each in cli_json("link")] == [link]
    assert cli_json("why")["culprit"]["op"] == "log"

    # A reader from an earlier cell follows, and the fault that was fixed is no longer the answer.
    kernel.run("recording = dbgstream.notebook.recording()")
    fixed = kernel.run(setup.replace("= -1", "= 1e30"))
    assert kernel.value("dbgstream.why(recording) is None")
    verdict = text_of(kernel.run("dbgstream.verdict(recording)").html)
    assert "No fault so far, in steps 0 to 49" in verdict
    assert f"Other runs had a fault: 'cell{failed.number}'" in verdict
    spike = kernel.run("dbgstream.check(recording)").html
    assert "spike, step 30" in text_of(spike)
    assert set(plots(spike)) == {"loss", "gradient_norm"}

    kernel.run("plain = Model(1, 1); dbgstream.torch.attach(plain, trap=True)")
    kernel.run(PLAIN_LOOPS)
    assert kernel.value("dbgstream.why(recording).step") == 6
    kernel.run("args, _, _ = dbgstream.torch.load_evidence(recording, dbgstream.why(recording))")
    assert kernel.value("args[0].tolist()") == [[-1], [-1]]

    kernel.run(COUNTED_BY_HAND)

    kernel.end()
    with dbgstream.Recording("dbgstream-runs") as recording:
        assert dbgstream.verdict(recording, run=f"cell{fixed.number}").clear
        (batch,) = recording.events(name="input/0", run=f"cell{failed.number}")
    assert batch.value[5, 0] == -1
    assert not list(Path("dbgstream-runs").rglob("writer@*"))
    cli("link", code=3)

    later = start()
    link = later.value("import dbgstream; str(dbgstream.notebook.page(port=0))")
    assert '"log"' in get(link, f"/api/why?run=cell{failed.number}")


def test_a_killed_kernel_and_its_forks_lose_nothing(start, monkeypatch):
    monkeypatch.setenv("DBGSTREAM_TOKEN", "a-lasting-secret")
    kernel = start()
    missing = kernel.run("import dbgstream; dbgstream.notebook.page()", raises="NotFound")
    assert "attached no model" in missing.error
    assert not Path("dbgstream-runs").exists()
    kernel.run(TAPS + "dbg.flush()")
    kernel.run(
        "import multiprocessing\n"
        "work = lambda: dbgstream.notebook.connect().publish('y', 2.0)\n"
        "child = multiprocessing.get_context('fork').Process(target=work)\n"
        "child.start(); child.join(); assert child.exitcode == 0"
    )
    assert "a-lasting-secret" not in kernel.run("dbgstream.notebook.page()").html
    wrong = kernel.run("dbgstream.notebook.page('dbgstream-runs')", raises="InvalidArgument")
    assert "Recording(DIRECTORY)" in wrong.error
    kernel.manager.shutdown_kernel(now=True)
    with dbgstream.Recording("dbgstream-runs") as recording:
        x, y = recording.events()
    np.testing.assert_array_equal(x.value, [1, np.nan])
    assert (x.run, y.run, y.value) == ("cell2", "cell3", 2)


def test_a_listener_of_the_user_is_used_instead(start, tmp_path, monkeypatch):
    with ExitStack() as stack:
        station = Station(stack, tmp_path / "named")
        serve = dbgstream.Listener(None, socket=default_socket(), record=tmp_path / "served")
        stack.enter_context(station.entered(serve))
        kernel = start()
        kernel.run(TAPS)
        assert kernel.value("[e.name for e in dbgstream.notebook.recording().events()]") == ["x"]
        assert '"x"' in get(kernel.value("str(dbgstream.notebook.page())"), "/api/why")
        kernel.run(f"%env DBGSTREAM_URL={station.url}")
        kernel.run(TAPS + "dbg.flush()")
        assert (len(station.events()), len(list(serve.recording.events()))) == (1, 1)
    assert not Path("dbgstream-runs").exists()


def test_a_directory_that_cannot_take_a_recording(start, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    Path("dbgstream-runs").touch()
    kernel = start()
    assert f"recording to {tmp_path}/dbgstream-runs-" in kernel.run(TAPS).printed
    assert kernel.value("dbgstream.why(dbgstream.notebook.recording()).name") == "x"


def test_a_script_starts_no_listener(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dbgstream.notebook.connect() as dbg:
        assert (dbg.urls, dbg.connected) == ((f"unix://{default_socket()}",), False)
    assert not list(tmp_path.iterdir())
