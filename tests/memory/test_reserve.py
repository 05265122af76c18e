"""The mappings that a connection keeps for its next large messages."""

from aiordma._memory.reserve import Reserve

from ..support.helpers import MIB


def test_beyond_its_limit_the_oldest_go():
    reserve = Reserve(3 * MIB)
    mappings = [reserve.take(MIB)[0] for _ in range(4)]
    for mapping in mappings:
        reserve.keep(mapping)
    assert reserve.nbytes == 3 * MIB
    taken = [reserve.take(MIB) for _ in range(4)]
    assert taken[:3] == [(mapping, True) for mapping in mappings[:0:-1]]
    assert not taken[3][1] and reserve.nbytes == 0
