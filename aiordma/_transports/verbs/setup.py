"""Where a connection's RDMA card is chosen: list the ports, pair them with the peer's, and test.

The handshake calls `open_link` on both sides at once. Each side lists its usable ports (`Survey`)
and sends the list. Both then try the pairs in the same order, which `path.py` works out, and keep
the first that works, or several if either side names several devices.

It promises that:

- only devices and ports that `VerbsConfig` allows are used;
- a path is used only after a test write of more than one MTU has arrived intact in each direction;
- the reason for each unusable port and failed path is kept, for `paths_declined` or the error;
- if no path works, it frees all that it opened and raises `Declined`, in time for the next
  transport to be tried.
"""

from contextlib import ExitStack
from typing import Annotated

import anyio
import msgspec

from ..._base.config import VerbsConfig
from ..._base.raw import map_memory
from ..._loop import Flag, nothing
from ..._protocol.handshake import Ready, Record
from ..._rdma import binding, sysfs
from ..._rdma.device import OpenDevice
from ..handshake import Handshake, PeerDeclined
from ..link import Declined, Link
from . import path
from .channel import FrameChannel, pin_in_order
from .link import VerbsLink
from .path import Endpoint
from .rail import Rail

_MAX_FAILED_PATHS = 8


class Endpoints(Record, frozen=True):
    """A handshake record: one side's endpoints, and how many paths it wants to stripe over."""

    endpoints: Annotated[list[Endpoint], msgspec.Meta(max_length=path.MAX_ENDPOINTS)]
    stripes: Annotated[int, msgspec.Meta(ge=1, le=path.MAX_ENDPOINTS)]


class Survey:
    """This side's endpoints, and the reason for each device or port that has none."""

    def __init__(self, config: VerbsConfig, handshake_host: str) -> None:
        self.endpoints: list[Endpoint] = []
        self.declined: dict[str, str] = {}
        self.devices: dict[str, OpenDevice] = {}
        present = sysfs.device_names()
        if not present:
            raise Declined("there is no RDMA device (see `aiordma doctor`)")
        with Declined.on_os_error("no binding"):
            binding.load(config.binding)
        for name in config.devices or present:
            ports = sysfs.ports(name, every_gid=config.gid_index is not None)
            ports = [port for port in ports if config.port in (None, port.number)]
            if name not in present:
                self.declined[name] = f"no such device; there are {', '.join(present)}"
            elif not ports:
                self.declined[name] = f"it has no port {config.port}"
            for port in ports:
                try:
                    self._add(name, port, config, handshake_host)
                except (LookupError, OSError) as error:
                    self.declined[f"{name}:{port.number}"] = str(error)
        self.endpoints.sort(key=lambda endpoint: endpoint.rank)
        del self.endpoints[path.MAX_ENDPOINTS :]

    def _add(self, name: str, port: sysfs.Port, config: VerbsConfig, handshake_host: str) -> None:
        choices = path.choices(port, config, handshake_host)
        if name not in self.devices:
            self.devices[name] = OpenDevice.acquire(config, name)
        context = self.devices[name].context
        limits = context.query(port.number)
        self.endpoints += [
            Endpoint(
                device=name,
                port=port.number,
                fabric=choice.fabric,
                rank=choice.rank,
                gid_index=choice.gid.index if choice.gid else None,
                gid=choice.gid_bytes(),
                lid=port.lid,
                mtu=min(limits.mtu, config.mtu or 4096),  # type: ignore[arg-type]
                max_transfer=limits.max_transfer,
                max_rd_atomic=min(config.max_rd_atomic or 16, context.limits.max_rd_atomic),
            )
            for choice in choices
        ]

    def reasons(self) -> str:
        return "; ".join(f"{what}: {why}" for what, why in self.declined.items())

    def close(self) -> None:
        while self.devices:
            self.devices.popitem()[1].release()


async def open_link(handshake: Handshake) -> Link:
    """Choose the paths to the peer, and return a link over them. The first carries the frames."""
    config = handshake.config
    survey = Survey(config.verbs, handshake.stream.local_address[0])
    with ExitStack() as undo, ExitStack() as always:
        always.callback(survey.close)
        if not survey.endpoints:
            raise Declined(f"no usable port ({survey.reasons()})")
        ours = Endpoints(survey.endpoints, min(len(config.verbs.devices), path.MAX_ENDPOINTS) or 1)
        theirs = await handshake.swap(ours)
        # Striping is wanted by the side that names several devices, and needs no more of the peer.
        stripes = max(ours.stripes, theirs.stripes)
        rails: list[Rail] = []
        channels: list[FrameChannel] = []
        failures = 0
        failed_by_lid = 0
        pairs = path.pairings(ours.endpoints, theirs.endpoints, initiator=handshake.initiator)
        for near, far in pairs:
            if len(rails) == stripes or failures == _MAX_FAILED_PATHS:
                break
            shares_near = any(rail.near.device == near.device for rail in rails)
            shares_far = any(rail.far.device == far.device for rail in rails)
            if (shares_near and _has_several(ours)) or (shares_far and _has_several(theirs)):
                continue
            if shares_near and shares_far:
                continue
            if not rails and near.fabric == "InfiniBand" and failed_by_lid == _MAX_FAILED_PATHS - 2:
                continue  # leave tries for the same ports with a global route header
            rail = Rail(survey.devices[near.device], near, far, path.route(near, far, config))
            try:
                for each in (*rails, rail) if rails else ():
                    if not any(each.flush_target):  # the first too, since frames may leave it
                        await _add_flush_target(handshake, each, undo)
                channel = await _prove(handshake, rail, failures)
            except Declined as declined:
                if not isinstance(declined, PeerDeclined):
                    await handshake.decline(str(declined))
                survey.declined[f"{near} to {far}"] = str(declined)
                failures += 1
                failed_by_lid += near.fabric == "InfiniBand"
                continue
            (always if rails else undo).callback(channel.close)
            rails.append(rail)
            channels.append(channel)
        if not rails:
            raise Declined(f"no path works ({survey.reasons() or _mismatch(ours, theirs)})")
        return VerbsLink(handshake, channels[0], rails, survey.declined, undo.pop_all())


async def _add_flush_target(handshake: Handshake, rail: Rail, undo: ExitStack) -> None:
    memory = map_memory(1)
    with Declined.on_os_error("cannot pin a page"):
        region = await pin_in_order(handshake.driver, rail.device, memory, binding.LOCAL_WRITE)
    undo.callback(region.close)
    rail.flush_target = memory._address, region.lkey


def _has_several(side: Endpoints) -> bool:
    """Whether that side has several devices. If so, no two paths may share one of them."""
    return len({endpoint.device for endpoint in side.endpoints}) > 1


def _mismatch(ours: Endpoints, theirs: Endpoints) -> str:
    here, there = (sorted({e.fabric for e in side.endpoints}) for side in (ours, theirs))
    return f"this side has {here} and the peer {there}"


async def _prove(handshake: Handshake, rail: Rail, failures: int) -> FrameChannel:
    """Test a path, and return its connected channel, or raise `Declined`.

    Each side writes more than one MTU, so that a wrong MTU fails here too.
    """
    config = handshake.config
    with Declined.on_os_error("cannot make a queue pair"):
        channel = await FrameChannel.open(handshake.driver, rail.device, config.verbs.cq_depth)
    try:
        peer = await handshake.swap(channel.end)
        with Declined.on_os_error("cannot connect the queue pair"):
            await channel.connect(rail.route, peer)
        await handshake.swap(Ready())

        probe = handshake.keys.token("verbs") * (rail.route.mtu // 16 + 1)
        outcome: list[object] = []
        done = Flag(handshake.driver)

        def record(result: memoryview | Exception) -> None:
            outcome.append(result if isinstance(result, Exception) else bytes(result))
            done.set()

        channel.pipe.try_send(probe)
        channel.pipe.start(record, nothing, record)
        # Shorter after each failure, so that all of them together leave time to fall back.
        patience = min(config.connect_timeout, 60) / 5 * 0.7**failures
        with anyio.move_on_after(patience):
            await done.wait()
        channel.queue_pair.poll()
        channel.pipe.hold()
        if not outcome:
            raise Declined(
                f"a test write did not arrive in {patience:.2g} s; check the route, the MTU "
                "and that UDP port 4791 is open"
            )
        if outcome != [probe]:
            failure = outcome[-1]
            raise Declined(str(failure) if isinstance(failure, Exception) else "bytes changed")
        await handshake.swap(Ready())
    except BaseException:
        channel.close()
        raise
    return channel
