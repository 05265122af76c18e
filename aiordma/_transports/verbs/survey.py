"""This side's endpoints: each usable port of each device that the settings allow."""

from ..._base.config import VerbsConfig
from ..._rdma import binding, forks, inventory, sysfs
from ..._rdma.device import OpenDevice
from ..._rdma.selection import Selection
from ..link import Declined
from . import path
from .path import Endpoint


class Survey:
    """The endpoints, their open devices, and the reason for each device or port that has none.

    Making one opens devices, which takes milliseconds for each card, so do that in a thread.
    """

    def __init__(self, config: VerbsConfig, handshake_host: str) -> None:
        self.endpoints: list[Endpoint] = []
        self.declined: dict[str, str] = {}
        self.devices: dict[str, OpenDevice] = {}
        self.host = host = inventory.current()
        self._config = config
        self._handshake_host = handshake_host
        present = host.topology.cards
        if not present:
            raise Declined("there is no RDMA device (see `aiordma doctor`)")
        with Declined.on_os_error("no binding"), forks.no_fork():  # it imports, in a thread
            binding.load(config.binding)
        every_gid = config.gid_index is not None
        selection = Selection(config.devices, present)
        self.named = selection.named
        listed = {}
        for name in selection.cards:
            ports = host.ports(name, every_gid=every_gid)
            if (allowed := [p for p in ports if selection.allows(name, p.number)]) or not ports:
                listed[name] = allowed
            else:
                numbers = ", ".join(str(port.number) for port in ports)
                self.declined[name] = f"the `devices` setting allows none of its ports ({numbers})"
        # Of unusable ports too, since a slow card in place of one of those is worth a warning.
        self.fastest = max((host.rate(n, p) for n in listed for p in listed[n]), default=0.0)
        for position, (name, ports) in enumerate(listed.items()):
            ports = [port for port in ports if config.port in (None, port.number)]
            if name not in present:
                self.declined[name] = f"no such device; there are {', '.join(sorted(present))}"
            elif not ports:
                self.declined[name] = f"it has no port {config.port}"
            elif not self.named and (bond := host.bond_over(name, listed)):
                self.declined[name] = f"it is a member of {bond}"
            else:
                for port in ports:
                    try:
                        self._add(name, position, port)
                    except (LookupError, OSError) as error:
                        self.declined[f"{name}:{port.number}"] = str(error)
        self.endpoints.sort(key=lambda each: each.rank)
        del self.endpoints[path.MAX_ENDPOINTS :]

    def _add(self, name: str, position: int, port: sysfs.Port) -> None:
        config, host = self._config, self.host
        if port.state != "ACTIVE":
            raise LookupError(f"the port is {port.state}")
        if name not in self.devices:
            self.devices[name] = host.acquire(config, name)
        context = self.devices[name].context
        limits = context.query(port.number)
        if limits.max_transfer < 4096 or not 256 <= limits.mtu <= 4096:
            raise LookupError(
                f"its largest message is {limits.max_transfer} bytes, and its MTU {limits.mtu}"
            )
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
                rate=host.rate(name, port),
                position=position,
                subnet=host.subnet(name, port, choice.gid),
                by_gpu=name in host.topology.by_gpus,
            )
            for choice in path.choices(port, config, self._handshake_host)
        ]

    def reasons(self) -> str:
        return "; ".join(f"{what}: {why}" for what, why in self.declined.items())

    def close(self) -> None:
        while self.devices:
            self.devices.popitem()[1].release()
