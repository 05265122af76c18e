"""The parts that need no connection: geometry, choosing a version, and the chain."""

import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiordma.weights._boxes import Box
from aiordma.weights._chain import SILENT_SECONDS, TICK_SECONDS, Chain, Member, Pace
from aiordma.weights._versions import Versions
from aiordma.weights._wire import Held, Offer, Run

boxes = st.lists(st.tuples(*[st.integers(0, 4)] * 4), max_size=4).map(
    lambda axes: [Box(*(tuple(axis[n + k] for axis in axes) for k in (0, 1))) for n in (0, 2)]
)


@given(boxes, st.integers(1, 30))
def test_the_runs_of_an_overlap_are_its_elements_in_order(pair, most):
    held, wanted = pair
    array = np.arange(held.volume, dtype="u2").reshape(held.size)
    if not (box := held.overlap(wanted)).volume:
        return
    runs = [run for part in box.split(most) for run in part.runs_in(held, 0, 2)]
    data = [
        array.tobytes()[at + n * step :][:size]
        for at, size, count, step in runs
        for n in range(count)
    ]
    assert b"".join(data) == array[box.slices_in(held)].tobytes()
    assert all(part.volume <= most for part in box.split(most))


def offer(name, recent, held=None, published=0.0, partners=None, **run):
    held = dict.fromkeys(held or recent, Held(b"", published))
    return Offer(Run(name, **{"started": 0.0} | run), held, recent, recent[0], partners)


def newest_of(*offers):
    (versions := Versions()).update(offers)
    return versions.newest and versions.newest.version


def test_a_version_that_is_kept_for_a_slow_reader_is_no_substitute_for_the_newest():
    assert newest_of(offer(b"a", [1, 4, 5], [1, 5]), offer(b"b", [1, 4], [1, 4])) is None
    assert newest_of(offer(b"a", [4, 6]), offer(b"b", [4, 5])) == 4  # each failed to publish one


def test_a_newcomer_tells_a_rank_that_has_restarted_from_one_that_is_only_late():
    late = offer(b"A", [100], started=6.0, published=7.0)
    assert newest_of(late, offer(b"b", [100], published=5.0)) == 100
    assert newest_of(late, offer(b"b", [100], published=5.0, partners=6.0)) == 100
    assert newest_of(late, offer(b"b", [100], published=5.0, partners=1.0)) is None
    assert newest_of(late, offer(b"b", [99, 100], published=5.0)) is None
    assert newest_of(late, offer(b"b", [99, 100], published=8.0, partners=1.0)) == 100


@given(st.lists(st.tuples(st.sampled_from("jjJlsfhd"), st.integers(0, 99)), max_size=60))
def test_each_member_reads_from_the_nearest_before_it_that_serves(steps):
    chain = Chain(Pace())
    for step, index in steps:
        if step in "jJ" or not chain.members:
            chain.join(Member(9, step == "j", lambda: None))
        else:
            member = chain.members[index % len(chain.members)]
            calls = {"l": chain.leave, "s": chain.fell_silent, "f": chain.source_failed}
            calls.get(step, partial(chain.heard, done=9 * (step == "d")))(member)
        nearest = None
        for member in (members := chain.members):
            goes_alone = member.has_finished or member.failed_sources > 1
            assert member.source is (None if goes_alone else nearest)
            assert member.readers == {x for x in members if x.source is member and not x.is_silent}
            nearest = member if member.serves else nearest


def test_a_member_that_reaches_no_relay_does_not_break_up_the_chain():
    chain, members = Chain(Pace()), [Member(9, True, lambda: None) for _ in range(6)]
    for member in members:
        chain.join(member)
    while members[4].source is not None:
        chain.source_failed(members[4])
    assert sum(member.source is None for member in members) == 2


def test_ranks_of_two_runs_do_not_make_one_version():
    def newest(*offers):
        versions.update([run and offer(run, held) for run, *held in offers])
        return versions.newest and versions.newest.version

    versions = Versions()
    assert newest((b"a", 4, 5), (b"b", 3, 4)) == 4
    assert newest((None,), (b"b", 3, 4)) is None
    assert newest((b"A", 4), (b"b", 3, 4)) is None
    assert newest((b"A", 1), (b"B", 1)) == 1
    assert newest((b"A", 1, 2), (b"c", 2)) == 2


def finishing_times(down, up=None, frozen=()):
    """Members that can take in `down` and send `up` chunks a tick, of 4,000."""
    chain, members = Chain(Pace()), [Member(4000, True, lambda: None) for _ in down]
    up = dict(zip(members, up or [100] * len(down), strict=True)) | {None: 100}
    times = {}
    for member in members:
        chain.join(member)
    for tick in itertools.takewhile(lambda _: len(times) < len(down), range(1, 200)):
        for member in list(chain.members):
            if members.index(member) not in frozen or tick < 10:
                source = member.source
                rate = min(down[members.index(member)], up[source])
                chain.heard(member, min(member.done + rate, source.done if source else 4000))
            elif tick == 10 + SILENT_SECONDS / TICK_SECONDS:
                chain.fell_silent(member)
            if member.has_finished:
                times.setdefault(members.index(member), tick)
        chain.tick(tick * TICK_SECONDS)
    return [times.get(index, 200) for index in range(len(down))]


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("fault", ["slow to receive", "slow to send", "frozen"])
def test_one_bad_member_hardly_delays_the_others(culprit, fault):
    rates = [5 if index == culprit else 100 for index in range(6)]
    times = finishing_times(
        rates if fault == "slow to receive" else [100] * 6,
        rates if fault == "slow to send" else None,
        [culprit] if fault == "frozen" else [],
    )
    del times[culprit]
    assert max(times) <= 1.5 * max(finishing_times([100] * 6)) == 60
