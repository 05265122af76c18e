"""The queues that streams and large payloads have to themselves, within `max_queues`.

One side opens such a queue and announces its number, and the other joins or refuses it. It counts
until both have closed it. When none is free, each waits its turn. The last one is only for
joining a payload's, which needs nothing else to end. So the two sides never wait for each other.
"""

import random
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import aiordma

from .._connection import addons
from .._loop import Changes, Semaphore
from ._errors import Unavailable
from ._payload import PayloadType

_LEFT_BY_STREAMS = 2  # what a large payload needs: its own, and the last
_UNWANTED = PayloadType(bytes, "a payload that is refused")
_tokens = random.SystemRandom()  # both ends may pick, and a program may seed `random`


class OwnQueues:
    """Those of one connection, which all its clients and services share."""

    def __init__(self, conn: aiordma.Connection) -> None:
        self.changes = Changes()
        self._conn = conn
        self._freed_soon: set[aiordma.Queue[Any]] = set()  # payloads', and streams' once closed
        self._line, self._line_for_last = Semaphore(1), Semaphore(1)
        self._waiting = 0  # in either line
        self._to_refuse: deque[int] = deque(maxlen=addons.max_queues(conn))
        self._is_refusing = False

    @staticmethod
    def of(conn: aiordma.Connection) -> "OwnQueues":
        if conn not in _by_connection or (queues := _by_connection[conn]()) is None:
            _by_connection[conn] = ref(queues := OwnQueues(conn))
        return queues

    @property
    def has_room(self) -> bool:
        """Whether `open` would not wait."""
        return not self._waiting and addons.free_queues(self._conn) > 1

    async def open(
        self, payload: PayloadType, unless: Callable[[], object], *, is_stream: bool = False
    ) -> tuple[int, aiordma.Queue[Any]]:
        """A new queue and its number, which must be announced. It waits no more once `unless()`."""
        if not self.has_room:
            await self._wait_in(self._line, 2, unless)
        self._check_room(2, payload, is_stream)
        token = _tokens.getrandbits(62) + 1
        return token, self._open(token, payload, is_stream)

    async def join(
        self, token: int, payload: PayloadType, *, stream_capacity: int | None = None
    ) -> aiordma.Queue[Any]:
        """The queue that the peer has announced. If it raises, that is refused."""
        is_stream = stream_capacity is not None
        line, needed = (self._line, 2) if is_stream else (self._line_for_last, 1)
        try:
            if self._waiting or addons.free_queues(self._conn) < needed:
                await self._wait_in(line, needed, lambda: False)
            self._check_room(needed, payload, is_stream)
            return self._open(token, payload, is_stream, stream_capacity)
        except BaseException:
            self.refuse(token)
            raise

    async def receive(self, token: int, payload: PayloadType, *, was_asked: bool = False) -> Any:
        async with await self.join(token, payload) as queue:
            if was_asked:
                await queue.send_eof()
            try:
                return await queue.recv()
            except aiordma.MessageError as error:
                raise payload.misfit(error) from None

    def refuse(self, token: int) -> None:
        """Stop the peer, and free the queue. That means opening it, so it may be put off."""
        self._to_refuse.append(token)
        self._catch_up()

    def close(self, queue: aiordma.Queue[Any]) -> None:
        if addons.is_open(queue):
            self._freed_soon.add(queue)
            addons.close_now(queue)

    async def _wait_in(self, line: Semaphore, needed: int, unless: Callable[[], object]) -> None:
        conn = self._conn

        def is_over() -> object:
            is_of_use = self._freed_soon and conn.is_connected
            return addons.free_queues(conn) >= needed or not is_of_use or unless()

        self._waiting += 1
        try:
            async with line:
                await self.changes.until(is_over)
        finally:
            self._waiting -= 1

    def _check_room(self, needed: int, payload: PayloadType, is_stream: bool) -> None:
        conn, free = self._conn, addons.free_queues(self._conn)
        if free < needed or (is_stream and free + len(self._freed_soon) <= _LEFT_BY_STREAMS):
            raise Unavailable(
                f"no queue is free for {payload.what}: max_queues is {addons.max_queues(conn)}; "
                "raise it on both sides"
            )

    def _open(
        self, token: int, payload: PayloadType, is_stream: bool, capacity: int | None = None
    ) -> aiordma.Queue[Any]:
        hooks = payload.hooks
        queue = self._conn.queue(
            f"aiordma.rpc.{token:x}",
            payload.kind,
            capacity=capacity,
            enc_hook=hooks.enc_hook,
            dec_hook=hooks.dec_hook,
        )
        addons.when_freed(self._conn, queue, partial(self._freed, queue))
        if not is_stream:
            self._freed_soon.add(queue)
        return queue

    def _freed(self, queue: aiordma.Queue[Any]) -> None:
        self._freed_soon.discard(queue)
        if self._to_refuse:
            self._catch_up()
        self.changes.announce()

    def _catch_up(self) -> None:
        if self._is_refusing:  # closing one can free it at once, which leads back here
            return
        self._is_refusing = True
        try:
            while self._to_refuse and addons.free_queues(self._conn):
                with suppress(aiordma.Error, TypeError):  # the peer may have used a number twice
                    self.close(self._open(self._to_refuse.popleft(), _UNWANTED, False))
        finally:
            self._is_refusing = False


# Weak on both sides, since each can reach the other.
_by_connection: WeakKeyDictionary[aiordma.Connection, ref[OwnQueues]] = WeakKeyDictionary()
