"""Finding the arrays in a msgpack body, without decoding it to its type."""

from collections.abc import Iterator
from typing import Any

import msgspec

# The msgpack extension types for an array and a `RemoteBuffer`. Others are left to applications.
ARRAY, REMOTE = 126, 127

Path = tuple[Any, ...]  # keys and indexes, from the top of a message


class _Leaf:
    """Not a tuple, which would count as a list."""

    def __init__(self, data: memoryview) -> None:
        self.data = data


def _leaf_or_none(code: int, data: memoryview) -> _Leaf | None:
    return _Leaf(data) if code == ARRAY else None


_decode = msgspec.msgpack.Decoder(ext_hook=_leaf_or_none).decode


def arrays_in(body: Any) -> Iterator[tuple[Path, memoryview]]:
    """The place of each, and its extension's data, which is a view of `body`."""
    return _leaves(_decode(body), ())


def _leaves(node: Any, path: Path) -> Iterator[tuple[Path, memoryview]]:
    if type(node) is _Leaf:
        yield path, node.data
    elif type(node) in (dict, list):
        for key, child in node.items() if type(node) is dict else enumerate(node):
            if type(child) in (_Leaf, dict, list):
                yield from _leaves(child, (*path, key))
