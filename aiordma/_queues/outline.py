"""Finding the arrays in a msgpack body, without decoding it to its type."""

from collections.abc import Iterator
from typing import Any

import msgspec

# The msgpack extension types for an array and a `RemoteBuffer`. Others are left to applications.
ARRAY, REMOTE = 126, 127

Path = tuple[Any, ...]  # keys and indexes, from the top of a message


def _data_of_array(code: int, data: memoryview) -> memoryview | None:
    return data if code == ARRAY else None  # nothing else is decoded to a view


_decode = msgspec.msgpack.Decoder(ext_hook=_data_of_array).decode


def arrays_in(body: Any) -> Iterator[tuple[Path, memoryview]]:
    """The place of each, and its extension's data, which is a view of `body`."""
    top = _decode(body)
    return iter([((), top)]) if type(top) is memoryview else _leaves(top, ())


def _leaves(node: Any, path: Path) -> Iterator[tuple[Path, memoryview]]:
    if type(node) in (dict, list):
        for key, child in node.items() if type(node) is dict else enumerate(node):
            if (kind := type(child)) is memoryview:
                yield (*path, key), child
            elif kind is dict or kind is list:
                yield from _leaves(child, (*path, key))
