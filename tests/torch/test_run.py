"""`dbgstream run` and `dbgstream why`, as processes."""

import json
import os
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from subprocess import PIPE
from urllib.parse import urlsplit
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest

import dbgstream
from tests.torch.support import (
    DEADLINE,
    JOBS,
    adapter,
    cli,
    dbgstream_command,
    models,
    nn,
    started,
    torch,
)


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.peer("torch", "transformers")
def test_a_fault_in_an_unmodified_fine_tuning_script_is_found_and_can_be_replayed(tmp_path):
    command = dbgstream_command("run", "--trap", JOBS / "finetune.py")
    with started(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as job:
        assert job.stdout.readline() == "watch me\n", job.stderr.read()
        assert "transformer.h.2.attn/0/grad" in cli("ls", "*h.2.attn*").stdout
        assert cli("watch", "transformer.h.2.attn/0*", "--mode", "values").returncode == 0
        _, errors = job.communicate("\n", DEADLINE)
    assert job.returncode == 0
    assert "Traceback" not in errors

    answer = cli("why")
    assert answer.returncode == 0
    headline = "Step 3, in the forward pass: layer_norm in transformer.h.4.ln_2 (LayerNorm)"
    assert answer.stdout.startswith(headline)
    verdict, _, page = errors.splitlines()[-3:]
    assert verdict == f"dbgstream: {answer.stdout.splitlines()[0]}"
    assert "`dbgstream view` shows the page again" in page
    with dbgstream.Recording("dbgstream-runs") as recording:
        watched = [(e.step, e.name, e.value.shape) for e in recording.events("*h.2.attn*", step=1)]
        args, _, state = adapter.load_evidence(recording, dbgstream.why(recording))
    names = ["transformer.h.2.attn/0", "transformer.h.2.attn/0/grad"]
    assert watched == [(1, name, (1, 11, 768)) for name in names]
    for eps, faulty in ((1e-5, False), (-1e6, True)):
        norm = nn.LayerNorm(768, eps)
        norm.load_state_dict(state)
        assert norm(*args).isnan().any() == faulty


@pytest.mark.peer("torch", "transformers")
def test_generation_is_unchanged_and_each_token_is_a_numbered_call(rig):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 50}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=None)).eval()

    def generate():
        torch.manual_seed(1)
        return model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=5, do_sample=True)

    plain = generate()
    rig.attach(model, trap=True)
    rig.watch("*")
    assert torch.equal(generate(), plain)
    assert [event.iteration for event in rig.events("output/logits")] == [0, 1, 2, 3, 4]
    assert rig.why() is None


@pytest.mark.peer("torch")
def test_models_and_optimizers_are_found_and_a_running_listener_is_used(station):
    patterns = ["--watch", "encode", "--watch", "Critic"]
    environment = os.environ | {"DBGSTREAM_TOKEN": station.listener.token}
    options = ["--no-trap", "--no-vitals", "--url", station.url, *patterns]
    result = cli("run", *options, JOBS / "two_models.py", env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    seen = [(event.step, event.iteration, event.name) for event in station.events()]
    assert seen == [(s, i, name) for s in range(3) for i in (0, 1) for name in ("encode", "Critic")]
    assert station.call(station.listener.status).rules == ()
    assert not os.path.exists("dbgstream-runs")


@pytest.mark.peer("torch")
def test_a_model_that_only_a_compiled_function_calls_is_listed_with_a_notice():
    code = (
        "import torch; model = torch.nn.Sequential(torch.nn.Linear(2, 2));"
        "torch.compile(lambda x: model(x) + 1, backend='eager')(torch.ones(2))"
    )
    assert cli("run", "-c", code).returncode == 0
    with dbgstream.Recording("dbgstream-runs") as recording:
        assert "0.weight" in [name.name for name in recording.names()]
        assert "cannot fire" in recording.notes("notice")[0].data["text"]


@pytest.mark.peer("torch")
def test_a_job_with_no_optimizer_is_counted_and_its_guarded_loss_is_found():
    result = cli("run", "--trap", JOBS / "by_hand.py")
    assert (result.returncode, "RuntimeError: bad loss" in result.stderr) == (1, True)
    assert "dbgstream: Step 4, in the forward pass: sub in the code that computes" in result.stderr


@pytest.mark.peer("torch")
def test_an_unused_optimizer_does_not_hide_updates_by_hand(rig):
    model = models.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rig.attach(model, optimizer=optimizer)._session.clock.guesses = True
    steps = []
    for number in range(6):
        model(models.batch()).sum().backward()
        steps.append(rig.dbg.current_step)
        if number % 2:
            with torch.no_grad():
                model.b.bias -= model.b.bias.grad
    assert steps == [0, 0, 1, 1, 2, 2]


def test_its_own_listener_has_a_page_even_if_the_usual_port_is_taken():
    with ExitStack() as stack:
        with suppress(OSError):  # then it is taken already
            stack.enter_context(socket.create_server(("127.0.0.1", 6065)))
        command = dbgstream_command("run", "-c", "input()")
        job = stack.enter_context(started(command, stdin=PIPE, stderr=PIPE))
        next(line for line in job.stderr if "page at" in line)
        link = cli("link").stdout.strip()
        address = urlsplit(link)
        assert (address.hostname, address.port != 6065) == ("127.0.0.1", True)
        opener = build_opener(ProxyHandler({}), HTTPCookieProcessor())
        with opener.open(link, timeout=DEADLINE) as page:
            assert b"<title>" in page.read()
        job.communicate("\n", DEADLINE)
    assert job.returncode == 0


def test_the_script_runs_as_it_would_under_python(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print('their own')")
    script = tmp_path / "my script.py"
    script.write_text("import sys; print(__name__, sys.argv[1:], sys.path[0], input()); exit(7)")
    arguments = ["--trap", "--help", "-x", "", "a b", "--"]
    environment = os.environ | {"PYTHONPATH": "site"}
    result = cli("run", script.name, *arguments, input="typed\n", env=environment)
    assert result.returncode == 7
    assert result.stdout == "their own\n" * 2 + f"__main__ {arguments} {tmp_path} typed\n"


def test_a_trap_with_no_model_says_so():
    said = cli("run", "--trap", "-c", "pass").stderr
    assert "no step is known to have been checked" in said
    assert "when the program first runs a model" in said


def test_a_module_and_a_program_can_be_run():
    assert cli("run", "-m", "json.tool", input="[1]").stdout.split() == ["[", "1", "]"]
    crash = cli("run", sys.executable, "-c", "import os; os.kill(os.getpid(), 9)")
    assert crash.returncode == 128 + 9


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_the_script_which_chooses_the_exit_code(number):
    code = (
        f"import signal as s; s.signal({number:d}, lambda *_: exit(3)); print(flush=True); input()"
    )
    with started(dbgstream_command("run", "-c", code), stdin=PIPE, stdout=PIPE) as job:
        job.stdout.readline()
        job.send_signal(number)
        assert job.wait(DEADLINE) == 3


def test_a_recording_is_made_even_when_another_listener_runs(station):
    code = "import dbgstream, json, os; print(json.loads(os.environ['DBGSTREAM_ATTACH'])['urls'])"
    environment = os.environ | {"DBGSTREAM_TOKEN": station.listener.token}
    result = cli("run", "--url", station.url, "--record", "mine", "-c", code, env=environment)
    assert result.stdout.startswith("['unix://") and result.stdout.endswith(f"'{station.url}']\n")
    dbgstream.Recording("mine").close()


@pytest.mark.parametrize("word", ["missing.py", "missing", "--trp"])
def test_a_wrong_command_is_named(word):
    result = cli("run", word, "more")
    assert (result.returncode, word in result.stderr) == (2, True)
    assert not os.path.exists("dbgstream-runs")


@pytest.mark.peer("torch")
def test_why_asks_a_live_listener_and_escapes_what_it_prints(rig, monkeypatch):
    monkeypatch.setenv("DBGSTREAM_URL", rig.url)
    monkeypatch.setenv("DBGSTREAM_TOKEN", rig.listener.token)
    healthy = cli("why", "--json")
    assert (healthy.returncode, json.loads(healthy.stdout)) == (1, None)
    model = nn.Sequential()
    model.add_module("\x1b[2Jbad\nname", models.Apply(models.log_of_negative))
    rig.attach(model, trap=True)
    model(torch.ones(2))
    assert r"\x1b[2Jbad\nname (Apply) made NaN" in cli("why").stdout.splitlines()[0]
    expected = {key: value for key, value in rig.why().to_json().items() if key != "recipe"}
    assert json.loads(cli("why", "--json").stdout) == expected


@pytest.mark.peer("torch")
def test_an_optimizer_that_runs_the_model_several_times_makes_one_step(rig):
    model, x = models.mlp(), models.batch()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    rig.attach(model, optimizer=optimizer)._session.clock.guesses = True

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    optimizer.step(closure)
    assert rig.dbg.current_step == 1
