"""Which user is at the other end of a loopback TCP connection. Only Linux can tell.

That end is a socket of this machine too, so the kernel is asked for its owner. For an SSH
tunnel or a proxy, this is the user that the tunnel or the proxy runs as.
"""

import errno
import socket
import struct
import sys
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

NOBODY = -1

# See sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _ERROR = 4, 20, 1, 2
_ALL_STATES, _NO_COOKIE = 0xFFFFFFFF, b"\xff" * 8
_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence, port id
_QUERY = struct.Struct("=BBxxI")  # family, protocol, states
_ENDS = struct.Struct("!HH16s16s4x8s")  # ports, addresses, cookie
_ANSWER = struct.Struct("=xB62xII")  # state, user, inode
_LISTENING = 10


class _End(NamedTuple):
    address: IPv4Address | IPv6Address
    port: int


def peer_user(connection: socket.socket) -> int | None:
    """A user id, NOBODY if the peer's socket has no owner here, or None if we cannot tell."""
    try:
        here, there = _end(connection.getsockname()), _end(connection.getpeername())
    except OSError:  # it has gone already
        return NOBODY
    if sys.platform != "linux" or not here.address.is_loopback:
        return None
    # Some kernels lack the first, which is much faster. A sandbox may have neither.
    for owner in (_ask_kernel, _search_tables):
        with suppress(OSError):
            user = owner(there, here)
            # A peer that is not found means something only if our own socket is.
            if user != NOBODY or owner(here, there) != NOBODY:
                return user
    return None


def _end(name: tuple[str, int]) -> _End:
    address = ip_address(name[0])
    return _End(getattr(address, "ipv4_mapped", None) or address, name[1])


def _ask_kernel(local: _End, remote: _End) -> int:
    """A query for IPv4 also finds an IPv6 socket with mapped addresses."""
    family = socket.AF_INET if local.address.version == 4 else socket.AF_INET6
    query = _QUERY.pack(family, socket.IPPROTO_TCP, _ALL_STATES) + _ENDS.pack(
        local.port, remote.port, local.address.packed, remote.address.packed, _NO_COOKIE
    )
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + query)
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)  # it answers within the send
    if _HEADER.unpack_from(answer)[1] == _ERROR:
        (code,) = struct.unpack_from("=i", answer, _HEADER.size)
        if -code == errno.ENOENT:
            return NOBODY
        raise OSError(-code, "sock_diag failed")
    state, user, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # A closed socket has no inode, and reads as root's.
    return int(user) if inode and state != _LISTENING else NOBODY


def _search_tables(local: _End, remote: _End) -> int:
    for table in ("tcp", "tcp6") if local.address.version == 4 else ("tcp6",):
        wanted = f"{_as_listed(local, table)} {_as_listed(remote, table)}"
        with suppress(FileNotFoundError), open(f"/proc/net/{table}") as rows:
            for row in rows:
                if wanted in row:
                    user, _, inode = row.split()[7:10]
                    if inode != "0":
                        return int(user)
    return NOBODY


def _as_listed(end: _End, table: str) -> str:
    address = end.address
    if table == "tcp6" and address.version == 4:
        address = IPv6Address(f"::ffff:{address}")
    words = (f"{word:08X}" for (word,) in struct.iter_unpack("=I", address.packed))
    return f"{''.join(words)}:{end.port:04X}"
