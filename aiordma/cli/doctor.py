"""``aiordma doctor``: check each thing that RDMA needs, and give a remedy for each that fails."""

import ctypes
import importlib.util
import ipaddress
import os
from collections.abc import Iterator
from typing import Literal, NamedTuple

import click
import msgspec

import aiordma
from aiordma._rdma import binding
from aiordma._rdma.device import FORK_REMEDY, fork_is_safe
from aiordma._rdma.memlock import REMEDY as RAISE_MEMLOCK
from aiordma._rdma.memlock import limit as memlock_limit

from .common import load_config, run

_ADD_SOFT_ROCE = (
    "load your card's driver, or make a software device with "
    "`sudo rdma link add rxe0 type rxe netdev eth0`; in a container, pass /dev/infiniband in"
)


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    fact: str
    remedy: str = ""


@click.command()
@click.argument("address", required=False)
def doctor(address: str | None) -> None:
    """Say whether RDMA will work here, and what to do if not.

    With ADDRESS, also test the path to an aiordma listener there, such as
    `aiordma bench --listen 0.0.0.0`. The exit status is 1 if RDMA will not work.
    """
    config = load_config()
    findings = [_library(), _binding(config), *_ports(aiordma.devices()), _locked_memory()]
    if address is not None:
        findings += run(_path_to(address, config))
    elif not any(finding.verdict == "FAIL" for finding in findings):
        findings.append(run(_self_test(config)))
    if aiordma.devices() and not fork_is_safe():
        findings.append(Finding("note", "fork", "it can corrupt pinned memory", FORK_REMEDY))
    findings.append(run(_gpu_path(config)))
    if "verbs" not in config.transports:
        findings.append(
            Finding("FAIL", "settings", "AIORDMA_TRANSPORTS leaves out verbs", "add it")
        )
    for verdict, subject, fact, remedy in findings:
        colour = {"ok": "green", "note": "yellow", "FAIL": "red"}[verdict]
        click.echo(f"{click.style(f'{verdict:4}', fg=colour)}  {subject}: {fact}")
        if remedy:
            click.echo(f"      Remedy: {remedy}")
    if any(finding.verdict == "FAIL" for finding in findings):
        click.echo("RDMA will not work yet. Programs still run, over shared memory or TCP.")
        raise SystemExit(1)
    click.echo("RDMA works here." if address is None else f"RDMA works to {address}.")


def _library() -> Finding:
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError as error:
        remedy = "install rdma-core (Debian: ibverbs-providers; Fedora: libibverbs)"
        return Finding("FAIL", "library", str(error), remedy)
    return Finding("ok", "library", "libibverbs loads")


def _binding(config: aiordma.Config) -> Finding:
    try:
        return Finding("ok", "binding", binding.load(config.verbs.binding).NAME)
    except OSError as error:
        return Finding("FAIL", "binding", str(error))


def _ports(devices: list[aiordma.Device]) -> Iterator[Finding]:
    if not devices:
        yield Finding("FAIL", "devices", "the kernel has no RDMA device", _ADD_SOFT_ROCE)
        return
    findings = [_port(device, n) for device in devices for n in range(len(device.ports))]
    some_work = any(finding.verdict != "FAIL" for finding in findings)
    for finding in findings:
        yield finding._replace(verdict="note") if some_work and finding.remedy else finding


def _port(device: aiordma.Device, index: int) -> Finding:
    port = device.ports[index]
    subject = f"{device.name}:{port.number}"
    infiniband = port.link_layer == "InfiniBand"
    if port.state != "ACTIVE":
        waiting = infiniband and port.state == "INIT"
        remedy = "start a subnet manager (opensm)" if waiting else "check the cable and interface"
        return Finding("FAIL", subject, f"the port is {port.state}", remedy)
    if device.max_region is None:
        remedy = "install its provider (Debian: ibverbs-providers)"
        if not os.path.isdir("/dev/infiniband"):
            remedy = "modprobe ib_uverbs; in a container, pass /dev/infiniband in"
        return Finding("FAIL", subject, "the device cannot be opened", remedy)
    fact = f"active, {port.link_layer}, {port.rate:g} Gb/s, MTU {port.mtu}"
    if infiniband:
        return Finding("ok", subject, f"{fact}, LID {port.lid}")
    for gid in port.gids:
        if gid.type == "RoCE v2" and not ipaddress.ip_address(gid.address).is_link_local:
            return Finding("ok", subject, f"{fact}, GID {gid.index} is {gid.address}")
    lack = "only link-local or RoCE v1 GIDs" if port.gids else "no GID"
    remedy = "give its network interface an IP address"
    return Finding("note" if port.gids else "FAIL", subject, f"{fact}, but {lack}", remedy)


def _locked_memory() -> Finding:
    limit = memlock_limit()
    if limit is None:
        return Finding("ok", "locked memory", "unlimited")
    fact = f"{limit >> 10:,} KiB, enough for {limit >> 18:,} idle connections; more is copied"
    return Finding("note" if limit >> 18 else "FAIL", "locked memory", fact, RAISE_MEMLOCK)


async def _rdma_path(subject: str, address: str, config: aiordma.Config) -> Finding:
    """Connecting over verbs writes more than one MTU in each direction."""
    config = msgspec.structs.replace(config, transports=("verbs",))
    try:
        async with aiordma.connect(address, config=config) as conn:
            path = conn.statistics().paths[0]
    except aiordma.ConnectError as error:
        return Finding("FAIL", subject, str(error).replace(" (see `aiordma doctor`)", ""))
    fact = f"{path.device}:{path.port}, {path.address} to {path.peer_address}, MTU {path.mtu}"
    return Finding("ok", subject, fact)


async def _self_test(config: aiordma.Config) -> Finding:
    only_verbs = msgspec.structs.replace(config, transports=("verbs",))
    async with aiordma.serve(aiordma.Connection.wait_closed, port=0, config=only_verbs) as server:
        return await _rdma_path("test write", f"127.0.0.1:{server.port}", config)


async def _gpu_path(config: aiordma.Config) -> Finding:
    """Found out by exposing a tensor, since drivers alone do not tell."""
    tensor = _gpu_tensor()
    if tensor is None:
        return Finding("note", "GPU", "none that torch can use; host memory is not affected")
    config = msgspec.structs.replace(config, transports=("verbs", "shm"))
    async with (
        aiordma.serve(aiordma.Connection.wait_closed, port=0, config=config) as server,
        aiordma.connect("127.0.0.1", server.port, config=config) as conn,
        conn.expose(tensor, "rw"),
    ):
        path = conn.statistics().gpu_path
    if path != "staged":
        return Finding("ok", "GPU", f"the card reaches its memory directly, by {path}")
    remedy = "with a card, use NVIDIA's open kernel driver or `modprobe nvidia-peermem`"
    return Finding("note", "GPU", "its memory is staged through the host", remedy)


def _gpu_tensor() -> object:
    if not (os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("torch")):
        return None  # without importing torch, which takes seconds
    import torch

    return torch.empty(2 << 20, device="cuda") if torch.cuda.is_available() else None


async def _path_to(address: str, config: aiordma.Config) -> list[Finding]:
    try:
        async with aiordma.connect(address, config=config) as conn:
            reached = Finding("ok", "listener", f"answers, and programs would use {conn.transport}")
    except aiordma.AuthError as error:
        return [Finding("FAIL", "listener", str(error), "set the same AIORDMA_SECRET on both")]
    except aiordma.ConnectError as error:
        remedy = "run `aiordma bench --listen 0.0.0.0` there, and open its TCP port"
        return [Finding("FAIL", "listener", str(error), remedy)]
    return [reached, await _rdma_path("path", address, config)]
