"""The callback beside a listener. A process has one backend, so test_keras.py runs this on each."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing

import keras
import numpy as np
import pytest
from keras import layers, ops

import dbgstream
from dbgstream.keras import Debugger
from tests.torch.support import DEADLINE, Rig, no_swallowed_errors

X = np.random.default_rng(0).uniform(1, 2, (16, 3)).astype("float32")
Y = X.sum(1, keepdims=True)
BAD = np.where(np.arange(16)[:, None] == 9, -X, X)  # in step 2


class Root(layers.Layer):
    def call(self, x):
        return ops.sqrt(x)


class Spare(layers.Layer):
    def __init__(self):
        super().__init__(name="spare")
        self.unused = layers.Identity(name="unused")
        self.built = True

    def call(self, x):
        return x


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with no_swallowed_errors(), ExitStack() as stack:
        yield Rig(stack, tmp_path / "recording")


def network(*middle, optimizer="adam", **options):
    keras.utils.set_random_seed(0)
    stack = [Root(name="root"), layers.Dense(2, name="hidden"), *middle]
    model = keras.Sequential([keras.Input((3,)), *stack, layers.Dense(1, name="head")])
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, x, y, *callbacks):
    return model.fit(x, y, batch_size=4, shuffle=False, verbose=0, callbacks=list(callbacks))


def state_of(model):
    return [ops.convert_to_numpy(v).tolist() for v in (*model.weights, *model.optimizer.variables)]


def test_skip_pause_and_stop_leave_the_model_as_if_the_batch_had_never_come(rig):
    model = network(layers.BatchNormalization(), steps_per_execution=2)
    model.optimizer.build(model.trainable_weights)
    variables = [*model.weights, *model.optimizer.variables]
    start = state_of(model)

    def restart():
        for variable, value in zip(variables, start, strict=True):
            variable.assign(np.array(value, variable.dtype))

    fit(model, X[:8], Y[:8])
    last_good = state_of(model)
    restart()
    others = np.r_[:8, 12:16]
    history = fit(model, X[others], Y[others]).history
    without, own_function = state_of(model), model.train_function

    restart()
    debugger = Debugger(rig.dbg, on_fault="skip", vitals=False)
    assert fit(model, BAD, Y, debugger, keras.callbacks.TerminateOnNaN()).history == history
    assert state_of(model) == without
    assert model.train_function is own_function
    finding = rig.why()
    assert (finding.step, finding.module, finding.action) == (2, "root", "skipped")

    restart()
    rig.call(rig.listener.set_trap, on_fault="pause")
    with ThreadPoolExecutor(1) as pool, rig.entered(aclosing(rig.listener.faults())) as faults:
        running = pool.submit(fit, model, BAD, Y, debugger)
        fault = rig.call(faults.__anext__)
        assert (fault.finding.step, fault.finding.samples) == (6, (1,))
        assert rig.call(fault.tensor, "hidden/kernel").value.tolist() == last_good[0]
        rig.call(fault.decide, "stop")
        stopped = running.exception(DEADLINE)
    assert isinstance(stopped, dbgstream.Stopped)
    assert state_of(model) == last_good
    restart()
    model.load_weights(stopped.path)
    assert state_of(model) == last_good


def test_layers_are_listed_watched_and_edited_in_a_running_fit(rig):
    model = network(Spare(), optimizer=keras.optimizers.SGD(0.0))
    kernel, bias, head, offset = model.get_weights()
    hidden = np.sqrt(X) @ kernel + bias
    errors = hidden @ head + offset - Y
    rules = []

    def open_gates(batch, logs):
        if batch == 1:
            rules.extend(rig.watch(each) for each in ("hidden*", "root*", "spare/unused"))

    debugger = Debugger(rig.dbg)
    fit(model, X, Y, debugger, keras.callbacks.LambdaCallback(on_train_batch_end=open_gates))
    names = rig.names()
    assert (names["root"].kind, names["head/kernel"].shape) == ("Root", (2, 1))
    assert {"input/0", "target", "output", "head/grad", "head/bias/grad"} <= set(names)
    assert [event.step for event in rig.events(name="hidden")] == [2, 3]
    gradient = errors[8:12] / 2 @ head.T
    for name, expected in {
        "hidden": hidden[8:12],
        "hidden/kernel": kernel,
        "hidden/grad": gradient,
        "hidden/kernel/grad": np.sqrt(X[8:12]).T @ gradient,
    }.items():
        (event,) = [each for each in rig.events(name=name) if each.step == 2]
        np.testing.assert_allclose(event.value, expected, rtol=1e-5)
    assert [text.split(".")[0] for text in rig.notices()] == [
        "Nothing comes from spare/unused",
        "Nothing comes from root/grad",
    ]
    losses = rig.listener.recording.vitals("loss").values
    np.testing.assert_allclose(losses, np.square(errors).reshape(4, 4).mean(1), rtol=1e-5)

    for rule in rules:
        rig.unwatch(rule)
    history = rig.edit("hidden", lambda: fit(model, X[:4], Y[:4], debugger), np.zeros_like).history
    assert history["loss"] == [pytest.approx(np.square(offset - Y[:4]).mean())]
    rig.edit("head/bias", lambda: fit(model, X[:4], Y[:4], debugger), lambda value: value + 7)
    assert model.get_weights()[3] == offset + 7


def test_skip_works_beside_a_loss_scaler(rig):
    scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0)
    model = network(layers.BatchNormalization(), optimizer=scaler)
    history = fit(model, BAD, Y, Debugger(rig.dbg, on_fault="skip", vitals=False)).history
    assert np.isfinite(history["loss"]).all()
    assert all(np.isfinite(each).all() for each in model.get_weights())


def test_an_evaluation_after_the_last_step_is_no_step(rig):
    debugger, model = Debugger(rig.dbg), network()
    model.fit(X, Y, batch_size=4, validation_data=(X, Y), verbose=0, callbacks=[debugger])
    rig.dbg.close()
    assert rig.listener.recording.notes("coverage")[-1].data["last_step"] == 3


def test_a_skip_of_the_step_that_builds_an_eager_model_leaves_no_nan(rig):
    model = keras.Sequential([Root(), layers.BatchNormalization(), layers.Dense(1)])
    model.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
    history = fit(model, BAD[8:], Y[8:], Debugger(rig.dbg, on_fault="skip")).history
    assert np.isfinite([history["loss"], history["mae"]]).all()
    assert all(np.isfinite(each).all() for each in state_of(model))
    assert (rig.why().step, rig.why().action) == (0, "skipped")


@pytest.mark.parametrize(
    ("loss", "bad", "pass_"), [("mse", np.nan, "forward"), ("mae", 1e25, "update")]
)
def test_a_late_fault_is_explained_though_the_host_has_run_ahead(rig, loss, bad, pass_):
    """The next step has used up the optimizer's moments, which the second fault spoils."""
    x, y = np.tile(X, (70, 1)), np.tile(Y, (70, 1))
    x[270 * 4 + 1] = bad
    states = []
    for callbacks in ([], [Debugger(rig.dbg)]):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
        model.compile("adam", loss)
        fit(model, x, y, *callbacks)
        states.append(state_of(model))
    np.testing.assert_equal(*states)
    finding = rig.why()
    assert (finding.step, finding.pass_) == (270, pass_)
    assert pass_ == "update" or finding.samples == (1,)
    assert rig.listener.recording.vitals("loss").steps.tolist() == list(range(280))


def test_an_epochs_last_step_is_explained_though_a_callback_predicts_first(rig):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mae")
    peek = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.predict(X, verbose=0))
    huge = np.where(BAD < 0, 3e38, X)
    fit(model, huge[:12], Y[:12], peek, Debugger(rig.dbg, vitals=False))
    finding = rig.why()
    assert (finding.step, finding.culprit.op, finding.samples) == (2, "matmul", (1,))
    assert "model.fit(" in finding.culprit.code  # no other line of the job's led to the op


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="the others trace their Python")
def test_a_replay_leaves_a_layers_python_state_alone(rig):
    class Counting(Root):
        calls = 0

        def call(self, x):
            self.calls += 1
            return super().call(x)

    model = keras.Sequential([keras.Input((3,)), counting := Counting(), layers.Dense(1)])
    model.compile("adam", "mse")
    fit(model, X[:4], Y[:4])
    counting.calls = 0
    fit(model, BAD, Y, Debugger(rig.dbg, on_fault="skip"))
    assert (counting.calls, rig.why().reproduced) == (4, True)


def test_a_step_function_of_the_jobs_own_is_left_alone_and_gets_no_all_clear(rig):
    model, calls = network(), []

    def train_function(*args):
        calls.append(None)
        logs = {"loss": 0.0}
        return (logs, args[0]) if len(args) == 2 else logs

    model.train_function = train_function
    fit(model, BAD, Y, Debugger(rig.dbg, on_fault="skip"))
    assert (len(calls), rig.dbg.current_step) == (4, 4)
    assert "a train_function of its own" in rig.names()["hidden"].unavailable
    rig.dbg.close()
    assert "were not checked" in str(dbgstream.verdict(rig.listener.recording))


def test_bad_arguments_are_named():
    with pytest.raises(dbgstream.InvalidArgument, match="on_fault"):
        Debugger(on_fault="ignore")
    with pytest.raises(dbgstream.InvalidArgument, match="a policy as on_fault="):
        Debugger("skip")


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q", "-p", "no:cacheprovider", "-W", "ignore", "--tb=short"]))
