"""NumPy's file format, with no pickle in either direction."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from .._core import arrays
from .._core.dtypes import Array
from .._core.errors import Error, InvalidArgument, Unsupported
from .._core.paths import StrPath
from .files import real_path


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
    """The file's array, normalized. It is mapped, so its size costs no memory."""
    found = real_path(path)
    with _reading(f"{found}: "):
        return _checked(np.asarray(npy_format.open_memmap(found, "r")))


def read_npy_stream(stream: IO[bytes]) -> Array:
    with _reading(""):
        return _checked(npy_format.read_array(stream, allow_pickle=False))


def _checked(array: Array) -> Array:
    if array.dtype.kind == "V" and not array.dtype.names:
        raise Unsupported(
            "its dtype is raw bytes, which is how NumPy saves bfloat16 and float8: save it "
            "as float32"
        )
    # With elements of no size, a few bytes of header could declare any number of them.
    if not array.itemsize:
        raise Unsupported(f"unsupported dtype {array.dtype}")
    arrays.check_size(array.nbytes)
    return arrays.normalize(array)[1]


@contextmanager
def _reading(prefix: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{prefix}{error}") from None
    except OSError as error:
        raise InvalidArgument(f"{prefix}{error.strerror or error}") from None
    except Exception as error:  # NumPy's header parser raises whatever Python's own does
        if "Python objects" in str(error) or "allow_pickle" in str(error):
            raise Unsupported(f"{prefix}it holds pickled objects, which are never loaded") from None
        raise InvalidArgument(f"{prefix}it is damaged, or not a .npy file ({error})") from None
