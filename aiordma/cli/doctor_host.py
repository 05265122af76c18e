"""For ``aiordma doctor``: this host's GPUs and NUMA nodes, with the cards that each would use."""

from collections.abc import Iterator
from contextlib import closing

import msgspec

import aiordma

from .._rdma import inventory
from .._rdma.topology import Place
from .._transports.link import Declined
from .._transports.verbs.survey import Survey


class Card(msgspec.Struct):
    name: str
    pci: list[str]  # from the host bridge down to the card
    node: int | None
    rate: float  # Gb/s, or 0 for a software device or one that is passed over
    subnets: list[str]


class Memory(msgspec.Struct):
    """Memory in one place, and the cards that it takes if they reach the peer."""

    place: str
    node: int | None
    pci: list[str]
    cards: list[str]
    why: str


class Layout(msgspec.Struct):
    cards: list[Card] = msgspec.field(default_factory=list)
    memory: list[Memory] = msgspec.field(default_factory=list)
    spare: list[str] = msgspec.field(default_factory=list)  # much slower than the rest
    passed_over: dict[str, str] = msgspec.field(default_factory=dict)  # by device or port


def survey_host(config: aiordma.VerbsConfig) -> Layout:
    """By the same rules as a connection's."""
    try:
        with closing(Survey(config, "")) as survey:
            endpoints, named = survey.endpoints, survey.named
            layout = Layout(passed_over=survey.declined)
    except Declined:
        endpoints, named, layout = [], 0, Layout()
    host = inventory.current()
    topology = host.topology
    for name, slot in topology.cards.items():
        ends = [end for end in endpoints if end.device == name]
        rate = max((end.rate for end in ends), default=0)
        subnets = sorted({end.subnet for end in ends} - {""})
        layout.cards.append(Card(name, list(slot.path), slot.node, rate, subnets))
    usable = [name for name in topology.cards if any(end.device == name for end in endpoints)]
    fast = usable if named else host.fastest(usable)
    layout.spare = [name for name in usable if name not in fast]

    def cards_for(place: Place) -> tuple[list[str], str]:
        if len(fast) < 2:
            return fast, "the only one" if fast else "no card is usable"
        if named:
            return fast, "named in the settings"
        if isinstance(place, int) and topology.software.issuperset(fast):
            return fast[:1], "software devices gain nothing by striping"
        if isinstance(place, int) and host.wants_one_card(fast):
            return fast[:1], "there is too little locked memory to stripe"
        return topology.nearest_to(place, fast)

    for node in sorted(set(topology.node_of_cpu.values())) or [0]:
        layout.memory.append(Memory("host memory", node, [], *cards_for(node)))
    for address, slot in topology.gpus.items():
        layout.memory.append(Memory(f"GPU {address}", slot.node, [*slot.path], *cards_for(address)))
    return layout


def draw(layout: Layout) -> Iterator[str]:
    for node in dict.fromkeys(memory.node for memory in layout.memory):
        yield "On no known NUMA node" if node is None else f"NUMA node {node}"
        members = [memory for memory in layout.memory if memory.node == node]
        for memory in members:
            branch = "`-" if memory is members[-1] else "|-"
            yield f" {branch} {memory.place}: {', '.join(memory.cards) or 'none'} ({memory.why})"
    if layout.spare:
        yield f"Used only if no faster card reaches the peer: {', '.join(layout.spare)}"
    for what, why in layout.passed_over.items():
        yield f"Passed over: {what}: {why}"
