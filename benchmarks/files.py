"""The object server as a place for files: many short ones, a checkpoint, and long listings."""

import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import aiordma
from aiordma.objects import DirectoryStore, ObjectClient, ObjectService

from .calls import repeat
from .contenders import connection
from .harness import Job, Side
from .memory import seconds_each
from .objects import running_nginx

SHORT = 64 << 10
OBJECTS = sys.executable, "-m", "aiordma", "objects"


@contextmanager
def _files(count: int, size: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "files")).mkdir()
        for number in range(count):
            (folder / str(number)).write_bytes(os.urandom(size))
        yield folder.parent


@contextmanager
def _served(folder: Path) -> Iterator[str]:
    command = *OBJECTS, "serve", folder, "--listen=127.0.0.1:0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield "127.0.0.1:" + re.findall(r"port (\d+)", server.stdout.readline())[0]
        finally:
            server.terminate()


def short_gets(client: str, in_flight: int) -> Job:
    """Thousands a second. `client` is "aiordma", or "aiohttp" or "http.client" with nginx."""

    async def timed(get: Callable[[], Awaitable[bytes | memoryview]]) -> float:
        assert len(await get()) == SHORT
        for count in (640, 6400):
            began = time.perf_counter()
            await repeat(get, count, in_flight)
        return count / (time.perf_counter() - began) / 1e3

    async def job(side: Side) -> float:
        import aiohttp

        async def by_aiohttp() -> bytes:
            async with session.get(f"http://127.0.0.1:{port}/files/0") as response:
                return await response.read()

        async def by_http_client() -> bytes:
            blocking.request("GET", "/files/0")
            return blocking.getresponse().read()

        if not side.leads:
            return 0
        with _files(1, SHORT) as folder:
            if client == "aiordma":
                with _served(folder) as address:
                    async with aiordma.connect(address) as conn:
                        objects = ObjectClient(conn)
                        return await timed(lambda: objects.get("files/0"))
            async with running_nginx(folder) as port, aiohttp.ClientSession() as session:
                blocking = HTTPConnection("127.0.0.1", port)
                return await timed(by_aiohttp if client == "aiohttp" else by_http_client)

    return job


def torch_load(*, is_local: bool) -> Job:
    """Seconds for 1 GiB in 64 tensors, from the kernel's cache."""

    async def job(side: Side) -> float:
        if not side.leads:
            return 0
        import fsspec
        import torch

        async def load() -> None:
            opening = open(path, "rb") if is_local else fsspec.open(f"aiordma://{address}/model")  # noqa: SIM115
            with opening as file:
                assert len(torch.load(file)) == 64

        with _files(0, 0) as folder, _served(folder) as address:
            torch.save([torch.ones(4 << 20) for _ in range(64)], path := folder / "model")
            os.sync()
            return await seconds_each(load, 3)

    return job


def copy_folder(*, by_cp: bool) -> Job:
    """Seconds for 2,000 files of 10 kB, with the start of the command."""

    async def job(side: Side) -> float:
        async def copy() -> None:
            get = *OBJECTS, "get", "-r", f"--server={address}", "files"
            command = ("cp", "-r", folder / "files") if by_cp else get
            subprocess.run([*command, folder / os.urandom(8).hex()], check=True)

        if not side.leads:
            return 0
        with _files(2000, 10_000) as folder, _served(folder) as address:
            return await seconds_each(copy, 3)

    return job


def scan_memory(count: int) -> Job:
    """How far both processes' peaks rise together, in MiB, while one folder is scanned."""

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    async def job(side: Side) -> float:
        with _files(0 if side.leads else count, 0) as folder:
            async with connection(side, transports="tcp") as conn:
                before = peak()
                if side.leads:
                    found = 0
                    async for _ in ObjectClient(conn).scan():
                        found += 1
                    assert found == count
                else:
                    await ObjectService(DirectoryStore(folder))(conn)
            return peak() - before + side.swap(peak() - before)

    return job
