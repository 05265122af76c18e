"""Requests and replies, encoded on their own so that a bad one fails only its call."""

from contextvars import ContextVar
from typing import Any

import msgspec

import aiordma

from .._base.log import printable
from .._base.types import (
    Attachments,
    NumpyScalar,
    accepted_classes,
    array_libraries,
    check_custom,
    check_views,
    explain_refusal,
    is_array,
    is_tensor,
    plain_scalar,
    type_name,
)

INLINE_BYTES = 64 << 10  # a larger payload gets a queue of its own, and so holds up no other
_ATTACHMENT = 125  # a msgpack extension type: an index into the attachments

_attachments: ContextVar[list[Any]] = ContextVar("attachments")


class _TooLarge(Exception):
    pass


class Encoder:
    """Sets arrays, tensors and descriptors aside, for the queue to carry."""

    def __init__(self) -> None:
        self._encode = msgspec.msgpack.Encoder(enc_hook=self._set_aside).encode
        self._attached = Attachments()
        self._kinds: tuple[Any, ...] = ()
        self._nbytes = 0

    def inline(self, item: Any, decoder: "Decoder") -> tuple[bytes, list[Any] | None] | None:
        """The body and its attachments, or None if the item needs a queue of its own."""
        if not isinstance(item, decoder.accepted):
            expected = f"expected {type_name(decoder.kind)}, got {type(item).__name__}"
            raise aiordma.MessageError(f"cannot encode {decoder.what}: {expected}")
        if type(item) in (bytes, bytearray, memoryview):
            if (type(item) is memoryview and not _is_flat(item)) or len(item) > INLINE_BYTES:
                return None
        elif decoder.is_raw:
            return None  # a queue of that type takes any buffer or array for its bytes
        try:
            if not check_views(item):
                self._kinds = decoder.kind, type(item)
            body = self._encode(item)
            if self._attached:
                self._attached.message = item
            return (body, self._attached or None) if len(body) <= INLINE_BYTES else None
        except _TooLarge:
            return None
        except Exception as error:
            cause = explain_refusal(error, item)
            raise aiordma.MessageError(f"cannot encode {decoder.what}: {cause}") from None
        finally:
            if self._attached:
                self._attached, self._nbytes = Attachments(), 0

    def _set_aside(self, thing: Any) -> Any:
        if not (is_array(thing) or is_tensor(thing)) and isinstance(thing, NumpyScalar):
            try:
                return plain_scalar(thing, *self._kinds)
            except TypeError as error:
                vars(error)["culprit"] = id(thing)
                raise
        self._attached.append(thing)
        try:
            self._nbytes += getattr(thing, "nbytes", 0) + 64
        except RuntimeError:  # a sparse tensor has no size, and a queue says why it cannot go
            raise _TooLarge from None
        if self._nbytes > INLINE_BYTES or getattr(thing, "is_cuda", False):  # it must be awaited
            raise _TooLarge
        return msgspec.msgpack.Ext(_ATTACHMENT, (len(self._attached) - 1).to_bytes(2))


class Decoder:
    def __init__(self, kind: Any, what: str) -> None:
        self.kind = kind
        self.what = what
        try:
            decoder = msgspec.msgpack.Decoder(kind, ext_hook=_attachment, dec_hook=check_custom)
            array_libraries(kind)
        except (TypeError, NameError) as error:
            raise TypeError(f"{what} cannot be of type {kind!r}: {error}") from None
        self._decode = decoder.decode
        self.is_raw = kind in (bytes, memoryview)
        self.accepted = accepted_classes(kind)

    def decode(self, body: bytes, attachments: list[Any] | None) -> Any:
        token = _attachments.set(attachments) if attachments else None
        try:
            # A decoded memoryview is a view of its input, and should be writable.
            return self._decode(bytearray(body) if self.kind is memoryview else body)
        except Exception as error:
            raise self.misfit(error) from None
        finally:
            if token:
                _attachments.reset(token)

    def misfit(self, cause: object) -> aiordma.MessageError:
        return aiordma.MessageError(f"{self.what} is not of its type: {printable(str(cause))}")


def _is_flat(view: memoryview) -> bool:
    try:
        return view.c_contiguous and view.format == "B" and view.ndim > 0
    except ValueError:  # it has been released, as a queue will say
        return False


def _attachment(code: int, data: memoryview) -> Any:
    if code == _ATTACHMENT:
        return _attachments.get()[int.from_bytes(data)]
    return msgspec.msgpack.Ext(code, bytes(data))
