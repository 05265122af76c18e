"""Frames on the stream that the program handed to `upgrade`."""

from functools import partial

from .._loop import Stop, nothing
from .._protocol.frames import Part
from .handshake import Handshake
from .link import PARTLY, REFUSED, Link, LinkStatistics, Sink

_READ_AFTER_FAILURE_SECONDS = 1.0


class StreamLink(Link):
    """The "tcp" link after `upgrade`.

    Only a task can write to such a stream. So `try_send` copies the frames and returns PARTLY, and
    a background task sends them and then calls `Sink.writable`.
    """

    max_piece = 1 << 18
    deferred = True

    def __init__(self, handshake: Handshake) -> None:
        self._driver = handshake.driver
        self._stream = handshake.stream
        self._leftover = handshake.leftover()
        self._unsent = bytearray()
        self._has_work = self._driver.waiters()
        self._stop_writing: Stop = nothing
        self._wakeups = 0
        self._stream.notice_silence(handshake.config.peer_timeout, idle=False)

    def start(self, sink: Sink) -> None:
        self._sink = sink
        self._stop_writing = self._driver.spawn(self._write)
        self._stream.read_in_background(self._received, sink.link_lost)
        try:
            sink.parser.feed(self._leftover)
        except Exception as error:
            sink.link_lost(error)

    def _received(self, data: bytes) -> None:
        self._wakeups += 1
        self._sink.parser.recheck()
        self._sink.parser.feed(data)

    def try_send(self, *parts: Part) -> int:
        if len(self._unsent) >= self.max_piece or self._stream.closed:
            return REFUSED
        for part in parts:
            self._unsent += part
        self.sends_accepted += 1
        self._has_work.wake()
        return PARTLY

    async def _write(self) -> None:
        while not self._stream.closed:
            while not self._unsent:
                await self._has_work.wait()
            data, self._unsent = bytes(self._unsent), bytearray()
            accepted = self.sends_accepted
            try:
                await self._stream.send(data)
            except Exception as error:
                # The reader usually reports it first, after delivering what had arrived.
                report = partial(self._sink.link_lost, error)
                self._stop_writing = self._driver.call_later(_READ_AFTER_FAILURE_SECONDS, report)
                return
            self.sends_finished = accepted
            if not self._stream.closed:
                self._sink.writable()

    def drained(self) -> int:
        return self._stream.drain.count()

    def statistics(self) -> LinkStatistics:
        return LinkStatistics(wakeups=self._wakeups)

    def abort(self) -> None:
        self._stop_writing()
        self._stream.abort()
