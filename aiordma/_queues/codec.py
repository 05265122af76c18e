"""Items to messages and back, checked against a queue's type, as in docs/wire-format.md."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from .._base.errors import AccessError, MessageError, with_cause
from .._base.hooks import NO_HOOKS, Hooks, ItemMemory
from .._base.interruptions import raise_if_from_signal
from .._base.log import printable, size_text
from .._base.raw import address_of, is_array, is_tensor, start_of
from .._base.schema import Encoder, Schema
from .._base.survey import TooLarge, array_size
from .._base.types import is_flat_record, type_name
from .._memory.gpu import GpuMemory
from .._memory.parts import flat_views, is_in_parts
from .._memory.views import Flat, allocation_of, flat_view
from .._protocol.descriptor import RemoteBuffer
from .._protocol.frames import HAS_TIES, MSGPACK, NUMBER, RAW, WITH_ARRAYS, Encoded, Part, Scattered
from . import arrays
from .outline import ARRAY, arrays_in
from .snapshot import unshared
from .ties import TieRules, Untier

_REMOTE = 127  # a msgpack extension type. Those below it and `ARRAY` are left to applications
ALIGNMENT = 64
_COPY_BELOW = 4096
_MAX_PARTS = 256  # well within what one system call takes

_DEFAULT_TIES = TieRules()

# Makes an array, from its header and the view of the body that held that.
_ArrayMaker = Callable[[arrays.Header, memoryview], Any]


class _ArrayParts:
    """The bytes of one message's arrays, which travel ahead of its body and are not copied."""

    def __init__(self, same_long_double: bool, limit: int) -> None:
        self.parts: list[Part | GpuMemory] = []
        self.tied_bytes = 0  # that need not travel
        self._offsets: dict[tuple[int, int], int] = {}  # by memory
        self._nbytes = 0
        self._unshared = 0  # how many of the parts no hook can change
        self._same_long_double = same_long_double
        self._limit = limit

    def add(self, thing: Any) -> msgspec.msgpack.Ext:
        if is_array(thing) or is_tensor(thing):
            # A survey does not count a subclass, which a hook might have made smaller.
            if (size := self._nbytes + array_size(thing)) > self._limit:
                raise TooLarge(size)
            header, data = arrays.take_apart(thing, self._nbytes, self._same_long_double)
            if len(data):
                header.offset = self._offsets.setdefault((start_of(data), len(data)), self._nbytes)
            if header.offset != self._nbytes:
                self.tied_bytes += len(data)
            else:
                padding = bytes(-len(data) % ALIGNMENT)
                self.parts += (data, padding) if padding else (data,)
                self._nbytes += len(data) + len(padding)
            return msgspec.msgpack.Ext(ARRAY, msgspec.msgpack.encode(header))
        if isinstance(thing, RemoteBuffer):
            return msgspec.msgpack.Ext(_REMOTE, str(thing).encode())
        cause = f"{type(thing).__name__} is not a type that a message can hold"
        if hasattr(thing, "__dlpack__"):  # the peer could not tell what to make of it
            cause += "; send torch.from_dlpack or numpy.from_dlpack of it, or use a queue of bytes"
        raise TypeError(cause)

    def unshare(self, item_memory: ItemMemory) -> None:
        added: list[Any] = self.parts[self._unshared :]
        for index, part in enumerate(added, self._unshared):
            is_small = not isinstance(part, GpuMemory) and len(part) < _COPY_BELOW
            if is_small or not item_memory.includes(allocation_of(part)):
                self.parts[index] = unshared(part)
                if self.parts[index] is not part:  # so it may come back refilled
                    self._offsets.pop((start_of(part), len(part)), None)
        self._unshared = len(self.parts)


class Codec:
    """Encodes and decodes the items of one queue, whose two flows call it.

    An encoded message may refer to the item's own memory. `decoders` is indexed by a message's
    encoding, and each may raise anything, which `explain` turns into a `MessageError`.
    """

    encode: Callable[[Any], Encoded]
    decoders: tuple[Callable[[Any], Any], ...]

    def __init__(
        self,
        queue_name: str,
        kind: Any,
        same_long_double: bool = True,
        hooks: Hooks = NO_HOOKS,
        ties: TieRules = _DEFAULT_TIES,
    ) -> None:
        self.hooks = hooks
        self.options = hooks, ties
        self._where = f"queue {printable(queue_name)!r} of {type_name(kind)}"
        try:
            self._schema = schema = Schema(
                kind, f"cannot send on {self._where}", self._decode_other, hooks
            )
        except (TypeError, NameError) as error:
            raise TypeError(f"a queue cannot carry {type_name(kind)}: {error}") from None
        self.encoding = RAW if schema.is_raw else MSGPACK
        self.wants_views = schema.bytes_class is memoryview
        self.is_for_bytes = schema.bytes_class is not None and not schema.libraries
        self.max_message = ties.max_message
        self._ties = ties
        self._encoder = Encoder(
            partial(_ArrayParts, same_long_double, ties.max_message), ties.max_message
        )
        self.encode = self._encode_raw if schema.is_raw else self._encode_msgpack

        # `Outflow` encodes such items straight into their frames, if they turn out to be plain.
        self.plain_class = None if schema.is_raw or schema.libraries else kind
        self.is_flat = schema.accepted is kind and is_flat_record(kind)
        self.encode_into: Callable[..., None] = msgspec.msgpack.Encoder().encode_into
        self.takes_any_class = schema.accepted is object and not schema.is_raw
        self.rule = schema.rule

        self._make_array: _ArrayMaker | None = None  # for the message being decoded
        from_raw: Callable[[Any], Any] = self._decode_raw
        if kind in (bytes, bytes | None, Any, object):
            from_raw = bytes
        elif kind in (memoryview, memoryview | None):
            from_raw = _writable_view
        self.decoders = (
            from_raw,
            self._decode_view if self.wants_views else schema.decode,
            self._decode_with_arrays,
            _lost,
        )

    def _encode_raw(self, item: Any) -> Encoded:
        if type(item) is bytes:
            return item
        try:
            if type(item) is not memoryview and is_in_parts(item):
                return _laid_end_to_end(flat_views(item), self.max_message)
            if type(item) is memoryview and item.nbytes > self.max_message:
                raise TooLarge(item.nbytes)
            view = flat_view(item, copy=type(item) is memoryview)
            if len(view) > self.max_message:
                raise TooLarge(len(view))
        except TooLarge as error:
            raise self._too_large(*error.args) from None
        except (TypeError, ValueError, BufferError) as error:
            raise_if_from_signal(error)
            raise self._schema.refusal(str(error)) from None
        if isinstance(view, GpuMemory):
            return Scattered(RAW, len(view), [view], True)
        if len(view) < _COPY_BELOW or (type(item) is memoryview and not item.c_contiguous):
            return bytes(view)  # a view of the latter's copy would pass for the program's memory
        return Scattered(RAW, len(view), [view])

    def _encode_msgpack(self, item: Any) -> Encoded:
        try:
            body, collected = self._encoder.encode(item, self._schema)
        except TooLarge as error:
            raise self._too_large(*error.args) from None
        if collected is None or not (parts := collected.parts):
            return body
        parts.append(body + NUMBER.pack(len(body) | (HAS_TIES if collected.tied_bytes else 0)))
        if (size := sum(map(len, parts))) + collected.tied_bytes > self.max_message:
            raise self._too_large(size + collected.tied_bytes)
        if len(parts) > _MAX_PARTS:
            parts = _join_small(parts)
        return Scattered(WITH_ARRAYS, size, parts, GpuMemory in map(type, parts))

    def _too_large(self, size: int) -> MessageError:
        return self._schema.refusal(too_large(size, self.max_message))

    def decode(self, encoding: int, payload: Any) -> Any:
        """As the queue's `Inflow` does."""
        try:
            return self.decoders[encoding](payload)
        except Exception as error:
            raise_if_from_signal(error)
            raise self.explain(error) from None

    def decode_around(self, body: bytearray, given: dict[int, Callable[[], Any]]) -> Any:
        """Decode a body whose arrays are elsewhere. `given` has each by its header's address."""
        try:
            return self._decode_body(body, lambda _, data: given[address_of(data)]())
        except Exception as error:
            raise_if_from_signal(error)
            raise self.explain(error) from None

    def _decode_raw(self, payload: Any) -> Any:
        """The peer's type is plain bytes. They are read as if it had sent them in msgpack."""
        return self.decoders[MSGPACK](msgspec.msgpack.encode(memoryview(payload)))

    def _decode_view(self, payload: Any) -> Any:
        item = self._schema.decode(payload)
        return _writable_view(item) if type(item) is memoryview else item

    def _decode_with_arrays(self, payload: Any) -> Any:
        view = _writable_view(payload)
        where = body_of(view)
        body, ahead = view[where], view[: where.start]
        if view[-1] < 0x80:  # the top bit of the length is `HAS_TIES`
            return self._decode_body(body, lambda header, _: arrays.put_together(header, ahead))
        headers = [arrays.decode_header(data) for _, data in arrays_in(body)]
        untier = Untier(headers, ahead, self._ties)
        return self._decode_body(body, lambda header, _: untier.array(header))

    def _decode_body(self, body: Any, make_array: _ArrayMaker) -> Any:
        outer, self._make_array = self._make_array, make_array  # a dec_hook may receive too
        try:
            return self._schema.decode(body)
        finally:
            self._make_array = outer

    def _decode_other(self, code: int, data: memoryview) -> Any:
        if code == _REMOTE:
            try:
                return RemoteBuffer.parse(str(data, "ascii"))
            except AccessError as error:
                raise ValueError(str(error)) from None
        if code != ARRAY:
            return msgspec.msgpack.Ext(code, bytes(data))
        header = arrays.decode_header(data)
        if self._make_array is None or header.library not in self._schema.libraries:
            raise ValueError(f"it holds a {header.library} array, and the type has no such field")
        return self._make_array(header, data)

    def explain(self, error: Exception) -> MessageError:
        cause = "it needs too much memory" if isinstance(error, MemoryError) else str(error)
        return with_cause(MessageError, f"a message does not fit {self._where}", printable(cause))


def too_large(size: int, max_message: int) -> str:
    return (
        f"the message is at least {size} bytes, counting tied arrays each time, and max_message "
        f"allows {max_message} ({size_text(max_message)}); raise it on both sides, or send the "
        "data in parts"
    )


def body_of(message: memoryview) -> slice:
    """Where the msgpack is, in a message with arrays."""
    end = len(message) - NUMBER.size
    if end < 0 or (start := end - (NUMBER.unpack_from(message, end)[0] & ~HAS_TIES)) < 0:
        raise ValueError("its body lies outside it")
    return slice(start, end)


def _laid_end_to_end(views: list[Flat], limit: int) -> Encoded:
    parts: list[Any] = [view for view in views if len(view)]
    size, on_gpu = sum(map(len, parts)), GpuMemory in map(type, parts)
    if size > limit:
        raise TooLarge(size)
    if size < _COPY_BELOW and not on_gpu:
        return b"".join(parts)
    return Scattered(RAW, size, _join_small(parts) if len(parts) > _MAX_PARTS else parts, on_gpu)


def _join_small(parts: list[Part | GpuMemory]) -> list[Part | GpuMemory]:
    joined: list[Part | GpuMemory] = []
    for part in parts:
        if isinstance(part, GpuMemory) or len(part) >= 16 * _COPY_BELOW:
            joined.append(part)
        elif joined and isinstance(joined[-1], bytearray):
            joined[-1] += part
        else:
            joined.append(bytearray(part))
    return joined


def _writable_view(payload: Any) -> memoryview:
    view = memoryview(payload)
    return memoryview(bytearray(view)) if view.readonly else view


def _lost(payload: object) -> None:
    raise ValueError("it is lost, since the memory that `recv` was filling with it was freed")
