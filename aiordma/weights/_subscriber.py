"""`Subscriber`: waiting for a version, and filling a replica's tensors with all of it."""

import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import anyio

import aiordma

from .._base.address import parse_address, parse_peer_address
from .._base.config import config_or_default
from .._base.errors import fresh
from .._base.raw import is_array, is_tensor
from .._connection import addons
from .._loop import (
    Changes,
    Driver,
    Semaphore,
    Stop,
    current_driver,
    despite_cancellation,
    public_call,
    run_all,
)
from . import _shards
from ._chain import linger_seconds
from ._download import Download
from ._link import Contact, Link, Lost
from ._plan import Manifest, Plan, entries_of
from ._relay import Relays
from ._versions import Edition, Versions

_BATCH_BYTES = 64 << 20  # that `tensors` reads at a time, unless one tensor is larger
_RETRY_SECONDS = 0.02


class _Found(NamedTuple):
    edition: Edition
    contacts: list[Contact]
    manifests: list[Manifest]

    def plan(self, items: list[tuple[str, Any]]) -> Plan:
        transports = [contact.conn.transport for contact in self.contacts]
        return Plan(list(_shards.shards_of(items, write=True)), self.manifests, transports)

    def ties(self) -> Iterator[list[str]]:
        """Every name, together with those that it is tied to."""
        groups: dict[object, list[str]] = {}
        for name in {name: None for manifest in self.manifests for name in manifest}:
            entries = entries_of(name, self.manifests)
            places = tuple((rank, each.offset) for rank, each in entries if each.box.volume)
            groups.setdefault(places or name, []).append(name)
        return iter(groups.values())

    def blank(self, name: str) -> Any:
        _, entry = entries_of(name, self.manifests)[0]
        return _shards.empty(entry.library, entry.shape, entry.dtype)


class Parts:
    """One version's tensors, whole and on the CPU, as ``(name, tensor)``.

    Attributes:
        version: Its number.
    """

    def __init__(
        self, found: _Found, read: Callable[[list[tuple[str, Any]]], Awaitable[None]]
    ) -> None:
        self.version = found.edition.version
        self._found = found
        self._read = read
        self._ties = list(found.ties())[::-1]
        self._ready: list[tuple[str, Any]] = []  # the last is next
        self._reading = Semaphore(1)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Any]:
        """If cancelled, it takes nothing.

        Raises:
            TransferError: the version was replaced, or its publisher has gone.
        """
        async with self._reading:
            if not self._ready:
                await self._read_batch()
            return self._ready.pop()

    async def _read_batch(self) -> None:
        batch: list[tuple[list[str], Any]] = []
        room = _BATCH_BYTES
        for names in reversed(self._ties):
            if (room := room - (tensor := self._found.blank(names[0])).nbytes) < 0 and batch:
                break
            batch.append((names, tensor))
        if not batch:
            raise StopAsyncIteration
        try:
            await self._read([(names[0], tensor) for names, tensor in batch])
        except Lost:
            raise aiordma.TransferError(
                f"version {self.version} was replaced while it was being read, or its publisher "
                "has gone; start again"
            ) from None
        del self._ties[-len(batch) :]
        self._ready = [(name, tensor) for names, tensor in batch for name in names][::-1]


class Subscriber:
    """Gets weights from a `Publisher`, or from one on each rank. Use it with `async with`.

    It waits for publishers that are not up yet, and dials again after a restart. Its calls take
    turns. They raise `AuthError`, or `ConnectError` if an address is not that of a publisher with
    the same version of the protocol.

    Args:
        relay: Whether to pass on what it receives, or the ``"host:port"`` to do that on. By default
            it is a free port on the address that reaches the publisher.
    """

    def __init__(
        self,
        addresses: str | Iterable[str],
        *,
        relay: bool | str = True,
        config: aiordma.Config | None = None,
    ) -> None:
        addresses = [addresses] if isinstance(addresses, str) else list(addresses)
        counts = Counter(map(parse_peer_address, addresses))
        if not addresses or len(counts) < len(addresses):
            raise ValueError(f"give the address of each publisher once, not {addresses!r}")
        if not isinstance(relay, bool | str):
            raise TypeError(f'relay is True, False or a "host:port", not {relay!r}')
        config = config_or_default(config)
        self._relays_at = parse_address(relay) if isinstance(relay, str) else None
        self._may_relay = relay is not False
        self._relays = Relays(self._relays_at, config)
        self._links = [Link(address, config, self._links_changed) for address in addresses]
        self._versions = Versions()
        self._changes = Changes()
        self._turn = Semaphore(1)
        self._driver: Driver | None = None
        self._tasks: dict[object, Stop] = {}
        self._is_closed = False
        self._last: Edition | None = None
        self._version: int | None = None
        self._is_half_done = False

    @property
    def version(self) -> int | None:
        """What the last `update` left in its state. None at first, and if one failed half-way."""
        return self._version

    @public_call
    async def update(self, state: Mapping[str, Any], *, version: int | None = None) -> int:
        """Wait for a version newer than the last, fill `state` with the newest, and say which.

        If the version is replaced or its publisher is lost meanwhile, it starts again. If it is
        cancelled or raises once bytes have moved, `state` may hold a mix, and `.version` is None.

        Args:
            state: Tensors, arrays or DTensors, for all of the names or only some.
            version: Wait for at least this one instead.

        Raises:
            MismatchError: a name is not published, or has another shape or dtype. `state` is
                untouched.
        """
        items = _shards.items_of(state)

        def begin() -> None:
            self._version, self._is_half_done = None, True

        async with self._turn:
            self._version = await self._receive(version, lambda _: items, begin)
            self._is_half_done = False
            return self._version

    @public_call
    async def fetch(
        self, like: Mapping[str, Any] | None = None, *, version: int | None = None
    ) -> tuple[int, dict[str, Any]]:
        """As `update`, into new memory, so that the model can serve meanwhile.

        Args:
            like: The names, devices and placements that are wanted. By default it is every tensor,
                whole and on the CPU. Tied tensors stay tied.
        """
        models = None if like is None else _shards.items_of(like)
        state: dict[str, Any] = {}

        def make(found: _Found) -> list[tuple[str, Any]]:
            if models is None:
                state.clear()
                for names in found.ties():
                    state.update(dict.fromkeys(names, found.blank(names[0])))
            return list(state.items())

        async with self._turn:
            state.update(_blanks_like(models or []))  # here, on the caller's CUDA stream
            return await self._receive(version, make, lambda: None), state

    @asynccontextmanager
    async def tensors(self, *, version: int | None = None) -> AsyncIterator[Parts]:
        """As `fetch`, a few tensors at a time, for `async with` and then `async for`.

        They come straight from the publishers, since a relay would have to keep them.
        """

        async def read(items: list[tuple[str, Any]]) -> None:
            await self._read(downloads, await _shards.in_thread(found.plan, items))

        self._check_open().check_thread()
        async with self._turn, AsyncExitStack() as stack:
            wanted = self._wanted(version)
            while True:
                try:
                    found = await self._find(wanted)
                    downloads = await stack.enter_async_context(self._leased(found, None))
                    break
                except Lost:
                    await anyio.sleep(_RETRY_SECONDS)
            yield Parts(found, read)
            self._received(found.edition)

    async def _receive(
        self,
        version: int | None,
        items_for: Callable[[_Found], list[tuple[str, Any]]],
        begin: Callable[[], None],
    ) -> int:
        wanted = self._wanted(version)
        while True:
            try:
                found = await self._find(wanted)
                items = await _shards.in_thread(items_for, found)
                plan = await _shards.in_thread(found.plan, items)
                await addons.gpus_settled(value for _, value in items)
                async with self._leased(found, plan) as downloads:
                    begin()
                    began = anyio.current_time()
                    await self._read(downloads, plan)
                    with anyio.move_on_after(linger_seconds(anyio.current_time() - began)):
                        for download in downloads:
                            await download.until_unread()
                self._received(found.edition)
                return found.edition.version
            except Lost:
                await anyio.sleep(_RETRY_SECONDS)

    def _wanted(self, version: int | None) -> Callable[[Edition], bool]:
        if version is not None:
            if isinstance(version, bool) or not hasattr(version, "__index__"):
                raise TypeError(f"a version is a whole number or None, not {version!r}")
            return lambda edition: edition.version >= version
        last, may_repeat = self._last, self._is_half_done
        return lambda edition: edition.is_after(last) or (may_repeat and edition == last)

    async def _find(self, wanted: Callable[[Edition], bool]) -> _Found:
        def is_there() -> bool:
            self._check_open()
            if failure := next(filter(None, (link.failure for link in self._links)), None):
                raise fresh(failure)
            return self._versions.newest is not None and wanted(self._versions.newest)

        await self._changes.until(is_there)
        edition, contacts = self._versions.newest, [x.contact for x in self._links if x.contact]
        assert edition is not None
        pairs = zip(self._links, contacts, strict=True)
        return _Found(edition, contacts, [await x.manifest(c, edition.version) for x, c in pairs])

    @asynccontextmanager
    async def _leased(self, found: _Found, plan: Plan | None) -> AsyncIterator[list[Download]]:
        """With no `plan`, the chunks are not known yet, so no relay takes part."""
        downloads, holds = [], []
        try:
            for rank, (link, contact) in enumerate(zip(self._links, found.contacts, strict=True)):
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
        for shard, first in plan.repeats:
            await _shards.in_thread(_shards.assign, shard.local, first.local)

    def _received(self, edition: Edition) -> None:
        self._last = edition
        for link in self._links:
            link.version = edition.version
            link.report_now()

    def _links_changed(self) -> None:
        self._versions.update([link.contact and link.contact.offer for link in self._links])
        self._changes.announce()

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
        for link in self._links:
            self._spawn(link.keep_up)
        return self

    async def __aexit__(self, *_: object) -> None:
        """Calls that are still running raise `ClosedError`."""
        self._is_closed = True
        for stop in self._tasks.values():
            stop()
        self._changes.announce()
        await despite_cancellation(partial(self._changes.until, lambda: not self._tasks))
        await self._relays.aclose()


def _blanks_like(models: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    made: dict[object, Any] = {}
    for name, model in models:
        if is_tensor(model) and model.is_meta:
            yield name, sys.modules["torch"].empty_like(model, device="cpu")
            continue
        shard = next(_shards.shards_of([(name, model)], write=False), None)
        identity = shard.identity if shard and shard.box.volume else name
        if identity not in made:
            made[identity] = sys.modules["numpy" if is_array(model) else "torch"].empty_like(model)
        yield name, made[identity]
