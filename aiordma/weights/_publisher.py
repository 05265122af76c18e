"""`Publisher`: taking snapshots, lending them to subscribers, and telling each where to read."""

import operator
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, Self

import anyio
import msgspec

import aiordma
from aiordma import rpc

from .._base.address import is_loopback
from .._base.config import config_or_default
from .._base.log import address_text
from .._connection import addons
from .._loop import Changes, Driver, Semaphore, Stop, current_driver, nothing, off_loop, public_call
from . import _shards, _states, _wire
from ._chain import SILENT_SECONDS, TICK_SECONDS, Chain, Pace
from ._followers import Follower, Reader
from ._snapshots import Layout, Snapshot

_FLOATS = ("float", "bfloat")
_MOST_PACES = 1024
_RECENT_VERSIONS = 32  # how far ranks may be apart, and subscribers still tell what all have had
_SECONDS_TO_BEGIN = 0.5  # that subscribers get to ask for the last version, before an exit
_SECONDS_TO_HANG_UP = 0.1

_predecessors: dict[int, _wire.Predecessor] = {}  # by port


class Replica(msgspec.Struct, frozen=True):
    """A subscriber's address, and the last version that it has received whole, if any."""

    address: str
    version: int | None


class Publisher:
    """Offers a trainer's weights to `Subscriber`s. Use it with `async with`.

    Leaving the block waits for those that are reading, unless they stall for `close_timeout`.

    Args:
        host: ``"0.0.0.0"`` lets other hosts subscribe, if they have the secret.
        port: 7471 by default. 0 picks a free one.
    """

    _Source = _states.Source  # the blocking twin makes one too

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int | None = None,
        *,
        config: aiordma.Config | None = None,
    ) -> None:
        self._address = addons.address_to_listen_on(host, port)
        self._config = config_or_default(config)
        self._run = _wire.Run(b"", 0.0)
        self._driver: Driver | None = None
        self._server: aiordma.Server | None = None
        self._is_closed = self._has_ended = False
        self._publishing = Semaphore(1)
        self._first: int | None = None
        self._recent: deque[int] = deque(maxlen=_RECENT_VERSIONS)
        self._partners_started: float | None = None
        self._offer = _wire.Offer(self._run, {}, [], None)
        self._patience = self._config.peer_timeout  # with a reader that moves no byte
        self._published_at = 0.0
        self._snapshots: list[Snapshot] = []  # oldest first
        self._followers: dict[aiordma.Connection, Follower] = {}
        self._readers: dict[bytes, Reader] = {}  # by ticket
        self._paces: dict[bytes, Pace] = {}
        self._offers, self._departures = Changes(), Changes()
        self._stop_ticking: Stop = nothing

    @property
    def port(self) -> int:
        """The port that it listens on."""
        return self._entered().port

    @property
    def subscribers(self) -> list[Replica]:
        """A `Replica` for each subscriber."""
        followers = self._followers.copy().items()
        return [Replica(address_text(conn.peer_address), each.version) for conn, each in followers]

    async def publish(self, state: _states.State, version: int, *, dtype: Any = None) -> None:
        """Copy `state`, and offer the copy. It waits for no subscriber.

        Do not change `state` until this has returned. If it raises or is cancelled, nothing of
        `state` is offered.

        Args:
            state: A `torch.nn.Module`, or tensors, arrays or DTensors by name. Tied ones are held
                and sent once.
            version: A whole number, above the one before.
            dtype: Floating-point tensors are cast to it.

        Raises:
            AccessError: a tensor has no memory. The error names it.
            RuntimeError: torch counted a change to a tensor before the copy was whole.
        """
        given = [state]
        del state  # or a traceback would keep the tensors alive
        await self._publish(self._Source(given.pop()), version, dtype)

    @public_call
    async def _publish(self, source: _states.Source, version: int, dtype: Any) -> None:
        self._entered()
        items, buffers, cast = source.items, source.buffers, _name_of_float(dtype)
        if isinstance(version, bool) or not hasattr(version, "__index__"):
            raise TypeError(f"a version is a whole number, not {version!r}")
        if not -(1 << 63) <= (version := operator.index(version)) < 1 << 63:
            raise ValueError(f"a version must fit 64 bits, and {version} does not")
        async with self._publishing:
            if self._recent and version <= self._recent[-1]:
                raise ValueError(f"versions must rise, and {version} follows {self._recent[-1]}")
            await addons.gpus_settled(value for _, value in items)
            layout = await off_loop(
                lambda: Layout(list(_shards.shards_of(items, write=False)), buffers, cast),
                to_the_end=True,
            )
            buffer = await self._memory_for(max(1, layout.nbytes))
            await off_loop(partial(layout.fill, buffer), to_the_end=True, cut_short=layout.give_up)
            source.check_unchanged()
            self._entered()
            self._add(Snapshot(version, layout.manifest, buffer))

    async def _memory_for(self, nbytes: int) -> aiordma.Buffer:
        """The newest snapshot is never given up for it, since this `publish` may yet fail."""
        if len(self._snapshots) == 2 and not self._is_crowded():
            replaced = self._snapshots.pop(0)
            self._update_offer()
            await replaced.retire()
            buffer = replaced.buffer
            del replaced.buffer  # a frozen subscriber's handler may keep the rest
            if len(buffer) == nbytes:
                return buffer
            del buffer
        return aiordma.allocate(nbytes)

    def _add(self, snapshot: Snapshot) -> None:
        assert self._driver is not None
        if len(self._snapshots) == 2:
            # If both are being read the older stays, so that its readers do finish.
            replaced = self._snapshots.pop(1 if self._is_crowded() else 0)
            self._driver.spawn(replaced.retire)
            del replaced.buffer
        self._snapshots.append(snapshot)
        self._recent.append(snapshot.version)
        self._first = snapshot.version if self._first is None else self._first
        self._published_at = anyio.current_time()
        self._update_offer()

    def _is_crowded(self) -> bool:
        older = self._snapshots[0].version if len(self._snapshots) == 2 else None
        return older is not None and any(x.reading == older for x in self._followers.values())

    def _update_offer(self) -> None:
        offer = _wire.Offer(
            self._run,
            {each.version: each.held for each in self._snapshots},
            list(self._recent),
            self._first,
            self._partners_started,
            self._is_crowded(),
            self._offer.serial,
        )
        if offer != self._offer:
            self._offer = msgspec.structs.replace(offer, serial=offer.serial + 1)
            self._offers.announce()

    def _follower_changed(self) -> None:
        self._departures.announce()
        if self._offer.is_crowded:
            self._update_offer()

    def _entered(self) -> aiordma.Server:
        if self._is_closed:
            raise aiordma.ClosedError("the publisher is closed")
        if self._server is None:
            raise RuntimeError("a Publisher works only inside `async with`")
        return self._server

    async def __aenter__(self) -> Self:
        if self._server is not None:
            raise RuntimeError("a Publisher can be entered only once")
        service = rpc.Service()
        service.handle(_wire.OFFERS)(self._follow)
        service.handle(_wire.MANIFEST)(self._describe)
        service.handle(_wire.CHECKSUMS)(self._checksums)
        service.handle(_wire.READ)(self._lend)
        service.handle(_wire.REPORT)(self._hear)
        self._server = await aiordma.serve(service, *self._address, config=self._config)
        self._driver = current_driver()
        predecessor = _predecessors.get(self._address[1], _wire.Predecessor())
        self._run = _wire.Run(secrets.token_bytes(16), time.time(), predecessor)
        self._update_offer()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._server is not None
        self._is_closed = True
        try:
            if kind is None:
                await self._let_readers_finish()
                await self._end_offers()
        finally:
            published = max((each.held.published for each in self._snapshots), default=0.0)
            number = self._run.predecessor.number + 1
            _predecessors[self._server.port] = _wire.Predecessor(number, published, time.time())
            self._stop_ticking()
            self._snapshots = []
            for conn in list(self._server.connections.values()):
                conn.abort()
            await self._server.__aexit__(kind)

    async def _let_readers_finish(self) -> None:
        def all_have_it() -> bool:
            return all(each.version == newest for each in followers)

        followers, newest = self._followers.values(), self._recent[-1] if self._recent else None
        self._patience = self._config.close_timeout
        for each in followers:
            if each.watch.is_running:
                each.watch.stop()
                each.watch.keep_running(self._patience)
        since = self._published_at
        for _ in range(2):  # since one that is reading an older version will then want the last
            with anyio.CancelScope(deadline=since + min(_SECONDS_TO_BEGIN, self._patience)):
                await self._departures.until(all_have_it)
            reads = [(each, each.reads) for each in followers if each.reading is not None]
            had_older = any(each.reading != newest for each, _ in reads)
            for each, read in reads:
                await self._departures.until(partial(each.has_ended, read))
            if not had_older:
                return
            since = anyio.current_time()

    async def _end_offers(self) -> None:
        """Subscribers hang up when that stream ends, and count it as an error if it is cut."""
        conns, self._has_ended = list(self._followers), True
        self._offers.announce()
        with anyio.move_on_after(_SECONDS_TO_HANG_UP):
            for conn in conns:
                await conn.wait_closed()

    # The subscribers' calls.

    async def _follow(self, _: None) -> AsyncIterator[_wire.Offer]:
        conn = rpc.context().connection
        follower = self._followers.setdefault(conn, Follower(conn, self._follower_changed))
        try:
            while not self._has_ended:
                yield (sent := self._offer)
                await self._offers.until(lambda: self._has_ended or self._offer is not sent)
        finally:
            follower.watch.stop()
            self._followers.pop(conn, None)
            self._follower_changed()

    async def _describe(self, digest: bytes) -> bytes:
        """Empty if that snapshot has been replaced."""
        return next((x.manifest for x in self._snapshots if x.held.manifest == digest), b"")

    def _snapshot_of(self, version: int) -> Snapshot | None:
        return next((each for each in self._snapshots if each.version == version), None)

    async def _checksums(self, asked: tuple[int, list[_wire.Extent]]) -> list[int] | None:
        snapshot = self._snapshot_of(asked[0])
        return None if snapshot is None else await snapshot.checksums(asked[1])

    async def _lend(self, want: _wire.Want) -> AsyncIterator[_wire.Route]:
        """The stream ends when the snapshot is retired."""
        snapshot = self._snapshot_of(want.version)
        if snapshot is None or want.run != self._run.id or want.ticket in self._readers:
            return
        self._readers[want.ticket] = reader = Reader(rpc.context().connection, want)
        snapshot.readers.add(reader)
        if want.chunks and (follower := self._followers.get(reader.conn)):
            follower.need(want.version, self._patience)  # its report may be behind this call
        try:
            reader.grant = await reader.conn.expose(snapshot.buffer, "r")
            self._join(snapshot, reader)
            while not snapshot.is_retired:
                yield (sent := _route_of(reader))
                await reader.changes.until(lambda: snapshot.is_retired or _route_of(reader) != sent)
        finally:
            reader.watch.stop()
            if reader.chain is not None:
                reader.chain.leave(reader)
            del self._readers[want.ticket]
            snapshot.readers.remove(reader)
            if reader.grant is not None:
                await addons.stop_reads(reader.conn, reader.grant)

    def _join(self, snapshot: Snapshot, reader: Reader) -> None:
        if (group := reader.want.group) is None:
            return
        # A relay on this host's loopback is of no use to other hosts.
        group += bytes([is_loopback(reader.conn.peer_address[0])])
        if len(self._paces) >= _MOST_PACES:
            self._paces.clear()
        pace = self._paces.setdefault(group, Pace())
        reader.chain = snapshot.chains.setdefault(group, Chain(pace))
        reader.chain.join(reader)
        self._watch(reader)

    def _watch(self, reader: Reader) -> None:
        reader.watch.keep_running(SILENT_SECONDS)
        if self._stop_ticking is nothing:
            self._tick_later()

    def _tick_later(self) -> None:
        assert self._driver is not None
        self._stop_ticking = self._driver.call_later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._stop_ticking = nothing
        chains = {reader.chain for reader in self._readers.values() if reader.chain}
        for chain in chains:
            chain.tick(time.monotonic())
        if any(not member.is_silent for chain in chains for member in chain.members):
            self._tick_later()

    async def _hear(self, report: _wire.Report) -> int:
        if follower := self._followers.get(conn := rpc.context().connection):
            before = follower.version, follower.reading
            follower.version = report.version
            follower.need(report.needs, self._patience)
            if (follower.version, follower.reading) != before:
                self._follower_changed()
        if (report.partners_started or 0) > (self._partners_started or 0):
            self._partners_started = report.partners_started
            self._update_offer()
        if (reader := self._readers.get(report.ticket)) and reader.conn is conn and reader.chain:
            reader.chain.heard(reader, report.done)
            if reader.source is not None and reader.source is self._readers.get(report.failed):
                reader.chain.source_failed(reader)
            self._watch(reader)
        return self._offer.serial


def _route_of(reader: Reader) -> _wire.Route:
    assert reader.grant is not None and isinstance(reader.source, Reader | None)
    source = reader.source.want.relay if reader.source else None
    return _wire.Route(reader.grant.remote, source, reader.has_readers)


def _name_of_float(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = addons.dtype_name(getattr(dtype, "__name__", dtype))
    if not name.startswith(_FLOATS) or name == "float":
        raise TypeError(
            f"dtype must be a floating-point one, such as torch.bfloat16, not {dtype!r}"
        )
    return name
