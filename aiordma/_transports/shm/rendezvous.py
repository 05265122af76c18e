"""Making an shm link: the sides meet on a Unix socket, to share memory and two wake-up eventfds.

The socket's name is abstract, so nothing is left in any file system, and being able to reach it is
exactly the test of whether shared memory will work.
"""

import hmac
import os
import socket
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Annotated

import msgspec

from ..._base import fork
from ..._base.raw import Memory
from ..._protocol.handshake import Ready, Record
from .. import sockets
from ..handshake import Handshake
from ..link import Declined, Link
from .attachment import Attachment
from .link import ShmLink
from .mappings import receive_fds
from .segment import map_segment, new_segment


class Host(Record, frozen=True):
    """A handshake record. The sides are on one host only if their boot ids are equal."""

    boot_id: str
    attach: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]  # as `Attachment.addresses`


class Tried(Record, frozen=True):
    """The last handshake record, with the sender's `Attachment.refusal`."""

    attach_refusal: str


@cache
def _boot_id() -> str:
    """Empty if /proc is hidden. Any other failure, such as a lack of file descriptors, passes."""
    with suppress(FileNotFoundError, PermissionError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


async def open_link(handshake: Handshake) -> Link:
    """Called on both sides during the handshake. Raises `Declined` if they cannot share memory."""
    name = "\0aiordma-" + handshake.keys.token("shm name")[:16].hex()
    with ExitStack() as undo, ExitStack() as always:
        with Declined.on_os_error("cannot make a Unix socket"):
            sock = sockets.new_socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            (undo if handshake.initiator else always).enter_context(sock)
            if not handshake.initiator:
                sock.bind(name)
                sock.listen()
        attachment = Attachment(
            handshake.keys, initiator=handshake.initiator, is_wanted=handshake.config.cross_memory
        )
        with Declined.on_os_error("cannot read the host's boot id"):
            host = Host(_boot_id(), attachment.addresses)
        if (peers := await handshake.swap(host)).boot_id != host.boot_id:
            raise Declined("the peer is on another host")

        if handshake.initiator:
            with Declined.on_os_error("cannot reach the peer, likely in another network namespace"):
                sock.connect(name)
            with Declined.on_os_error("cannot share memory"):
                segment, wakeup_fds = _offer(sock, handshake.keys.token("shm"), undo)
        await handshake.swap(Ready())

        if not handshake.initiator:
            with Declined.on_os_error("cannot take the peer's memory"):
                sock, segment, wakeup_fds = _take(sock, handshake.keys.token("shm"), undo)
        attachment.try_peer(sock, peers.attach)
        attachment.peer_tried((await handshake.swap(Tried(attachment.refusal))).attach_refusal)
        undo.pop_all()
    own_first = wakeup_fds if handshake.initiator else wakeup_fds[::-1]
    return ShmLink(handshake, sock, segment, attachment, *own_first)


def _held_fd(fd: int, undo: ExitStack) -> fork.WithheldFd:
    held = fork.WithheldFd(fd)
    undo.callback(held.close)
    return held


def _offer(
    sock: socket.socket, token: bytes, undo: ExitStack
) -> tuple[Memory, list[fork.WithheldFd]]:
    wakeup_fds = [_held_fd(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), undo) for _ in range(2)]
    file = new_segment()
    try:
        socket.send_fds(sock, [token], [file, *(wakeup_fd.fileno() for wakeup_fd in wakeup_fds)])
        return map_segment(file), wakeup_fds
    finally:
        os.close(file)


def _take(
    listening: socket.socket, token: bytes, undo: ExitStack
) -> tuple[socket.socket, Memory, list[fork.WithheldFd]]:
    """Accept the peer, which has connected and sent by now. Skip any client without the token."""
    while True:
        with ExitStack() as attempt:
            sock = attempt.enter_context(sockets.accept(listening))
            try:
                proof, fds = receive_fds(sock, 3)
            except BlockingIOError:
                continue
            held = [_held_fd(fd, attempt) for fd in fds]
            if not hmac.compare_digest(proof, token):
                continue
            if len(held) != 3:
                raise OSError("its file descriptors did not arrive; is `ulimit -n` too low?")
            segment = map_segment(fds[0])
            held[0].close()
            undo.push(attempt.pop_all())
            return sock, segment, held[1:]
