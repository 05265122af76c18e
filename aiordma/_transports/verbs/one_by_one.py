"""Testing paths one after another, in an order that each side works out for itself.

It serves when each side has one device, and with a peer that lacks the feature `CARDS`. Such a peer
takes exactly these steps, so neither they nor their order may change.
"""

from contextlib import ExitStack

import anyio

from ..._protocol.handshake import Ready
from ..handshake import Handshake, PeerDeclined
from ..link import Declined
from . import path
from .channel import FrameChannel
from .history import History
from .path import Endpoints
from .probe import Probe, patience
from .rail import Rail, pin_flush_target
from .survey import Survey

_MAX_FAILED_PATHS = 8


async def find_rails(
    handshake: Handshake, survey: Survey, ours: Endpoints, theirs: Endpoints, undo: ExitStack
) -> tuple[list[Rail], FrameChannel | None]:
    """The first path that works, or several if a side names several devices, and its channel."""
    stripes = max(ours.stripes, theirs.stripes)
    rails: list[Rail] = []
    first = None
    failures = failed_by_lid = 0
    pairs = list(path.pairings(ours.endpoints, theirs.endpoints, initiator=handshake.initiator))
    history = History(handshake, survey.host, pairs)
    with ExitStack() as always:
        for near, far in pairs:
            if len(rails) == stripes or failures == _MAX_FAILED_PATHS:
                break
            shares_near = any(rail.near.device == near.device for rail in rails)
            shares_far = any(rail.far.device == far.device for rail in rails)
            if (shares_near and ours.has_several) or (shares_far and theirs.has_several):
                continue
            if shares_near and shares_far:
                continue
            if not rails and near.fabric == "InfiniBand" and failed_by_lid == _MAX_FAILED_PATHS - 2:
                continue  # leave tries for the same ports with a global route header
            route = path.route(near, far, handshake.config)
            rail = Rail(survey.devices[near.device], near, far, route)
            try:
                if reason := history.reason_to_skip((near, far)):
                    raise Declined(reason)
                for each in (*rails, rail) if rails else ():
                    if not any(each.flush_target):  # the first too, since frames may leave it
                        with Declined.on_os_error("cannot pin a page"):
                            each.flush_target = await pin_flush_target(
                                handshake.driver, each.device, undo
                            )
                channel = await _prove(handshake, rail, failures, history)
            except Declined as declined:
                if not isinstance(declined, PeerDeclined):
                    await handshake.decline(str(declined))
                survey.declined[f"{near} to {far}"] = str(declined)
                failures += 1
                failed_by_lid += near.fabric == "InfiniBand"
                continue
            (always if rails else undo).callback(channel.close)
            rails.append(rail)
            first = first or channel
    return rails, first


async def _prove(handshake: Handshake, rail: Rail, failures: int, history: History) -> FrameChannel:
    """Test a path, and return its connected channel, or raise `Declined`."""
    depth = handshake.config.verbs.cq_depth
    with Declined.on_os_error("cannot make a queue pair"):
        channel = await FrameChannel.open(handshake.driver, rail.device, depth)
    peer = None
    try:
        peer = await handshake.swap(channel.end)
        with Declined.on_os_error("cannot connect the queue pair"):
            await channel.connect(rail.route, peer)
        await handshake.swap(Ready())
        probe = Probe(handshake, channel, rail.route)
        with anyio.move_on_after(patience(handshake, failures)):
            await probe.wait()
        if failure := probe.finish():
            raise Declined(failure)
        await handshake.swap(Ready())
    except BaseException as error:
        channel.close()
        if isinstance(error, Declined) and peer is not None:  # else the path is not to blame
            history.record((rail.near, rail.far), str(error))
        raise
    history.record((rail.near, rail.far))
    return channel
