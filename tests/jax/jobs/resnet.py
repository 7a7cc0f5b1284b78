"""A ResNet in linen, sharded over four devices. Batch 3 has a hot pixel, and 6 a blank label."""

import hashlib
import sys
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 4)
left_out = [int(each) for each in sys.argv[1:]]
random = np.random.default_rng(0)


class Exposure(nn.Module):
    @nn.compact
    def __call__(self, x):
        gain = self.param("gain", nn.initializers.ones, ())
        return jnp.exp(gain * x)  # forward


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        norm = partial(nn.BatchNorm, use_running_average=False)
        y = nn.relu(norm()(nn.Conv(8, (3, 3), use_bias=False)(x)))
        return nn.relu(x + norm()(nn.Conv(8, (3, 3), use_bias=False)(y)))


class Head(nn.Module):
    @nn.compact
    def __call__(self, x, labels):
        logits = nn.Dense(4)(x)
        return logits, jnp.linalg.norm(logits * labels, axis=-1)  # backward


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x, labels):
        x = nn.Conv(8, (3, 3), name="stem")(Exposure(name="exposure")(x))
        x = nn.remat(Block)(name="block")(x)
        return Head(name="head")(x.mean((1, 2)), labels)


class State(train_state.TrainState):
    batch_stats: dict


@partial(jax.jit, donate_argnums=0)
def train_step(state, batch):
    def loss_fn(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        (logits, size), new = state.apply_fn(
            variables, batch["image"], batch["label"], mutable=["batch_stats"]
        )
        return optax.softmax_cross_entropy(logits, batch["label"]).mean() + size.mean() / 100, new

    (loss, new), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, batch_stats=new["batch_stats"]), {"loss": loss}


def sharded(x):
    is_divisible = np.ndim(x) and np.shape(x)[-1] % 4 == 0
    spec = PartitionSpec(*[None] * (np.ndim(x) - 1), "data") if is_divisible else PartitionSpec()
    return jax.device_put(x, NamedSharding(mesh, spec))


mesh, model = Mesh(jax.devices(), ("data",)), ResNet()
shapes = jax.eval_shape(model.init, jax.random.key(0), np.ones((8, 6, 6, 3)), np.ones((8, 4)))
variables = jax.tree.map(lambda x: random.uniform(0.1, 0.3, x.shape).astype(x.dtype), shapes)
state = jax.tree.map(sharded, State.create(apply_fn=model.apply, tx=optax.adamw(1e-2), **variables))
for step in range(10):
    images = random.normal(size=(8, 6, 6, 3)).astype(np.float32)
    labels = np.eye(4, dtype=np.float32)[random.integers(0, 4, 8)]
    if step == 3:
        images[5, 1, 1, 0] = 900
    if step == 6:
        labels[2] = 0
    if step not in left_out:
        batch = jax.device_put(
            {"image": images, "label": labels}, NamedSharding(mesh, PartitionSpec("data"))
        )
        old = state.params["stem"]["kernel"]
        state, metrics = train_step(state, batch)
        assert old.is_deleted()
        print("loss", step, float(metrics["loss"]))
leaves = jax.device_get(jax.tree.leaves(state))
print("state", hashlib.sha1(b"".join(each.tobytes() for each in leaves)).hexdigest())
