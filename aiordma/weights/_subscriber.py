"""`Subscriber`: waiting for a version, and filling a replica's tensors with all of it."""

import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, Literal, Self, overload

import anyio

import aiordma

from .._base.address import parse_address, parse_peer_address
from .._base.config import config_or_default
from .._connection import addons
from .._loop import (
    Changes,
    Driver,
    Semaphore,
    Stop,
    current_driver,
    despite_cancellation,
    nothing,
    off_loop,
    public_call,
    run_all,
)
from . import _shards, _states
from ._agreement import verify
from ._catalog import Catalog
from ._chain import linger_seconds
from ._download import Download
from ._hook_copies import HookCopyCheck
from ._link import Lost
from ._parts import Parts
from ._patience import Patience
from ._plan import Plan
from ._publishers import Found, Publishers
from ._relay import Relays
from ._states import Destination, State
from ._versions import Edition

_RETRY_SECONDS = 0.02
_BETWEEN_ADDRESSES = re.compile(r"[\s,;]+")
_AROUND_A_PORTS_COLON = re.compile(r"\s*(?<!:):\s*(?=\d)")


class Subscriber:
    """Gets weights from a `Publisher`, or from one on each rank. Use it with `async with`.

    It waits for publishers that are not up yet, and dials again after a restart. Its calls take
    turns. They raise `AuthError` if the secrets differ, or `ConnectError` if an address is not that
    of a publisher with the same version of the protocol.

    Args:
        addresses: One, or one for each of the trainer's ranks, in a list or with commas between.
        relay: Whether to pass on what it receives to other subscribers. It listens for them on a
            free port of the address that reaches the publisher. Give ``"host:port"`` to choose, as
            behind a firewall.
    """

    def __init__(
        self,
        addresses: str | Iterable[str],
        *,
        relay: bool | str = True,
        config: aiordma.Config | None = None,
    ) -> None:
        addresses = _addresses_in(addresses)
        if not isinstance(relay, bool | str):
            raise TypeError(f'relay is True, False or a "host:port", not {relay!r}')
        config = config_or_default(config)
        self._relays_at = parse_address(relay) if isinstance(relay, str) else None
        self._may_relay = relay is not False
        self._peer_timeout = config.peer_timeout
        self._relays = Relays(self._relays_at, config)
        self._publishers = Publishers(addresses, config, self._check_open)
        self._changes = Changes()
        self._turn = Semaphore(1)
        self._driver: Driver | None = None
        self._tasks: dict[object, Stop] = {}
        self._is_closed = False
        self._last: Edition | None = None  # that any call received
        self._updated_to: Edition | None = None
        self._is_half_done = False
        self._hook_copies = HookCopyCheck()

    @property
    def version(self) -> int | None:
        """What the last `update` left in its state. None at first, and if one failed half-way."""
        return None if self._updated_to is None else self._updated_to.version

    @overload
    async def update(
        self, state: State, *, version: int | None = None, wait: Literal[True] = True
    ) -> int: ...
    @overload
    async def update(
        self, state: State, *, version: int | None = None, wait: bool
    ) -> int | None: ...
    async def update(
        self, state: State, *, version: int | None = None, wait: bool = True
    ) -> int | None:
        """Wait for a version newer than the last, fill `state` in place, and return its number.

        It takes the newest version: see docs/explanation/weights.md#versions. If the call is
        cancelled or raises once bytes have moved, `state` may hold a mix of two versions, and
        `.version` is None.

        Args:
            state: A `torch.nn.Module`, whose names must all match. Or a dict of tensors, arrays or
                DTensors, for all of the names or only some.
            version: Wait for at least this one instead.
            wait: If false, ask the publishers once. With nothing newer, or none reachable, return
                `.version`, which may be None. Once it has begun to fill `state`, it finishes.

        Raises:
            MismatchError: a name is not published, or has another shape or dtype, which is found
                before a byte moves. Or two names are tied in `state` alone and their published
                values differ, or the ranks disagree.
            TransferError: `wait` is false, the trainer went away half-way, and it stayed away for
                `peer_timeout`.
        """
        given = [state]
        del state
        return await self._update(self._destination(given), version, wait)

    def _destination(self, given: list[State]) -> Destination:
        """`given` holds the caller's only reference to the state, to see if the program has any."""
        if _states.is_module(given[0]):
            return _states.ModuleDestination(given.pop())
        return Destination(self._hook_copies.items_of(given))

    @public_call
    async def _update(
        self,
        destination: Destination,
        version: int | None,
        wait: bool,
        timeout: float | None = None,
    ) -> int | None:
        """`timeout` is that of the blocking twin."""
        patience = Patience(wait, timeout, self._peer_timeout)

        def begin() -> None:
            self._updated_to, self._is_half_done = None, True
            patience.begin_writing()

        async with self._taking_turn(patience):
            # One that does not wait answers with `.version`, which a `fetch` has not changed.
            wanted = self._wanted(version, self._last if wait else self._updated_to)
            if received := await self._receive(destination, wanted, patience, begin):
                self._updated_to, self._is_half_done = received, False
            return self.version

    @asynccontextmanager
    async def _taking_turn(self, patience: Patience) -> AsyncIterator[None]:
        with patience.for_a_version():
            await self._turn.acquire()
        try:
            yield
        finally:
            self._turn.release()

    @public_call
    async def fetch(
        self, like: Mapping[str, Any] | None = None, *, version: int | None = None
    ) -> tuple[int, dict[str, Any]]:
        """As `update`, but into new memory. It returns the version and the tensors by name.

        Args:
            like: A dict that gives the names, devices and placements that are wanted. By default it
                gets every tensor, whole and on the CPU. Tied tensors stay tied.
        """
        models = None if like is None else _states.items_of(like)
        async with self._turn:
            new: Destination = _states.Everything([])
            if models is not None:
                new = Destination(_states.blanks_like(models))  # here, on the caller's CUDA stream
            wanted = self._wanted(version, self._last)
            received = await self._receive(new, wanted, Patience(), nothing)
            assert received is not None
            return received.version, dict(new.items)

    def tensors(self, *, version: int | None = None) -> AbstractAsyncContextManager[Parts]:
        """As `fetch`, but a few tensors at a time, in bounded memory.

        Use it with `async with` and then `async for`. The tensors come straight from the
        publishers, since a relay would have to keep them.

        Raises:
            TransferError: the version was replaced, or its publisher was lost, half-way.
        """
        return self._tensors(version)

    @asynccontextmanager
    async def _tensors(
        self, version: int | None, timeout: float | None = None
    ) -> AsyncIterator[Parts]:
        async def read(items: _shards.Items) -> None:
            assert found is not None
            publishers.set_busy(True)
            try:
                with patience.for_bytes(publishers.links, found.contacts):
                    plan = await self._plan(found, catalog, Destination(items))
                    await self._read(downloads, plan)
            finally:
                publishers.set_busy(False)

        self._check_open().check_thread()
        publishers, patience = self._publishers, Patience(True, timeout, self._peer_timeout)
        async with self._taking_turn(patience):
            wanted = self._wanted(version, self._last)
            await publishers.ask(patience)
            while found := await publishers.find(wanted, patience):
                async with AsyncExitStack() as stack:
                    stack.enter_context(publishers.needing(found.edition.version))
                    try:
                        with patience.for_bytes(publishers.links, found.contacts):
                            catalog = await publishers.catalog(found)
                            downloads = await stack.enter_async_context(self._leased(found, None))
                    except Lost:
                        await anyio.sleep(_RETRY_SECONDS)
                        continue
                    publishers.set_busy(False)
                    yield Parts(found.edition.version, catalog, read)
                    self._received(found.edition)
                    return

    async def _receive(
        self,
        destination: Destination,
        wanted: Callable[[Edition], bool],
        patience: Patience,
        begin: Callable[[], object],
    ) -> Edition | None:
        publishers = self._publishers
        self._check_open()
        await publishers.ask(patience)
        wasted = 0.0  # seconds, on versions that were lost
        while found := await publishers.find(wanted, patience):
            began = anyio.current_time()
            try:
                with publishers.needing(found.edition.version):
                    with patience.for_bytes(publishers.links, found.contacts):
                        await self._fill(destination, found, begin)
                    self._received(found.edition)
                    return found.edition
            except Lost:
                await anyio.sleep(_RETRY_SECONDS)
            # While a slower reader has the older snapshot, each `publish` replaces the newer. More
            # tries would only load the link, so they become rarer.
            with anyio.move_on_after(2 * wasted):
                await publishers.until_there_is_room()
            wasted += anyio.current_time() - began
        return None

    async def _fill(
        self, destination: Destination, found: Found, begin: Callable[[], object]
    ) -> None:
        catalog = await self._publishers.catalog(found)
        plan = await self._plan(found, catalog, destination)
        tensors = destination.tensors()
        await addons.gpus_settled(tensors)
        async with self._leased(found, plan) as downloads:
            begin()
            began = anyio.current_time()
            _shards.count_change(tensors)
            try:
                await self._read(downloads, plan)
            finally:
                _shards.count_change(tensors)
            with anyio.move_on_after(linger_seconds(anyio.current_time() - began)):
                for download in downloads:
                    await download.until_unread()
        if destination.needs_finishing:  # only now, since a hook may change what was being relayed
            await off_loop(destination.finish, to_the_end=True)

    async def _plan(self, found: Found, catalog: Catalog, destination: Destination) -> Plan:
        def make() -> Plan:
            items, buffers = destination.prepare(catalog)
            return Plan(list(_shards.shards_of(items, write=True)), buffers, catalog, transports)

        transports = [contact.conn.transport for contact in found.contacts]
        plan = await off_loop(make, to_the_end=True)
        if plan.claims:
            await verify(plan.claims, found.contacts, found.edition.version)
        return plan

    def _wanted(self, version: int | None, last: Edition | None) -> Callable[[Edition], bool]:
        if version is not None:
            if isinstance(version, bool) or not hasattr(version, "__index__"):
                raise TypeError(f"a version is a whole number or None, not {version!r}")
            return lambda edition: edition.version >= version
        may_repeat = self._is_half_done
        return lambda edition: edition.is_after(last) or (may_repeat and edition == last)

    @asynccontextmanager
    async def _leased(self, found: Found, plan: Plan | None) -> AsyncIterator[list[Download]]:
        """With no `plan`, the chunks are not known yet, so no relay takes part."""
        downloads, holds, links = [], [], self._publishers.links
        try:
            for rank, (link, contact) in enumerate(zip(links, found.contacts, strict=True)):
                share = plan.shares[rank] if plan else None
                chunks = len(share.chunks) if share else sys.maxsize
                downloads.append(download := Download(link, contact, found.edition.version, chunks))
                hold = partial(download.hold)
                # On shm a subscriber does the copying, so the publisher has nothing to save.
                if share and chunks and contact.conn.transport != "shm":
                    hold = partial(hold, share.digest, self._relays if self._may_relay else None)
                holds.append(self._spawn(hold))
            for download in downloads:
                await download.until_leased()
            yield downloads
        finally:
            for running in self._tasks.keys() & holds:
                self._tasks[running]()
            await despite_cancellation(partial(self._end, downloads, holds))

    async def _end(self, downloads: list[Download], holds: list[object]) -> None:
        for download in downloads:
            await download.close()
        await self._changes.until(lambda: self._tasks.keys().isdisjoint(holds))
        self._relays.trim()

    async def _read(self, downloads: list[Download], plan: Plan) -> None:
        shares = zip(downloads, plan.shares, strict=True)
        await run_all(*(partial(each.read, share, self._relays) for each, share in shares))
        if plan.has_copies:
            await off_loop(plan.make_copies, to_the_end=True)

    def _received(self, edition: Edition) -> None:
        self._last = edition
        self._publishers.report(edition.version)

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> object:
        async def run() -> None:
            try:
                await work()
            finally:
                del self._tasks[run]
                self._changes.announce()

        self._tasks[run] = self._check_open().spawn(run)
        return run

    def _check_open(self) -> Driver:
        if self._is_closed:
            raise aiordma.ClosedError("the subscriber is closed")
        if self._driver is None:
            raise RuntimeError("a Subscriber works only inside `async with`")
        return self._driver

    async def __aenter__(self) -> Self:
        if self._driver is not None:
            raise RuntimeError("a Subscriber can be entered only once")
        if self._relays_at is not None:
            await self._relays.listen(self._relays_at)
        self._driver = current_driver()
        for link in self._publishers.links:
            self._spawn(link.keep_up)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Calls that are still running raise `ClosedError`."""
        try:
            if kind is None and not self._is_closed:
                await self._publishers.flush()
        finally:
            self._is_closed = True
            self._publishers.close()
            for stop in self._tasks.values():
                stop()
            await despite_cancellation(partial(self._changes.until, lambda: not self._tasks))
            await self._relays.aclose()


def _addresses_in(given: str | Iterable[str]) -> list[str]:
    texts = [given] if isinstance(given, str | bytes) else list(given)
    addresses: list[Any] = []
    for text in texts:
        if isinstance(text, str):
            addresses += _BETWEEN_ADDRESSES.split(_AROUND_A_PORTS_COLON.sub(":", text))
        else:
            addresses.append(text)  # for `parse_peer_address` to refuse
    addresses = [each for each in addresses if each != ""]
    if not addresses or len(set(map(parse_peer_address, addresses))) < len(addresses):
        raise ValueError(f"give the address of each publisher once, not {texts!r}")
    return addresses
