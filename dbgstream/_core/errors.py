"""Every error that dbgstream raises, named for what the caller can do about it."""


class Error(Exception):
    """Base of all dbgstream errors."""


class InvalidArgument(Error, ValueError):
    """The caller passed something wrong; the message says what."""


class OutOfRange(Error, IndexError):
    """An index is past the end of what it refers to."""


class NotFound(Error, LookupError):
    """Nothing has that name."""


class Unsupported(Error):
    """This value, dtype or peer cannot do what was asked."""


class LimitExceeded(Error):
    """Input is past one of the limits in docs/limits.md."""


class ProtocolError(Error):
    """A peer or a file holds bytes that make no sense."""


class Unauthorized(Error):
    """The listener wants its token."""


class Unavailable(Error, ConnectionError):
    """The peer or the address cannot be used now; trying again may work."""


class ConnectTimeout(Unavailable, TimeoutError):
    """No listener answered in time."""


class FlushTimeout(Error, TimeoutError):
    """A listener did not acknowledge everything in time. The rest stays queued."""


class Undelivered(Error):
    """Tensors that `publish` had accepted were lost."""


class Closed(Error):
    """The object is not open."""


class Lagged(Error):
    """A subscriber fell so far behind that its buffer overflowed."""


class PauseEnded(Error):
    """The job has already moved on."""


class Stopped(Error):
    """The trap has stopped the job at a fault. `path` is the file with its last good state."""

    __module__ = "dbgstream"  # it is the last line of a traceback

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path


class RecordingError(Error):
    """A recording cannot be opened, read or written."""
