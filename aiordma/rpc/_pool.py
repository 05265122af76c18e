"""`Pool`: choosing a worker for each call, and keeping connections to all of them."""

from collections.abc import Awaitable, Callable, Generator, Iterable
from functools import partial
from typing import Any, Self

import anyio

import aiordma

from .._base import services
from .._base.address import parse_peer_address
from .._base.backoff import Backoff
from .._base.config import config_or_default
from .._base.errors import VersionError
from .._base.log import address_text
from .._base.timeouts import checked_timeout
from .._connection.keeping import Redialler
from .._connection.stalls import move_on_if_stalled
from .._loop import Driver, current_driver, public_call
from ._caller import Caller
from ._member import Member, Worker
from ._method import Method, Reply, Request, Stream, check_method
from ._routing import Roster, Route
from ._streams import Attempt, Items


class _Underway:
    """Something that happens whether or not it is awaited."""

    def __init__(self, wait: Callable[[], Awaitable[None]]) -> None:
        self._wait = wait

    def __await__(self) -> Generator[Any, None, None]:
        return self._wait().__await__()


class Pool:
    """Sends each call to the least busy worker that has its label. Use it with `async with`.

    For when it retries a call, see docs/explanation/rpc.md#pools.

    Args:
        addresses: Workers to dial, and to dial again when they are lost.
        attempt_timeout: Seconds to wait for one worker, before giving up on it for that call.
    """

    def __init__(
        self,
        addresses: Iterable[str] = (),
        *,
        attempt_timeout: float | None = None,
        config: aiordma.Config | None = None,
    ) -> None:
        if isinstance(addresses, str):
            raise TypeError(f"addresses are a collection, such as [{addresses!r}]")
        self._attempt_timeout = checked_timeout(attempt_timeout, "attempt_timeout")
        if attempt_timeout is not None and attempt_timeout <= 0:
            raise ValueError(f"attempt_timeout must be above 0, not {attempt_timeout}")
        self._config = config_or_default(config)
        self._first_addresses = [self._checked(address) for address in addresses]
        self._roster = Roster(self._check_open, self._attempt_timeout)
        self._members, self._changes = self._roster.members, self._roster.changes
        self._driver: Driver | None = None
        self._closed = False

    @property
    def workers(self) -> list[Worker]:
        """A `Worker` for each of the pool's workers, as it is now."""
        return [member.describe() for member in self._members]

    def add(self, address: str) -> Awaitable[None]:
        """Start dialling a worker. Awaiting the result waits until it is ready or down."""
        driver = self._check_open()
        member = self._find(self._checked(address))
        if member is None:
            dialler = Redialler(address, self._config, Backoff())
            self._members.append(member := Member(address, dialler.stop))
            driver.spawn(partial(self._keep_connected, member, dialler))
        return self._until(lambda: member.state != "connecting" or member not in self._members)

    def remove(self, address: str) -> Awaitable[None]:
        """Send a worker no new calls from now on, and leave it when its calls are done.

        Awaiting the result waits for that. A worker that joined dials again, unless its service has
        shut down.
        """
        self._check_open()
        if (member := self._find(address)) is None:
            raise KeyError(f"the pool has no worker {address!r}")
        self._dismiss(member)
        return self._until(lambda: member not in self._members)

    async def wait_ready(self, label: str | None = None, *, count: int = 1) -> None:
        """Wait until `count` workers with `label` are ready."""
        self._check_open()
        await self._until(
            lambda: self._closed or sum(m.serves(label) for m in self._members) >= count
        )
        self._check_open()

    @services.provides(services.POOL)
    async def admit(self, conn: aiordma.Connection) -> None:
        """A handler for `aiordma.serve`, for workers that `Service.join`."""

        async def dismiss_with(server: aiordma.Server) -> None:
            await server.wait_closing()
            self._dismiss(member)

        if self._closed:
            return
        self._check_open()
        self._members.append(member := Member(address_text(conn.peer_address)))
        try:
            async with anyio.create_task_group() as tasks:
                if (server := aiordma.Server.of(conn)) is not None:
                    tasks.start_soon(dismiss_with, server)
                await self._attend(member, conn)
                tasks.cancel_scope.cancel()
        finally:
            self._members.remove(member)
            self._changes.announce()

    @public_call
    async def call(
        self,
        method: Method[Request, Reply],
        request: Request,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait_for_ready: bool = False,
    ) -> Reply:
        """As `Client.call`, on a worker that has `label`. `timeout` covers all attempts.

        It waits for workers that are connecting for the first time, but not for those that are
        down.

        Args:
            wait_for_ready: Rather than raise `Unavailable`, keep trying until `timeout`. Meanwhile
                workers that are down are dialled ten times a second.

        Raises:
            Unavailable: no worker with `label` is ready, and none is still connecting.
        """
        check_method(method, Method)
        route = Route(self._roster, method, label, timeout, wait_for_ready)
        while True:
            member, caller = await route.choose()
            try:
                reply: Reply = await caller.call(method, request, route.allowance(), label)
                return reply
            except Exception as error:
                if not route.goes_on_after(error):
                    raise
            finally:
                self._roster.release(member, caller)

    def stream(
        self,
        method: Stream[Request, Reply],
        request: Request,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait_for_ready: bool = False,
    ) -> Items[Reply]:
        """As `Client.stream`. It moves to another worker as `call` does, until its first item.

        So `request` may be read again until then, and `attempt_timeout` is for that item.
        """
        check_method(method, Stream)
        route = Route(self._roster, method, label, timeout, wait_for_ready)

        async def start(failure: Exception | None) -> Attempt:
            while failure is None or route.goes_on_after(failure):
                member, caller = await route.choose()
                attempt = Attempt(caller, method)
                attempt.on_close.callback(self._roster.release, member, caller)
                try:
                    await attempt.start(request, route.allowance(), label, route.deadline)
                    return attempt
                except Exception as error:
                    failure = error
            raise failure

        return Items(start)

    async def _keep_connected(self, member: Member, dialler: Redialler) -> None:
        try:
            while not dialler.is_stopped:
                error = await dialler.visit(partial(self._attend, member))
                member.error = member.error if error is None else str(error)
                self._changes.announce()
                if not member.leaving:
                    member.warn_if_newly_down(needs_upgrade=isinstance(error, VersionError))
                await dialler.pause(self._roster.until_needed)
        finally:
            self._members.remove(member)
            self._changes.announce()

    async def _attend(self, member: Member, conn: aiordma.Connection) -> None:
        """Keep `member` in use for as long as `conn` serves."""

        def changed() -> None:
            if caller.status is not None:
                member.caller, member.labels, member.error = caller, caller.status.labels, None
                member.warned_of = None
            self._changes.announce()

        def over() -> object:
            # A call may still have a large reply to read after the worker has gone.
            return self._closed or ((caller.ended or member.leaving) and not member.calls)

        caller = Caller.of(conn)
        member.conn, caller.on_change = conn, changed
        try:
            changed()
            with move_on_if_stalled(conn, self._config.connect_timeout):
                await self._until(lambda: caller.status or over())
            if caller.status is not None:
                await self._until(over)
        finally:
            if caller.pending and conn.is_connected:
                conn.abort()  # it has not answered, so it may not answer a goodbye either
            caller.on_change = self._changes.announce
            member.conn = member.caller = None
            member.error = str(caller.ended or "it does not run an aiordma.rpc.Service")

    def _dismiss(self, member: Member) -> None:
        member.leaving = True
        member.stop_dialling()
        self._changes.announce()

    def _find(self, address: str) -> Member | None:
        return next((m for m in self._members if m.address == address and not m.leaving), None)

    def _checked(self, address: str) -> str:
        parse_peer_address(address)
        return address

    def _check_open(self) -> Driver:
        if self._closed:
            raise aiordma.ClosedError("the pool is closed")
        if self._driver is None:
            raise RuntimeError("a Pool works only inside `async with`")
        self._driver.guard.check_thread()
        return self._driver

    def _until(self, condition: Callable[[], object]) -> Awaitable[None]:
        return _Underway(partial(self._changes.until, condition))

    async def __aenter__(self) -> Self:
        if self._driver is not None:
            raise RuntimeError("a Pool can be entered only once")
        self._driver = current_driver()
        for address in self._first_addresses:
            self.add(address)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Calls that are still running raise `ClosedError`, and their handlers are cancelled."""
        self._closed = True
        for member in self._members:
            self._dismiss(member)
            if member.conn is not None and kind is not None:
                member.conn.abort()
        self._changes.announce()
        await self._until(lambda: not self._members)
