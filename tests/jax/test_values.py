"""Statistics on a JAX array's device, with the CPU standing in for one."""

import numpy as np
import pytest

from dbgstream._core import frameworks, stats
from tests.core.reference import AWKWARD, check_stats
from tests.jax.support import enable_x64
from tests.support import ML_DTYPES, NUMPY_DTYPES, random_bits

pytestmark = pytest.mark.peer("jax")


@pytest.fixture
def values(jax, monkeypatch):
    from dbgstream.jax import _values

    monkeypatch.setattr(_values, "is_on_device", lambda value: True)
    monkeypatch.setattr(_values, "to_array", lambda value: pytest.fail("copied to the host"))
    monkeypatch.setattr(stats, "DEVICE_BLOCK", 1000)
    return _values


def on_device(jax, array):
    with enable_x64():
        return jax.numpy.asarray(array)


def without_subnormals(array):
    """XLA's CPU backend, unlike a GPU, takes those of float64 for zero."""
    if array.dtype in (np.float64, np.complex128):
        parts = array.view(np.float64)
        with np.errstate(all="ignore"):
            parts[abs(parts) < np.finfo("d").tiny] = 0
    return array


@pytest.mark.parametrize("dtype", NUMPY_DTYPES + ML_DTYPES)
def test_any_bits_agree_with_numpy_in_float64(jax, values, dtype):
    array = without_subnormals(random_bits(dtype, (50, 70)))
    check_stats(frameworks.summarize(on_device(jax, array)), array, 1e-12)


@pytest.mark.parametrize("name", [name for name in AWKWARD if name != "subnormal float64"])
def test_awkward_values_agree_with_numpy_in_float64(jax, values, name):
    check_stats(frameworks.summarize(on_device(jax, AWKWARD[name])), AWKWARD[name], 1e-7)


def test_a_watch_of_statistics_makes_one_small_read(
    jax, values, dbg, dbg_listener, dbg_tensors, monkeypatch
):
    reads, read = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda tables: reads.append(tables) or read(tables))
    array = np.arange(3500, dtype="f")
    for rule in dbg_listener.status().rules:
        dbg_listener.unwatch(rule)
    dbg_listener.watch("x", mode="stats")
    concrete = jax.numpy.asarray(array)
    jax.jit(lambda y: y + dbg.tap("x", concrete))(1.0)  # while the job traces
    (event,) = dbg_tensors.events()
    assert (event.dtype, event.shape, event.value) == ("float32", (3500,), None)
    check_stats(event.stats, array)
    assert [[table.shape for table in tables] for tables in reads] == [[(4, 11)]]
    assert jax.numpy.zeros(1).dtype == np.float32


def test_extra_memory_does_not_grow_with_the_array(jax, values):
    with enable_x64():
        lowered = values._reduce.lower(jax.ShapeDtypeStruct((1001, 1001), "float32"))
    memory = lowered.compile().memory_analysis()
    assert 0 < memory.temp_size_in_bytes < memory.output_size_in_bytes + 80 * stats.DEVICE_BLOCK
