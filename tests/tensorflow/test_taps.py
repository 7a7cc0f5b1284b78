"""`dbg.tap` on TensorFlow's tensors, and the tap that stands inline."""

import numpy as np
import pytest

from tests.tensorflow.support import adapter, tf

pytestmark = pytest.mark.peer("tensorflow")
modes = pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])


def squares(rig, traced):
    """The sum of the squares of `3 * w`, with its gradient."""
    w = tf.Variable([1.0, 2.0])

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(adapter.tap("h", 3 * w, rig.dbg) ** 2)
        return loss, tape.gradient(loss, w)

    return tf.function(step) if traced else step


def test_tensors_and_variables_arrive_as_they_are(rig):
    rig.watch("*")
    values = {
        "half": tf.constant([1.5, np.inf], tf.bfloat16),
        "weight": tf.Variable([[1, 2]]),
        "text": tf.constant([b"a\0", b""]),
        "number": tf.constant(2.5),
    }
    for name, value in values.items():
        assert rig.dbg.tap(name, value) is value
        np.testing.assert_array_equal(rig.value(name), value.numpy(), strict=True)
    rig.dbg.tap("ragged", tf.ragged.constant([[1], []]))
    assert "RaggedTensor" in rig.events("ragged")[0].missing


def test_a_plain_tap_in_a_function_says_what_to_use_though_its_gate_is_shut(rig, caplog):
    def double(x):
        return rig.dbg.tap("inside", x) * 2

    double(tf.ones(2))
    assert not caplog.text
    assert tf.function(double)(tf.ones(2)).numpy().tolist() == [2, 2]
    (record,) = caplog.records
    assert "use dbgstream.tensorflow.tap" in record.getMessage()
    assert "use dbgstream.tensorflow.tap" in rig.names()["inside"].unavailable


@modes
def test_the_inline_tap_has_a_gradient_and_its_gates_switch_with_no_retrace(rig, traced):
    step = squares(rig, traced)
    assert step()[1].numpy().tolist() == [18, 36]
    assert not rig.events()
    assert set(rig.names()) == {"h", "h/grad"}
    rig.watch("h*")
    assert step()[1].numpy().tolist() == [18, 36]
    assert (rig.value("h").tolist(), rig.value("h/grad").tolist()) == ([3, 6], [6, 12])
    assert not traced or step.experimental_get_tracing_count() == 1


@modes
def test_an_edit_of_the_value_or_of_the_gradient_is_trained_with(rig, traced):
    step = squares(rig, traced)
    loss, gradient = rig.edit("h", step, np.ones_like)
    assert (float(loss), gradient.numpy().tolist()) == (2, [6, 6])
    loss, gradient = rig.edit("h/grad", step, np.ones_like)
    assert (float(loss), gradient.numpy().tolist()) == (45, [3, 3])


def test_the_parts_of_a_structure_and_the_turns_of_a_loop_are_told_apart(rig):
    @tf.function
    def loop(x):
        for turn in tf.range(2):
            x = adapter.tap("state", {"x": x + 1, "turn": turn}, rig.dbg)["x"]
        return x

    rig.watch("*")
    loop(tf.constant(0.0))
    assert [(e.iteration, float(e.value)) for e in rig.events("state/x")] == [(0, 1), (1, 2)]
    assert [int(e.value) for e in rig.events("state/turn")] == [0, 1]


def test_under_xla_the_job_runs_and_the_tap_says_that_it_cannot_fire(rig):
    function = tf.function(lambda x: adapter.tap("h", x, rig.dbg) + 1, jit_compile=True)
    assert float(function(tf.constant(1.0))) == 2
    assert "XLA cannot call Python" in rig.notices()[0]
    assert "XLA" in rig.names()["h"].unavailable
