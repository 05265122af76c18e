"""Who reads from whom, among subscribers that want the same bytes of one snapshot.

They form a chain. The first reads from the publisher, and each other from the one before it, a
chunk behind. So every link carries one copy, and all finish at almost the same time. One that holds
up those behind it is moved to the end.

There is no I/O and no clock here, so that a simulation can run the same code.
"""

from collections.abc import Callable

TICK_SECONDS = 0.25
SILENT_SECONDS = 0.5  # with no byte moving, after which others read around a member
_WINDOW_SECONDS, _WINDOW_CHUNKS = 0.75, 8  # a rate is measured over at least this much
_SLOWER_BY = 3


def linger_seconds(reading_seconds: float) -> float:
    """How long a relay that has finished waits for its readers."""
    return max(1.0, reading_seconds / 10)


class Pace:
    """What chains for the same bytes have shown so far. It outlasts them."""

    fastest = 0.0  # chunks a second
    has_tried_another_head = False


class Member:
    """One subscriber's download. `changed` is called when `source` or `has_readers` may be new."""

    def __init__(self, chunks: int, can_relay: bool, changed: Callable[[], object]) -> None:
        self.chunks = chunks
        self.can_relay = can_relay
        self.changed = changed
        self.done = 0
        self.source: Member | None = None  # or else the publisher
        self.readers: set[Member] = set()  # but for those that are silent, which nobody waits for
        self.before: Member | None = None
        self.after: Member | None = None
        self.upstream: Member | None = None  # the nearest before it that serves
        self.is_silent = False
        self.failed_sources = 0
        self.was_moved = False
        self.slow_readers = 0
        self.window: tuple[float, int, int] | None = None  # when it began, `done` and the source's

    @property
    def has_readers(self) -> bool:
        return bool(self.readers)

    @property
    def has_finished(self) -> bool:
        return self.done >= self.chunks

    @property
    def serves(self) -> bool:
        return self.can_relay and not self.is_silent


class Chain:
    """A linked list, so that a change touches only its neighbours."""

    def __init__(self, pace: Pace) -> None:
        self._last: Member | None = None
        self._pace = pace

    @property
    def members(self) -> list[Member]:
        found, member = [], self._last
        while member is not None:
            found.append(member)
            member = member.before
        return found[::-1]

    def join(self, member: Member) -> None:
        """At the end, but ahead of doubtful ones there that have little to lose by waiting."""
        before, after = self._last, None
        while member.can_relay and before is not None and _gives_way(before):
            before, after = before.before, before
        self._link(before, member)
        self._link(member, after)
        _route(member)

    def leave(self, member: Member) -> None:
        _set_source(member, None)
        self._unlink(member)

    def _link(self, before: Member | None, after: Member | None) -> None:
        if before is not None:
            before.after = after
        if after is None:
            self._last = before
        else:
            after.before = before

    def _unlink(self, member: Member) -> None:
        after = member.after
        self._link(member.before, after)
        member.before = member.after = member.upstream = None
        _route(after)

    def heard(self, member: Member, done: int) -> None:
        before = member.is_silent, member.has_finished
        member.done, member.is_silent = done, False
        if (member.is_silent, member.has_finished) != before:
            _route(member)

    def fell_silent(self, member: Member) -> None:
        member.is_silent = True
        self._move_to_end(member)

    def source_failed(self, member: Member) -> None:
        """The second time, it is more likely `member` that reaches nobody, so it goes alone."""
        member.failed_sources += 1
        if member.failed_sources > 1 or member.source is None:
            _route(member)
        else:
            member.source.can_relay = False
            self._move_to_end(member.source)

    def tick(self, now: float) -> None:
        """Call it every `TICK_SECONDS` while any member is not silent."""
        for member in self.members:
            if not (member.is_silent or member.has_finished):
                self._measure(member, now)

    def _measure(self, member: Member, now: float) -> None:
        pace, window = self._pace, member.window
        least = max(_WINDOW_SECONDS, _WINDOW_CHUNKS / pace.fastest if pace.fastest else 0)
        if window is not None and now - window[0] < least:
            return
        member.window = now, member.done, member.source.done if member.source else member.chunks
        if window is None:
            return
        began, done, available = window
        rate = (member.done - done) / (now - began)
        pace.fastest = max(pace.fastest, rate)
        if not member.has_readers or member.done >= available:  # it was only waiting for its source
            return
        is_worth_a_try = 0 < rate * 4 * least < member.chunks - member.done
        if rate * _SLOWER_BY < pace.fastest:
            pace.fastest /= 2  # so that this ends, if it is everything that has become slow
            self._blame(member)
        elif is_worth_a_try and member.source is None and not pace.has_tried_another_head:
            # Behind a slow first member all are slow, so only trying another can tell.
            pace.has_tried_another_head = True
            self._move_to_end(member)

    def _blame(self, member: Member) -> None:
        """It may be its source that sends slowly, which shows when the next reader is slow too."""
        source = member.source
        self._move_to_end(member)
        if source is not None:
            source.slow_readers += 1
            if source.slow_readers > 1:
                self._move_to_end(source)

    def _move_to_end(self, member: Member) -> None:
        member.was_moved = True
        self._unlink(member)
        self._link(self._last, member)
        self._link(member, None)
        _route(member)


def _route(first: Member | None) -> None:
    """Give `first` its source, and those after it for as long as that makes a difference."""
    member = first
    while member is not None:
        before = member.before
        upstream = before if before is None or before.serves else before.upstream
        if upstream is member.upstream and member is not first:
            return
        goes_alone = member.has_finished or member.failed_sources > 1
        member.upstream = upstream
        _set_source(member, None if goes_alone else upstream)
        member = member.after


def _set_source(member: Member, source: Member | None) -> None:
    old, member.source = member.source, source
    if old is not None:
        old.readers.discard(member)
    if source is not None and not member.is_silent:
        source.readers.add(member)
    if old is not source:
        member.window = None
    for each in filter(None, (member, old, source)):
        each.changed()


def _gives_way(member: Member) -> bool:
    has_little = member.done * 10 < member.chunks or member.is_silent
    return has_little and (member.was_moved or not member.serves)
