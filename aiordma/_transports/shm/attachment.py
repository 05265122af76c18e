"""Finding out, by a real try, whether each side may attach to the other's memory.

The kernel allows that to a process which could debug the other. aiordma never asks it for more.
"""

import errno
import os
import socket
import struct

from ..._base.log import printable
from ..._base.raw import address_of
from ..._protocol.handshake import Keys
from .copier import Copier, own_gate

_CREDENTIALS = struct.Struct("iII")  # process, user and group, as this side's namespaces see them
_TOKEN_BYTES = 16

_CAUSES = {
    errno.EPERM: "the kernel forbids it, as Yama's ptrace_scope or a seccomp filter can",
    errno.ENOSYS: "the kernel lacks it, or a seccomp filter hides it",
    errno.ESRCH: "the process id no longer names the same program",
}


class Attachment:
    """Cross-memory attach between the two sides of one link, or the reasons against it.

    Attributes:
        addresses: Of this side's gate and token, for the peer's `try_peer`. Empty if it must not.
        refusal: Why this side does not attach to the peer, or empty if it does.
        peers_refusal: The same for the other direction, as the peer has said.
    """

    def __init__(self, keys: Keys, *, initiator: bool, is_wanted: bool) -> None:
        ours, theirs = ("initiator", "acceptor") if initiator else ("acceptor", "initiator")
        self.copier = Copier()
        self.is_same_user = False
        self._token = keys.token(f"attach {ours}")[:_TOKEN_BYTES]
        self._peers_token = keys.token(f"attach {theirs}")[:_TOKEN_BYTES]
        self.refusal = self.peers_refusal = "" if is_wanted else "cross_memory is off"
        gate = 0 if self.refusal else own_gate()
        self.addresses = (gate, address_of(self._token)) if gate else ()

    def try_peer(self, sock: socket.socket, addresses: tuple[int, ...]) -> None:
        """The kernel says which process is at the other end of `sock`. The peer is not asked."""
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, user, _ = _CREDENTIALS.unpack(credentials)
        self.is_same_user = user == os.geteuid()
        if self.refusal:
            return
        if len(addresses) != 2:
            self.refusal = "the other side has cross_memory off"
        elif not self.is_same_user:
            # Root could, but the peer might become a setuid program, and have root write to that.
            self.refusal = "the two run as different users"
        elif not pid:
            self.refusal = "the other side is in a PID namespace that cannot be seen"
        elif error := self.copier.aim_at(pid, addresses[0], addresses[1], self._peers_token):
            self.refusal = _cause(error)

    def peer_tried(self, refusal: str) -> None:
        self.peers_refusal = self.peers_refusal or printable(refusal)

    def failed(self, error: int) -> None:
        """A copy has failed. Unless that was due to its own memory, no later one is tried."""
        if error in _CAUSES and self.copier.can_attach:
            self.refusal = _cause(error)
            self.copier.stop_attaching()

    def explain(self) -> str | None:
        if self.refusal == self.peers_refusal:
            return self.refusal or None
        sides = ("this side", self.refusal), ("the peer", self.peers_refusal)
        return "; ".join(f"for {side}, {refusal}" for side, refusal in sides if refusal)


def _cause(error: int) -> str:
    return f"{_CAUSES.get(error, 'a try failed')} ({errno.errorcode.get(error, error)})"
