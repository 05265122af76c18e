"""`rm` and `mv`. Each checks all that it can first, so that a refusal changes nothing."""

import errno
import math
import os
from collections import defaultdict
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

    async def remove(self, given: Any, *, recursive: bool, maxdepth: int | None) -> None:
        """A link to a folder goes, and not what it leads to."""

        async def empty(folder: Place) -> None:
            keys = await self._servers.run(
                folder, lambda client, _: unlinked_keys(client, folder.prefix, depth)
            )
            await for_each([folder.at(key) for key in keys], self.delete)

        tops, is_pattern = await self._doomed(given)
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

        moves = await self._moves(given, destination, maxdepth)
        files = [(source, target) for source, target in moves if source.info is not None]
        await self._planner.check_copies(files, is_move=True)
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

    async def _doomed(self, given: Any) -> tuple[list[Entry], bool]:
        """What `rm` or `mv` is to take away, and whether it is a pattern.

        A name that has gone must not come to mean other files. So only `*` is a wildcard here, and
        never in a list.
        """
        for path in listed(given):
            place, text = self._paths.place(path), stringify_path(path)
            if ".." in text.split("/"):
                raise place.error(errno.EINVAL, "a path with '..' is not removed or moved")
            if not place.key and (text.endswith(("/", "/.")) or not place.head):
                why = "this is every object, as an unset variable would give; to mean it, add *"
                raise place.error(errno.EPERM, why)
        if is_many(given):
            return [entry for entry in await self._planner.each_of(given) if entry], False
        entries, is_pattern = await self._listing.named(place, wildcards="*")
        if not entries:
            hint = "; for a pattern with [ or ?, pass the list that glob gives"
            why = os.strerror(errno.ENOENT) + hint * bool(set(place.key) & set("[?"))
            raise place.error(errno.ENOENT, why)
        return entries, is_pattern

    async def _moves(
        self, given: Any, destination: Any, maxdepth: int | None
    ) -> list[tuple[Entry, Place]]:
        """Where each file and folder goes."""
        tops, is_pattern = await self._doomed(given)
        if is_many(destination):
            routes = pairs_of(tops, self._paths.places(destination))
        else:
            routes = await self._routes(tops, destination, is_many(given), is_pattern)
        depth = depth_below(recursive=True, maxdepth=maxdepth, is_pattern=is_pattern)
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

    async def _routes(
        self, tops: list[Entry], destination: Any, is_list: bool, is_pattern: bool
    ) -> list[tuple[Entry, Place]]:
        """As with `shutil.move`, only a destination that is named itself is ever replaced."""

        async def check_free(route: tuple[Entry, Place]) -> None:
            top, target = route
            if target.full_name != top.place.full_name and await self._listing.look_up(target):
                raise target.error(errno.EEXIST)

        place = self._paths.place(destination)
        if not (is_list or is_pattern):
            (top,) = tops
            into_folder = top.info is not None and ends_in_slash(destination)
            into_folder = into_folder or await self._listing.is_folder(place)
            if not into_folder or place.full_name == top.place.full_name:
                return [(top, place)]
        # The matches of a pattern keep the folders that tell them apart.
        shared = shared_folder([top.place for top in tops]) if is_pattern else None
        routes = [
            (top, place.child(top.place.key[len((shared or shared_folder([top.place])).prefix) :]))
            for top in tops
        ]
        await for_each(routes, check_free)
        return routes
