"""What arrives under each transformation, against values worked out in NumPy."""

import ml_dtypes
import numpy as np
import pytest

import dbgstream
from tests.jax.support import enable_x64
from tests.support import PLAIN_DTYPES

pytestmark = pytest.mark.peer("jax")

X = np.arange(4, dtype=np.float32)


def arrived(tensors):
    return [(event.name, event.iteration, event.value.tolist()) for event in tensors.events()]


@pytest.fixture
def square(tap):
    return lambda x: (tap("h", 2 * x) ** 2).sum()


@pytest.mark.parametrize(
    "order", ["grad", "jit grad", "grad jit", "jit grad checkpoint", "grad checkpoint jit"]
)
def test_values_and_their_gradients(jax, square, dbg_tensors, order):
    for transformation in reversed(order.split()):
        square = getattr(jax, transformation)(square)
    assert square(jax.numpy.asarray(X)).tolist() == (8 * X).tolist()
    assert arrived(dbg_tensors) == [("h", 0, (2 * X).tolist()), ("h/grad", 0, (4 * X).tolist())]


def test_forward_mode_and_higher_derivatives(jax, square, dbg_tensors):
    assert jax.jit(lambda x: jax.jvp(square, (x,), (x,)))(X) == (56, 112)
    assert list(dbg_tensors) == ["h"]
    assert np.array_equal(jax.jit(jax.hessian(square))(X), 8 * np.eye(4))
    assert np.array_equal(jax.grad(lambda x: jax.grad(square)(x).sum())(X), [8] * 4)


def test_taps_inside_custom_derivatives(jax, tap, dbg_tensors):
    backward = jax.custom_vjp(lambda x: tap("primal", x))
    backward.defvjp(lambda x: (backward(x), None), lambda _, g: (tap("rule", 3 * g),))
    forward = jax.custom_jvp(lambda x: x)
    forward.defjvp(lambda x, t: (x[0], 5 * t[0]))
    gradient = jax.jit(jax.grad(lambda x: backward(tap("h", forward(x))).sum()))(X)
    assert gradient.tolist() == [15] * 4
    assert dbg_tensors["rule"].tolist() == dbg_tensors["h/grad"].tolist() == [3] * 4


@pytest.mark.parametrize("compiled", [False, True])
def test_vmap_sends_one_tensor_with_the_mapped_axes_first(jax, tap, dbg_tensors, compiled):
    x = jax.numpy.arange(24.0).reshape(2, 3, 4)
    mapped = jax.vmap(jax.vmap(lambda x: tap("h", x), 1, 1), 2, 2)
    assert np.array_equal((jax.jit(mapped) if compiled else mapped)(x), x)
    assert arrived(dbg_tensors) == [("h", 0, x.transpose(2, 1, 0).tolist())]


def test_gradients_per_example(jax, square, dbg_tensors):
    batch = np.stack([X, -X])
    assert np.array_equal(jax.jit(jax.vmap(jax.grad(square)))(batch), 8 * batch)
    assert np.array_equal(dbg_tensors["h/grad"], 4 * batch)


def test_scan_numbers_its_iterations_within_each_step(jax, tap, dbg, dbg_tensors):
    def total(x):
        return jax.lax.scan(lambda c, _: (tap("c", 2 * c), None), x, length=3)[0]

    gradient = jax.jit(jax.grad(total))
    for _ in range(2):
        assert gradient(1.0) == 8
        dbg.step()
    forward = [("c", 0, 2), ("c", 1, 4), ("c", 2, 8)]
    backward = [("c/grad", 0, 1), ("c/grad", 1, 2), ("c/grad", 2, 4)]
    assert arrived(dbg_tensors) == (forward + backward) * 2
    assert [event.step for event in dbg_tensors.events()] == [0] * 6 + [1] * 6


def test_only_what_runs_is_sent(jax, tap, dbg_tensors):
    def program(x):
        x = jax.lax.while_loop(lambda c: c < 2, lambda c: tap("body", c + 1), x)
        return jax.lax.cond(x > 0, lambda: tap("then", x), lambda: tap("else", x))

    jax.eval_shape(program, 0)
    jax.jit(program)(0)
    assert arrived(dbg_tensors) == [("body", 0, 1), ("body", 1, 2), ("then", 0, 2)]


def test_a_tap_whose_result_is_unused_still_fires(jax, tap, dbg_tensors):
    def loss(x):
        tap("aside", x + 1)
        return x.sum()

    jax.jit(jax.grad(loss))(X)
    assert arrived(dbg_tensors) == [("aside", 0, (X + 1).tolist())]


def test_pytrees(jax, tap, dbg_tensors):
    from collections import namedtuple

    tree = {"layer": namedtuple("Layer", "w b")(X, None), "rest": (X + 1, [X + 2])}
    result = jax.jit(lambda tree: tap("p", tree))(tree)
    assert jax.tree.structure(result) == jax.tree.structure(tree)
    assert {name: dbg_tensors[name][0] for name in dbg_tensors} == {
        "p/layer/w": 0,
        "p/rest/0": 1,
        "p/rest/1/0": 2,
    }


def test_outside_jit_the_same_objects_come_back(jax, tap, dbg_tensors):
    leaves = [jax.numpy.ones(2), np.array([0.1]), 3, "text"]
    assert all(a is b for a, b in zip(tap("x", leaves), leaves, strict=True))
    assert [event.dtype for event in dbg_tensors.events()] == [
        *("float32", "float64", "int64", "string")
    ]


def test_every_dtype_crosses_bit_for_bit(jax, tap, dbg_tensors):
    random = np.random.default_rng(0)
    values = {}
    # XLA has no 6-bit types on the processor.
    for dtype in (dtype for dtype in PLAIN_DTYPES if "float6_" not in dtype.name):
        limits = ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo
        bits = 1 if dtype == np.bool_ else min(limits(dtype).bits, 8)
        values[dtype.name] = random.integers(0, 1 << bits, 33 * dtype.itemsize, np.uint8).view(
            dtype
        )
    with enable_x64():
        results = jax.jit(lambda values: tap("x", values))(values)
    for name, value in values.items():
        for found in (dbg_tensors[f"x/{name}"], np.asarray(results[name])):
            assert (found.dtype, found.tobytes()) == (value.dtype, value.tobytes()), name


def test_keys_empty_arrays_and_weak_types(jax, tap, dbg_tensors):
    key = jax.random.key(7)
    same, empty, weak = jax.jit(lambda *leaves: tap("x", leaves))(key, X[:0], 1.5)
    assert jax.random.uniform(same) == jax.random.uniform(key)
    assert np.array_equal(dbg_tensors["x/0"], jax.random.key_data(key))
    assert empty.shape == dbg_tensors["x/1"].shape == (0,)
    assert weak.weak_type


def test_an_async_publisher_is_refused(jax):
    from dbgstream.jax import tap

    with pytest.raises(dbgstream.InvalidArgument, match=r"connect_sync.*it is a Publisher"):
        tap("x", X, dbgstream.Publisher([]))


def test_the_gradient_of_an_integer_is_passed_over(jax, tap, dbg_tensors):
    gradients = jax.grad(lambda x, n: (x * n).sum(), (0, 1), allow_int=True)
    tapped = jax.jit(lambda x, n: tap("g", gradients(x, n)))(X, np.arange(4))
    assert tapped[1].dtype == jax.dtypes.float0
    assert arrived(dbg_tensors) == [("g/0", 0, X.tolist())]
