"""How long one call waits: for a version to exist, and then for its bytes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import anyio

import aiordma

from .._base.timeouts import checked_timeout
from .._connection.stalls import when_stalled
from .._loop import Stop
from ._link import Contact, Link

_SECONDS_TO_ASK = 0.1  # so that even a timeout of 0 hears whether there is anything new


class Patience:
    """Giving up costs nothing before the first byte, but afterwards leaves the state half new.

    Attributes:
        waits: Whether a version that does not exist yet is waited for.
    """

    def __init__(
        self, wait: bool = True, timeout: float | None = None, peer_timeout: float = 0
    ) -> None:
        self.waits = wait
        self._timeout = checked_timeout(timeout)
        self._stall_seconds = max(self._timeout or 0, peer_timeout)
        self._began = anyio.current_time()
        self._is_brief = not wait
        self._has_written = False

    def begin_writing(self) -> None:
        self._has_written = self.waits = True

    @contextmanager
    def for_a_version(self, *, is_asking: bool = False) -> Iterator[None]:
        deadline = math.inf
        if self._has_written and (self._is_brief or self._timeout is not None):
            deadline = anyio.current_time() + self._stall_seconds
        elif self._timeout is not None:
            deadline = self._began + max(self._timeout, _SECONDS_TO_ASK if is_asking else 0)
        with anyio.CancelScope(deadline=deadline) as scope:
            yield
        if scope.cancelled_caught and not self._has_written:
            raise TimeoutError(f"no new weights came within the timeout ({self._timeout:g} s)")
        if scope.cancelled_caught:
            raise self._failure("the version was lost, and no other came")

    @contextmanager
    def for_bytes(self, links: list[Link], contacts: list[Contact]) -> Iterator[None]:
        if self._timeout is None:
            yield
            return
        stops: dict[Link, Stop] = {}

        def watch(link: Link, conn: aiordma.Connection) -> None:
            stalled = partial(judge, link, conn, link.chunks_relayed)
            stops[link] = when_stalled(conn, self._stall_seconds, stalled)

        def judge(link: Link, conn: aiordma.Connection, relayed: int) -> None:
            if link.chunks_relayed != relayed:  # its bytes come over another connection
                watch(link, conn)
            elif link.needs is not None:
                scope.cancel()

        with anyio.CancelScope() as scope:
            try:
                for link, contact in zip(links, contacts, strict=True):
                    watch(link, contact.conn)
                yield
            finally:
                for stop in stops.values():
                    stop()
        if scope.cancelled_caught:
            raise self._failure("a publisher moved no byte")

    def _failure(self, cause: str) -> Exception:
        kind = aiordma.TransferError if self._timeout is None else TimeoutError
        mix = "; the state holds a mix of old and new weights until an update succeeds"
        return kind(f"{cause} for {self._stall_seconds:g} s{mix if self._has_written else ''}")
