"""`byte_stream`, alone and under TLS."""

import array
import asyncio
import itertools
import ssl
import sys
from contextlib import suppress
from functools import partial

import anyio
import numpy as np
import pytest
import trio.testing
import trustme
from anyio.abc import ByteStream, SocketAttribute
from anyio.streams.tls import TLSStream

import aiordma
from aiordma import streams
from aiordma.streams import byte_stream

from ..support.helpers import KIB, LARGE, background, cancellers, noise, round_trip

pytestmark = pytest.mark.anyio


async def read_all(stream):
    return b"".join([chunk async for chunk in stream])


async def test_a_list_is_sent_end_to_end(make_pair):
    near, far = map(byte_stream, await make_pair(max_message=64 * KIB))
    data = noise(200 * KIB)
    parts = [data[:5], b"", np.frombuffer(data[5 : 64 * KIB], "u1"), bytearray(data[64 * KIB :])]
    with pytest.raises(TypeError, match=r"part 4 .* not str") as caught:
        await near.send([*parts, "text"])
    parts[-1].append(0)  # which a view in the traceback would prevent
    assert caught.value.__traceback__ is not None
    async with background(read_all, far) as received:
        for item in (parts, [], aiordma.register(parts)):
            await near.send(item)
        await near.send_eof()
        assert await received() == (data + b"\0") * 2


@pytest.mark.sample
async def test_bytes_flow_both_ways_with_half_close(make_pair):
    pair = await make_pair(max_message=100 * KIB)
    near, far = map(byte_stream, pair)
    assert isinstance(near, ByteStream)
    assert near.extra(SocketAttribute.remote_address) == far.extra(SocketAttribute.local_address)
    async with background(read_all, far) as received:
        for part in (b"", b"a", noise(LARGE)):
            await near.send(part)
        await near.send_eof()
        assert await received() == b"a" + noise(LARGE)
    with pytest.raises(anyio.ClosedResourceError):
        await near.send(b"")
    await far.send(b"still open")
    await far.aclose()
    assert await near.receive(3) == b"sti"
    assert await read_all(byte_stream(pair[0])) == b"ll open"


async def test_errors_are_anyios(pair):
    near, far = map(byte_stream, pair)
    async with background(near.receive) as waiting:
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(anyio.BusyResourceError):
            await near.receive()
        await near.aclose()
        assert isinstance(await waiting(), anyio.ClosedResourceError)
    await round_trip(*pair)
    with pytest.raises(anyio.BrokenResourceError):
        await far.send(b"unread")
    with pytest.raises(anyio.EndOfStream):
        await far.receive()
    with pytest.raises(KeyError):
        async with byte_stream(pair[0], "cut short"):
            raise KeyError
    with pytest.raises(anyio.BrokenResourceError):
        await byte_stream(pair[1], "cut short").receive()


async def test_a_cancelled_receive_takes_nothing(pair):
    near, far = map(byte_stream, pair)
    await near.send(b"ab")
    assert await far.receive(1) == b"a"
    with anyio.CancelScope() as scope:
        scope.cancel()
        await far.receive()
    assert scope.cancelled_caught and await far.receive() == b"b"


async def test_every_call_is_a_checkpoint(pair, loop_name):
    near, far = map(byte_stream, pair)

    async def yields(call):
        if loop_name == "trio":
            with trio.testing.assert_checkpoints():
                await call()
        else:
            ran = []
            asyncio.get_running_loop().call_soon(ran.append, True)
            await call()
            assert ran

    await near.send(b"abc")
    await round_trip(*pair)
    one = partial(far.receive, 1)
    for call in (partial(near.send, b"d"), partial(near.send, b""), one, one, near.send_eof):
        await yields(call)
    await yields(near.aclose)
    for name in ("send_eof", "aclose"):
        near, far = (byte_stream(conn, name) for conn in pair)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await getattr(near, name)()
        assert scope.cancelled_caught and await read_all(far) == b""


async def test_a_receive_cancelled_at_any_point_takes_nothing(pair, loop_name):
    near, far = map(byte_stream, pair)
    for cancel, iterations in itertools.product(cancellers(loop_name), range(5)):
        await near.send(b"abc")
        got = b""
        while len(got) < 3:
            got += b"".join(await cancel(partial(far.receive, 1), iterations)) or await far.receive(
                1
            )
        assert got == b"abc"


async def test_any_buffer_is_sent_as_its_bytes(pair):
    near, far = map(byte_stream, pair)
    grid = np.arange(12, dtype=">i4").reshape(3, 4)
    items = [grid, grid.T, grid[:, ::2], grid[:0], np.ones(2, [("Odd", "f8")]), grid[0, 0]]
    items += [array.array("d", [1, 2]), memoryview(b"abcdef")[::-2]]
    for item in items:
        await near.send(item)
    for unfit in ("text", np.array([None])):
        with pytest.raises((TypeError, ValueError), match=r"bytes-like|holds pointers"):
            await near.send(unfit)
    await near.send_eof()
    assert await read_all(far) == b"".join(item.tobytes() for item in items)


async def test_a_failed_send_keeps_no_view(make_pair, monkeypatch):
    near, _ = await make_pair(queue_bytes=KIB, max_message=KIB)
    stream, data, send = byte_stream(near), bytearray(100 * KIB), aiordma.Queue.send
    # The queue gets a copy, so that any view that is left is the stream's.
    monkeypatch.setattr(aiordma.Queue, "send", lambda queue, item: send(queue, bytes(item)))
    for seconds in (0, 0.01):
        with anyio.move_on_after(seconds) as scope:
            try:
                await stream.send(memoryview(data)[1:])
            except anyio.get_cancelled_exc_class():
                data.append(0)
                raise
        assert scope.cancelled_caught
    await stream.aclose()
    with pytest.raises(anyio.ClosedResourceError) as kept:
        await stream.send(data)
    data.clear()
    assert kept.tb is not None


async def test_a_refusal_that_is_not_about_size_is_raised(pair, monkeypatch):
    (near, far), tries = map(byte_stream, pair), itertools.count()

    async def refuse(queue, item):
        assert next(tries) < 100
        raise aiordma.MessageError("not the size")

    with monkeypatch.context() as patch, pytest.raises(aiordma.MessageError, match="not the size"):
        patch.setattr(aiordma.Queue, "send", refuse)
        await near.send(b"abcd")
    await near.send(b"in one piece")
    assert await far.receive() == b"in one piece"


class Interrupt(BaseException):
    pass


def interrupt_at_line(number, raised):
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename != streams.__file__:
            return None
        if event == "line" and next(lines) == number:
            raised.append(frame.f_lineno)
            raise Interrupt
        return trace

    return trace


async def test_an_exception_at_any_line_of_receive_loses_and_repeats_nothing(pair):
    for number in itertools.count():
        near, far = (byte_stream(conn, str(number)) for conn in pair)
        for part in (b"abcde", b"", b"fg"):
            await near.send(part)
        await near.send_eof()
        got, raised, tracer = b"", [], sys.gettrace()
        sys.settrace(interrupt_at_line(number, raised))
        try:
            with suppress(anyio.EndOfStream):
                while True:
                    with suppress(Interrupt):
                        got += await far.receive(3)
        finally:
            sys.settrace(tracer)
        assert got == b"abcdefg", raised
        if not raised:
            break
    assert number > 20


async def test_a_message_lost_inside_the_queue_closes_the_stream(pair, monkeypatch):
    (near, far), recv = map(byte_stream, pair), aiordma.Queue.recv

    async def interrupted(queue):
        await recv(queue)
        raise Interrupt

    await near.send(b"lost")
    await near.send(b"must not follow")
    with monkeypatch.context() as patch, pytest.raises(Interrupt):
        patch.setattr(aiordma.Queue, "recv", interrupted)
        await far.receive()
    with pytest.raises(aiordma.ClosedError):
        await far.receive()


async def test_tls_runs_over_it(pair):
    authority, secret = trustme.CA(), b"attack at dawn" * 9000
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("node1").configure_cert(server)
    authority.configure_trust(client)
    near, far = map(byte_stream, pair)
    on_the_wire, send = [], near.send
    near.send = lambda data: on_the_wire.append(data) or send(data)

    async def serve():
        async with await TLSStream.wrap(far, server_side=True, ssl_context=server) as tls:
            return await read_all(tls)

    async with background(serve) as received:
        async with await TLSStream.wrap(near, hostname="node1", ssl_context=client) as tls:
            await tls.send(secret)
        assert await received() == secret
    assert b"attack" not in b"".join(on_the_wire)
