"""Runs a README's fragments as they stand: `readme_fragments.py README.md`.

A fragment has two halves, for two hosts. This supplies the names that each takes for granted. It
uses only the public API, and needs a network of its own, since the trainer takes the usual port.
"""

import ast
import asyncio
import re
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import aiordma
from aiordma import sync


def run(code, **names):
    """For code that awaits, it returns a coroutine."""
    names["aiordma"] = aiordma
    return eval(compile(code, "README.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)


async def kv_cache(*paragraphs):
    """Any before the last two run on both sides."""
    decode, prefill = ("\n".join((*paragraphs[:-2], half)) for half in paragraphs[-2:])
    made, empty = torch.rand(3, 4, 256), torch.zeros(3, 4, 256)  # layers, pages, values
    pages = [(page, 11 - page) for page in range(12)]
    async with (
        aiordma.listen(port=0) as listener,
        aiordma.connect("127.0.0.1", listener.port) as near,
        await listener.accept() as far,
    ):
        here, there = (conn.queue("offers", aiordma.RemoteBuffer) for conn in (near, far))
        await asyncio.gather(
            run(decode, conn=far, offers=there, layers=list(empty)),
            run(prefill, conn=near, offers=here, layers=list(made), pages=pages, page_size=1024),
        )
    assert torch.equal(empty.view(12, -1), made.view(12, -1).flip(0))
    print("the pages arrived")


def weights(trainer, replica):
    resolve = socket.getaddrinfo
    socket.getaddrinfo = lambda _, *rest, **options: resolve("127.0.0.1", *rest, **options)
    trained, fresh, updated = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), threading.Event()
    trains_on = f"{trainer}\n    updated.wait()"
    with ThreadPoolExecutor() as beside:
        training = beside.submit(run, trains_on, sync=sync, model=trained, step=7, updated=updated)
        try:
            run(f"{replica}\nassert step == 7", sync=sync, model=fresh)
        finally:
            updated.set()
        training.result()
    assert all(map(torch.equal, fresh.parameters(), trained.parameters()))
    print("the weights arrived")


if __name__ == "__main__":
    fragments = re.findall(r"(?ms)^```py\n(.*?)\n```", Path(sys.argv[1]).read_text())
    first, second = (fragment.split("\n\n") for fragment in fragments)
    asyncio.run(kv_cache(*first))
    weights(*second)
