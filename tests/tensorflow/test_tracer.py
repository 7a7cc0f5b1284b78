"""The replay of a traced function, against faults whose place is known."""

import inspect

import numpy as np
import pytest

from tests.tensorflow.support import keras, tf, tracer

pytestmark = pytest.mark.peer("tensorflow", "keras")


def replayer_of(step):
    return tracer.Replayer(step, name_of=lambda layer: layer.name)


def batch(bad=None):
    x = np.random.default_rng(0).uniform(0.5, 1, (8, 3, 4)).astype("float32")
    if bad is not None:
        x[5, 1, 2] = bad
    return x


def training(activation, middle=None):
    """A model with `activation` in a layer named `act`, and its step."""

    class Custom(keras.layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=(), initializer="ones")

        def call(self, x):
            return activation(x * self.gain)

    keras.utils.set_random_seed(0)
    rest = [middle or keras.layers.Flatten(), keras.layers.Dropout(0.3, name="drop")]
    model = keras.Sequential([Custom(name="act"), *rest, keras.layers.Dense(1, name="head")])
    model.build((None, 3, 4))
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x, training=True) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return loss

    return model, optimizer, step


def log(x):
    return tf.math.log(x)  # here


def root(x):
    return tf.sqrt(x)  # here


def dropped_exp(x):
    negative_side = tf.exp(x) - 1  # here
    return tf.where(x > 0, x, negative_side)


def harmless_nan_first(x):
    hidden = tf.stop_gradient(tf.where(x < 2, x, tf.math.log(-x)))
    return tf.math.rsqrt(x) + hidden  # here


def root_in_a_function(x):
    return tf.function(lambda x: tf.sqrt(x))(x)  # here


def root_in_a_branch(x):
    return tf.cond(tf.size(x) > 0, lambda: tf.sqrt(x), lambda: x)  # here


def custom_gradient(x):
    def root(x):
        return tf.sqrt(x), lambda slope: slope / (2 * tf.sqrt(x))  # here

    return tf.custom_gradient(root)(x)


def root_in_a_loop(x):
    return tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, tf.sqrt(x)), (0, x))[1]  # here


@pytest.mark.parametrize(
    ("activation", "bad", "pass_", "op", "operand"),
    [
        (log, -2, "forward", "log", -2),
        (root, 0, "backward", "sqrt", 0),
        (dropped_exp, 900, "backward", "exp", 900),
        (harmless_nan_first, -4, "forward", "rsqrt", -4),
        (root_in_a_function, 0, "backward", "sqrt", 0),
        (root_in_a_branch, 0, "backward", "sqrt", 0),
        (custom_gradient, 0, "backward", "div", None),
        (root_in_a_loop, -1, "forward", "sqrt", -1),
    ],
)
def test_the_op_line_layer_and_row_are_named(activation, bad, pass_, op, operand):
    *_, step = training(activation)
    finding = replayer_of(step).explain([batch(bad)], step=7, first_step=0).finding
    culprit = finding.culprit
    lines, first = inspect.getsourcelines(activation)
    line = first + next(at for at, text in enumerate(lines) if "# here" in text)
    assert (finding.step, finding.pass_, finding.module) == (7, pass_, "act")
    assert (culprit.op, culprit.file, culprit.line) == (op, __file__, line)
    assert operand in (None, culprit.operands[0].value)
    assert finding.samples == (5,)
    assert finding.reproduced


def test_a_fault_is_followed_through_a_recurrent_layer_and_to_the_data():
    *_, step = training(log, keras.layers.LSTM(2))
    replayer = replayer_of(step)
    assert replayer.explain([batch(-1)], step=0, first_step=0).finding.culprit.op == "log"
    finding = replayer.explain([batch(np.nan)], step=0, first_step=0).finding
    assert (finding.cause, finding.name, finding.samples) == ("data", "input/x", (5,))


def test_a_replay_starts_from_the_given_state_and_changes_no_variable():
    model, optimizer, step = training(log)
    variables = [*model.variables, *optimizer.variables]
    before = [(each, each.numpy()) for each in variables]
    tf.function(step)(batch(-1))
    after = [each.numpy().tobytes() for each in variables]
    replayer = replayer_of(step)
    finding = replayer.explain([batch(-1)], step=0, first_step=0, before=before).finding
    assert finding.culprit.op == "log"
    assert replayer.explain([batch()], step=1, first_step=0).finding.cause == "parameter"
    healthy = replayer.explain([batch()], step=1, first_step=0, before=before).finding
    assert (healthy.reproduced, healthy.culprit) == (False, None)
    assert [each.numpy().tobytes() for each in variables] == after


def test_a_replay_takes_nothing_from_an_iterator_or_a_generator():
    items = iter(tf.data.Dataset.range(5))
    step = tf.function(lambda: tf.cast(next(items), tf.float32) / 0)
    finding = replayer_of(step).explain([], step=0, first_step=0).finding
    assert "IteratorGetNext" in " ".join(finding.details)
    assert int(next(items)) == 0

    def draws(disturb):
        tf.random.set_seed(1)
        first = tf.random.normal([2], seed=2)
        disturb()
        return np.array([first, tf.random.normal([2], seed=2)])

    replayer = replayer_of(lambda: tf.random.normal([2], seed=2))
    assert (draws(lambda: replayer.explain([], step=0, first_step=0)) == draws(list)).all()


@pytest.mark.parametrize("xla", [False, True])
def test_looking_gives_the_values_of_the_real_step_with_its_dropout(xla):
    model, _, _ = training(root)

    def step(x):
        with tf.GradientTape() as tape:
            output = model(x, training=True)
            loss = tf.reduce_sum(output**2)
        return output, tape.gradient(loss, model.trainable_variables)[1]

    names = {"head", "head/grad", "head/kernel/grad"}
    found = replayer_of(step).look([batch()], names, is_compiled=xla)
    found = {name: tensor for name, _, tensor in found}
    output, gradient = tf.function(step, jit_compile=xla)(batch())
    expected = {"head": output, "head/grad": 2 * output, "head/kernel/grad": gradient}
    assert found.keys() == names
    for name in names:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-6)
