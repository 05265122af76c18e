"""The owner's side of direct access: pinning memory on the right cards, and making its key."""

import time
from collections.abc import Callable
from functools import partial

from ..._base.errors import RegistrationError
from ..._loop import Driver, call_off_loop, off_loop
from ..._memory import Loan
from .choice import Chooser, Choosers, is_long
from .rail import Avoid, NewKey, Rail, Signal, warn_of_slow

_AVOID_SECONDS = 30.0
_LONGEST_NEW_KEY = 32000  # which fits a frame


class Exports:
    """Makes the keys of one connection's grants and messages, for `VerbsAccess`.

    A key covers only some rails. If those fail the peer, it asks for another, on other cards.
    """

    def __init__(
        self,
        driver: Driver,
        rails: list[Rail],
        choosers: Choosers,
        signal: Callable[[Signal], None],
    ) -> None:
        self._driver = driver
        self._rails = rails
        self._choosers = choosers
        self._signal = signal
        self._slow_rails = sum(bool(rail.faster_rate) << n for n, rail in enumerate(rails))
        self._granted: dict[int, Loan] = {}
        self._repinning: set[int] = set()
        self._avoided, self._avoided_until = 0, 0.0
        self._usual = choosers.among(choosers.every_rail, owner=True)

    def _chooser(self) -> Chooser:
        if not self._avoided:
            return self._usual
        if time.monotonic() >= self._avoided_until:
            self._avoided = 0
        every = self._choosers.every_rail
        return self._choosers.among(every & ~self._avoided or every, owner=True)

    def is_pinned(self, memory: Loan) -> bool:
        return self._chooser().known_keys(memory) is not None

    async def pin(self, memory: Loan) -> None:
        """It raises `RegistrationError` only if no card has the memory."""
        if (chooser := self._chooser()).known_keys(memory) is not None:
            return
        try:
            await off_loop(chooser.pinning(memory), driver=self._driver)
        except RegistrationError:
            if not chooser.keys_once_pinned(memory).rails:
                raise
        else:
            found = chooser.keys_once_pinned(memory)
            if is_long(memory):
                await off_loop(partial(chooser.exported, memory, found), driver=self._driver)

    def key(self, memory: Loan, grant: int) -> bytes:
        """It is empty unless some card has all of `memory`. A message is of `grant` 0."""
        chooser = self._chooser()
        found = chooser.known_keys(memory) or chooser.keys_once_pinned(memory)
        if not (memory.nbytes and found.rails):
            return b""
        if not found.rails & ~self._slow_rails:
            warn_of_slow(self._rails, found.rails)
        if grant:
            memory.forbid_resizes()
        if grant and len(self._rails) > 1:
            self._granted[grant] = memory
        return chooser.exported(memory, found)

    def forget(self, grant: int) -> None:
        self._granted.pop(grant, None)

    def avoid(self, request: Avoid) -> None:
        """Keep keys off those rails for a while."""
        self._avoided, self._avoided_until = request.rails, time.monotonic() + _AVOID_SECONDS
        if request.grant and request.grant not in self._repinning:
            self._send_new_key(request.grant)

    def _send_new_key(self, grant: int) -> None:
        if (memory := self._granted.get(grant)) is None:
            return self._signal(NewKey(grant, b""))

        def pinned(_: Exception | None) -> None:
            self._repinning.discard(grant)
            # It may have been revoked meanwhile, and then the memory is no longer ours to offer.
            is_live = grant in self._granted and memory.is_intact()
            key = self.key(memory, grant) if is_live else b""
            self._signal(NewKey(grant, key if len(key) <= _LONGEST_NEW_KEY else b""))

        if memory.is_intact():
            self._repinning.add(grant)
            call_off_loop(self._driver, self._chooser().pinning(memory), pinned)
        else:
            pinned(None)

    def close(self) -> None:
        self._granted.clear()
