"""``aiordma demo``: connect to a second process, say which transport was chosen, and time it."""

import click

import aiordma

from .common import load_config, run, transport_option
from .measure import Meter
from .partner import local_partner

_BENEFIT = {
    "shm": "both processes are on this host, where shared memory is fastest",
    "verbs": "a test write over RDMA worked in both directions",
    "tcp": "it is the first allowed transport that works here",
}


@click.command()
@transport_option
def demo(transport: str | None) -> None:
    """Exchange checked messages with a second process, and say by which transport and how fast."""
    run(_demo(load_config(transports=transport)))


async def _demo(config: aiordma.Config) -> None:
    async with local_partner(config) as (conn, pid):
        only = len(config.transports) == 1
        why = "it is the only one allowed" if only else _BENEFIT[conn.transport]
        click.echo(f"Connected to process {pid} over {conn.transport}: {why}.")
        for name, reason in conn.declined.items():
            click.echo(f"  Not {name}: {reason}")
        for path in conn.statistics().paths:
            click.echo(f"  Through {path.device}:{path.port} ({path.address}), MTU {path.mtu}")
        meter = Meter(conn, seconds=0.3)
        largest = min(4 << 20, config.max_message)
        sizes = [0, *(size for power in range(12) if (size := 4**power) <= largest)]
        await meter.check(sizes)
        click.echo(f"{len(sizes)} messages, from 0 to {sizes[-1]:,} bytes, came back intact.")
        click.echo(f"  Round trip  {(await meter.round_trip(64))[0]:12,.1f} µs")
        click.echo(f"  Rate        {await meter.rate(64):12,.0f} messages/s")
        click.echo(f"  Bandwidth   {await meter.rate(largest) * largest / 1e6:12,.0f} MB/s")
    if conn.transport != "verbs":
        click.echo("To see whether RDMA will work here, run: aiordma doctor")
