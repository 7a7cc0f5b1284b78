"""Several `dbgstream run`s, and the commands that find them. The jobs need no framework."""

import asyncio
import contextlib
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

import dbgstream
from dbgstream._cli.hosting import Launch, hosted
from dbgstream._listen import registry
from dbgstream._wire import places
from tests.cli.support import COMMAND, DEADLINE, cli, cli_json

JOB = Path(__file__).with_name("job.py")


@pytest.fixture
def launch(spawn):
    def start(*options, **where):
        job = spawn("run", "--no-trap", *options, JOB, **where)
        job.expect("ready\n")
        return job

    return start


def send(job, *values):
    for value in values:
        job.send(value)
        job.expect("sent\n")


def finish(job, *values):
    send(job, *values)
    job.send("end")
    assert job.wait() == 0, job.text


def losses(directory="dbgstream-runs", **filters):
    with dbgstream.Recording(directory) as recording:
        return [str(event.value) for event in recording.events("loss", **filters)]


def live_runs():
    return sorted(job["run"] for job in cli_json("status")["jobs"] if job["connected"])


def test_overlapping_launches_each_keep_their_whole_result(launch, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    a, b = launch("--run", "a"), launch("--run", "b")
    c = launch("--run", "c", cwd=tmp_path / "elsewhere")
    send(b, 1)
    finish(a, 2)
    finish(b, "nan")
    finish(c, 3)
    assert (losses(run="a"), losses(run="b")) == (["2.0"], ["1.0", "nan"])
    assert (losses(run="c"), losses("elsewhere/dbgstream-runs")) == ([], ["3.0"])
    assert cli_json("why", "--run", "b")["step"] == 1
    assert [(run["run"], run["dropped"]) for run in cli_json("status")["runs"]] == [
        ("a", 0),
        ("b", 0),
    ]
    assert not registry.entries()
    assert not list(places.socket_directory().glob(f"{places.home_prefix()}*"))


def test_two_nodes_that_share_a_directory_are_one_launch_in_two_folders(launch, tmp_path):
    step = {"SLURM_JOB_ID": "81", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
    nodes = [
        launch(env=step | {"SLURM_PROCID": n, "DBGSTREAM_HOME": str(tmp_path / n)}) for n in "01"
    ]
    finish(nodes[0], 1, 2)
    finish(nodes[1], 3, "nan")
    assert len(list(Path("dbgstream-runs").glob("*/index.sqlite"))) == 2
    assert [(run["run"], run["ranks"]) for run in cli_json("status")["runs"]] == [
        ("job-81.0", [0, 1])
    ]
    assert (losses(rank=0), losses(rank=1)) == (["1.0", "2.0"], ["3.0", "nan"])
    finding = cli_json("why")
    assert (finding["rank"], finding["step"]) == (1, 1)


@pytest.mark.parametrize("served", [False, True], ids=["alone", "into serve"])
def test_a_name_means_its_newest_launch(served, launch, serve):
    if served:
        serve("--record", "kept")
    fixed_port = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "29500"}
    finish(launch("--run", "train", env=fixed_port), "nan")
    finish(launch("--run", "train", env=fixed_port), 1)
    assert cli_json("why", "--run", "train", code=1) is None
    older, newer = (run["run"] for run in cli_json("status")["runs"])
    assert newer == "train"
    assert cli_json("why", "--run", older)["step"] == 0
    assert Path("dbgstream-runs").exists() != served


def test_plain_publishers_into_one_listener_never_merge(serve, spawn):
    serve()
    for value in ("nan", 1):
        job = spawn(JOB, program=[sys.executable], env={"DBGSTREAM_RUN": "train"})
        job.expect("ready\n")
        finish(job, value)
    assert len(cli_json("status")["runs"]) == 2
    assert cli_json("show", "loss", "--run", "train")["history"][0]["stats"]["max"] == 1


def test_a_launch_inside_a_launch_is_its_own(spawn):
    trial = [*COMMAND, "run", "--no-trap", "--run", "trial", str(JOB)]
    sweep = spawn("run", "--no-trap", "-c", f"import subprocess; subprocess.run({trial})")
    sweep.expect("ready\n")
    finish(sweep, 1)
    (folder,) = Path("dbgstream-runs").glob("trial-*")
    assert losses(folder) == losses() == ["1.0"]


def test_commands_reach_every_live_job(launch, spawn, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    a = launch("--run", "a", env={"XDG_RUNTIME_DIR": str(tmp_path)})
    b = launch("--run", "b", cwd=tmp_path / "elsewhere", env={"TMPDIR": str(tmp_path)})
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    assert live_runs() == ["a", "b"]
    assert {name["run"] for name in cli_json("ls", "x")} == {"a", "b"}

    # Rule 1 of one listener only, so that the two number the next rule differently.
    first = cli_json("status")["urls"][0]
    cli("watch", "other", "--url", first)
    cli("watch", "x")
    assert [rule["pattern"] for rule in cli_json("status")["rules"]] == ["other", "x"]
    cli("unwatch", "x")
    assert [rule["pattern"] for rule in cli_json("status")["rules"]] == ["other"]

    tail = spawn("tail", "x", "--json", "--every", 50)  # few, since nothing reads them all
    for job, name in ((a, "a"), (b, "b")):
        job.send("loop")
        tail.expect(f'"run": "{name}"')
    cli("break", "x", "--run", "a", "-n", 1, stdin="set 2\ncontinue\n")
    a.expect("edited")
    finish(a)
    cli("break", "x", "-n", 1, stdin="set 2\ncontinue\n")
    b.expect("edited")
    assert tail.process.poll() is None
    finish(b)
    assert tail.wait() == 0


async def test_a_client_holds_the_jobs_of_several_launches_at_once(launch):
    jobs = {name: launch("--run", name) for name in "ab"}
    async with dbgstream.Client() as client:
        assert sorted(answer.run for answer in await client.set_trap()) == ["a", "b"]
        async with client.breakpoints("x") as pauses:
            for job in jobs.values():
                job.send("loop")
            held = [await anext(pauses), await anext(pauses)]
            listed = (await client.status()).pauses
            assert len({pause.id for pause in held}) == 2
            assert {(p.id, p.run) for p in listed} == {(p.id, p.event.run) for p in held}
            for pause in held:
                await pause.resume(2.0)
                jobs[pause.event.run].expect("edited")
        finish(jobs["a"])
        assert [job.run for job in (await client.status()).jobs] == ["b"]
        assert sorted([event.run async for event in client.events("start")]) == ["a", "b"]
    finish(jobs["b"])


def test_a_question_is_about_this_directory_unless_it_names_a_run(launch, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    finish(launch("--run", "mine"), 1, "nan")
    unrelated = launch("--run", "unrelated", cwd=tmp_path / "elsewhere")
    send(unrelated, "nan")
    answer = cli("why", "--json")
    assert '"run": "mine"' in answer.stdout and "unrelated" in answer.stderr
    assert cli_json("why", "--run", "unrelated")["step"] == 0
    assert [run["run"] for run in cli_json("status")["runs"]] == ["mine", "unrelated"]
    with contextlib.chdir(tmp_path.parent):
        assert cli_json("why")["run"] == "unrelated"
    finish(unrelated)


def test_beside_a_serve_that_keeps_nothing_the_launch_keeps_its_own_and_counts_once(launch, serve):
    server = serve()
    job = launch("--run", "train")
    send(job, 1)
    assert live_runs() == ["train"]
    assert len(cli_json("show", "loss")["history"]) == 1
    assert server.stop() == 0
    assert live_runs() == ["train"]
    assert losses() == ["1.0"]


def test_a_second_launch_does_not_borrow_the_url_that_the_first_stands_in_at(launch):
    a, b = (launch("--run", name, "--url", "listener.sock") for name in "ab")
    assert "ends with it" in b.text
    assert [job["run"] for job in cli_json("status", "--url", "listener.sock")["jobs"]] == ["a"]
    finish(a, 1)
    finish(b, 2)
    assert (losses(run="a"), losses(run="b")) == (["1.0"], ["2.0"])


def test_two_urls_are_two_listeners(launch, serve):
    servers = [serve("--record", name, "--socket", f"{name}.sock") for name in ("one", "two")]
    finish(launch(env={"DBGSTREAM_URL": f"one.sock, {servers[1].url}"}), 1)
    assert losses("one") == losses("two") == ["1.0"]


def test_a_killed_launch_is_forgotten_and_a_suspended_one_hides_no_other(launch, caplog):
    killed, suspended, _ = (launch("--run", name) for name in ("killed", "suspended", "live"))
    killed.close()
    suspended.process.send_signal(signal.SIGSTOP)
    assert live_runs() == ["live"]
    assert "suspended does not answer" in caplog.text
    assert {entry.run for entry in registry.entries()} == {"suspended", "live"}


def test_entries_of_another_host_in_a_shared_home_are_left_alone(monkeypatch, tmp_path):
    with monkeypatch.context() as other_host:
        other_host.setattr("socket.gethostname", lambda: "other")
        other_host.setattr(places, "SHARED_TEMPORARY", tmp_path)
        announcement = registry.announced(registry.Entry(2**22 + 1, "/gone.sock", run="theirs"))
        announcement.__enter__()
    cli("status", code=3)
    assert len(list(places.state_directory().glob("hosts/other/*.json"))) == 1
    announcement.__exit__(None, None, None)


def test_a_job_with_a_tmp_of_its_own_is_found(spawn):
    private = f"mount -t tmpfs none {places.socket_directory()} -o mode=700"
    places.make_private(places.socket_directory())
    unshare = ["unshare", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*unshare, private]).returncode:
        pytest.skip("needs a mount namespace")
    job = spawn(
        "run", "--run", "a", JOB, program=[*unshare, f'{private} && exec "$@"', "-", *COMMAND]
    )
    job.expect("ready\n")
    assert live_runs() == ["a"]
    finish(job)


@pytest.mark.parametrize("trouble", ["directory", "long home", "unusable home", "url"])
def test_no_trouble_of_ours_keeps_the_job_from_starting(trouble, launch, tmp_path):
    (tmp_path / "file").touch()
    environment = {
        "directory": {"TMPDIR": str(tmp_path)},
        "long home": {"DBGSTREAM_HOME": str(tmp_path / ("long" * 50))},
        "unusable home": {"DBGSTREAM_HOME": str(tmp_path / "file/home")},
        "url": {"DBGSTREAM_URL": "tcp://what"},
    }[trouble]
    if trouble == "directory":
        Path("dbgstream-runs").touch()  # root could write to a read-only one
    job = launch(env=environment)
    finish(job, math.pi)
    assert losses(job.text.partition("recording the run")[2].split()[2]) == [str(math.pi)]
    assert ("--record DIR" in job.text) == (trouble == "directory")
    assert ("DBGSTREAM_URL" in job.text) == (trouble == "url")


def test_the_token_is_for_a_terminal_and_for_link_but_not_for_a_log(launch):
    logged = launch("--run", "logged")
    assert "token=" not in logged.text and "`dbgstream link`" in logged.text
    link = cli("link", "--run", "logged").stdout.strip()
    with build_opener(ProxyHandler({})).open(link, timeout=DEADLINE) as page:
        assert b"<title>" in page.read()
    assert "token=" in launch(terminal=True).text
    assert len(cli_json("link")) == 2
    for path in places.host_directory().iterdir():
        assert os.stat(path).st_mode & 0o077 == 0
    finish(logged)
    cli("link", "--run", "logged", code=3)


@pytest.mark.peer("torch")
def test_a_restart_by_torchrun_is_a_launch_of_its_own_with_a_verdict(spawn, torchrun):
    Path("train.py").write_text(
        "import dbgstream, os, time\n"
        "first = os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'\n"
        "with dbgstream.connect_sync() as dbg:\n"
        "    dbg.publish('loss', float('nan') if first else 1.0)\n"
        "    dbg.flush(60)\n"
        "open(f'sent{dbg.rank}', 'w').close()\n"
        "while not (os.path.exists('sent0') and os.path.exists('sent1')):\n"
        "    time.sleep(0.02)\n"
        "exit(first)\n"
    )
    job = spawn("run", "--run", "train", *torchrun, "--max-restarts=1", "train.py")
    job.expect(r"dbgstream: train@\S+:\n.*Step 0.*NaN(?s:.*)dbgstream: train@\S+\.restart1:\n")
    assert job.process.wait(DEADLINE) == 0
    older, newer = cli_json("status")["runs"]
    assert older["ranks"] == newer["ranks"] == [0, 1]
    assert (losses(run=older["run"]), losses(run="train")) == (["nan"] * 2, ["1.0"] * 2)


def test_a_rank_that_only_a_folder_has_counts_beside_those_that_serve_has(launch, serve, tmp_path):
    serve("--record", "kept")
    step = {"SLURM_JOB_ID": "81", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
    finish(launch(env=step | {"SLURM_PROCID": "0"}), 1)
    finish(launch(env=step | {"SLURM_PROCID": "1", "DBGSTREAM_HOME": str(tmp_path / "n")}), "nan")
    assert cli_json("why")["rank"] == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_log_on_a_full_disk_costs_neither_the_job_nor_its_exit_code():
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*COMMAND, "run", "-c", "exit(7)"],
            stderr=full,
            env=os.environ | {"PYTHONUNBUFFERED": ""},
            timeout=DEADLINE,
        )
    assert done.returncode == 7


async def test_a_recording_that_fails_to_close_does_not_hide_the_end_of_the_job(
    monkeypatch, capsys
):
    close = dbgstream.Listener.__aexit__

    async def close_and_fail(listener, *exception):
        await close(listener, *exception)
        raise OSError("Stale file handle")

    monkeypatch.setattr(dbgstream.Listener, "__aexit__", close_and_fail)
    async with hosted(Launch("train", "1", None, None, [])):
        pass
    assert "Stale file handle" in capsys.readouterr().err
    assert not registry.entries()


async def test_the_recording_of_a_serve_of_the_last_release_is_read_beside_the_launches(
    launch, monkeypatch
):
    finish(launch("--run", "earlier"), 1)
    status = dbgstream.Listener.status

    async def old_status(listener):
        return replace(await status(listener), directory=None)

    monkeypatch.setattr(dbgstream.Listener, "status", old_status)
    async with dbgstream.Listener(None, socket=places.default_socket(), record="kept"):
        await asyncio.to_thread(lambda: finish(launch("--run", "later"), "nan"))
        assert (await asyncio.to_thread(cli_json, "why"))["run"] == "later"


@pytest.mark.parametrize("served", [False, True], ids=["vacant", "served"])
def test_the_last_line_gives_a_command_that_works_in_any_shell(served, spawn, serve, monkeypatch):
    if served:
        serve("--record", "kept", "--socket", "own.sock")
        monkeypatch.setattr(registry, "entries", list)  # as if it were on another host
    job = spawn("run", JOB, env={"DBGSTREAM_URL": "own.sock"})
    finish(job, "nan")
    command = shlex.split(re.search(r"`dbgstream (why .*)` has the rest", job.text)[1])
    assert cli_json(*command)["step"] == 0
    monkeypatch.setenv("DBGSTREAM_URL", "own.sock")
    assert cli_json(*command)["step"] == 0


def test_why_names_the_launch_that_it_has_picked(launch):
    finish(launch("--run", "yesterday"), 1)
    finish(launch("--run", "today", "--record", "scratch"), "nan")
    assert "'yesterday'" in cli("why", code=1).stderr
