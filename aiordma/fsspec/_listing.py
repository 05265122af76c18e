"""What a path or a pattern names. A folder exists for as long as it has a key.

Only a server's answer makes something absent. Any other failure is raised.
"""

import errno
import glob
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from fsspec.utils import glob_translate

from aiordma import objects

from .._base.log import log, printable
from ..objects._errors import BadKey
from ..objects._trees import folders_of, for_each, has_keys
from ..objects._wire import NO_OBJECT
from ._paths import Place
from ._servers import Servers

# A range such as [0-9], what `glob.escape` writes, or else a bracket that may be part of a name.
_BRACKET = re.compile(r"(\[!?(?:\w-\w)+\]|\[[*?[]\])|\[")


class Entry(NamedTuple):
    """A file, or a folder if it has no `info`."""

    place: Place
    info: objects.ObjectInfo | None

    @property
    def details(self) -> dict[str, Any]:
        if (info := self.info) is None:
            return {"name": self.place.name, "size": 0, "type": "directory"}
        fields = {"size": info.size, "mtime": info.modified, "version": info.version}
        return {"name": self.place.name, "type": "file", **fields}


class Listing:
    """One that `only_looks` passes over what cannot be an object. To a copy that is an error."""

    def __init__(self, servers: Servers, *, only_looks: bool = False) -> None:
        self._servers, self._only_looks = servers, only_looks

    def passes_over(self, error: OSError) -> bool:
        """Whether a listing may go on without what `error` names. If so, it is logged."""
        is_no_object = isinstance(error, objects.StoreError) and error.errno in NO_OBJECT
        if may := self._only_looks and is_no_object:
            _warn_once(str(error.strerror))
        return may

    async def stat(self, place: Place) -> objects.ObjectInfo | None:
        return await self._servers.run(place, _stat)

    async def look_up(self, place: Place) -> Entry | None:
        async def look(client: objects.ObjectClient, key: str) -> Entry | None:
            info = await _stat(client, key or "-")  # even for the top, the server must answer
            if key and info is not None:
                return Entry(place, info)
            return Entry(place, None) if not key or await has_keys(client, key) else None

        return await self._servers.run(place, look)

    async def existing(self, place: Place) -> Entry:
        if (entry := await self.look_up(place)) is None:
            raise place.error(errno.ENOENT)
        return entry

    async def file(self, place: Place) -> Entry:
        if (entry := await self.existing(place)).info is None:
            raise place.error(errno.EISDIR)
        return entry

    async def is_folder(self, place: Place) -> bool:
        return (entry := await self.look_up(place)) is not None and entry.info is None

    async def under(
        self,
        folder: Place,
        depth: int | None,
        stem: str = "",
        enters: Callable[[Entry], object] = bool,
    ) -> list[Entry]:
        """The files and folders down to `depth`, of those in `folder` that begin with `stem`.

        Given a `depth`, it goes only into the folders that it `enters`.
        """
        if depth is None:
            found = await self._scan(folder, stem, recursive=True)
            inner = folders_of((entry.place.key for entry in found), below=folder.key)
            return found + [Entry(folder.at(key), None) for key in inner]
        if depth < 1:
            raise ValueError("maxdepth must be at least 1")

        async def enter(entry: Entry) -> None:
            if enters(entry):
                level.extend(await self._scan(entry.place, "", recursive=False, is_inner=True))

        found = level = await self._scan(folder, stem, recursive=False)
        while (depth := depth - 1) and (folders := [each for each in level if each.info is None]):
            level = []
            await for_each(folders, enter)
            found += level
        return found

    async def _scan(
        self, folder: Place, stem: str, *, recursive: bool, is_inner: bool = False
    ) -> list[Entry]:
        async def scan(client: objects.ObjectClient, _: str) -> list[Entry]:
            found = []
            try:
                prefix = folder.prefix + stem
                async for info in client.scan(prefix, recursive=recursive, strict=True):
                    key = info.key.removesuffix("/")
                    found.append(Entry(folder.at(key), info if key == info.key else None))
            except objects.StoreError as error:
                # The folder that was asked for may itself be at fault, and must not seem empty.
                if not ((found or is_inner) and self.passes_over(error)):
                    raise
            return found

        return await self._servers.run(folder, scan)

    async def named(
        self, place: Place, maxdepth: int | None = None, *, to_remove: bool = False
    ) -> tuple[list[Entry], bool]:
        """What a call means by `place`, and whether that was read as a pattern.

        A name that exists is never a pattern, and nor is that of a folder on the way to one.
        A name that has gone, such as ``r[1]``, must not come to mean other files `to_remove`.
        """
        if (entry := await self.look_up(place)) is not None:
            return [entry], False
        parts, literal = place.key.split("/"), 0
        for count, part in enumerate(parts, 1):
            is_last = count == len(parts)
            if glob.has_magic(part) and (
                is_last or not await self.is_folder(place.at("/".join(parts[:count])))
            ):
                break
            literal = count
        pattern = "/".join(parts[literal:])
        if not pattern:
            return [], False
        if to_remove:
            pattern = _BRACKET.sub(lambda match: match[1] or "[[]", pattern)
        return await self.matching(place.at("/".join(parts[:literal])), pattern, maxdepth), True

    async def with_contents(self, entries: list[Entry], depth: int | None) -> list[Entry]:
        """`entries` and what is in them, each once and in order."""
        found = {entry.place.full_name: entry for entry in entries}
        entered: set[str] = set()
        for name in sorted(found):
            if (entry := found[name]).info is None and depth != 0 and name not in entered:
                inner = {e.place.full_name: e for e in await self.under(entry.place, depth)}
                found |= inner
                entered.update(inner if depth is None else ())
        for place, info in found.values():
            if info is not None and info.version is None:
                raise place.error(errno.ENOENT, "it is a link that leads to no object")
        return [found[name] for name in sorted(found)]

    async def matching(self, top: Place, pattern: str, maxdepth: int | None) -> list[Entry]:
        """What `pattern` names in the folder `top`, by the rules of fsspec's `glob`."""
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        if not glob.has_magic(pattern):
            entry = await self.look_up(top.child(pattern.rstrip("/")))
            return [] if entry is None else [entry]
        folder, _, stem = re.split(r"[*?[]", pattern, maxsplit=1)[0].rpartition("/")
        top, pattern = top.child(folder), pattern[len(folder) :].lstrip("/")
        depth: int | None = pattern.rstrip("/").count("/") + 1
        if "**" in pattern:
            depth = maxdepth and pattern.partition("**")[0].count("/") + maxdepth
        matches = re.compile(glob_translate("top/" + pattern)).match
        ending = "/" * (pattern.endswith("/") or pattern.rpartition("/")[2] == "**")
        parts = pattern.partition("**")[0].split("/")[:-1]
        on_the_way = [re.compile(glob_translate(part)).match for part in parts]

        def could_hold_a_match(entry: Entry) -> bool:
            *above, name = entry.place.key[len(top.prefix) :].split("/")
            return len(above) >= len(on_the_way) or bool(on_the_way[len(above)](name))

        def is_match(entry: Entry) -> bool:
            name = f"top/{entry.place.key[len(top.prefix) :]}".removesuffix("/")
            return bool(matches(name + ending * (entry.info is None)))

        if (found := await self.under(top, depth, stem, could_hold_a_match)) and not stem:
            found.append(Entry(top, None))
        return list(filter(is_match, found))


def depth_below(*, recursive: bool, maxdepth: int | None, is_pattern: bool) -> int | None:
    """How deep to go into a folder that was named. A pattern uses up one level."""
    if maxdepth is not None and maxdepth < 1:
        raise ValueError("maxdepth must be at least 1")
    return (maxdepth and maxdepth - is_pattern) if recursive else 0


@lru_cache(64)
def _warn_once(why: str) -> None:
    log("warning", "a listing passes over what cannot be an object", why=printable(why))


async def _stat(client: objects.ObjectClient, key: str) -> objects.ObjectInfo | None:
    try:
        return await client.stat(key)
    except (KeyError, BadKey):
        return None
