"""Sending a message at once, and the credit that allows it. `_queues/` decides about waiting."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

from .._base import survey
from .._base.errors import ProtocolError
from .._base.guard import Guard
from .._base.interruptions import raise_if_from_signal
from .._base.rules import Rule
from .._base.time_slice import TimeSlice
from . import framing
from .credit import UNLIMITED, Account, Balance, Traffic
from .frames import BOOKKEEPING, COUNTS, HEADER, OVERHEAD, RAW, Encoded, Part, Scattered, Snapshot

_BOOKKEEPING, _HEADER_SIZE, _OVERHEAD, _RAW = BOOKKEEPING, HEADER.size, OVERHEAD, RAW  # C integers
_REFUSED, _SENT, _PARTLY = 0, 1, 2  # from `Link.try_send`
_MAX_PARTS = 500  # in one frame: sendmsg takes 1,024
# On a link that may take only part of a frame, which then has to be retracted.
_WORTH_TRYING = 1 << 14
# Copying a message this small into its frame is quicker than passing three parts.
_JOIN_UP_TO = 2048


class _Link(Protocol):
    """A transport's `Link`."""

    all_or_nothing: bool
    deferred: bool

    @property
    def max_whole(self) -> int: ...
    def try_send(self, *parts: Part) -> int: ...
    def could_take(self, nbytes: int) -> bool: ...
    def retract(self) -> None: ...


class _Encoding(Protocol):
    """A queue's `Codec`."""

    encoding: int  # of a message that is a plain `bytes`
    encode: Callable[[Any], Encoded]
    encode_into: Callable[..., None]
    plain_class: Any
    rule: Rule | None
    is_flat: bool
    takes_any_class: bool


class FastPath:
    """The way straight to a connection's link, past its outbox. All its queues share it.

    The outbox keeps it closed while any frame waits there, so nothing overtakes.
    """

    def __init__(self, guard: Guard, link: _Link) -> None:
        self.is_open = True
        self.guard = guard
        self.could_take = link.could_take
        self.largest_joined = _JOIN_UP_TO if link.all_or_nothing else _WORTH_TRYING
        self.spare_frame: bytearray | None = None
        self._try_send, self._retract = link.try_send, link.retract
        self._deferred, self._all_or_nothing = link.deferred, link.all_or_nothing
        self.take_sizes_of(link)

    def take_sizes_of(self, link: _Link) -> None:
        # A link that sends only on a later loop iteration would let `send` return too early.
        self.largest_tried = (
            link.max_whole if link.all_or_nothing else -1 if link.deferred else _WORTH_TRYING
        )

    def set_open(self, is_open: bool) -> None:
        self.is_open = is_open

    def sent_at_once(self, *parts: Part) -> bool:
        """Whether the link has taken all these frames. If not, it has none."""
        return self.is_open and self._all_or_nothing and self.send(parts)

    def offer(self, frames: bytes, /) -> int:
        """What the link's `try_send` makes of them, unless others wait."""
        return self._attempt((frames,), False) if self.is_open else _REFUSED

    def send(self, parts: tuple[Part, ...]) -> bool:
        """Give the link all of one frame, or in effect none of it."""
        outcome = self._attempt(parts, not self._deferred)
        return outcome == _SENT or (outcome == _PARTLY and self._deferred)

    def _attempt(self, parts: tuple[Part, ...], retracts: bool) -> int:
        has_raised = True
        try:
            outcome = self._try_send(*parts)
            if outcome == _PARTLY and retracts:
                self._retract()
            has_raised = False
        finally:  # compiled, an `except` costs time even when nothing is raised
            if has_raised and (error := sys.exception()) is not None:
                self.guard.notice(error)  # nobody knows how much the link took
        return outcome


class Outflow:
    """The sending half of one queue: its credit, and sending a message at once.

    `Queue` offers every item here first. What cannot go at once goes to the queue's `Sender`, to
    wait. `may_send` is the one test for going at once, and `has_credit` the one test of credit.
    """

    def __init__(
        self,
        path: FastPath,
        time_slice: TimeSlice,
        total: Traffic,
        window: int,
        max_message: int,
        balance: Balance,
    ) -> None:
        self.account = Account(balance)
        self.traffic = Traffic(total)
        self.id = 0  # until this side opens the queue
        self.is_open_at_peer = False
        self.unacknowledged = self._unacknowledged_cost = 0
        self.waits_from = UNLIMITED  # a message of this size is not tried at once if it can wait
        self._path = path
        self._time_slice = time_slice
        self._window = window
        self._max_message = max_message
        self._is_blocked = True  # messages wait ahead of a new one, or the queue takes no more

    def open(self, id: int, codec: _Encoding, capacity: int | None) -> None:
        self.id = self.account.id = id
        self._capacity = capacity or UNLIMITED
        self._encoding, self._encode = codec.encoding, codec.encode
        self._plain_class, self._encode_into = codec.plain_class, codec.encode_into
        self._rule, self._is_flat = codec.rule, codec.is_flat
        self._takes_any_class = codec.takes_any_class

    def peer_opened(self) -> None:
        self.is_open_at_peer = True

    def set_blocked(self, is_blocked: bool) -> None:
        self._is_blocked = is_blocked

    # Credit.

    def has_place(self) -> bool:
        """Whether `capacity` allows another message."""
        return self.unacknowledged < self._capacity

    def has_credit(self, size: int) -> bool:
        return self.has_room(size) and self.account.covers(size)

    def has_room(self, size: int) -> bool:
        """In the queue's window."""
        if self.has_place() and self._unacknowledged_cost + size + _BOOKKEEPING <= self._window:
            return True
        # One larger than the window may go alone, once the peer has shown that it wants the queue.
        return self.unacknowledged == 0 and (self.is_open_at_peer or size <= self._window)

    def charge(self, count: int, size: int) -> None:
        """Spend credit on `count` messages of `size` bytes in all. Negative values refund it."""
        cost = size + count * _BOOKKEEPING
        self.unacknowledged += count
        self._unacknowledged_cost += cost
        self.traffic.add(count, size)
        if count > 0:
            self.account.spend(cost)
        else:
            self.account.refund(-cost)

    def credit(self, count: int, cost: int) -> None:
        """The peer reports having read `count` messages."""
        if count > self.unacknowledged or cost > self._unacknowledged_cost:
            raise ProtocolError("it returned more credit than was spent")
        self.unacknowledged -= count
        self._unacknowledged_cost -= cost

    # Sending at once.

    def may_send(self, size: int, can_wait: bool) -> bool:
        """Whether to try the link now. One that `can_wait` leaves doubtful cases to waiting."""
        if self._is_blocked or not self._path.is_open or size > self._max_message:
            return False
        if not self.has_credit(size):
            return False
        if can_wait:
            is_small = size <= self._path.largest_tried and size < self.waits_from
            return is_small and not self._time_slice.is_over()
        return size <= self._path.largest_tried or (size >> 31 == 0 and self._path.could_take(size))

    # Two methods, since Python calls one of a single argument fastest.

    def offer(self, item: Any) -> Encoded | None:
        """Encode `item`, and send it at once if that may be. Returns the message if it was not."""
        return self._offer(item, True)

    def offer_nowait(self, item: Any) -> Encoded | None:
        """As `offer`, for a caller that cannot wait."""
        return self._offer(item, False)

    def _offer(self, item: Any, can_wait: bool) -> Encoded | None:
        self._path.guard.check_thread()
        if type(item) is bytes and self._encoding == _RAW:
            return None if self._send_bytes(item, can_wait) else item
        if type(item) is not self._plain_class and type(item) is Snapshot:
            return None if self.send_at_once(item.message, can_wait) else item.freeze()
        may_be_plain = type(item) is self._plain_class or self._takes_any_class
        frame = self._encode_in_frame(item) if may_be_plain else None
        if frame is None:
            message = self._encode(item)  # the slower way, which also says why an item is unfit
        elif (size := len(frame) - _HEADER_SIZE) <= self._path.largest_joined:
            return self._offer_frame(frame, size, can_wait)
        else:
            del frame[:_HEADER_SIZE]
            message = Scattered(self._encoding, size, [frame])
        return None if self.send_at_once(message, can_wait) else message

    def send_at_once(self, message: Encoded, can_wait: bool) -> bool:
        if isinstance(message, bytes):
            return self._send_bytes(message, can_wait)
        return not message.on_gpu and self._send_sized(message, message.size, can_wait)

    def _send_bytes(self, message: bytes, can_wait: bool) -> bool:
        return self._send_sized(message, len(message), can_wait)

    def _send_sized(self, message: Encoded, size: int, can_wait: bool) -> bool:
        if not (self.may_send(size, can_wait) and self._path.send(self._frame(message, size))):
            return False
        self.charge(1, size)
        return True

    def _encode_in_frame(self, item: Any) -> bytearray | None:
        """Encode an item with no arrays behind room for a header, to save a copy and a buffer."""
        try:
            if self._is_flat or survey.is_plain(item, self._rule, self._max_message):
                frame = self._path.spare_frame or bytearray(_OVERHEAD)
                self._path.spare_frame = None  # encoding can run the program's code, which may send
                self._encode_into(item, frame, _HEADER_SIZE)
                return frame
        except Exception as error:
            raise_if_from_signal(error)
        return None

    def _offer_frame(self, frame: bytearray, size: int, can_wait: bool) -> bytes | None:
        framing.finish_frame(frame, self._encoding, self.id)
        if not (self.may_send(size, can_wait) and self._path.send((frame,))):
            return framing.payload_of(frame)
        self.charge(1, size)
        self._path.spare_frame = frame
        return None

    # Frames.

    def frame(self, message: Encoded) -> tuple[Part, ...]:
        """The parts of the one frame that carries all of `message`."""
        return self._frame(message, len(message) if isinstance(message, bytes) else message.size)

    def _frame(self, message: Encoded, size: int) -> tuple[Part, ...]:
        is_joined = size <= self._path.largest_joined
        if isinstance(message, bytes):
            encoding = self._encoding
        else:
            encoding, parts = message.encoding, message.parts
            if not is_joined and len(parts) <= _MAX_PARTS:
                return framing.header_of(size, encoding, self.id), *parts, COUNTS
            message = b"".join(parts)
        if is_joined:
            return (framing.frame_of(message, encoding, self.id),)
        return framing.header_of(size, encoding, self.id), message, COUNTS

    def frame_and_charge(
        self, messages: list[Encoded], start: int, room: int
    ) -> tuple[bytes, int, int]:
        """Frame as many from `start` as credit and `room` allow. Returns (frames, count, bytes)."""
        end, total = start, 0
        while end < len(messages) and isinstance(message := messages[end], bytes):
            size = len(message)
            room -= size + _OVERHEAD
            if room < 0 or not self.has_credit(size):
                break
            self.charge(1, size)
            total += size
            end += 1
        frames = framing.frames_of(messages, start, end, total, self._encoding, self.id)
        return frames, end - start, total
