"""The connections that add-ons keep: one dial for many callers, and dialling again."""

import anyio
import pytest

import aiordma
from aiordma._base.backoff import Backoff
from aiordma._connection.keeping import Dial, Redialler

from ..support.helpers import ask, background, echo, until

pytestmark = [pytest.mark.anyio, pytest.mark.transports("tcp")]


async def test_a_caller_that_gives_up_leaves_the_dial_to_the_others(configure, port):
    dial = Dial(f"127.0.0.1:{port}", configure(), lambda conn: conn, wait_for_ready=True)
    with anyio.move_on_after(0) as scope:
        await dial.result()
    assert scope.cancelled_caught and dial.is_usable
    async with aiordma.serve(echo, port=port, config=configure()):
        await ask(conn := await dial.result())
        assert await dial.result() is conn
        dial.abort()
        assert not conn.is_connected and not dial.is_usable
        with pytest.raises(aiordma.ClosedError):
            await dial.result()


async def test_each_caller_learns_of_a_failed_dial(configure, port):
    dial = Dial(f"127.0.0.1:{port}", configure(), id)
    for _ in range(2):
        with pytest.raises(aiordma.ConnectError, match="refused"):
            await dial.result()
    assert not dial.is_usable


async def test_stopping_ends_a_pause_but_not_a_connection_in_use(configure, port, monkeypatch):
    monkeypatch.setattr(Backoff, "next_delay", lambda *_, **__: 1000)
    dialler, paused = Redialler(f"127.0.0.1:{port}", configure(), Backoff()), []

    async def wait():
        paused.append(True)
        await anyio.sleep_forever()

    async def use(conn):
        dialler.stop()
        await ask(conn)
        paused.append("answered")

    assert isinstance(await dialler.visit(use), aiordma.ConnectError)
    async with (
        aiordma.serve(echo, port=port, config=configure()),
        background(dialler.pause, wait) as pause,
    ):
        await until(lambda: paused)
        dialler.stop()
        await until(pause.done)
        dialler = Redialler(f"127.0.0.1:{port}", configure(), Backoff())
        assert await dialler.visit(use) is None
    assert paused == [True, "answered"]
