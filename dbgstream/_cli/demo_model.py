"""The job that `dbgstream demo` debugs: a small network with a classic bug.

It learns whether a point lies inside a ring. Its sigmoid is written as exp(x) / (1 + exp(x)),
which is inf / inf for a large x, and every 50th batch holds one wild reading.
"""

from itertools import pairwise

import numpy as np

from .._core.dtypes import Array
from .._publish import Publisher
from ..graph import Executor, Graph, Output, ops

FIRST_BAD_STEP = 40
BAD_EVERY = 50

_BATCH = 32
_WIDTHS = (2, 24, 16, 1)
_LAYERS = ("layer1", "layer2", "head")
_RATE = 0.04


def _build(stable: bool) -> tuple[Graph, list[Output]]:
    """The graph; then its logits, its loss, and each layer's weight and bias gradients."""
    g = Graph()
    x = g.placeholder("points", "float32", (_BATCH, 2))
    labels = g.placeholder("labels", "float32", (_BATCH, 1))
    one = g.constant(1.0, name="one")

    def dense(index: int, inputs: Output) -> Output:
        layer, shape = _LAYERS[index], _WIDTHS[index : index + 2]
        weight = g.placeholder(f"{layer}/weight", "float32", shape)
        bias = g.placeholder(f"{layer}/bias", "float32", shape[1:])
        return ops.add(
            ops.matmul(inputs, weight, name=f"{layer}/matmul"), bias, name=f"{layer}/sum"
        )

    relu = ops.relu(dense(0, x), name="layer1/relu")
    z = dense(1, relu)
    if stable:
        sigmoid = ops.sigmoid(z, name="layer2/sigmoid")
    else:
        exp = ops.exp(z, name="layer2/exp")
        sigmoid = ops.div(exp, ops.add(one, exp, name="layer2/exp_plus_1"), name="layer2/sigmoid")
    logits = dense(2, sigmoid)
    with g.scope("cross_entropy"):
        each = ops.sub(ops.softplus(logits), ops.mul(logits, labels))
    loss = ops.reduce_mean(each, name="loss")

    gradients: list[Output] = []

    def backward(layer: str, inputs: Output, delta: Output) -> Output:
        gradients[:0] = [
            ops.matmul(inputs, delta, transpose_a=True, name=f"{layer}/weight"),
            ops.reduce_sum(delta, 0, name=f"{layer}/bias"),
        ]
        return ops.matmul(delta, g.tensor(f"{layer}/weight"), transpose_b=True, name=f"{layer}/in")

    with g.scope("grad"):
        delta = backward("head", sigmoid, ops.sub(ops.sigmoid(logits), labels, name="head/sum"))
        slope = ops.mul(sigmoid, ops.sub(one, sigmoid), name="layer2/slope")
        delta = backward("layer2", relu, ops.mul(delta, slope, name="layer2/sum"))
        backward("layer1", x, ops.mul(delta, ops.sign(relu), name="layer1/sum"))
    return g, [logits, loss, *gradients]


class Training:
    """Adam on fresh batches. A step whose loss or gradient is not finite changes nothing."""

    def __init__(self, publisher: Publisher, *, stable: bool = False) -> None:
        graph, self._fetches = _build(stable)
        self._publisher = publisher
        self._executor = Executor(graph, publisher, advance_step=False)
        self._random = np.random.default_rng(0)
        self._parameters: dict[str, Array] = {}
        for layer, shape in zip(_LAYERS, pairwise(_WIDTHS), strict=True):
            scale = shape[0] ** -0.5
            self._parameters[f"{layer}/weight"] = self._random.normal(0, scale, shape).astype("f4")
            self._parameters[f"{layer}/bias"] = np.zeros(shape[1], "f4")
        self._moments = {name: np.zeros((2, *p.shape)) for name, p in self._parameters.items()}
        self._updates = 0
        self.losses: list[float] = []
        self.accuracies: list[float] = []

    async def run_until(self, stop: int) -> None:
        while len(self.losses) < stop:
            await self.step()

    async def step(self) -> bool:
        """Returns whether it has updated the weights."""
        step = len(self.losses)
        points = self._random.uniform(-2, 2, (_BATCH, 2)).astype("f4")
        labels = (np.hypot(*points.T) < 1.6).astype("f4")[:, None]
        if step % BAD_EVERY == FIRST_BAD_STEP:
            points[5, 0] = 9999
        self._publisher.step(step)
        feeds = {"points": points, "labels": labels, **self._parameters}
        logits, loss, *gradients = await self._executor.run(self._fetches, feeds)
        self.losses.append(float(loss))
        self.accuracies.append(float(np.mean((logits > 0) == labels)))
        is_sound = all(np.isfinite(array).all() for array in (loss, *gradients))
        if is_sound:
            self._update(gradients)
        return is_sound

    def _update(self, gradients: list[Array]) -> None:
        self._updates += 1
        for (name, parameter), gradient in zip(self._parameters.items(), gradients, strict=True):
            clipped = gradient.clip(-10, 10)
            mean, square = self._moments[name]
            mean += 0.1 * (clipped - mean)
            square += 0.01 * (clipped**2 - square)
            size = np.sqrt(square / (1 - 0.99**self._updates)) + 1e-8
            parameter -= _RATE * mean / (1 - 0.9**self._updates) / size
