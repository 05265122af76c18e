"""Moving a connection's frames to another rail, when the one that carries them fails.

The two sides agree on it over the handshake socket, which is otherwise silent. As in the handshake,
each sends one record at each step, so it makes no difference who noticed, or whether both did:

1. `Move`, once its old queue pair is destroyed. It says how far it has read, which is now final.
   Both work out from the two records in which order to try the other rails.
2. `ChannelEnd`, for a new queue pair on the next of those, and
3. `Ready`, once that is connected. `No` in place of either sends both back to step 2.

Each then sends again what the other has not read. If the new rail is dead as well, that fails, and
another move begins. No rail is tried twice unless bytes have got through in between, so with none
working the link is lost. Only a card ever calls a rail dead, and only the kernel the socket. There
is no timer here, so a peer whose loop is busy is waited for.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec

from ..._base.errors import ProtocolError
from ..._base.interruptions import raise_if_from_signal
from ..._base.log import log, printable
from ..._loop import Stop, nothing
from ..._protocol.handshake import PREAMBLE, No, Ready, Record, RecordReader, decode, encode
from ..handshake import Handshake
from ..link import Declined
from .channel import ChannelEnd, FrameChannel
from .engine import PathFailure
from .rail import Rail

R = TypeVar("R", bound=Record)
_Position = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]

_MOST_UNANSWERED = 2  # the peer's record for this step and, if it has ours, for the next
_PEER_NOTICED = "the peer found that the RDMA path had failed"


class Move(Record, frozen=True):
    """The sender has left the channel's queue pair. Its positions are those of its `Pipe`."""

    read: _Position
    written: _Position
    suspect: Annotated[list[int], msgspec.Meta(max_length=64)]  # rails that have failed it lately


class Failover:
    """Keeps a `VerbsLink`'s frame channel on a rail that works, and watches its handshake socket.

    It calls `rail_failed` for each rail that it gives up, `left` when the channel's queue pair is
    gone, `arriving` before the peer can use a new one, and `lost` if the link must end. While it
    moves, the pipe refuses to send.
    """

    def __init__(
        self,
        handshake: Handshake,
        channel: FrameChannel,
        rails: list[Rail],
        rail_failed: Callable[[int, str], object],
        left: Callable[[], object],
        arriving: Callable[[Rail, int], object],
        lost: Callable[[Exception], object],
    ) -> None:
        self.rail = 0
        self.count = 0
        self._driver = handshake.driver
        self._stream = handshake.stream
        self._peer_timeout = handshake.config.peer_timeout
        self._channel = channel
        self._pipe = channel.pipe
        self._rails = rails
        self._rail_failed = rail_failed
        self._left = left
        self._arriving = arriving
        self._lost = lost
        self._reader = RecordReader()
        self._reader.unread += PREAMBLE + handshake.leftover()
        self._records: deque[bytes] = deque()
        self._record_waiter = self._driver.waiters()
        self._fault: str | None = None  # of the channel's present queue pair
        self._moving_for: str | None = None
        self._stop_moving: Stop = nothing
        self._tried: set[int] = set()
        self._stuck_at: tuple[int, int] | None = None  # what each had read, if there was more

    def start(self) -> None:
        self._pipe.on_path_failure = self._path_failed
        self._stream.read_in_background(self._received, self._stream_ended)
        if len(self._reader.unread) > len(PREAMBLE):  # it came with the handshake's last record
            self._begin(_PEER_NOTICED)

    def stop(self) -> None:
        self._stop_moving()

    def _path_failed(self, error: PathFailure) -> None:
        self._fault = self._fault or str(error)
        self._begin(self._fault)

    def _received(self, data: bytes) -> None:
        self._reader.unread += data
        while (body := self._reader.next()) is not None:
            if len(self._records) == _MOST_UNANSWERED:
                raise ProtocolError("it sent records out of turn on the handshake socket")
            self._records.append(body)
            self._record_waiter.wake()
            self._begin(_PEER_NOTICED)

    def _stream_ended(self, cause: Exception) -> None:
        if self._moving_for and isinstance(cause, EOFError | ConnectionError):
            cause = OSError(f"{self._moving_for}, and the peer left before another path was found")
        self._lost(cause)

    def _begin(self, reason: str) -> None:
        if self._moving_for is None and not self._pipe.closed:
            self._moving_for = reason
            self._stop_moving = self._driver.spawn(self._run)

    async def _run(self) -> None:
        with self._driver.guard:
            try:
                self._received(b"")
                while self._moving_for is not None:
                    await self._move(self._moving_for)
                    again = _PEER_NOTICED if self._records else None
                    self._moving_for = self._fault or again
                self._stream.notice_silence(self._peer_timeout, idle=True)
            except (OSError, ProtocolError) as error:
                raise_if_from_signal(error)
                self._stream_ended(error)

    async def _move(self, reason: str) -> None:
        self._check_open()
        self._channel.queue_pair.poll()  # so that what has arrived is read, whatever comes of this
        self._check_open()
        self._channel.detach()
        self._left()
        self._rail_failed(self.rail, reason)
        now = time.monotonic()
        suspect = [number for number, rail in enumerate(self._rails) if rail.resting_until > now]
        ours = Move(self._pipe.read, self._pipe.written, suspect)
        if isinstance(theirs := await self._swap(ours, Move), No):
            raise ProtocolError("it declined a move that had not begun")
        self._pipe.rewind(theirs.read)
        obstacles = []
        for number in self._candidates(ours, theirs):
            self._tried.add(number)
            try:
                await self._connect(self._rails[number])
            except Declined as declined:
                self._rail_failed(number, str(declined))
                obstacles.append(f"; {self._rails[number].near}: {declined}")
                continue
            self.rail = number
            self.count += 1
            log("info", "moved a connection to another RDMA path", to=str(self._rails[number].near))
            if self._fault is None:
                self._pipe.resume()
            return
        raise OSError(f"{reason}, and no other path works{''.join(obstacles)}")

    def _candidates(self, ours: Move, theirs: Move) -> list[int]:
        """The rails to try, likeliest first. Both sides get the same list."""
        if (ours.read, theirs.read) != self._stuck_at:
            self._tried.clear()
        all_read = (ours.read, theirs.read) == (theirs.written, ours.written)
        self._stuck_at = None if all_read else (ours.read, theirs.read)
        self._tried.add(self.rail)
        failed, suspect = self._rails[self.rail], {*ours.suspect, *theirs.suspect}

        def doubts(number: int) -> tuple[bool, bool]:
            near, far = self._rails[number].near.device, self._rails[number].far.device
            return number in suspect, near == failed.near.device or far == failed.far.device

        return sorted((n for n in range(len(self._rails)) if n not in self._tried), key=doubts)

    async def _connect(self, rail: Rail) -> None:
        """Steps 2 and 3. If either side fails, both raise `Declined`."""
        try:
            await self._channel.move_to(rail.device)
        except OSError as error:
            await self._decline("cannot make a queue pair", error, ChannelEnd)
        self._fault = None
        peer = _accepted(await self._swap(self._channel.end, ChannelEnd))
        try:
            await self._channel.connect(rail.route, peer)
        except OSError as error:
            await self._decline("cannot connect the queue pair", error, Ready)
        self._arriving(rail, self.count + 1)
        _accepted(await self._swap(Ready(), Ready))

    async def _decline(self, what: str, error: OSError, step: type[Record]) -> None:
        raise_if_from_signal(error)
        reason = f"{what}: {error.strerror or error}"[:2000]
        await self._swap(No(reason, "transport"), step)
        raise Declined(reason)

    async def _swap(self, ours: Record, expected: type[R]) -> R | No:
        self._check_open()
        self._stream.count_silence_so_far(self._peer_timeout)
        await self._stream.send(encode(ours))
        while not self._records:
            await self._record_waiter.wait()
        self._check_open()
        return decode(self._records.popleft(), expected)

    def _check_open(self) -> None:
        """A task that was already woken runs on after an abort, and may in a forked child."""
        if self._pipe.closed:
            raise OSError("the connection has ended")


def _accepted(record: R | No) -> R:
    if isinstance(record, No):
        raise Declined(f"the peer says: {printable(record.reason)}")
    return record
