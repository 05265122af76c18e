"""`FileSystem`. A path is ``host:port/key``, and a folder exists for as long as it has a key."""

import asyncio
import datetime
import errno
import io
import os
import posixpath
import secrets
from contextlib import suppress
from typing import Any

from anyio.to_thread import run_sync
from fsspec.asyn import AsyncFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK

import aiordma
from aiordma import objects

from .._loop import run_all
from ..sync._thread import loop_thread
from ._files import ReadFile, WriteFile, blocking
from ._open import CHUNK, Reading, Writing
from ._servers import Servers, os_error

Details = dict[str, Any]

_AT_ONCE = 16
_TRIES = 3  # at a range of a file that keeps being replaced


class FileSystem(AsyncFileSystem):
    """Every object server that this process can reach. Nothing is cached.

    Args:
        config: For connecting. By default it comes from ``AIORDMA_*``.
    """

    protocol = "aiordma"

    def __init__(
        self, config: aiordma.Config | None = None, *, asynchronous: bool = False, **options: Any
    ) -> None:
        super().__init__(asynchronous=True, **options)  # so that fsspec starts no loop of its own
        self.asynchronous = asynchronous
        self.servers = Servers(config)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """Where the blocking calls run. Unlike fsspec's own, it works after a fork."""
        return loop_thread().loop

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        address, _, key = super()._strip_protocol(path).partition("/")
        return address + posixpath.normpath("/" + key.lstrip("/")).rstrip("/")

    async def _info(self, path: str, **_: Any) -> Details:
        async def look(client: objects.ObjectClient, key: str) -> Details:
            if key:
                with suppress(KeyError, ValueError):
                    return _details(path, await client.stat(key))
                if not (await client._scan_page(key + "/", "", False)).infos:
                    raise os_error(errno.ENOENT, path)
            return {"name": path, "size": 0, "type": "directory"}

        return await self.servers.run(path := self._strip_protocol(path), look)

    async def _ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        async def scan(client: objects.ObjectClient, key: str) -> list[Details]:
            infos = client.scan(key + "/" * bool(key), recursive=False)
            return [_details(path, info) async for info in infos]

        found = await self.servers.run(path := self._strip_protocol(path), scan)
        if not found and (details := await self._info(path))["type"] == "file":
            found = [details]
        return found if detail else [each["name"] for each in found]

    async def _file_info(self, path: str) -> Details:
        if (details := await self._info(path))["type"] != "file":
            raise os_error(errno.EISDIR, details["name"])
        return details

    async def _cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        async def whole(client: objects.ObjectClient, key: str) -> bytes:
            return bytes(await client.get(key))

        async def part() -> bytes:
            reading = Reading(self.servers, await self._file_info(path))
            span = range(reading.size)[start:end]
            reading.seek(span.start)
            return await reading.read(len(span))

        if not start and end is None:
            with suppress(FileNotFoundError):  # it may be a folder, as `part` will say
                return await self.servers.run(self._strip_protocol(path), whole)
        for _try in range(_TRIES - 1):
            with suppress(objects.ChangedError):
                return await part()
        return await part()

    async def _pipe_file(self, path: str, value: Any, mode: str = "overwrite", **_: Any) -> None:
        async with self._writing(path, exclusive=mode == "create") as writing:
            await writing.write(value)

    def _writing(self, path: str, *, exclusive: bool) -> Writing:
        if "/" not in (path := self._strip_protocol(path)):
            raise os_error(errno.EISDIR, path)
        return Writing(self.servers, path, exclusive=exclusive)

    async def _put_file(
        self,
        lpath: str,
        rpath: str,
        mode: str = "overwrite",
        callback: Any = DEFAULT_CALLBACK,
        **_: Any,
    ) -> None:
        if os.path.isdir(lpath):
            return
        with open(lpath, "rb") as file:
            callback.set_size(os.fstat(file.fileno()).st_size)
            async with self._writing(rpath, exclusive=mode == "create") as writing:
                while chunk := await run_sync(file.read, CHUNK):
                    callback.relative_update(await writing.write(chunk))

    async def _get_file(
        self, rpath: str, lpath: Any, callback: Any = DEFAULT_CALLBACK, **_: Any
    ) -> None:
        async def copy_to(file: Any) -> None:
            while chunk := await reading.read(CHUNK):
                await run_sync(file.write, chunk)
                callback.relative_update(len(chunk))

        if (details := await self._info(rpath))["type"] != "file":
            return os.makedirs(lpath, exist_ok=True)
        callback.set_size((reading := Reading(self.servers, details)).size)
        if hasattr(lpath, "write"):
            return await copy_to(lpath)
        unfinished = os.path.join(
            os.path.dirname(lpath), f".aiordma-partial-{secrets.token_hex(8)}"
        )
        try:
            with open(unfinished, "xb") as file:
                await copy_to(file)
            os.replace(unfinished, lpath)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(unfinished)

    async def _cp_file(self, path1: str, path2: str, **_: Any) -> None:
        if (details := await self._info(path1))["type"] != "file":
            return
        address, _slash, key = self._strip_protocol(path2).partition("/")
        if details["name"].startswith(address + "/"):
            return await self.servers.run(
                details["name"], lambda client, old: client.copy(old, key)
            )
        reading = Reading(self.servers, details)
        async with self._writing(path2, exclusive=False) as writing:
            while chunk := await reading.read(CHUNK):
                await writing.write(chunk)

    async def _rm_file(self, path: str, **_: Any) -> None:
        path = (await self._file_info(path))["name"]
        await self.servers.run(path, objects.ObjectClient.delete, may_repeat=False)

    async def _rm(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        async def remove_the_rest() -> None:
            for each in paths:
                try:
                    await self._rm_file(each)
                except (FileNotFoundError, IsADirectoryError):  # a folder goes with its last key
                    if not recursive:
                        raise

        paths = iter(await self._expand_path(path, recursive=recursive, maxdepth=maxdepth))
        await run_all(*[remove_the_rest] * _AT_ONCE)

    def mv(self, path1: Any, path2: Any, *arguments: Any, **options: Any) -> None:
        """Two spellings of one path must not have it copied onto itself, and then removed."""
        if self._strip_protocol(path1) != self._strip_protocol(path2):
            super().mv(path1, path2, *arguments, **options)

    def rmdir(self, path: str) -> None:
        if self.exists(path):
            number = errno.ENOTEMPTY if self.isdir(path) else errno.ENOTDIR
            raise os_error(number, self._strip_protocol(path))

    def modified(self, path: str) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(
            blocking(self._file_info, path)["mtime"], datetime.UTC
        )

    async def open_async(self, path: str, mode: str = "rb", **options: Any) -> Reading | Writing:
        if options.get("compression"):
            raise ValueError("an async file cannot be compressed")
        if mode == "rb":
            return Reading(self.servers, await self._file_info(path))
        if mode not in ("wb", "xb"):
            raise io.UnsupportedOperation(f"an object is read or written whole, not as {mode!r}")
        if mode == "xb" and await self._exists(path):  # closing checks again, atomically
            raise os_error(errno.EEXIST, self._strip_protocol(path))
        return self._writing(path, exclusive=mode == "xb")

    def _open(
        self,
        path: str,
        mode: str = "rb",
        block_size: Any = None,
        autocommit: bool = True,
        **_: Any,
    ) -> ReadFile | WriteFile:
        if isinstance(opened := blocking(self.open_async, path, mode), Writing):
            return WriteFile(opened, autocommit=autocommit)
        return ReadFile(self, opened.details, block_size if isinstance(block_size, int) else None)


def _details(path: str, info: objects.ObjectInfo) -> Details:
    name = f"{path.partition('/')[0]}/{info.key}"
    if name.endswith("/"):
        return {"name": name[:-1], "size": 0, "type": "directory"}
    fields = {"size": info.size, "mtime": info.modified, "version": info.version}
    return {"name": name, "type": "file", **fields}
