"""Gates, steps and pauses of compiled code, with a real listener."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dbgstream
from tests.jax.support import enable_x64

pytestmark = pytest.mark.peer("jax")
closed = pytest.mark.dbgstream(watch=[])

X = np.arange(4, dtype=np.float32)


@closed
def test_gates_switch_with_no_retrace_and_no_change_of_result(
    jax, tap, dbg, dbg_listener, dbg_tensors
):
    traces = []

    @jax.jit
    @jax.value_and_grad
    def train(w):
        traces.append(None)
        return (tap("act", jax.nn.gelu(tap("scaled", tap("dot", w @ w) * w) + w)) ** 2).mean()

    def step():
        loss, gradient = train(weights)
        dbg.step()
        return np.asarray(loss).tobytes() + np.asarray(gradient).tobytes()

    weights = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)
    results = [step()]
    for mode in ("values", "stats"):
        rule = dbg_listener.watch("*", mode=mode)
        results.append(step())
        dbg_listener.unwatch(rule)
        results.append(step())
    assert (len(traces), len(set(results))) == (1, 1)
    events = dbg_tensors.events("dot")
    assert [(event.step, event.missing) for event in events] == [(1, None), (3, "stats only")]
    assert len(dbg_tensors.events()) == 12


@closed
def test_closed_taps_leave_the_program_as_it_is_without_them(
    jax, tap, dbg, dbg_listener, monkeypatch
):
    from dbgstream.jax._site import Site

    def gradient(tap):
        return jax.jit(jax.grad(lambda w: (jax.nn.gelu(tap("dot", w @ w) * w + w) ** 2).mean()))

    w, tapped = jax.random.normal(jax.random.key(0), (32, 32)), gradient(tap)
    dbg_listener.watch("another")
    with monkeypatch.context() as patch:
        patch.setattr(Site, "ask", lambda *_: pytest.fail("the host was called"))
        assert bytes(np.asarray(tapped(w))) == bytes(np.asarray(gradient(lambda _, x: x)(w)))
    dbg_listener.watch("dot")
    tapped(w)
    dbg.flush()
    assert [event.name for event in dbg_listener.recording.events()] == ["dot"]


@pytest.mark.dbgstream(watch=["root"])
def test_a_closed_tap_does_not_change_what_an_open_one_shows(jax, tap, dbg_tensors):
    """Fused, the product is not rounded, and so differs from the square that was."""
    x = np.random.default_rng(0).normal(size=1000).astype("f")
    root = jax.jit(lambda x, square: tap("root", jax.numpy.sqrt(tap("shut", x * x) - square)))
    np.testing.assert_array_equal(root(x, x * x), dbg_tensors.wait_sync("root").value)


def test_a_watch_does_not_repeat_a_pure_callback(jax, tap, dbg_tensors):
    counts = iter(range(9))

    def count(x):
        return x + np.float32(next(counts))

    counting = jax.jit(lambda x: tap("counted", jax.pure_callback(count, X, x)))
    assert [counting(X)[0] for _ in range(2)] == [0, 1]
    assert [event.value[0] for event in dbg_tensors.events()] == [0, 1]


def test_a_watch_repeats_no_effect_and_takes_no_donation(jax, tap, dbg_tensors, capfd):
    calls = []

    def printing(x):
        jax.debug.print("ran")
        return tap("printing", x + 1)

    def calling(x):
        return tap("calling", jax.experimental.io_callback(lambda x: calls.append(0) or x, X, x))

    x = jax.numpy.array(X)
    assert jax.jit(calling)(jax.jit(printing, donate_argnums=0)(x)).tolist() == (X + 1).tolist()
    assert [event.name for event in dbg_tensors.events()] == ["printing", "calling"]
    assert (x.is_deleted(), calls, capfd.readouterr().out) == (True, [0], "ran\n")


@closed
def test_code_compiled_ahead_of_time_asks_its_gates(jax, tap, dbg_listener, dbg_tensors):
    compiled = jax.jit(lambda x: tap("h", x + 1)).lower(X).compile()
    compiled(X)
    dbg_listener.watch("h", mode="values")
    compiled(2 * X)
    assert dbg_tensors["h"].tolist() == (2 * X + 1).tolist()


def test_outside_jit_results_are_those_without_taps(jax, tap):
    def loss(w, tap):
        return (tap("act", jax.nn.gelu(tap("dot", w @ w) * w + w)) ** 2).mean()

    w = jax.random.normal(jax.random.key(0), (32, 32))
    plain = jax.grad(loss)(w, lambda _, x: x)
    assert np.asarray(jax.grad(loss)(w, tap)).tobytes() == np.asarray(plain).tobytes()


@closed
def test_closed_taps_are_listed_and_copy_nothing(jax, tap, dbg, dbg_listener, monkeypatch):
    monkeypatch.setattr(type(dbg), "tap", lambda *_, **__: pytest.fail("a value reached the host"))
    jax.jit(jax.vmap(jax.grad(lambda x: tap("h", x).sum())))(np.ones((3, 4))).block_until_ready()
    dbg.flush()
    assert {(name.name, name.dtype) for name in dbg_listener.recording.names()} == {
        ("h", "float32"),
        ("h/grad", "float32"),
    }
    assert dbg_listener.recording.names("h")[0].shape == (3, 4)


@pytest.mark.dbgstream(watch=[dbgstream.Rule("count", "values", every=2)])
def test_steps_are_right_although_dispatch_runs_ahead(jax, tap, dbg, dbg_tensors):
    # A slow computation ahead of the tap makes JAX return before the tap has run.
    slow = jax.jit(lambda x: jax.numpy.tanh(x @ x))
    tapped = jax.jit(lambda x, count: (x + 1, tap("count", count)))
    x = jax.numpy.ones((600, 600))
    for step in range(7):
        x, _ = tapped(slow(x), step)
        if step < 6:
            dbg.step()
    assert [(e.step, e.value.item()) for e in dbg_tensors.events()] == [
        (n, n) for n in (0, 2, 4, 6)
    ]


@pytest.mark.dbgstream(watch=[dbgstream.Rule("*", "values", when="nan")])
def test_a_condition_picks_iterations(jax, tap, dbg_tensors):
    jax.lax.map(lambda x: tap("root", jax.numpy.sqrt(x)), np.array([4.0, -1.0, 9.0, -2.0]))
    assert [event.iteration for event in dbg_tensors.events()] == [1, 3]


async def edited(program, name, *values):
    """The result of `program`, with the pauses at `name` given these values."""
    async with dbgstream.Client() as client, client.breakpoints(name) as pauses:
        job = asyncio.create_task(asyncio.to_thread(lambda: np.asarray(program()).tolist()))
        for value in values:
            await (await anext(pauses)).resume(value=value)
        return await job


@closed
@pytest.mark.parametrize("compiled", [False, True])
async def test_edits_reach_the_result_and_the_gradient(jax, tap, compiled):
    function = jax.grad(lambda x: (tap("h", 2 * x) ** 2).sum())
    gradient = jax.jit(function) if compiled else function
    x, ones = jax.numpy.asarray(X), np.ones(4, np.float32)
    assert await edited(lambda: gradient(x), "h", ones) == [4] * 4
    assert await edited(lambda: gradient(x), "h/grad", ones) == [2] * 4
    assert gradient(x).tolist() == (8 * X).tolist()


@closed
async def test_edits_under_scan_and_vmap(jax, tap):
    def doubled(x):
        return jax.lax.scan(lambda c, _: (tap("c", 2 * c), None), x, length=3)[0]

    x = jax.numpy.ones(2, "bfloat16")
    values = None, np.array([5, 7], x.dtype), None
    assert await edited(lambda: jax.jit(jax.vmap(doubled))(x), "c", *values) == [10, 14]


def test_compiled_code_outlives_its_publisher(jax, tap, dbg):
    compiled = jax.jit(lambda x: tap("h", x + 1))
    compiled(X)
    dbg.close()
    assert compiled(X).tolist() == (X + 1).tolist()


def test_several_devices_and_the_last_step_before_exit(dbg_listener, dbg_tensors):
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    script = Path(__file__).with_name("sharded_job.py")
    subprocess.run([sys.executable, script], env=os.environ | flags, check=True, timeout=120)
    whole = np.arange(8.0)
    assert np.array_equal(dbg_tensors["whole"], 2 * whole)
    assert np.array_equal(dbg_tensors["whole/grad"], 4 * whole)
    shards = {event.slot: event.value.tolist() for event in dbg_tensors.events("shard")}
    assert shards == dict(enumerate((2 * whole).reshape(4, 2).tolist()))
    assert {e.slot: e.value for e in dbg_tensors.events("device")} == {0: 0, 1: 0, 2: 1, 3: 1}
    (notice,) = dbg_listener.recording.notes("notice")
    assert notice.data["text"].startswith("'partial' cannot fire")
    assert "last" in dbg_tensors


@closed
async def test_an_edit_keeps_all_64_bits(jax, tap):
    def program():
        with enable_x64():
            return jax.jit(lambda x: tap("x", x + 1))(np.int64(0))

    assert await edited(program, "x", 2**62 + 1) == 2**62 + 1


def test_a_name_past_the_limit_is_logged_and_harmless(jax, tap, caplog):
    assert jax.jit(lambda x: tap("x", {"k" * 5000: x}))(1)["k" * 5000] == 1
    jax.effects_barrier()
    assert "name limit" in caplog.text


def test_importing_leaves_the_backend_unstarted(jax):
    """`jax.distributed.initialize` and the device count must be set before it starts."""
    program = "import jax, dbgstream.jax; jax.config.update('jax_num_cpu_devices', 3)"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
