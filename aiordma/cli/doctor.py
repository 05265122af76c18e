"""``aiordma doctor``: check each thing that RDMA needs, and give a remedy for each that fails."""

import ctypes
import importlib.util
import ipaddress
import os
import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Literal

import click
import msgspec

import aiordma
from aiordma._base.errors import VersionError
from aiordma._rdma import binding, inventory, memlock, sysfs, topology
from aiordma._rdma.forks import FORK_REMEDY, OLD_KERNEL, fork_is_safe

from . import doctor_host, doctor_peer
from .common import load_config, run
from .doctor_host import Layout
from .doctor_peer import Reach

_LEAVE_IWARP = (
    "if the card can, switch it to RoCE (Intel E810: the devlink parameter enable_roce); "
    "in place of siw, use Soft-RoCE"
)
_ADD_SOFT_ROCE = (
    "load your card's driver, or make a software device with "
    "`sudo rdma link add rxe0 type rxe netdev eth0`; in a container, pass /dev/infiniband in"
)


class Finding(msgspec.Struct):
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    fact: str
    remedy: str = ""


class Report(msgspec.Struct):
    """All that `--json` prints. It must never hold the secret."""

    works: bool
    versions: dict[str, str]
    transports: tuple[str, ...]
    settings: aiordma.VerbsConfig
    findings: list[Finding]
    devices: list[aiordma.Device]
    host: Layout
    peer: Reach | None


@click.command()
@click.argument("address", required=False)
@click.option("--json", "as_json", is_flag=True, help="As JSON for a bug report, with no secret.")
def doctor(address: str | None, as_json: bool) -> None:
    """Say whether RDMA will work here and on which cards, and what to do if not.

    It checks the library, the binding, each port with its GIDs, and the limit on locked memory, and
    it makes a test write. It draws each NUMA node and GPU with the cards that its memory would use,
    and says why.

    With ADDRESS, also test the paths to any aiordma listener there, such as `aiordma bench --listen
    0.0.0.0`. The exit status is 1 if RDMA will not work.
    """
    report = _examine(address, load_config())
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(report)))
    else:
        click.echo("\n".join(_lines(report, address)))
    if not report.works:
        raise SystemExit(1)


def _examine(address: str | None, config: aiordma.Config) -> Report:
    devices, layout, reach = aiordma.devices(), doctor_host.survey_host(config.verbs), None
    findings = [_library(), _binding(config), *_ports(devices, layout), _locked_memory()]
    if address is not None:
        reached, reach = run(_path_to(address, config))
        findings += reached
    elif not any(finding.verdict == "FAIL" for finding in findings):
        findings.append(run(_self_test(config)))
    if devices and not fork_is_safe():
        findings.append(Finding("note", "fork", f"{OLD_KERNEL}, so that is copied", FORK_REMEDY))
    findings.append(run(_gpu_path(config)))
    if "verbs" not in config.transports:
        findings.append(
            Finding("FAIL", "settings", "AIORDMA_TRANSPORTS leaves out verbs", "add it")
        )
    works = not any(finding.verdict == "FAIL" for finding in findings)
    versions = {
        "aiordma": metadata.version("aiordma"),
        "python": platform.python_version(),
        "linux": f"{platform.release()} {platform.machine()}",
    }
    settings = config.transports, config.verbs
    return Report(works, versions, *settings, findings, devices, layout, reach)


def _lines(report: Report, address: str | None) -> Iterator[str]:
    for finding in report.findings:
        colour = {"ok": "green", "note": "yellow", "FAIL": "red"}[finding.verdict]
        verdict = click.style(f"{finding.verdict:4}", fg=colour)
        yield f"{verdict}  {finding.subject}: {finding.fact}"
        if finding.remedy:
            yield f"      Remedy: {finding.remedy}"
    if report.devices:
        yield from ("", *doctor_host.draw(report.host), "")
    if report.peer is not None:
        yield from (*doctor_peer.draw(report.peer), "")
    if not report.works:
        yield "RDMA will not work yet. Programs still run, over shared memory or TCP."
    else:
        yield "RDMA works here." if address is None else f"RDMA works to {address}."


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


def _ports(devices: list[aiordma.Device], layout: Layout) -> Iterator[Finding]:
    if not devices:
        yield Finding("FAIL", "devices", "the kernel has no RDMA device", _ADD_SOFT_ROCE)
        return
    findings = [_port(device, n, layout) for device in devices for n in range(len(device.ports))]
    some_work = any(finding.verdict != "FAIL" for finding in findings)
    for finding in findings:
        if some_work and finding.verdict == "FAIL":
            finding.verdict = "note"
        yield finding


def _port(device: aiordma.Device, index: int, layout: Layout) -> Finding:
    port = device.ports[index]
    subject = f"{device.name}:{port.number}"
    infiniband = port.link_layer == "InfiniBand"
    if device.name in topology.current().iwarp:
        return Finding("FAIL", subject, inventory.IWARP, _LEAVE_IWARP)
    if port.state != "ACTIVE":
        waiting = infiniband and port.state == "INIT"
        remedy = "start a subnet manager (opensm)" if waiting else "check the cable and interface"
        return Finding("FAIL", subject, f"the port is {port.state}", remedy)
    if device.max_region is None:
        remedy = "install its provider (Debian: ibverbs-providers)"
        if not os.path.isdir("/dev/infiniband"):
            remedy = "modprobe ib_uverbs; in a container, pass /dev/infiniband in"
        elif not os.access(file := _device_file(device.name), os.R_OK):
            remedy = f"to use it, allow {file}, or pass that into the container"
        return Finding("FAIL", subject, "the device cannot be opened", remedy)
    if (port.gids or infiniband) and (why := layout.passed_over.get(subject)):
        return Finding("FAIL", subject, why)
    fact = f"active, {port.link_layer}, {port.rate:g} Gb/s, MTU {port.mtu}"
    if infiniband:
        return Finding("ok", subject, f"{fact}, LID {port.lid}")
    for gid in port.gids:
        if gid.type == "RoCE v2" and not ipaddress.ip_address(gid.address).is_link_local:
            return Finding("ok", subject, f"{fact}, GID {gid.index} is {gid.address}")
    lack = "only link-local or RoCE v1 GIDs" if port.gids else "no GID"
    remedy = "give its network interface an IP address"
    return Finding("note" if port.gids else "FAIL", subject, f"{fact}, but {lack}", remedy)


def _device_file(name: str) -> str:
    for entry in (sysfs.ROOT.parent / "infiniband_verbs").glob("uverbs*"):
        if sysfs.read(entry / "ibdev") == name:
            return f"/dev/infiniband/{entry.name}"
    return "/dev/infiniband"


def _locked_memory() -> Finding:
    limit = memlock.limit()
    if limit is None:
        return Finding("ok", "locked memory", "unlimited")
    fact = f"{limit >> 10:,} KiB, enough for {limit >> 18:,} idle connections; more is copied"
    remedy = memlock.REMEDY
    if memlock.in_user_namespace():
        fact += ". This is a user namespace, where the limit binds root too"
        remedy = f"outside the namespace, {remedy}"
    if not memlock.is_tight():
        return Finding("ok", "locked memory", fact)
    return Finding("note" if limit >> 18 else "FAIL", "locked memory", fact, remedy)


async def _rdma_path(
    subject: str, address: str, config: aiordma.Config
) -> tuple[Finding, Reach | None]:
    """Connecting over verbs writes more than one MTU in each direction."""
    config = msgspec.structs.replace(config, transports=("verbs",))
    try:
        async with aiordma.connect(address, config=config) as conn:
            path = conn.statistics().paths[0]
            reach = await doctor_peer.try_out(conn, config.connect_timeout + config.peer_timeout)
    except aiordma.Error as error:
        reason = str(error).replace(" (see `aiordma doctor`)", "")
        return Finding("FAIL", subject, f"with only RDMA allowed, {reason}"), None
    except TimeoutError:
        return Finding("FAIL", subject, "it connects, but a transfer did not end in time"), None
    fact = f"{path.device}:{path.port}, {path.address} to {path.peer_address}, MTU {path.mtu}"
    return Finding("ok", subject, fact), reach


async def _self_test(config: aiordma.Config) -> Finding:
    only_verbs = msgspec.structs.replace(config, transports=("verbs",))
    async with aiordma.serve(aiordma.Connection.wait_closed, port=0, config=only_verbs) as server:
        return (await _rdma_path("test write", f"127.0.0.1:{server.port}", config))[0]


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


async def _path_to(address: str, config: aiordma.Config) -> tuple[list[Finding], Reach | None]:
    # Verbs first, or the reason for each failed path would be only that it had failed before.
    path, reach = await _rdma_path("path", address, config)
    try:
        async with aiordma.connect(address, config=config) as conn:
            reached = Finding("ok", "listener", f"answers, and programs would use {conn.transport}")
    except aiordma.AuthError as error:  # which names its own remedy
        return [Finding("FAIL", "listener", str(error))], None
    except VersionError as error:
        return [Finding("FAIL", "listener", str(error), "install one release on both hosts")], None
    except aiordma.ConnectError as error:
        remedy = "run `aiordma bench --listen 0.0.0.0` there, and open its TCP port"
        return [Finding("FAIL", "listener", str(error), remedy)], None
    return [reached, path], reach
