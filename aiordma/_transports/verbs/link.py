"""The verbs link: a wire for frames, and lanes for reads and writes."""

from contextlib import ExitStack
from typing import Annotated

import msgspec

from ..._base.errors import Error, ProtocolError, RegistrationError, TransferError, fresh
from ..._base.log import log
from ..._loop import Flag, despite_cancellation
from ..._memory import Loan
from ..._memory.spans import Spans
from ..._protocol.frames import Part
from ..handshake import Handshake
from ..link import Link, LinkStatistics, Sink, Target
from .completions import has_failed, watch_events
from .lanes import Lanes
from .pipe import RING_BYTES
from .rail import Accept, Close, Closed, Open, Rail, Signal
from .responder import Responder
from .transfer import Keys, Transfer
from .wire import MAX_PIECE, Wire


class _Key(msgspec.Struct, array_like=True):
    address: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    rkeys: list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] | None]  # one for each rail


_decode_key = msgspec.msgpack.Decoder(_Key).decode
_decode_signal = msgspec.msgpack.Decoder(Signal).decode


class VerbsLink(Link):
    max_piece = MAX_PIECE
    all_or_nothing = direct_messages = True

    def __init__(
        self, handshake: Handshake, wire: Wire, rails: list[Rail], declined: dict[str, str]
    ) -> None:
        self._driver = handshake.driver
        self._stream = handshake.stream
        self._wire = wire
        self._rails = rails
        self._declined = declined
        self._lanes = Lanes(self._driver, rails, handshake.config.verbs.lanes, self._signal)
        self._responder = Responder(rails, self._signal)
        self._warned = False
        self._cleanup = ExitStack()
        for rail in rails:
            self._cleanup.callback(rail.device.share().release)
        self.try_send = wire.pipe.try_send  # type: ignore[method-assign]
        self.poll = wire.completions.poll  # type: ignore[method-assign]

    def forked(self) -> None:
        self._wire.pipe.close()
        self._wire.completions.closed = True
        for lane in self._lanes.lanes.values():
            lane.completions.closed = True

    def start(self, sink: Sink) -> None:
        self._sink = sink
        wire = self._wire
        wire.pipe.feed, wire.pipe.writable = sink.parser.feed, sink.writable
        wire.completions.failed = sink.link_lost
        for rail in self._rails:
            self._cleanup.callback(watch_events(self._driver, rail.device, self._check))
        self._stream.watch_for_end(self._lost)
        wire.completions.watch()

    def try_send(self, *parts: Part) -> int:
        """Each instance calls the pipe's own method instead, to save this frame."""
        return self._wire.pipe.try_send(*parts)

    def _lost(self, cause: Exception) -> None:
        self._wire.completions.poll()
        if not self._wire.pipe.closed:
            self._sink.link_lost(cause)

    def _check(self) -> None:
        if not self._wire.pipe.closed and has_failed(self._wire.qp):
            self._lost(OSError(f"{self._rails[0].near} reported a fault"))
        if not self._wire.pipe.closed:
            self._lanes.check()

    def _signal(self, signal: Signal) -> None:
        self._sink.signal(msgspec.msgpack.encode(signal))

    def signalled(self, message: bytes) -> None:
        try:
            signal = _decode_signal(message)
        except msgspec.DecodeError as error:
            raise ProtocolError(f"it sent a malformed lane signal: {error}") from None
        match signal:
            case Open():
                self._responder.open(signal)
            case Close():
                self._responder.close_lane(signal.lane)
            case Accept():
                self._lanes.accepted(signal)
            case Closed():
                self._lanes.closed(signal)

    async def pin(self, memory: Loan) -> None:
        for rail in self._rails if memory.nbytes else ():
            try:
                await memory.pins.on(rail.device)
            except RegistrationError as error:
                if not self._warned and not self._wire.pipe.closed:
                    self._warned = True
                    reason = error.strerror
                    log("warning", "memory cannot be pinned, so it is copied", reason=reason)

    def export(self, memory: Loan, serial: int) -> bytes:
        regions = [memory.pins.regions.get(rail.device) for rail in self._rails]
        key = _Key(memory.address, [region.rkey if region else None for region in regions])
        return msgspec.msgpack.encode(key) if any(regions) else b""

    def withdraw(self, serial: int, *, force: bool) -> bool:
        if force:
            self._responder.fence()
        return not self._responder.lanes

    async def transfer(self, target: Target, local: Loan, spans: Spans, *, write: bool) -> bool:
        try:
            key = _decode_key(target.key)
        except msgspec.DecodeError:
            return False
        await self.pin(local)
        keys = {
            rail: Keys(region.lkey, rkey)
            for rail, rkey in zip(self._rails, key.rkeys, strict=False)
            if rkey is not None and (region := local.pins.regions.get(rail.device))
        }
        if self._wire.pipe.closed:
            raise TransferError("the connection ended")
        if not keys:
            return False
        idle = Flag(self._driver)
        transfer = Transfer(target, write, local.address, key.address, keys, spans, idle)
        self._lanes.submit(transfer)
        try:
            await idle.wait()
        finally:
            if not idle.is_set:
                transfer.stop(Error("cancelled"))
                await despite_cancellation(idle.wait)
        if transfer.error is not None:
            raise fresh(transfer.error)
        return True

    def target_revoked(self) -> None:
        self._lanes.drop_revoked()

    def statistics(self) -> LinkStatistics:
        return LinkStatistics(
            wakeups=self._wire.completions.wakeups + self._lanes.wakeups,
            work_requests=self._wire.pipe.posted + self._lanes.posted,
            pinned_bytes=0 if self._wire.pipe.closed else 2 * RING_BYTES,
            lanes=len(self._lanes.lanes),
            lane_resets=self._lanes.resets,
            binding=self._rails[0].device.binding,
            paths=tuple(rail.statistics() for rail in self._rails),
            paths_declined=dict(self._declined),
        )

    def abort(self) -> None:
        self._responder.close()
        self._lanes.close(TransferError("the connection ended"))
        self._wire.close()
        self._cleanup.close()
        self._stream.abort()
