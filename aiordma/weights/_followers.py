"""What a publisher knows of each subscriber, and of each lease of a snapshot."""

from collections.abc import Callable

import aiordma

from .._connection.stalls import when_stalled
from .._loop import Changes, Stop, nothing
from ._chain import Chain, Member
from ._wire import Want


class Watch:
    """`when_stalled`, which can be started again once the peer is heard from."""

    def __init__(self, conn: aiordma.Connection, on_stall: Callable[[], object]) -> None:
        self.is_running = False
        self._conn = conn
        self._on_stall = on_stall
        self._stop: Stop = nothing

    def keep_running(self, seconds: float) -> None:
        if not self.is_running:
            self.is_running, self._stop = True, when_stalled(self._conn, seconds, self._stalled)

    def stop(self) -> None:
        self._stop()
        self.is_running, self._stop = False, nothing

    def _stalled(self) -> None:
        self.stop()
        self._on_stall()


class Follower:
    """One subscriber. `changed` is called when it stalls."""

    def __init__(self, conn: aiordma.Connection, changed: Callable[[], object]) -> None:
        self.version: int | None = None
        self.watch = Watch(conn, changed)
        self.reads = 0  # how many it has begun
        self._needs: int | None = None

    @property
    def reading(self) -> int | None:
        """The version that it needs, unless it has stalled."""
        return self._needs if self.watch.is_running else None

    def has_ended(self, read: int) -> bool:
        return self.reading is None or self.reads != read

    def need(self, version: int | None, patience: float) -> None:
        self.reads += version != self._needs
        self._needs = version
        if version is None:
            self.watch.stop()
        else:
            self.watch.keep_running(patience)


class Reader(Member):
    """One subscriber's lease of a snapshot."""

    def __init__(self, conn: aiordma.Connection, want: Want) -> None:
        self.changes = Changes()
        super().__init__(want.chunks, want.relay is not None, self.changes.announce)
        self.conn = conn
        self.want = want
        self.grant: aiordma.Grant | None = None
        self.chain: Chain | None = None
        self.watch = Watch(conn, self._fall_silent)

    def _fall_silent(self) -> None:
        if self.chain is not None:
            self.chain.fell_silent(self)
