"""A transformer in nnx, its blocks under scan. Batch 3 has a negative age, and 6 an age of zero."""

import hashlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

left_out = [int(each) for each in sys.argv[1:]]
random = np.random.default_rng(0)


class Age(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.ones(16))

    def __call__(self, age):
        root = jnp.sqrt(age[:, None, None] * self.scale)  # forward, backward
        return root / 10


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(16, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.mlp = nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + nnx.gelu(self.mlp(x))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(20, 16, rngs=rngs)
        self.age = Age()
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 2))
        self.head = nnx.Linear(16, 20, rngs=rngs)

    def __call__(self, tokens, age):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def through(x, block):
            return block(x)

        return self.head(through(self.embed(tokens) + self.age(age), self.blocks))


@nnx.jit(donate_argnames=("model", "optimizer"))
def train_step(model, optimizer, tokens, age):
    def loss_fn(model):
        logits = model(tokens[:, :-1], age)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


model = nnx.jit(lambda: Transformer(nnx.Rngs(0)))()
rule = optax.chain(optax.clip_by_global_norm(1), optax.adam(optax.cosine_decay_schedule(1e-2, 20)))
optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
for step in range(10):
    tokens, age = random.integers(0, 20, (8, 7)), random.uniform(1, 2, 8)
    if step == 3:
        age[5] = -1
    if step == 6:
        age[2] = 0
    if step not in left_out:
        print("loss", step, float(train_step(model, optimizer, tokens, age)))
leaves = jax.device_get(jax.tree.leaves(nnx.state((model, optimizer))))
print("state", hashlib.sha1(b"".join(each.tobytes() for each in leaves)).hexdigest())
