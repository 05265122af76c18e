"""Fetching one object into memory from `allocate`, and the floors beside it. In GB/s."""

import os
import resource
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import anyio

from aiordma.objects import DirectoryStore, MemoryStore, ObjectClient, ObjectService

from .contenders import connection
from .harness import Job, Side
from .memory import seconds_each, touched

NGINX = """
user root root;  # the default, nobody, does not exist in a user namespace
daemon off; master_process off; pid {folder}/pid; error_log stderr;
events {{}}
http {{
    access_log off; sendfile on; sendfile_max_chunk 0; tcp_nopush on; keepalive_requests 1000000;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{ listen 127.0.0.1:{port}; root {folder}; }}
}}
"""


@contextmanager
def _warm_file(size: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        with open(path := Path(folder, "object"), "wb") as file:
            block = os.urandom(1 << 20)
            for _ in range(size >> 20):
                file.write(block)
            os.fsync(file.fileno())
        yield path


def get(size: int, *, from_disk: bool) -> Job:
    async def job(side: Side) -> float:
        async with connection(side, transports="shm") as conn:
            if not side.leads:
                with _warm_file(size if from_disk else 0) as path:
                    store = DirectoryStore(path.parent) if from_disk else MemoryStore()
                    await ObjectService(store)(conn)
                return 0
            client, into = ObjectClient(conn), touched(size)
            if not from_disk:
                await client.put("object", into)
            return size / await seconds_each(lambda: client.get("object", into=into), 5) / 1e9

    return job


def readinto(size: int) -> Job:
    async def job(side: Side) -> float:
        async def read() -> None:
            with open(path, "rb", buffering=0) as file:
                assert file.readinto(into) == size

        if not side.leads:
            return 0
        into = touched(size)
        with _warm_file(size) as path:
            return size / await seconds_each(read, 5) / 1e9

    return job


@asynccontextmanager
async def running_nginx(folder: Path) -> AsyncIterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "conf").write_text(NGINX.format(folder=folder, port=port))
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", folder / "conf"]) as server:
        try:
            while not (folder / "pid").exists() and server.poll() is None:
                await anyio.sleep(0.01)
            yield port
        finally:
            server.terminate()


def nginx(size: int) -> Job:
    async def job(side: Side) -> float:
        import aiohttp

        async def fetch() -> None:
            filled = 0
            async with http.get(f"http://127.0.0.1:{port}/object") as response:
                async for chunk, _ in response.content.iter_chunks():
                    into[filled : filled + len(chunk)] = chunk
                    filled += len(chunk)
            assert filled == size

        if not side.leads:
            return 0
        into = memoryview(touched(size))
        with _warm_file(size) as path:
            session = aiohttp.ClientSession(read_bufsize=4 << 20)
            async with running_nginx(path.parent) as port, session as http:
                return size / await seconds_each(fetch, 3) / 1e9

    return job


def server_memory(size: int) -> Job:
    """Its peak, in MiB, over a put and a get. On TCP, where it maps none of the client's pages."""

    async def job(side: Side) -> float:
        async with connection(side, transports="tcp") as conn:
            if side.leads:
                with tempfile.TemporaryDirectory() as folder:
                    await ObjectService(DirectoryStore(folder))(conn)
                return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            client, memory = ObjectClient(conn), touched(size)
            await client.put("object", memory)
            await client.get("object", into=memory)
            return 0

    return job
