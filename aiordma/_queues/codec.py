"""Items to bytes and back, checked against a queue's type."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import msgspec.inspect

from .._base.errors import AccessError, MessageError
from .._base.log import printable
from .._base.raw import check_views, encode_checked, is_array, is_tensor
from .._base.types import (
    NumpyScalar,
    accepted_classes,
    array_libraries,
    check_custom,
    explain_refusal,
    mentions,
    plain_scalar,
    type_name,
)
from .._memory.gpu import GpuMemory
from .._memory.views import flat_view
from .._protocol.descriptor import RemoteBuffer
from .._protocol.frames import MSGPACK, NUMBER, RAW, WITH_ARRAYS, Encoded, Part, Scattered
from . import arrays

# msgpack extension types. Those below are left to applications.
_ARRAY, _REMOTE = 126, 127
_ALIGNMENT = 64
_COPY_BELOW = 4096
_REFUSALS = TypeError, ValueError, OverflowError, RuntimeError, BufferError, msgspec.EncodeError

_decode_header = msgspec.msgpack.Decoder(arrays.Header).decode


class Codec:
    """`decoders` is indexed by a message's encoding, and may raise anything: see `explain`."""

    encode: Callable[[Any], Encoded]
    decoders: tuple[Callable[[Any], Any], ...]

    def __init__(self, queue_name: str, kind: Any, same_long_double: bool = True) -> None:
        self._kind = kind
        self._same_long_double = same_long_double
        self._name = type_name(kind)
        self._where = f"queue {printable(queue_name)!r} of {self._name}"
        raw = kind in (bytes, memoryview)
        self.encoding = RAW if raw else MSGPACK
        try:
            decoder = msgspec.msgpack.Decoder(kind, ext_hook=self._revive, dec_hook=check_custom)
            self._libraries = array_libraries(kind)
        except (TypeError, NameError) as error:
            raise TypeError(f"a queue cannot carry {type_name(kind)}: {error}") from None
        self._decode_body = decoder.decode
        self._encode_body = msgspec.msgpack.Encoder(enc_hook=self._set_aside).encode
        self._encode_plain = msgspec.msgpack.Encoder().encode
        self._accepted = accepted_classes(kind)
        self.plain_class = None if raw or self._libraries else kind
        self.encode_into: Callable[..., None] = msgspec.msgpack.Encoder().encode_into
        if self.plain_class and mentions(kind, msgspec.inspect.MemoryViewType):
            self.encode_into = partial(encode_checked, self.encode_into)
        self._item_class: type = object
        self._parts: list[Part | GpuMemory] = []
        self._offset = 0
        self._payload: memoryview | None = None
        self.encode = self._encode_raw if raw else self._encode_msgpack
        from_raw: dict[Any, Any] = dict.fromkeys((bytes, Any, object), bytes)
        from_raw[memoryview] = _writable_view
        self.decoders = (
            from_raw.get(kind, _unexpected_bytes),
            self._decode_view if kind is memoryview else decoder.decode,
            self._decode_with_arrays,
        )

    def _encode_raw(self, item: Any) -> Encoded:
        if type(item) is bytes:
            return item
        try:
            view = flat_view(item, copy=type(item) is memoryview)
        except (TypeError, ValueError, BufferError) as error:
            raise MessageError(f"cannot send on {self._where}: {error}") from None
        if isinstance(view, GpuMemory):
            return Scattered(RAW, len(view), [view], True)
        return bytes(view) if len(view) < _COPY_BELOW else Scattered(RAW, len(view), [view])

    def _encode_msgpack(self, item: Any) -> Encoded:
        if not isinstance(item, self._accepted):
            raise MessageError(
                f"cannot send on {self._where}: expected {self._name}, got {type(item).__name__}"
            )
        try:
            if check_views(item):
                return self._encode_plain(item)
            # A new list each time, so that no part of an interrupted message joins this one.
            parts: list[Part | GpuMemory] = []
            outer = self._parts, self._offset  # encoding can run the program's code, which may send
            try:
                self._parts, self._item_class = parts, type(item)
                body = self._encode_body(item)
            except BaseException:
                parts.clear()
                raise
            finally:
                self._parts, self._offset = outer
        except _REFUSALS as error:
            cause = explain_refusal(error, item)
            raise MessageError(f"cannot send on {self._where}: {cause}") from None
        if not parts:
            return body
        parts.append(body + NUMBER.pack(len(body)))
        if len(parts) > 256:  # more than one system call takes
            parts = _join_small(parts)
        return Scattered(WITH_ARRAYS, sum(map(len, parts)), parts, GpuMemory in map(type, parts))

    def _set_aside(self, thing: Any) -> Any:
        try:
            if is_array(thing) or is_tensor(thing):
                offset = self._offset if self._parts else 0
                header, data = arrays.take_apart(thing, offset, self._same_long_double)
                padding = bytes(-len(data) % _ALIGNMENT)
                self._parts += (data, padding) if padding else (data,)
                self._offset = offset + len(data) + len(padding)
                return msgspec.msgpack.Ext(_ARRAY, msgspec.msgpack.encode(header))
            if isinstance(thing, RemoteBuffer):
                return msgspec.msgpack.Ext(_REMOTE, str(thing).encode())
            if isinstance(thing, NumpyScalar):
                return plain_scalar(thing, self._kind, self._item_class)
            raise TypeError(f"{type(thing).__name__} is not a type that a message can hold")
        except _REFUSALS as error:
            vars(error)["culprit"] = id(thing)
            raise

    def _decode_view(self, payload: Any) -> memoryview:
        return _writable_view(self._decode_body(payload))

    def _decode_with_arrays(self, payload: Any) -> Any:
        view = _writable_view(payload)
        end = len(view) - NUMBER.size
        start = end - NUMBER.unpack_from(view, end)[0]
        if start < 0:
            raise ValueError("its body lies outside it")
        self._payload = view[:start]
        try:
            return self._decode_body(view[start:end])
        finally:
            self._payload = None

    def _revive(self, code: int, data: memoryview) -> Any:
        if code == _REMOTE:
            try:
                return RemoteBuffer.parse(str(data, "ascii"))
            except AccessError as error:
                raise ValueError(str(error)) from None
        if code != _ARRAY:
            return msgspec.msgpack.Ext(code, bytes(data))
        header = _decode_header(data)
        if self._payload is None or header.library not in self._libraries:
            raise ValueError(f"it holds a {header.library} array, and the type has no such field")
        return arrays.put_together(header, self._payload)

    def explain(self, error: Exception) -> MessageError:
        cause = "it needs too much memory" if isinstance(error, MemoryError) else str(error)
        return MessageError(f"a message does not fit {self._where}: {printable(cause)}")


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


def _unexpected_bytes(payload: object) -> None:
    raise ValueError("the peer sent plain bytes")
