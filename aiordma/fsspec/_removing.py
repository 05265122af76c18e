"""`rm` and `mv`. Each checks all that it can first, so that a refusal changes nothing."""

import errno
import math
import os
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any

from fsspec.utils import stringify_path

from aiordma import objects

from ..objects._trees import delete, folders_of, for_each, unlinked_keys
from . import _transfers
from ._listing import Entry, Listing, depth_below
from ._paths import Paths, Place, ends_in_slash, is_many, listed, shared_folder
from ._plans import Planner, pairs_of
from ._servers import Servers


class Remover:
    def __init__(self, paths: Paths, servers: Servers) -> None:
        self._paths, self._servers = paths, servers
        self._listing = Listing(servers)
        self._planner = Planner(paths, self._listing)

    async def delete(self, place: Place) -> bool:
        """Remove a file or a link, and say whether it was there."""
        return bool(place.key) and await self._servers.run(place, delete, may_repeat=False)

    async def remove(
        self, given: Any, maxdepth: int | None, *, recursive: bool, literal: bool
    ) -> None:
        """A link to a folder goes, and not what it leads to."""

        async def empty(folder: Place) -> None:
            keys = await self._servers.run(
                folder, lambda client, _: unlinked_keys(client, folder.prefix, depth)
            )
            await for_each([folder.at(key) for key in keys], self.delete)

        self._check_not_everything(given)
        if literal:
            tops, is_pattern = [each for each in await self._planner.each_of(given) if each], False
        else:
            tops, is_pattern = await self._doomed(given, some_may_be_gone=recursive)
        depth = depth_below(recursive=recursive, maxdepth=maxdepth, is_pattern=is_pattern)
        folders = {top.place.full_name: top.place for top in tops if top.info is None}
        if folders and not recursive:
            raise next(iter(folders.values())).error(errno.EISDIR)
        await self._delete_all(tops)
        for name, folder in folders.items():
            if depth is not None or folders.keys().isdisjoint(folders_of([name])):
                await empty(folder)

    async def move(self, given: Any, destination: Any, maxdepth: int | None) -> None:
        """Nothing is removed until all is copied, nor if a source has been written meanwhile."""

        async def check_unchanged(pair: tuple[Entry, Place]) -> None:
            info = await self._listing.stat((source := pair[0]).place)
            if info is not None and info.version != source.details["version"]:
                why = "it changed while it was being moved, so it was copied and not removed"
                raise objects.ChangedError(errno.ESTALE, why, f"aiordma://{source.place.full_name}")

        self._check_not_everything(given)
        tops, is_pattern = await self._doomed(given, some_may_be_gone=False)
        is_renaming = is_many(destination) or not (
            is_many(given) or is_pattern or await self._goes_into(tops[0], given, destination)
        )
        if is_renaming:
            routes = pairs_of(tops, self._paths.places(destination))
        else:
            routes = _into(self._paths.place(destination), tops, is_pattern=is_pattern)
        depth = depth_below(recursive=True, maxdepth=maxdepth, is_pattern=is_pattern)
        moves = await self._moves(routes, depth)
        files = [(source, target) for source, target in moves if source.info is not None]
        # As with `shutil.move`, only a file that is itself named as a destination is replaced.
        named = {target.full_name for _, target in routes if is_renaming}
        for place, _ in await self._planner.check_copies(files, is_move=True):
            if place.full_name not in named:
                raise place.error(errno.EEXIST, "it exists; to replace it, move a file to its name")
        await for_each(files, lambda pair: _transfers.copy(self._servers, *pair))
        await for_each(files, check_unchanged)
        await self._delete_all([source for source, _ in moves])

    async def _delete_all(self, entries: list[Entry]) -> None:
        """Folders come first, from the top, since one may be a link: what is behind it stays."""
        levels: defaultdict[float, list[Place]] = defaultdict(list)
        for place, info in entries:
            levels[place.key.count("/") if info is None else math.inf].append(place)
        for level in sorted(levels):
            await for_each(levels[level], self.delete)

    def _check_not_everything(self, given: Any) -> None:
        for path in listed(given):
            place, text = self._paths.place(path), stringify_path(path)
            if PurePosixPath(text).name == "..":
                raise place.error(errno.EINVAL, "a path that ends in '..' is not removed or moved")
            if not place.key and (ends_in_slash(text) or ".." in text or not place.head):
                why = "this is every object, as an unset variable would give; to mean it, add *"
                raise place.error(errno.EPERM, why)

    async def _doomed(self, given: Any, *, some_may_be_gone: bool) -> tuple[list[Entry], bool]:
        """What `rm` or `mv` is to take away, and whether it is a single pattern."""

        async def look(place: Place) -> None:
            named[place] = await self._listing.named(place, to_remove=True)

        named: dict[Place, tuple[list[Entry], bool]] = {}
        await for_each(places := self._paths.places(given), look)
        entries = [entry for place in places for entry in named[place][0]]
        for place in () if entries and some_may_be_gone else places:
            if not named[place][0]:
                hint = "; if the brackets are a pattern, pass the list that glob gives"
                why = os.strerror(errno.ENOENT) + hint * ("[" in place.key)
                raise place.error(errno.ENOENT, why)
        return entries, not is_many(given) and named[places[0]][1]

    async def _goes_into(self, top: Entry, given: Any, destination: Any) -> bool:
        """As in fsspec's `cp`, a folder with a slash after it stands for what it holds."""
        place = self._paths.place(destination)
        if top.info is None and (ends_in_slash(given) or place.full_name == top.place.full_name):
            return False
        is_meant_as_folder = top.info is not None and ends_in_slash(destination)
        return is_meant_as_folder or await self._listing.is_folder(place)

    async def _moves(
        self, routes: list[tuple[Entry, Place]], depth: int | None
    ) -> list[tuple[Entry, Place]]:
        """`routes`, and those of all that is in their folders."""
        moves: dict[str, tuple[Entry, Place]] = {}  # a pattern may match one in another
        for top, target in routes:
            if target.full_name == top.place.full_name:
                continue
            if top.info is None and target.full_name.startswith(top.place.full_name + "/"):
                raise top.place.error(errno.EINVAL, "a folder cannot be moved into itself")
            is_listed = depth is None and top.place.full_name in moves
            for entry in [top] if is_listed else await self._listing.with_contents([top], depth):
                place = target.child(entry.place.key[len(top.place.prefix) :])
                _, earlier = moves.setdefault(entry.place.full_name, (entry, place))
                if earlier.full_name != place.full_name:
                    raise entry.place.error(errno.EINVAL, "it would be moved to two places")
        return list(moves.values())


def _into(folder: Place, tops: list[Entry], *, is_pattern: bool) -> list[tuple[Entry, Place]]:
    """Each keeps its name, and the matches of a pattern keep the folders that tell them apart."""
    shared = shared_folder([top.place for top in tops]) if is_pattern else None
    return [
        (top, folder.child(top.place.key[len((shared or shared_folder([top.place])).prefix) :]))
        for top in tops
    ]
