"""Direct access on verbs: the card reads and writes pinned memory, through lanes."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from ..._base.errors import Error, ProtocolError, RegistrationError, TransferError, fresh
from ..._base.log import log
from ..._loop import Driver, Flag, despite_cancellation
from ..._memory import Loan
from ..._memory.spans import Spans
from ..direct import DirectAccess, Target
from .lanes import Lanes
from .rail import Accept, Close, Closed, Open, Rail, Signal
from .responder import Responder
from .transfer import Keys, Transfer


class _Key(msgspec.Struct, array_like=True):
    """What `export` tells the peer: where the memory is, and the card's keys for it."""

    address: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    rkeys: list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] | None]  # one for each rail


_decode_key = msgspec.msgpack.Decoder(_Key).decode
_decode_signal = msgspec.msgpack.Decoder(Signal).decode


class VerbsAccess(DirectAccess):
    """Joins this side's `Lanes`, which start transfers, and the `Responder` to the peer's.

    A transfer that is cancelled waits until the card has finished with its local memory.
    """

    suits_messages = True

    def __init__(
        self, driver: Driver, rails: list[Rail], per_rail: int, tell_peer: Callable[[bytes], None]
    ) -> None:
        def signal(message: Signal) -> None:
            tell_peer(msgspec.msgpack.encode(message))

        self._driver = driver
        self._rails = rails
        self.lanes = Lanes(driver, rails, per_rail, signal)
        self._responder = Responder(rails, signal)
        self._warned = self._closed = False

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
                self.lanes.accepted(signal)
            case Closed():
                self.lanes.closed(signal)

    async def pin(self, memory: Loan) -> None:
        for rail in self._rails if memory.nbytes else ():
            try:
                await memory.pins.on(rail.device)
            except RegistrationError as error:
                if not self._warned and not self._closed:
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
        if self._closed:
            raise TransferError("the connection ended")
        if not keys:
            return False
        idle = Flag(self._driver)
        transfer = Transfer(target, write, local.address, key.address, keys, spans, idle)
        self.lanes.submit(transfer)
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
        self.lanes.drop_revoked()

    def forked(self) -> None:
        self._closed = True
        for lane in self.lanes.lanes.values():
            lane.completions.closed = True

    def close(self) -> None:
        self._closed = True
        self._responder.close()
        self.lanes.close(TransferError("the connection ended"))
