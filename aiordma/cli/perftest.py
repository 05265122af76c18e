"""perftest's figures for a connection's own path, to show beside ours."""

import asyncio
import shutil
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Literal

import aiordma

Program = Literal["ib_write_lat", "ib_write_bw", "ib_read_bw"]


def is_usable(conn: aiordma.Connection, program: Program) -> bool:
    return conn.transport == "verbs" and shutil.which(program) is not None


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@asynccontextmanager
async def _running(
    conn: aiordma.Connection, program: Program, size: int, count: int, port: int, *peer: str
) -> AsyncIterator[asyncio.subprocess.Process]:
    path = conn.statistics().paths[0]
    options = f"-F -i {path.port} -m {path.mtu} -s {size} -n {count} -p {port}".split()
    options += [] if path.gid_index is None else ["-x", str(path.gid_index)]
    options += (
        ["--output=latency"] if "lat" in program else ["--report_gbits", "--output=bandwidth"]
    )
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        program, "-d", path.device, *options, *peer, stdout=pipe, stderr=pipe
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@asynccontextmanager
async def far_end(
    conn: aiordma.Connection, program: Program, size: int, count: int
) -> AsyncIterator[int]:
    """Its server, for one client, on the port that this gives."""
    with socket.create_server((host := conn.local_address[0], 0), family=_family(host)) as probe:
        port = probe.getsockname()[1]
    async with _running(conn, program, size, count, port):
        yield port


async def measure(
    conn: aiordma.Connection, program: Program, size: int, count: int, port: int
) -> float | None:
    """Microseconds one way, or Gb/s. None if it fails."""
    for _ in range(20):  # until its server listens
        await asyncio.sleep(0.25)
        async with _running(conn, program, size, count, port, conn.peer_address[0]) as client:
            with suppress(TimeoutError, ValueError, IndexError):
                output, errors = await asyncio.wait_for(client.communicate(), 120)
                if b"Couldn't connect" in output + errors:
                    continue
                return float(output.split()[-1]) if client.returncode == 0 else None
        break
    return None
