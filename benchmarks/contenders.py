"""Ways to pass messages between two processes, each in its fastest settings."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np

import aiordma

from .harness import Channel, Contender, Side


@asynccontextmanager
async def connection(side: Side, **settings: Any) -> AsyncIterator[aiordma.Connection]:
    config = aiordma.Config(connect_timeout=60, **settings)
    if side.leads:
        async with aiordma.listen(port=0, config=config) as listener:
            side.swap(listener.port)
            conn = await listener.accept()
    else:
        conn = await aiordma.connect("127.0.0.1", side.swap(), config=config)
    async with conn:
        yield conn


def queue(transport: str, *, spin: float = 0, arrays: bool = False) -> Contender:
    @asynccontextmanager
    async def open(side: Side, size: int) -> AsyncIterator[Channel]:
        async with connection(side, transports=transport, spin=spin) as conn:
            data = conn.queue("data", np.ndarray if arrays else bytes)
            yield Channel(data.send, data.recv, np.ones(size, "u1") if arrays else os.urandom(size))

    return open


class Doorbell:
    """The cheapest way to await a descriptor: a standing reader and a future."""

    def __init__(self, fd: int, on_readable: Any) -> None:
        self._loop = asyncio.get_running_loop()
        self._future = self._loop.create_future()
        self._on_readable = on_readable
        self._loop.add_reader(fd, self._readable)

    def _readable(self) -> None:
        if self._on_readable():
            self._future.set_result(None)

    async def wait(self) -> None:
        await self._future
        self._future = self._loop.create_future()


_EVENTFDS = [os.eventfd(0, os.EFD_NONBLOCK) for _ in range(2)]


@asynccontextmanager
async def bare_eventfd(side: Side, size: int) -> AsyncIterator[Channel]:
    own, peers = _EVENTFDS if side.leads else _EVENTFDS[::-1]

    async def send(message: object) -> None:
        os.eventfd_write(peers, 1)

    yield Channel(send, Doorbell(own, lambda: os.eventfd_read(own)).wait, None)


def _connected_socket(side: Side, family: int) -> socket.socket:
    sock = socket.socket(family)
    if side.leads:
        with sock as listening:
            listening.bind(("127.0.0.1", 0) if family == socket.AF_INET else "")
            listening.listen()
            side.swap(listening.getsockname())
            sock = listening.accept()[0]
    else:
        sock.connect(side.swap())
    if family == socket.AF_INET:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setblocking(False)
    return sock


def streams(family: int) -> Contender:
    """asyncio streams, with a length before each message."""

    @asynccontextmanager
    async def open(side: Side, size: int) -> AsyncIterator[Channel]:
        reader, writer = await asyncio.open_connection(sock=_connected_socket(side, family))

        async def send(message: bytes) -> None:
            writer.write(len(message).to_bytes(4) + message)
            await writer.drain()

        async def recv() -> bytes:
            return await reader.readexactly(int.from_bytes(await reader.readexactly(4)))

        yield Channel(send, recv, os.urandom(size))
        writer.close()
        await writer.wait_closed()

    return open


@asynccontextmanager
async def bare_socket(side: Side, size: int) -> AsyncIterator[Channel]:
    loop, inbox = asyncio.get_running_loop(), memoryview(np.ones(size, "u1"))
    with _connected_socket(side, socket.AF_INET) as sock:

        async def recv() -> None:
            filled = 0
            while filled < size:
                filled += await loop.sock_recv_into(sock, inbox[filled:])

        message = memoryview(np.ones(size, "u1"))
        yield Channel(lambda message: loop.sock_sendall(sock, message), recv, message)


@asynccontextmanager
async def pyzmq(side: Side, size: int) -> AsyncIterator[Channel]:
    import zmq.asyncio

    with zmq.asyncio.Context() as context, context.socket(zmq.PAIR) as sock:
        sock.set_hwm(0 if size < 65536 else 4)
        if side.leads:
            sock.bind(address := f"ipc://@aiordma-bench-{os.getpid()}")
            side.swap(address)
        else:
            sock.connect(side.swap())
        yield Channel(sock.send, sock.recv, os.urandom(size))
        await asyncio.to_thread(side.swap)


def ucxx(progress_mode: str) -> Contender:
    @asynccontextmanager
    async def open(side: Side, size: int) -> AsyncIterator[Channel]:
        # Without these it passes over shared memory.
        os.environ |= {f"UCX_{kind}_ERROR_HANDLING": "y" for kind in ("MM", "POSIX", "SYSV")}
        os.environ |= {
            "UCXPY_LOG_LEVEL": "ERROR",
            "UCX_LOG_LEVEL": "fatal",
            "UCX_WARN_UNUSED_ENV_VARS": "n",
        }
        import ucxx

        ucxx.init(progress_mode=progress_mode)
        if side.leads:
            accepted = asyncio.get_running_loop().create_future()

            async def on_client(endpoint: Any) -> None:
                accepted.set_result(endpoint)
                await asyncio.Event().wait()

            listener = ucxx.create_listener(on_client)
            side.swap(listener.port)
            endpoint = await accepted
        else:
            endpoint = await ucxx.create_endpoint("127.0.0.1", side.swap())
        inbox = np.ones(size, "u1")
        yield Channel(endpoint.send, lambda: endpoint.recv(inbox), np.ones(size, "u1"))
        await asyncio.to_thread(side.swap)

    return open
