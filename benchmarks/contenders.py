"""Ways to pass messages between two processes, each in its fastest settings."""

import asyncio
import ctypes
import importlib
import os
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import msgspec
import numpy as np

import aiordma

from . import payloads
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


class Point(msgspec.Struct):
    id: int
    weight: float
    name: str


def queue(transport: str, kind: type = bytes, *, spin: float = 0, idle: int = 0) -> Contender:
    """`idle` more connections, and as many more queues, are open and unused."""

    @asynccontextmanager
    async def open(side: Side, size: int) -> AsyncIterator[Channel]:
        async with AsyncExitStack() as stack:
            for _ in range(idle + 1):
                conn = await stack.enter_async_context(
                    connection(side, transports=transport, spin=spin)
                )
            for number in range(idle):
                conn.queue(str(number), bytes)
            data = conn.queue("data", kind)
            message = Point(7, 0.5, "three fields") if kind is Point else os.urandom(size)
            yield Channel(data.send, data.recv, message)

    return open


def array_queue(transport: str, kind: str = "numpy") -> Contender:
    """For `flow`, with a kind of message that `payloads` makes."""

    @asynccontextmanager
    async def open(side: Side, size: int) -> AsyncIterator[Channel]:
        async with connection(side, transports=transport) as conn:
            data = conn.queue("data", payloads.message_type(kind))
            yield Channel(data.send, data.recv, None)

    return open


class Wakeup:
    """The cheapest way to await a file descriptor: a standing reader and a future."""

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

    yield Channel(send, Wakeup(own, lambda: os.eventfd_read(own)).wait, None)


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
        sock = _connected_socket(side, family)
        if family == socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        reader, writer = await asyncio.open_connection(sock=sock, limit=max(size, 1 << 16))

        async def send(message: bytes) -> None:
            if size < 16384:
                writer.write(len(message).to_bytes(4) + message)
            else:
                writer.writelines([len(message).to_bytes(4), message])
            await writer.drain()

        async def recv() -> bytes:
            return await reader.readexactly(int.from_bytes(await reader.readexactly(4)))

        yield Channel(send, recv, os.urandom(size), bytes)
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

        yield Channel(partial(loop.sock_sendall, sock), recv, None, memoryview)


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
        copy = size < 65536
        send, recv = partial(sock.send, copy=copy), partial(sock.recv, copy=copy)
        yield Channel(send, recv, os.urandom(size))
        await asyncio.to_thread(side.swap)


@asynccontextmanager
async def grpc_stream(side: Side, size: int) -> AsyncIterator[Channel]:
    """One two-way stream of plain bytes, on a Unix socket."""
    os.environ["GRPC_VERBOSITY"] = "NONE"
    import grpc

    options = [("grpc.max_receive_message_length", -1), ("grpc.http2.max_frame_size", 2**24 - 1)]
    if side.leads:
        async with grpc.aio.insecure_channel(side.swap(), options) as channel:
            call = channel.stream_stream("/bench/stream")()
            await call.wait_for_connection()
            yield Channel(call.write, call.read, os.urandom(size), bytes)
            await asyncio.to_thread(side.swap)
        return
    begun: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    async def stream(_: object, context: Any) -> None:
        await context.send_initial_metadata(())
        begun.set_result(context)
        await asyncio.Event().wait()

    handlers = {"stream": grpc.stream_stream_rpc_method_handler(stream)}
    handler = grpc.method_handlers_generic_handler("bench", handlers)
    server = grpc.aio.server(handlers=[handler], options=options)
    server.add_insecure_port(address := f"unix-abstract:aiordma-bench-{os.getpid()}")
    await server.start()
    side.swap(address)
    context = await begun
    yield Channel(context.write, context.read, os.urandom(size), bytes)
    await asyncio.to_thread(side.swap)
    os._exit(0)  # stopping would log the stream's cancellation


@asynccontextmanager
async def iceoryx2(side: Side, size: int) -> AsyncIterator[Channel]:
    """Publish and subscribe, polled and never yielding. It copies from and into ordinary arrays."""
    import iceoryx2 as iox

    iox.set_log_level(iox.LogLevel.Error)
    payload, depth = ctypes.c_uint8 * size, max(2, min(256, (2 << 20) // size))

    class Message(ctypes.Structure):  # of a fixed size, which is quicker than a slice
        _fields_ = (("bytes", payload),)

    with tempfile.TemporaryDirectory() as folder:
        config = iox.config.default()
        config.global_cfg.root_path = iox.Path.new(max(folder, side.swap(folder)))
        node = iox.NodeBuilder.new().config(config).create(iox.ServiceType.Ipc)
        outgoing, incoming = (
            node.service_builder(iox.ServiceName.new(f"from {leader}"))
            .publish_subscribe(Message)
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(depth)
            .subscriber_max_borrowed_samples(1)
            .enable_safe_overflow(False)  # or a slow reader would lose messages
            .open_or_create()
            for leader in (side.leads, not side.leads)
        )
        publisher = outgoing.publisher_builder().max_loaned_samples(1).create()
        subscriber = incoming.subscriber_builder().create()
        side.swap()
        publisher.update_connections()
        subscriber.receive()  # until which a full buffer drops messages
        side.swap()
        message, inbox = np.ones(size, "u1"), np.zeros(size, "u1")
        destination, copy = inbox.ctypes.data, ctypes.memmove
        # The compiled methods, past the Python wrappers that check the payload's type each time.
        loan, receive = getattr(publisher, "__loan_uninit"), subscriber.receive
        filled = getattr(iox.SampleMutUninit, "__assume_init")
        shares_a_core = len(os.sched_getaffinity(0)) == 1

        async def send(source: int) -> None:
            sample = loan()
            copy(sample.payload_ptr, source, size)
            if not filled(sample).send():
                raise RuntimeError("iceoryx2 dropped a message")

        async def recv() -> None:
            while (sample := receive()) is None:
                if shares_a_core:
                    os.sched_yield()
            copy(destination, sample.payload_ptr, size)

        yield Channel(send, recv, message.ctypes.data, lambda array: array.ctypes.data)
        side.swap()
        publisher.delete()
        subscriber.delete()
        publisher = subscriber = outgoing = incoming = node = loan = receive = None
        side.swap()  # both have removed their shared memory, so the folder may go


def import_ucxx(ucx_folder: str | None = None) -> Any:
    """Its own UCX has no verbs, so `ucx_folder` can hold the libraries of another."""
    # Without these it passes over shared memory.
    os.environ |= {f"UCX_{kind}_ERROR_HANDLING": "y" for kind in ("MM", "POSIX", "SYSV")}
    os.environ |= {
        "UCXPY_LOG_LEVEL": "ERROR",
        "UCXPY_CONNECT_TIMEOUT": "60",
        "UCX_LOG_LEVEL": "fatal",
        "UCX_WARN_UNUSED_ENV_VARS": "n",
    }
    if ucx_folder:
        import libucx.load

        libucx.load._load_wheel_installation = lambda name: ctypes.CDLL(f"{ucx_folder}/{name}")
    return importlib.import_module("ucxx")


def ucxx(progress_mode: str, host: str = "127.0.0.1", **variables: str) -> Contender:
    @asynccontextmanager
    async def open(side: Side, size: int) -> AsyncIterator[Channel]:
        os.environ |= variables
        ucxx = import_ucxx()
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
            endpoint = await ucxx.create_endpoint(host, side.swap())
        inbox = np.ones(size, "u1")
        yield Channel(endpoint.send, lambda: endpoint.recv(inbox), np.ones(size, "u1"))
        await asyncio.to_thread(side.swap)

    return open
