import errno
import os
from contextlib import asynccontextmanager, suppress

import pytest

import aiordma
from aiordma.objects import DirectoryStore, MemoryStore, ObjectClient, ObjectService

from ..support.helpers import KIB, LARGE

CHUNK = LARGE // 24


def once(test):
    """For a test in which the transport and the loop play no part."""
    on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])
    return on_asyncio(pytest.mark.transports("shm")(test))


def files_open_in(folder):
    """Each that this process has open, by its path, with its status. A new one has no name yet."""
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            if (path := os.readlink(link := f"/proc/self/fd/{fd}")).startswith(f"{folder}/"):
                found[path] = os.stat(link)
    return found


@pytest.fixture
def as_on_nfs(monkeypatch):
    """A partial file needs a name there."""

    def open_(path, flags, *arguments, real_open=os.open, **options):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return real_open(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", open_)


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("objects")


@pytest.fixture(params=["memory", "directory"])
def store(request, folder, monkeypatch):
    monkeypatch.setattr("aiordma.objects._memory._SEGMENT", 5 * CHUNK)
    return MemoryStore() if request.param == "memory" else DirectoryStore(folder)


@pytest.fixture
def served(configure):
    @asynccontextmanager
    async def served(store, settings=(), **options):
        config = configure(**{"max_message": 128 * KIB} | dict(settings))
        service = ObjectService(store, **{"buffer_size": CHUNK} | options)
        async with (
            aiordma.serve(service, port=0, config=config) as server,
            aiordma.connect("127.0.0.1", server.port, config=config) as conn,
        ):
            client = ObjectClient(conn)
            client.conn, client.server, client.service = conn, server, service
            yield client

    return served
