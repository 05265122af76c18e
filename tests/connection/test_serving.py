"""`serve`: its handlers, and shutting down."""

import asyncio
from functools import partial

import anyio
import pytest

import aiordma

from ..support.helpers import (
    ask,
    background,
    echo,
    until,
)
from ..support.processes import run_on

pytestmark = pytest.mark.anyio


async def test_a_handlers_error_aborts_only_its_connection(configure, logs):
    async with (
        aiordma.serve(echo, port=0, config=configure()) as server,
        aiordma.connect("127.0.0.1", server.port, config=configure()) as good,
        aiordma.connect("127.0.0.1", server.port, config=configure()) as bad,
    ):
        with pytest.raises(aiordma.BrokenError):
            await ask(bad, "fail")
        assert await ask(good) == "hi"
        assert list(server.connections) == [good.id]
    assert [str(entry["exc_info"]) for entry in logs("error")] == ["as asked"]


async def test_shutdown_gives_handlers_their_grace(configure):
    async def handler(conn):
        queue = conn.queue("q", str)
        polite = await queue.recv() == "polite"
        await queue.send("ready")
        await (server.wait_closing() if polite else anyio.sleep_forever())
        await queue.send("goodbye")

    async with aiordma.serve(handler, port=0, config=configure()) as server:
        polite, stubborn = [
            await aiordma.connect("127.0.0.1", server.port, config=configure()) for _ in range(2)
        ]
        assert [await ask(polite, "polite"), await ask(stubborn)] == ["ready"] * 2
        async with background(server.serve_forever) as serving:
            await server.shutdown(0.2)
            assert await serving() is None
    assert [text async for text in polite.queue("q", str)] == ["goodbye"]
    with pytest.raises(aiordma.BrokenError):
        await stubborn.queue("q", str).recv()
    await polite.aclose()


async def test_an_error_inside_serve_comes_out_unwrapped():
    with pytest.raises(KeyError):
        async with aiordma.serve(echo, port=0) as server:
            conn = await aiordma.connect("127.0.0.1", server.port)
            await ask(conn)
            raise KeyError
    with pytest.raises(aiordma.BrokenError):
        await conn.queue("q", str).recv()


async def test_handlers_that_shut_their_server_down_are_exempt():
    async def handler(conn):
        await until(lambda: len(server.connections) == 2)
        await aiordma.Server.of(conn).shutdown(1000)
        await conn.queue("q", str).send(await ask(conn, "anything else?"))

    async def answer_late(conn):
        await conn.queue("q", str).recv()
        await anyio.wait_all_tasks_blocked()
        await conn.queue("q", str).send("no")
        async with conn:
            return [text async for text in conn.queue("q", str)]

    async def answer_both():
        return [await answer_late(conn) for conn in clients]

    server = await aiordma.serve(handler, port=0)
    clients = [await aiordma.connect("127.0.0.1", server.port) for _ in range(2)]
    assert aiordma.Server.of(clients[0]) is None
    async with background(answer_both) as answers:
        async with server:
            await server.serve_forever()
        assert await answers() == [["no"], ["no"]]


async def test_a_handler_that_shut_its_server_down_cannot_keep_it_for_ever(monkeypatch):
    async def handler(conn):
        await server.shutdown()
        await anyio.sleep_forever()

    monkeypatch.setattr("aiordma._connection.server._MIN_GRACE_SECONDS", 0.01)
    async with aiordma.serve(handler, port=0) as server:
        conn = await aiordma.connect("127.0.0.1", server.port)
        await server.serve_forever()
    with pytest.raises(aiordma.BrokenError):
        await conn.queue("q", str).recv()


def test_plain_asyncio_habits_work():
    cleaned = []

    async def handler(conn):
        try:
            await echo(conn)
        finally:
            await asyncio.sleep(0.001)
            cleaned.append(True)

    async def main():
        async with aiordma.serve(handler, port=0) as server:
            conn = await asyncio.create_task(aiordma.connect("127.0.0.1", server.port))
            await ask(conn)
        await conn.wait_closed()

    asyncio.run(main())
    assert cleaned == [True]


async def _send_and_leave(server, count):
    async with aiordma.connect("127.0.0.1", server.port) as conn:
        await conn.queue("q", int).send_many(range(count))


async def test_a_departed_peers_handler_goes_on_while_it_takes_messages(monkeypatch, logs):
    async def slow(conn):
        async for number in conn.queue("q", int):
            await anyio.sleep(0.05)
            handled.append(number)

    handled = []
    monkeypatch.setattr("aiordma._connection.server._MIN_GRACE_SECONDS", 0.01)
    async with aiordma.serve(slow, port=0) as server:
        await _send_and_leave(server, 6)
    assert (handled, logs()) == (list(range(6)), [])


async def test_one_that_stops_taking_them_is_cancelled_with_a_warning(monkeypatch, logs):
    async def stuck(conn):
        await conn.queue("q", int).recv()
        await anyio.sleep_forever()

    monkeypatch.setattr("aiordma._connection.server._MIN_GRACE_SECONDS", 0.01)
    async with aiordma.serve(stuck, port=0, config=aiordma.Config(close_timeout=0.1)) as server:
        await _send_and_leave(server, 6)
    assert [entry["messages"] for entry in logs()] == [5]


@pytest.mark.parametrize("opening", [aiordma.listen, partial(aiordma.serve, echo)])
def test_a_listener_ends_with_its_loop(opening, port):
    async def main():
        kept.append(await opening(port=port))
        raise KeyboardInterrupt

    kept = []
    for loop in ("asyncio", "uvloop", "trio", "asyncio"):
        with pytest.raises(KeyboardInterrupt):
            run_on(loop, main)
    assert len(kept) == 4
