"""A made-up sysfs tree, and the simulated device behind it."""

import ipaddress
import os
from pathlib import Path

from aiordma._rdma import binding, device, memlock, sysfs
from aiordma._transports.verbs import turn

from . import strict_card

V1, V2 = "IB/RoCE v1", "RoCE v2"
USUAL_GIDS = [("fe80::1", V2), ("10.0.0.1", V2)]  # only labels: no packet is addressed to them


def add_device(root, name, gids=USUAL_GIDS, state="4: ACTIVE", link_layer="Ethernet", lid=0):
    """`gids` holds (address, type), or None for an entry that cannot be read."""
    port = Path(root, name, "ports/1")
    files = {"state": state, "link_layer": link_layer, "lid": hex(lid), "rate": "100 Gb/sec"}
    for index, entry in enumerate(gids):
        if entry is None:
            (port / f"gids/{index}").mkdir(parents=True)
            continue
        address = entry[0] if ":" in entry[0] else f"::ffff:{entry[0]}"
        files[f"gids/{index}"] = ipaddress.IPv6Address(address).packed.hex(":", 2)
        files[f"gid_attrs/types/{index}"] = entry[1]
    for path, text in files.items():
        (port / path).parent.mkdir(parents=True, exist_ok=True)
        (port / path).write_text(text + "\n")


def install(monkeypatch, root):
    monkeypatch.setenv("AIORDMA_TEST_SYSFS", str(root))
    monkeypatch.setenv("AIORDMA_TEST_FABRIC", str(os.getpid()))
    # An earlier test's card may still be open: a thread is closing it, or memory is pinned on it.
    monkeypatch.setattr(device, "_open", {})
    monkeypatch.setattr(strict_card, "contexts", set())
    install_from_environment(monkeypatch.setattr)


def install_from_environment(assign=setattr):
    if root := os.environ.get("AIORDMA_TEST_SYSFS"):
        assign(sysfs, "ROOT", Path(root))
        assign(binding, "load", lambda choice: strict_card)
        assign(memlock, "limit", lambda: strict_card.memlock_limit)
        assign(memlock, "used", strict_card.pinned)
        # Apart from those of other test runs on this machine.
        assign(turn, "_NAME", f"\0aiordma-test-seat-{os.environ['AIORDMA_TEST_FABRIC']}")
