"""`FileSystem`: fsspec's calls."""

import datetime
import errno
import glob
import io
import os
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterator,
    KeysView,
    Mapping,
    ValuesView,
)
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.compression import compr
from fsspec.core import get_compression

import aiordma
from aiordma import objects

from .._loop import off_loop
from ..objects._trees import AT_ONCE, for_each
from . import _local, _transfers
from ._blocking import BlockingCalls
from ._listing import Entry, Listing, depth_below
from ._open import Reading, Writing, flat
from ._options import CHAINED, CheckingOptions, config_with, without_secret
from ._paths import Paths, Place, check_distinct, check_key, ends_in_slash, is_many, tidy
from ._plans import Planner
from ._read_file import ReadFile
from ._removing import Remover
from ._servers import Servers, blocking
from ._write_file import WriteFile

T = TypeVar("T")
Details = dict[str, Any]

_TRIES = 3  # at a range of a file that keeps being replaced
_IN_MEMORY_AT_ONCE = 128  # gets and puts that need no memory beyond the caller's


class FileSystem(BlockingCalls, metaclass=CheckingOptions):
    """Every object server that this process can reach, or the one at `host`.

    The arguments are its storage options. fsspec's own, such as `batch_size`, work too, and any
    other raises `TypeError`.

    The file system, and a file that is being read, survive a fork, pickling and a restart of the
    server. After a restart a `MemoryStore` is empty.

    Args:
        config: A `Config`, or a dict of its fields. By default it comes from ``AIORDMA_*``.
        host: The server, so that a path is only a key.
        port: For an address that has none.
        secret: It takes the place of the secret in `config`. A pickle of the file system holds it.
        block_size: For files that are opened with none. It is 128 KiB by default.
        asynchronous: For fsspec's async calls and `open_async`, on asyncio.
    """

    protocol = "aiordma"

    def __init__(
        self,
        config: aiordma.Config | None = None,
        *,
        host: str | None = None,
        port: int | None = None,
        secret: str | bytes | None = None,
        block_size: int | None = None,
        asynchronous: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(asynchronous=True, **options)  # so that fsspec starts no loop of its own
        self.asynchronous = asynchronous
        self.paths = Paths(host, port)
        self.servers = Servers(config_with(config, secret))
        self._block_size = block_size
        self._listing = Listing(self.servers, only_looks=True)
        self._planner = Planner(self.paths, Listing(self.servers))
        self._remover = Remover(self.paths, self.servers)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        return [tidy(each) for each in path] if isinstance(path, list) else tidy(path)

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, Any]:
        if (address := tidy(path).partition("/")[0]).startswith("[") and "]" not in address:
            raise ValueError(CHAINED)
        return {}

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        """The secret is never included, here or in `to_json`."""
        kind = type(self)
        names = {"cls": f"{kind.__module__}:{kind.__name__}", "protocol": self.protocol, "args": []}
        return names | without_secret(self.storage_options)

    # Looking.

    async def _info(self, path: str, **_: Any) -> Details:
        return (await self._listing.existing(self.paths.place(path))).details

    async def _exists(self, path: str, **_: Any) -> bool:
        return await self._listing.look_up(self.paths.place(path)) is not None

    async def _isfile(self, path: str) -> bool:
        return await self._listing.stat(self.paths.place(path)) is not None

    async def _isdir(self, path: str) -> bool:
        return await self._listing.is_folder(self.paths.place(path))

    async def _ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        if not (found := await self._listing.under(place := self.paths.place(path), 1)):
            found = [entry] if (entry := await self._listing.existing(place)).info else []
        return [entry.details if detail else entry.place.name for entry in found]

    async def _walk(
        self,
        path: str,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = "omit",
        detail: bool = False,
        **_: Any,
    ) -> AsyncIterator[tuple[str, Any, Any]]:
        """It omits only what is absent, or cannot be an object."""
        depth = depth_below(recursive=True, maxdepth=maxdepth, is_pattern=True)
        name = self.paths.place(path).name
        try:
            listed = await self._ls(name)
        except OSError as error:
            if callable(on_error):
                on_error(error)
            elif on_error == "raise" or not (
                isinstance(error, FileNotFoundError) or self._listing.passes_over(error)
            ):
                raise
            return
        folders, files = dict[str, Details](), dict[str, Details]()
        for each in listed:
            last = "" if each["name"] == name else each["name"].rpartition("/")[2]
            (files if each["type"] == "file" else folders)[last] = each
        step = (name, folders, files) if detail else (name, list(folders), list(files))
        if topdown:
            yield step
        for last in step[1] if depth != 0 else ():  # which the caller may have pruned
            async for inner in self._walk(folders[last]["name"], depth, topdown, on_error, detail):
                yield inner
        if not topdown:
            yield step

    async def _find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **_: Any,
    ) -> Any:
        if found := await self._listing.under(place := self.paths.place(path), maxdepth):
            found.append(Entry(place, None))
        elif entry := await self._listing.look_up(place):
            found = [entry]
        return _shown([entry for entry in found if withdirs or entry.info], detail)

    async def _glob(
        self,
        path: str,
        maxdepth: int | None = None,
        detail: bool = False,
        withdirs: bool = True,
        **_: Any,
    ) -> Any:
        place = self.paths.place(path)
        pattern = place.key + "/" * (ends_in_slash(path) and bool(place.key))
        found = await self._listing.matching(place.at(""), pattern, maxdepth)
        return _shown([entry for entry in found if withdirs or entry.info], detail)

    async def _du(
        self,
        path: str,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **_: Any,
    ) -> Any:
        found = await self._find(path, maxdepth, withdirs, detail=True)
        sizes = {name: details["size"] for name, details in found.items()}
        return sum(sizes.values()) if total else sizes

    async def _expand_path(
        self,
        path: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        assume_literal: bool = False,
        **_: Any,
    ) -> list[str]:
        """A plain name is given back even if it is absent, unless this is `recursive`."""
        places = self.paths.places(path)
        plain = {each for each in places if assume_literal or not glob.has_magic(each.key)}
        plain = set() if recursive else plain
        names = {each.name for each in plain}

        async def add(place: Place) -> None:
            found, _is_pattern = await self._planner.expand(
                place.name, recursive=recursive, maxdepth=maxdepth, missing_ok=True
            )
            names.update(entry.place.name for entry in found)

        await for_each([each for each in places if each not in plain], add)
        if places and not names:
            raise places[0].error(errno.ENOENT)
        return sorted(names)

    def modified(self, path: str) -> datetime.datetime:
        entry = blocking(self._listing.file, self.paths.place(path))
        return datetime.datetime.fromtimestamp(entry.details["mtime"], datetime.UTC)

    # Whole files, to and from memory.

    async def _cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        async def whole(client: objects.ObjectClient, key: str) -> bytes:
            return bytes(await client.get(key))

        async def part() -> bytes:
            reading = Reading(self.servers, place, (await self._listing.file(place)).details)
            span = range(reading.size)[start:end]
            reading.seek(span.start)
            return await reading.read(len(span))

        if (place := self.paths.place(path)).key and not start and end is None:
            with suppress(FileNotFoundError):  # it may be a folder, as `part` will say
                return await self.servers.run(place, whole)
        for _try in range(_TRIES - 1):
            with suppress(objects.ChangedError):
                return await part()
        return await part()

    async def _cat(
        self,
        path: Any,
        recursive: bool = False,
        on_error: str = "raise",
        batch_size: int | None = None,
        assume_literal: bool = False,
        **options: Any,
    ) -> Any:
        """`on_error` covers only absent files, since mappers take any error for absence."""

        async def read(name: str) -> None:
            try:
                found[name] = await self._cat_file(name, **options)
            except (FileNotFoundError, IsADirectoryError) as error:
                if on_error == "return":
                    found[name] = error
                elif on_error == "raise" and not (recursive and error.errno == errno.EISDIR):
                    raise

        names = await self._expand_path(path, recursive, assume_literal=assume_literal)
        found: dict[str, Any] = {}
        if not is_many(path) and names == [self.paths.place(path).name]:
            return await self._cat_file(names[0], **options)
        await self._each(names, read, batch_size, _IN_MEMORY_AT_ONCE)
        return {name: found[name] for name in names if name in found}

    async def _pipe_file(self, path: str, value: Any, mode: str = "overwrite", **_: Any) -> None:
        data, exclusive = flat(value), _is_exclusive(mode)
        await self.servers.run(
            check_key(self.paths.place(path)),
            lambda client, key: client.put(key, data, exclusive=exclusive),
            may_repeat=not exclusive,
        )

    async def _pipe(
        self, path: Any, value: Any = None, batch_size: int | None = None, **options: Any
    ) -> None:
        async def store(path: str) -> None:
            await self._pipe_file(path, values[path], **options)

        values = path if isinstance(path, dict) else {path: value}
        check_distinct([check_key(self.paths.place(each)).full_name for each in values])
        await self._each(values, store, batch_size, _IN_MEMORY_AT_ONCE)

    async def _each(
        self,
        items: Collection[T],
        step: Callable[[T], Awaitable[object]],
        batch_size: int | None,
        usual: int = AT_ONCE,
    ) -> None:
        at_once = batch_size or self.batch_size or usual
        await for_each(items, step, at_once if at_once > 0 else len(items))

    # Local files.

    async def _put_file(
        self,
        lpath: str,
        rpath: str,
        mode: str = "overwrite",
        callback: Any = DEFAULT_CALLBACK,
        **_: Any,
    ) -> None:
        if not os.path.isdir(lpath):
            place, exclusive = self.paths.place(rpath), _is_exclusive(mode)
            await _transfers.put(self.servers, lpath, place, callback, exclusive=exclusive)

    async def _put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        batch_size: int | None = None,
        maxdepth: int | None = None,
        mode: str = "overwrite",
        **_: Any,
    ) -> None:
        async def put(pair: tuple[str, Place]) -> None:
            with callback.branched(pair[0], pair[1].name) as child:
                await _transfers.put(self.servers, *pair, child, exclusive=exclusive)
            callback.relative_update(1)

        exclusive = _is_exclusive(mode)
        pairs = await self._planner.puts(lpath, rpath, recursive=recursive, maxdepth=maxdepth)
        if len(pairs) > 1:
            replaced = await self._planner.check_targets([target for _, target in pairs])
            if replaced and exclusive:
                raise replaced[0].place.error(errno.EEXIST)
        callback.set_size(len(pairs))
        await self._each(pairs, put, batch_size)

    async def _get_file(
        self,
        rpath: str,
        lpath: Any = None,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        **_: Any,
    ) -> None:
        if (source := await self._listing.existing(self.paths.place(rpath))).info is None:
            return os.makedirs(lpath, exist_ok=True)
        await _transfers.get(self.servers, source, lpath if outfile is None else outfile, callback)

    async def _get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        batch_size: int | None = None,
        **_: Any,
    ) -> None:
        async def get(pair: tuple[Entry, str]) -> None:
            with callback.branched(pair[0].place.name, pair[1]) as child:
                await _transfers.get(self.servers, *pair, child)
            callback.relative_update(1)

        pairs = await self._planner.gets(rpath, lpath, recursive=recursive, maxdepth=maxdepth)
        prepare = partial(_local.prepare, [path for _, path in pairs], sweep=recursive)
        await off_loop(prepare)
        callback.set_size(len(pairs))
        await self._each(pairs, get, batch_size)

    # Copying, moving and removing.

    async def _cp_file(self, path1: str, path2: str, **_: Any) -> None:
        if (source := await self._listing.existing(self.paths.place(path1))).info is not None:
            await _transfers.copy(self.servers, source, self.paths.place(path2))

    async def _copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        batch_size: int | None = None,
        **_: Any,
    ) -> None:
        async def copy(pair: tuple[Entry, Place]) -> None:
            with suppress(*[FileNotFoundError] * missing_ok):
                await _transfers.copy(self.servers, *pair)

        missing_ok = on_error == "ignore"
        pairs = await self._planner.copies(
            path1, path2, recursive=recursive, maxdepth=maxdepth, missing_ok=missing_ok
        )
        await self._each(pairs, copy, batch_size)

    async def _mv(
        self, path1: Any, path2: Any, recursive: bool = True, maxdepth: int | None = None, **_: Any
    ) -> None:
        """A folder is moved whatever `recursive` says, as a local one is."""
        await self._remover.move(path1, path2, maxdepth)

    async def _mv_file(self, path1: str, path2: str, **_: Any) -> None:
        await self._listing.file(self.paths.place(path1))
        await self._mv([path1], [path2])

    async def _rm_file(self, path: str, **_: Any) -> None:
        if not await self._remover.delete(place := self.paths.place(path)):
            raise place.error(errno.EISDIR if await self._isdir(path) else errno.ENOENT)

    async def _rm(
        self,
        path: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        assume_literal: bool = False,
        **_: Any,
    ) -> None:
        if isinstance(path, Iterator | KeysView | ValuesView | Mapping):
            path = list(path)
        await self._remover.remove(path, maxdepth, recursive=recursive, literal=assume_literal)

    def rmdir(self, path: str) -> None:
        if entry := blocking(self._listing.look_up, self.paths.place(path)):
            raise entry.place.error(errno.ENOTEMPTY if entry.info is None else errno.ENOTDIR)

    # Open files.

    async def open_async(self, path: str, mode: str = "rb", **options: Any) -> Reading | Writing:
        place = self.paths.place(path)
        if options.get("compression"):
            raise ValueError("an async file cannot be compressed")
        if mode == "rb":
            return Reading(self.servers, place, (await self._listing.file(place)).details)
        if mode not in ("wb", "xb"):
            raise io.UnsupportedOperation(f"an object is read or written whole, not as {mode!r}")
        if mode == "xb" and await self._exists(path):  # closing checks again, atomically
            raise place.error(errno.EEXIST)
        return Writing(self.servers, check_key(place), exclusive=mode == "xb")

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: Any = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        if "r" not in mode and compression is not None:
            # fsspec would give a wrapper that never closes the file, and so never stores it.
            name, compression = get_compression(tidy(path), compression), None
            options["compress"] = name and compr[name]
        name = self.paths.place(path).name
        return super().open(name, mode, block_size, cache_options, compression, **options)

    def _open(
        self,
        path: str,
        mode: str = "rb",
        block_size: Any = None,
        autocommit: bool = True,
        compress: Any = None,
        **_: Any,
    ) -> ReadFile | WriteFile:
        if isinstance(opened := blocking(self.open_async, path, mode), Writing):
            return WriteFile(opened, autocommit=autocommit, compress=compress)
        block_size = block_size if isinstance(block_size, int) else self._block_size
        return ReadFile(self, opened.details, block_size)


def _shown(entries: list[Entry], detail: bool) -> Any:
    named = sorted({entry.place.name: entry for entry in entries}.items())
    return {name: entry.details for name, entry in named} if detail else [name for name, _ in named]


def _is_exclusive(mode: str) -> bool:
    if mode not in ("overwrite", "create", "wb", "xb"):
        raise io.UnsupportedOperation(f"the mode is 'overwrite' or 'create', not {mode!r}")
    return mode in ("create", "xb")
