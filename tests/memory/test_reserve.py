"""The mappings that a connection keeps for its next large messages."""

from aiordma._memory.reserve import Reserve

from ..support.helpers import MIB


def test_beyond_its_limit_the_oldest_go():
    reserve = Reserve(2 * MIB)
    mappings = [reserve.take(MIB)[0] for _ in range(3)]
    for mapping in mappings:
        reserve.keep(mapping)
    assert reserve.nbytes == 2 * MIB
    taken = [reserve.take(MIB) for _ in range(3)]
    assert taken[:2] == [(mappings[2], True), (mappings[1], True)]
    assert not taken[2][1] and reserve.nbytes == 0
