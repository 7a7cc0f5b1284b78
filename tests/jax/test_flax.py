"""The layers of linen and nnx by name: watches, edits, faults and symptoms."""

import functools
from contextlib import ExitStack

import numpy as np
import pytest

import dbgstream
from tests.torch.support import Rig, no_swallowed_errors

pytestmark = pytest.mark.peer("jax", "flax", "optax")

X = np.random.default_rng(0).uniform(1, 2, (4, 3)).astype(np.float32)
BAD = X * np.float32([[1], [1], [-1], [1]])
HIDDEN, HEAD = np.full((3, 2), 0.5, np.float32), np.float32([[1], [2]])


@pytest.fixture
def rig(tmp_path):
    with no_swallowed_errors(), ExitStack() as stack:
        yield Rig(stack, tmp_path / "recording")


def in_linen(trap, hidden):
    """Returns `train(x)`, `predict(x)` and what reads the first kernel."""
    import flax.linen as nn
    import jax

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(2, use_bias=False, name="hidden")(jax.numpy.sqrt(x))
            return nn.Dense(1, use_bias=False, name="head")(nn.relu(x))

    @trap
    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x):
        loss, gradient = jax.value_and_grad(lambda state: Net().apply(state, x).sum())(state)
        return jax.tree.map(lambda w, g: w - g / 1000, state, gradient), loss

    def train(x):
        nonlocal state
        state, loss = step(state, x)
        return float(loss)

    state = jax.device_put({"params": {"hidden": {"kernel": hidden}, "head": {"kernel": HEAD}}})
    state = jax.tree.map(jax.numpy.array, state)
    predict = trap(jax.jit(Net().apply))
    return train, lambda x: predict(state, x), lambda: np.array(state["params"]["hidden"]["kernel"])


def in_nnx(trap, hidden):
    import jax
    import optax
    from flax import nnx

    def linear(kernel):
        options = {"use_bias": False, "kernel_init": lambda *_: jax.numpy.array(kernel)}
        return nnx.Linear(*kernel.shape, rngs=nnx.Rngs(0), **options)

    class Net(nnx.Module):
        def __init__(self):
            self.hidden, self.head = linear(hidden), linear(HEAD)

        def __call__(self, x):
            return self.head(nnx.relu(self.hidden(jax.numpy.sqrt(x))))

    @trap
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        loss, gradient = nnx.value_and_grad(lambda model: model(x).sum())(model)
        optimizer.update(model, gradient)
        return loss

    model = Net()
    optimizer = nnx.Optimizer(model, optax.sgd(0.001), wrt=nnx.Param)
    predict = trap(nnx.jit(lambda model, x: model(x)))
    return (
        lambda x: float(step(model, optimizer, x)),
        lambda x: predict(model, x),
        lambda: np.array(model.hidden.kernel[...]),
    )


@pytest.fixture(params=[in_linen, in_nnx])
def build(request, rig):
    from dbgstream.jax import trap

    def build(hidden=HIDDEN, **options):
        options = {"dbg": rig.dbg, "vitals": False} | options
        return request.param(functools.partial(trap, **options), hidden)

    return build


def test_layers_are_listed_watched_and_edited(rig, build):
    train, _, kernel = build()
    train(X)
    names = {name.replace(".", "/"): each for name, each in rig.names().items()}
    layers = "hidden", "head", "output", "hidden/kernel", "head/kernel"
    assert {*layers, "hidden/grad", "head/grad", "hidden/kernel/grad"} <= set(names)
    assert (names["hidden"].shape, rig.events()) == ((4, 2), [])

    before, rule = kernel(), rig.watch("hidden*")
    train(X)
    rig.unwatch(rule)
    seen = {event.name.replace(".", "/"): event.value for event in rig.events(step=1)}
    np.testing.assert_allclose(seen["hidden"], np.sqrt(X) @ before, 1e-6)
    np.testing.assert_allclose(seen["hidden/kernel/grad"], np.sqrt(X).T @ seen["hidden/grad"], 1e-6)
    np.testing.assert_allclose(kernel(), before - seen["hidden/kernel/grad"] / 1000, 1e-6)

    assert rig.edit("hidden", lambda: train(X), np.zeros_like) == 0
    before = kernel()
    assert rig.edit("hidden/grad", lambda: train(X), np.zeros_like) > 0
    assert np.array_equal(kernel(), before)


def test_a_fault_in_training_is_skipped_and_one_in_evaluation_is_reported(rig, build):
    train, predict, kernel = build(on_fault="skip")
    predict(X)
    predict(BAD)
    found = rig.why()
    assert (found.step, found.culprit.op, found.samples) == (0, "sqrt", (2,))
    train(BAD)
    assert np.array_equal(kernel(), HIDDEN)


def test_dead_units_are_a_symptom(rig, build):
    train, _, _ = build(-HIDDEN, vitals=True)
    for _ in range(40):
        train(X)
    rig.sync()
    symptoms = {each.kind: each.names for each in dbgstream.check(rig.listener.recording)}
    assert symptoms["dead_units"] == ("hidden/relu",)


def test_a_nan_metric_of_an_evaluation_is_no_fault(jax, rig):
    import flax.linen as nn

    from dbgstream.jax import trap

    def mean_of_none(params, x):
        return nn.Dense(2, use_bias=False).apply(params, x).mean(where=x[:, :2] < 0)

    assert np.isnan(trap(jax.jit(mean_of_none), rig.dbg)({"params": {"kernel": HIDDEN}}, X))
    assert rig.why() is None
