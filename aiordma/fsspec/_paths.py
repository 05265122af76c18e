"""Reading a path as a server and a key, and checking paths without asking a server."""

import errno
import os
import posixpath
import re
from collections import Counter
from typing import Any, NamedTuple

from fsspec.utils import stringify_path

from .._base.address import DEFAULT_PORT, parse_peer_address
from .._base.log import address_text
from ..objects._store import flaw_of
from ..objects._trees import folders_of

_SCHEME = re.compile(r"\Aaiordma(://|::)", re.IGNORECASE)
_WITH_PORT = re.compile(r"(\[.+\]|[\w.-]+):[0-9]{1,5}")


class Place(NamedTuple):
    """A key on a server. The empty key is the top folder.

    Attributes:
        head: What the caller wrote before the key. Names are given back in the same form, since
            tools such as pyarrow expect a listed name to begin with the path that they asked for.
    """

    address: str
    key: str
    head: str

    @property
    def name(self) -> str:
        if not self.head and _could_be_address(self.key.partition("/")[0], self.address):
            return "/" + self.key
        return self.head + self.key if self.key else self.head[:-1] or self.head

    @property
    def full_name(self) -> str:
        """The same for each way to write the path."""
        return f"{self.address}/{self.key}".removesuffix("/")

    @property
    def prefix(self) -> str:
        """What the keys in this folder begin with."""
        return self.key + "/" if self.key else ""

    def at(self, key: str) -> "Place":
        return Place(self.address, key, self.head)

    def child(self, relative: str) -> "Place":
        return self.at(self.prefix + relative) if relative else self

    def error(self, number: int, why: str | None = None) -> OSError:
        return OSError(number, why or os.strerror(number), f"aiordma://{self.full_name}")


def tidy(path: Any) -> str:
    """Without the scheme, and without empty, `.` and `..` parts.

    The first part may be an address, so a `..` that would remove it stays.
    """
    if not isinstance(text := stringify_path(path), str):
        raise TypeError(f"a path is a string, not {type(path).__name__}")
    text = _SCHEME.sub("", text)
    return "/" * text.startswith("/") + "/".join(_resolved(text.split("/"), keep=1))


def _resolved(parts: list[str], keep: int) -> list[str]:
    kept: list[str] = []
    for part in parts:
        if part == ".." and len(kept) > keep and kept[-1] != "..":
            kept.pop()
        elif part not in ("", "."):
            kept.append(part)
    return kept


def _could_be_address(part: str, address: str) -> bool:
    return part == address.rpartition(":")[0] or bool(_WITH_PORT.fullmatch(part))


class Paths:
    """Without a `host` a path is ``host:port/key``. With one it is a key of that server."""

    def __init__(self, host: str | None, port: int | None) -> None:
        self._port = DEFAULT_PORT if port is None else parse_peer_address("host", port)[1]
        self._server = None if host is None else address_text(_parsed(host, port))

    def place(self, path: Any) -> Place:
        text = tidy(path)
        first, _, key = text.partition("/")
        if self._server is None:
            if not first:
                raise ValueError(
                    f"the path {text!r} names no server; write aiordma://host:port/key, "
                    "or give the storage option host"
                )
            address, head = self._address(first), first + "/"
        elif not _could_be_address(first, self._server):
            address, head, key = self._server, "/" * text.startswith("/"), text
        elif self._is_the_server(first, is_url=bool(_SCHEME.match(stringify_path(path)))):
            address, head = self._server, self._server + "/"
        else:
            raise ValueError(
                f"{first!r} could be a server or a folder of {self._server}; "
                f"write {'/' + text!r} for the folder, or leave out the storage option host"
            )
        place = Place(address, "/".join(parts := _resolved(key.split("/"), keep=0)), head)
        if ".." in parts:
            raise place.error(errno.EINVAL, "the path leads above the server's top folder")
        return place

    def places(self, given: Any) -> list[Place]:
        return [self.place(path) for path in listed(given)]

    def _is_the_server(self, part: str, *, is_url: bool) -> bool:
        return part == self._server or (is_url and not _WITH_PORT.fullmatch(part))

    def _address(self, text: str) -> str:
        return address_text(_parsed(text, None if _WITH_PORT.fullmatch(text) else self._port))


def _parsed(address: str, port: int | None) -> tuple[str, int]:
    if "@" in address:  # which is not shown, since a secret may stand before it
        raise ValueError("an address takes no user or secret; give the storage option secret")
    return parse_peer_address(address, port)


def is_many(paths: Any) -> bool:
    return isinstance(paths, list | tuple | set)


def ends_in_slash(path: Any) -> bool:
    """Or in ``/.``, which means the same."""
    return not is_many(path) and stringify_path(path).endswith(("/", "/."))


def listed(given: Any) -> list[Any]:
    return list(given) if is_many(given) else [given]


def check_distinct(targets: list[str]) -> set[str]:
    """Refuse targets that would replace each other. Returns the folders that lead to them."""
    folders = folders_of(targets)
    for name, count in Counter(targets).items():
        if count > 1:
            raise FileExistsError(errno.EEXIST, f"{count} files would have this one name", name)
        if name in folders:
            raise NotADirectoryError(errno.ENOTDIR, "it would be both a file and a folder", name)
    return folders


def check_key(place: Place) -> Place:
    if not place.key:
        raise place.error(errno.EISDIR)
    if flaw := flaw_of(place.key):
        raise place.error(errno.EINVAL, f"it cannot be a key: {flaw}")
    return place


def shared_folder(places: list[Place]) -> Place:
    """The innermost folder that holds them all, or a top folder if they are on several servers."""
    shared = posixpath.commonpath([place.full_name.rpartition("/")[0] for place in places])
    return places[0].at(shared.partition("/")[2])
