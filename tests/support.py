"""What the tests of publishers and listeners share."""

import asyncio
import socket

import ml_dtypes
import numpy as np

from dbgstream._core.dtypes import BY_NAME

DEADLINE = 20
NUMPY_DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
ML_DTYPES = [
    *("bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz"),
    *("float8_e5m2fnuz", "int4", "uint4", "int2", "uint2", "float4_e2m1fn"),
]
# Every dtype whose arrays travel as they are.
PLAIN_DTYPES = [d.numpy for name, d in BY_NAME.items() if getattr(d.numpy, "name", "") == name]


def random_bits(dtype, shape, seed=0):
    """Every bit pattern is fair game, signalling NaNs and negative zero included."""
    kind = np.dtype(getattr(ml_dtypes, dtype, dtype))
    top = 2 if dtype == "bool" else 4 if "int2" in dtype else 16 if "4_" in dtype else 256
    top = 16 if dtype in ("int4", "uint4") else top
    count = int(np.prod(shape)) * kind.itemsize
    return np.random.default_rng(seed).integers(0, top, count, "u1").view(kind).reshape(shape)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def soon(awaitable):
    return asyncio.wait_for(awaitable, DEADLINE)


async def take(events, count):
    async with asyncio.timeout(DEADLINE):
        return [await anext(events) for _ in range(count)]


async def names_so_far(publisher, events, urls=None):
    """Everything up to a marker, which makes "nothing else came" a fact and not a wait."""
    await publisher.publish("marker", 0, urls=urls)
    names = []
    while (event := await soon(anext(events))).name != "marker":
        names.append(event.name)
    return names


async def eventually(condition):
    """For state that has no event of its own."""
    async with asyncio.timeout(DEADLINE):
        while True:
            result = condition()
            if await result if asyncio.iscoroutine(result) else result:
                return
            await asyncio.sleep(0.005)


class Counted:
    """A tensor that counts how often it is turned into an array."""

    def __init__(self):
        self.copies = 0

    def __array__(self, dtype=None, copy=None):
        self.copies += 1
        return np.arange(3.0)
