"""Plain non-blocking sockets, waited for through the driver."""

import errno
import fcntl
import math
import os
import socket
import struct
import sys
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from .._base import fork
from .._base.log import address_text
from .._loop import Driver, Flag, Stop, off_loop

_TCP_INFO = struct.Struct("2xBB48xII88xI24xQ8xI")  # the fields that `tcp_info` names
_UNACKNOWLEDGED, _UNSENT = 0x5411, 0x894B  # SIOCOUTQ and SIOCOUTQNSD
_LONG_BACKLOG = 4096


def new_socket(family: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    sock = fork.withhold(socket.socket(family, kind))
    sock.setblocking(False)
    return sock


def placeholder() -> socket.socket:
    """A socket that only takes up a file descriptor."""
    return new_socket(socket.AF_INET, socket.SOCK_DGRAM)


async def resolve(host: str, port: int) -> list[tuple[int, Any]]:
    """(family, address) for each address of `host`. An empty host is every local address."""
    flags = 0 if host else socket.AI_PASSIVE
    try:
        try:  # a numeric address needs no thread
            found = socket.getaddrinfo(
                host or None, port, type=socket.SOCK_STREAM, flags=flags | socket.AI_NUMERICHOST
            )
        except socket.gaierror:
            # Not in the loop's own executor, which takes no work once the program is ending.
            look_up = partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
            found = await off_loop(look_up)
    except (socket.gaierror, UnicodeError) as error:
        raise OSError(f"cannot look up {host!r}: {error}") from None
    return list(dict.fromkeys((family, address) for family, _, _, _, address in found))


async def ready(
    driver: Driver, sock: socket.socket, waits: dict[Flag, Stop], *, writable: bool
) -> None:
    """Meanwhile it is listed in `waits`, so that another task that closes `sock` can end it."""
    flag = Flag(driver)
    with driver.guard:  # so that even an interruption ends the watch before the socket closes
        waits[flag] = driver.watch(sock.fileno(), flag.set, writable=writable)
        try:
            await flag.wait()
        finally:
            waits.pop(flag)()


async def dial(driver: Driver, family: int, address: Any) -> socket.socket:
    sock = new_socket(family)
    try:
        code = sock.connect_ex(address)
        if code == errno.EINPROGRESS:
            await ready(driver, sock, {}, writable=True)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


def accept(listening: socket.socket) -> socket.socket:
    sock = fork.withhold(listening.accept()[0])
    sock.setblocking(False)
    return sock


async def bind(host: str, port: int) -> list[socket.socket]:
    """Listen on every address of `host`, all on one port."""
    addresses = await resolve(host, port)
    bound: list[socket.socket] = []
    with ExitStack() as undo:
        for index, (family, address) in enumerate(addresses):
            sock = None
            try:
                sock = undo.enter_context(new_socket(family))
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                if family == socket.AF_INET6:
                    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, len(addresses) > 1)
                sock.bind((address[0], port, *address[2:]))
                sock.listen(socket.SOMAXCONN)
            except OSError as error:
                absent = error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
                if not absent or (not bound and index == len(addresses) - 1):
                    where = address_text((host, port))
                    raise OSError(
                        error.errno, f"cannot listen on {where}: {error.strerror}"
                    ) from None
                if sock is not None:
                    sock.close()
                continue
            port = sock.getsockname()[1]
            bound.append(sock)
        undo.pop_all()
    return bound


def notice_silence(sock: socket.socket, timeout: float, *, idle: bool) -> None:
    """Have the kernel probe the peer's host, and fail the socket after `timeout`.

    The user timeout also kills a healthy peer whose window stays full, so only a socket that
    stays `idle` gets one.
    """
    limit = silence_limit(timeout)
    quiet = min(max(1, limit // 3), 32767)
    interval = max(1, limit // 60)
    options = {
        socket.TCP_KEEPIDLE: quiet,
        socket.TCP_KEEPINTVL: interval,
        socket.TCP_KEEPCNT: max(1, (limit - quiet) // interval),
        socket.TCP_USER_TIMEOUT: limit * 1000 - 100 if idle else 0,
        socket.TCP_NODELAY: 1,
    }
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in options.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


def count_silence_so_far(sock: socket.socket, timeout: float) -> None:
    """Shorten the user timeout by the time for which the peer's host has already been silent.

    Sending starts that timeout afresh, which would give a dead host up to twice as long.
    """
    left = int((silence_limit(timeout) - tcp_info(sock).silence) * 1000) - 100
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, max(left, 1))


class TcpInfo(NamedTuple):
    """What the kernel knows of a socket. Times are in seconds."""

    is_unanswered: bool  # it is sending again, or probing
    silence: float  # since the peer's host last sent data or an acknowledgement
    round_trip: float  # the shortest of late
    full: float  # in all, for which the peer's window has held it up
    delivered: int  # packets acknowledged, also those beyond a gap


def tcp_info(sock: socket.socket) -> TcpInfo:
    """What an old kernel does not tell is 0."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    resends, probes, *heard, round_trip, full, delivered = _TCP_INFO.unpack(
        info.ljust(_TCP_INFO.size, b"\0")
    )
    return TcpInfo(resends + probes > 0, min(heard) / 1e3, round_trip / 1e6, full / 1e6, delivered)


def unacknowledged(sock: socket.socket) -> int:
    """The bytes that were written to it, and that the peer's host does not have for sure."""
    return int.from_bytes(fcntl.ioctl(sock.fileno(), _UNACKNOWLEDGED, bytes(4)), sys.byteorder)


def unsent(sock: socket.socket) -> int:
    """Those of them that have not left this host."""
    return int.from_bytes(fcntl.ioctl(sock.fileno(), _UNSENT, bytes(4)), sys.byteorder)


class Drain:
    """Counts the packets that the peer's host acknowledges, while many bytes are waiting.

    A frozen process's kernel acknowledges a trickle for a long time, so that does not count.
    """

    def __init__(self, sock: socket.socket | None) -> None:
        self._socket = sock
        self._acknowledged = 0

    def count(self) -> int:
        with suppress(OSError, ValueError):  # it is closed, or is not TCP
            if (sock := self._socket) is not None and unacknowledged(sock) > _LONG_BACKLOG:
                self._acknowledged = tcp_info(sock).delivered
        return self._acknowledged


def silence_limit(timeout: float) -> int:
    """The kernel checks once a second, so aim a second early."""
    return max(2, math.floor(timeout) - 1)
