import pytest


@pytest.fixture
def jax():
    import jax

    return jax


@pytest.fixture
def dbg(dbg_sync_publisher):
    return dbg_sync_publisher


@pytest.fixture
def tap(dbg):
    import dbgstream.jax

    return lambda name, x: dbgstream.jax.tap(name, x, dbg)
