"""The interface for reaching a peer's memory without its event loop. shm and verbs have it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol

from .._base.errors import AccessError, Error
from .._memory import Loan
from .._memory.spans import Spans
from .._memory.views import Flat


class Target(Protocol):
    """Memory of the peer's, by the key that its `DirectAccess.export` made.

    Once it is `revoked`, no new part of a transfer to it may be started.
    """

    key: bytes
    serial: int  # 0 unless it is a grant
    revoked: bool
    resolved: Any  # what the link has made of the key


class Started(Protocol):
    """A transfer that goes on without a task. Once it `is_idle`, it is done with local memory."""

    error: Error | None
    is_idle: bool
    is_declined: bool  # all of it is still to do, and frames must be used
    on_idle: Callable[[], object] | None

    def stop(self) -> None:
        """Start nothing more of it."""

    async def until_idle(self) -> None: ...


class StartedOnCard(Started, Protocol):
    def signal(self) -> Awaitable[object]:
        """Something to await until it is idle. If that raises, await `give_up`."""

    async def give_up(self, error: BaseException) -> None: ...


def revoked_error() -> AccessError:
    return AccessError("the grant has been revoked")


class References(ABC):
    """Sending messages by reference.

    The sender calls `lend`, `pin`, `offer` and `take_back`, and the receiver calls `transfer`.
    Either may decline, and then the bytes travel in frames.
    """

    uses_a_card = False  # so memory must be pinned, and a transfer can `start` without a task

    def is_pinned(self, memory: Loan) -> bool:
        return True

    async def pin(self, memory: Loan) -> None:
        """Do the slow part of making a key."""

    def lend(self, parts: list[Flat], overlapping: int) -> Loan | None:
        """A loan of a message's large parts, if the peer had better fetch them than get bytes.

        The peer can only read it. `overlapping` is the bytes of the queue's other large messages
        that are under way, which hide the wait for the peer.
        """
        return None

    def offer(self, loan: Loan) -> bytes:
        """The key to what `lend` gave, once that is pinned. It is empty if there is none."""
        return b""

    def take_back(self, key: bytes) -> None:
        """End an offer, without waiting: whatever the peer still reads, it will not deliver."""

    @abstractmethod
    async def transfer(self, target: Target, local: Loan, spans: Spans, *, write: bool) -> bool:
        """Read or write `spans`, or return False, with all still to do, if frames must be used.

        When it returns or raises, it no longer touches `local`.
        """

    def start(self, target: Target, local: Loan, spans: Spans, write: bool) -> StartedOnCard:
        """Begin a `transfer` that needs no task. Only a link that `uses_a_card` can."""
        raise NotImplementedError


class DirectAccess(References):
    """A link's one-sided reads and writes. It lives and ends with its link.

    The side that owns the memory calls `pin`, `export` and `withdraw` for its grants, which the
    other side reaches by `transfer` too.
    """

    sees_peers_transfers = False  # `moved_by_peer` needs no report, and so is never behind

    async def prepare_export(
        self, memory: Loan, pause: Callable[[], Awaitable[object]]
    ) -> Callable[[int], bytes]:
        """For a grant, which may have many parts: what is left of `export`, given the serial."""
        await self.pin(memory)
        return partial(self.export, memory)

    @abstractmethod
    def moved_by_peer(self) -> tuple[int, int]:
        """The bytes of this side's grants that the peer has read, and written, directly."""

    def peer_may_have_written(self, serial: int) -> bool:
        """Of a grant that has been withdrawn. It is true if only the peer could tell."""
        return True

    @abstractmethod
    def export(self, memory: Loan, serial: int) -> bytes:
        """A key by which the peer can reach `memory`. It is empty if frames must be used."""

    @abstractmethod
    def withdraw(self, serial: int, *, force: bool) -> bool:
        """Withdraw the peer's direct access to a grant. Return True once it has certainly stopped.

        On verbs, `force` destroys the queue pairs that the peer uses, so its other transfers must
        be posted again.
        """

    def signalled(self, message: bytes) -> None:
        """Take a message that the peer's link gave to its `Sink.signal`."""

    def target_revoked(self, target: Target) -> None:
        """End the transfers that are still waiting to reach it."""

    def final_report(self) -> bytes:
        """After `target_revoked`: a signal that brings the peer's `moved_by_peer` up to date.

        It is empty if none is needed.
        """
        return b""
