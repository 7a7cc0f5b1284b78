"""The tap as a JAX primitive: an identity to every transformation, and an effect when run."""

from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._core.errors import InvalidArgument
from .._core.events import check_text
from .._publish import SyncPublisher
from ._lowering import EFFECTS, lower_tap
from ._site import Site

T = TypeVar("T")


def tap(name: str, x: T, dbg: SyncPublisher) -> T:
    """Returns `x`, or its edit at a pause. `x` may be any pytree; leaves add `/key` or `/0`.

    Compiled code asks the gate each time it runs, so gates switch with no retrace. Under
    `grad`, the gradient with respect to the result is tapped as `name/grad`.
    """
    check_text("a name", name)
    if not isinstance(dbg, SyncPublisher):
        raise InvalidArgument(
            f"dbg must come from dbgstream.connect_sync(), since compiled code cannot await; "
            f"it is a {type(dbg).__name__}"
        )
    # Compiled code runs after its call has returned, and must not see the next step's number.
    dbg.add_barrier(jax.effects_barrier)

    def tap_leaf(path: tuple[Any, ...], leaf: Any) -> Any:
        below = jax.tree_util.keystr(path, simple=True, separator="/")
        return _tap_leaf(Site(f"{name}/{below}" if path else name, dbg), leaf)

    tapped: T = jax.tree_util.tree_map_with_path(tap_leaf, x)
    return tapped


def _tap_leaf(site: Site, leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return site.tap(leaf)
    if leaf.dtype == jax.dtypes.float0:  # the gradient of an integer, which holds nothing
        return leaf
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        data = _tap.bind(jax.random.key_data(leaf), site=site)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return _tap.bind(leaf, site=site)


def _differentiate(primals: list[Any], tangents: list[Any], *, site: Site) -> tuple[Any, Any]:
    return _tap.bind(*primals, site=site), _tangent.bind(*tangents, site=site)


def _transpose(cotangent: Any, _: Any, *, site: Site) -> list[Any]:
    return [_tap.bind(cotangent, site=Site(f"{site.name}/grad", site.dbg))]


def _batch(values: list[Any], axes: list[int], *, site: Site) -> tuple[Any, int]:
    """One tensor with the mapped axis first, however the mapped function happens to hold it."""
    return _tap.bind(jax.numpy.moveaxis(values[0], axes[0], 0), site=site), 0


_tap = Primitive("dbgstream_tap")
_tap.def_impl(lambda x, *, site: site.tap(x))
_tap.def_effectful_abstract_eval(lambda x, *, site: (x, EFFECTS))
ad.primitive_jvps[_tap] = _differentiate
# A tap in linear code, such as a custom JVP rule, is transposed along with it.
ad.primitive_transposes[_tap] = lambda ct, x, *, site: _transpose(
    ad.instantiate_zeros(ct), x, site=site
)
batching.primitive_batchers[_tap] = _batch
# On TPU, each callback needs a channel of its own.
mlir.register_lowering(_tap, lower_tap, cacheable=False)

# Marks the tangent of a tapped value. It does nothing until `grad` transposes it into a tap.
_tangent = Primitive("dbgstream_tangent")
_tangent.def_impl(lambda x, *, site: x)
_tangent.def_abstract_eval(lambda x, *, site: x)
ad.deflinear2(_tangent, _transpose)
batching.defvectorized(_tangent)
mlir.register_lowering(_tangent, lambda _, x, *, site: [x])
