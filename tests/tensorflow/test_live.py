"""Watches, pauses, policies and symptoms in a loop that is followed as under `dbgstream run`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import numpy as np
import pytest

import dbgstream
from tests.tensorflow.support import keras, tf
from tests.torch.support import DEADLINE

pytestmark = pytest.mark.peer("tensorflow", "keras")
modes = pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])

X = np.random.default_rng(0).uniform(0.5, 1, (8, 4)).astype("float32")
BAD = np.where(np.arange(8)[:, None] == 5, -X, X)


class Job:
    """`log`, `hidden`, `norm` and `head`, trained with Adam."""

    def __init__(self, traced, optimizer=None, change=list, hidden=None, **options):
        keras.utils.set_random_seed(0)
        layers = [
            keras.layers.Lambda(tf.math.log, name="log"),
            hidden or keras.layers.Dense(3, name="hidden"),
            keras.layers.BatchNormalization(name="norm"),
            keras.layers.Dense(1, name="head"),
        ]
        self.model, self.optimizer = keras.Sequential(layers), optimizer or keras.optimizers.Adam()
        self.model.build((None, 4))
        self.optimizer.build(self.model.trainable_variables)

        def step(x):
            with tf.GradientTape() as tape:
                output = self.model(x, training=True)
                loss = tf.reduce_sum((output - 1) ** 2)
            gradients = tape.gradient(loss, self.model.trainable_variables)
            self.optimizer.apply(change(gradients), self.model.trainable_variables)
            return output, gradients

        self.step = tf.function(step, autograph=False, **options) if traced else step

    def state(self):
        return [each.numpy().tobytes() for each in self.model.weights + self.optimizer.variables]


@modes
def test_layers_and_weights_are_listed_and_watched_with_their_gradients(rig, run, traced):
    run(vitals=False)
    job = Job(traced)
    job.step(X)
    assert {"hidden", "hidden/grad", "output", "head/kernel", "head/kernel/grad"} <= set(
        rig.names()
    )
    assert (rig.names()["hidden"].kind, rig.events()) == ("Dense", [])
    rule = rig.watch("head*")
    kernel = job.model.layers[-1].kernel.numpy()
    output, gradients = job.step(X)
    rig.unwatch(rule)
    job.step(X)
    expected = {"head": output, "head/grad": 2 * (output - 1), "head/kernel": kernel}
    for name, value in (expected | {"head/kernel/grad": gradients[-2]}).items():
        np.testing.assert_allclose(rig.value(name), value, rtol=1e-4, atol=1e-5)
    assert {event.step for event in rig.events()} == {1}
    assert not traced or job.step.experimental_get_tracing_count() == 1


def test_an_eager_layer_and_its_gradient_can_be_edited(rig, run):
    run(vitals=False)
    job = Job(traced=False)
    job.step(X)
    output, gradients = rig.edit("head", lambda: job.step(X), lambda value: 0 * value + 3)
    assert (output.numpy() == 3).all() and float(gradients[-1][0]) == 8 * 4
    _, gradients = rig.edit("head/grad", lambda: job.step(X), np.ones_like)
    assert float(gradients[-1][0]) == 8


def test_a_breakpoint_in_a_function_holds_the_job_and_says_why_it_takes_no_edit(rig, run):
    run(vitals=False)
    job = Job(traced=True)
    with ThreadPoolExecutor(1) as pool, rig.entered(rig.listener.breakpoints("hidden")) as pauses:
        running = pool.submit(job.step, X)
        pause = rig.next_pause(pauses)
        assert not running.done()
        with pytest.raises(dbgstream.Error, match="run the step eagerly"):
            rig.call(pause.resume, value=pause.event.value)
        rig.call(pause.resume)
        running.result(DEADLINE)


def test_a_watch_that_stays_silent_is_explained(rig, run):
    run(vitals=False)
    job = Job(traced=False)
    rig.watch("log/grad")  # no weight comes before it
    for _ in range(8):
        job.step(X)
    (notice,) = rig.notices()
    assert notice.startswith("Nothing came from log/grad") and "tap" in notice


@modes
def test_a_skip_leaves_weights_statistics_and_optimizer_as_they_were(rig, run, traced):
    run(on_fault="skip", vitals=False)
    job, other = Job(traced), Job(traced)
    for x in (BAD, X, BAD, X):
        job.step(x)
    for x in (X, X):
        other.step(x)
    assert job.state() == other.state()
    assert (rig.why().step, rig.why().action) == (0, "skipped")


@modes
@pytest.mark.parametrize("at", [4, 5, 7])
def test_a_skip_leaves_no_gradient_in_the_jobs_accumulator(rig, run, traced, at):
    run(on_fault="skip", vitals=False)
    w, optimizer, total = keras.Variable(0.0), keras.optimizers.SGD(1.0), tf.Variable(0.0)
    optimizer.build([w])

    def add(x):
        with tf.GradientTape() as tape:
            loss = w * tf.sqrt(x)
        total.assign_add(tape.gradient(loss, [w])[0])

    def update():
        optimizer.apply([tf.identity(total)], [w])
        total.assign(0.0)

    if traced:
        add, update = (tf.function(each, autograph=False) for each in (add, update))
    weights = []
    for number in range(12):
        add(tf.constant(-1.0 if number == at else 1.0))
        if number % 4 == 3:
            update()
            weights.append(float(w.numpy()))
    assert weights == [-4, -4, -8]


@modes
def test_a_stop_saves_the_last_good_state(run, traced):
    run(on_fault="stop", vitals=False)
    job = Job(traced)
    job.step(X)
    state, kernel = job.state(), job.model.layers[1].kernel.numpy()
    with pytest.raises(dbgstream.Stopped, match="log in log") as stop:
        job.step(BAD)
    with np.load(stop.value.path) as saved:
        np.testing.assert_array_equal(saved["hidden/kernel"], kernel)
        assert any("hidden_kernel_momentum" in name for name in saved)
    assert job.state() == state


def test_a_running_job_can_be_told_to_pause_and_then_to_skip(rig, run):
    run(vitals=False)
    job = Job(traced=True)
    job.step(X)
    state = job.state()
    rig.call(rig.listener.set_trap, on_fault="pause")
    with ThreadPoolExecutor(1) as pool, rig.entered(aclosing(rig.listener.faults())) as faults:

        def answer():
            fault = rig.next_pause(faults)
            rig.call(fault.decide, "skip")
            return fault.finding

        answered = pool.submit(answer)
        job.step(BAD)
        assert answered.result(DEADLINE).culprit.op == "log"
    assert job.state() == state


@modes
def test_a_nan_made_between_the_tape_and_the_optimizer_is_not_blamed_on_either(rig, run, traced):
    run(vitals=False)
    Job(traced, change=lambda gradients: [0 * each / 0 for each in gradients]).step(X)
    finding = rig.why()
    assert finding.pass_ == "update"
    assert finding.culprit.op == "div" if traced else "by the time Adam used it" in finding.summary


@modes
def test_a_gradient_that_the_job_repairs_is_no_fault(rig, run, traced):
    run(vitals=False)
    w, optimizer = tf.Variable([0.0, 4.0]), keras.optimizers.SGD(1.0)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(w))
        gradient = tape.gradient(loss, w)
        optimizer.apply([tf.where(tf.math.is_finite(gradient), gradient, 0.0)], [w])

    (tf.function(step, autograph=False) if traced else step)()
    assert (w.numpy().tolist(), rig.why()) == ([0, 3.75], None)


def test_a_backward_pass_that_draws_random_numbers_is_not_replayed(rig, run):
    def last_draw():
        generator, w = tf.random.Generator.from_seed(0), tf.Variable([0.0, 4.0])
        block = tf.recompute_grad(lambda x: tf.sqrt(w * x * generator.uniform([2])))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(block(tf.ones(2)))
        keras.optimizers.SGD().apply([tape.gradient(loss, w)], [w])
        return float(generator.uniform([]))

    plain = last_draw()
    run(vitals=False)
    assert last_draw() == plain
    assert "draws random numbers" in str(rig.why())


def test_gradients_of_ever_new_variables_do_not_stop_the_steps(rig, run):
    run(vitals=False)
    jobs = Job(traced=False), Job(traced=False)
    for job in jobs:
        job.step(X)
    for _ in range(20):
        x = tf.Variable(X)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(x * x)
        tape.gradient(loss, x)
    assert rig.dbg.current_step >= 20 // len(jobs)


def test_a_fault_that_only_xla_shows_is_said_to_be_so(rig, run):
    run(vitals=False)
    w = tf.Variable([1.0, 1.0])

    @tf.function(jit_compile=True, autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            # Out of range, XLA gives the largest integer, and an x86 kernel the smallest.
            rounded = tf.cast(tf.cast(x, tf.int32), tf.float32)
            loss = tf.reduce_sum(w * tf.sqrt(-rounded))
        w.assign_sub(tape.gradient(loss, w))

    step(tf.constant([1e10, 1e10]))
    finding = rig.why()
    assert (finding.step, finding.culprit, finding.reproduced) == (0, None, False)
    assert "Only the compiled code shows this fault" in str(finding)


def test_a_function_that_loops_over_a_dataset_is_checked_and_says_what_it_lacks(rig, run):
    run(on_fault="skip")
    job = Job(traced=True)

    @tf.function
    def epoch(dataset):
        for x in dataset:
            job.step(x)

    state = job.state()
    epoch(tf.data.Dataset.from_tensor_slices([X, BAD]))
    assert job.state() == state
    assert "loops over a dataset" in str(rig.why())
    assert "call the step from Python" in rig.notices()[0]


@modes
def test_vitals_follow_each_layer_and_show_dead_units(rig, run, traced):
    run()
    bias = keras.initializers.Constant(-50)
    job = Job(traced, hidden=keras.layers.Dense(3, "relu", bias_initializer=bias, name="hidden"))
    outputs = [job.step(X)[0] for _ in range(9)]
    rig.sync()
    recording = rig.listener.recording
    assert [(each.kind, each.names) for each in dbgstream.check(recording)] == [
        ("dead_units", ("hidden",))
    ]
    peaks = recording.vitals("head/absmax")
    expected = [np.abs(outputs[step]).max() for step in peaks.steps]
    np.testing.assert_allclose(peaks.values, expected, rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(recording.vitals("learning_rate").values, [1e-3] * 9, rtol=1e-6)


def test_a_module_is_saved_with_the_names_of_its_arguments(run, tmp_path):
    run()

    class Scale(tf.Module):
        def __call__(self, features):
            return 2 * features

    module = Scale()
    module.serve = tf.function(module.__call__, input_signature=[tf.TensorSpec([], tf.float32)])
    tf.saved_model.save(module, tmp_path / "saved", signatures=module.serve)
    serve = tf.saved_model.load(tmp_path / "saved").signatures["serving_default"]
    assert float(serve(features=tf.constant(3.0))["output_0"]) == 6
