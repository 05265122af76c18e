"""A connection's queues, and pairing each with the peer's of the same name.

Each side numbers the queues that it opens, and its frames carry its own numbers, so opening needs
no round trip. A closed name can be used again: the n-th opening here pairs with the n-th there.
"""

import itertools
from collections import deque
from collections.abc import Callable
from numbers import Integral
from typing import Any

from .._base.errors import BrokenError, EndOfQueue, Error, ProtocolError, with_cause
from .._base.hooks import Hooks
from .._base.log import printable
from .._base.raw import keep_freed_memory
from .._base.types import type_name
from .._memory.blocks import BlockCache
from .._protocol.frames import NUMBER, Frame
from .._protocol.inflow import Inflow
from .._protocol.states import State
from .._session.session import Session
from .._session.shares import Share
from .codec import Codec
from .queue import Queue
from .receiver import Receiver
from .sender import Sender
from .ties import TieRules

MAX_NAME_BYTES = 1024


class Pair:
    """The two sides' queues of one name, from when either opens it until both have closed it."""

    def __init__(self, session: Session, blocks: BlockCache, name: str) -> None:
        self.name = name
        self.sender = Sender(session)
        self.receiver = Receiver(session, blocks)
        self.closed_here = self.closed_there = False


class QueueTable:
    """Opens queues for `Connection.queue`, and finds the one that a peer's frame is about.

    It holds each side to `max_queues`, and ends every queue when the connection ends.
    """

    def __init__(self, session: Session) -> None:
        keep_freed_memory()  # tunes glibc's malloc, for the whole process
        self._session = session
        self._ids = itertools.count(1)
        self._open_here: dict[str, Queue[Any]] = {}
        self._unpaired: dict[str, deque[Pair]] = {}  # for a name, all opened by the same side
        self._by_peer_id: dict[int, Pair] = {}
        self._opened_here = self._opened_there = 0
        self.pairs: set[Pair] = set()
        self.on_freed: dict[Receiver, Callable[[], object]] = {}  # see `addons.when_freed`
        self.flows: dict[int, Inflow] = {}  # by the peer's id, for the parser
        self.blocks = BlockCache(session.driver)
        self.ties = TieRules(session.limits.max_message, self.blocks.for_good)
        session.on_stop.append(self._stopped)
        session.on_fork.append(self._forked)
        session.when_freed(self._freed)

    def open(self, name: str, kind: Any, capacity: int | None, hooks: Hooks) -> Queue[Any]:
        session = self._session
        if not isinstance(name, str):
            raise TypeError(f"a queue's name is a string, not {type(name).__name__}")
        if capacity is not None:
            is_whole = isinstance(capacity, Integral) and not isinstance(capacity, bool)
            if not (is_whole and 0 < capacity < 1 << 62):
                raise ValueError(
                    f"capacity must be a whole number from 1, or None, not {capacity!r}"
                )
            capacity = int(capacity)
        if session.closed_here:
            session.check()
        if (queue := self._open_here.get(name)) is not None:
            return _same_queue(queue, kind, capacity, hooks)
        session.driver.check_thread()
        encoded_name = name.encode(errors="surrogatepass")
        if len(encoded_name) > MAX_NAME_BYTES:
            raise ValueError(f"a queue's name may have {MAX_NAME_BYTES} bytes at most")
        if self._opened_here >= session.limits.max_queues:
            raise with_cause(
                Error,
                f"cannot open queue {name!r}",
                f"max_queues is {session.limits.max_queues}. "
                "A queue counts until both sides have closed it",
            )
        codec = Codec(name, kind, session.same_long_double, hooks, self.ties)
        with session.guard:
            return self._open(name, encoded_name, kind, capacity, codec)

    def _open(
        self, name: str, encoded_name: bytes, kind: Any, capacity: int | None, codec: Codec
    ) -> Queue[Any]:
        session = self._session
        pair = self._pair(name, here=True)
        self._opened_here += 1
        id = next(self._ids)
        pair.sender.open(id, encoded_name, codec, capacity)
        pair.receiver.open(id, codec)  # second, since it may send frames that need the OPEN

        def closed() -> None:
            del self._open_here[name]
            pair.closed_here = True
            if session.share is not None:
                session.share.absorb(pair.receiver.flow.account)
            self._forget_if_closed(pair)

        self._open_here[name] = Queue(
            name, kind, capacity, codec, session, pair.sender, pair.receiver, closed
        )
        return self._open_here[name]

    def _pair(self, name: str, *, here: bool) -> Pair:
        unpaired = self._unpaired.setdefault(name, deque())
        # If the other side opened this name first, join its oldest opening.
        if unpaired and unpaired[0].sender.flow.is_open_at_peer == here:
            pair = unpaired.popleft()
            if not unpaired:
                del self._unpaired[name]
            return pair
        unpaired.append(pair := Pair(self._session, self.blocks, name))
        self.pairs.add(pair)
        if self._session.error is not None:
            self._stop(pair)
        return pair

    def _forget_if_closed(self, pair: Pair) -> None:
        if pair.closed_here and pair.closed_there:
            self.pairs.remove(pair)
            self._opened_here -= 1
            self._opened_there -= 1
            if (callback := self.on_freed.pop(pair.receiver, None)) is not None:
                callback()

    def peer_opened(self, frame: Frame) -> None:
        if self._opened_there >= self._session.limits.max_queues:
            raise ProtocolError("it opened more than max_queues queues")
        if frame.id in self.flows or len(frame.payload) > MAX_NAME_BYTES:
            raise ProtocolError("it opened a queue twice, or with too long a name")
        pair = self._pair(frame.payload.decode(errors="surrogatepass"), here=False)
        self._opened_there += 1
        self._by_peer_id[frame.id] = pair
        self.flows[frame.id] = pair.receiver.flow
        pair.receiver.flow.peer_opened(frame.value)
        pair.sender.peer_opened()

    def of_peer(self, id: int) -> Pair:
        if (pair := self._by_peer_id.get(id)) is None:
            raise ProtocolError("it used a queue that it has not opened")
        return pair

    def credited(self, frame: Frame) -> None:
        (count,) = NUMBER.unpack(frame.payload)
        self.of_peer(frame.id).sender.credited(count, frame.value)

    def asked(self, frame: Frame) -> None:
        account = self.of_peer(frame.id).receiver.flow.account
        self._share().asked(frame, account, self.flows.values())

    def allowed(self, frame: Frame) -> None:
        account = self.of_peer(frame.id).sender.flow.account if frame.id else None
        self._session.allowance.allowed(frame, account)

    def returned(self, frame: Frame) -> None:
        self._share().returned(frame)

    def _share(self) -> Share:
        if self._session.share is None:
            raise ProtocolError("it took this side for a listener")
        return self._session.share

    def peer_finished(self, frame: Frame) -> None:
        pair = self.of_peer(frame.id)
        pair.receiver.flow.peer_finished()
        name = repr(printable(pair.name))
        if frame.flag:
            pair.receiver.end(BrokenError(f"the peer left queue {name} by an exception"))
        else:
            pair.receiver.end(EndOfQueue(f"the peer has finished queue {name}"))

    def peer_closed(self, frame: Frame) -> None:
        self.peer_finished(frame)
        pair = self._by_peer_id.pop(frame.id)
        del self.flows[frame.id]
        pair.closed_there = True
        unread = BrokenError(f"the peer closed queue {printable(pair.name)!r}, and no longer reads")
        pair.sender.error = pair.sender.error or unread
        pair.sender.fail_waiting(unread)
        self._session.allowance.absorb(pair.sender.flow.account)
        self._forget_if_closed(pair)

    def has_unconfirmed(self) -> bool:
        return any(p.sender.flow.unacknowledged and not p.closed_there for p in self.pairs)

    def _stopped(self, error: Error) -> None:
        for pair in self.pairs:
            self._stop(pair)

    def _stop(self, pair: Pair) -> None:
        session = self._session
        assert session.error is not None and session.receive_error is not None
        if not pair.closed_here:
            pair.sender.fail(session.error)
            (pair.receiver.close if session.closed_here else pair.receiver.end)(
                session.receive_error
            )
        elif session.closed_here and session.state is State.OPEN:
            pair.sender.connection_closing()

    def _forked(self) -> None:
        assert self._session.error is not None
        for pair in self.pairs:
            pair.sender.forked(self._session.error)
            pair.receiver.forked(self._session.error)

    def _freed(self) -> None:
        for pair in self.pairs:
            pair.receiver.assembler.free()
        if (share := self._session.share) is not None:
            share.close([pair.receiver.flow.account for pair in self.pairs])
        self.on_freed.clear()
        self.blocks.close()


def _same_queue(queue: Queue[Any], kind: Any, capacity: int | None, hooks: Hooks) -> Queue[Any]:
    if kind != queue._kind:
        raise TypeError(
            f"queue {queue._name!r} is open for {type_name(queue._kind)}, not {type_name(kind)}"
        )
    if capacity not in (None, queue.capacity):
        raise ValueError(
            f"queue {queue._name!r} is open with capacity {queue.capacity}, not {capacity}"
        )
    for name in ("enc_hook", "dec_hook"):
        if getattr(hooks, name) not in (None, getattr(queue._codec.hooks, name)):
            raise ValueError(f"queue {queue._name!r} is open, and not with this {name}")
    return queue
