"""`Connection`, the public face of a session's queues, grants and transfers."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn, Self, TypeVar, overload

import msgspec

from .._base.address import Address
from .._base.hooks import DecHook, EncHook, Hooks
from .._loop import public_call
from .._loop.opening import Opening
from .._protocol.descriptor import RemoteBuffer
from .._queues.queue import Queue
from .._queues.table import QueueTable
from .._remote_memory.grants import Grant
from .._remote_memory.offers import Offers
from .._remote_memory.pages import Pages, checked_page_size
from .._remote_memory.table import GrantTable
from .._remote_memory.transfers import Transfers
from .._session.session import Session
from .._transports.link import LinkStatistics
from . import statistics
from .router import Router

T = TypeVar("T")
Remote = RemoteBuffer | Sequence[RemoteBuffer]


class ConnectionStatistics(LinkStatistics, frozen=True, kw_only=True):
    """A frozen record of one connection's figures.

    Attributes:
        queues: How many are open.
        grants: How many of this side's are live.
        transfers: How many are running now.
        bytes_written: By this side's transfers, as is `bytes_read`.
        bytes_written_by_peer: To this side's grants, directly or not. On verbs the peer reports its
            direct transfers within about 20 ms, and when a grant or the connection ends.
        bytes_read_by_peer: From this side's grants, counted in the same way.
        pooled_bytes: The memory in receive blocks.
        share_bytes: This connection's share of `listener_bytes`, which is its unread messages and
            its client's unspent credit. It is 0 on the side that dialled.
        gpu_path: The way that GPU memory last took. See docs/explanation/memory.md#gpu-memory.
        wakeups: How often the connection was woken from sleep.
        work_requests: On verbs, how many were posted.
        pinned_bytes: On verbs, what the connection's own rings and blocks pin.
        lanes: On verbs and TCP, how many are open.
        lane_resets: How many lanes have failed or been given up.
        lanes_declined: On TCP, why the last attempt got fewer lanes than it wanted.
        failovers: On verbs, how often the messages were moved to another path.
        binding: On verbs, the binding in use.
        paths: On verbs, the paths that passed their test. The first carries the messages.
        paths_declined: The reasons against the other paths.
        cross_memory_bytes: On shm, what this side has copied to or from the peer's ordinary memory.
        cross_memory_declined: On shm, why that is not possible.
    """

    transport: str
    queues: int
    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int
    grants: int
    transfers: int
    bytes_written: int
    bytes_read: int
    bytes_written_by_peer: int
    bytes_read_by_peer: int
    pooled_bytes: int
    share_bytes: int
    gpu_path: str | None


class Connection:
    """A connection to one peer. Get one from `connect`, `listen`, `serve` or `upgrade`.

    It outlives the task that opened it. Leaving its `async with` is `aclose`, or `abort` after an
    exception. One that is dropped unclosed gives a `ResourceWarning`.

    Attributes:
        transport: ``"verbs"``, ``"shm"`` or ``"tcp"``.
        declined: Each transport that was passed over, with the reason.
        id: A random string, the same at both ends.
        local_address: This end's ``(host, port)``.
        peer_address: The other end's.
    """

    def __init__(
        self,
        session: Session,
        transport: str,
        declined: Mapping[str, str],
        local_address: Address,
        peer_address: Address,
        peer_service: str = "",
    ) -> None:
        self.transport = transport
        self.declined = declined
        self.id = session.id
        self.local_address = local_address
        self.peer_address = peer_address
        self._peer_service = peer_service
        self._session = session
        self._driver = session.driver
        self._queues = QueueTable(session)
        self._grants = GrantTable(session)
        self._transfers = Transfers(session)
        if session.link.spreader is not None:
            session.references = Offers(self._grants, self._transfers.framed)
        statistics.add(transport, session, self._transfers, self._grants)
        session.link.start(Router(session, self._queues, self._grants, self._transfers))

    @property
    def is_connected(self) -> bool:
        """False once either side has begun to close, or the link is known to be lost."""
        return self._session.error is None

    @overload
    def queue(
        self,
        name: str,
        type: type[T],
        *,
        capacity: int | None = None,
        enc_hook: EncHook | None = None,
        dec_hook: DecHook | None = None,
    ) -> Queue[T]: ...
    @overload
    def queue(
        self,
        name: str,
        type: Any,
        *,
        capacity: int | None = None,
        enc_hook: EncHook | None = None,
        dec_hook: DecHook | None = None,
    ) -> Queue[Any]: ...
    def queue(
        self,
        name: str,
        type: Any,
        *,
        capacity: int | None = None,
        enc_hook: EncHook | None = None,
        dec_hook: DecHook | None = None,
    ) -> Queue[Any]:
        """Open a queue, with no round trip. While it is open, the same name gives the same queue.

        Args:
            name: It has at most 1,024 bytes.
            type: ``bytes``, ``memoryview``, ``numpy.ndarray``, ``torch.Tensor``, `RemoteBuffer`, or
                anything that msgspec reads. See docs/explanation/messages.md.
            capacity: How many messages this side may have sent that the peer has not yet taken. It
                does not limit what the peer sends.
            enc_hook: As in msgspec, it gets each value that a message could not otherwise hold, and
                returns one that it can. That may hold arrays and tensors.
            dec_hook: It gets a class that `type` names and what was sent for it, and returns the
                value. Under `Any`, a value arrives as it was sent.

        Raises:
            TypeError: the type cannot work, or the queue is open with another.
            ValueError: the queue is open with another capacity or hook.
            Error: `max_queues` are open.
        """
        return self._queues.open(name, type, capacity, Hooks(enc_hook, dec_hook))

    def expose(
        self, memory: Any, access: Literal["r", "w", "rw"], *, stream: Any = None
    ) -> Opening[Grant]:
        """Give the peer a `Grant` to read or write `memory`.

        Args:
            memory: A contiguous buffer, array or tensor, or a list of them. See
                docs/explanation/memory.md#memory-in-several-parts.
            stream: The CUDA stream whose work must end first: a `torch.cuda.Stream`, a handle, or
                an object with `__cuda_stream__` or `.ptr`. By default it is this thread's current
                one.

        Raises:
            AccessError: the memory is not contiguous, or is read-only and `access` has ``"w"``.
            Error: the connection has 65,536 grants.
        """
        return Opening("Connection.expose", self._grants.expose(memory, access, stream))

    async def write(
        self, remote: Remote, source: Any, *, notify: int | None = None, stream: Any = None
    ) -> None:
        """Write `source` to the start of `remote`, and return once it is in the peer's memory.

        If cancelled, part of it may have moved. Once it raises, it no longer reads `source`, and
        cannot overwrite a later write.

        Args:
            remote: A descriptor, or a list of them.
            source: Memory, as for `expose`. It may be shorter than `remote`.
            notify: A 32-bit tag for the owner's `Grant.notified`. All of `remote` must then be of
                one grant. The call waits while that grant has 1,024 unread tags.
            stream: As for `expose`.

        Raises:
            AccessError: the descriptor is stale, revoked or too short, or lacks the right.
            TransferError: the write failed on the way. The connection goes on.
        """
        try:  # as `public_call` does, without the cost of another coroutine
            await self._transfers.run(remote, source, True, notify, stream)
        except BaseException as error:
            source = None
            await self._driver.call_failed(error)
            raise

    @overload
    async def read(
        self, remote: Remote, into: None = None, *, notify: int | None = None, stream: Any = None
    ) -> memoryview: ...
    @overload
    async def read(
        self, remote: Remote, into: T, *, notify: int | None = None, stream: Any = None
    ) -> T: ...
    async def read(
        self, remote: Remote, into: Any = None, *, notify: int | None = None, stream: Any = None
    ) -> Any:
        """Read all of `remote` into the start of `into`, or into a new `memoryview`, and return it.

        `into` may be longer than `remote`. If cancelled, part of it may have moved. Once it raises,
        it no longer writes to `into`. The other arguments and the errors are those of `write`.
        """
        try:
            return await self._transfers.run(remote, into, False, notify, stream)
        except BaseException as error:
            into = None
            await self._driver.call_failed(error)
            raise

    @public_call
    async def write_pages(
        self,
        remote: Remote,
        source: Any,
        pages: Pages,
        page_size: int,
        *,
        notify: int | None = None,
        stream: Any = None,
    ) -> None:
        """As `write`, for many scattered pages at once, which move in no set order.

        Every page is checked before any byte moves.

        Args:
            pages: Pairs of ``(local page, remote page)``, or an array of them. ``(0, 3)`` copies
                page 0 of `source` to page 3 of `remote`.
            page_size: The bytes in a page.
        """
        paging = pages, checked_page_size(page_size)
        await self._transfers.run(remote, source, True, notify, stream, paging)

    @public_call
    async def read_pages(
        self,
        remote: Remote,
        into: T,
        pages: Pages,
        page_size: int,
        *,
        notify: int | None = None,
        stream: Any = None,
    ) -> T:
        """As `read`, for pages that are given as to `write_pages`. It returns `into`."""
        paging = pages, checked_page_size(page_size)
        await self._transfers.run(remote, into, False, notify, stream, paging)
        return into

    def statistics(self) -> ConnectionStatistics:
        """Take this connection's figures as they are now."""
        blocks = self._queues.blocks
        fields = msgspec.structs.asdict(self._session.link.statistics())
        fields["pinned_bytes"] += blocks.pinned_bytes
        fields |= statistics.counts(self._session, self._transfers, self._grants)
        return ConnectionStatistics(
            **fields,
            transport=self.transport,
            queues=len(self._queues.pairs),
            grants=len(self._grants.live),
            transfers=self._transfers.running,
            pooled_bytes=blocks.nbytes,
            share_bytes=self._session.share.nbytes if self._session.share else 0,
            gpu_path=self._session.gpu_path,
        )

    async def aclose(self) -> None:
        """Deliver what was sent, wake every waiter with `ClosedError`, and free everything.

        It waits for the peer's loop to confirm that everything has arrived. It may be called twice,
        from any task. If cancelled, it aborts.

        Raises:
            BrokenError: no byte moved for `close_timeout` before delivery was confirmed, or the
                connection had broken with messages unconfirmed and no other call has said so.
            RevokeError: an shm peer is stopped in the middle of a write to a grant.
        """
        self._driver.check_thread(waits=not self._session.freed.is_set)
        try:
            await self._session.aclose(unconfirmed=self._queues.has_unconfirmed())
        finally:
            await self._grants.writes_ended(even_if_cancelled=True)

    def abort(self) -> None:
        """End the connection at once. The peer gets `BrokenError`, never `EndOfQueue`.

        It waits only 50 ms for an shm peer that is in the middle of a write to a grant.
        """
        self._driver.check_thread(waits=False)
        self._session.abort()

    async def wait_closed(self) -> None:
        """Wait until the connection has ended, for whatever reason, and its link is freed.

        The peer then writes to no grant any more. It raises `RevokeError` as `aclose` does.
        """
        if not self._session.freed.is_set:
            self._driver.check_thread()
            await self._session.freed.wait()
        await self._grants.writes_ended(even_if_cancelled=False)

    async def __aenter__(self) -> Self:
        return self

    def _exit_at_once(self) -> None:
        self.abort()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.aclose()
        else:
            self.abort()
            await self._grants.writes_ended(even_if_cancelled=True)

    def __del__(self) -> None:
        # It stays open, since the program may still be using one of its queues.
        session = self._session
        if not session.closed_here and (not session.freed.is_set or session.outlived_its_loop):
            message = f"unclosed {self!r}; use `async with`, `aclose` or `abort`"
            warnings.warn(message, ResourceWarning, stacklevel=1, source=self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Connection cannot be copied or pickled; share it, or connect again")

    def __repr__(self) -> str:
        state = self._session.state.name.lower()
        return f"<aiordma.Connection to {self._session.peer} over {self.transport}, {state}>"
