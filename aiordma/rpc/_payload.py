"""Requests and replies. Each is a message of its own, so a bad one fails only its call."""

from typing import Any

import msgspec

import aiordma

from .._base.errors import cause_of, with_cause
from .._base.hooks import NO_HOOKS, Hooks
from .._base.schema import Schema
from .._connection import addons

_MOST_CODECS = 1024  # a program may define a new method for each call


class PayloadType:
    """The type of one method's request or reply. `what` names it in errors."""

    # A larger one gets a queue of its own, which takes far longer. An add-on may allow more.
    inline_bytes = (64 << 10) + 512  # so that an array of 64 KiB fits with its header

    def __init__(self, kind: Any, what: str, hooks: Hooks = NO_HOOKS) -> None:
        try:
            Schema(kind, what, msgspec.msgpack.Ext, hooks)  # so that a mistake shows at once
        except (TypeError, NameError) as error:
            raise TypeError(f"{what} cannot be of type {kind!r}: {error}") from None
        self.kind = kind
        self.what = what
        self.hooks = hooks

    def refusal(self, error: aiordma.MessageError) -> aiordma.MessageError:
        return with_cause(aiordma.MessageError, f"cannot encode {self.what}", cause_of(error))

    def misfit(self, error: aiordma.MessageError) -> aiordma.MessageError:
        return aiordma.MessageError(f"{self.what} is not of its type: {cause_of(error)}")


class Codecs(dict[PayloadType, addons.Codec]):
    """Encodes and decodes the payloads of one connection, in one thread at a time."""

    def __init__(self, conn: aiordma.Connection) -> None:
        self._conn = conn

    def __missing__(self, payload: PayloadType) -> addons.Codec:
        if len(self) >= _MOST_CODECS:
            self.clear()
        codec = self[payload] = addons.codec_for(self._conn, payload.kind, payload.hooks)
        return codec

    def encode(self, item: Any, payload: PayloadType) -> addons.Encoded:
        """The result may refer to the item's own memory."""
        try:
            return self[payload].encode(item)
        except aiordma.MessageError as error:
            raise payload.refusal(error) from None

    def decode(self, encoding: int, body: bytes, payload: PayloadType) -> Any:
        try:
            return self[payload].decode(encoding, body)
        except aiordma.MessageError as error:
            raise payload.misfit(error) from None
