"""Where a connection's RDMA cards are chosen: list the ports, pair them with the peer's, and test.

The handshake calls `open_link` on both sides at once. Each side lists its usable ports
(`survey.py`) and sends the list. `side_by_side.py` or `one_by_one.py` then finds the pairs that
work.

It promises that:

- only devices and ports that `VerbsConfig` allows are used;
- a path is used only after a test write of more than one MTU has arrived intact in each direction;
- the reason for each unusable port and failed path is kept, for `paths_declined` or the error;
- if no path works, it frees all that it opened and raises `Declined`, in time for the next
  transport to be tried.
"""

from contextlib import ExitStack
from functools import partial

from ..._loop import off_loop
from ..._protocol.handshake import CARDS
from ..._rdma.topology import is_slow
from ..handshake import Handshake
from ..link import Declined, Link
from . import one_by_one, path, side_by_side
from .link import VerbsLink
from .path import Endpoints
from .rail import Rail, warn_of_slow
from .survey import Survey


async def open_link(handshake: Handshake) -> Link:
    """Choose the paths to the peer, and return a link over them. The first carries the frames."""
    config = handshake.config.verbs
    look = partial(Survey, config, handshake.stream.local_address[0])
    with ExitStack() as undo, ExitStack() as always:
        survey = await off_loop(handshake.driver, look, Survey.close)
        always.callback(survey.close)
        if not survey.endpoints:
            survey.host.doubt()
            raise Declined(f"no usable port ({survey.reasons()})")
        ours = Endpoints(
            survey.endpoints,
            stripes=min(len(config.devices), path.MAX_ENDPOINTS) or 1,
            named=bool(config.devices),
            frugal=len(survey.devices) > 1 and survey.host.wants_one_card(survey.devices),
        )
        theirs = await handshake.swap(ours)
        is_flexible = CARDS in handshake.peer_features
        several = is_flexible and (ours.has_several or theirs.has_several)
        find_rails = side_by_side.find_rails if several else one_by_one.find_rails
        rails, channel = await find_rails(handshake, survey, ours, theirs, undo)
        if channel is None:
            survey.host.doubt()
            raise Declined(f"no path works ({survey.reasons() or _mismatch(ours, theirs)})")
        for rail in rails:
            rail.is_flexible = is_flexible
            if not config.devices and is_slow(rail.near.rate, survey.fastest):
                rail.faster_rate = survey.fastest
        warn_of_slow(rails, 1)
        _mark_devices(rails)
        if several:  # or the next connect would have to open the unused ones again
            undo.push(always.pop_all())
        return VerbsLink(handshake, channel, rails, survey.declined, undo.pop_all())


def _mark_devices(rails: list[Rail]) -> None:
    """So that `Buffer.pin` pins where this connection would."""
    has_home = any(rail.is_home for rail in rails)
    for rail in rails:
        if rail.is_home or not rail.is_automatic:
            rail.device.takes = "any"
        elif not has_home:
            rail.device.takes = rail.device.takes or "nearest"


def _mismatch(ours: Endpoints, theirs: Endpoints) -> str:
    here, there = (sorted({e.fabric for e in side.endpoints}) for side in (ours, theirs))
    return f"this side has {here} and the peer {there}"
