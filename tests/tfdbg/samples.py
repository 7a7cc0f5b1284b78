"""A value of every kind that tfdbg carries."""

import ml_dtypes
import numpy as np

NUMERIC = [
    *("float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz"),
    "float8_e5m2fnuz",
]
NARROW = ["bool", "int4", "uint4", "int2", "uint2", "float4_e2m1fn"]
QUANTIZED = ["qint8", "quint8", "qint16", "quint16", "qint32"]


def storage(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def every_kind():
    """Random bits, so NaNs with payloads too."""
    random = np.random.default_rng(0)

    def bits(dtype):
        return np.frombuffer(random.bytes(60 * dtype.itemsize), dtype).reshape(3, 4, 5)

    return {
        **{name: bits(storage(name)) for name in NUMERIC},
        **{name: np.array([[0, 1, 1]]).astype(storage(name)) for name in NARROW},
        **{name: bits(np.dtype([(name, name[1:])])) for name in QUANTIZED},
        "string": np.array([[b"", b"a|b"], [b"\xff\0z\0", "hé".encode()]], object),
        "scalar": np.array(-0.0, "f4"),
        "scalar_string": np.array(b"", object),
        "empty": np.zeros((0, 3), "i4"),
        "empty_string": np.zeros(0, object),
    }


def chunked():
    return {
        "one_chunk": np.arange(4_096_000 // 4, dtype="i4"),
        "three_chunks": np.arange(1_100_000, dtype="f8").reshape(1000, -1),
        "long_strings": np.array([bytes([n]) * 3_000_000 for n in range(3)], object),
        "short_strings": np.array([b"%05d" % (n % 99_991) for n in range(900_000)], object),
    }


def fingerprint(array):
    """Equal for the same bits. A quantized record counts as its integer."""
    array = array[array.dtype.names[0]] if array.dtype.names else array
    data = tuple(array.flat) if array.dtype == object else array.tobytes()
    return array.dtype.name, array.shape, hash(data)
