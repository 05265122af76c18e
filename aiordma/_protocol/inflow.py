"""The messages that have arrived on a queue, and the credit owed for them."""

from collections.abc import Callable, Sized
from typing import TYPE_CHECKING, Any, Protocol

from .._base.errors import ProtocolError
from .._base.guard import Guard
from .._base.interruptions import raise_if_from_signal
from .._base.time_slice import TimeSlice
from .credit import UNLIMITED, Account, Balance, Traffic
from .frames import BOOKKEEPING, MAX_OPEN_MESSAGES, RAW, WITH_ARRAYS

if TYPE_CHECKING:
    _take_out: Callable[[list[Any], int], Any]  # it is C, in inflow.pxd

EMPTY = object()
_BOOKKEEPING, _RAW, _WITH_ARRAYS = BOOKKEEPING, RAW, WITH_ARRAYS  # as C integers


class _Decoding(Protocol):
    """A queue's `Codec`."""

    usual_encoding: int
    wants_views: bool
    decoders: tuple[Callable[[Any], Any], ...]

    def explain(self, error: Exception) -> Exception: ...


class _Waiters(Protocol):
    """The tasks that wait in `recv`."""

    parked: Sized

    def wake(self) -> object: ...


class Inflow:
    """The receiving half of one queue: its inbox, and holding the peer to its credit.

    The `Parser` delivers whole messages here, and `Queue.recv` takes them in order. A message stays
    encoded until it is taken, so one that is malformed fails only that call.
    """

    def __init__(
        self,
        guard: Guard,
        time_slice: TimeSlice,
        total: Traffic,
        window: int,
        max_message: int,
        waiters: _Waiters,
        send_credit: Callable[[int, int], object],
        balance: Balance,
    ) -> None:
        self.account = Account(balance, waiters.parked)
        self.traffic = Traffic(total)
        self.unread = self.unread_bytes = 0
        self.is_held = False  # by a call that is putting the next message into its own memory
        self.is_discarding = False
        self._guard = guard
        self._time_slice = time_slice
        self._window = window
        self._max_message = max_message
        self._parked, self._wake = waiters.parked, waiters.wake
        self._send_credit = send_credit  # takes a count of messages and their cost
        self._credit_every = UNLIMITED
        self._inbox: list[Any] = []  # only its last `unread` entries count
        self._admitted_cost = 0  # of all that the peer has sent and not been credited for
        self._taken = self._taken_cost = 0  # of those, what the program has read
        self._open_messages = self._open_cost = 0  # of large ones that have begun and not ended
        self._is_open = self._peer_is_blocked = self._peer_has_finished = False

    def open(self, id: int, codec: _Decoding) -> None:
        """Messages may have arrived before this, since each side opens a queue by itself."""
        self._encoding = codec.usual_encoding
        self._decoders, self._explain = codec.decoders, codec.explain
        self._wants_views = codec.wants_views
        self._is_open, self.account.id = True, id
        self.account.review(False)

    def expect(self) -> None:
        """The program wants the next message, so that must come however full the listener is."""
        self.account.review(True)

    def peer_opened(self, capacity: int) -> None:
        if capacity:
            # With a small capacity the sender must hear of each message taken, or `send_nowait`
            # would find the queue full when it is not.
            self._credit_every = max(1, capacity >> 5)

    def peer_blocked(self) -> None:
        """The peer is out of credit, so return all that is owed without waiting for a batch."""
        self._peer_is_blocked = True
        if self._taken and not self.is_discarding:
            self._give_credit()

    def peer_finished(self) -> None:
        if self._open_messages:
            raise ProtocolError("it ended a queue in the middle of a message")
        self._peer_has_finished = True

    # Arriving.

    def _check_turn(self, size: int, encoding: int, may_be_open: int) -> None:
        if self._peer_has_finished or self._open_messages > may_be_open or encoding > _WITH_ARRAYS:
            _refuse("a message out of turn, or in an unknown encoding")
        if size > self._max_message:
            _refuse_size(size, self._max_message)
        if not self.account.covers(size):
            _refuse("more than its credit with the listener")

    def _fits(self, size: int, beside: int) -> bool:
        """One that is larger than the window fits alone, once this side has opened the queue."""
        spent = self._open_cost + (0 if self.is_discarding else beside)
        if spent + size + _BOOKKEEPING <= self._window:
            return True
        return not spent and (self._is_open or self.is_discarding or size <= self._window)

    def admit(self, size: int, encoding: int) -> None:
        """Check that the peer may send such a message, before anything is allocated for it."""
        self._check_turn(size, encoding, 0)
        if not self._fits(size, self._admitted_cost):
            _refuse("more than its credit")

    def needs_writable(self, encoding: int) -> bool:
        """Whether the program gets views of such a message, rather than a copy or a `bytes`."""
        return encoding == _WITH_ARRAYS or (encoding == _RAW and self._wants_views)

    def begin_large_message(self, size: int, encoding: int, by_reference: bool) -> None:
        """One that comes by reference needs no credit for its bytes, but must `take_room`."""
        if by_reference:
            self._check_turn(size, encoding, MAX_OPEN_MESSAGES - 1)
        else:
            self.admit(size, encoding)
            self._open_cost += size + _BOOKKEEPING
        self._open_messages += 1
        self.account.spend(size + _BOOKKEEPING)

    def take_room(self, size: int) -> bool:
        """Whether the window had room. If not, the next message that is taken returns credit."""
        if not self._fits(size, self._admitted_cost - self._taken_cost):
            self._peer_is_blocked = True
            return False
        self._open_cost += size + _BOOKKEEPING
        return True

    def end_large_message(self, size: int, had_room: bool) -> None:
        self._open_messages -= 1
        if had_room:
            self._open_cost -= size + _BOOKKEEPING

    def refund(self, size: int) -> None:
        """For a large message that was abandoned, as its sender does."""
        self.account.refund_peer(size + _BOOKKEEPING)

    def deliver_small(self, encoding: int, payload: bytes | bytearray, size: int) -> None:
        """A message that came in one frame, whose credit is spent only now that it counts."""
        self.account.spend(size + _BOOKKEEPING)
        self._put(encoding, payload, size)

    def deliver(self, encoding: int, payload: Sized) -> None:
        """A large message, whose credit was spent as it began."""
        self._put(encoding, payload, len(payload))

    def _put(self, encoding: int, payload: Sized, size: int) -> None:
        if self.is_discarding:
            self.account.release(size + _BOOKKEEPING)
            return
        # Most messages need no tuple, and so make no work for the garbage collector.
        is_usual = self._is_open and encoding == self._encoding
        self._inbox.append(payload if is_usual else (encoding, payload))
        self._admitted_cost += size + _BOOKKEEPING
        self.unread += 1
        self.unread_bytes += size
        self.traffic.add(1, size)
        if len(self._parked):  # compiled, that is quicker than its truth
            self._wake()

    # Taking.

    def take(self, can_wait: bool) -> Any:
        """The next message, decoded. EMPTY if there is none or, if `can_wait`, it must yield."""
        self._guard.check_thread()
        if not self.unread or self.is_held:
            if can_wait:
                self._time_slice.restart()  # the caller is about to wait
            self.account.review(True)
            return EMPTY
        if can_wait and self._time_slice.is_over():
            return EMPTY
        encoding, payload = self._encoding, self._pop_oldest()
        if type(payload) is tuple:
            encoding, payload = payload
        self._count_taken(len(payload))
        decode = self._decoders[encoding]
        if decode is type(payload):
            return payload
        try:
            return decode(payload)
        except Exception as error:
            raise_if_from_signal(error)
            raise self._explain(error) from None

    def take_quietly(self) -> Any:
        """As `take`, but EMPTY unless it can be done with no Python code run after the taking.

        That is for the main thread, where a signal handler could raise in any.
        """
        number = self.traffic.messages - self.unread
        if not self._is_next_quiet():
            return EMPTY
        payload, decode = self._inbox[-self.unread], self._decoders[self._encoding]
        try:
            item = payload if decode is type(payload) else decode(payload)
        except Exception as error:
            raise_if_from_signal(error)
            return EMPTY  # `take` explains it
        if number != self.traffic.messages - self.unread or not self._is_next_quiet():
            return EMPTY  # a signal handler has used the queue meanwhile
        self._count_taken(len(self._pop_oldest()))
        return item

    def _is_next_quiet(self) -> bool:
        if not self.unread or self.is_held:
            return False
        payload = self._inbox[-self.unread]
        if type(payload) is tuple:
            return False
        cost = len(payload) + _BOOKKEEPING
        return not self._owes_credit(1, cost) and self.account.can_release_quietly(cost)

    def oldest(self) -> tuple[int, Any]:
        """The encoding and payload of the next message, which stays."""
        entry = self._inbox[len(self._inbox) - self.unread]
        return entry if type(entry) is tuple else (self._encoding, entry)

    def replace_oldest(self, encoding: int, payload: Sized) -> None:
        assert len(payload) == len(self.oldest()[1])
        self._inbox[len(self._inbox) - self.unread] = encoding, payload

    def drop_oldest(self) -> None:
        size = len(self.oldest()[1])
        self._pop_oldest()
        self._count_taken(size)

    def _pop_oldest(self) -> Any:
        """There must be one."""
        oldest = len(self._inbox) - self.unread
        payload = _take_out(self._inbox, oldest)  # noqa: F821
        self.unread -= 1
        if oldest >= max(64, self.unread):
            del self._inbox[: oldest + 1]
        return payload

    def _count_taken(self, size: int) -> None:
        self.unread_bytes -= size
        self._taken += 1
        self._taken_cost += size + _BOOKKEEPING
        if self._owes_credit(0, 0):
            self._give_credit()
        self.account.release(size + _BOOKKEEPING)

    def _owes_credit(self, more: int, cost: int) -> bool:
        """Whether it is time to return credit, once `more` messages of that cost are taken."""
        return (
            self._peer_is_blocked
            or self._taken + more >= self._credit_every
            or self._taken_cost + cost >= self._window >> 2
        )

    def _give_credit(self) -> None:
        count, cost = self._taken, self._taken_cost
        self._admitted_cost -= cost
        self._taken = self._taken_cost = 0
        self._peer_is_blocked = False
        self._send_credit(count, cost)

    def discard(self) -> None:
        """Drop what is unread, and all that arrives from now on."""
        cost = self.unread_bytes + self.unread * _BOOKKEEPING
        self.is_discarding = True
        self._inbox = []
        self.unread = self.unread_bytes = self.account.id = 0
        self.account.release(cost)


# Apart from the checks, so that those are small enough to be inlined.


def _refuse(what: str) -> None:
    raise ProtocolError(f"it sent {what}")


def _refuse_size(size: int, max_message: int) -> None:
    _refuse(f"{size} bytes, and max_message is {max_message}")
