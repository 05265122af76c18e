"""Who reads from whom, among subscribers that want the same bytes of one snapshot.

They form a chain. The first reads from the publisher, and each other from the one before it, a
chunk behind. So every link carries one copy, and all finish at almost the same time. One that holds
up those behind it is moved to the end.

There is no I/O and no clock here, so that a simulation can run the same code.
"""

from collections.abc import Callable

TICK_SECONDS = 0.25
SILENT_SECONDS = 0.75  # with no byte moving, after which others read around a member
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
    """One subscriber's download. `changed` is called when its `source` or `has_readers` is new."""

    def __init__(self, chunks: int, can_relay: bool, changed: Callable[[], object]) -> None:
        self.chunks = chunks
        self.can_relay = can_relay
        self.changed = changed
        self.done = 0
        self.source: Member | None = None  # or else the publisher
        self.has_readers = False
        self.is_silent = False
        self.failed_sources = 0
        self.was_moved = False
        self.slow_readers = 0
        self.window: tuple[float, int, int] | None = None  # when it began, `done` and the source's

    @property
    def has_finished(self) -> bool:
        return self.done >= self.chunks

    @property
    def serves(self) -> bool:
        return self.can_relay and not self.is_silent


class Chain:
    def __init__(self, pace: Pace) -> None:
        self.members: list[Member] = []
        self._pace = pace

    def join(self, member: Member) -> None:
        """At the end, but ahead of doubtful ones there that have little to lose by waiting."""
        index = len(self.members)
        while index and _gives_way(self.members[index - 1]):
            index -= 1
        self.members.insert(index, member)
        self._route()

    def leave(self, member: Member) -> None:
        self.members.remove(member)
        self._route()

    def heard(self, member: Member, done: int) -> None:
        before = member.is_silent, member.has_finished
        member.done, member.is_silent = done, False
        if (member.is_silent, member.has_finished) != before:
            self._route()

    def fell_silent(self, member: Member) -> None:
        member.is_silent = True
        self._move_to_end(member)

    def source_failed(self, member: Member) -> None:
        """The second time, it is more likely `member` that reaches nobody, so it goes alone."""
        member.failed_sources += 1
        if member.failed_sources > 1 or member.source is None:
            self._route()
        else:
            member.source.can_relay = False
            self._move_to_end(member.source)

    def tick(self, now: float) -> None:
        """Call it every `TICK_SECONDS` while any member is not silent."""
        for member in list(self.members):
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
        self.members.remove(member)
        self.members.append(member)
        self._route()

    def _route(self) -> None:
        sources: dict[Member, Member | None] = {}
        latest = None
        for member in self.members:
            sources[member] = None if member.has_finished or member.failed_sources > 1 else latest
            latest = member if member.serves else latest
        # A relay that has finished does not wait for a reader that has fallen silent.
        read = {source for each, source in sources.items() if not each.is_silent}
        for member, source in sources.items():
            if (member.source, member.has_readers) != (source, member in read):
                member.window = member.window if source is member.source else None
                member.source, member.has_readers = source, member in read
                member.changed()


def _gives_way(member: Member) -> bool:
    has_little = member.done * 10 < member.chunks or member.is_silent
    return has_little and (member.was_moved or not member.serves)
