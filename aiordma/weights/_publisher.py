"""`Publisher`: taking snapshots, lending them to subscribers, and telling each where to read."""

import operator
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

import anyio
import msgspec

import aiordma
from aiordma import rpc

from .._base.address import is_loopback
from .._base.config import config_or_default
from .._base.log import address_text
from .._connection import addons
from .._loop import Changes, Driver, Semaphore, Stop, current_driver, nothing, public_call
from . import _shards, _wire
from ._chain import TICK_SECONDS, Chain, Pace
from ._snapshots import Layout, Reader, Snapshot, to_replace

_FLOATS = ("float", "bfloat")
_MOST_PACES = 1024
_SECONDS_TO_BEGIN = 0.5  # that subscribers get to ask for the last version, before an exit


class Replica(msgspec.Struct, frozen=True):
    """A subscriber's address, and the last version that it has received whole, if any."""

    address: str
    version: int | None


class Publisher:
    """Offers a trainer's weights to `Subscriber`s. Use it with `async with`.

    Leaving the block gives those that are reading up to `close_timeout` to finish.

    Args:
        host: ``"0.0.0.0"`` lets other hosts subscribe; set a secret then.
        port: 7471 by default. 0 picks a free one.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int | None = None,
        *,
        config: aiordma.Config | None = None,
    ) -> None:
        self._address = addons.address_to_listen_on(host, port)
        self._config = config_or_default(config)
        self._run = secrets.token_bytes(16)
        self._driver: Driver | None = None
        self._server: aiordma.Server | None = None
        self._is_closed = False
        self._publishing = Semaphore(1)
        self._version: int | None = None
        self._published_at = 0.0
        self._snapshots: list[Snapshot] = []  # oldest first
        self._replicas: dict[aiordma.Connection, int | None] = {}
        self._readers: dict[bytes, Reader] = {}  # by ticket
        self._paces: dict[bytes, Pace] = {}
        self._offers, self._departures = Changes(), Changes()
        self._stop_ticking: Stop = nothing

    @property
    def port(self) -> int:
        return self._entered().port

    @property
    def subscribers(self) -> list[Replica]:
        replicas = self._replicas.copy().items()
        return [Replica(address_text(conn.peer_address), version) for conn, version in replicas]

    @public_call
    async def publish(self, state: Mapping[str, Any], version: int, *, dtype: Any = None) -> None:
        """Copy `state`, and offer the copy. It waits for no subscriber.

        If it raises or is cancelled, nothing of `state` is offered.

        Args:
            state: Tensors, arrays or DTensors by name. Tied ones are held and sent once.
            version: A whole number, above the one before.
            dtype: What is floating-point is cast to it.

        Raises:
            AccessError: a tensor has no memory. The error names it.
        """
        self._entered()
        items, cast = _shards.items_of(state), _name_of_float(dtype)
        if isinstance(version, bool) or not hasattr(version, "__index__"):
            raise TypeError(f"a version is a whole number, not {version!r}")
        if not -(1 << 63) <= (version := operator.index(version)) < 1 << 63:
            raise ValueError(f"a version must fit 64 bits, and {version} does not")
        async with self._publishing:
            if self._version is not None and version <= self._version:
                raise ValueError(f"versions must rise, and {version} follows {self._version}")
            await addons.gpus_settled(value for _, value in items)
            layout = await _shards.in_thread(
                lambda: Layout(list(_shards.shards_of(items, write=False)), cast)
            )
            buffer = await self._memory_for(max(1, layout.nbytes))
            await _shards.in_thread(layout.fill, buffer)
            self._entered()
            self._snapshots.append(Snapshot(version, layout.manifest, buffer))
            self._version, self._published_at = version, anyio.current_time()
            self._offers.announce()

    async def _memory_for(self, nbytes: int) -> aiordma.Buffer:
        if len(self._snapshots) == 2:
            self._snapshots.remove(replaced := to_replace(*self._snapshots))
            self._offers.announce()
            await replaced.retire()
            buffer = replaced.buffer
            del replaced.buffer  # a frozen subscriber's handler may keep the rest
            if len(buffer) == nbytes:
                return buffer
            del buffer
        return aiordma.allocate(nbytes)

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
        service.handle(_wire.OFFERS)(self._offer)
        service.handle(_wire.MANIFEST)(self._describe)
        service.handle(_wire.READ)(self._lend)
        service.handle(_wire.REPORT)(self._hear)
        self._server = await aiordma.serve(service, *self._address, config=self._config)
        self._driver = current_driver()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._server is not None
        self._is_closed = True
        try:
            if kind is None:
                with anyio.move_on_after(self._config.close_timeout):
                    await self._let_readers_finish()
        finally:
            self._stop_ticking()
            self._snapshots = []
            for conn in list(self._server.connections.values()):
                conn.abort()
            await self._server.__aexit__(kind)

    async def _let_readers_finish(self) -> None:
        def all_have_it() -> bool:
            return all(version == self._version for version in self._replicas.values())

        with anyio.CancelScope(deadline=self._published_at + _SECONDS_TO_BEGIN):
            await self._departures.until(all_have_it)
        await self._departures.until(lambda: not self._readers)

    # The subscribers' calls.

    async def _offer(self, _: None) -> AsyncIterator[_wire.Offer]:
        def offer() -> _wire.Offer:
            return _wire.Offer(self._run, {each.version: each.digest for each in self._snapshots})

        self._replicas.setdefault(conn := rpc.context().connection, None)
        try:
            while True:
                yield (sent := offer())
                await self._offers.until(lambda: offer() != sent)
        finally:
            self._replicas.pop(conn, None)
            self._departures.announce()

    async def _describe(self, digest: bytes) -> bytes:
        """Empty if that snapshot has been replaced."""
        return next((each.manifest for each in self._snapshots if each.digest == digest), b"")

    async def _lend(self, want: _wire.Want) -> AsyncIterator[_wire.Route]:
        """The stream ends when the snapshot is retired."""
        snapshot = next((each for each in self._snapshots if each.version == want.version), None)
        if snapshot is None or want.run != self._run or want.ticket in self._readers:
            return
        self._readers[want.ticket] = reader = Reader(rpc.context().connection, want)
        snapshot.readers.add(reader)
        try:
            reader.grant = await reader.conn.expose(snapshot.buffer, "r")
            self._join(snapshot, reader)
            while not snapshot.is_retired:
                yield (sent := _route_of(reader))
                await reader.changes.until(lambda: snapshot.is_retired or _route_of(reader) != sent)
        finally:
            if reader.chain is not None:
                reader.chain.leave(reader)
            del self._readers[want.ticket]
            snapshot.readers.remove(reader)
            self._departures.announce()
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

    async def _hear(self, report: _wire.Report) -> None:
        if (conn := rpc.context().connection) in self._replicas:
            self._replicas[conn] = report.version
            self._departures.announce()
        if (reader := self._readers.get(report.ticket)) is None or reader.conn is not conn:
            return
        if report.done > reader.done:
            reader.advanced_at = anyio.current_time()
        if reader.chain is None:
            reader.done = report.done
            return
        reader.chain.heard(reader, report.done)
        if (failed := self._readers.get(report.failed)) is not None and failed is reader.source:
            reader.chain.unreachable(failed)
        if self._stop_ticking is nothing:
            self._tick_later()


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
