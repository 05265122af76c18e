from contextlib import asynccontextmanager

import pytest

import aiordma
from aiordma.objects import DirectoryStore, MemoryStore, ObjectClient, ObjectService

from ..support.helpers import KIB, LARGE

CHUNK = LARGE // 24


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
    async def served(store, **options):
        config = configure(max_message=128 * KIB)
        service = ObjectService(store, **{"buffer_size": CHUNK} | options)
        async with (
            aiordma.serve(service, port=0, config=config) as server,
            aiordma.connect("127.0.0.1", server.port, config=config) as conn,
        ):
            client = ObjectClient(conn)
            client.conn, client.server, client.service = conn, server, service
            yield client

    return served
