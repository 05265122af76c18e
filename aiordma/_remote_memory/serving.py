"""Serving the peer's reads and writes of one grant, when they come as frames from `framed.py`."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from .._base.errors import BrokenError, Error, ProtocolError
from .._loop import Stop, nothing
from .._memory import Loan
from .._memory.gpu import Range
from .._memory.spans import PageMask
from .._memory.staging import IncomingWrites, Staging
from .._protocol.frames import (
    MAX_RANGE,
    MAY_READ,
    MAY_SCATTER,
    MAY_WRITE,
    OVERHEAD,
    Destination,
    Kind,
    Part,
    around,
)
from .._session.session import Session
from .write_frames import scattered_views

_MAX_PARTS = 256  # of a frame, well within what one system call takes


class ServedBytes:
    """What the peer has read and written of all of a connection's grants, in frames."""

    read = written = 0


class FrameServer:
    """Copies between one grant's memory and the link, for the `GrantTable`.

    It checks each range against the grant's size and rights. After `stop`, and once `reads_ended`
    has returned, it no longer touches the memory.
    """

    def __init__(
        self, session: Session, loan: Loan, rights: int, mask: PageMask | None, served: ServedBytes
    ) -> None:
        self.reads: set[Stop] = set()  # of the tasks that are sending
        self._session = session
        self._loan = loan
        self._rights = rights
        self._served = served
        self.mask = mask
        self.has_written = False
        self._read_ended = session.driver.waiters()
        self._gpu_writes: IncomingWrites | None = None
        self._stopped = False
        self._has_lost_memory = False  # a tensor's storage was freed, and a write was dropped

    def _check(self, right: int, offset: int, length: int) -> None:
        if not self._rights & right or offset + length > self._loan.nbytes:
            raise ProtocolError("it reached beyond its grant")
        if self.mask is not None and not self.mask.allows(offset, length):
            raise ProtocolError("it reached beyond its grant")
        if length > MAX_RANGE:
            raise ProtocolError("it moved more in one frame than it may")

    def destination(self, offset: int, length: int) -> Destination:
        """Where the payload of a WRITE_DATA frame goes."""
        self._check(MAY_WRITE, offset, length)
        loan = self._loan
        gpu = loan.gpu
        if not loan.is_intact(offset, length) or (gpu and not self._can_copy_collected(length)):
            self._has_lost_memory = True
        if self._has_lost_memory:
            return None
        self._served.written += length
        self.has_written = True
        if gpu is None:
            return loan.views(offset, length)
        self._gpu_writes = self._gpu_writes or IncomingWrites(gpu, MAX_RANGE)
        return self._gpu_writes.place(offset, length)

    def _can_copy_collected(self, coming: int | None = None) -> bool:
        """Frames for a GPU are copied later, a chunk at a time."""
        due = self._gpu_writes.due(coming) if self._gpu_writes else []
        return all(self._loan.is_intact(*each) for each in due)

    def scattered_destination(self, ranges: bytes, length: int) -> Destination:
        """The same, for a frame that is scattered over `ranges`."""
        self._check(MAY_WRITE, 0, 0)
        self._check(MAY_SCATTER, 0, 0)
        views = None if self._has_lost_memory else scattered_views(self._loan, ranges, length)
        self._has_lost_memory = views is None
        self._served.written += 0 if views is None else length
        self.has_written = True
        return views

    def finish_write(self, *, whole: bool) -> bool:
        """Copy to the GPU what has been collected for it or, unless it is `whole`, drop that.

        Returns whether all has landed.
        """
        if (writes := self._gpu_writes) is not None:
            self._has_lost_memory |= not self._can_copy_collected()
            self._gpu_writes = None
            writes.finish(whole=whole and not self._has_lost_memory)
        return not self._has_lost_memory

    def start_read(
        self, request: int, ranges: list[Range], ended: Callable[[bool], object]
    ) -> None:
        """Send the ranges from a task of their own. `ended` is told whether all were sent."""
        for offset, length in ranges:
            self._check(MAY_READ, offset, length)

        async def serve() -> None:
            whole = False
            try:
                whole = await self._send(request, ranges)
            except Error:
                pass  # the connection has ended
            except RuntimeError as error:  # from CUDA. As when a write cannot land, it is fatal
                self._session.lost(error)
            finally:
                self.reads.discard(stop)
                self._read_ended.wake_all()
                ended(whole)

        stop: Stop = nothing
        self.reads.add(stop := self._session.driver.spawn(serve))

    async def _send(self, request: int, ranges: list[Range]) -> bool:
        if (gpu := self._loan.gpu) is None:
            return await self._send_from_host(request, ranges)
        if not self._stopped:
            await gpu.settled()
        if self._stopped:
            return False
        with Staging(gpu, max((length for _, length in ranges), default=0)) as staging:
            sources = staging.download([each] for each in ranges)
            for offset, length in ranges:
                if self._stopped or not self._loan.is_intact(offset, length):
                    return False
                data = next(sources).view[:length]
                await self._session.outbox.send(*around(Kind.READ_DATA, request, 0, data))
                self._served.read += length
        return True

    async def _send_from_host(self, request: int, ranges: list[Range]) -> bool:
        """Short ranges go many to a system call."""
        session, loan, sent = self._session, self._loan, 0
        while sent < len(ranges):
            parts: list[Part] = []
            room, nbytes = session.link.max_piece, 0
            for offset, length in ranges[sent : sent + _MAX_PARTS]:
                if parts and (length + OVERHEAD > room or len(parts) > _MAX_PARTS):
                    break
                if self._stopped or not loan.is_intact(offset, length):
                    return False
                data: Sequence[Part] = loan.views(offset, length)
                data = [b"".join(data)] if len(data) > _MAX_PARTS else data
                parts += around(Kind.READ_DATA, request, 0, *data)
                sent, room, nbytes = sent + 1, room - length - OVERHEAD, nbytes + length
            await session.outbox.send(*parts)
            self._served.read += nbytes
        return True

    def stop(self) -> None:
        self._stopped = True
        with suppress(RuntimeError):  # CUDA has failed, which the program's next call will say
            self.finish_write(whole=False)
        for stop in self.reads:
            stop()

    async def reads_ended(self) -> None:
        with suppress(BrokenError):  # the link has gone, so they can send no more
            while self.reads:
                await self._read_ended.wait()
