"""A prefill process hands a paged KV cache, layer by layer, to a decode process.

The decoder owns one large pool, pinned once. For each request it picks free pages and exposes the
pool; the prefiller writes each layer straight into those pages, and its tag says which layer is in.
One request is aborted halfway. Revoking its grant is all that it takes to reuse its pages at once,
even though the prefiller is still writing.

    python examples/kv_cache.py
"""

import asyncio
import random
import sys

import msgspec
import numpy as np

import aiordma

LAYERS, PAGES, PAGE_BYTES = 8, 256, 16384  # PAGES is for each layer
PAGES_PER_REQUEST = 24


class Request(msgspec.Struct):
    id: int
    pool: aiordma.RemoteBuffer
    pages: list[int]


def attention_states(request: int, layer: int) -> np.ndarray:
    """Stands in for a model: the same numbers on both sides, different for each layer."""
    generator = np.random.default_rng([request, layer])
    return generator.integers(1 << 16, size=(PAGES_PER_REQUEST, PAGE_BYTES // 2), dtype=np.uint16)


async def prefill_one(conn: aiordma.Connection, request: Request) -> None:
    staging = np.frombuffer(aiordma.allocate(PAGES_PER_REQUEST * PAGE_BYTES), np.uint16)
    try:
        for layer in range(LAYERS):
            staging[:] = attention_states(request.id, layer).ravel()
            pages = [(here, layer * PAGES + there) for here, there in enumerate(request.pages)]
            await conn.write_pages(request.pool, staging, pages, PAGE_BYTES, notify=layer)
            await asyncio.sleep(0.01)  # the next layer's forward pass
    except aiordma.AccessError:
        print(f"prefill: request {request.id} was taken away at layer {layer}", flush=True)


async def prefill(address: str) -> None:
    async with aiordma.connect(address) as conn, asyncio.TaskGroup() as tasks:
        async for request in conn.queue("requests", Request):
            tasks.create_task(prefill_one(conn, request))


async def decode(conn: aiordma.Connection) -> None:
    pool = aiordma.allocate(LAYERS * PAGES * PAGE_BYTES)
    cache = np.frombuffer(pool, np.uint16).reshape(LAYERS, PAGES, -1)
    free = random.Random(0).sample(range(PAGES), PAGES)
    requests = conn.queue("requests", Request)
    finished = {}
    for id, layers_wanted in enumerate([LAYERS, LAYERS // 2, LAYERS]):
        pages = [free.pop() for _ in range(PAGES_PER_REQUEST)]
        async with conn.expose(pool, "w") as grant:
            await requests.send(Request(id, grant.remote, pages))
            for _ in range(layers_wanted):
                await grant.notified()  # decoding of this layer could start here
        if layers_wanted == LAYERS:
            finished[id] = pages
        else:
            free += pages
            print(f"decode: aborted request {id}; the next one gets its pages", flush=True)
    await requests.send_eof()
    await conn.wait_closed()
    for id, pages in finished.items():
        for layer in range(LAYERS):
            np.testing.assert_array_equal(cache[layer, pages], attention_states(id, layer))
        print(f"decode: request {id} has all {LAYERS} layers intact, over {conn.transport}")


async def main() -> None:
    async with aiordma.listen(port=0) as listener:
        address = f"127.0.0.1:{listener.port}"
        process = await asyncio.create_subprocess_exec(sys.executable, __file__, address)
        async with await listener.accept() as conn:
            await decode(conn)
    sys.exit(await process.wait())


if __name__ == "__main__":
    asyncio.run(prefill(sys.argv[1]) if len(sys.argv) > 1 else main())
