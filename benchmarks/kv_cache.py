"""Requests at once, each with its own grant to fill its pages in every layer of a KV cache."""

import random
from contextlib import suppress
from typing import Any, Literal

import anyio

import aiordma

from .contenders import connection
from .harness import Job, Side
from .memory import PAGE, Pairs, seconds_each

REQUESTS, LAYERS = 32, 64
PAGES = 4  # of one request in each layer
LAYER_PAGES = REQUESTS * PAGES

Layout = Literal["slab", "list", "registered"]


def _cache(layout: Layout) -> Any:
    import torch

    torch.set_num_threads(1)

    def tensor(layers: int) -> torch.Tensor:
        memory = aiordma.allocate(layers * LAYER_PAGES * PAGE)
        return torch.frombuffer(memory, dtype=torch.float16).fill_(1)

    if layout == "slab":
        return tensor(LAYERS)
    layers = [tensor(1) for _ in range(LAYERS)]
    return aiordma.register(layers) if layout == "registered" else layers


def _pages_by_request() -> list[Pairs]:
    """As with a block table, a request has the same scattered places in every layer."""
    shuffled = random.Random(0).sample
    places = list(zip(*(shuffled(range(LAYER_PAGES), LAYER_PAGES) for _ in range(2)), strict=True))
    return [
        [
            (first + local, first + remote)
            for first in range(0, LAYERS * LAYER_PAGES, LAYER_PAGES)
            for local, remote in places[request::REQUESTS]
        ]
        for request in range(REQUESTS)
    ]


def requests(transport: str, layout: Layout, count: int) -> Job:
    """Median milliseconds until all of them are revoked, timed at the owner."""

    async def job(side: Side) -> float:
        cache, pages = _cache(layout), _pages_by_request()

        async def ask(request: int) -> None:
            async with conn.expose(cache, "w") as grant:
                await offers.send((request, grant.remote))
                await grant.notified()

        async def ask_all() -> None:
            async with anyio.create_task_group() as tasks:
                for request in range(REQUESTS):
                    tasks.start_soon(ask, request)

        async def fill() -> None:
            with suppress(aiordma.EndOfQueue):
                while True:
                    request, remote = await offers.recv()
                    await conn.write_pages(remote, cache, pages[request], PAGE, notify=request)

        async with connection(side, transports=transport) as conn:
            offers = conn.queue("offers", tuple[int, aiordma.RemoteBuffer])
            if side.leads:
                return await seconds_each(ask_all, count) * 1e3
            async with anyio.create_task_group() as tasks:
                for _ in range(REQUESTS):
                    tasks.start_soon(fill)
            return 0

    return job
