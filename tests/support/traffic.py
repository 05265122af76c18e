"""The two sides of the soak test. Both check every byte."""

import itertools
import random
from contextlib import suppress

import anyio
import msgspec
import numpy as np

import aiordma
from aiordma import rpc

from .helpers import KIB, LARGE, noise

SIZES = [0, 64, 64, 64, 3 * KIB, 20 * KIB, 100 * KIB, LARGE // 5]
ECHO = rpc.Method("echo", bytes, bytes)


class Numbered(msgspec.Struct):
    number: int
    data: np.ndarray


async def echo(data):
    return data


async def serve(conn, counter):
    """Until the peer is killed."""

    async def check_messages():
        queue = conn.queue("numbered", Numbered)
        for number in itertools.count():
            message = await queue.recv()
            assert (message.number, message.data.tobytes()) == (
                number,
                noise(message.data.size, number),
            )
            await queue.send(message)
            counter[0] += 1

    async def lend_memory():
        for number in itertools.count():
            size = SIZES[number % len(SIZES)]
            memory = aiordma.allocate(size) if number % 3 else bytearray(size)
            async with conn.expose(memory, "rw") as grant:
                await conn.queue("offers", aiordma.RemoteBuffer).send(grant.remote)
                assert await grant.notified() == number
            assert bytes(memory) == noise(size, number)
            counter[0] += 1

    async def until_broken(work):
        with suppress(aiordma.BrokenError):
            await work()

    service = rpc.Service()
    service.handle(ECHO)(echo)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(until_broken, check_messages)
        tasks.start_soon(until_broken, lend_memory)
        await service(conn)


async def keep_busy(conn, pipe):
    chance, queue = random.Random(conn.id), conn.queue("numbered", Numbered, capacity=8)

    async def send():
        for number in itertools.count():
            await queue.send(
                Numbered(number, np.frombuffer(noise(chance.choice(SIZES), number), "u1"))
            )

    async def receive():
        for number in itertools.count():
            message = None
            while message is None:
                with anyio.move_on_after(chance.random() / 50):
                    message = await queue.recv()
            assert (message.number, message.data.tobytes()) == (
                number,
                noise(message.data.size, number),
            )

    async def transfer():
        for number in itertools.count():
            remote = await conn.queue("offers", aiordma.RemoteBuffer).recv()
            await conn.write(remote, data := noise(len(remote), number))
            assert await conn.read(remote) == data
            await conn.write(remote, b"", notify=number)

    async def call():
        while True:
            with suppress(TimeoutError):
                data, timeout = noise(chance.choice(SIZES)), chance.choice([None, None, 0.001])
                assert await rpc.Client(conn).call(ECHO, data, timeout=timeout) == data

    async with anyio.create_task_group() as tasks:
        for work in (send, receive, transfer, call):
            tasks.start_soon(work)
