"""The op, pass and line that a replay blames, for faults whose place is known."""

import inspect

import numpy as np
import pytest

pytestmark = pytest.mark.peer("jax")

X = np.array([[1, 2, 3], [2, 1, 1], [0, 200, -1], [1, 1, 2]], np.float32)


def faults():
    """By name: a loss of `h`, which equals X, with its pass and op. Its line says `here`."""
    import jax
    import jax.numpy as jnp
    from jax import lax

    def log(h):
        return jnp.log(h).sum()  # here

    def root(h):
        return jnp.sqrt(h * h).sum()  # here

    def dropped(h):
        small = jnp.exp(h) - 1  # here
        return jnp.where(h > 0, h, small).sum()

    def harmless_first(h):
        kept = jnp.where(h > 0, jnp.log(lax.stop_gradient(h)), 0)
        return jnp.arccos(kept + h).sum()  # here

    def harmless_beside(h):
        holes = h + jnp.sqrt(lax.stop_gradient(h))
        logs = jnp.log(100 - holes)  # here
        return jnp.where(h >= 0, logs, 0).sum()

    def norm(h):
        return jnp.linalg.norm(h - X, axis=1).sum()  # here

    def masked_row(h):
        scores = jnp.where(h > 500, h, -jnp.inf)
        return jax.nn.softmax(scores).sum()  # here

    def divide(h):
        return (jnp.ones(3) / h).sum()  # here

    def half(h):
        return (h * 1000).astype(jnp.float16).astype(jnp.float32).sum()  # here

    def scanned(h):
        def body(carry, row):
            return carry + row, jnp.sqrt(row * row)  # here

        return lax.scan(body, jnp.zeros(3), h)[1].sum()

    def looped(h):
        def body(x):
            return jnp.log(x)  # here

        start = lax.stop_gradient(h[:, 1])
        return (
            h.sum()
            + jax.vmap(lambda x: lax.while_loop(lambda x: x > -0.1, body, x) * 1)(start).sum()
        )

    def branch(h):
        def other(h):
            return jnp.log1p(h - 1)  # here

        return lax.cond(h.sum() < 0, jnp.sqrt, other, h).sum()

    def custom_backward(h):
        def backward(h, gradient):
            return (gradient / h,)

        same = jax.custom_vjp(lambda h: h)
        same.defvjp(lambda h: (h, h), backward)
        return same(h).sum()  # here

    def custom_forward(h):
        @jax.custom_jvp
        def softplus(h):
            return jnp.log1p(jnp.exp(h))

        softplus.defjvps(lambda tangent, _, h: tangent * jax.nn.sigmoid(h))
        return jax.jit(lambda h: softplus(h))(h).sum()  # here

    return {
        "log": (log, "forward", "log"),
        "root": (root, "backward", "sqrt"),
        "dropped": (dropped, "backward", "exp"),
        "harmless_first": (harmless_first, "forward", "acos"),
        "harmless_beside": (harmless_beside, "forward", "log"),
        "norm": (norm, "backward", "norm"),
        "masked_row": (masked_row, "forward", "softmax"),
        "divide": (divide, "forward", "div"),
        "half": (half, "forward", "astype"),
        "scanned": (scanned, "backward", "sqrt"),
        "looped": (looped, "forward", "log"),
        "branch": (branch, "forward", "log1p"),
        "custom_backward": (custom_backward, "backward", "div"),
        "custom_forward": (custom_forward, "forward", "exp"),
    }


def finding_of(loss, x=X, w=None):
    import jax

    from dbgstream._diagnose.blame import blame
    from dbgstream._diagnose.wording import describe
    from dbgstream.jax._capture import layer_scope, record_step

    def step(weights, data):
        def model(w):
            with layer_scope("block/0:a", "Block"):
                return loss(data["x"] * w)

        value, gradient = jax.value_and_grad(model)(weights["w"])
        return {"loss": value, "w/grad": gradient}

    record = record_step(step, {"w": np.ones(3) if w is None else w}, {"x": x}, step=7)
    return record and describe(record, blame(record))


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if "# here" in line)


@pytest.mark.parametrize("under", ["nothing", "jit", "checkpoint"])
def test_each_fault_is_blamed_on_its_op_and_line(jax, under):
    found, expected = {}, {}
    for name, (loss, pass_, op) in faults().items():
        finding = finding_of(getattr(jax, under, lambda same: same)(loss))
        culprit = finding.culprit
        found[name] = finding.pass_, finding.module, culprit.op, culprit.file, culprit.line
        expected[name] = pass_, "block/0:a", op, __file__, line_of(loss)
    assert found == expected


@pytest.mark.parametrize("under", ["nothing", "checkpoint", "vmap"])
@pytest.mark.parametrize(
    ("fault", "call"),
    [
        ("log", "log(-1) = NaN"),
        ("root", "the gradient of sqrt(0) is inf"),
        ("dropped", "exp(200) = inf"),
        ("divide", "div(1, 0) = inf"),
    ],
)
def test_the_operands_and_the_row(jax, fault, call, under):
    loss = getattr(jax, under, lambda same: same)(faults()[fault][0])
    finding = finding_of(lambda h: loss(h).sum())
    assert (finding.culprit.call, finding.samples) == (call, (2,))


def test_the_iteration_of_a_scan(jax):
    finding = finding_of(faults()["scanned"][0])
    assert (finding.iteration, finding.culprit.call) == (2, "the gradient of sqrt(0) is inf")


def test_bad_data_and_bad_weights_are_not_blamed_on_an_op(jax):
    x = np.where(X == 3, np.nan, X)
    finding = finding_of(jax.numpy.sum, x=x)
    assert (finding.cause, finding.name, finding.samples) == ("data", "x", (0,))
    finding = finding_of(jax.numpy.sum, w=x[0])
    assert (finding.cause, finding.name, finding.module) == ("parameter", "w", "block/0:a")


def test_a_finite_step_has_no_record_and_prints_nothing_again(jax, capfd):
    def loss(h):
        jax.debug.print("seen")
        return jax.nn.softmax(jax.numpy.where(h > 0, h, -np.inf))[:, 0].sum()

    assert finding_of(loss) is None
    assert "seen" not in capfd.readouterr().out
