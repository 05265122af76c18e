"""Messages to items, checked against a type. It is compiled, with the types in `decoder.pxd`."""

from collections.abc import Callable
from typing import Any

import msgspec

from .._base.errors import AccessError
from .._base.hooks import Hooks
from .._base.raw import Memory, Received, address_of
from .._base.schema import Schema
from .._protocol.descriptor import RemoteBuffer
from .._protocol.frames import HAS_TIES, NUMBER
from .arrays import Header, decode_header, maker_for, maker_of_records
from .outline import ARRAY, REMOTE, arrays_in
from .ties import TieRules, Untier

_unpack_number = NUMBER.unpack_from
_NUMBER_SIZE = NUMBER.size
_LENGTH_BITS = HAS_TIES - 1
_TOO_FAR = 1 << 62  # for any message, and yet a C integer

# By the bytes of their headers, since most programs send the same shapes again and again.
_recipes: dict[bytes | None, "Recipe"] = {}
_MOST_KEPT, _LONGEST_KEPT = 2048, 128


class Recipe:
    """How to make the array that a header describes. A false one raises ValueError or TypeError."""

    def __init__(self, header: Header) -> None:
        self.header, self._shape = header, header.shape
        name = header.dtype
        self._make, self._dtype, itemsize, self._make_empty = (
            maker_for(header.library, name) if type(name) is str else maker_of_records(header)
        )
        count = 1
        for size in self._shape:
            count *= size
        if count and not itemsize:
            raise ValueError("an array's items have no size")  # numpy would give each one a byte
        self.offset, self._nbytes = min(header.offset, _TOO_FAR), min(count * itemsize, _TOO_FAR)

    def make(self, memory: Memory, offset: int) -> Any:
        """The array, over `memory` and with no copy."""
        if offset > len(memory) - self._nbytes or offset % 16:
            raise ValueError("an array lies outside its message")
        if not self._nbytes:
            return self._make_empty(self._shape)
        return self._make(self._shape, self._dtype, memory, offset)


class Decoder:
    """Decodes the messages of one queue, in one thread at a time. It may raise anything."""

    def __init__(self, kind: Any, failure: str, hooks: Hooks, ties: TieRules) -> None:
        self.schema = Schema(kind, failure, self._decode_other, hooks)
        self._decode, self._libraries = self.schema.decode, self.schema.libraries
        self._ties = ties
        self._arrays: Any = None  # where those of the message being decoded come from

    def decode_with_arrays(self, payload: Any) -> Any:
        view = writable_view(payload)
        where = body_of(view)
        body, ahead = view[where], Received(view, where.start)
        if view[-1] < 0x80:  # the top bit of the length is `HAS_TIES`
            return self._decode_body(body, ahead)
        headers = [decode_header(data) for _, data in arrays_in(body)]
        return self._decode_body(body, Untier(headers, ahead, self._ties))

    def decode_around(self, body: bytearray, given: dict[int, Callable[[], Any]]) -> Any:
        """Decode a body whose arrays are elsewhere. `given` has each by its header's address."""
        return self._decode_body(body, given)

    def _decode_body(self, body: Any, arrays: Any) -> Any:
        outer, self._arrays = self._arrays, arrays  # a dec_hook may receive too
        try:
            return self._decode(body)
        finally:
            self._arrays = outer

    def _decode_other(self, code: int, data: memoryview) -> Any:
        if code == ARRAY:
            return self._decode_array(data)
        if code != REMOTE:
            return msgspec.msgpack.Ext(code, bytes(data))
        try:
            return RemoteBuffer.parse(str(data, "ascii"))
        except AccessError as error:
            raise ValueError(str(error)) from None

    def _decode_array(self, data: memoryview) -> Any:
        arrays, key = self._arrays, data.tobytes() if len(data) <= _LONGEST_KEPT else None
        recipe = _recipes.get(key)
        header = decode_header(data) if recipe is None else recipe.header
        if arrays is None or header.library not in self._libraries:  # before that is imported
            raise ValueError(f"it holds a {header.library} array, and the type has no such field")
        if type(arrays) is dict:
            return arrays[address_of(data)]()
        if recipe is None:
            recipe = Recipe(header)
            if key is not None and type(header.dtype) is str:  # a structured dtype can be changed
                if len(_recipes) >= _MOST_KEPT:
                    _recipes.clear()
                _recipes[key] = recipe
        if type(arrays) is Received:
            return recipe.make(arrays, recipe.offset)
        memory, shared = arrays.memory_for(header), arrays.payload
        return recipe.make(memory, recipe.offset if memory is shared else 0)


def body_of(message: memoryview) -> slice:
    """Where the msgpack is, in a message with arrays."""
    end = len(message) - _NUMBER_SIZE
    start = end - (_unpack_number(message, end)[0] & _LENGTH_BITS) if end >= 0 else -1
    if start < 0:
        raise ValueError("its body lies outside it")
    return slice(start, end)


def writable_view(payload: Any) -> memoryview:
    view = memoryview(payload)
    return memoryview(bytearray(view)) if view.readonly else view
