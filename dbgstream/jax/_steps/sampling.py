"""Measures a step's layers and weights now and then, in a program of its own."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.refs import primal_of
from ..._diagnose.symptoms.samples import Activation, Layer, Weight
from .. import _compat
from .._capture import Setting, place_of
from .aside import without_effects
from .checks import row, wide
from .layers import MODEL
from .marks import Mark, Role, mark_of
from .names import layer_of
from .plan import Plan
from .walk import Walk

_NEAR = 1e-3  # to where an activation saturates
_PLAIN_KINDS = ("Dense", "Linear", "Conv", "Embed", "Einsum")


def _activation_of(eqn: Any) -> Activation | None:
    """Flax has no modules for these."""
    name = eqn.primitive.name
    if name == "tanh" and place_of(eqn).function in ("", "tanh"):
        return Activation.SATURATING
    body = _compat.called_jaxpr(eqn)
    is_relu = body is not None and _compat.function_name(body) == "relu"
    return Activation.RECTIFIER if is_relu else None


class Sampler:
    """`start` returns an array at once, and `read` waits for it."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._closed = plan, without_effects(plan.closed)
        self._layers: list[Layer] = []
        self._weights: list[Weight] = []
        self.program = _compat.jit(self._measure)

    def read(self, table: Any) -> tuple[list[Layer], list[Weight]]:
        rows = iter(np.asarray(table).tolist())
        layers, weights = [], []
        for each in self._layers:
            rms, low, high, flat, dead = next(rows)
            layer = Layer(each.name, rms, low, high, each.dtype, each.limit, is_plain=each.is_plain)
            layer.activation, layer.flat, layer.dead = each.activation, flat, dead
            layer.is_last = each.is_last
            layers.append(layer)
        for like in self._weights:
            gradient, rms, rate, ratio, stuck = next(rows)
            weight = Weight(like.name, like.layer, gradient, like.dtype, like.epsilon, rms)
            weight.has_run, weight.is_optimized = like.has_run, None
            if rate:
                weight.rate, weight.stuck = rate, None if np.isnan(stuck) else stuck
            weight.update_ratio = ratio if np.isfinite(ratio) else None
            weights.append(weight)
        return layers, weights

    def _measure(self, arguments: Sequence[Any]) -> Any:
        self._names: dict[Any, str] = {}
        self._counts: Counter[str] = Counter()
        self._gradients: dict[str, Any] = {}
        walk = Walk(self._closed, arguments, self._observe, self._is_wanted)
        walk.run(walk.jaxpr.eqns)
        layers: dict[str, tuple[Layer, Any]] = {}
        norms = {}
        for key, numbers in walk.observed:
            if isinstance(key, Mark):
                norms[primal_of(key.name)] = jnp.sqrt(numbers.mean())
            elif isinstance(key, tuple):
                name, dtype, kind, activation = key
                layer = Layer(name, 0, 0, 0, dtype.name, float(jnp.finfo(dtype).max))
                layer.is_plain, layer.activation = kind.startswith(_PLAIN_KINDS), activation
                earlier = [layers[name][1]] if name in layers else []
                layers[name] = layer, jnp.concatenate([*earlier, numbers.reshape(-1, 5)])
        self._layers = [layer for layer, _ in layers.values()]
        for layer in reversed(self._layers):  # nothing is learned after these
            if layer.is_plain:
                break
            layer.is_last = True
        rows = [_over_calls(calls) for _, calls in layers.values()]
        self._weights = []
        used = {atom for eqn in walk.jaxpr.eqns for atom in map(id, eqn.invars)}
        unused = {
            mark.name
            for eqn in walk.jaxpr.eqns
            if (mark := mark_of(eqn)) and id(eqn.outvars[0]) not in used
        }
        # A layer's ratio is that of its first weight, which should be its kernel.
        for name in sorted(norms, key=lambda name: (layer_of(name), name.endswith("bias"))):
            rows.append(self._weigh(name, norms[name], walk, arguments, name not in unused))
        return jnp.stack(rows) if rows else jnp.zeros((0, 5))

    def _is_wanted(self, eqn: Any) -> bool:
        mark = mark_of(eqn)
        return mark.role in (Role.LAYER, Role.GRADIENT) if mark else bool(_activation_of(eqn))

    def _observe(
        self, eqn: Any, results: list[Any], setting: Setting
    ) -> tuple[Hashable, Any] | None:
        mark, value = mark_of(eqn), results[0]
        if mark and mark.role is Role.GRADIENT:
            self._gradients[primal_of(mark.name)] = eqn.outvars[0]
            return mark, jnp.sum(jnp.square(wide(value)))
        if setting.is_backward or setting.is_recomputed or not value.size:
            return None
        if mark:
            self._names[eqn.outvars[0]] = mark.name
            return (mark.name, value.dtype, mark.kind, None), _sizes(value, None)
        activation = _activation_of(eqn)
        if value.ndim < 2 or not setting.is_differentiated or jnp.iscomplexobj(value):
            return None
        word = "relu" if activation is Activation.RECTIFIER else "tanh"
        before = None if _compat.is_literal(eqn.invars[0]) else self._names.get(eqn.invars[0])
        if before:
            name = f"{before}/{word}"
        else:
            owner = setting.layer.module if setting.layer else MODEL
            name = word if owner == MODEL else f"{owner}/{word}"
            self._counts[name] += 1
            name += f"_{self._counts[name] - 1}"
        return (name, value.dtype, "", activation), _sizes(value, activation)

    def _weigh(
        self, name: str, norm: Any, walk: Walk, arguments: Sequence[Any], has_run: bool
    ) -> Any:
        plan, var = self._plan, self._gradients[name]
        dtype, rms, rate, ratio, stuck = var.aval.dtype, 1.0, 0.0, jnp.nan, jnp.nan
        if plan.scaling:
            norm /= wide(walk.read(plan.scaling[0]))
        if name in plan.new_weights:
            old = arguments[plan.state[plan.new_weights[name]]]
            new, dtype = walk.read(walk.jaxpr.outvars[plan.new_weights[name]]), old.dtype
            # XLA may compute in more bits than the weights have.
            kind = jnp.finfo(dtype)
            change = jax.lax.reduce_precision(wide(new), kind.nexp, kind.nmant) - wide(old)
            rms = jnp.sqrt(jnp.mean(jnp.square(wide(old))))
            ratio = jnp.sqrt(jnp.mean(jnp.square(change))) / rms
            if (atom := plan.rate_of(name)) is not None:
                rate = abs(walk.read(atom))
            if var in walk.values and var.aval.shape == old.shape and kind.bits < 32:
                is_pushed = walk.read(var) != 0
                stuck = jnp.sum(is_pushed & (change == 0)) / jnp.sum(is_pushed)
        epsilon = float(jnp.finfo(dtype).eps)
        self._weights.append(Weight(name, layer_of(name), 0, dtype.name, epsilon, has_run=has_run))
        return row(norm, rms, rate, ratio, stuck)


def _sizes(value: Any, activation: Activation | None) -> Any:
    x, flat, dead = wide(value), 0.0, 0.0
    if activation is not None:
        is_flat = x == 0 if activation is Activation.RECTIFIER else abs(x) >= 1 - _NEAR
        shares = jnp.mean(is_flat, tuple(range(x.ndim - 1)), jnp.float32)
        flat, dead = shares.mean(), jnp.mean(shares > 1 - 1e-6, dtype=jnp.float32)
    return row(jnp.sqrt(jnp.mean(jnp.square(x))), x.min(), x.max(), flat, dead)


def _over_calls(calls: Any) -> Any:
    """As large as the largest, and as dead as the least dead."""
    return jnp.where(np.array([1, 0, 1, 0, 0], bool), calls.max(0), calls.min(0))
