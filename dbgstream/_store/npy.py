"""NumPy's file format, with no pickle in either direction."""

import io
import math
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from .._core import arrays
from .._core.dtypes import Array
from .._core.errors import Error, InvalidArgument, Unsupported
from .._core.limits import MIB
from .._core.paths import StrPath
from .files import real_path

# A mapping keeps a file open, so only large arrays get one.
_MAPPED_BYTES = MIB


def storable(array: Array) -> Array:
    """The same values in a dtype that NumPy has without ml_dtypes."""
    if array.dtype == object:
        if any(item.endswith(b"\0") for item in array.ravel()):
            raise Unsupported("NumPy's files cannot hold strings that end in a zero byte")
        arrays.check_size(array.size * max(map(len, array.ravel()), default=0))
        return array.astype(np.bytes_)
    if array.dtype.type.__module__ != "ml_dtypes":
        return array
    with np.errstate(invalid="ignore"):
        return array.astype(np.float32 if "float" in array.dtype.name else np.int8)


def read_npy(path: StrPath) -> Array:
    """The file's only array, normalized. A large one is mapped, so its size costs no memory."""
    return _only(arrays_in_file(path))


def read_npy_bytes(data: bytes | bytearray) -> Array:
    return _only(arrays_in_stream(io.BytesIO(data), len(data)))


def _only(found: Generator[Array, None, None]) -> Array:
    with closing(found):
        array = next(found)
        if next(found, None) is not None:
            raise InvalidArgument("the .npy file holds several arrays: save only the one you mean")
    return array


def arrays_in_file(path: StrPath) -> Generator[Array, None, None]:
    found = real_path(path)
    with _reading(f"{found}: "), found.open("rb") as file:
        yield from arrays_in_stream(file, found.stat().st_size, can_map=True)


def arrays_in_stream(
    stream: IO[bytes], size: int, can_map: bool = False
) -> Generator[Array, None, None]:
    """At least one. There are more if `np.save` was called again on an open file."""
    with _reading(""):
        array = _next_array(stream, size, can_map)
    yield array
    while stream.tell() < size:
        with _reading(f"from byte {stream.tell():,} on: "):
            array = _next_array(stream, size, can_map)
        yield array


def _next_array(stream: IO[bytes], size: int, can_map: bool) -> Array:
    # Version 3 differs from 2 only in the names of a structured dtype's fields.
    if npy_format.read_magic(stream) == (1, 0):
        shape, is_fortran, dtype = npy_format.read_array_header_1_0(stream)
    else:
        shape, is_fortran, dtype = npy_format.read_array_header_2_0(stream)
    _check_dtype(dtype)
    start, length = stream.tell(), math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or start + length > size:
        raise ValueError(f"it is too short for an array of shape {shape}")
    arrays.check_size(length)
    if can_map and length >= _MAPPED_BYTES:
        flat = np.asarray(np.memmap(stream, dtype, "r", start, math.prod(shape)))
        stream.seek(start + length)
    else:
        flat = np.frombuffer(stream.read(length), dtype)
    return arrays.normalize(flat.reshape(shape, order="F" if is_fortran else "C"))[1]


def _check_dtype(dtype: np.dtype[np.generic]) -> None:
    if dtype.hasobject:
        raise Unsupported("it holds pickled objects, which are never loaded")
    if dtype.kind == "V" and not dtype.names:
        raise Unsupported(
            "its dtype is raw bytes, which is how NumPy saves bfloat16 and float8: save it "
            "as float32"
        )
    # With elements of no size, a few bytes of header could declare any number of them.
    if not dtype.itemsize:
        raise Unsupported(f"unsupported dtype {dtype}")


@contextmanager
def _reading(prefix: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{prefix}{error}") from None
    except OSError as error:
        raise InvalidArgument(f"{prefix}{error.strerror or error}") from None
    except Exception as error:  # NumPy's header parser raises whatever Python's own does
        raise InvalidArgument(f"{prefix}it is damaged, or not a .npy file ({error})") from None
