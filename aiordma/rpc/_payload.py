"""Requests and replies. Each has its own msgpack body, so a bad one fails only its call."""

from contextvars import ContextVar
from typing import Any

import msgspec

import aiordma

from .._base.hooks import NO_HOOKS, Hooks, ItemMemory
from .._base.interruptions import raise_if_from_signal
from .._base.log import printable
from .._base.raw import is_array, is_tensor
from .._base.refusals import Attachments
from .._base.schema import Encoder, GiveUp, Schema
from .._connection import addons

INLINE_BYTES = 64 << 10  # a larger payload gets a queue of its own
_ATTACHMENT = 125  # a msgpack extension type: an index into the attachments

_attachments: ContextVar[list[Any]] = ContextVar("attachments")  # of the body being decoded


class PayloadType(Schema):
    """The type of one method's request or reply. `what` names it in errors."""

    def __init__(self, kind: Any, what: str, hooks: Hooks = NO_HOOKS) -> None:
        try:
            super().__init__(kind, f"cannot encode {what}", _attachment, hooks)
        except (TypeError, NameError) as error:
            raise TypeError(f"{what} cannot be of type {kind!r}: {error}") from None
        self.what = what

    def decode_inline(self, body: bytes, attachments: list[Any] | None) -> Any:
        token = _attachments.set(attachments) if attachments else None
        try:
            # A decoded memoryview is a view of its input, and should be writable.
            return self.decode(bytearray(body) if self.kind is memoryview else body)
        except Exception as error:
            raise_if_from_signal(error)
            raise self.misfit(error) from None
        finally:
            if token:
                _attachments.reset(token)

    def misfit(self, cause: object) -> aiordma.MessageError:
        return aiordma.MessageError(f"{self.what} is not of its type: {printable(str(cause))}")


def _attachment(code: int, data: memoryview) -> Any:
    if code == _ATTACHMENT:
        return _attachments.get()[int.from_bytes(data)]
    return msgspec.msgpack.Ext(code, bytes(data))


class _Attached(Attachments):
    """A payload's arrays, tensors and descriptors, which the queue encodes with the envelope."""

    nbytes = 0
    _unshared = 0  # how many of them no hook can change

    def add(self, thing: Any) -> msgspec.msgpack.Ext:
        self.append(thing)
        try:
            self.nbytes += getattr(thing, "nbytes", 0) + 64
        except RuntimeError:  # a sparse tensor has no size, and a queue says why it cannot go
            raise GiveUp from None
        if self.nbytes > INLINE_BYTES or getattr(thing, "is_cuda", False):  # it must be awaited
            raise GiveUp
        return msgspec.msgpack.Ext(_ATTACHMENT, (len(self) - 1).to_bytes(2))

    def unshare(self, item_memory: ItemMemory) -> None:
        """They are small, so copying all is quicker than finding out which need it."""
        for index, thing in enumerate(self[self._unshared :], self._unshared):
            if is_array(thing) or is_tensor(thing):
                try:
                    self[index] = addons.copy_of(thing)
                except (TypeError, ValueError) as error:
                    raise_if_from_signal(error)
                    raise GiveUp from None  # a queue says why it cannot go, and where it lies
        self._unshared = len(self)


class InlineEncoder(Encoder[_Attached]):
    def __init__(self) -> None:
        super().__init__(_Attached)

    def encode_small(
        self, item: Any, payload: PayloadType
    ) -> tuple[bytes, list[Any] | None] | None:
        """The body and its attachments, or None if the item needs a queue of its own."""
        if type(item) in (bytes, bytearray, memoryview):
            if (type(item) is memoryview and not _is_flat(item)) or len(item) > INLINE_BYTES:
                return None
        elif payload.is_raw:
            return None  # a queue of that type takes any buffer or array for its bytes
        try:
            body, attached = self.encode(item, payload)
        except GiveUp:
            return None
        if attached:
            attached.message = item
        return (body, attached) if len(body) <= INLINE_BYTES else None


def _is_flat(view: memoryview) -> bool:
    try:
        return view.c_contiguous and view.format == "B" and view.ndim > 0
    except ValueError:  # it has been released, as a queue will say
        return False
