"""Made-up sysfs trees in the shapes of real hosts, with PCI switches, GPUs and NUMA nodes."""

import ipaddress
import json
import sys
from pathlib import Path

import aiordma

from .fabric import V1, V2, add_device
from .helpers import noise

FRONT_END = "front0"


def gpu_address(number):
    return f"0000:{0x10 * number + 0x13:02x}:00.0"


class Host:
    """Switches 0 to 3 are on NUMA node 0, and 4 to 7 on node 1. `root` is for `sysfs.ROOT`."""

    def __init__(self, folder, number=1):
        self.number = number  # the last byte of its addresses
        self._sys = Path(folder, f"host{number}/sys")
        self._routes = self._sys.parent / "proc/net/route"
        self.root = self._sys / "class/infiniband"
        self.root.mkdir(parents=True)
        self._write(self._routes, "Iface Destination Gateway Flags RefCnt Use Metric Mask")
        for node in (0, 1):
            cpus = "0-4095" if node == 0 else "4096,4097"  # so this process is on node 0
            self._write(self._sys / f"devices/system/node/node{node}/cpulist", cpus)

    def _write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    def _plug_in(self, link, switch, address):
        """Under that switch or, with none, straight into a port of node 0's CPU."""
        if switch is None:
            bridges = ["pci0000:f0", f"0000:f0:{address[5:7]}.0"]
        else:
            bus = 0x10 * switch + 0x10
            bridges = [f"pci0000:{bus:02x}", f"0000:{bus:02x}:01.0", f"0000:{bus + 1:02x}:00.0"]
            bridges.append(f"0000:{bus + 2:02x}:{address[5:7]}.0")
        folder = self._sys.joinpath("devices", *bridges, address)
        self._write(folder / "numa_node", (switch or 0) // 4)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder)

    def add_gpu(self, number, switch):
        address = gpu_address(number)
        self._plug_in(self._sys / "bus/pci/drivers/nvidia" / address, switch, address)

    def add_gpus(self):
        for number in range(8):
            self.add_gpu(number, switch=number)
        return self

    def add_card(self, name, gids, rate, switch=None, port=None, **traits):
        """`port` is for `add_device`, and `traits` are `strict_card.Traits`."""
        add_device(self.root, name, gids, **port or {})
        self._write(self.root / name / "ports/1/rate", f"{rate} Gb/sec (4X)")
        self._write(self.root / name / "traits", json.dumps(traits))
        self._write(self.root / name / "node_type", "1: CA")
        count = len(list(self.root.iterdir()))
        bus = 0xE0 + count if switch is None else 0x10 * switch + 0x14 + count % 12
        self._plug_in(self.root / name / "device", switch, f"0000:{bus:02x}:00.0")

    def add_roce(self, name, address, rate=400, switch=None, interface=None, **traits):
        """With the four GIDs of a real port. `address` has its prefix length."""
        address, interface = ipaddress.ip_interface(address), interface or f"eth-{name}"
        ip, local = str(address.ip), f"fe80::{address.ip.packed.hex(':', 2)}"
        self.add_card(name, [(local, V1), (local, V2), (ip, V1), (ip, V2)], rate, switch, **traits)
        for index in range(4):
            self._write(self.root / name / f"ports/1/gid_attrs/ndevs/{index}", interface)
        start, mask = (
            f"{int.from_bytes(each.packed, sys.byteorder):08X}"
            for each in (address.network.network_address, address.netmask)
        )
        with self._routes.open("a") as routes:
            print(interface, start, "00000000 0001 0 0 0", mask, "0 0 0", file=routes)

    def add_infiniband(self, name, network, lid, switch=None, manager=0):
        gids, port = [(f"fe80::{self.number}:{lid}", V1)], {"link_layer": "InfiniBand", "lid": lid}
        self.add_card(name, gids, 400, switch, port, network=network)
        self._write(self.root / name / "ports/1/sm_lid", hex(manager))

    def add_front_end(self):
        """It has the handshake socket's own address, which makes it look like the best."""
        self.add_roce(FRONT_END, "127.0.0.1/8", 25, network="front", routes="127.0.0.0/8")
        return self

    def add_bond(self, interface, members, speed):
        bond = self._sys / "class/net" / interface
        (bond / "bonding").mkdir(parents=True)
        self._write(bond / "speed", speed)
        for member in members:
            (bond.parent / member).mkdir()
            (bond.parent / member / "master").symlink_to(bond)

    def set_gids(self, name, entries):
        """`entries` maps an index to (address, type), or to None for one that is removed."""
        for index, entry in entries.items():
            address = f"::ffff:{entry[0]}" if entry else "::"
            text = ipaddress.IPv6Address(address).packed.hex(":", 2)
            self._write(self.root / name / f"ports/1/gids/{index}", text)
            self._write(self.root / name / f"ports/1/gid_attrs/types/{index}", entry and entry[1])


def gpu_host(folder, number=1, *, routed=False, names=range(8), subnets=range(8)):
    """Eight GPUs, each beside a 400 Gb/s RoCE card with a subnet to itself, and a front end.

    The card under switch n is called `mlx5_{names[n]}`, and is on subnet `subnets[n]`. All the
    subnets share their first three bytes, so only their masks tell them apart.
    """
    host = Host(folder, number).add_gpus().add_front_end()
    for switch, (name, subnet) in enumerate(zip(names, subnets, strict=True)):
        address = f"10.0.0.{16 * subnet + number}/28"
        own = {"network": f"rail {subnet}", "routes": f"10.0.0.{16 * subnet}/28"}
        wiring = {"network": "fast", "routes": "10.0.0.0/8"} if routed else own
        host.add_roce(f"mlx5_{name}", address, switch=switch, **wiring)
    return host


def placed(nbytes, place):
    """Memory that counts as being on that NUMA node, or on the GPU at that PCI address."""
    buffer = aiordma.allocate(nbytes)
    buffer._pins.places = frozenset([place])
    return buffer


def pinned_on(buffer):
    return {device.name for device in buffer._pins.regions}


async def hold_memory(conn, pipe):
    """A peer's role: expose memory in each place that is asked for, and check what is written."""
    async for nbytes, place in conn.queue("orders", tuple[int, int | str]):
        buffer = placed(nbytes, place)
        async with conn.expose(buffer, "rw") as grant:
            await conn.queue("offers", aiordma.RemoteBuffer).send(grant.remote)
            seed = await grant.notified()
            assert bytes(buffer) == noise(nbytes, seed)
        await conn.queue("pinned", set[str]).send(pinned_on(buffer))
