"""The interface between a transport and everything above it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, Protocol

import msgspec

from .._loop import Stop
from .._protocol.frames import Part
from .._protocol.framing import Parser
from .direct import DirectAccess

if TYPE_CHECKING:
    from .tcp.spreader import Spreader

# What `Link.try_send` did. The .pyx files rely on these values.
REFUSED, SENT, PARTLY = range(3)


class Declined(Exception):
    """This transport cannot serve this connection. The message says why."""

    @classmethod
    @contextmanager
    def on_os_error(cls, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cls(f"{what}: {error.strerror or error}") from None


class Landing(NamedTuple):
    """Where the bytes of a chunk go. `filled` is told if all have come, and says if they count."""

    views: list[memoryview]
    filled: Callable[[], bool]


class Sink(Protocol):
    """What a link delivers to: the connection's `Router`. It may `abort` the link in any call."""

    parser: Parser

    def writable(self) -> None:
        """What was refused may fit now, and `Link.sends_finished` partial sends have gone."""

    def resized(self) -> None:
        """The link's `max_piece` or `max_whole` has changed."""

    def signal(self, message: bytes) -> None:
        """Carry `message` to the peer's `signalled`, in order with all frames."""

    def landing(self, kind: int, id: int, table: bytes, length: int) -> Landing | None:
        """For a chunk from the peer's `Spreader`. None if it has nowhere to go any more."""

    def when_stalled(self, seconds: float, callback: Callable[[], object]) -> Stop:
        """Call back once no byte has moved for `seconds`."""

    def link_lost(self, cause: Exception) -> None:
        """Called after the last byte that arrived has been fed to the parser."""


class LinkStatistics(msgspec.Struct, frozen=True, kw_only=True):
    """The transport's share of a connection's statistics."""

    wakeups: int  # times the link had nothing to do, and was then woken
    work_requests: int = 0
    pinned_bytes: int = 0  # by the link itself, not by the program's buffers
    lanes: int = 0
    lane_resets: int = 0
    lanes_declined: str | None = None  # on TCP, why further sockets could not be had
    failovers: int = 0  # times the messages were moved to another path
    binding: str | None = None
    paths: tuple["PathStatistics", ...] = ()  # the first one carries the messages
    paths_declined: dict[str, str] = {}
    cross_memory_bytes: int = 0  # that this side has copied to or from the peer's ordinary memory
    cross_memory_declined: str | None = None  # on shm, why a side cannot


class PathStatistics(msgspec.Struct, frozen=True, kw_only=True):
    """One RDMA port in use, and the bytes of reads and writes started through it."""

    device: str
    port: int
    gid_index: int | None
    address: str
    peer_device: str
    peer_address: str
    mtu: int
    transferred_bytes: int


class Link(ABC):
    """One connection's transport: an ordered, reliable pipe of bytes, perhaps with direct access.

    The outbox sends through it, and it feeds what arrives to its `Sink`. No method waits: a send
    that does not fit is refused, and `Sink.writable` says when to try again.
    """

    max_piece: int  # a payload that always fits sooner or later, with its header
    all_or_nothing = False  # `try_send` returns PARTLY only for a frame cut before it shrank
    deferred = False  # sending needs further loop iterations, so nothing can be retracted
    direct: DirectAccess | None = None
    spreader: "Spreader | None" = None

    # A link that can be partly through several calls of `try_send` at once counts them.
    sends_accepted = sends_finished = 0

    @property
    def max_whole(self) -> int:
        """The largest message that is sent as one frame, rather than cut into pieces."""
        return self.max_piece

    @abstractmethod
    def start(self, sink: Sink) -> None: ...

    @abstractmethod
    def try_send(self, *parts: Part) -> int:
        """Send whole frames. After PARTLY the link reads `parts` until `writable` or `detach`."""

    # If the link has one, the outbox uses it in place of `try_send`. It refuses long frames while
    # much is unsent, so that a short one never has far to wait.
    try_send_paced: Callable[..., int] | None = None

    def could_take(self, nbytes: int) -> bool:
        """False if trying a frame of this size would surely end in a costly `retract`."""
        return True

    def detach(self) -> None:
        """Copy what is left of the partly sent parts."""

    def retract(self) -> None:
        """Detach, and make the receiver drop the partly sent frame."""

    def poll(self) -> object:
        """Deliver what has arrived, without waiting for the loop."""

    def direct_bytes(self) -> int:
        """What this side has moved by direct access or lanes, unfinished transfers included."""
        return 0

    def drained(self) -> int:
        """A count that grows while the peer's host takes bytes from a long backlog of frames."""
        return 0

    def forked(self) -> None:
        """In a child: touch no memory that the parent shares, even if old callbacks still run."""

    @abstractmethod
    def statistics(self) -> LinkStatistics: ...

    @abstractmethod
    def abort(self) -> None:
        """Free everything, at once. The sink is not called again.

        If it is interrupted, calling it again finishes the work.
        """

    async def released(self) -> None:
        """After `abort`, wait for what it has left to a thread."""
