"""Direct access on verbs: the card reads and writes pinned memory, through lanes."""

from collections.abc import Callable
from functools import partial

import msgspec

from ..._base.errors import ProtocolError, RegistrationError, TransferError
from ..._base.log import log
from ..._loop import Driver, call_off_loop
from ..._memory import Loan
from ..._memory.reuse import Reuse
from ..._memory.spans import Spans
from ..direct import DirectAccess, Target, revoked_error
from .choice import Choosers, Resolved
from .detours import DetouringLanes
from .exports import Exports
from .rail import (
    Accept,
    Avoid,
    Close,
    Closed,
    Moved,
    MovedSeen,
    NewKey,
    Open,
    Rail,
    Readdress,
    RingSignal,
    Signal,
    warn_of_slow,
)
from .references import References
from .responder import Responder
from .scheduler import Keys, Transfer
from .tally import Tally

_decode_signal = msgspec.msgpack.Decoder(Signal).decode


class VerbsAccess(DirectAccess):
    """Joins this side's `Lanes`, which start transfers, its `Exports`, and its `Responder`.

    A transfer that is cancelled waits until the card has finished with its local memory.
    """

    uses_a_card = True

    on_ring_signal: Callable[[RingSignal], None]  # the link sets it

    def __init__(
        self, driver: Driver, rails: list[Rail], per_rail: int, tell_peer: Callable[[bytes], None]
    ) -> None:
        self._driver = driver
        self._rails = rails
        self._tell_peer = tell_peer
        self._slow_rails = sum(bool(rail.faster_rate) << n for n, rail in enumerate(rails))
        self._choosers = choosers = Choosers(rails)
        self.lanes = DetouringLanes(driver, rails, per_rail, self._signal, choosers, self._submit)
        self._scheduler = self.lanes.scheduler
        self._scheduler.find_keys = self._find_keys
        self.start = self._scheduler.start  # type: ignore[method-assign]
        self._exports = Exports(driver, rails, choosers, self._signal)
        self.is_pinned = self._exports.is_pinned  # type: ignore[method-assign]
        self._reuse = Reuse(driver)
        self._references = References(self._reuse, rails[0].route.config.gpudirect)
        self.lend = self._references.lend  # type: ignore[method-assign]
        self._responder = Responder(driver, rails, self._signal)
        self._tally = Tally(driver, self._scheduler, self._signal)
        self._pinning: set[Transfer] = set()
        self._warned = False

    def _signal(self, message: Signal) -> None:
        if isinstance(message, Open):
            self._follow_gid(message.rail)
        if not self._scheduler.is_closed:
            self._tell_peer(msgspec.msgpack.encode(message))

    def _follow_gid(self, number: int) -> None:
        """Before either end of a lane is made, so that the peer hears of a new address in time."""
        rail = self._rails[number]
        if rail.follow_gid(may_readdress=True):
            self._signal(Readdress(number, rail.near.gid))

    def signalled(self, message: bytes) -> None:
        try:
            signal = _decode_signal(message)
        except msgspec.DecodeError as error:
            raise ProtocolError(f"it sent a malformed lane signal: {error}") from None
        match signal:
            case Open(rail=rail) | Readdress(rail=rail) if rail >= len(self._rails):
                raise ProtocolError("it named a path that does not exist")
            case Open():
                self._follow_gid(signal.rail)
                self._responder.open(signal)
            case Close():
                self._responder.close_lane(signal.lane)
            case Accept():
                self.lanes.accepted(signal)
            case Closed():
                self.lanes.closed(signal)
            case Readdress():
                self._rails[signal.rail].follow_peer(signal.gid)
            case Avoid():
                self._exports.avoid(signal)
            case NewKey():
                self.lanes.new_key(signal)
            case Moved():
                self._tally.peer_reported(signal)
            case MovedSeen():
                self._tally.peer_answered()
            case RingSignal():
                self.on_ring_signal(signal)

    def _warn(self, error: RegistrationError) -> None:
        if not self._warned and not self._scheduler.is_closed:
            self._warned = True
            log("warning", "memory cannot be pinned, so it is copied", reason=error.strerror)

    # The side that owns the memory.

    async def pin(self, memory: Loan) -> None:
        try:
            await self._exports.pin(memory)
        except RegistrationError as error:
            self._references.refused(memory)
            self._warn(error)

    def export(self, memory: Loan, serial: int) -> bytes:
        return self._exports.key(memory, serial)

    def offer(self, loan: Loan) -> bytes:
        return self._exports.key(loan, 0)

    def moved_by_peer(self) -> tuple[int, int]:
        return self._tally.peers

    def withdraw(self, serial: int, *, force: bool) -> bool:
        self._exports.forget(serial)
        if force:
            self._responder.fence()
        return not self._responder.lanes

    # The side that reads and writes it.

    async def transfer(self, target: Target, local: Loan, spans: Spans, *, write: bool) -> bool:
        return await self._scheduler.start(target, local, spans, write).wait()

    def _find_keys(self, transfer: Transfer) -> None:
        target = transfer.target
        target.resolved = target.resolved or self._choosers.resolve(target.key)
        if transfer.loan.may_share and not self._scheduler.is_closed:
            self._reuse.apply_to(transfer.loan)
        self._submit(transfer, target.resolved)

    def _submit(self, transfer: Transfer, remote: Resolved) -> None:
        """Once both sides' keys are known, which may mean pinning in a thread."""
        if self._has_stopped(transfer):
            return
        if (lkeys := remote[2].known_keys(transfer.loan)) is not None:
            return self._start(transfer, lkeys, remote)
        self._pinning.add(transfer)
        pinned = partial(self._pinned, transfer, remote)
        call_off_loop(self._driver, remote[2].pinning(transfer.loan), pinned)

    def _has_stopped(self, transfer: Transfer) -> bool:
        if self._scheduler.is_closed:
            transfer.stop(_ended())
        elif transfer.target.revoked:
            transfer.stop(revoked_error())
        if stopped := transfer.is_idle or transfer.error is not None:
            self.lanes.stranded.discard(transfer)
            self._pinning.discard(transfer)
        return stopped

    def _pinned(self, transfer: Transfer, remote: Resolved, failure: Exception | None) -> None:
        if self._has_stopped(transfer):
            return
        if failure is not None and not isinstance(failure, RegistrationError):
            raise failure
        lkeys = remote[2].keys_once_pinned(transfer.loan)
        if failure is not None and not lkeys.rails:
            self._warn(failure)
        self._start(transfer, lkeys, remote)

    def _start(self, transfer: Transfer, lkeys: Keys, remote: Resolved) -> None:
        if lkeys.rails & self._slow_rails:
            warn_of_slow(self._rails, lkeys.rails)
        self.lanes.stranded.discard(transfer)
        self._scheduler.submit(transfer, lkeys, remote[0], remote[1])
        self._pinning.discard(transfer)

    def target_revoked(self, target: Target) -> None:
        for transfer in self._scheduler.waiting_for(target):
            transfer.stop(revoked_error())

    def final_report(self) -> bytes:
        report = self._tally.unreported(wants_answer=False)
        return b"" if report is None else msgspec.msgpack.encode(report)

    def forked(self) -> None:
        self._scheduler.is_closed = True

    def close(self) -> None:
        self._scheduler.is_closed = True
        self._tally.close()
        self._responder.close()
        self.lanes.close(_ended())
        self._exports.close()
        self._reuse.close()
        for transfer in list(self._pinning):
            transfer.stop(_ended())


def _ended() -> TransferError:
    return TransferError("the connection ended")
