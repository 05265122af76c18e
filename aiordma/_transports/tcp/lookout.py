"""Noticing that the peer's host has gone silent, without taking a busy peer for a dead one.

The kernel probes a socket only while that has nothing to send, and its timeout for the rest would
also end one whose peer is slow to read. So a second socket, the *watch socket*, stays idle. A
connection may have none, or lose it to a proxy. A timer then checks while bytes are unacknowledged.
"""

import socket
from collections.abc import Callable
from contextlib import suppress

from ..._base.errors import Error, LoopEnded
from ..._base.interruptions import raise_if_from_signal
from ..._loop import Driver, Flag, Stop, is_cancellation, nothing
from .. import sockets
from ..stream import SocketStream
from .pipe import Pipe

_CHECK_SECONDS = 0.5


class Lookout:
    """One link's. It also notices the end of the loop, by a task that is then cancelled.

    Args:
        lost: Called when the host is dead, or the loop is ending.
        hung_up: Called when the watch socket was closed, by the peer or by something in between.
    """

    def __init__(
        self,
        driver: Driver,
        pipe: Pipe,
        frames: socket.socket,
        watch: socket.socket | None,
        timeout: float,
        lost: Callable[[Exception], object],
        hung_up: Callable[[], object],
    ) -> None:
        self._pipe, pipe.reports_next_send = pipe, watch is None
        self._driver, self._frames, self._limit = driver, frames, sockets.silence_limit(timeout)
        self._lost, self._hung_up = lost, hung_up
        self._watch = None if watch is None else SocketStream(driver, watch)
        self._stop_task: Stop = nothing
        self._stop_timer: Stop = nothing
        self._is_closed = self._was_unanswered = False
        sockets.notice_silence(frames, timeout, idle=False)
        if self._watch is not None:
            self._watch.notice_silence(timeout, idle=True)

    def start(self) -> None:
        self._stop_task = self._driver.spawn(self._run)

    def beat(self) -> None:
        """Show a proxy that the watch socket is in use.

        Call it only on hearing from the peer, since sending starts the kernel's timeout afresh.
        """
        if self._watch is not None:
            try:
                self._watch.socket.send(b"\0", socket.MSG_NOSIGNAL)
            except OSError as error:  # `_run` learns of an end
                raise_if_from_signal(error)

    async def _run(self) -> None:
        try:
            if self._watch is not None:
                await self._follow(self._watch)
            with suppress(Error):  # the connection has been interrupted
                await Flag(self._driver).wait()
        except BaseException as error:
            if is_cancellation(error) and not self._is_closed:
                self._lost(LoopEnded())
            raise

    async def _follow(self, watch: SocketStream) -> None:
        cause: OSError = ConnectionResetError()
        try:
            while await watch.receive():
                await self._driver.pause()
        except OSError as error:
            raise_if_from_signal(error)
            cause = error.with_traceback(None)
        except Error:
            return
        if self._is_closed:
            return
        self._watch = None
        watch.abort()
        self.check_later()
        if isinstance(cause, ConnectionError):
            self._hung_up()
        elif sockets.tcp_info(self._frames).silence >= self._limit / 2:
            self._lost(cause)

    def check_later(self) -> None:
        """With no watch socket, the pipe has this called at the first send after a rest."""
        self._stop_timer = self._driver.call_later(_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        info = sockets.tcp_info(self._frames)
        # At two checks running, since a full window is probed rarely, and the answer takes a while.
        is_dead = info.is_unanswered and self._was_unanswered and info.silence >= self._limit
        self._was_unanswered = info.is_unanswered
        if is_dead:
            self._lost(TimeoutError())
        elif sockets.unacknowledged(self._frames):
            self.check_later()
        else:
            self._pipe.reports_next_send = True

    def close(self) -> None:
        self._is_closed = True
        self._stop_timer()
        self._stop_task()
        if self._watch is not None:
            self._watch.abort()
            self._watch = None
