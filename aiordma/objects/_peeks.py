"""Short gets, whose bytes come back in a message. They need no grant, and one round trip."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

import aiordma

from .._connection import addons
from .._loop import Semaphore, Signal
from . import _wire
from ._errors import TooShort, changed_error
from ._store import ObjectInfo, Store, checked_key, length_of_range

_ROOM_FOR_THE_REST = 64  # bytes of a `Peeked` beside its data
_WAITING_AT_ONCE = 8  # for a disk, on one connection


class Peeker:
    """The client's side, for one connection. A task of its own hands out the answers."""

    def __init__(self, conn: aiordma.Connection) -> None:
        self.most = max(0, min(_wire.MOST_PEEKED, addons.max_message(conn) - _ROOM_FOR_THE_REST))
        self._queue = _wire.peeks(conn)
        self._driver = addons.driver_of(conn)
        self._ids = itertools.count()
        self._waiting: dict[int, tuple[Signal, list[bytearray]]] = {}
        self._has_ended = False
        self._driver.on_interrupt.append(lambda _: self._end())
        self._driver.spawn(self._read)

    async def peek(self, get: _wire.Get, most: int) -> bytearray | None:
        """None if an ordinary get must do it, or say why not."""
        if self._has_ended:
            return None
        answered, answers = self._waiting[id := next(self._ids)] = (
            self._driver.signal(),
            list[bytearray](),
        )
        try:
            await self._queue.send(_wire.Peek(id, get, most))
            await answered.wait()
        except aiordma.Error:
            pass
        finally:
            del self._waiting[id]
        return answers[0] if answers else None

    async def _read(self) -> None:
        try:
            with suppress(aiordma.Error):
                while isinstance(answer := await self._queue.recv(), _wire.Peeked):
                    if (waiting := self._waiting.get(answer.id)) is not None:
                        waiting[1].extend(() if answer.data is None else [answer.data])
                        waiting[0].set()
                    answer = waiting = None
        finally:
            self._end()

    def _end(self) -> None:
        self._has_ended = True
        for answered, _ in self._waiting.values():
            answered.set()


async def answer_peeks(conn: aiordma.Connection, store: Store, is_open: Callable[[], bool]) -> None:
    """The server's side. It returns when the connection ends."""
    places = Semaphore(_WAITING_AT_ONCE)

    async def answer_later(queue: aiordma.Queue[Any], peek: _wire.Peek) -> None:
        data: Any = None
        try:
            with suppress(aiordma.Error, OSError):
                data = await store.peek(peek.get.key, partial(_pick, peek))
            with suppress(aiordma.Error):
                await queue.send(_wire.Peeked(peek.id, data))
        finally:
            places.release()

    async with anyio.create_task_group() as tasks:
        with suppress(aiordma.Error):
            async with _wire.peeks(conn) as queue:
                while isinstance(peek := await queue.recv(), _wire.Peek):
                    data: Any = None
                    try:
                        if is_open():
                            key = checked_key(peek.get.key)
                            data = store.peek_at_once(key, partial(_pick, peek))
                            if data is None:
                                await places.acquire()
                                tasks.start_soon(answer_later, queue, peek)
                                continue
                    except aiordma.Error:
                        pass
                    await queue.send(_wire.Peeked(peek.id, data))


def _pick(peek: _wire.Peek, info: ObjectInfo) -> tuple[int, int]:
    get = peek.get
    if get.version not in (None, info.version):
        raise changed_error()
    length = length_of_range(info, get.offset, get.length)
    if length > min(peek.most, _wire.MOST_PEEKED):
        raise TooShort
    return get.offset, length
