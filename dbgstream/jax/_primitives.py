"""The tap as a JAX primitive: an identity to every transformation, and an effect when run."""

from typing import Any

import jax

from .._core.refs import gradient_of
from ._compat import define_effectful_identity, define_linear_identity
from ._lowering import stage_tap
from ._site import Site


def tap_leaf(site: Site, leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return site.tap(leaf)
    if leaf.dtype == jax.dtypes.float0:  # the gradient of an integer, which holds nothing
        return leaf
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        data = _tap(jax.random.key_data(leaf), site=site)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return _tap(leaf, site=site)


def _differentiate(primals: list[Any], tangents: list[Any], *, site: Site) -> tuple[Any, Any]:
    return _tap(*primals, site=site), _tangent(*tangents, site=site)


def _transpose(cotangent: Any, _: Any, *, site: Site) -> list[Any]:
    return [_tap(cotangent, site=Site(gradient_of(site.name), site.dbg))]


def _batch(values: list[Any], axes: list[int], *, site: Site) -> tuple[Any, int]:
    """One tensor with the mapped axis first, however the mapped function happens to hold it."""
    return _tap(jax.numpy.moveaxis(values[0], axes[0], 0), site=site), 0


# A tap in linear code, such as a custom JVP rule, is transposed along with it.
_tap = define_effectful_identity(
    "dbgstream_tap",
    run=lambda x, *, site: site.tap(x),
    stage=stage_tap,
    jvp=_differentiate,
    transpose=_transpose,
    vmap=_batch,
)
# Marks the tangent of a tapped value, which `grad` transposes into a tap of its gradient.
_tangent = define_linear_identity("dbgstream_tangent", transpose=_transpose)
