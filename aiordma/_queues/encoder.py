"""Items to messages, as in docs/wire-format.md. It is compiled, with the types in `encoder.pxd`.

msgpack carries everything but arrays, tensors and `RemoteBuffer`s, for which it has extension
values. An array's bytes travel ahead of the msgpack body, and are not copied. A value of any other
class goes to the program's `enc_hook`, and what that returns is encoded instead.
"""

from typing import Any

import msgspec
from msgspec.msgpack import Ext

from .._base.array_types import has_own_meaning
from .._base.errors import MessageError
from .._base.hooks import ItemMemory
from .._base.interruptions import raise_if_from_signal
from .._base.log import size_text
from .._base.raw import allocation_of, is_array, is_tensor, start_of
from .._base.refusals import explain_refusal
from .._base.schema import Schema
from .._base.survey import Survey, TooLarge, array_size, is_plain, is_plain_array
from .._base.types import NumpyScalar, plain_scalar, type_name
from .._memory.gpu import GpuMemory
from .._memory.parts import flat_views, is_in_parts
from .._memory.views import flat_view
from .._protocol.descriptor import RemoteBuffer
from .._protocol.frames import HAS_TIES, NUMBER, RAW, WITH_ARRAYS, Encoded, Scattered
from .arrays import describe, dtype_name, loses_its_meaning
from .outline import ARRAY, REMOTE
from .snapshot import unshared

ALIGNMENT = _ALIGNMENT = 64  # the second is a C integer
_COPY_BELOW = 4096
_MANY_PARTS = 256

_PADDINGS = tuple([bytes(size) for size in range(ALIGNMENT)])
_encode_plain = msgspec.msgpack.Encoder().encode
_pack_number = NUMBER.pack
_new_tuple = tuple.__new__


class _Draft:
    """What is known so far of a message that is being encoded."""

    item: Any
    survey: Survey
    item_memory: ItemMemory | None  # once a hook has run
    parts: list[Any]
    offsets: dict[tuple[int, int], int]  # by address and size
    nbytes: int
    tied_bytes: int  # that need not travel
    unshared_parts: int  # how many of the first parts no hook can change

    def place(self, data: Any) -> int:
        """Add an array's bytes, unless the message has them already. Returns their offset."""
        end, size = self.nbytes, len(data)
        offset = self.offsets.setdefault((start_of(data), size), end) if size else end
        if offset != end:
            self.tied_bytes += size
            return offset
        self.parts.append(data)
        if padding := -size % _ALIGNMENT:
            self.parts.append(_PADDINGS[padding])
        self.nbytes += size + padding
        return offset

    def unshare(self) -> None:
        """Copy what a hook could still change, of all that was added since the last call."""
        if self.item_memory is None:
            self.item_memory = ItemMemory(self.item)
        for index in range(self.unshared_parts, len(self.parts)):
            part = self.parts[index]
            if _is_small(part) or not self.item_memory.includes(allocation_of(part)):
                self.parts[index] = unshared(part)
                if self.parts[index] is not part:  # so it may come back refilled
                    self.offsets.pop((start_of(part), len(part)), None)
        self.unshared_parts = len(self.parts)


class Encoder:
    """Encodes the items of one queue, in one thread at a time.

    A message may refer to its item's own memory. An error names the place of the value at fault.
    """

    def __init__(self, schema: Schema, same_long_double: bool, limit: int) -> None:
        self._schema = schema
        self._accepted, self._rule = schema.accepted, schema.rule
        self._has_hook = schema.hooks.enc_hook is not None
        self._takes_lone_arrays = schema.rule is None and not self._has_hook
        self._last_header: tuple[Any, ...] = ()
        self._last_tail = b""
        self._same_long_double = same_long_double
        self._limit = min(limit, 1 << 62)
        self._encode = msgspec.msgpack.Encoder(enc_hook=self._encode_other).encode
        self._draft: _Draft | None = None

    def encode_raw(self, item: Any) -> Encoded:
        if type(item) is bytes:
            return item
        is_view = type(item) is memoryview
        try:
            if not is_view and is_in_parts(item):
                return _laid_end_to_end(flat_views(item), self._limit)
            if is_view and item.nbytes > self._limit:
                raise TooLarge(item.nbytes)
            view = flat_view(item, False, False, is_view)
            size = len(view)
            if size > self._limit:
                raise TooLarge(size)
        except TooLarge as error:
            raise self._too_large(error.args[0]) from None
        except (TypeError, ValueError, BufferError) as error:
            raise_if_from_signal(error)
            raise self._schema.refusal(str(error)) from None
        if type(view) is memoryview and (size < _COPY_BELOW or (is_view and not item.c_contiguous)):
            return bytes(view)  # a view of the latter's copy would pass for the program's memory
        return _scattered(RAW, size, [view])

    def encode_msgpack(self, item: Any) -> Encoded:
        if not isinstance(item, self._accepted):
            cause = f"expected {type_name(self._schema.kind)}, got {type(item).__name__}"
            raise self._schema.refusal(cause)
        outer = self._draft  # the program's code may run, and send too
        try:
            if self._takes_lone_arrays and is_plain_array(item):
                return self._encode_lone_array(item)
            if is_plain(item, self._rule, self._limit):
                return _encode_plain(item)
            self._draft = draft = _new_draft(item, self._limit)
            body = self._encode(draft.survey.prepare(item, self._rule))
            if draft.item_memory is not None:
                draft.unshare()
        except TooLarge as error:
            raise self._too_large(error.args[0]) from None
        except MemoryError:
            raise
        except Exception as error:  # any at all, since encoding can run the program's code
            raise_if_from_signal(error)
            raise self._schema.refusal(explain_refusal(error, item)) from None
        finally:
            self._draft = outer
        if not draft.parts:
            return body
        tail = body + _pack_number(len(body) | (HAS_TIES if draft.tied_bytes else 0))
        if (size := draft.nbytes + len(tail)) + draft.tied_bytes > self._limit:
            raise self._too_large(size + draft.tied_bytes)
        parts = _with_small_ones_joined(draft.parts)
        parts.append(tail)
        return _scattered(WITH_ARRAYS, size, parts)

    def _encode_other(self, thing: Any) -> Any:
        draft = self._draft
        assert draft is not None
        try:
            if self._has_hook and self._schema.is_for_hook(thing):
                draft.unshare()  # the hook may refill what it returned before
                return draft.survey.prepare(self._schema.hooks.encode(thing))
            if is_plain_array(thing):
                return self._encode_array(thing, draft)
            if is_array(thing) or is_tensor(thing):
                # A survey does not count a subclass, which a hook might have made smaller.
                if (size := draft.nbytes + array_size(thing)) > self._limit:
                    raise TooLarge(size)
                if has_own_meaning(thing):
                    raise loses_its_meaning(thing)
                return self._encode_array(thing, draft)
            if isinstance(thing, NumpyScalar):
                return plain_scalar(thing, self._schema.kind, type(draft.item))
            if isinstance(thing, RemoteBuffer):
                return Ext(REMOTE, str(thing).encode())
            cause = f"{type(thing).__name__} is not a type that a message can hold"
            if hasattr(thing, "__dlpack__"):  # the peer could not tell what to make of it
                cause += (
                    "; send torch.from_dlpack or numpy.from_dlpack of it, or use a queue of bytes"
                )
            raise TypeError(cause)
        except Exception as error:
            vars(error)["culprit"] = id(thing)
            raise

    def _encode_array(self, array: Any, draft: _Draft) -> Ext:
        """Copies only what is not contiguous already."""
        library, dtype = self._kind_of(array)
        offset = draft.place(flat_view(array, False, False, True))
        return Ext(ARRAY, _encode_plain((library, dtype, array.shape, offset)))  # as a `Header`

    def _encode_lone_array(self, array: Any) -> Scattered:
        """It needs no survey and has no ties, and its body is mostly that of the one before."""
        library, dtype = self._kind_of(array)
        if (nbytes := array_size(array)) > self._limit:  # before any copy
            raise TooLarge(nbytes)
        data = flat_view(array, False, False, True)
        if (header := (library, dtype, array.shape, 0)) != self._last_header:
            body = _encode_plain(Ext(ARRAY, _encode_plain(header)))
            self._last_header, self._last_tail = header, body + _pack_number(len(body))
        padding, tail = _PADDINGS[-len(data) % _ALIGNMENT], self._last_tail
        if (size := len(data) + len(padding) + len(tail)) > self._limit:
            raise TooLarge(size)
        return _scattered(WITH_ARRAYS, size, [data, padding, tail] if padding else [data, tail])

    def _kind_of(self, array: Any) -> tuple[str, Any]:
        if is_array(array):
            return "numpy", describe(array.dtype, self._same_long_double)
        return "torch", dtype_name(array.dtype)

    def _too_large(self, size: int) -> MessageError:
        return self._schema.refusal(too_large(size, self._limit))


def too_large(size: int, max_message: int) -> str:
    return (
        f"the message is at least {size} bytes, counting tied arrays each time, and max_message "
        f"allows {max_message} ({size_text(max_message)}); raise it on both sides, or send the "
        "data in parts"
    )


def _new_draft(item: Any, limit: int) -> _Draft:
    draft = _Draft.__new__(_Draft)  # a third of the time that an `__init__` would take
    draft.item, draft.survey, draft.item_memory = item, Survey(limit), None
    draft.parts, draft.offsets = [], {}
    draft.nbytes = draft.tied_bytes = draft.unshared_parts = 0
    return draft


def _scattered(encoding: int, size: int, parts: list[Any]) -> Scattered:
    on_gpu = False
    for part in parts:
        on_gpu |= type(part) is GpuMemory
    return _new_tuple(Scattered, (encoding, size, parts, on_gpu))  # its own `__new__` is Python


def _is_small(part: Any) -> bool:
    return type(part) is not GpuMemory and len(part) < _COPY_BELOW


def _laid_end_to_end(views: list[Any], limit: int) -> Encoded:
    parts = [view for view in views if len(view)]
    if (size := sum(map(len, parts))) > limit:
        raise TooLarge(size)
    if size < _COPY_BELOW and GpuMemory not in map(type, parts):
        return b"".join(parts)
    return _scattered(RAW, size, _with_small_ones_joined(parts))


def _with_small_ones_joined(parts: list[Any]) -> list[Any]:
    """Of many parts, each run of small ones becomes one."""
    if len(parts) <= _MANY_PARTS:
        return parts
    joined: list[Any] = []
    start = 0
    for end in range(len(parts) + 1):
        if end == len(parts) or not _is_small(parts[end]):
            if end > start:
                joined.append(parts[start] if end == start + 1 else b"".join(parts[start:end]))
            if end < len(parts):
                joined.append(parts[end])
            start = end + 1
    return joined
