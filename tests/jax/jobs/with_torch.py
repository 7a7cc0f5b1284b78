"""Three steps in JAX and three in PyTorch, and the last of each fails. Prints what was imported."""

import json
import sys

FRAMEWORKS = "flax", "jax", "keras", "optax", "tensorflow", "torch"


def with_jax():
    import jax

    step = jax.jit(lambda w, x: w - jax.grad(lambda w: jax.numpy.log(w * x) ** 2)(w) / 10)
    w = jax.numpy.ones(())
    for x in (2.0, 3.0, -1.0):
        w = step(w, x)


def with_torch():
    import torch

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for shift in (9, 9, -9):
        optimizer.zero_grad()
        torch.sqrt(model(torch.ones(2, 1)) + shift).sum().backward()
        optimizer.step()


imported = []
for train in (lambda: None, with_jax, with_torch):
    train()
    imported.append([name for name in FRAMEWORKS if name in sys.modules])
print(json.dumps(imported))
