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
from typing import Any

from .._base import fork
from .._base.log import address_text
from .._loop import Driver, Flag, current_driver, off_loop

_SINCE_LAST_HEARD = struct.Struct("52xII")  # in tcp_info: ms since data, and since an ACK, arrived
_DELIVERED = struct.Struct("192xI")  # in tcp_info: packets acknowledged, also those beyond a gap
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
            found = await off_loop(current_driver(), look_up)
    except (socket.gaierror, UnicodeError) as error:
        raise OSError(f"cannot look up {host!r}: {error}") from None
    return list(dict.fromkeys((family, address) for family, _, _, _, address in found))


async def ready(driver: Driver, sock: socket.socket, *, writable: bool = False) -> None:
    flag = Flag(driver)
    stop = driver.watch(sock.fileno(), flag.set, writable=writable)
    try:
        await flag.wait()
    finally:
        stop()


async def dial(driver: Driver, family: int, address: Any) -> socket.socket:
    sock = new_socket(family)
    try:
        code = sock.connect_ex(address)
        if code == errno.EINPROGRESS:
            await ready(driver, sock, writable=True)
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
    limit = _silence_limit(timeout)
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
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _SINCE_LAST_HEARD.size)
    if len(info) == _SINCE_LAST_HEARD.size:
        left = _silence_limit(timeout) * 1000 - 100 - min(_SINCE_LAST_HEARD.unpack(info))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, max(left, 1))


class Drain:
    """Counts the packets that the peer's host acknowledges, while many bytes are waiting.

    A frozen process's kernel acknowledges a trickle for a long time, so that does not count.
    """

    def __init__(self, sock: socket.socket | None) -> None:
        self._socket = sock
        self._acknowledged = 0

    def count(self) -> int:
        import termios

        with suppress(OSError, ValueError, struct.error):  # it is closed, or is not TCP
            if (sock := self._socket) is not None:
                waiting = fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4))
                if int.from_bytes(waiting, sys.byteorder) > _LONG_BACKLOG:
                    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _DELIVERED.size)
                    (self._acknowledged,) = _DELIVERED.unpack(info)
        return self._acknowledged


def _silence_limit(timeout: float) -> int:
    """The kernel checks once a second, so aim a second early."""
    return max(2, math.floor(timeout) - 1)
