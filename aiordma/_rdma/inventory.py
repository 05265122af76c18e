"""What is known of this host's cards: their ports, and which of them aiordma cannot use.

Reading a GID table is slow, so a port is read once. Each later use checks only the few entries that
would show a change.
"""

import errno
import ipaddress
from collections.abc import Iterable
from contextlib import ExitStack

from .._base.config import VerbsConfig
from . import binding, memlock, network, sysfs, topology
from .device import OpenDevice, event_lock
from .sysfs import Gid, Port

IWARP = "it is an iWARP device, which connects only through rdma_cm, and aiordma does not use that"

_UNSUPPORTED = errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL
_LEAST = binding.Limits(max_region=1 << 18, max_cq_depth=128, max_queue_depth=63, max_rd_atomic=1)


class Inventory:
    """Get it from `current`. Any thread may use it: at worst, two read the same thing."""

    def __init__(self, layout: topology.Topology) -> None:
        self.topology = layout
        self._ports: dict[tuple[str, bool], list[Port]] = {}
        self._rates: dict[tuple[str, Port], float] = {}
        self._subnets: dict[tuple[str, Port, Gid | None], str] = {}
        self._unfit = dict.fromkeys(layout.iwarp, IWARP)  # for good
        self._forbidden: dict[str, str] = {}
        self._vetted: set[str] = set()

    def ports(self, card: str, *, every_gid: bool = False) -> list[Port]:
        known = self._ports.get((card, every_gid))
        if known is None or any(sysfs.has_changed(card, port) for port in known):
            known = self._ports[card, every_gid] = sysfs.ports(card, every_gid=every_gid)
        return known

    def rate(self, card: str, port: Port) -> float:
        """In Gb/s, for comparing ports. A software device ranks below every card."""
        if card in self.topology.software:
            return 0
        if (rate := self._rates.get((card, port))) is None:
            # A bonded device may report the rate of one of its members.
            bonds = map(network.bond_rate, {gid.interface for gid in port.gids})
            rate = self._rates[card, port] = max(port.rate, *bonds, 0)
        return rate

    def fastest(self, cards: Iterable[str]) -> list[str]:
        """Those of `cards` that are not of a lesser class than the best of them."""
        rates = {c: max((self.rate(c, port) for port in self.ports(c)), default=0) for c in cards}
        return [c for c, rate in rates.items() if not topology.is_slow(rate, max(rates.values()))]

    def wants_one_card(self, cards: Iterable[str]) -> bool:
        """Whether striping host memory over `cards` would cost more than it gives."""
        return self.topology.software.issuperset(cards) or memlock.is_tight()

    def subnet(self, card: str, port: Port, gid: Gid | None) -> str:
        """A name that is equal for ports which reach each other with no router. It may be empty."""
        if (name := self._subnets.get((card, port, gid))) is None:
            if port.link_layer != "InfiniBand":
                name = network.subnet(gid) if gid else ""
            elif port.gids and (manager := sysfs.subnet_manager(card, port.number)):
                # Most fabrics keep the default prefix, so that alone does not tell them apart.
                prefix = ipaddress.ip_address(port.gids[0].address).packed[:8]
                name = f"{prefix.hex()} under LID {manager}"
            else:
                name = ""
            self._subnets[card, port, gid] = name
        return name

    def bond_over(self, card: str, ports: dict[str, list[Port]]) -> str | None:
        """The bonded device among `ports` that `card` is a member of, if sysfs lists both."""

        def interfaces(name: str) -> set[str]:
            return {gid.interface for port in ports[name] for gid in port.gids} - {""}

        if "bond" in card or not (bonds := [name for name in ports if "bond" in name]):
            return None
        mine = interfaces(card) | set(map(network.master, interfaces(card)))
        return next((bond for bond in bonds if mine & interfaces(bond)), None)

    def acquire(self, config: VerbsConfig, card: str) -> OpenDevice:
        """Open it, or raise LookupError with the reason why it is of no use."""
        if refusal := self._unfit.get(card) or self._forbidden.get(card):
            raise LookupError(refusal)
        try:
            device = OpenDevice.acquire(config, card)
        except OSError as error:
            reason = f"it cannot be opened: {error.strerror or error}"
            if error.errno in (errno.ENODEV, errno.ENOENT, errno.EPERM, errno.EACCES):
                self._forbidden[card] = reason
            raise LookupError(reason) from None
        if card not in self._vetted:
            # A lone card's first connection tries a queue pair anyway.
            several = len(self.topology.cards) > 1
            if lack := _lacking_limits(device) or (several and _lacking_queue_pairs(device)):
                device.release()
                self._unfit[card] = lack
                raise LookupError(lack)
            self._vetted.add(card)
        return device

    def doubt(self) -> None:
        """After a failure to connect: read the ports and try the devices again next time."""
        self._ports = {key: p for key, p in list(self._ports.items()) if key[0] in self._unfit}
        self._rates, self._subnets, self._forbidden = {}, {}, {}


def _lacking_limits(device: OpenDevice) -> str:
    """EFA and MANA devices list themselves like any other, but report zeros."""
    limits = device.context.limits
    for name in ("max_rd_atomic", "max_queue_depth", "max_cq_depth", "max_region"):
        if (value := getattr(limits, name)) < getattr(_LEAST, name):
            return f"it lacks usable reliable-connected queue pairs: its {name} is {value}"
    return ""


def _lacking_queue_pairs(device: OpenDevice) -> str:
    try:
        with event_lock(), ExitStack() as undo:
            cq = device.context.create_cq(2, 0)
            undo.callback(cq.close)
            device.context.create_qp(cq, 1, 1, 0).close()
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            return f"it cannot make a reliable-connected queue pair: {error.strerror}"
    return ""


_known: dict[topology.Topology, Inventory] = {}


def current() -> Inventory:
    """A new one only when the list of devices has changed."""
    if (found := _known.get(layout := topology.current())) is None:
        found = _known.setdefault(layout, Inventory(layout))
        for old in _known.copy().keys() - {layout}:
            _known.pop(old, None)
    return found
