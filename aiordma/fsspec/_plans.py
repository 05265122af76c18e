"""Which file goes where in a `put`, `get` or `copy`, by fsspec's rules. It changes nothing.

fsspec's own code takes every name with a bracket for a pattern, and checks no target beforehand.
"""

import errno
import os
import stat
from functools import partial
from typing import Any, NamedTuple, TypeVar

from fsspec.utils import other_paths

from .._loop import off_loop
from ..objects._trees import folders_of, for_each
from . import _local
from ._listing import Entry, Listing, depth_below
from ._paths import Paths, Place, check_distinct, check_key, ends_in_slash, is_many, shared_folder

T = TypeVar("T")


class _Sources(NamedTuple):
    """What the first argument of a copy names.

    Attributes:
        is_whole: Folders are copied with all that is in them.
        found: Each path, in order, and whether it is a folder.
    """

    given: Any
    is_pattern: bool
    is_whole: bool
    found: dict[str, bool]

    def suffixes(self, into_folder: bool) -> list[tuple[str, str]]:
        """Each file, and what to append to the destination: a slash and a path, or nothing."""
        if not (names := self._names()):
            return []
        if self.is_pattern:
            keeps_name = len(names) == 1
        else:
            keeps_name = into_folder and not ends_in_slash(self.given)
        paths = other_paths(names, ".", exists=keeps_name, flatten=is_many(self.given))
        return self.paired([path[1:] for path in paths])

    def paired(self, targets: list[T]) -> list[tuple[str, T]]:
        return [pair for pair in pairs_of(self._names(), targets) if not self.found[pair[0]]]

    def _names(self) -> list[str]:
        return [name for name, is_folder in self.found.items() if self.is_whole or not is_folder]


def pairs_of(sources: Any, targets: Any) -> list[tuple[Any, Any]]:
    if len(sources) != len(targets):
        raise ValueError(f"there are {len(sources)} sources, and {len(targets)} destinations")
    return list(zip(sources, targets, strict=True))


class Planner:
    def __init__(self, paths: Paths, listing: Listing) -> None:
        self._paths, self._listing = paths, listing

    async def expand(
        self, given: Any, *, recursive: bool, maxdepth: int | None, missing_ok: bool = False
    ) -> tuple[list[Entry], bool]:
        """What `given` names, in order, and whether it is a pattern."""

        async def add(place: Place) -> None:
            entries, is_pattern = await self._listing.named(place, maxdepth)
            if not (entries or missing_ok or (is_pattern and is_many(given))):
                raise place.error(errno.ENOENT)
            named.setdefault(is_pattern, []).extend(entries)

        named: dict[bool, list[Entry]] = {}
        await for_each(self._paths.places(given), add)
        found: dict[str, Entry] = {}
        for is_pattern, entries in named.items():
            depth = depth_below(recursive=recursive, maxdepth=maxdepth, is_pattern=is_pattern)
            for entry in await self._listing.with_contents(entries, depth):
                found[entry.place.full_name] = entry
        if given and not (found or missing_ok):
            raise self._paths.places(given)[0].error(errno.ENOENT)
        return [found[name] for name in sorted(found)], True in named

    async def puts(
        self, given: Any, destination: Any, *, recursive: bool, maxdepth: int | None
    ) -> list[tuple[str, Place]]:
        def listed() -> list[tuple[str, Place]]:
            pairs = pairs_of(list(map(_local.absolute, given)), self._paths.places(destination))
            return [
                pair for pair in dict.fromkeys(pairs) if not stat.S_ISDIR(os.stat(pair[0]).st_mode)
            ]

        if is_many(given) and is_many(destination):
            return await off_loop(listed)
        find = partial(_local.sources, given, recursive=recursive, maxdepth=maxdepth)
        found, is_pattern = await off_loop(find)
        sources = _Sources(given, is_pattern, recursive and maxdepth is None, found)
        return await self._targets(sources, destination)

    async def gets(self, given: Any, destination: Any, **options: Any) -> list[tuple[Entry, str]]:
        if is_many(given) and is_many(destination):
            return await self._listed(given, list(map(_local.absolute, destination)))
        sources, entries = await self._sources(given, **options)
        if is_many(destination):
            pairs = sources.paired(list(map(_local.absolute, destination)))
        else:
            path = _local.absolute(destination or ".")
            suffixes = sources.suffixes(ends_in_slash(destination) or os.path.isdir(path))
            pairs = [(name, path + suffix) for name, suffix in suffixes]
        return [(entries[name], path) for name, path in pairs]

    async def copies(
        self, given: Any, destination: Any, *, missing_ok: bool, **options: Any
    ) -> list[tuple[Entry, Place]]:
        if is_many(given) and is_many(destination):
            pairs = await self._listed(
                given, self._paths.places(destination), missing_ok=missing_ok
            )
        else:
            sources, entries = await self._sources(given, missing_ok=missing_ok, **options)
            pairs = [(entries[name], to) for name, to in await self._targets(sources, destination)]
        if len(pairs) > 1:
            await self.check_copies(pairs, is_move=False)
        return pairs

    async def _sources(self, given: Any, **options: Any) -> tuple[_Sources, dict[str, Entry]]:
        entries, is_pattern = await self.expand(given, **options)
        by_name = {entry.place.full_name: entry for entry in entries}
        found = {name: entry.info is None for name, entry in by_name.items()}
        is_whole = options["recursive"] and options["maxdepth"] is None
        return _Sources(given, is_pattern, is_whole, found), by_name

    async def _listed(
        self, given: Any, targets: list[T], *, missing_ok: bool = False
    ) -> list[tuple[Entry, T]]:
        pairs = pairs_of(await self.each_of(given, missing_ok=missing_ok), targets)
        return list({(e.place, to): (e, to) for e, to in pairs if e and e.info}.values())

    async def each_of(self, given: Any, *, missing_ok: bool = False) -> list[Entry | None]:
        """Each path of a list, as a plain name."""

        async def look(place: Place) -> None:
            found[place] = await (listing.look_up if missing_ok else listing.existing)(place)

        found, listing = dict[Place, Entry | None](), self._listing
        await for_each(places := self._paths.places(given), look)
        return [found[place] for place in places]

    async def _targets(self, sources: _Sources, given: Any) -> list[tuple[str, Place]]:
        if is_many(given):
            return sources.paired(self._paths.places(given))
        place = self._paths.place(given)
        suffixes = sources.suffixes(ends_in_slash(given) or await self._listing.is_folder(place))
        return [(name, place.child(suffix[1:])) for name, suffix in suffixes]

    async def check_targets(self, targets: list[Place]) -> list[Entry]:
        """Refuse now what the server would refuse half-way. Returns the files to be replaced."""

        async def check_folder(name: str) -> None:
            address, _, key = name.partition("/")
            if key and await self._listing.stat(folder := Place(address, key, address + "/")):
                raise folder.error(errno.ENOTDIR)

        async def check_file(place: Place) -> None:
            if (entry := await self._listing.look_up(place)) is not None:
                if entry.info is None:
                    raise place.error(errno.EISDIR)
                replaced.append(entry)

        replaced: list[Entry] = []
        folders = check_distinct([check_key(place).full_name for place in targets])
        shared = shared_folder(targets) if len(targets) > 1 else None
        if shared and await self._listing.look_up(shared) is None:  # so nothing is in it
            folders, targets = folders_of([shared.full_name]), []
        await for_each(folders, check_folder)
        await for_each(targets, check_file)
        return replaced

    async def check_copies(self, pairs: list[tuple[Entry, Place]], *, is_move: bool) -> list[Entry]:
        """As `check_targets`, and no source may be replaced.

        Links, and a server's several names, can give a file two paths. It has one version.
        """
        own = {target.full_name: source.details["version"] for source, target in pairs}
        versions = set(own.values())
        for place, info in (replaced := await self.check_targets([to for _, to in pairs])):
            if (
                info
                and info.version in versions
                and (is_move or info.version != own[place.full_name])
            ):
                raise place.error(errno.EINVAL, "it is both a source and a destination")
        return replaced
