"""The receiving side of one queue, beyond the work for each message."""

from time import monotonic

from .._base.errors import Error
from .._memory.blocks import BlockCache
from .._protocol.frames import NUMBER, Kind, pack
from .._protocol.inflow import Inflow
from .._session.session import Session
from .assembler import Assembler, Call
from .codec import Codec

_SPIN_SLICE = 200e-6  # the longest that spinning keeps other tasks waiting, in seconds
_CREDIT = Kind.CREDIT.value


class Receiver:
    """Lets `recv` wait, returns credit, and knows how the queue ended.

    Messages pass it by: small ones go straight to the inbox in `flow`, and large ones through
    `assembler`. A call that is putting the next message into its own memory *holds* the queue, and
    the others wait.

    Attributes:
        error: Raised once the inbox is empty, so that what arrived whole is read first.
    """

    def __init__(self, session: Session, blocks: BlockCache) -> None:
        self.waiters = session.driver.waiters()
        self.flow = Inflow(
            session.guard,
            session.time_slice,
            session.received,
            session.limits.queue_bytes,
            session.limits.max_message,
            self.waiters,
            self._send_credit,
            session.peers_balance,
        )
        self.assembler = Assembler(session, self.flow, blocks)
        self.error: Error | None = None
        self._session = session
        self._id = 0  # this side's number for the queue, once it is open here
        self._turned_away = 0  # tasks that have found the next message held, and parked
        self._wakes_to_pass = 0  # at most, until one reaches the call whose message is complete
        self._spin_slice_ends = 0.0

    def open(self, id: int, codec: Codec) -> None:
        self._id = id
        self.flow.open(id, codec)
        self.assembler.advance()

    def check(self) -> None:
        if self.error is not None and not self.flow.unread:
            raise self._session.reported(self.error)

    async def wait(self) -> None:
        """Wait for a reason to look at the inbox again, spinning first if the settings say so."""
        self.check()
        session, flow = self._session, self.flow
        if flow.unread and flow.is_held:
            self.turn_away(True)
            return await self.waiters.wait()
        if flow.unread:  # so it is only the time slice that is over
            try:
                await session.time_slice.yield_now()
            except BaseException:
                self.waiters.wake()  # this task may have been woken for that message
                raise
            return
        flow.expect()
        deadline = monotonic() + session.config.spin
        while (now := monotonic()) < deadline:
            if now > self._spin_slice_ends:
                await session.driver.pause()
                self._spin_slice_ends = monotonic() + _SPIN_SLICE
            if self.error is None:
                session.link.poll()
            if flow.unread or self.error is not None:
                return
        await self.waiters.wait()

    def end(self, error: Error) -> None:
        """No more will come. The first cause stands, unless this side closes."""
        self.error = self.error or error
        self.waiters.wake_all()

    def close(self, error: Error) -> None:
        """Drop what is unread too."""
        self.error = error
        self.flow.discard()
        self.waiters.wake_all()

    def interrupted(self, error: BaseException) -> None:
        """A message may have been taken and then lost, so none that is behind it may be read."""
        driver = self._session.driver
        driver.interrupted(error)
        if driver.failure is not None and not self.flow.is_discarding:
            self.close(driver.failure)

    def forked(self, error: Error) -> None:
        self.error = error
        self.flow.discard()

    def _send_credit(self, count: int, cost: int) -> None:
        self._session.outbox.post(pack(_CREDIT, self._id, cost, NUMBER.pack(count)))
        self.assembler.advance()

    def commit(self) -> None:
        self._wakes_to_pass = len(self.waiters.parked) if self.flow.is_held else 0
        self.assembler.commit()

    def put_last(self, call: Call) -> None:
        """It is about to park. So the call that gets a placement is also the first to be woken."""
        if call in self.assembler.calls:
            self.assembler.calls.move_to_end(call)

    def remove_call(self, call: Call) -> None:
        self.assembler.calls.pop(call, None)
        if self.flow.unread:
            self.waiters.wake()  # it may have been woken for a message that it has left

    def hold(self) -> None:
        self.flow.is_held, self._wakes_to_pass = True, 0

    def turn_away(self, may_pass_on: bool) -> None:
        """A task is about to park, since another holds the queue."""
        self._turned_away += 1
        if may_pass_on and self._wakes_to_pass:
            self._wakes_to_pass -= 1
            self.waiters.wake()

    def release(self) -> None:
        """Wake only as many as have a message to take, or each message would wake every task."""
        self.flow.is_held = False
        if self.error is not None:
            self.waiters.wake_all()
        for _ in range(min(self._turned_away, self.flow.unread)):
            self.waiters.wake()
        self._turned_away = self._wakes_to_pass = 0
        self.assembler.advance()
