"""``aiordma devices``: list the RDMA devices, with their ports and GIDs."""

import click
import msgspec

import aiordma

from .common import load_config


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
def devices(as_json: bool) -> None:
    """List the RDMA devices, with their ports and GIDs."""
    load_config()
    found = aiordma.devices()
    if as_json:
        return click.echo(msgspec.json.format(msgspec.json.encode(found)))
    if not found:
        click.echo("No RDMA device. `aiordma doctor` says what to do.")
    for device in found:
        region = device.max_region
        limit = "unknown" if region is None else "any" if region >> 62 else f"{region:,} bytes"
        firmware = device.firmware or "none"
        click.echo(f"{device.name}: {device.bus}, firmware {firmware}, largest region {limit}")
        for port in device.ports:
            click.echo(
                f"  port {port.number}: {port.state}, {port.link_layer}, {port.rate:g} Gb/s, "
                f"MTU {port.mtu or 'unknown'}" + (f", LID {port.lid}" if port.lid else "")
            )
            for gid in port.gids:
                click.echo(f"    GID {gid.index}: {gid.address}  {gid.type}  {gid.interface}")
