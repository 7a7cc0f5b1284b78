"""`dbgstream.jax.trap` around steps of every shape, against the same steps without it."""

import asyncio
import functools
import threading
from contextlib import aclosing

import numpy as np
import pytest

import dbgstream
from tests.support import DEADLINE

pytestmark = [pytest.mark.peer("jax", "flax", "optax"), pytest.mark.dbgstream(watch=[])]

RANDOM = np.random.default_rng(0)
W = RANDOM.uniform(0.5, 1, (3, 2)).astype(np.float32)
GOOD = list(RANDOM.uniform(1, 2, (6, 4, 3)).astype(np.float32))
BAD = [*GOOD[:2], GOOD[2] * np.float32([[1], [-1], [1], [1]]), *GOOD[3:]]
LEFT_OUT = [*GOOD[:2], *GOOD[3:]]


def loss_of(w, x):
    import jax.numpy as jnp

    return jnp.square(jnp.log(x @ w)).mean()


def adam(loss=loss_of, rule=None, w=W, **options):
    """A jitted step, and what makes its first state."""
    import jax
    import optax

    rule = rule or optax.adam(0.01)

    @functools.partial(jax.jit, **options)
    def step(state, x):
        value, gradient = jax.value_and_grad(loss)(state["w"], x)
        update, moments = rule.update(gradient, state["moments"], state["w"])
        return {"w": optax.apply_updates(state["w"], update), "moments": moments}, value

    return step, lambda: jax.tree.map(jax.numpy.array, {"w": w, "moments": rule.init(w)})


def train(step, start, batches):
    """The bytes of the last state."""
    import jax

    state = start()
    for x in batches:
        state, _ = step(state, x)
    return [np.asarray(each).tobytes() for each in jax.tree.leaves(state)]


@pytest.fixture
def trap(dbg):
    import dbgstream.jax

    return lambda step, **options: dbgstream.jax.trap(step, dbg, **{"vitals": False} | options)


@pytest.fixture
def recording(dbg, dbg_listener):
    from dbgstream._adapt import guard

    def flushed():
        dbg.flush()
        assert not guard.failures
        return dbg_listener.recording

    guard.failures.clear()
    return flushed


@pytest.fixture
def why(recording):
    return lambda: dbgstream.why(recording())


@pytest.mark.parametrize("donated", [None, 0])
def test_continue_changes_nothing_and_reports_the_first_fault_once(trap, why, recording, donated):
    step, start = adam(donate_argnums=donated)
    assert train(trap(step), start, BAD) == train(step, start, BAD)
    finding = why()
    assert (finding.step, finding.pass_, finding.culprit.op) == (2, "forward", "log")
    assert (finding.samples, finding.action) == ((1,), "continued")
    assert len(recording().notes("trap")) == 1


@pytest.mark.parametrize("donated", [None, 0])
def test_skip_gives_the_run_without_the_bad_batch(trap, why, donated):
    step, start = adam(donate_argnums=donated)
    assert train(trap(step, on_fault="skip"), start, BAD) == train(step, start, LEFT_OUT)
    assert (why().step, why().action) == (2, "skipped")


def test_skip_by_jax_s_own_callbacks_as_on_an_accelerator(jax, trap, why, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    step, start = adam(donate_argnums=0)
    assert train(trap(step, on_fault="skip"), start, BAD) == train(step, start, LEFT_OUT)
    assert why().culprit.op == "log"


def test_skip_where_the_host_has_no_room(trap, why, monkeypatch):
    import psutil

    memory = psutil.virtual_memory()._replace(available=10)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    step, start = adam(donate_argnums=0)
    assert train(trap(step, on_fault="skip"), start, BAD) == train(step, start, LEFT_OUT)
    assert (why().step, why().reproduced) == (2, None)
    assert "no room" in str(why())


def test_stop_saves_the_last_good_state(trap, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step, start = adam(donate_argnums=0)
    with pytest.raises(dbgstream.Stopped, match="Step 2") as caught:
        train(trap(step, on_fault="stop"), start, BAD)
    with np.load(caught.value.path) as saved:
        assert [saved[name].tobytes() for name in saved] == train(step, start, GOOD[:2])


@pytest.mark.parametrize(("choice", "like"), [("skip", LEFT_OUT), ("continue", BAD[:3])])
async def test_pause_holds_the_job_until_someone_chooses(trap, choice, like):
    step, start = adam(donate_argnums=0)
    batches = BAD if choice == "skip" else BAD[:3]
    async with dbgstream.Client() as client, aclosing(client.faults()) as faults:
        job = asyncio.create_task(
            asyncio.to_thread(train, trap(step, on_fault="pause"), start, batches)
        )
        fault = await anext(faults)
        assert fault.finding.step == 2
        await fault.decide(choice)
        assert await job == train(step, start, like)


def test_skipping_gives_up_when_every_step_fails(trap, dbg, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step, start = adam(donate_argnums=0)
    with pytest.raises(dbgstream.Stopped, match="in a row"):
        train(trap(step, on_fault="skip"), start, [BAD[2]] * 100)


def test_the_host_runs_ahead_and_the_state_is_not_copied(jax, trap, dbg, why):
    w = np.ones((3, 100_000), np.float32)
    step, start = adam(w=w, donate_argnums=0)
    trapped, state = trap(step, on_fault="skip"), start()
    for x in GOOD[:2]:
        state, _ = trapped(state, x)
    dbg.flush()
    address = state["w"].unsafe_buffer_pointer()

    # A batch that is not ready until the host has dispatched all the steps.
    dispatched, in_time = threading.Event(), []
    slow = jax.jit(lambda a: jax.lax.fori_loop(0, 20, lambda _, a: a @ a, a)[0, 0])
    wait = jax.jit(lambda _: jax.experimental.io_callback(waiting, GOOD[0], _))

    def waiting(_):
        in_time.append(dispatched.wait(DEADLINE))
        return GOOD[0]

    identity = jax.numpy.eye(500)
    wait.lower(slow(identity)).compile()
    late = wait(slow(identity))
    for _ in range(10):
        state, _ = trapped(state, late)
    dispatched.set()
    assert state["w"].unsafe_buffer_pointer() == address
    assert (why(), in_time) == (None, [True])

    def scratch(function):
        return function.lower(state, late).compile().memory_analysis().temp_size_in_bytes

    (checked,) = trapped.step._variants.values()
    assert scratch(checked) < scratch(step) + w.nbytes / 2


def test_python_runs_once_for_each_signature_and_prints_once(jax, trap, dbg, why, capfd):
    traces = []

    @functools.partial(jax.jit, static_argnames="trains")
    def step(w, x, trains):
        traces.append(trains)
        jax.debug.print("ran")
        return w - 0.1 * jax.grad(loss_of)(w, x) if trains else loss_of(w, x)

    trapped, w = trap(step, vitals=True, on_fault="skip"), jax.numpy.asarray(W)
    for x in BAD:
        w = trapped(w, x, True)
        trapped(w, GOOD[0], trains=False)
    assert why().step == 2
    assert (traces, capfd.readouterr().out.count("ran")) == ([True, False], 12)


def test_a_job_may_advance_the_step_itself(trap, dbg, why):
    step, start = adam()
    trapped, state = trap(step), start()
    for number, x in enumerate(BAD):
        dbg.step(100 + 10 * number)
        state, _ = trapped(state, x)
    assert why().step == 120


def test_vitals_are_the_numbers_of_each_step(jax, trap, recording):
    step, start = adam()
    train(trap(step, vitals=True), start, GOOD)
    state, expected = start(), []
    for x in GOOD:
        norm = np.linalg.norm(jax.grad(loss_of)(state["w"], x))
        state, loss = step(state, x)
        expected.append([loss, norm, 0.01])
    series = [recording().vitals(name) for name in ("loss", "gradient_norm", "learning_rate")]
    assert series[0].steps.tolist() == list(range(6))
    np.testing.assert_allclose(np.transpose([each.values for each in series]), expected, 1e-5)


def shapes_of_step():
    """Steps that take a weight and a batch, and return the new weight."""
    import jax

    gradient = jax.grad(loss_of)

    def accumulating(w, x):
        total, _ = jax.lax.scan(lambda g, x: (g + gradient(w, x), None), 0 * w, x.reshape(2, 2, 3))
        return w - 0.1 * total

    def several_updates(w, x):
        return jax.lax.scan(lambda w, x: (w - 0.1 * gradient(w, x), None), w, x.reshape(2, 2, 3))[0]

    def by_vjp(w, x):
        return w - 0.1 * jax.vjp(lambda w: loss_of(w, x), w)[1](1.0)[0]

    return {
        "accumulating": accumulating,
        "several updates": several_updates,
        "per example": lambda w, x: w - 0.1 * jax.vmap(gradient, (None, 0))(w, x).mean(0),
        "inner jit": lambda w, x: w - 0.1 * jax.jit(gradient)(w, x),
        "in a branch": lambda w, x: jax.lax.cond(
            x[0, 0] > 0, lambda: w - gradient(w, x) / 9, lambda: w
        ),
        "by vjp": by_vjp,
        "second order": lambda w, x: (
            w - 0.1 * jax.grad(lambda w: loss_of(w - gradient(w, x) / 9, x))(w)
        ),
    }


@pytest.mark.parametrize(
    "shape",
    [
        "accumulating",
        "several updates",
        "per example",
        "inner jit",
        "in a branch",
        "by vjp",
        "second order",
    ],
)
def test_other_shapes_of_step(jax, trap, why, shape):
    step = jax.jit(lambda w, x: (shapes_of_step()[shape](w, x), None), donate_argnums=0)
    start = functools.partial(jax.numpy.array, W)
    assert train(trap(step, on_fault="skip", vitals=True), start, BAD) == train(
        step, start, LEFT_OUT
    )
    assert (why().step, why().culprit.op) == (2, "log")


def test_a_function_that_returns_its_gradient_returns_zeros_when_skipped(jax, trap, recording):
    gradient = trap(jax.jit(jax.grad(loss_of)), on_fault="skip")
    assert [bool(gradient(W, x).any()) for x in BAD] == [True, True, False, True, True, True]
    assert "momentum" in recording().notes("notice")[0].data["text"]


def test_an_update_outside_the_function_gets_no_all_clear(jax, trap, dbg, dbg_listener):
    trap(jax.jit(jax.grad(loss_of)))(W, GOOD[0])
    dbg.close()
    verdict = dbgstream.verdict(dbg_listener.recording)
    assert not verdict.clear and "the last one was not checked" in " ".join(verdict.unseen)


def test_a_weight_that_is_spoiled_outside_the_function_points_to_its_update(jax, trap, recording):
    gradient = trap(jax.jit(jax.grad(loss_of)))
    gradient(W - np.nan * gradient(W, GOOD[0]), GOOD[1])
    finding = dbgstream.why(recording())
    assert "look at the update of step 0" in str(finding) and "would have" not in str(finding)


def test_a_skipped_step_keeps_its_statistics_and_moves_its_key_on(jax, trap, why):
    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(w, mean, key, x):
        key, noise = jax.random.split(key)
        x += jax.random.uniform(noise, x.shape) / 9
        return w - 0.1 * jax.grad(loss_of)(w, x), 0.9 * mean + jax.numpy.log(x).mean(0), key

    trapped = trap(step, on_fault="skip")
    w, mean, key = trapped(jax.numpy.array(W), jax.numpy.ones(3), jax.random.key(0), BAD[2])
    assert np.array_equal(w, W) and mean.tolist() == [1, 1, 1]
    assert key == jax.random.split(jax.random.key(0))[0]
    assert why().reproduced


def test_a_fault_of_the_optimizer(jax, trap, why):
    import optax

    step, start = adam(lambda w, x: (x @ w).sum() * 0, optax.adam(0.01, eps=0))
    assert train(trap(step, on_fault="skip"), start, GOOD[:1]) == train(step, start, [])
    assert (why().pass_, why().culprit.op, why().module) == ("update", "div", "the optimizer")


def test_a_finite_gradient_whose_square_ruins_adam(trap, why):
    step, start = adam(lambda w, x: (x @ w).sum(), donate_argnums=0)
    train(trap(step), start, [GOOD[0], GOOD[1] * 1e25])
    assert (why().step, why().pass_) == (1, "update")


def harmless():
    import jax
    import jax.numpy as jnp
    import optax

    holes = [np.where(x > 1.8, np.nan, x) for x in GOOD]
    causal = np.float32([0, -np.inf])
    forbidden = W + np.float32([[0, -np.inf], [0, 0], [0, 0]])

    def discarded(w, x):
        return jnp.where(x > 1.5, jnp.sqrt(x - 1.5), 0).sum() * loss_of(w, x)

    return {
        "mask": (adam(lambda w, x: jax.nn.softmax(x @ w + causal)[:, 0].sum()), GOOD),
        "mask among the weights": (
            adam(lambda w, x: jax.nn.logsumexp(w + x[0, 0]), w=forbidden),
            GOOD,
        ),
        "replaced inputs": (adam(lambda w, x: loss_of(w, jnp.nan_to_num(x, nan=1))), holes),
        "discarded": (adam(discarded), GOOD),
        "zeroed gradients": (
            adam(
                lambda w, x: jnp.linalg.norm(w * (x[1] > 0).all()),
                optax.chain(optax.zero_nans(), optax.sgd(0.1)),
            ),
            BAD,
        ),
        "huge and finite": (adam(lambda w, x: (x @ w).sum() * 1e25, optax.sgd(1e-30)), GOOD),
    }


@pytest.mark.parametrize(
    "case",
    [
        "mask",
        "mask among the weights",
        "replaced inputs",
        "discarded",
        "zeroed gradients",
        "huge and finite",
    ],
)
def test_no_false_alarm(trap, why, recording, case):
    (step, start), batches = harmless()[case]
    assert train(trap(step, on_fault="skip"), start, batches) == train(step, start, batches)
    assert (why(), recording().notes("skipped")) == (None, [])


def test_a_loss_scaler_s_overflows_are_no_fault(jax, trap, why, recording):
    from flax.training.dynamic_scale import DynamicScale

    def half_loss(w, x):
        return (x.astype("float16") @ w.astype("float16")).astype("float32").mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x):
        scaler, is_finite, loss, gradient = state[1].value_and_grad(half_loss)(state[0], x)
        return (jax.numpy.where(is_finite, state[0] - 0.01 * gradient, state[0]), scaler), loss

    def start():
        return jax.numpy.array(W), DynamicScale(scale=2.0**19)

    assert train(trap(step, on_fault="skip", vitals=True), start, GOOD) == train(step, start, GOOD)
    assert why() is None
    assert recording().vitals("loss_scale").values[:3].tolist() == [2**19, 2**18, 2**17]
    assert recording().vitals("loss").values[0] == pytest.approx((GOOD[0] @ W).mean(), 1e-2)


def test_a_job_that_leaves_bad_updates_out_is_told_why(trap, why):
    import optax

    def loss(w, x):
        return ((x @ w).sum() * x[1, 0].clip(0)) ** 0.5

    step, start = adam(loss, optax.apply_if_finite(optax.adam(0.01), 5), donate_argnums=0)
    assert train(trap(step), start, BAD) == train(step, start, BAD)
    assert (why().step, why().pass_) == (2, "backward")
    assert "the job itself" in why().action_text


def test_a_spike_is_skipped(trap, recording):
    step, start = adam(lambda w, x: ((x @ w) ** 2).mean(), donate_argnums=0)
    calm = GOOD * 10
    trapped = trap(step, skip_spikes=True)
    assert train(trapped, start, [*calm, GOOD[0] * 1000, *GOOD]) == train(step, start, calm + GOOD)
    assert [(each.kind, each.step) for each in dbgstream.check(recording())] == [("spike", 60)]


def test_errors_of_the_job_stay_its_own(jax, trap):
    step, start = adam()
    trapped = trap(step)
    for _ in range(2):  # before its first good call, and after it
        with pytest.raises(TypeError, match="dot_general"):
            trapped(start(), np.ones((4, 5)))
        trapped(start(), GOOD[0])


def test_bad_arguments_are_named(jax, dbg):
    from dbgstream.jax import trap

    with pytest.raises(dbgstream.InvalidArgument, match=r"trap\(jax.jit\(step\)"):
        trap(loss_of, dbg)
    with pytest.raises(dbgstream.InvalidArgument, match="on_fault"):
        trap(jax.jit(loss_of), dbg, on_fault="ignore")
    with pytest.raises(dbgstream.InvalidArgument, match="connect_sync"):
        trap(jax.jit(loss_of), None)
