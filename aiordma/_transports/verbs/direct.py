"""Direct access on verbs: the card reads and writes pinned memory, through lanes."""

from collections.abc import Callable
from functools import partial

import msgspec

from ..._base.errors import ProtocolError, RegistrationError, TransferError
from ..._base.log import log
from ..._loop import Driver, call_off_loop, off_loop
from ..._memory import Loan
from ..._memory.pins import pin_all
from ..._memory.spans import Spans
from ..direct import DirectAccess, Target, revoked_error
from . import keys
from .engine import Transfer
from .lanes import Lanes
from .rail import Accept, Close, Closed, Open, Rail, Signal
from .responder import Responder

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
        self._devices = tuple(rail.device for rail in rails)
        self.lanes = Lanes(driver, rails, per_rail, signal)
        self._scheduler = self.lanes.scheduler
        self._scheduler.devices, self._scheduler.find_keys = self._devices, self._find_keys
        self.start = self._scheduler.start  # type: ignore[method-assign]
        self._responder = Responder(driver, rails, signal)
        self._pinning: set[Transfer] = set()
        self._warned = False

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

    def is_pinned(self, memory: Loan) -> bool:
        return keys.local(memory, self._devices).rails + 1 == 1 << len(self._devices)

    async def pin(self, memory: Loan) -> None:
        try:
            if not self.is_pinned(memory):
                await off_loop(self._driver, partial(pin_all, memory.pins, self._devices))
        except RegistrationError as error:
            self._warn(error)

    def _warn(self, error: RegistrationError) -> None:
        if not self._warned and not self._scheduler.is_closed:
            self._warned = True
            log("warning", "memory cannot be pinned, so it is copied", reason=error.strerror)

    def export(self, memory: Loan, serial: int) -> bytes:
        return keys.exported(memory, self._devices)

    def withdraw(self, serial: int, *, force: bool) -> bool:
        if force:
            self._responder.fence()
        return not self._responder.lanes

    async def transfer(self, target: Target, local: Loan, spans: Spans, *, write: bool) -> bool:
        return await self._scheduler.start(target, local, spans, write).wait()

    def _find_keys(self, transfer: Transfer, local: Loan) -> None:
        """Submit it once both sides' keys are known, which may mean pinning in a thread."""
        target = transfer.target
        remote = target.resolved = target.resolved or keys.remote(target.key, len(self._devices))
        if self._scheduler.is_closed:
            transfer.stop(_ended())
        elif not remote[1].rails or self.is_pinned(local):
            self._scheduler.submit(transfer, keys.local(local, self._devices), remote)
        else:
            self._pinning.add(transfer)
            pinned = partial(self._pinned, transfer, local, remote)
            call_off_loop(self._driver, partial(pin_all, local.pins, self._devices), pinned)

    def _pinned(
        self, transfer: Transfer, local: Loan, remote: keys.Resolved, failure: Exception | None
    ) -> None:
        if transfer.target.revoked:
            transfer.stop(revoked_error())
        if not transfer.is_idle:
            if isinstance(failure, RegistrationError):
                self._warn(failure)
            elif failure is not None:
                raise failure
            self._scheduler.submit(transfer, keys.local(local, self._devices), remote)
        self._pinning.discard(transfer)

    def target_revoked(self) -> None:
        self.lanes.drop_revoked()

    def forked(self) -> None:
        self._scheduler.is_closed = True

    def close(self) -> None:
        self._scheduler.is_closed = True
        self._responder.close()
        self.lanes.close(_ended())
        for transfer in list(self._pinning):
            transfer.stop(_ended())


def _ended() -> TransferError:
    return TransferError("the connection ended")
