"""Encoding the items of a `send_many` a batch at a time, so that its memory is bounded."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from .._loop import unprotected
from .._protocol.frames import Encoded
from .codec import Codec
from .sender import take_some
from .snapshot import snapshot

_STEP_ITEMS = 1024
_STEP_BYTES = 1 << 20
_READ_AHEAD = 4 << 20  # more would only delay a generator's first item, and hold more copies
_STORED_BATCH = 64 << 20  # of copies that encoding has made; items beyond that are encoded twice


class Batches:
    """Call `step` until it `is_done`. Any one thread may, if it has `codec` to itself.

    All of a list, tuple or deque is checked before the first batch. Any other iterable is read
    only as far as one batch, of about `queue_bytes` or `_READ_AHEAD`, whichever is less.
    """

    def __init__(self, items: Iterable[Any], codec: Codec, queue_bytes: int) -> None:
        self.is_done = False
        self._codec = codec
        self._messages: Iterator[Encoded] = map(codec.encode, items)
        self._batch: list[Encoded] = []
        self._are_stored = type(items) in (list, tuple, deque)
        self._unchecked = items if self._are_stored else None
        if not self._are_stored:  # a generator may refill what it has yielded
            self._messages = map(_frozen, self._messages)
        self._batch_bytes = _STORED_BATCH if self._are_stored else min(queue_bytes, _READ_AHEAD)
        self._room = self._batch_bytes
        self._has_more = False

    @unprotected
    def step(self) -> list[Encoded]:
        """Encode a few items. Returns the batch if that completes one, and else nothing."""
        some, cost, has_ended = take_some(
            self._messages, _STEP_ITEMS, _STEP_BYTES, self._codec.max_message, self._are_stored
        )
        if self._room > 0:
            self._batch += some
            self._room -= cost
        elif some:
            self._has_more = True
        if not has_ended and (self._room > 0 or self._unchecked is not None):
            return []
        if self._has_more and self._unchecked is not None:
            rest = itertools.islice(self._unchecked, len(self._batch), None)
            self._messages, has_ended = map(self._codec.encode, rest), False
        batch, self._batch, self._room = self._batch, [], self._batch_bytes
        self._unchecked, self.is_done = None, has_ended
        return batch


def _frozen(message: Encoded) -> Encoded:
    return snapshot(message).freeze()
