"""Where a connection's RDMA cards are chosen: list the ports, pair them with the peer's, and test.

The handshake calls `open_link` on both sides at once. Each side lists its usable ports
(`survey.py`) and sends the list. `side_by_side.py` then finds the pairs that work.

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
from ..._rdma.topology import is_slow
from ..handshake import Handshake
from ..link import Declined, Link
from .link import VerbsLink
from .path import MAX_ENDPOINTS, Endpoints
from .rail import Rail, warn_of_slow
from .side_by_side import find_rails
from .survey import Survey


async def open_link(handshake: Handshake) -> Link:
    """Choose the paths to the peer, and return a link over them. The first carries the frames."""
    config = handshake.config.verbs
    look = partial(Survey, config, handshake.stream.local_address[0])
    with ExitStack() as undo:
        survey = await off_loop(look, Survey.close, driver=handshake.driver)
        undo.callback(survey.close)  # not sooner, or each connect would open the unused cards anew
        if not survey.endpoints:
            survey.host.doubt()
            raise Declined(f"no usable port ({survey.reasons()})")
        ours = Endpoints(
            survey.endpoints,
            named=min(survey.named, MAX_ENDPOINTS),
            frugal=len(survey.devices) > 1 and survey.host.wants_one_card(survey.devices),
        )
        theirs = await handshake.swap(ours)
        rails, channel = await find_rails(handshake, survey, ours, theirs, undo)
        if channel is None:
            survey.host.doubt()
            raise Declined(f"no path works ({survey.reasons() or _mismatch(ours, theirs)})")
        for rail in rails:
            if not survey.named and is_slow(rail.near.rate, survey.fastest):
                rail.faster_rate = survey.fastest
        warn_of_slow(rails, 1)
        _mark_devices(rails)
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
