import itertools

import pytest

import aiordma
from aiordma import rpc


@pytest.fixture(params=["queue", "rpc"])
async def carry(request, pair, configure):
    """Sends an item as the given type, and returns what arrives. A refusal is a `MessageError`."""
    names = map(str, itertools.count())

    async def by_queue(item, kind, **hooks):
        name = next(names)
        out, back = (conn.queue(name, kind, **hooks) for conn in pair)
        await out.send(item)
        return await back.recv()

    async def by_rpc(item, kind, **hooks):
        method, service, arrived = rpc.Method("m", kind, None, **hooks), rpc.Service(), []

        @service.handle(method)
        async def keep(item):
            arrived.append(item)

        async with aiordma.serve(service, "127.0.0.1", 0, config=configure()) as server:
            async with aiordma.connect("127.0.0.1", server.port, config=configure()) as conn:
                try:
                    await rpc.Client(conn).call(method, item)
                    return arrived[0]
                except aiordma.MessageError as error:
                    refusal = error  # raised outside, so that the server ends cleanly
                except rpc.RemoteError as error:
                    assert str(error).startswith("MessageError")
                    refusal = aiordma.MessageError(str(error))
        raise refusal

    return by_queue if request.param == "queue" else by_rpc
