"""An HTTP gateway whose requests carry a descriptor in a header, and whose bodies travel by RDMA.

    python examples/http_gateway.py serve DIR
    python examples/http_gateway.py put KEY FILE
    python examples/http_gateway.py get KEY FILE

A client first opens an aiordma connection to the gateway. Each descriptor names that connection.
"""

import argparse
import asyncio
import errno
import signal
import sys
from pathlib import Path
from urllib.parse import quote

import aiohttp
from aiohttp import web

import aiordma
from aiordma.objects import DirectoryStore, ObjectClient, ObjectService, RangeError

DESCRIPTOR = "X-RDMA-Descriptor"
LENGTH = "X-RDMA-Length"
PORT = "X-RDMA-Port"

# The first that fits counts, so the order matters.
STATUS = {
    KeyError: 404,
    RangeError: 416,
    aiordma.AccessError: 400,
    ValueError: 400,
    PermissionError: 403,
    aiordma.TransferError: 502,
    aiordma.BrokenError: 502,
    aiordma.ClosedError: 502,
    OSError: 500,
}


def gateway(service: ObjectService, server: aiordma.Server) -> web.Application:
    @web.middleware
    async def errors_as_statuses(request, handler):
        try:
            return await handler(request)
        except tuple(STATUS) as error:
            status = next(STATUS[kind] for kind in STATUS if isinstance(error, kind))
            full = getattr(error, "errno", None) == errno.ENOSPC
            return web.Response(status=507 if full else status, text=f"{error}\n")

    def memory_of(request):
        remote = aiordma.RemoteBuffer.parse(request.headers.get(DESCRIPTOR, ""))
        if (conn := server.connections.get(remote.connection_id)) is None:
            raise aiordma.AccessError("the descriptor's connection is not open to this gateway")
        return conn, remote

    async def get(request):
        conn, remote = memory_of(request)
        offset, length = int(request.query.get("offset", 0)), request.query.get("length")
        length = None if length is None else int(length)
        key = request.match_info["key"]
        written = await service.get(conn, key, remote, offset=offset, length=length)
        return web.Response(headers={LENGTH: str(written)})

    async def put(request):
        conn, remote = memory_of(request)
        await service.put(conn, request.match_info["key"], remote)
        return web.Response(status=201)

    async def where(request):
        return web.Response(headers={PORT: str(server.port)})

    app = web.Application(middlewares=[errors_as_statuses])
    app.router.add_get("/", where)
    app.router.add_get("/{key:.+}", get, allow_head=False)
    app.router.add_put("/{key:.+}", put)
    return app


async def serve(args: argparse.Namespace) -> None:
    service, stop = ObjectService(DirectoryStore(args.folder)), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with aiordma.serve(service, args.host, 0) as server:
        runner = web.AppRunner(gateway(service, server))
        await runner.setup()
        try:
            await web.TCPSite(runner, args.host, args.port).start()
            print(f"Serving on port {runner.addresses[0][1]}", flush=True)
            await stop.wait()
        finally:
            await runner.cleanup()


async def transfer(args: argparse.Namespace) -> None:
    async with aiohttp.ClientSession(f"http://{args.host}:{args.port}") as http:
        async with http.get("/") as response:
            port = int(response.headers[PORT])
        async with aiordma.connect(args.host, port) as conn:
            getting = args.command == "get"
            if getting:
                memory = aiordma.allocate((await ObjectClient(conn).stat(args.key)).size)
            else:
                memory = args.file.read_bytes()
            async with conn.expose(memory, "w" if getting else "r") as grant:
                path, headers = "/" + quote(args.key), {DESCRIPTOR: str(grant.remote)}
                async with http.request(args.command, path, headers=headers) as response:
                    if not response.ok:
                        raise OSError(f"{response.status}: {(await response.text()).strip()}")
            if getting:
                args.file.write_bytes(memoryview(memory)[: int(response.headers[LENGTH])])
            print(f"{response.status}: {len(memory)} bytes over {conn.transport}, none over HTTP")


def main() -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--host", default="127.0.0.1")
    shared.add_argument("--port", type=int, default=8471)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("serve", parents=[shared]).add_argument("folder")
    for name in ("get", "put"):
        command = commands.add_parser(name, parents=[shared])
        command.add_argument("key")
        command.add_argument("file", type=Path)
    args = parser.parse_args()
    try:
        asyncio.run(serve(args) if args.command == "serve" else transfer(args))
    except (aiordma.Error, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
