"""Storing, fetching and copying one file."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from aiordma import objects

from .._base.workers import run_in_thread
from .._loop import off_loop
from ..objects._trees import WINDOW, download, download_to, upload
from ._listing import Entry
from ._open import Reading
from ._paths import Place, check_key
from ._servers import Servers


@asynccontextmanager
async def _opened(path: str, mode: str) -> AsyncIterator[Any]:
    """Opening or closing a pipe waits for its other end, so that happens in a thread."""
    if os.path.isfile(path):
        with open(path, mode) as file:
            yield file
        return

    def close() -> None:
        with suppress(OSError):
            pipe.close()

    pipe = await off_loop(partial(open, path, mode))
    try:
        yield pipe
        await off_loop(pipe.close)
    finally:
        run_in_thread(close)


async def put(servers: Servers, path: str, place: Place, callback: Any, *, exclusive: bool) -> None:
    async def store(client: objects.ObjectClient, key: str) -> None:
        async with _opened(path, "rb") as file:
            await upload(client, key, file, callback.relative_update, exclusive=exclusive)

    is_file = os.path.isfile(path)
    callback.set_size(os.path.getsize(path))
    await servers.run(check_key(place), store, may_repeat=is_file and not exclusive)


async def get(servers: Servers, source: Entry, target: Any, callback: Any) -> None:
    """`target` is a path or an open file."""

    async def write(data: memoryview) -> None:
        await off_loop(partial(target.write, bytes(data)))
        callback.relative_update(len(data))

    callback.set_size(size := source.details["size"])
    if hasattr(target, "write"):
        await servers.run(source.place, partial(download, size=size, write=write), may_repeat=False)
    elif os.path.exists(target) and not os.path.isfile(target):  # such as /dev/null or a pipe
        async with _opened(target, "wb") as file:
            await get(servers, source, file, callback)
    else:
        path = os.path.realpath(target) if os.path.islink(target) else os.fspath(target)
        fetch = partial(download_to, size=size, path=path, progress=callback.relative_update)
        await servers.run(source.place, fetch)


async def copy(servers: Servers, source: Entry, target: Place) -> None:
    async def chunks() -> AsyncIterator[memoryview]:
        reading = Reading(servers, source.place, source.details)
        window = memoryview(bytearray(min(reading.size, WINDOW)))
        while count := await reading.readinto(window):
            yield window[:count]

    if check_key(target).address != source.place.address:
        await servers.run(target, lambda client, key: client.put(key, chunks()))
    elif target.key != source.place.key:
        await servers.run(source.place, lambda client, key: client.copy(key, target.key))
