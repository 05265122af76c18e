"""The blocking twins of `connect`, `Connection` and `Grant`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar, overload

import aiordma

from .._connection import addons
from ._call import ALL_OR_NOTHING, CLOSE, FINISH, Resource
from ._gate import Gate
from ._queue import Queue
from ._thread import loop_thread
from ._twin import on_loop, twin

T = TypeVar("T")
Remote = aiordma.RemoteBuffer | Sequence[aiordma.RemoteBuffer]

_FIRST_SWEEP = 16


class Grant(Resource):
    """As `aiordma.Grant`. Get one from `Connection.expose`."""

    _inner: aiordma.Grant
    _exit_mode = FINISH

    def __init__(self, gate: Gate, grant: aiordma.Grant) -> None:
        self._gate, self._inner = gate, grant
        self._leftovers: list[int] = []

    @property
    def remote(self) -> aiordma.RemoteBuffer:
        return self._inner.remote

    def notified(self, *, timeout: float | None = None) -> int:
        """If it raises `TimeoutError` or `KeyboardInterrupt`, it has taken nothing."""
        return on_loop(self._gate, self._inner.notified, timeout, leftovers=self._leftovers).result

    @twin(FINISH)
    def revoke(self, *, timeout: float | None = None) -> None:
        """It finishes regardless of `timeout` and Ctrl-C, since only then is the memory free."""


class Connection(Resource):
    """As `aiordma.Connection`. Get one from `connect`, `listen` or `serve`.

    A transfer that raises, for whatever reason, is done with its memory.
    """

    _inner: aiordma.Connection

    def __init__(self, gate: Gate, conn: aiordma.Connection) -> None:
        self._gate, self._inner = gate, conn
        self._queues: dict[aiordma.Queue[Any], Queue[Any]] = {}
        self._sweep_at = _FIRST_SWEEP
        self.transport = conn.transport
        self.declined = conn.declined
        self.id = conn.id
        self.local_address = conn.local_address
        self.peer_address = conn.peer_address

    @property
    def is_connected(self) -> bool:
        return self._inner.is_connected

    @overload
    def queue(
        self,
        name: str,
        type: type[T],
        *,
        capacity: int | None = None,
        enc_hook: Callable[[Any], Any] | None = None,
        dec_hook: Callable[[Any, Any], Any] | None = None,
    ) -> Queue[T]: ...
    @overload
    def queue(
        self,
        name: str,
        type: Any,
        *,
        capacity: int | None = None,
        enc_hook: Callable[[Any], Any] | None = None,
        dec_hook: Callable[[Any, Any], Any] | None = None,
    ) -> Queue[Any]: ...
    def queue(self, name: str, type: Any, **options: Any) -> Queue[Any]:
        """The hooks may run in any thread, and must not make blocking calls."""
        return on_loop(
            self._gate, lambda: self._twin_of(self._inner.queue(name, type, **options))
        ).result

    def _twin_of(self, queue: aiordma.Queue[T]) -> Queue[T]:
        if len(self._queues) >= self._sweep_at:
            self._queues = {q: made for q, made in self._queues.items() if addons.is_open(q)}
            self._sweep_at = _FIRST_SWEEP + 2 * len(self._queues)
        if queue not in self._queues:
            self._queues[queue] = Queue(self._gate, queue, self.transport)
        return self._queues[queue]

    @twin(ALL_OR_NOTHING, gives=Grant, uses_memory=True)
    def expose(
        self,
        memory: Any,
        access: Literal["r", "w", "rw"],
        *,
        stream: Any = None,
        timeout: float | None = None,
    ) -> Grant:
        """As `aiordma.Connection.expose`. Use the result in a `with`, or `revoke` it."""

    @twin(uses_memory=True)
    def write(
        self,
        remote: Remote,
        source: Any,
        *,
        notify: int | None = None,
        stream: Any = None,
        timeout: float | None = None,
    ) -> None:
        """As `aiordma.Connection.write`."""

    @overload
    def read(
        self,
        remote: Remote,
        into: None = None,
        *,
        notify: int | None = None,
        stream: Any = None,
        timeout: float | None = None,
    ) -> memoryview: ...
    @overload
    def read(
        self,
        remote: Remote,
        into: T,
        *,
        notify: int | None = None,
        stream: Any = None,
        timeout: float | None = None,
    ) -> T: ...
    @twin(uses_memory=True)
    def read(
        self,
        remote: Remote,
        into: Any = None,
        *,
        notify: int | None = None,
        stream: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """As `aiordma.Connection.read`."""

    @twin(uses_memory=True)
    def write_pages(
        self,
        remote: Remote,
        source: Any,
        pages: addons.Pages,
        page_size: int,
        *,
        notify: int | None = None,
        stream: Any = None,
        timeout: float | None = None,
    ) -> None:
        """As `aiordma.Connection.write_pages`."""

    @twin(uses_memory=True)
    def read_pages(
        self,
        remote: Remote,
        into: T,
        pages: addons.Pages,
        page_size: int,
        *,
        notify: int | None = None,
        stream: Any = None,
        timeout: float | None = None,
    ) -> T:
        """As `aiordma.Connection.read_pages`."""

    def statistics(self) -> addons.ConnectionStatistics:
        return self._inner.statistics()

    @twin(CLOSE, of="aclose")
    def close(self, *, timeout: float | None = None) -> None:
        """After `timeout`, or a second Ctrl-C, it raises, and the closing goes on regardless."""

    def abort(self) -> None:
        return on_loop(self._gate, self._inner.abort, mode=CLOSE).result

    @twin()
    def wait_closed(self, *, timeout: float | None = None) -> None:
        """As `aiordma.Connection.wait_closed`."""


def connect(
    host: str,
    port: int | None = None,
    *,
    config: aiordma.Config | None = None,
    wait_for_ready: bool = False,
    timeout: float | None = None,
) -> Connection:
    """As `aiordma.connect`. Use the result in a `with`, or `close` it."""
    gate = loop_thread()
    dial = partial(aiordma.connect, host, port, config=config, wait_for_ready=wait_for_ready)
    return on_loop(gate, dial, timeout, ALL_OR_NOTHING, then=partial(Connection, gate)).result


def checked_connection(conn: object) -> Connection:
    if not isinstance(conn, Connection):
        found = f"{type(conn).__module__.partition('._')[0]}.{type(conn).__name__}"
        raise TypeError(f"expected a Connection from aiordma.sync, not {found}")
    return conn
